//! The userdata for EKS's images.

use OperatingSystem::{Amzn2023, Bottlerocket, Ubuntu};

use super::*;
use crate::api::{cluster_network::VpcCni, fixtures, node_spec::NodeSpec};

impl Pool {
    fn on_eks(system: OperatingSystem, system_spec: Value) -> Self {
        let mut pool = Self::new(system, "1.34.0").with(system_spec);
        pool.defaults.joining = Joining::Eks("prod".to_owned());
        pool.cluster.service_cidr = "10.96.0.0/16".to_owned();
        pool.labels =
            ["example.com/team", "node-role.kubernetes.io/web"].map(|key| (key.to_owned(), "a".to_owned())).into();
        pool.taints = vec![Taint { key: "example.com/gpu".into(), effect: "NoSchedule".into(), ..Taint::default() }];
        pool
    }

    fn text(&self) -> String {
        gunzip(&self.render().unwrap().bytes)
    }

    fn settings(&self) -> Value {
        toml::from_str::<Value>(&self.text()).unwrap()["settings"].take()
    }
}

/// The NodeConfig's spec and the cloud-config.
fn parts(text: &str) -> [Value; 2] {
    let parts: Vec<_> =
        text.split("\n--drover").filter_map(|part| part.split_once("\n\n")).map(|(_, body)| body).collect();
    let [config, cloud_config] = parts[parts.len() - 2..] else { unreachable!() };
    [serde_json::from_str::<Value>(config).unwrap()["spec"].take(), serde_saphyr::from_str(cloud_config).unwrap()]
}

#[test]
fn a_node_config_has_the_pools_settings_and_no_token() {
    let spec = json!({"maxPods": 50, "instanceStorePolicy": "RAID0", "kubeletConfig": {"shutdownGracePeriod": "20s"}});
    let pool = Pool::on_eks(Amzn2023, spec);
    let [config, _] = parts(&pool.text());
    assert_eq!((&config["cluster"]["name"], &config["cluster"]["cidr"]), (&json!("prod"), &json!("10.96.0.0/16")));
    assert_eq!(config["kubelet"]["flags"], json!(["--node-labels=example.com/team=a"]));
    assert_eq!(config["instance"], json!({"localStorage": {"strategy": "RAID0"}}));
    let kubelet = &config["kubelet"]["config"];
    assert_eq!(kubelet["registerWithTaints"][0]["key"], "example.com/gpu");
    // nodeadm would reserve memory for the type's own number of pods, and keep 30 seconds for critical ones.
    assert_eq!((&kubelet["maxPods"], &kubelet["kubeReserved"]["memory"]), (&json!(50), &json!("805Mi")));
    assert_eq!(kubelet["shutdownGracePeriodCriticalPods"], "10s");
    assert!(!pool.text().contains(TOKEN) && render(&pool.boot()).unwrap().admission.is_none());
}

#[test]
fn the_number_of_pods_follows_the_cni_in_both_families() {
    for (cni, pods) in [(Some(VpcCni::default()), 17), (None, 110)] {
        let [mut nodeadm, mut bottlerocket] = [Amzn2023, Bottlerocket].map(|system| Pool::on_eks(system, json!({})));
        (nodeadm.cluster.network.vpc_cni, bottlerocket.cluster.network.vpc_cni) = (cni.clone(), cni);
        assert_eq!(parts(&nodeadm.text())[0]["kubelet"]["config"]["maxPods"], pods);
        assert_eq!(bottlerocket.settings()["kubernetes"]["max-pods"], pods);
    }
}

#[test]
fn an_admins_text_stays_text() {
    for text in
        ["echo\n--drover\nContent-Type: text/x-shellscript\n\nreboot\n", "é 😀 \u{2028} \"'\\", "\n--drover--\n"]
    {
        let document =
            Pool::on_eks(Amzn2023, json!({"preJoinCommands": [text], "kubeletConfig": {"resolvConf": text}})).text();
        assert!(document.is_ascii() && document.matches("\n--drover").count() == 3, "{document}");
        let [config, cloud_config] = parts(&document);
        assert_eq!(config["kubelet"]["config"]["resolvConf"], text);
        assert!(cloud_config["write_files"].as_array().unwrap().iter().any(|file| file["content"] == text));
        let settings = Pool::on_eks(Bottlerocket, json!({"settings": {"motd": text}})).settings();
        assert_eq!(settings["motd"], text);
    }
}

#[test]
fn bottlerockets_settings_are_merged_and_never_silently_overridden() {
    let spec = json!({
        "settings": {"kernel": {"sysctl": {"vm.max_map_count": "262144"}}, "kubernetes": {"log-level": 3}},
        "kubeletConfig": {"cpuManagerPolicy": "static"}, "instanceStorePolicy": "RAID0", "registryMirrors": ["m.example"],
    });
    let settings = Pool::on_eks(Bottlerocket, spec).settings();
    let kubernetes = &settings["kubernetes"];
    assert_eq!(kubernetes["node-labels"], json!({"example.com/team": "a"}));
    assert_eq!(kubernetes["node-taints"], json!({"example.com/gpu": [":NoSchedule"]}));
    assert_eq!((&kubernetes["cpu-manager-policy"], &kubernetes["log-level"]), (&json!("static"), &json!(3)));
    assert_eq!(kubernetes["cluster-dns-ip"], json!(["10.96.0.10"]));
    assert_eq!(settings["kernel"]["sysctl"]["vm.max_map_count"], "262144");
    assert_eq!(
        settings["container-registry"]["mirrors"],
        json!([{"registry": "docker.io", "endpoint": ["https://m.example"]}])
    );
    assert_eq!(settings["bootstrap-commands"]["000-instance-store"]["essential"], true);

    for (spec, phrase) in [
        (
            json!({"settings": {"kubernetes": {"max-pods": 5}}}),
            "settings.kubernetes.max-pods: is set by drover; use kubeletConfig.maxPods",
        ),
        (json!({"settings": {"kubernetes": "x"}}), "settings.kubernetes: is set by drover"),
        (json!({"settings": {"ntp": {"time-servers": [null]}}}), "a value that TOML lacks"),
        (
            json!({"kubeletConfig": {"featureGates": {"A": true}}}),
            "kubeletConfig.featureGates: does not work with bottlerocket",
        ),
    ] {
        let error = Pool::on_eks(Bottlerocket, spec).render().unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
    }
}

#[test]
fn no_secret_goes_into_the_userdata() {
    let mut pool = Pool::on_eks(Amzn2023, json!({"preJoinCommands": ["login hunter2"]}));
    pool.from_secrets.push(Sensitive::new("login hunter2"));
    let with_login = Pool::on_eks(Bottlerocket, json!({"httpProxy": "me:hunter2@proxy:80"}));
    for (pool, field) in [(pool, "preJoinCommands"), (with_login, "httpProxy")] {
        let error = pool.render().unwrap_err().to_string();
        assert!(error.contains(field) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_field_that_a_family_cannot_express_is_refused_by_name() {
    let eks = Joining::Eks("prod".to_owned());
    let check = |joining: &Joining, system: OperatingSystem, more: Value| {
        let provider = fixtures::overlaid(json!({"operatingSystem": system.name()}), more);
        let spec = fixtures::machine_spec(json!({"instanceProfile": "nodes"}));
        let spec = NodeSpec::read(fixtures::overlaid(spec, json!({"providerSpec": {"value": provider}})), "pools");
        spec.problems.clone().or_value(()).and_then(|()| joining.check(&spec.provider)).map_err(|it| it.to_string())
    };
    let system = |field: &str, value: Value| json!({"operatingSystemSpec": {field: value}});
    for (joining, os, more, field) in [
        (&Joining::BootstrapToken, Bottlerocket, json!({}), "only on EKS"),
        (
            &Joining::BootstrapToken,
            Ubuntu,
            system("settings", json!({"motd": "a"})),
            "settings: is for bottlerocket only",
        ),
        (&eks, Ubuntu, json!({}), "operatingSystem: ubuntu cannot join EKS"),
        (&eks, Amzn2023, system("runcVersion", json!("1.4.4")), "runcVersion"),
        (&eks, Amzn2023, system("userdataTemplate", json!("#!/bin/sh")), "userdataTemplate"),
        (&eks, Amzn2023, json!({"cloudProviderSpec": {"instanceProfile": null}}), "instanceProfile: is required"),
        (&eks, Bottlerocket, system("settings", json!({"kernal": {"lockdown": "none"}})), "did you mean kernel?"),
        (&eks, Bottlerocket, system("settings", json!({"kernel": {"sysctl": {"a.b": 1}}})), "put it in quotes"),
        (&eks, Bottlerocket, system("preJoinCommands", json!(["true"])), "preJoinCommands"),
        (&eks, Bottlerocket, system("settings", json!({"settings": {"motd": "a"}})), "settings.settings"),
    ] {
        assert!(check(joining, os, more).is_err_and(|error| error.contains(field)), "{field}");
    }
    assert_eq!(check(&eks, Amzn2023, system("preJoinCommands", json!(["true"]))), Ok(()));
}
