//! How a node gets its first certificate and its passwords. The lab checks its signature.

use OperatingSystem::{Rhel, Ubuntu};

use super::{
    simulated_node::{CERTIFICATE, Node},
    *,
};
use crate::api::reason::Reason;

#[test]
fn no_password_is_in_the_userdata_and_the_node_gets_each_with_its_certificate() {
    let settings = json!({
        "httpProxy": "http://me:hunter1@proxy.example:3128",
        "registryCredentials": r#"{"auths": {"r.example": {"auth": "bWU6aHVudGVyMg=="}}}"#,
        "rhelSubscriptionManagerUser": "me", "rhelSubscriptionManagerPassword": "hunter3",
        "containerdConfig": "[plugins.'io.containerd.grpc.v1.cri'.registry.configs.a.auth]\npassword = 'hunter4'",
        "preJoinCommands": ["echo plain >>/var/commands", "echo hunter5 $https_proxy >>/var/commands"],
    });
    let mut pool = Pool::new(Rhel, "1.26.0").with(settings);
    (pool.provider, pool.cloud_config) = (CloudProvider::InTree, Some(Sensitive::new("hunter6")));
    pool.from_secrets = ["echo hunter5 $https_proxy >>/var/commands\n", "hunter6"].map(Sensitive::new).into();
    pool.spec.environment.download_mirror = Some(Sensitive::new("https://me:hunter7@mirror.example"));
    for system in scripted_systems() {
        pool.system = system;
        for (path, (_, content)) in Disk::of(&pool.document()).0 {
            assert!(!content.contains("hunter") && !content.contains("bWU6aHVudGVyMg"), "{system:?} {path}");
        }
    }
    assert!(pool.disk().read("/etc/drover/logins.env").contains("hunter7"));

    pool.system = Rhel;
    let Some(node) = Node::new(pool) else { return };
    node.joins();
    assert_eq!(node.read("var/commands"), "plain\nhunter5 http://me:hunter1@proxy.example:3128\n");
    assert!(node.read("var/calls").contains("--password=hunter3"));
    assert!(node.read("var/lib/kubelet/config.json").contains("bWU6aHVudGVyMg=="));
    assert!(node.read("etc/containerd/config.toml").contains("hunter4"));
    assert_eq!(node.read("etc/kubernetes/cloud-config"), "hunter6");
    for path in ["etc/drover/proxy.env", "etc/drover/logins.env", "etc/drover/client.pem", "var/lib/kubelet/kubeconfig"]
    {
        assert_eq!(fs::metadata(node.0.path().join(path)).unwrap().permissions().mode() & 0o777, 0o600, "{path}");
    }
    assert!(!node.read("var/console").contains("hunter") && node.read("run/drover/ec2-instance").is_empty());
}

#[test]
fn the_kubelet_starts_with_the_certificate_and_its_key() {
    let Some(node) = Node::new(Pool::new(Ubuntu, "1.34.3")) else { return };
    node.joins();
    let link = fs::read_link(node.0.path().join(CERTIFICATE)).unwrap();
    let content = node.read(link.strip_prefix("/").unwrap().to_str().unwrap());
    assert_eq!(content, format!("the certificate\n{}", node.read("var/key")));
    let kubeconfig: Value = serde_saphyr::from_str(&node.read("var/lib/kubelet/kubeconfig")).unwrap();
    let path = format!("/{CERTIFICATE}");
    assert_eq!(kubeconfig["users"][0]["user"], json!({"client-certificate": path, "client-key": path}));

    let request: Value = serde_json::from_str(&node.read("var/requests")).unwrap();
    let proof = request["metadata"]["annotations"][crate::api::names::annotation::IDENTITY_PROOF].as_str().unwrap();
    assert!(proof.contains(" ASIAKEY ") && proof.ends_with(" a/session+token="), "{proof}");
    assert!(!request.to_string().contains("the/secret"));
}

#[test]
fn a_pool_without_passwords_runs_its_commands_before_it_needs_the_api_server() {
    let pool =
        Pool::new(Ubuntu, "1.34.3").with(json!({"preJoinCommands": ["rm /var/api-error"], "httpProxy": "proxy:80"}));
    let Some(node) = Node::new(pool) else { return };
    node.write("var/api-error", "curl: (6) Could not resolve host");
    node.joins();
}

#[test]
fn each_obstacle_to_the_certificate_is_explained() {
    let denied = r#"{"status":{"conditions":[{"type":"Denied","status":"True","message":"STS \"refuses\" it"}]}}"#;
    for (file, content, reason, evidence) in [
        ("var/api-error", "curl: (28) timed out", Reason::APIServerUnreachable, "6443: curl: (28)"),
        ("var/api-error", "curl: (60) unknown issuer", Reason::APIServerUntrusted, "unknown issuer"),
        ("var/api-error", "curl: (22) The requested URL returned error: 401", Reason::TokenRejected, "401"),
        ("var/api-error", "curl: (22) The requested URL returned error: 403", Reason::CertificateRefused, "Bind the"),
        ("var/answer", denied, Reason::CertificateRefused, r#"denied: STS \"refuses\" it"#),
        ("var/answer", r#"{"status":{}}"#, Reason::CertificatePending, "certificate"),
        ("var/answer", r#"{"status":{"certificate":"YQ=="}}"#, Reason::CertificateRefused, "other than drover"),
        ("var/metadata/ec2-instance", "", Reason::MetadataUnavailable, "ec2-instance"),
    ] {
        let Some(node) = Node::new(Pool::elaborate(Ubuntu, "1.34.3")) else { return };
        node.write(file, content);
        node.fails_with(reason, evidence);
        assert!(!node.read("var/console").contains(TOKEN) && !node.read("var/calls").contains("kubelet.service"));
    }
}

#[test]
fn only_a_template_that_writes_the_setup_script_must_give_a_proof() {
    for (template, requires_proof) in [
        ("{{ defaultUserdata }}", true),
        (
            "#!/bin/bash\n{% for f in files %}echo {{ f.content | base64 }} | base64 -d >{{ f.path }}\n{% endfor %}",
            true,
        ),
        ("#!/bin/bash\nkubeadm join --token {{ token }}", false),
    ] {
        let pool =
            Pool::new(Ubuntu, "1.34.3").with(json!({"userdataTemplate": template, "httpProxy": "me:hunter2@p:80"}));
        let userdata = render(&pool.boot()).unwrap();
        assert_eq!(userdata.admission.unwrap().requires_proof, requires_proof, "{template}");
        assert!(!userdata.document.text.expose().contains("hunter2"));
    }
}

#[test]
fn a_node_whose_files_do_not_fit_in_the_userdata_gets_them_with_its_certificate() {
    let command = format!("echo ran >/var/commands # {}", STANDARD.encode(noise(0, 9000)));
    let pool = Pool::new(OperatingSystem::Flatcar, "1.34.3").with(json!({"preJoinCommands": [command]}));
    let all = pool.disk();
    assert!(!Disk::of(&pool.document()).0.contains_key(kubelet::CONFIG_PATH));
    let Some(node) = Node::new(pool) else { return };
    node.joins();
    assert_eq!(node.read("var/commands"), "ran\n");
    for (path, (mode, content)) in all.0.into_iter().filter(|(path, _)| path != files::SETTINGS_PATH) {
        let written = fs::metadata(node.0.path().join(&path[1..])).unwrap().permissions().mode() & 0o777;
        assert_eq!((written, node.read(&path[1..])), (mode, content), "{path}");
    }
}
