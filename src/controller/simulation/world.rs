//! Everything outside the controller: the cluster, the AWS accounts, the admin, and the record of what happened.

use std::{collections::BTreeMap, fmt::Display, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::{
    admin::PoolConfig,
    api_server::{ApiServer, Resource},
    apps::Apps,
    autoscaler::Autoscaler,
    ec2::Ec2,
    faults::Faults,
    invariants::Audit,
    kubelets::Kubelet,
    logs,
    process::{Flags, Process},
    rng::Rng,
    updates::Updates,
};

pub const NAMESPACE: &str = "kube-system";

pub type SharedWorld = Arc<Mutex<World>>;

pub struct World {
    pub rng: Rng,
    pub api: ApiServer,
    pub ec2: Ec2,
    /// By instance id, until the instance has ended.
    pub kubelets: BTreeMap<String, Kubelet>,
    pub pool: PoolConfig,
    pub autoscaler: Option<Autoscaler>,
    pub apps: Apps,
    pub updates: Updates,
    pub flags: Flags,
    /// Every controller process that was started, those that have ended included.
    pub processes: Vec<Process>,
    pub faults: Faults,
    pub audit: Audit,
    /// Which case a scenario that has several plays.
    pub case: usize,
    started: Instant,
    pub trace: Vec<(Duration, String)>,
    /// How often each kind of event happened.
    pub counts: BTreeMap<&'static str, u64>,
    /// The first invariant that was broken.
    pub violation: Option<String>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let mut api = ApiServer::default();
        // Small pages make even a small fleet's listings take several requests.
        api.largest_page = Some(3);
        let cluster = json!({"server": "https://10.0.0.1:6443", "certificate-authority-data": STANDARD.encode("CA")});
        let kubeconfig = json!({"clusters": [{"name": "", "cluster": cluster}]}).to_string();
        let cluster_info = json!({"metadata": {"namespace": "kube-public", "name": "cluster-info"}, "data": {"kubeconfig": kubeconfig}});
        let dns =
            json!({"metadata": {"namespace": NAMESPACE, "name": "kube-dns"}, "spec": {"clusterIPs": ["10.96.0.10"]}});
        let namespace = json!({"metadata": {"name": NAMESPACE}});
        for (resource, object) in
            [(Resource::Namespace, namespace), (Resource::ConfigMap, cluster_info), (Resource::Service, dns)]
        {
            api.create(resource, object).unwrap();
        }
        for resource in [Resource::AdmissionPolicy, Resource::AdmissionPolicyBinding] {
            api.create(resource, json!({"metadata": {"name": "drover-authors"}})).unwrap();
        }
        for plural in ["machinedeployments", "machinesets", "machines"] {
            let metadata =
                json!({"name": format!("{plural}.cluster.k8s.io"), "creationTimestamp": "2026-01-01T00:00:00Z"});
            api.load(Resource::Crd, json!({"metadata": metadata}));
        }
        Self {
            pool: PoolConfig::random(&mut rng),
            flags: Flags::random(&mut rng),
            rng,
            api,
            ec2: Ec2::default(),
            kubelets: BTreeMap::new(),
            autoscaler: None,
            apps: Apps::default(),
            updates: Updates::default(),
            processes: Vec::new(),
            faults: Faults::default(),
            audit: Audit::default(),
            case: 0,
            started: Instant::now(),
            trace: Vec::new(),
            counts: BTreeMap::new(),
            violation: None,
        }
    }

    /// Adds a line to the trace. `what` is counted, so that a test can tell that it happens at all.
    pub fn log(&mut self, what: &'static str, detail: impl Display) {
        self.collect_logs();
        *self.counts.entry(what).or_default() += 1;
        self.trace.push((self.started.elapsed(), format!("{what} {detail}")));
    }

    pub fn count(&self, what: &str) -> u64 {
        self.counts.get(what).copied().unwrap_or(0)
    }

    pub fn collect_logs(&mut self) {
        for line in logs::take() {
            // drover logs an error only for a bug of its own, such as a panic.
            self.require(!line.starts_with("ERROR"), || format!("the controller logged {line}"));
            self.check_for_secrets(&line);
            self.trace.push((self.started.elapsed(), format!("    {line}")));
        }
    }

    pub fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            self.violation = Some(violation());
            self.trace.push((self.started.elapsed(), "VIOLATION".to_owned()));
        }
    }

    /// Lets EC2, the kubelets and the controller manager do what is due.
    pub fn tick(&mut self) {
        self.collect_logs();
        self.deliver_late_launches();
        if self.faults.is_api_usable() {
            self.sample_availability();
            self.api.collect_garbage();
            self.run_updates();
            self.run_kubelets();
            self.sample_health();
            self.run_apps();
            self.run_autoscaler();
            self.note_outside_changes();
            self.sample_availability();
        }
        self.sample_staleness();
    }
}
