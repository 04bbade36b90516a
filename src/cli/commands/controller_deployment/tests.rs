use super::*;
use crate::api::{config_var::Sensitive, instance_spec::Identity};

fn decode(object: Value) -> ControllerDeployment {
    ControllerDeployment::decode(object).unwrap()
}

fn with_container(container: Value) -> ControllerDeployment {
    decode(json!({"spec": {"template": {"spec": {"containers": [container]}}}}))
}

#[test]
fn an_edit_keeps_the_fields_of_a_newer_api_server() {
    let object = |image: &str, env: Value| {
        let container = json!({"name": "drover", "image": image, "env": env, "futureRule": {"a": 1}});
        let volumes = json!([{"name": "v", "futureSource": {}}]);
        let pod = json!({"containers": [{"name": "sidecar", "future": 1}, container], "volumes": volumes, "future": 2});
        json!({"metadata": {"name": "drover"}, "spec": {"template": {"spec": pod}, "futurePolicy": "x"}})
    };
    let from_future = |name: &str| json!({"name": name, "valueFrom": {"futureRef": {"key": "k"}}});
    let stored = object("old", json!([from_future("GONE"), from_future("KEPT"), from_future("REPLACED")]));
    let mut deployment = decode(stored.clone());
    assert_eq!(deployment.to_json(), stored);

    deployment.set_image("new");
    deployment.remove_variable("GONE");
    deployment.set_variable(from_secret("REPLACED", "s", "k"));
    let replaced = json!({"name": "REPLACED", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}});
    assert_eq!(deployment.to_json(), object("new", json!([from_future("KEPT"), replaced])));
}

#[test]
fn a_flag_is_replaced_in_its_place_however_it_is_spelt() {
    let mut deployment = with_container(json!({"args": ["run", "-a", "1", "--b", "--m=x", "--m=y"]}));
    deployment.set_flags(&["--c=3", "--m=z", "--a=2"].map(String::from));
    assert_eq!(deployment.to_json(), with_container(json!({"args": ["run", "--a=2", "--b", "--m=z", "--c=3"]})).stored);
    assert_eq!(deployment.flag("b").as_deref(), Some("true"));
}

#[test]
fn only_the_credentials_that_a_spec_leaves_open_are_filled_in() {
    let filled_in = |names: &[&str]| {
        let env: Vec<_> = names.iter().map(|name| plain_variable(name, "from-env")).collect();
        let role_arn = Some("own".to_owned());
        let mut identity = Identity { region: String::new(), keys: None, role_arn, external_id: None };
        with_container(json!({ "env": env })).fill_in_credentials(&mut identity, &Sources::new());
        identity
    };
    let identity = filled_in(&["AWS_ASSUME_ROLE_ARN", "AWS_ASSUME_ROLE_EXTERNAL_ID"]);
    assert_eq!(identity.role_arn.as_deref(), Some("own"));
    assert_eq!(identity.external_id, Some(Sensitive::new("from-env")));
    assert!(filled_in(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]).keys.is_some());
    assert!(filled_in(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]).keys.is_none());
}

#[test]
fn starting_undoes_stopping() {
    let stored = json!({"metadata": {"annotations": {}}, "spec": {"replicas": 3}});
    let mut running = decode(stored.clone());
    running.stop();
    running.stop();
    let mut stopped = decode(running.to_json());
    assert_eq!((stopped.replicas(), stopped.stopped_replicas()), (0, Some(3)));
    stopped.start();
    assert_eq!(stopped.to_json(), stored);
}

#[test]
fn a_pod_that_cannot_start_explains_the_wait() {
    let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": "a"}}});
    let starting = decode(json!({ "spec": spec }));
    let waiting = json!({"waiting": {"reason": "ErrImagePull", "message": "no such image"}});
    let status = json!({"containerStatuses": [{"state": waiting}]});
    let pod = |app| json!({"metadata": {"name": "p", "labels": {"app": app}}, "status": status});
    assert_eq!(starting.why_not_ready(&[pod("a")]).unwrap(), "pod p: ErrImagePull: no such image");
    assert_eq!(starting.why_not_ready(&[pod("b")]).unwrap(), "0 of 2 pods are ready");
    let rolling =
        decode(json!({"spec": spec, "status": {"replicas": 3, "updatedReplicas": 1, "availableReplicas": 2}}));
    assert_eq!(rolling.why_not_ready(&[]).unwrap(), "0 of 2 new pods are ready");
}
