//! Whatever an admin writes reaches the node unchanged, and nothing on the way runs it.

use proptest::{prelude::*, sample::select, strategy::ValueTree, test_runner::TestRunner};

use super::*;
use crate::api::system::{Subscription, SubscriptionLogin, environment, registry::RegistryLogin};

fn hostile() -> impl Strategy<Value = String> {
    const PIECES: &[&str] = &[
        "\"",
        "'",
        "\\",
        "\n",
        "\r\n",
        "\t",
        " ",
        "$(echo run)",
        "`echo run`",
        "${HOME}",
        "%h",
        "{{ token }}",
        "{% if",
        "#",
        ": ",
        "- ",
        "\n---\n",
        "|",
        "é",
        "日本",
        "🐑",
        "\u{85}",
        "\u{2028}",
        "\u{feff}",
        "\x7f",
        "\x1b",
        "yes",
        "0600",
    ];
    let piece = prop_oneof![3 => select(PIECES).prop_map(str::to_owned), 1 => "[a-z]{1,3}\n?", 1 => "[^\\x00]"];
    prop::collection::vec(piece, 1..8).prop_map(|pieces| pieces.concat())
}

/// Puts `text` in every free field, bypassing the checks that would refuse it in some of them.
fn pool_full_of(system: OperatingSystem, text: &str) -> Pool {
    let secret = || Sensitive::new(text);
    let mut pool = Pool::new(system, "1.26.0");
    pool.provider = CloudProvider::InTree;
    pool.cloud_config = Some(secret());
    pool.keys = vec![text.to_owned()];
    pool.ca_key = Some(text.to_owned());
    pool.token = secret();
    pool.region = text.to_owned();
    pool.cluster.api_server = format!("{text}.");
    pool.labels = [(format!("{text}!"), String::new()), ("a".to_owned(), format!("{text}!"))].into();
    pool.spec.pre_join_commands = vec![secret()];
    pool.spec.post_join_commands = vec![secret()];
    pool.spec.environment.download_mirror = Some(secret());
    pool.spec.environment.registry_credentials =
        [text, "r.example"].map(|pattern| RegistryLogin { pattern: pattern.to_owned(), auth: secret() }).into();
    pool.spec.subscription = Some(Subscription {
        login: SubscriptionLogin::Password { user: secret(), password: secret(), auto_attach: false },
        organization: Some(text.to_owned()),
        satellite: None,
    });
    pool
}

/// What bash holds in each variable after it has sourced `file`.
fn sourced(file: &str, names: &[&str]) -> Vec<String> {
    let script = r#"source <(printf %s "$0"); for name; do printf '%s\0' "${!name}"; done"#;
    let (passed, output) = tools::run(tools::command("bash").args(["-euc", script, file]).args(names));
    assert!(passed, "{output}");
    output.split_terminator('\0').map(str::to_owned).collect()
}

fn assert_unchanged(document: &Value, pool: &Pool, text: &str) {
    let disk = Disk::of(document).with(pool.withheld());
    let key = document.pointer("/ssh_authorized_keys/0").or(document.pointer("/passwd/users/0/sshAuthorizedKeys/0"));
    assert_eq!(key.unwrap(), text);
    for path in ["/etc/drover/preJoinCommands/0", "/etc/drover/postJoinCommands/0", "/etc/kubernetes/cloud-config"] {
        assert_eq!(disk.read(path), text);
    }
    assert_eq!(disk.read("/etc/drover/ssh-ca.pub"), format!("{text}\n"));

    let kubeconfig: Value = serde_saphyr::from_str(disk.read(kubelet::BOOTSTRAP_KUBECONFIG_PATH)).unwrap();
    assert_eq!(kubeconfig["users"][0]["user"]["token"], text);
    let docker: Value = serde_json::from_str(disk.read("/etc/drover/registry.json")).unwrap();
    assert_eq!(docker["auths"][text]["auth"], text);
    let containerd: toml::Table = disk.read("/etc/containerd/config.toml").parse().unwrap();
    let logins = &containerd["plugins"]["io.containerd.grpc.v1.cri"]["registry"]["configs"];
    assert_eq!(logins["r.example"]["auth"]["auth"].as_str(), Some(text));

    let names = ["DOWNLOAD_MIRROR", "RHSM_USER", "RHSM_PASSWORD", "RHSM_ORGANIZATION", "API_SERVER", "NODE_DOMAIN"];
    let expected = [text, text, text, text, &format!("{text}."), &format!("{text}.compute.internal")];
    let settings = [disk.read("/etc/drover/node.env"), disk.read("/etc/drover/logins.env")].concat();
    assert_eq!(sourced(&settings, &names), expected);
    assert!(!disk.read("/etc/systemd/system/kubelet.service").contains("--node-labels"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..crate::api::property_tests::seeded() })]

    #[test]
    fn in_every_field(text in hostile(), system in select(scripted_systems())) {
        let pool = pool_full_of(system, &text);
        assert_unchanged(&pool.document(), &pool, &text);
    }

    #[test]
    fn in_a_proxy_password(password in "([$'()!;&*=a]|%40|[$]HOME){1,8}") {
        let url = format!("http://me:{password}@proxy.example:3128");
        let mut pool = Pool::new(OperatingSystem::Ubuntu, "1.34.3");
        pool.spec.environment.http_proxy = Some(environment::proxy_url(&url).unwrap());
        prop_assert_eq!(sourced(pool.disk().read("/etc/drover/proxy.env"), &["HTTPS_PROXY"]), [url]);
    }

    #[test]
    fn in_a_taint_it_is_refused(text in hostile()) {
        let mut pool = Pool::new(OperatingSystem::Ubuntu, "1.20.0");
        pool.taints = vec![Taint { key: format!("a{text} b"), effect: "NoSchedule".to_owned(), ..Taint::default() }];
        prop_assert_eq!(pool.render().unwrap_err().field, "taints[0]");
    }

    #[test]
    fn through_the_filters_of_a_custom_template(text in hostile()) {
        let output = |template: &str| {
            let mut pool = Pool::new(OperatingSystem::Ubuntu, "1.34.3").with(json!({"userdataTemplate": template}));
            pool.token = Sensitive::new(&text);
            gunzip(&pool.render().unwrap().bytes)
        };
        prop_assert_eq!(sourced(&output("T={{ token | shell }}"), &["T"]), [text.as_str()]);
        let document: Value = serde_saphyr::from_str(&output("t: {{ token | yaml }}")).unwrap();
        prop_assert_eq!(&document["t"], &text);
    }
}

#[test]
fn through_cloud_inits_own_yaml_parser() {
    let Some(mut python) = tools::cloud_init_python() else { return };
    let mut runner = TestRunner::default();
    let texts: Vec<_> = (0..60).map(|_| hostile().new_tree(&mut runner).unwrap().current()).collect();
    let directory = tempfile::tempdir().unwrap();
    let script = "import gzip, json, sys\nfrom cloudinit import safeyaml\n\
                  for path in sys.argv[1:]: print(json.dumps(safeyaml.load(gzip.open(path).read())))";
    python.args(["-c", script]);
    for (index, text) in texts.iter().enumerate() {
        let path = directory.path().join(index.to_string());
        fs::write(&path, pool_full_of(OperatingSystem::Rhel, text).render().unwrap().bytes).unwrap();
        python.arg(path);
    }
    let (passed, output) = tools::run(&mut python);
    assert!(passed && output.lines().count() == texts.len(), "{output}");
    for (line, text) in output.lines().zip(&texts) {
        assert_unchanged(&serde_json::from_str(line).unwrap(), &pool_full_of(OperatingSystem::Rhel, text), text);
    }
}
