//! One real node: the container that `e2e/node/boot` runs.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use serde_json::json;

use super::{Image, metadata};
use crate::aws::Instance;
use crate::sandbox::{Sandbox, append_to};
use crate::tools;

const USER_DATA: &str = "var/lib/cloud/seed/nocloud/user-data";

pub(super) struct Host<'a> {
    pub sandbox: &'a Sandbox,
    pub image: &'a Image,
    pub bridge_process: u32,
    pub console: &'a Path,
    /// Whether the node has the configuration that a network add-on would write.
    pub cni: bool,
}

pub(super) struct Container {
    supervisor: Child,
    disk: PathBuf,
}

impl Container {
    pub fn boot(instance: &Instance, host: &Host) -> Result<Self> {
        // Outside the lab's folder and process group: the supervisor has to outlive both, to clean up.
        let disk = tempfile::Builder::new().prefix("drover-node-").tempdir()?;
        let put = |path: &str, content: &[u8]| {
            let path = disk.path().join("upper").join(path);
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(path, content)
        };
        let hostname = format!("ip-{}", instance.private_address.replace('.', "-"));
        let meta_data = json!({"instance-id": instance.id, "local-hostname": hostname});
        put("var/lib/cloud/seed/nocloud/meta-data", meta_data.to_string().as_bytes())?;
        put(USER_DATA, &instance.user_data)?;
        if host.cni {
            // Pods talk to no other node, so all nodes can use the same range.
            let bridge = json!({"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}});
            let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
            put("etc/cni/net.d/10-lab.conflist", network.to_string().as_bytes())?;
        }

        let console = append_to(host.console)?;
        let mut boot = host.sandbox.command("unshare");
        boot.args(["--net", "--mount"])
            .arg(tools::checkout().join("e2e/node/boot"))
            .args([&instance.id, &instance.private_address, &metadata::mac(instance), &host.bridge_process.to_string()])
            .arg(std::env::join_paths(host.image.layers.iter().chain([&host.image.folder.join("root")]))?)
            .arg(disk.path())
            .current_dir("/")
            .process_group(0);
        let supervisor = boot.stdin(Stdio::piped()).stdout(console.try_clone()?).stderr(console).spawn()?;
        Ok(Self { supervisor, disk: disk.keep() })
    }

    pub fn is_powered_off(&self) -> bool {
        self.disk.join("off").exists()
    }

    pub fn boot_again(&mut self, instance: &Instance) -> Result<()> {
        fs::remove_file(self.disk.join("off"))?;
        fs::write(self.changes().join(USER_DATA), &instance.user_data)?;
        Ok(writeln!(self.supervisor.stdin.as_mut().context("the node was killed")?)?)
    }

    /// Kills the container. The supervisor cleans up in the background.
    pub fn kill(&mut self) {
        self.supervisor.stdin.take();
    }

    /// The folder with the files that the node has added to its image or changed.
    pub fn changes(&self) -> PathBuf {
        self.disk.join("upper")
    }

    /// A command that runs `script` inside, as a service would.
    pub fn shell(&self, sandbox: &Sandbox, script: &str) -> Result<Command> {
        let outer = fs::read_to_string(self.disk.join("pid")).context("the node is not running")?;
        // unshare's child is systemd-nspawn, whose child is the node's systemd.
        let enter = r#"exec nsenter --all --target "$(pgrep -oP "$(pgrep -oP "$0")")" "$@""#;
        let mut command = sandbox.command("sh");
        command.args([
            "-c",
            enter,
            outer.trim(),
            "systemd-run",
            "--quiet",
            "--wait",
            "--pipe",
            "--collect",
            "bash",
            "-ec",
        ]);
        // systemd expands a variable unless its dollar sign is doubled.
        command.arg(script.replace('$', "$$"));
        Ok(command)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.supervisor.wait().ok();
    }
}
