//! Checks the userdata with the programs that read it on a node. Each test also breaks it once, to show that the
//! parser objects.

use super::{tools::run, *};
use crate::api::reason::Reason;

/// Keep in step with `hack/validators`.
const KUBELETS: [&str; 6] = ["1.17.5", "1.21.2", "1.23.6", "1.24.3", "1.29.4", "1.34.3"];

fn pools() -> impl Iterator<Item = Pool> {
    scripted_systems().into_iter().map(|system| Pool::elaborate(system, "1.34.3"))
}

/// Checks that `validate` passes every text, and refuses the last one once `good` is replaced by `bad`.
fn check(texts: impl Iterator<Item = String>, [good, bad]: [&str; 2], validate: impl Fn(&Path) -> (bool, String)) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let verdict = |text: &str| {
        fs::write(&file, text).unwrap();
        validate(file.path())
    };
    let texts: std::collections::BTreeSet<_> = texts.collect();
    for text in &texts {
        let (passed, output) = verdict(text);
        assert!(passed, "{output}");
    }
    assert!(!verdict(&texts.last().unwrap().replace(good, bad)).0, "{bad} passed");
}

#[test]
fn cloud_init_accepts_the_schema() {
    let Some(root) = tools::cloud_init_python().and_then(|_| tools::find("validators/cloud-init")) else { return };
    let pools = pools().filter(|pool| pool.system != OperatingSystem::Flatcar);
    let pools = pools.chain([Pool::new(OperatingSystem::Ubuntu, "1.12.2")]);
    check(pools.map(|pool| gunzip(&pool.render().unwrap().bytes)), ["permissions:", "mode:"], |file| {
        let mut python = tools::cloud_init_python().unwrap();
        run(python.arg(root.join("usr/bin/cloud-init")).args(["schema", "--config-file"]).arg(file))
    });
}

#[test]
fn ignition_accepts_the_config_without_a_warning() {
    let Some(validator) = tools::find("validators/ignition/usr/bin/ignition-validate") else { return };
    let mut elaborate = Pool::elaborate(OperatingSystem::Flatcar, "1.34.3");
    elaborate.keys.push(elaborate.keys[0].clone());
    let pools = [elaborate, Pool::new(OperatingSystem::Flatcar, "1.12.2")];
    let texts = pools.iter().map(|pool| pool.render().unwrap()).flat_map(|userdata| {
        let outer: Value = serde_json::from_slice(&userdata.bytes).unwrap();
        [merged_config(&outer), outer.to_string(), userdata.text.expose().to_owned()]
    });
    check(texts, ["\"overwrite\"", "\"replace\""], |file| {
        let (passed, output) = run(tools::command(&validator).arg(file));
        (passed && output.is_empty(), output)
    });
}

#[test]
fn the_real_ignition_writes_flatcars_files_and_enables_its_unit() {
    let program = "validators/ignition/usr/lib/dracut/modules.d/30ignition/ignition";
    let Some(ignition) = tools::isolated().and(tools::find(program)) else { return };
    // Keys are left out, because Ignition would call the host's usermod for them.
    let pool = Pool { keys: Vec::new(), ..Pool::elaborate(OperatingSystem::Flatcar, "1.34.3") };
    let (config, root) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    fs::write(&config, pool.render().unwrap().bytes).unwrap();
    write(&root.path().join("etc/selinux/config"), 0o644, "SELINUXTYPE=none\n");
    let script = r#"mount -t tmpfs tmpfs /run
        printf '#!/bin/sh\n' >/run/setfiles && chmod +x /run/setfiles
        for stage in fetch-offline files; do PATH=$PATH:/run "$0" -log-to-stdout -platform file -stage $stage -root "$1"; done"#;
    let mut command = tools::isolated().unwrap();
    command.args(["bash", "-ec", script]).args([&ignition, root.path()]).env("IGNITION_CONFIG_FILE", config.path());
    let (passed, output) = run(&mut command);
    assert!(passed, "{output}");

    let written = |path: &str| root.path().join(&path[1..]);
    for (path, (mode, content)) in Disk::of(&pool.document()).0 {
        assert_eq!(fs::read_to_string(written(&path)).unwrap(), content, "{path}");
        assert_eq!(fs::metadata(written(&path)).unwrap().permissions().mode() & 0o777, mode, "{path}");
    }
    let presets = fs::read_to_string(written("/etc/systemd/system-preset/20-ignition.preset")).unwrap();
    assert_eq!(presets, "enable drover-bootstrap.service\n");
    assert_eq!(fs::read_link(written("/etc/systemd/system/locksmithd.service")).unwrap(), Path::new("/dev/null"));
}

#[test]
fn shellcheck_accepts_each_systems_script() {
    let Some(shellcheck) = tools::find("validators/shellcheck/usr/bin/shellcheck") else { return };
    let scripts = pools().flat_map(|mut pool| {
        pool.spec.uses_instance_store = true;
        [pool.disk().read(files::SCRIPT_PATH), prepare_script(&pool.boot()).unwrap().expose()].map(str::to_owned)
    });
    check(scripts, ["\"$console\"", "$(ls $console)"], |file| {
        // The parts turn these checks off with comments, which userdata does not have.
        run(tools::command(&shellcheck).arg("--exclude=SC1091,SC2016,SC2034,SC2086").arg(file))
    });
}

#[test]
fn containerd_reads_the_config() {
    let Some(containerd) = tools::find("validators/containerd/usr/bin/containerd") else { return };
    let configs = pools().map(|pool| pool.disk().read("/etc/containerd/config.toml").to_owned());
    check(configs, ["version = 2", "version = "], |file| {
        let (passed, output) = run(tools::command(&containerd).arg("--config").arg(file).args(["config", "dump"]));
        let settings = ["SystemdCgroup = true", "registry.example/pause", "max_concurrent_downloads = 7"];
        (passed && settings.iter().all(|setting| output.contains(setting)), output)
    });
}

#[test]
fn systemd_accepts_the_units_without_a_warning() {
    let Some(analyze) = tools::find("/usr/bin/systemd-analyze") else { return };
    let verify = |disk: &Disk| {
        let root = tempfile::tempdir().unwrap();
        disk.write_below(root.path());
        for program in ["bin/bash", "usr/bin/env", "opt/drover/bin/kubelet"] {
            write(&root.path().join(program), 0o755, "");
        }
        write(&root.path().join("usr/lib/systemd/system/sysinit.target"), 0o644, "[Unit]\n");
        let units: Vec<_> = disk.0.keys().filter_map(|path| path.strip_prefix(files::UNIT_DIRECTORY)).collect();
        assert_eq!(units.len(), 4);
        run(tools::command(&analyze).arg("verify").arg("--root").arg(root.path()).args(units))
    };
    for pool in pools().chain([Pool::elaborate(OperatingSystem::Flatcar, "1.12.2")]) {
        assert_eq!(verify(&pool.disk()), (true, String::new()));
    }
    let mut broken = Pool::new(OperatingSystem::Ubuntu, "1.34.3").disk();
    broken.0.values_mut().for_each(|(_, content)| *content = content.replace("RestartSec", "RestartAfter"));
    assert!(verify(&broken).1.contains("RestartAfter"));
}

/// Starts a kubelet so that it stops once it has checked its flags and config.
fn kubelet_verdict(kubelet: &Path, disk: &Disk, extra_flag: Option<&str>) -> Result<(), String> {
    let root = tempfile::tempdir().unwrap();
    let moved = |text: &str| {
        let below = |text: String, path| text.replace(path, &format!("{}{path}", root.path().display()));
        ["/etc/kubernetes", "/opt/drover", "/var/lib"].into_iter().fold(text.to_owned(), below)
    };
    disk.write_below(root.path());
    write(moved(kubelet::CONFIG_PATH).as_ref(), 0o644, moved(disk.read(kubelet::CONFIG_PATH)));
    let instance = [("${NODE_NAME}", "node.example"), ("${PROVIDER_ID}", "aws:///z/i-1"), ("${NODE_IP}", "10.0.0.5")];
    let flags = disk.kubelet_flags().into_iter().chain(extra_flag);
    let flags = flags.map(|flag| instance.iter().fold(moved(flag), |flag, (name, value)| flag.replace(name, value)));

    // With no --lock-file, this flag is the first thing to fail after validation.
    let mut command = tools::isolated().unwrap();
    let (_, output) = run(command.arg(kubelet).args(flags).arg("--exit-on-lock-contention"));
    let is_lenient = output.contains("lenient decoding") || output.contains("strict decoding");
    if output.contains("no lock file specified") && !is_lenient { Ok(()) } else { Err(output) }
}

#[test]
fn real_kubelets_accept_their_flags_and_config() {
    for version in KUBELETS {
        let Some(kubelet) = tools::isolated().and(tools::find(&format!("kubelet/{version}/kubelet"))) else { continue };
        for (system, provider) in [
            (OperatingSystem::Ubuntu, CloudProvider::External),
            (OperatingSystem::Flatcar, CloudProvider::None),
            (OperatingSystem::Amzn2, CloudProvider::InTree),
        ] {
            let mut pool =
                Pool { provider, cloud_config: Some(Sensitive::new("[Global]\n")), ..Pool::elaborate(system, version) };
            if pool.kubelet.minor >= versions::IMAGE_MAXIMUM_GC_AGE {
                pool.settings.image_maximum_gc_age = Some("48h".to_owned());
            }
            if provider != CloudProvider::InTree || versions::has_in_tree_provider(&pool.kubelet) {
                kubelet_verdict(&kubelet, &pool.disk(), None)
                    .unwrap_or_else(|log| panic!("{version} {system:?}: {log}"));
            }
        }

        let mut pool = Pool::new(OperatingSystem::Ubuntu, version);
        let reason = |verdict: Result<(), String>| diagnosis::diagnose(&verdict.unwrap_err()).unwrap().reason;
        assert_eq!(
            reason(kubelet_verdict(&kubelet, &pool.disk(), Some("--allow-privileged"))),
            Reason::UnknownKubeletFlag
        );
        let mut disk = pool.disk();
        let config = &mut disk.0.get_mut(kubelet::CONFIG_PATH).unwrap().1;
        *config = config.replace("clusterDomain", "clusterRealm");
        assert!(kubelet_verdict(&kubelet, &disk, None).unwrap_err().contains("clusterRealm"), "{version}");
        pool.settings.feature_gates.insert("NoSuchGate".to_owned(), true);
        assert_eq!(reason(kubelet_verdict(&kubelet, &pool.disk(), None)), Reason::UnknownFeatureGate);
    }
}
