//! Finds and runs outside programs.

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
    process::{Command, Stdio},
};

fn cache() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("DROVER_CACHE").unwrap_or_else(|| {
        variable("XDG_CACHE_HOME").unwrap_or_else(|| variable("HOME").unwrap().join(".cache")).join("drover")
    })
}

/// Fails the test in CI. Elsewhere it writes past the test runner's capture, so that the skip is seen.
fn skip<T>(why: &str) -> Option<T> {
    assert!(env::var("CI").as_deref() != Ok("true"), "{why}");
    writeln!(io::stderr(), "SKIPPED {}: {why}", std::thread::current().name().unwrap_or_default()).unwrap();
    None
}

/// A path below the cache, or an absolute one.
pub fn find(path: &str) -> Option<PathBuf> {
    let path = cache().join(path);
    if path.exists() { Some(path) } else { skip(&format!("{} is missing; run hack/validators", path.display())) }
}

pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("AWS_EC2_METADATA_DISABLED", "true").stdin(Stdio::null());
    command
}

/// A command with no network and with mounts and processes of its own. Give it the program as an argument.
pub fn isolated() -> Option<Command> {
    let unshare = || {
        let mut command = command("timeout");
        command.args(["-sKILL", "60", "unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child"]);
        command
    };
    if unshare().arg("true").output().is_ok_and(|output| output.status.success()) {
        Some(unshare())
    } else {
        skip("unshare cannot make namespaces here")
    }
}

/// The system's Python, isolated, with cloud-init and the YAML parser that it uses.
pub fn cloud_init_python() -> Option<Command> {
    let (python, root) = (find("/usr/bin/python3")?, find("validators/cloud-init")?);
    let mut command = isolated()?;
    command.arg(python).env("PYTHONPATH", root.join("usr/lib/python3/dist-packages"));
    Some(command)
}

/// Whether the command succeeded, and all that it printed.
pub fn run(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}
