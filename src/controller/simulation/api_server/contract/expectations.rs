//! One set of expectations that both the simulation's API server and the real one must meet.

use std::time::Duration;

use futures::{AsyncBufReadExt, TryStreamExt};
use kube::Client;
use serde_json::{Value, json};

use super::Object;

const DEPLOYMENTS: &str = "/apis/cluster.k8s.io/v1alpha1/namespaces/default/machinedeployments";
const SETS: &str = "/apis/cluster.k8s.io/v1alpha1/namespaces/default/machinesets";
const MACHINES: &str = "/apis/cluster.k8s.io/v1alpha1/namespaces/default/machines";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const PODS: &str = "/api/v1/namespaces/default/pods";

pub struct Api(pub Client);

fn machine_spec() -> Value {
    json!({"versions": {"kubelet": "1.33.4"}, "providerSpec": {"value": {"cloudProvider": "aws"}}})
}

fn custom(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "cluster.k8s.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn pool(kind: &str, name: &str) -> Value {
    let template = json!({"metadata": {"labels": {"pool": name}}, "spec": machine_spec()});
    custom(kind, name, json!({"replicas": 1, "selector": {"matchLabels": {"pool": name}}, "template": template}))
}

fn machine(name: &str) -> Value {
    custom("Machine", name, machine_spec())
}

fn version(object: &Value) -> u64 {
    object.text("/metadata/resourceVersion").parse().unwrap()
}

impl Api {
    pub async fn check_everything(&self) {
        self.status_and_generation().await;
        self.conflicts().await;
        self.finalizers().await;
        self.listing().await;
        self.watching().await;
        self.eviction().await;
        self.cascading_deletion().await;
    }

    async fn send(&self, method: &str, path: &str, body: Value) -> Result<Value, Box<kube::core::Status>> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        match self.0.request_text(request.body(body).unwrap()).await {
            Ok(text) => Ok(serde_json::from_str(&text).unwrap()),
            Err(kube::Error::Api(status)) => Err(status),
            Err(error) => panic!("{method} {path}: {error}"),
        }
    }

    async fn ok(&self, method: &str, path: &str, body: Value) -> Value {
        self.send(method, path, body).await.unwrap_or_else(|status| panic!("{method} {path}: {status:?}"))
    }

    async fn error_code(&self, method: &str, path: &str, body: Value) -> Option<u16> {
        self.send(method, path, body).await.err().map(|status| status.code)
    }

    /// Waits until the object, which is `null` if it does not exist, meets the condition.
    async fn until(&self, path: &str, holds: impl Fn(&Value) -> bool) {
        let poll = async {
            while !holds(&self.send("GET", path, Value::Null).await.unwrap_or_default()) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(120), poll).await.unwrap_or_else(|_| panic!("waiting for {path}"));
    }

    async fn status_and_generation(&self) {
        let (path, status_path) = (format!("{DEPLOYMENTS}/web"), format!("{DEPLOYMENTS}/web/status"));
        let mut manifest = pool("MachineDeployment", "web");
        (manifest["status"], manifest["metadata"]["finalizers"]) = (json!({"replicas": 9}), json!([]));
        manifest["spec"]["paused"] = Value::Null;
        let created = self.ok("POST", DEPLOYMENTS, manifest).await;
        assert_eq!(
            (&created["metadata"]["generation"], &created["status"]),
            (&json!(1), &json!({"observedGeneration": 0}))
        );
        assert_eq!((created["metadata"].get("finalizers"), created["spec"].get("paused")), (None, Some(&Value::Null)));

        let both = |count| json!({"spec": {"replicas": count}, "status": {"replicas": count}});
        let counts =
            |it: Value| json!([it["spec"]["replicas"], it["status"]["replicas"], it["metadata"]["generation"]]);
        assert_eq!(counts(self.ok("PATCH", &path, both(2)).await), json!([2, null, 2]));
        assert_eq!(counts(self.ok("PATCH", &status_path, both(3)).await), json!([2, 3, 2]));
        let label = json!({"metadata": {"labels": {"team": "shop"}}});
        let labelled = self.ok("PATCH", &path, label.clone()).await;
        assert_eq!(version(&self.ok("PATCH", &path, label).await), version(&labelled), "nothing changed");
        assert_eq!(counts(labelled), json!([2, 3, 2]));

        // A Machine has no status subresource, so its status is written with the rest and raises its generation.
        let plain = self.ok("POST", MACHINES, machine("plain")).await;
        assert!(plain.items("/status/conditions").iter().any(|it| it["type"] == "Ready" && it["status"] == "Unknown"));
        let patched = self.ok("PATCH", &format!("{MACHINES}/plain"), json!({"status": {"phase": "Pending"}})).await;
        assert_eq!((patched.text("/status/phase"), &patched["metadata"]["generation"]), ("Pending", &json!(2)));
    }

    async fn conflicts(&self) {
        let (path, manifest) = (format!("{SECRETS}/one"), json!({"metadata": {"name": "one"}}));
        assert_eq!(self.error_code("GET", &path, Value::Null).await, Some(404));
        assert_eq!(self.error_code("PATCH", &path, json!({})).await, Some(404));
        assert_eq!(self.error_code("DELETE", &path, json!({})).await, Some(404));
        let first = self.ok("POST", SECRETS, manifest.clone()).await;
        assert_eq!(self.error_code("POST", SECRETS, manifest).await, Some(409));

        let at_first = json!({"resourceVersion": version(&first).to_string()});
        let patch = json!({"metadata": at_first, "data": {"key": "AA=="}});
        assert!(version(&self.ok("PATCH", &path, patch.clone()).await) > version(&first));
        assert_eq!(self.error_code("PATCH", &path, patch).await, Some(409));
        assert_eq!(self.error_code("PUT", &path, first.clone()).await, Some(409));
        assert_eq!(self.error_code("DELETE", &path, json!({"preconditions": at_first})).await, Some(409));
        assert_eq!(self.error_code("DELETE", &path, json!({"preconditions": {"uid": "other"}})).await, Some(409));
        let deleted = self.ok("DELETE", &path, json!({"preconditions": {"uid": first.text("/metadata/uid")}})).await;
        assert_eq!(deleted["kind"], "Status");
    }

    async fn finalizers(&self) {
        let (path, mut manifest) = (format!("{MACHINES}/kept"), machine("kept"));
        manifest["metadata"]["finalizers"] = json!(["example.com/a"]);
        self.ok("POST", MACHINES, manifest).await;
        let deleting = self.ok("DELETE", &path, json!({})).await;
        assert!(deleting.is_deleting() && deleting["metadata"]["generation"] == 2);
        assert_eq!(version(&self.ok("DELETE", &path, json!({})).await), version(&deleting));

        let with = |finalizers: Value| json!({"metadata": {"finalizers": finalizers}});
        assert_eq!(self.error_code("PATCH", &path, with(json!(["example.com/a", "example.com/b"]))).await, Some(422));
        let reply = self.ok("PATCH", &path, with(json!([]))).await;
        assert_eq!(version(&reply), version(&deleting), "the reply does not show that the object is gone");
        assert_eq!(self.error_code("GET", &path, Value::Null).await, Some(404));
    }

    async fn listing(&self) {
        let secret = |name, role| json!({"metadata": {"name": name, "labels": {"role": role}}});
        for (name, role) in [("c", "x"), ("a", "x"), ("b", "y"), ("d", "x")] {
            self.ok("POST", SECRETS, secret(name, role)).await;
        }
        let names = |page: &Value| page.items("/items").iter().map(Object::name).collect::<String>();
        let path = format!("{SECRETS}?labelSelector=role%3Dx&limit=2");
        let first = self.ok("GET", &path, Value::Null).await;
        let later = self.ok("POST", SECRETS, secret("e", "x")).await;
        let second =
            self.ok("GET", &format!("{path}&continue={}", first.text("/metadata/continue")), Value::Null).await;
        assert_eq!([names(&first), names(&second)], ["ac", "d"]);
        assert_eq!((version(&second), second.text("/metadata/continue")), (version(&first), ""));

        // Even an empty listing of another resource has the version of the cluster's latest write.
        let empty = self.ok("GET", "/api/v1/nodes?fieldSelector=metadata.name%3Dnone", Value::Null).await;
        assert!(empty.items("/items").is_empty() && version(&empty) >= version(&later));
    }

    async fn watch(&self, from: u64) -> Vec<Value> {
        let path = format!("{MACHINES}?watch=true&labelSelector=role%3Dx&timeoutSeconds=2&resourceVersion={from}");
        let stream = self.0.request_stream(http::Request::get(path).body(Vec::new()).unwrap()).await.unwrap();
        stream.lines().map_ok(|line| serde_json::from_str::<Value>(&line).unwrap()).try_collect().await.unwrap()
    }

    async fn watching(&self) {
        let path = format!("{MACHINES}/watched");
        let start = version(&self.ok("POST", MACHINES, machine("watched")).await);
        for labels in [json!({"role": "x"}), json!({"more": "y"}), json!({"role": null}), json!({"role": "x"})] {
            self.ok("PATCH", &path, json!({"metadata": {"labels": labels}})).await;
        }
        self.ok("DELETE", &path, json!({})).await;
        let events = self.watch(start).await;
        let types: Vec<_> = events.iter().map(|event| event.text("/type")).collect();
        assert_eq!(types, ["ADDED", "MODIFIED", "DELETED", "ADDED", "DELETED"]);
        assert!(events.is_sorted_by(|a, b| version(&a["object"]) < version(&b["object"])));

        let too_old = self.watch(1).await;
        assert_eq!((too_old.len(), too_old[0].text("/type"), &too_old[0]["object"]["code"]), (1, "ERROR", &json!(410)));
        assert_eq!(self.watch(start + 1_000_000).await, [] as [Value; 0], "a version from the future is no error");
    }

    async fn eviction(&self) {
        let spec = json!({"nodeName": "node", "containers": [{"name": "main", "image": "shop"}]});
        let pod =
            self.ok("POST", PODS, json!({"metadata": {"name": "api", "labels": {"app": "api"}}, "spec": spec})).await;
        let running = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        self.ok("PATCH", &format!("{PODS}/api/status"), running).await;
        let on = async |node| {
            self.ok("GET", &format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"), Value::Null).await
        };
        assert_eq!([on("node").await.items("/items").len(), on("other").await.items("/items").len()], [1, 0]);

        let budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
        let spec = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": "api"}}});
        self.ok("POST", budgets, json!({"metadata": {"name": "api"}, "spec": spec})).await;
        let path = format!("{PODS}/api/eviction");
        let eviction = |uid: &str| {
            let options = json!({"preconditions": {"uid": uid}});
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "api"}, "deleteOptions": options})
        };
        let refusal = self.send("POST", &path, eviction(pod.text("/metadata/uid"))).await.unwrap_err();
        let cause = &refusal.details.as_ref().unwrap().causes[0];
        assert_eq!((refusal.code, cause.reason.as_str()), (429, "DisruptionBudget"));
        assert!(cause.message.starts_with("The disruption budget api "), "{cause:?}");

        self.ok("DELETE", &format!("{budgets}/api"), json!({})).await;
        assert_eq!(self.error_code("POST", &path, eviction("other")).await, Some(409));
        let mut dry_run = eviction(pod.text("/metadata/uid"));
        dry_run["deleteOptions"]["dryRun"] = json!(["All"]);
        self.ok("POST", &path, dry_run).await;
        assert!(!self.ok("GET", &format!("{PODS}/api"), Value::Null).await.is_deleting());
        self.ok("POST", &path, eviction(pod.text("/metadata/uid"))).await;
        assert!(self.ok("GET", &format!("{PODS}/api"), Value::Null).await.is_deleting());
        self.ok("DELETE", &format!("{PODS}/api"), json!({"gracePeriodSeconds": 0})).await;
        assert_eq!(self.error_code("POST", &path, eviction(pod.text("/metadata/uid"))).await, Some(404));
    }

    /// A set has the finalizer `foregroundDeletion` from the start, which a deletion keeps unless it names a policy.
    async fn cascading_deletion(&self) {
        for (name, policy) in [("default", None), ("background", Some("Background")), ("orphan", Some("Orphan"))] {
            let (set_path, machine_path) = (format!("{SETS}/{name}"), format!("{MACHINES}/{name}"));
            let (mut set, mut machine) = (pool("MachineSet", name), machine(name));
            set["metadata"]["finalizers"] = json!(["foregroundDeletion"]);
            let set = self.ok("POST", SETS, set).await;
            machine["metadata"]["finalizers"] = json!(["example.com/a"]);
            machine["metadata"]["ownerReferences"] = json!([{
                "apiVersion": set["apiVersion"], "kind": "MachineSet", "name": name, "uid": set.text("/metadata/uid"),
                "controller": true, "blockOwnerDeletion": true,
            }]);
            self.ok("POST", MACHINES, machine).await;
            // The real garbage collector must have seen the Machine. It has once it has collected a later one.
            let mut marker = self::machine("marker");
            marker["metadata"]["ownerReferences"] =
                json!([{"apiVersion": set["apiVersion"], "kind": "MachineSet", "name": "gone", "uid": "gone"}]);
            self.ok("POST", MACHINES, marker).await;
            self.until(&format!("{MACHINES}/marker"), Value::is_null).await;

            self.ok("DELETE", &set_path, json!({"propagationPolicy": policy})).await;
            if policy == Some("Orphan") {
                self.until(&set_path, Value::is_null).await;
                let machine = self.ok("GET", &machine_path, Value::Null).await;
                assert_eq!((machine.items("/metadata/ownerReferences").len(), machine.is_deleting()), (0, false));
                continue;
            }
            self.until(&machine_path, Object::is_deleting).await;
            assert_eq!(self.error_code("GET", &set_path, Value::Null).await, policy.map(|_| 404));
            self.ok("PATCH", &machine_path, json!({"metadata": {"finalizers": null}})).await;
            self.until(&set_path, Value::is_null).await;
        }
    }
}
