//! What the settings and the version table do to the document.

use OperatingSystem::{Amzn2, Flatcar, Ubuntu};

use super::*;

#[test]
fn every_system_has_room_for_the_ssh_keys_that_the_manual_says() {
    for system in scripted_systems() {
        let with_keys = |count| {
            let mut pool = Pool { keys: (0..count).map(rsa_4096_key).collect(), ..Pool::new(system, "1.34.3") };
            // As large as kubeadm's CA.
            pool.cluster.ca_pem = STANDARD.encode(noise(99, 830));
            pool
        };
        let (plain, full) = (with_keys(1), with_keys(if system == Flatcar { 5 } else { 12 }));
        println!("{}: {:?} with one key, and {:?} when full", system.name(), plain.render(), full.render());
        assert_eq!(full.render().unwrap(), full.render().unwrap());
        assert!(plain.withheld().is_none());
        let files = |pool: &Pool| {
            pool.disk().0.into_iter().filter(|(path, _)| path != files::SETTINGS_PATH).collect::<Vec<_>>()
        };
        assert_eq!(files(&plain), files(&full), "{system:?}");
    }
}

#[test]
fn flatcars_readable_text_writes_the_same_files_as_its_bytes() {
    let pool = Pool::elaborate(Flatcar, "1.34.3");
    assert_eq!(
        Disk::of(&serde_json::from_str(pool.render().unwrap().text.expose()).unwrap()).0,
        Disk::of(&pool.document()).0
    );
}

#[test]
fn too_large_gives_the_size_and_the_largest_part_first() {
    for system in [Ubuntu, Flatcar] {
        let pool = Pool::new(system, "1.34.3").with(json!({"postJoinCommands": [STANDARD.encode(noise(0, 17_000))]}));
        assert!(pool.render().unwrap_err().message.contains("bytes: postJoinCommands 17"));
        let pool = Pool { keys: (0..30).map(rsa_4096_key).collect(), ..Pool::new(system, "1.34.3") };
        let message = pool.render().unwrap_err().message;
        let size: usize = message.split(' ').nth(1).unwrap().parse().unwrap();
        assert!(size > MAX_BYTES && message.contains("bytes: sshPublicKeys 1"), "{message}");
    }
}

#[test]
fn only_root_can_read_secrets() {
    for system in scripted_systems() {
        let disk = Pool::elaborate(system, "1.34.3").disk();
        for secret in [TOKEN, "hunter2", "bWU6cHc=", "echo pre"] {
            let modes: Vec<_> = disk.0.values().filter(|(_, text)| text.contains(secret)).map(|it| it.0).collect();
            assert!(!modes.is_empty() && modes.iter().all(|mode| *mode == 0o600), "{system:?} {secret}");
        }
    }
}

#[test]
fn every_version_gets_its_runtime_and_taints_in_exactly_one_place() {
    for minor in versions::OLDEST..=versions::NEWEST {
        let disk = Pool::elaborate(Ubuntu, &format!("1.{minor}.0")).disk();
        let (flags, config) = (disk.kubelet_flags().join(" "), disk.kubelet_config());
        for (flag, field) in [
            ("--container-runtime-endpoint=", "containerRuntimeEndpoint"),
            ("--register-with-taints=", "registerWithTaints"),
        ] {
            assert_ne!(flags.contains(flag), config.get(field).is_some(), "1.{minor} {field}");
        }
        assert!(flags.contains("--node-labels=node.kubernetes.io/class=a,pool=a "), "{flags}");
        if minor >= 35 {
            assert!(!flags.contains("--pod-infra-container-image") && config["failCgroupV1"] == false);
        }
    }
    assert!(Pool::new(Ubuntu, "1.11.9").render().unwrap_err().message.contains("too old"));
}

#[test]
fn a_kubelet_that_is_newer_than_drover_is_set_up_like_the_newest_with_a_warning() {
    let [known, unknown] =
        [versions::NEWEST, versions::NEWEST + 5].map(|minor| Pool::new(Ubuntu, &format!("1.{minor}.0")));
    assert_eq!(known.disk().kubelet_flags(), unknown.disk().kubelet_flags());
    assert_eq!([known, unknown].map(|pool| warnings(Ubuntu, &pool.kubelet).len()), [0, 1]);
    assert!(warnings(OperatingSystem::Amzn2, &"1.34.3".parse().unwrap())[0].contains("no security updates"));
}

#[test]
fn a_node_can_pull_from_ecr_in_every_partition() {
    for (region, pattern) in [
        ("eu-central-1", "*.dkr.ecr.*.amazonaws.com"),
        ("us-gov-west-1", "*.dkr.ecr-fips.*.amazonaws.com"),
        ("cn-north-1", "*.dkr-ecr.*.on.amazonwebservices.com.cn"),
        ("eusc-de-east-1", "*.dkr.ecr.*.amazonaws.eu"),
        ("eu-isoe-west-1", "*.dkr.ecr.*.cloud.adc-e.uk"),
        ("us-iso-east-1", "*.dkr.ecr.*.c2s.ic.gov"),
        ("us-isob-east-1", "*.dkr.ecr.*.sc2s.sgov.gov"),
        ("us-isof-south-1", "*.dkr.ecr.*.csp.hci.ic.gov"),
    ] {
        let pool = Pool { region: region.to_owned(), ..Pool::new(Ubuntu, "1.34.3") };
        assert!(pool.render().unwrap().text.expose().contains(&format!("- \"{pattern}\"")), "{region}");
    }
}

#[test]
fn what_a_kubelet_cannot_do_is_refused_before_launch() {
    let in_tree = Pool { provider: CloudProvider::InTree, ..Pool::new(Ubuntu, "1.27.0") };
    assert!(in_tree.render().unwrap_err().message.contains("no in-tree AWS provider"));
    let mut early = Pool::new(Ubuntu, "1.29.0");
    early.settings.image_maximum_gc_age = Some("1h".to_owned());
    assert!(early.render().unwrap_err().field.contains("ImageMaximumGCAge"));
    assert!(warnings(Ubuntu, &"1.12.2".parse().unwrap())[0].contains("cgroup v1"));
    assert!(!warnings(Amzn2, &"1.12.2".parse().unwrap()).concat().contains("cgroup"));
}

#[test]
fn annotations_change_only_the_keys_that_they_name() {
    let mut pool = Pool::elaborate(Ubuntu, "1.34.3");
    pool.defaults.feature_gates.insert("NodeSwap".to_owned(), true);
    pool.settings.feature_gates.insert("NodeSwap".to_owned(), false);
    let config = pool.disk().kubelet_config();
    assert_eq!(config["maxPods"], 90);
    assert_eq!(config["kubeReserved"], json!({"cpu": "200m", "memory": "1Gi", "ephemeral-storage": "1Gi"}));
    assert_eq!(config["evictionHard"]["memory.available"], "5%");
    assert_eq!(config["evictionHard"]["nodefs.available"], "10%");
    assert_eq!(config["featureGates"], json!({"NodeSwap": false, "RotateKubeletServerCertificate": true}));
}

#[test]
fn registries_get_their_mirrors_and_logins() {
    let disk = Pool::elaborate(Ubuntu, "1.34.3").disk();
    let hosts = |name: &str| -> Value {
        toml::from_str(disk.read(&format!("/etc/containerd/certs.d/{name}/hosts.toml"))).unwrap()
    };
    let mirror = json!({"capabilities": ["pull", "resolve"], "skip_verify": true, "override_path": true});
    assert_eq!(hosts("docker.io"), json!({"host": {"https://mirror.example:5000/v2/hub": mirror}}));
    assert_eq!(hosts("_default")["host"]["http://cache.example"], json!({"capabilities": ["pull", "resolve"]}));
    assert!(hosts("mirror.example:5000")["host"]["http://mirror.example:5000"].is_object());
    assert!(disk.read("/etc/containerd/config.toml").contains(r#"configs."registry-1.docker.io".auth"#));
    assert!(disk.read("/etc/kubernetes/credential-providers.yaml").contains("*.dkr-ecr-fips.*.on.aws"));
    assert!(disk.read("/etc/drover/proxy.env").contains(",.cluster.local,api.example,10.96.0.1,.corp.example\""));
}

#[test]
fn flatcar_updates_itself_only_when_asked() {
    let masked = |spec| {
        let document = Pool::new(Flatcar, "1.34.3").with(spec).document();
        let units = document["systemd"]["units"].as_array().unwrap().iter();
        units.filter(|unit| unit["mask"] == true).map(|unit| unit["name"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(masked(json!({})), ["update-engine.service", "locksmithd.service"]);
    assert_eq!(masked(json!({"unattendedUpgrades": true})), ["locksmithd.service"]);
    let mut reboots = json!({"unattendedUpgrades": true, "unattendedReboots": true});
    assert!(masked(reboots.clone()).is_empty());
    reboots["disableLocksmithD"] = true.into();
    assert_eq!(masked(reboots), ["locksmithd.service"]);
}

fn with_template(system: OperatingSystem, template: &str) -> Pool {
    Pool::new(system, "1.34.3").with(json!({"userdataTemplate": template}))
}

#[test]
fn a_custom_template_can_extend_the_built_in_one() {
    let document =
        with_template(Ubuntu, "\u{feff}{{ defaultUserdata }}\r\nhostname: v{{ kubeletVersion }}\r\n").document();
    assert_eq!(document["hostname"], "v1.34.3");
    assert!(Disk::of(&document).read(kubelet::BOOTSTRAP_KUBECONFIG_PATH).contains(TOKEN));
    let ignition = with_template(Flatcar, r#"{ "server": {{ apiServer | tojson }} }"#).render().unwrap();
    assert_eq!(ignition.bytes, br#"{"server":"https://api.example:6443"}"#);
    assert_eq!(
        Disk::of(&with_template(Flatcar, "{{ defaultUserdata }}").document()).0.len(),
        Pool::new(Flatcar, "1.34.3").disk().0.len()
    );
}

#[test]
fn a_bad_template_is_explained_without_the_token() {
    let cases = [
        (Ubuntu, "{{ kubeletVersoin }}", "did you mean kubeletVersion?"),
        (Ubuntu, "#!/bin/bash\necho ${#list}", "syntax error at line 2"),
        (Ubuntu, "\n{{ token | int }}", "at line 2"),
        (Ubuntu, "{% include token %}", "template not found"),
        (Ubuntu, "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "runs too long"),
        (Ubuntu, "{{ token * 99999 }}", "writes too much"),
        (Ubuntu, "{# nothing #}", "no output"),
        (Ubuntu, "{{ defaultUserdata }}\nruncmd: [date]", "`runcmd:` twice"),
        (Flatcar, "{\"token\": {{ token }}}", "no valid JSON"),
    ];
    for (system, template, complaint) in cases {
        let problem = with_template(system, template).render().unwrap_err().to_string();
        assert!(problem.contains("userdataTemplate") && problem.contains(complaint), "{problem}");
        assert!(!problem.contains(TOKEN), "{problem}");
    }
}

#[test]
fn the_domain_and_the_number_of_pods_follow_the_cluster_unless_the_pool_writes_them() {
    let mut pool = Pool::elaborate(Ubuntu, "1.34.3");
    pool.cluster.network.domain = Some("found.example".to_owned());
    pool.cluster.network.vpc_cni = Some(Default::default());
    let followed = |pool: &Pool| {
        let config = kubelet_config::complete(&pool.boot()).unwrap();
        format!("{} {}", config["clusterDomain"], config["maxPods"])
    };
    (pool.spec.max_pods, pool.settings.max_pods) = (None, Some(110));
    assert_eq!(followed(&pool), "\"corp.example\" 110");
    (pool.spec.kubelet_config, pool.settings.max_pods) = Default::default();
    assert_eq!(followed(&pool), "\"found.example\" 17");
    assert!(pool.disk().read("/etc/drover/proxy.env").contains(",.found.example\""));
}
