//! Where the checkout, the cached programs and the drover binary are.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::Value;

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("e2e/ is inside the checkout")
}

/// A file or folder in the cache, which `maker` puts there.
pub fn cached(name: &str, maker: &str) -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = variable("DROVER_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("drover")))
        .or_else(|| Some(variable("HOME")?.join(".cache/drover")))
        .context("set DROVER_CACHE or HOME")?;
    let path = std::path::absolute(cache.join(name))?;
    ensure!(path.exists(), "{} is missing: run {maker}", path.display());
    Ok(path)
}

pub fn program(name: &str) -> Result<PathBuf> {
    cached(&format!("bin/{name}"), "hack/tools")
}

/// A command in the checkout, without the variables that an outer cargo sets for a test.
/// Some build scripts watch those, and an inner cargo would rebuild everything above them.
pub fn outside_cargo(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(checkout());
    for (name, _) in env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_CRATE_", "CARGO_BIN_", "OUT_DIR"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

pub fn cargo() -> Command {
    outside_cargo(env!("CARGO"))
}

/// `DROVER_BIN`, or else a debug build of the checkout.
pub fn drover_binary() -> Result<PathBuf> {
    static BUILT: Mutex<Option<PathBuf>> = Mutex::new(None);
    if let Some(path) = env::var_os("DROVER_BIN") {
        return fs::canonicalize(&path).with_context(|| format!("DROVER_BIN={}", path.display()));
    }
    let mut built = BUILT.lock();
    if let Some(path) = &*built {
        return Ok(path.clone());
    }
    Ok(built.insert(build_drover()?).clone())
}

fn build_drover() -> Result<PathBuf> {
    let arguments = ["build", "--quiet", "--workspace", "--bins", "--message-format=json-render-diagnostics"];
    let output = cargo().args(arguments).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "drover does not build");
    let built = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .find_map(|message| Some(PathBuf::from(message.ok()?["executable"].as_str()?)))
        .context("cargo built no executable")?;

    // The packaging test builds other drovers in this folder while labs run.
    let stable = built.with_file_name("drover-in-lab");
    let inode = |path| fs::metadata(path).map(|metadata| metadata.ino()).ok();
    if inode(&stable) != inode(&built) {
        fs::remove_file(&stable).ok();
        fs::hard_link(&built, &stable)?;
    }
    Ok(stable)
}
