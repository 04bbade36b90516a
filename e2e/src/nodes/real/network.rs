//! A network namespace with a bridge and no way out, for a lab with real nodes.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::process::Process;
use crate::sandbox::{Sandbox, output};

/// Inside the mock VPC's range and outside its subnets. The node image has this address too.
pub const BRIDGE: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const CURRENT: &str = "/proc/thread-self/ns/net";

/// While it lives, this thread's sockets and children are in the namespace.
pub(crate) struct Network {
    /// The namespace has no name, so it goes away with its last process.
    holder: Arc<Process>,
    outside: File,
}

impl Network {
    pub async fn enter(sandbox: &Sandbox) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "real nodes need root");
        let one_thread = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
        ensure!(one_thread, "real nodes need a single-threaded runtime, because a namespace is entered by a thread");

        let holder = sandbox.spawn("network", sandbox.command("unshare").args(["--net", "sleep", "infinity"]))?;
        let inside = format!("/proc/{}/ns/net", holder.id());
        let unshared = async || {
            ensure!(fs::read_link(&inside)? != fs::read_link(CURRENT)?, "it is still in ours");
            Ok(())
        };
        sandbox.until("the lab has a network namespace", unshared).await?;
        let network = Self { holder, outside: File::open(CURRENT)? };
        enter(&File::open(inside)?)?;

        // A bridge with no address of its own takes a port's, which changes as nodes come and go.
        let script = format!(
            "link set lo up
             link add lab address 02:00:0a:4d:00:01 type bridge
             address add {BRIDGE}/16 dev lab
             link set lab up\n"
        );
        let mut ip = sandbox.command("ip");
        ip.args(["-batch", "-"]);
        output(ip, &script).await?;
        Ok(network)
    }

    pub fn process_id(&self) -> u32 {
        self.holder.id()
    }
}

fn enter(namespace: &File) -> Result<()> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).context("cannot enter a namespace")
}

impl Drop for Network {
    fn drop(&mut self) {
        enter(&self.outside).ok();
    }
}
