//! How the controller is set up, as far as its Deployment shows.

use anyhow::anyhow;
use serde_json::Value;

use crate::{
    api::{
        builtin::DEPLOYMENT,
        config_var::Sensitive,
        instance_spec::{AccountSpec, Identity},
        joining::Joining,
        names,
        object::Key,
        system::OperatingSystem,
    },
    aws::{Ec2, iam::CREDENTIAL_VARIABLES},
    commands::{
        controller_deployment::{ControllerDeployment, ROLE_VARIABLES, Sources},
        json::{items, text},
    },
    kube::{
        admin::Admin,
        http::Http,
        references::{Reader, References},
    },
};

/// It is empty if the controller runs in some other way, or if the admin may not read its Deployment.
#[derive(Default)]
pub struct Installation {
    pub deployment: Option<ControllerDeployment>,
    /// Why not all of its pods are ready.
    pub why_not_ready: Option<String>,
    sources: Sources,
    pods: Vec<Value>,
}

impl Installation {
    pub async fn find(http: &Http) -> Self {
        let admin = Admin(http.clone());
        Self::of(&admin, admin.controllers().await.ok().and_then(|it| it.drover)).await
    }

    pub async fn of(admin: &Admin, deployment: Option<ControllerDeployment>) -> Self {
        let Some(deployment) = deployment else { return Self::default() };
        let mut sources = Sources::new();
        for (kind, key) in deployment.sources() {
            sources.extend(admin.entries(kind, &key).await.ok().flatten().map(|entries| ((kind, key), entries)));
        }
        let pods = admin.pods_of(&deployment).await.unwrap_or_default();
        Self { why_not_ready: deployment.why_not_ready(&pods), sources, pods, deployment: Some(deployment) }
    }

    /// How the nodes of this system join, as far as one request can tell. The controller checks the pool in any case.
    pub async fn joining_for(http: &Http, system: Option<OperatingSystem>) -> Joining {
        let found = http.find(DEPLOYMENT, &Key::new(names::SYSTEM_NAMESPACE, names::DEPLOYMENT)).await;
        match found.ok().flatten().and_then(|stored| ControllerDeployment::decode(stored).ok()) {
            Some(deployment) => deployment.joining(),
            None => Joining::default().or_assumed_for(system),
        }
    }

    /// Whether neither its Deployment nor one of EKS's webhooks gives it other credentials.
    pub fn uses_instance_profile(&self) -> bool {
        // On EKS's pod network it waits for Pod Identity, whose webhook acts only on new pods.
        if self.deployment.as_ref().is_some_and(|it| !it.joining().uses_tokens() && !it.is_on_host_network()) {
            return false;
        }
        let defined = self.deployment.iter().flat_map(|deployment| deployment.variables(&self.sources));
        let mut given =
            defined.filter(|(_, it)| it.value.as_ref().is_none_or(|value| !value.expose().trim().is_empty()));
        !given.any(|(name, _)| CREDENTIAL_VARIABLES.contains(&name.as_str())) && self.pod_with_webhook_token().is_none()
    }

    fn pod_with_webhook_token(&self) -> Option<&Value> {
        let is_token = |volume: &Value| matches!(text(&volume["name"]), "aws-iam-token" | "eks-pod-identity-token");
        self.pods.iter().find(|pod| items(&pod["spec"]["volumes"]).iter().any(is_token))
    }

    /// The role that it assumes with its ServiceAccount's token.
    pub fn web_identity_role(&self) -> Option<String> {
        let from_webhook = || {
            let containers = items(&self.pod_with_webhook_token()?["spec"]["containers"]);
            let variable =
                containers.iter().flat_map(|it| items(&it["env"])).find(|it| it["name"] == ROLE_VARIABLES[0]);
            Some(text(&variable?["value"]).to_owned())
        };
        self.variable(ROLE_VARIABLES[0]).map(|arn| arn.expose().to_owned()).or_else(from_webhook)
    }

    /// The text at this JSON pointer in each of its pods that has one.
    pub fn of_pods(&self, pointer: &str) -> impl Iterator<Item = &str> {
        self.pods.iter().filter_map(move |pod| pod.pointer(pointer)?.as_str())
    }

    pub fn service_account(&self) -> &str {
        self.deployment.as_ref().and_then(ControllerDeployment::service_account).unwrap_or(names::DEPLOYMENT)
    }

    /// The value of one of `drover run`'s flags, such as `cluster-id`.
    pub fn flag(&self, name: &str) -> Option<String> {
        self.deployment.as_ref()?.flag(name).filter(|value| !value.is_empty())
    }

    /// It is empty if drover watches every namespace.
    pub fn watched_namespaces(&self) -> Vec<String> {
        self.deployment.as_ref().map(ControllerDeployment::watched_namespaces).unwrap_or_default()
    }

    /// `None` if leader election is off.
    pub fn lease_namespace(&self) -> Option<String> {
        self.deployment.as_ref().unwrap_or(&ControllerDeployment::default()).lease_namespace()
    }

    /// An environment variable that the Deployment sets, in place or by a reference.
    pub fn variable(&self, name: &str) -> Option<Sensitive> {
        self.deployment.as_ref()?.variable(name, &self.sources)
    }

    /// Uses the spec's credentials, else those in drover's Deployment, else the admin's own.
    pub async fn connect_to_ec2(&self, http: &Http, account: &AccountSpec) -> anyhow::Result<Ec2> {
        let referenced = References::new(Reader::User).read(http, account.references().cloned().collect()).await?;
        let mut identity = account.resolve(&referenced).map_err(|problem| anyhow!("{problem}"))?;
        self.fill_in_credentials(&mut identity);
        Ok(crate::aws::connect(&identity).await)
    }

    pub fn fill_in_credentials(&self, identity: &mut Identity) {
        if let Some(deployment) = &self.deployment {
            deployment.fill_in_credentials(identity, &self.sources);
        }
    }
}
