//! Real nodes: systemd, cloud-init, containerd and the kubelet in containers, booting the userdata unchanged.

mod container;
mod metadata;
mod mirror;
mod network;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use self::container::{Container, Host};
use self::mirror::Mirror;
pub use self::network::BRIDGE;
pub(crate) use self::network::Network;
use crate::aws::{Aws, Change, Instance};
use crate::http::Server;
use crate::sandbox::{Sandbox, note, output};
use crate::tools;

struct Fleet {
    sandbox: Arc<Sandbox>,
    aws: Aws,
    image: PathBuf,
    bridge_process: u32,
    cni: AtomicBool,
    /// By instance id.
    containers: Mutex<HashMap<String, Container>>,
}

pub struct RealNodes {
    fleet: Arc<Fleet>,
    mirror: Arc<Mirror>,
    mirror_server: Server,
    _metadata_server: Server,
    _network: Network,
}

impl RealNodes {
    pub(crate) async fn start(sandbox: Arc<Sandbox>, aws: &Aws, network: Network) -> Result<Self> {
        let image = tools::cached("node-image/recipe", "hack/node-image")?.with_file_name("");
        let mirror = Arc::new(Mirror::new(sandbox.clone(), image.clone()).await?);
        let fleet = Arc::new(Fleet {
            sandbox,
            aws: aws.clone(),
            image,
            bridge_process: network.process_id(),
            cni: AtomicBool::new(true),
            containers: Mutex::default(),
        });
        let hooked = fleet.clone();
        aws.on_change(move |change| {
            match change {
                Change::Launched(instances) => instances.iter().for_each(|instance| hooked.boot(instance)),
                Change::Ended(instances) => instances.iter().for_each(|instance| hooked.kill(instance)),
            }
            async {}
        });
        Ok(Self {
            fleet,
            mirror_server: Server::start((BRIDGE, mirror::PORT), mirror.clone().router()).await?,
            mirror,
            _metadata_server: Server::start((BRIDGE, metadata::PORT), metadata::router(aws.clone())).await?,
            _network: network,
        })
    }

    /// Both the download mirror and a registry, in which every image is busybox.
    pub fn mirror_url(&self) -> &str {
        &self.mirror_server.url
    }

    /// A process in the lab's network namespace, for `nsenter`.
    pub fn network_process(&self) -> u32 {
        self.fleet.bridge_process
    }

    /// From now on, downloads with `part` in their path do not match their checksum.
    pub fn corrupt_download(&self, part: &str) {
        self.mirror.corrupted.lock().push(part.into());
    }

    /// Whether the nodes that boot from now on have a CNI configuration.
    pub fn set_cni(&self, present: bool) {
        self.fleet.cni.store(present, Ordering::Relaxed);
    }

    /// Runs a Bash script on an instance, as root, and returns what it printed.
    pub async fn run(&self, instance: &str, script: &str) -> Result<String> {
        let command = {
            let containers = self.fleet.containers.lock();
            containers.get(instance).context("no such node")?.shell(&self.fleet.sandbox, script)?
        };
        output(command, "").await
    }
}

impl Drop for RealNodes {
    fn drop(&mut self) {
        let mut containers = self.fleet.containers.lock();
        containers.values_mut().for_each(Container::kill);
        containers.clear();
    }
}

impl Fleet {
    fn boot(&self, instance: &Instance) {
        if instance.boots_at().is_none() {
            return;
        }
        let host = Host {
            sandbox: &self.sandbox,
            image: &self.image,
            bridge_process: self.bridge_process,
            console: &self.aws.console_file(&instance.id),
            cni: self.cni.load(Ordering::Relaxed),
        };
        match Container::boot(instance, &host) {
            Ok(container) => drop(self.containers.lock().insert(instance.id.clone(), container)),
            Err(error) => note(host.console, &format!("the lab cannot boot this instance: {error:#}")),
        }
    }

    fn kill(&self, instance: &Instance) {
        if let Some(container) = self.containers.lock().get_mut(&instance.id) {
            container.kill();
        }
    }
}
