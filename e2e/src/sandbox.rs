//! A lab's scratch folder and processes, none of which outlives it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use crate::process::Process;
use crate::wait::{self, PATIENCE};

pub(crate) struct Sandbox {
    folder: PathBuf,
    /// Leads the process group that every child joins.
    leader: Child,
    janitor: Mutex<Option<Child>>,
    processes: Mutex<Vec<Weak<Process>>>,
    succeeded: AtomicBool,
}

impl Sandbox {
    pub fn create() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("drover-lab-").tempdir()?.keep();
        fs::create_dir_all(folder.join("state/home"))?;
        fs::create_dir(folder.join("logs"))?;
        let detached = |command: &mut Command| {
            command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        };
        let leader = detached(&mut Command::new("cat"))?;
        let script = ["-c", include_str!("janitor.sh"), "janitor", &leader.id().to_string()];
        let janitor = detached(Command::new("sh").args(script).arg(&folder))?;
        Ok(Self {
            folder,
            leader,
            janitor: Mutex::new(Some(janitor)),
            processes: Mutex::default(),
            succeeded: AtomicBool::new(false),
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join("state").join(name)
    }

    pub fn logs(&self) -> PathBuf {
        self.folder.join("logs")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path(name);
        fs::write(&path, content)?;
        Ok(path)
    }

    /// A command that sees nothing of the developer's kubeconfig, AWS profile or proxy.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
            .env("HOME", self.path("home"))
            .env("AWS_ACCESS_KEY_ID", crate::aws::ACCESS_KEY)
            .env("AWS_SECRET_ACCESS_KEY", "not-a-secret")
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .current_dir(self.path(""))
            .process_group(self.leader.id().cast_signed());
        command
    }

    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Arc<Process>> {
        let path = self.logs().join(format!("{name}.log"));
        let log = append_to(&path)?;
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        let process = Arc::new(Process::new(name, path, child.with_context(|| format!("cannot start {name}"))?));
        self.processes.lock().push(Arc::downgrade(&process));
        Ok(process)
    }

    /// The name and id of each long-running process.
    pub fn process_ids(&self) -> Vec<(String, u32)> {
        self.processes
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .map(|process| (process.name.clone(), process.id()))
            .collect()
    }

    pub fn nothing_crashed(&self) -> Result<()> {
        self.processes.lock().iter().filter_map(Weak::upgrade).try_for_each(|process| process.has_not_crashed())
    }

    pub async fn until<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.until_within(what, PATIENCE, check).await
    }

    pub async fn until_within<T>(
        &self,
        what: &str,
        patience: Duration,
        check: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        wait::until(what, patience, || self.nothing_crashed(), check).await
    }

    pub fn mark_succeeded(&self) {
        self.succeeded.store(true, Ordering::Relaxed);
    }

    pub fn succeeded(&self) -> bool {
        self.succeeded.load(Ordering::Relaxed)
    }

    /// Kills every process, and deletes the folder or, after a failure, shows and keeps its logs.
    pub fn close(&self) {
        let Some(mut janitor) = self.janitor.lock().take() else { return };
        if let (false, Some(pipe)) = (self.succeeded(), &mut janitor.stdin) {
            self.show_logs();
            pipe.write_all(b"keep\n").ok();
        }
        janitor.wait().ok();
    }

    fn show_logs(&self) {
        let mut logs: Vec<_> = fs::read_dir(self.logs()).into_iter().flatten().flatten().map(|e| e.path()).collect();
        logs.sort();
        for log in logs.iter().filter(|log| log.extension() == Some(OsStr::new("log"))) {
            let name = log.file_name().unwrap_or_default().to_string_lossy();
            let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
            let lines: Vec<_> = text.lines().collect();
            let wanted = if name.starts_with("drover") { 30 } else { 4 };
            eprintln!("--- end of {name}");
            lines[lines.len().saturating_sub(wanted)..].iter().for_each(|line| eprintln!("{line:.400}"));
        }
        eprintln!("--- the lab's logs are kept in {}", self.logs().display());
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.close();
        self.leader.wait().ok();
    }
}

pub(crate) fn append_to(path: &Path) -> Result<File> {
    File::options().create(true).append(true).open(path).with_context(|| format!("cannot open {}", path.display()))
}

/// Adds a line to a log. A log is for people, so a failure to write one fails nothing.
pub(crate) fn note(log: &Path, line: &str) {
    if let Ok(mut file) = append_to(log) {
        file.write_all(format!("{:.3} {line}\n", jiff::Timestamp::now()).as_bytes()).ok();
    }
}

/// Runs a short command. The error of one that fails holds what it printed.
pub(crate) async fn output(command: Command, input: &str) -> Result<String> {
    use tokio::io::AsyncWriteExt;

    let shown = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot run {shown}"))?;
    let mut stdin = child.stdin.take().context("no pipe")?;
    let feed = async move { stdin.write_all(input.as_bytes()).await.ok() };
    let (_, output) = tokio::join!(feed, tokio::time::timeout(PATIENCE, child.wait_with_output()));
    let output = output.with_context(|| format!("{shown} hangs"))??;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    ensure!(output.status.success(), "{shown} failed: {stdout}{}", String::from_utf8_lossy(&output.stderr));
    Ok(stdout)
}
