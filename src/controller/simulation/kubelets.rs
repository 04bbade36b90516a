//! Kubelets, with the parts of the node controller and the scheduler that act on their Nodes.

use std::sync::{Arc, LazyLock};

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};

use super::{
    api_server::Resource,
    object::KubeObject,
    world::{NAMESPACE, World},
};
use crate::{
    api::{names::annotation, object::Key, time::Time},
    plan::{
        instance::{Instance, State},
        launch::record::Launch,
        proof,
    },
    process::now,
};

/// A kubelet of this version never starts.
pub const BROKEN_VERSION: &str = "1.33.9";
pub const POD_NAMESPACE: &str = "shop";

pub struct Kubelet {
    pub node_name: String,
    pub token_id: String,
    /// Whether its userdata has the setup script that proves its identity.
    pub gives_proof: bool,
    pub stage: Stage,
    /// It asks for no certificate before this time.
    next_request: Time,
    pub registered_at: Option<Time>,
    pub is_unreachable: bool,
    pub is_restarting: bool,
    pub version: String,
    pub version_since: Time,
    /// The labels and taints of its userdata, until it has registered with them.
    pub launch_spec: Option<Value>,
}

impl Kubelet {
    pub fn running(node_name: &str) -> Self {
        let (node_name, token_id) = (node_name.to_owned(), String::new());
        Self {
            node_name,
            token_id,
            gives_proof: false,
            stage: Stage::Running,
            next_request: now(),
            registered_at: None,
            is_unreachable: false,
            is_restarting: false,
            version: String::new(),
            version_since: now(),
            launch_spec: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Broken,
    JoinsByRole,
    NeedsClientCertificate,
    NeedsNode,
    NeedsServingCertificate,
    Running,
}

/// A request in the name of `node`, from `user`. A serving request also names the node's addresses.
pub fn csr(name: &str, user: &str, node: &str, serving_address: Option<&str>) -> Value {
    static KEY: LazyLock<KeyPair> = LazyLock::new(|| KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap());
    let names: Vec<_> = serving_address.iter().flat_map(|address| [node, address]).map(str::to_owned).collect();
    let mut params = CertificateParams::new(names).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    let (signer, usage, group) = match serving_address {
        Some(_) => ("kubernetes.io/kubelet-serving", "server auth", "system:nodes"),
        None => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth", "system:bootstrappers:drover"),
    };
    let request = STANDARD.encode(params.serialize_request(&*KEY).unwrap().pem().unwrap());
    let usages = ["digital signature", usage];
    let spec = json!({"request": request, "signerName": signer, "username": user, "groups": [group], "usages": usages});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Stands for a signature that only this instance can make.
pub fn signature(instance: &str, request_hash: &str) -> String {
    proof::hash(format!("{instance} {request_hash}").as_bytes())
}

/// The annotations with which the instance proves that this request is its own.
pub fn proof_for(request: &Value, instance: &str) -> Value {
    let hash = proof::hash(&STANDARD.decode(request.text("/spec/request")).unwrap());
    let key_id = instance.replacen("i-", "KEY", 1);
    json!({annotation::IDENTITY_PROOF: format!("20270101T000000Z {key_id} {} session", signature(instance, &hash))})
}

impl World {
    pub fn boot_kubelet(&mut self, instance: &Instance, launch: &Launch) {
        let machine = self.api.get(Resource::Machine, &launch.machines[instance.launch_index].key);
        let version = machine.map_or("", |machine| machine.text("/spec/versions/kubelet")).to_owned();
        let kubelet = Kubelet {
            node_name: instance.private_dns_name.clone(),
            token_id: launch.token_id().unwrap_or_default().to_owned(),
            gives_proof: launch.admission.requires_proof,
            stage: match launch.token {
                _ if version == BROKEN_VERSION => Stage::Broken,
                Some(_) => Stage::NeedsClientCertificate,
                None => Stage::JoinsByRole,
            },
            next_request: now() + self.rng.seconds(6, 30),
            version,
            launch_spec: machine.map(|machine| machine["spec"].clone()),
            ..Kubelet::running("")
        };
        self.kubelets.insert(instance.id.clone(), kubelet);
    }

    pub fn node_of(&self, instance: &str) -> Option<&Arc<Value>> {
        self.api.all(Resource::Node).find(|node| node.instance_id() == Some(instance))
    }

    /// Each node runs one bare pod, which is named after its instance.
    pub fn pod_of(&self, instance: &str) -> Option<&Arc<Value>> {
        self.api.get(Resource::Pod, &Key::new(POD_NAMESPACE, instance))
    }

    /// Runs a further bare pod on the instance's Node. `pod` has what is particular to it.
    pub fn add_pod(&mut self, instance: &str, name: &str, mut pod: Value) -> Key {
        let key = Key::new(POD_NAMESPACE, format!("{instance}.{name}"));
        let node = &self.ec2.instances[instance].described.private_dns_name;
        json_patch::merge(&mut pod, &json!({"metadata": key, "spec": {"nodeName": node}}));
        self.api.create(Resource::Pod, pod).unwrap();
        self.api.patch(Resource::Pod, &key, "status", &json!({"status": {"startTime": now()}})).unwrap();
        key
    }

    pub fn run_kubelets(&mut self) {
        for id in self.kubelets.keys().cloned().collect::<Vec<_>>() {
            let state = self.ec2.instances[&id].state();
            if state == State::Running && self.is_reachable(&id) {
                self.bootstrap(&id);
                self.run_pod(&id);
            }
            if state.is_ending() {
                self.kubelets.remove(&id);
            }
        }
        self.report_readiness();
        // The controller manager removes the pods and the requests that no kubelet is left to remove.
        for resource in [Resource::Pod, Resource::Csr] {
            for object in self.api.list(resource) {
                let has_kubelet = self.kubelets.contains_key(object.name().split('.').next().unwrap());
                // A node's further pods are named `<instance>.<name>`. They stop at once, or use up their grace period.
                let has_stopped = object.is_deleting() && object.name().contains('.') && !object.is_stopping();
                if object.owner_uid().is_none() && (!has_kubelet || has_stopped) {
                    self.api.delete(resource, &object.key(), &json!({"gracePeriodSeconds": 0})).unwrap();
                }
            }
        }
    }

    pub fn is_reachable(&self, id: &str) -> bool {
        let is_in_outage = |zone: &&str| *zone == self.ec2.instances[id].described.zone;
        self.kubelets.get(id).is_some_and(|kubelet| !kubelet.is_unreachable && !kubelet.is_restarting)
            && !self.faults.unreachable_zone.get().is_some_and(is_in_outage)
    }

    fn bootstrap(&mut self, id: &str) {
        let stage = self.kubelets[id].stage;
        let next = match stage {
            Stage::NeedsClientCertificate if self.gets_certificate(id, false) => Stage::NeedsNode,
            Stage::JoinsByRole if now() >= self.kubelets[id].next_request && self.registers(id) => Stage::Running,
            Stage::NeedsNode if self.pool.is_on_eks => Stage::JoinsByRole,
            Stage::NeedsNode if self.registers(id) => Stage::NeedsServingCertificate,
            Stage::NeedsServingCertificate if self.gets_certificate(id, true) => Stage::Running,
            _ => return,
        };
        self.kubelets.get_mut(id).unwrap().stage = next;
    }

    pub fn is_token_valid(&self, token_id: &str) -> bool {
        let secret = self.api.get(Resource::Secret, &Key::new(NAMESPACE, format!("bootstrap-token-{token_id}")));
        secret.is_some_and(|secret| {
            let expiration = String::from_utf8(STANDARD.decode(secret.text("/data/expiration")).unwrap()).unwrap();
            now() < expiration.parse::<jiff::Timestamp>().unwrap().into()
        })
    }

    /// Sends a request, or looks at the one that it has sent. After a denial it tries again later.
    fn gets_certificate(&mut self, id: &str, is_serving: bool) -> bool {
        let (kubelet, key) =
            (&self.kubelets[id], Key::new("", format!("{id}.{}", if is_serving { "serving" } else { "client" })));
        if let Some(request) = self.api.get(Resource::Csr, &key).cloned() {
            if !request.items("/status/conditions").is_empty() {
                self.api.delete(Resource::Csr, &key, &Value::Null).unwrap();
            }
            if !request.condition("Denied").is_null() {
                self.kubelets.get_mut(id).unwrap().next_request = now() + self.rng.seconds(10, 30);
            }
            return !request.condition("Approved").is_null();
        }
        if now() >= kubelet.next_request && (is_serving || self.is_token_valid(&kubelet.token_id)) {
            let address = is_serving.then(|| self.ec2.instances[id].described.addresses[0].address.as_str());
            let user = match is_serving {
                true => format!("system:node:{}", kubelet.node_name),
                false => format!("system:bootstrap:{}", kubelet.token_id),
            };
            let mut request = csr(&key.name, &user, &kubelet.node_name, address);
            if kubelet.gives_proof && !is_serving {
                request["metadata"]["annotations"] = proof_for(&request, id);
            }
            self.api.create(Resource::Csr, request).unwrap();
        }
        false
    }

    fn registers(&mut self, id: &str) -> bool {
        let details = self.node_details(id);
        let kubelet = self.kubelets.get_mut(id).unwrap();
        let mut node = json!({
            "metadata": {"name": kubelet.node_name},
            "spec": {"providerID": self.ec2.instances[id].described.provider_id()},
            "status": readiness(true),
        });
        json_patch::merge(&mut node, &details);
        let is_registered = self.api.create(Resource::Node, node).is_ok();
        if is_registered {
            (kubelet.registered_at, kubelet.version_since, kubelet.launch_spec) = (Some(now()), now(), None);
            self.log("registered", id);
        }
        is_registered
    }

    fn run_pod(&mut self, id: &str) {
        match self.pod_of(id).cloned() {
            Some(pod) if pod.is_deleting() => {
                self.api.delete(Resource::Pod, &pod.key(), &json!({"gracePeriodSeconds": 0})).unwrap();
            }
            Some(_) => {}
            // The pod selects the pool's labels, which a Node has from the time that its Machine has joined.
            None => {
                let is_labelled = |machine: &Arc<Value>| machine.has_joined() && !machine.is_leaving();
                let machine = self.api.all(Resource::Machine).find(|machine| machine.instance_id() == Some(id));
                let node = self.node_of(id).filter(|node| node.is_ready() && node["spec"]["unschedulable"] != true);
                if let Some(node) = node.filter(|_| machine.is_some_and(is_labelled)) {
                    let metadata = json!({"namespace": POD_NAMESPACE, "name": id, "labels": {"app": id}});
                    let pod = json!({"metadata": metadata, "spec": {"nodeName": node.name()}});
                    self.api.create(Resource::Pod, pod).unwrap();
                }
            }
        }
    }

    fn report_readiness(&mut self) {
        for node in self.api.list(Resource::Node) {
            let id = node.instance_id().unwrap_or_default();
            let is_ready = self.is_reachable(id) && self.ec2.instances[id].state() == State::Running;
            if node.is_ready() != is_ready {
                self.api.patch(Resource::Node, &node.key(), "status", &json!({"status": readiness(is_ready)})).unwrap();
            }
        }
    }
}

fn readiness(is_ready: bool) -> Value {
    let status = if is_ready { "True" } else { "Unknown" };
    json!({"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": now()}]})
}
