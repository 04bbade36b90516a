//! One real node under QEMU, with its own kernel and NVMe disks.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::container::Host;
use super::metadata;
use crate::aws::Instance;
use crate::process::Process;

const SHELL_PORT: u16 = 8022;
/// The image's udev rules turn these serial numbers into two instance store disks and two EBS volumes.
const DISKS: [&str; 4] = ["store0", "store1", "sdf", "sdg"];
/// cloud-init takes a machine for an EC2 instance if its serial number and UUID are equal and begin with `ec2`.
const UUID: &str = "ec2a0000-0000-4000-8000-000000000001";

/// Starts the machine, which runs until the process is dropped. A lab has room for one.
pub(super) fn boot(instance: &Instance, host: &Host) -> Result<Arc<Process>> {
    let (sandbox, folder) = (host.sandbox, host.image.folder.display());
    for arguments in ["tuntap add vm mode tap", "link set vm master lab up"] {
        ensure!(sandbox.command("ip").args(arguments.split(' ')).status()?.success(), "ip {arguments} failed");
    }
    // The volume /dev/sdg already has a file system, with one file.
    std::fs::create_dir(sandbox.path("volume"))?;
    sandbox.write("volume/earlier-data", "kept\n")?;
    let mut qemu = sandbox.command("qemu-system-x86_64");
    qemu.args("-machine q35 -accel tcg,thread=multi -cpu max -smp 2 -m 3G -nodefaults -display none".split(' '))
        .args(["-serial", &format!("file:{}", host.console.display())])
        .args(["-smbios", &format!("type=1,manufacturer=Amazon EC2,serial={UUID},uuid={UUID}")])
        .args(["-kernel", &format!("{folder}vmlinuz"), "-initrd", &format!("{folder}initrd.img"), "-append"])
        .arg(format!(
            "root=/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_root rw console=ttyS0 ip={}:::255.255.0.0::enp0s2:off",
            instance.private_address
        ))
        .args(["-netdev", "tap,id=primary,ifname=vm,script=no,downscript=no"])
        .args(["-device", &format!("virtio-net-pci,netdev=primary,addr=2,romfile=,mac={}", metadata::mac(instance))])
        .args(["-netdev", "hubport,id=secondary,hubid=0", "-device", "virtio-net-pci,netdev=secondary,addr=3,romfile="])
        .args(["-device", "virtio-rng-pci"])
        .args(["-drive", &format!("id=root,if=none,format=raw,snapshot=on,file={folder}disk")])
        .args(["-device", "nvme,drive=root,serial=root"]);
    for name in DISKS {
        File::create(sandbox.path(name))?.set_len(4 << 30)?;
        qemu.args(["-drive", &format!("id={name},if=none,format=raw,cache=unsafe,file={name}")]);
        qemu.args(["-device", &format!("nvme,drive={name},serial={name}")]);
    }
    ensure!(
        sandbox.command("mke2fs").args(["-qt", "ext4", "-d", "volume", "sdg"]).status()?.success(),
        "mke2fs failed"
    );
    sandbox.spawn("qemu", &mut qemu)
}

/// Runs a Bash script as root, and returns what it printed.
pub(super) async fn run(instance: &Instance, script: &str) -> Result<String> {
    let mut shell = TcpStream::connect((instance.private_address.as_str(), SHELL_PORT)).await?;
    let line = format!("bash -ec {} </dev/null 2>&1; echo \"status $?\"; exit\n", shlex::try_quote(script)?);
    shell.write_all(line.as_bytes()).await?;
    let mut answer = String::new();
    shell.read_to_string(&mut answer).await?;
    Ok(answer.strip_suffix("status 0\n").with_context(|| format!("{script} failed: {answer}"))?.to_owned())
}
