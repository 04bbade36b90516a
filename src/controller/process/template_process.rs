//! Expands an admin's userdata template in a child process.
//!
//! The template engine counts a template's steps. But one step can recurse without end or allocate gigabytes, and a
//! process cannot recover from either. So drover runs itself again for each template, with limits that the kernel enforces.

use std::{
    io,
    process::{Command, Stdio},
};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::Value;

use crate::userdata::custom_template;

/// The argument that makes drover the child. It is not for users, so it is not one of the commands.
pub const ARGUMENT: &str = "internal-expand-template";

const CPU_SECONDS: u64 = 2;
const MEMORY_MIB: u64 = 128;

/// The children count against the Pod's memory limit, so only one runs at a time.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

pub fn expand(source: &str, variables: &Value) -> Result<String, String> {
    let _turn = ONE_AT_A_TIME.lock();
    let output =
        run_child(source, variables).map_err(|error| format!("cannot start a process to expand it: {error}"))?;
    serde_json::from_slice(&output).unwrap_or_else(|_| {
        Err(format!(
            "takes more than {CPU_SECONDS} seconds of CPU or {MEMORY_MIB} MiB of memory, or recurses without end; \
             simplify it, and try it with drover render"
        ))
    })
}

fn run_child(source: &str, variables: &Value) -> io::Result<Vec<u8>> {
    let mut command = Command::new(std::env::current_exe()?);
    // The child's last words could quote the bootstrap token, so they are dropped.
    let mut child = command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    if let Some(input) = child.stdin.take() {
        // If the child dies before it has read everything, its empty output shows that.
        let _ = serde_json::to_writer(io::BufWriter::new(input), &(source, variables));
    }
    Ok(child.wait_with_output()?.stdout)
}

/// The child's whole work.
pub fn serve() -> anyhow::Result<()> {
    // A core dump would hold the bootstrap token.
    for (resource, limit) in [(Resource::Cpu, CPU_SECONDS), (Resource::Data, MEMORY_MIB << 20), (Resource::Core, 0)] {
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    let (source, variables): (String, Value) = serde_json::from_reader(io::stdin().lock())?;
    Ok(serde_json::to_writer(io::stdout().lock(), &custom_template::expand(&source, &variables))?)
}
