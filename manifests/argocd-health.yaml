# Teaches Argo CD the health of drover's pools, sets and Machines:
#   kubectl -n argocd patch configmap argocd-cm --patch-file manifests/argocd-health.yaml
data:
  resource.customizations.health.cluster.k8s.io_MachineDeployment: &check |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local function holds(name)
      return conditions[name] ~= nil and conditions[name].status == "True"
    end

    -- A Machine has no observedGeneration.
    local is_unobserved = status.observedGeneration ~= nil and status.observedGeneration < obj.metadata.generation
    local ready = conditions["Ready"]
    if is_unobserved or ready == nil then
      return { status = "Progressing", message = "waiting for drover to see this version" }
    elseif holds("Stalled") then
      return { status = "Degraded", message = conditions["Stalled"].message }
    elseif holds("Reconciling") then
      return { status = "Progressing", message = conditions["Reconciling"].message }
    elseif ready.reason == "Paused" then
      return { status = "Suspended", message = ready.message }
    elseif holds("Ready") then
      return { status = "Healthy", message = ready.message }
    end
    return { status = "Progressing", message = ready.message }
  resource.customizations.health.cluster.k8s.io_MachineSet: *check
  resource.customizations.health.cluster.k8s.io_Machine: *check
