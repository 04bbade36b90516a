//! What the controller and its nodes need of the cluster.

use std::{collections::BTreeMap, time::Duration};

use futures::{
    FutureExt,
    future::{LocalBoxFuture, join_all, try_join_all},
};
use k8s_openapi::api::{coordination::v1::Lease, rbac::v1::PolicyRule};
use serde_json::{Value, json};

use super::{
    ClusterState,
    definitions::pruned_fields,
    finding::{Finding, Level, or_ok},
    pool::Pool,
};
use crate::{
    api::{
        builtin::{CRD, LEASE},
        crd,
        names::{self, BOOTSTRAP_GROUP, SYSTEM_NAMESPACE, annotation},
        object::Key,
        time::{Time, seconds},
        version::KubeVersion,
    },
    commands::{
        controller_deployment::Installation,
        json::key_of,
        shipped::{self, ShippedObject},
    },
    kube::{
        admin::Admin,
        discovery::{self, DiscoveryError, Overrides},
        http::{ApiError, Http},
        read::served,
        reviews,
        served_namespaces::AUTHORS_POLICY,
    },
    plan::listed,
    process::now,
};

pub const ASK_AS_ADMIN: &str = "run doctor as a cluster administrator";
const CERTIFICATES: &str = "certificates.k8s.io";
const BOOTSTRAPPER: (&str, &[&str]) = ("system:bootstrap:doctor", &["system:bootstrappers", BOOTSTRAP_GROUP]);
/// A leader renews its Lease every two seconds.
const RENEWAL: Duration = seconds(3);

type Findings = anyhow::Result<Vec<Finding>>;

pub async fn examine(ClusterState { http, installation, joining, server, .. }: &ClusterState) -> Vec<Finding> {
    let mut checks: Vec<(_, LocalBoxFuture<Findings>)> = vec![
        ("apis", apis(http).boxed_local()),
        ("crds", crds(http).boxed_local()),
        ("rbac", rbac(http, installation).boxed_local()),
        ("controller", controller(http, installation).boxed_local()),
    ];
    if joining.uses_tokens() {
        checks.extend([
            ("bootstrap-tokens", tokens(http, server).boxed_local()),
            ("approval", approval(http).boxed_local()),
            ("discovery", node_access(http, installation).boxed_local()),
        ]);
    }
    let outcomes = checks.into_iter().map(|(check, findings)| {
        findings.map(move |it| it.unwrap_or_else(|error| vec![Finding::skipped(check, error, ASK_AS_ADMIN)]))
    });
    join_all(outcomes).await.concat()
}

async fn apis(http: &Http) -> Findings {
    let needed = [
        ("certificates.k8s.io/v1", "no node can join"),
        ("coordination.k8s.io/v1", "no controller can lead"),
        ("policy/v1", "no node can be drained"),
    ];
    let mut faults = Vec::new();
    for (api_version, harm) in needed {
        if served(http, api_version).await?.is_empty() {
            let fix = "use Kubernetes 1.25 or later, and do not turn it off in kube-apiserver's --runtime-config";
            faults.push(Finding::error("apis", format!("{api_version} is not served, so {harm}"), fix));
        }
    }
    Ok(or_ok(faults, "apis", listed(needed.map(|(api_version, _)| api_version))))
}

async fn crds(http: &Http) -> Findings {
    let served = served(http, names::API_VERSION).await?;
    let needed = [
        "machinedeployments",
        "machinesets",
        "machines",
        "machinedeployments/status",
        "machinedeployments/scale",
        "machinesets/status",
    ];
    let has = |name: &str| served.iter().any(|it| it == name);
    let missing =
        listed(needed.into_iter().filter(|name| !has(name) && name.split_once('/').is_none_or(|(kind, _)| has(kind))));
    let message = format!("{} does not serve {missing}", names::API_VERSION);
    let mut faults =
        Vec::from_iter((!missing.is_empty()).then(|| Finding::error("crds", message, "run `drover install`")));

    let mut pruned = Vec::new();
    for shipped in crd::definitions() {
        let live = http.find(CRD, &key_of(&shipped)).await?;
        pruned.extend(live.iter().flat_map(|live| pruned_fields(&shipped, live)));
    }
    if !pruned.is_empty() {
        let message = format!("the CRDs are from another version of drover, and would drop {}", listed(pruned));
        faults.push(Finding::error("crds", message, "run this version's `drover install`"));
    }
    Ok(or_ok(faults, "crds", names::API_VERSION))
}

/// Whether the owner of any namespace is kept from getting a node, and through it any Secret.
pub fn authors(cluster_state: &ClusterState) -> Finding {
    const CHECK: &str = "authors";
    let served = match &cluster_state.served {
        Ok(served) => served,
        Err(error) => return Finding::skipped(CHECK, error, ASK_AS_ADMIN),
    };
    let watched = Some(cluster_state.installation.watched_namespaces()).filter(|names| !names.is_empty());
    let others = watched.or(served.only.clone()).into_iter().flatten().filter(|name| name != SYSTEM_NAMESPACE);
    let fix = "run this version's `drover install`, on Kubernetes 1.30 or later";
    match (served.has_policy, listed(others).as_str()) {
        (true, _) => Finding::ok(CHECK, format!("the admission policy {AUTHORS_POLICY} decides who may write a pool")),
        // The installed drover may be a release that serves every namespace all the same.
        (false, "") if cluster_state.server.minor >= 30 => {
            Finding::warning(CHECK, format!("the admission policy {AUTHORS_POLICY} is missing"), fix)
        }
        (false, "") => Finding::ok(
            CHECK,
            format!("without the admission policy {AUTHORS_POLICY}, only {SYSTEM_NAMESPACE} is served"),
        ),
        (false, others) => {
            let message = format!(
                "the admission policy {AUTHORS_POLICY} is missing, so whoever may write a pool in {others} can get a node and \
                 any Secret"
            );
            Finding::warning(CHECK, message, fix)
        }
    }
}

/// Whether the API server enforces `drover/protect`, if any pool counts on that.
pub async fn protection(http: &Http, pools: &[Pool<'_>]) -> Option<Finding> {
    const CHECK: &str = "protect";
    let protected = pools.iter().filter(|pool| pool.meta.annotation(annotation::PROTECT) == Some("true"));
    let protected = Some(listed(protected.map(|pool| pool.meta.name()))).filter(|names| !names.is_empty())?;
    for part in shipped::parts().ok()?.iter().filter(|part| part.key.name == shipped::PROTECTION_POLICY) {
        match Admin(http.clone()).find(part.kind, &part.key).await {
            Ok(Some(_)) => {}
            Ok(None) => {
                let message = format!("{} {} is missing, so nothing protects {protected}", part.kind.name, part.key);
                return Some(Finding::warning(CHECK, message, "run `drover install`, on Kubernetes 1.30 or later"));
            }
            Err(error) => return Some(Finding::skipped(CHECK, format!("{error:#}"), ASK_AS_ADMIN)),
        }
    }
    Some(Finding::ok(CHECK, protected))
}

/// Each request that the shipped roles allow, as a review's attributes.
fn shipped_permissions(watched: &[String]) -> anyhow::Result<Vec<Value>> {
    let mut permissions = Vec::new();
    let parts = shipped::parts().map_err(anyhow::Error::msg)?;
    let scopes = |part: &ShippedObject| match part.key.name == shipped::POOLS_ROLE && !watched.is_empty() {
        true => watched.to_vec(),
        false => vec![part.key.namespace.clone()],
    };
    let roles = parts.iter().filter(|part| part.shipped["rules"].is_array() && part.key.name != shipped::AUTHOR_ROLE);
    for (role, namespace) in roles.flat_map(|part| scopes(part).into_iter().map(|namespace| (&part.shipped, namespace)))
    {
        for rule in serde_json::from_value::<Vec<PolicyRule>>(role["rules"].clone())? {
            let group = rule.api_groups.unwrap_or_default().concat();
            for name in rule.resource_names.unwrap_or_else(|| vec![String::new()]) {
                for resource in rule.resources.iter().flatten() {
                    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                    permissions.extend(rule.verbs.iter().map(|verb| {
                        json!({
                            "namespace": namespace, "verb": verb, "group": group,
                            "resource": resource, "subresource": subresource, "name": name,
                        })
                    }));
                }
            }
        }
    }
    Ok(permissions)
}

fn certificate_request(subresource: &str) -> Value {
    json!({"verb": "create", "group": CERTIFICATES, "resource": "certificatesigningrequests", "subresource": subresource})
}

async fn rbac(http: &Http, installation: &Installation) -> Findings {
    const FIX: &str = "run this version's `drover install` or `helm upgrade`, or apply its manifests/rbac.yaml";
    let account = format!("{SYSTEM_NAMESPACE}/{}", installation.service_account());
    let user = format!("system:serviceaccount:{}", account.replace('/', ":"));
    let groups = ["system:serviceaccounts", &format!("system:serviceaccounts:{SYSTEM_NAMESPACE}")];
    let watched = installation.watched_namespaces();
    let mut permissions = shipped_permissions(&watched)?;
    let lease_namespace = installation.lease_namespace();
    permissions.retain(|it| it["resource"] != "leases" || lease_namespace.is_some());
    for permission in permissions.iter_mut().filter(|it| it["resource"] == "leases") {
        permission["namespace"] = json!(lease_namespace);
    }
    let verdicts = try_join_all(permissions.iter().map(|it| reviews::why_allowed(http, &user, &groups, it))).await?;

    let mut missing: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (permission, _) in permissions.iter().zip(verdicts).filter(|(_, verdict)| verdict.is_none()) {
        let part = |key: &str| permission[key].as_str().unwrap_or_default();
        let parts = [("", "resource"), ("/", "subresource"), (" ", "name"), (" in ", "namespace")];
        let given = parts.into_iter().filter(|(_, key)| !part(key).is_empty());
        missing.entry(given.flat_map(|(before, key)| [before, part(key)]).collect()).or_default().push(part("verb"));
    }
    let lack = |(what, verbs): (&String, &Vec<&str>)| {
        Finding::error("rbac", format!("ServiceAccount {account} may not {} {what}", verbs.join("/")), FIX)
    };
    let mut faults: Vec<_> = missing.iter().map(lack).collect();
    if reviews::why_allowed(http, BOOTSTRAPPER.0, BOOTSTRAPPER.1, &certificate_request("")).await?.is_none() {
        faults.push(Finding::error(
            "rbac",
            format!("{BOOTSTRAP_GROUP} may not ask for certificates, so no node can join"),
            FIX,
        ));
    }
    if reviews::why_allowed(http, "system:node:doctor", &["system:nodes"], &certificate_request("selfnodeclient"))
        .await?
        .is_none()
    {
        faults.push(Finding::error(
            "rbac",
            "nodes may not renew their certificates, so they will drop out when those expire",
            FIX,
        ));
    }
    Ok(or_ok(faults, "rbac", format!("ServiceAccount {account} has all {} permissions", permissions.len())))
}

async fn controller(http: &Http, installation: &Installation) -> Findings {
    const CHECK: &str = "controller";
    const SEE_WHY: &str = "see why with `kubectl -n kube-system describe pods -l app.kubernetes.io/name=drover`";
    const READ_LOG: &str = "read `kubectl -n kube-system logs deployment/drover`";
    if let Some(Err(why)) = installation.deployment.as_ref().map(|it| it.check_limits()) {
        return Ok(vec![Finding::error(CHECK, why, "run `kubectl -n kube-system edit deployment/drover`")]);
    }
    let not_running = |sign: String| {
        let (why, fix) = match (&installation.deployment, &installation.why_not_ready) {
            (None, _) => (sign, "run `drover install`"),
            (Some(deployment), _) if deployment.replicas() == 0 => (
                "its Deployment has no replicas".to_owned(),
                "scale it up or, if machine-controller had these nodes, run `drover migrate`",
            ),
            (_, Some(why_not_ready)) => (why_not_ready.clone(), SEE_WHY),
            (_, None) => (sign, READ_LOG),
        };
        Finding::error(CHECK, format!("no controller is running: {why}"), fix)
    };
    let Some(namespace) = installation.lease_namespace() else {
        let is_running = installation.deployment.as_ref().is_some_and(|it| it.available_replicas() > 0);
        let running = is_running.then(|| Finding::ok(CHECK, "running, without leader election"));
        return Ok(vec![running.unwrap_or_else(|| not_running("no pod is ready".to_owned()))]);
    };
    let key = Key::new(namespace, names::LEASE);
    let read =
        async || Ok::<_, ApiError>(http.find::<Lease>(LEASE, &key).await?.and_then(|it| it.spec).unwrap_or_default());
    let lease = read().await?;
    let holder = lease.holder_identity.clone().unwrap_or_default();
    let term = seconds(lease.lease_duration_seconds.and_then(|count| count.try_into().ok()).unwrap_or(0));
    let looks_fresh = lease.renew_time.as_ref().is_some_and(|time| now().since(Time::from(time.0)) <= term);
    // If this machine's clock is ahead of the leader's, a live Lease looks expired. So also watch for a renewal.
    let is_renewed = async || {
        tokio::time::sleep(RENEWAL).await;
        Ok::<_, ApiError>(read().await?.renew_time != lease.renew_time)
    };
    let is_held = !holder.is_empty() && (looks_fresh || is_renewed().await?);
    Ok(vec![match (is_held, holder.starts_with(names::LEASE_HOLDER_PREFIX)) {
        (true, true) => match &installation.why_not_ready {
            Some(why) => Finding::warning(CHECK, format!("{holder} leads, but not every replica runs: {why}"), SEE_WHY),
            None => Finding::ok(CHECK, format!("{holder} leads")),
        },
        (true, false) => Finding::error(
            CHECK,
            format!("another controller ({holder}) holds Lease {key}, so drover stands by"),
            "stop machine-controller; `drover migrate` hands over from it",
        ),
        (false, _) => not_running(format!("nobody renews Lease {key}")),
    }])
}

async fn tokens(http: &Http, server: &KubeVersion) -> Findings {
    const CHECK: &str = "bootstrap-tokens";
    let message = "the API server does not accept bootstrap tokens, so no node can join";
    let fix = match server.is_from_eks() {
        true => "run `drover install --eks-cluster NAME`",
        false => "start kube-apiserver with --enable-bootstrap-token-auth",
    };
    let fault = Finding::error(CHECK, message, fix);
    Ok(or_ok((!reviews::accepts_bootstrap_tokens(http).await?).then_some(fault), CHECK, "accepted"))
}

async fn approval(http: &Http) -> Findings {
    let reason = reviews::why_allowed(http, BOOTSTRAPPER.0, BOOTSTRAPPER.1, &certificate_request("nodeclient")).await?;
    let fault = reason.map(|reason| {
        let message = format!(
            "Kubernetes approves certificates for any node name for drover's bootstrap tokens, so a leaked token can \
             pose as any node ({reason})"
        );
        Finding::warning("approval", message, "bind that role only to the groups that need it, such as kubeadm's")
    });
    Ok(or_ok(fault, "approval", "only drover approves its nodes' first certificates"))
}

async fn node_access(http: &Http, installation: &Installation) -> Findings {
    let dns = installation.flag("node-cluster-dns").unwrap_or_default();
    let overrides = Overrides {
        api_server: ["node-api-server", "override-bootstrap-kubelet-apiserver"]
            .iter()
            .find_map(|it| installation.flag(it)),
        // The file exists only in the controller's Pod, so an empty certificate stands in for it.
        ca_pem: installation.flag("node-ca-file").map(|_| String::new()),
        dns: dns.split(',').filter_map(|address| address.parse().ok()).collect(),
    };
    Ok(vec![match discovery::access(http, &overrides, None).await {
        Ok(access) => Finding::ok("discovery", format!("nodes join at {}", access.api_server)),
        Err(DiscoveryError { read_error: Some(error), .. }) => return Err(error.into()),
        Err(DiscoveryError { cause, .. }) => Finding::of_cause(Level::Error, "discovery", &cause, "correct it"),
    }])
}
