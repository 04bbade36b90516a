//! One long-running child process and its log.

use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::wait::{self, PATIENCE};

pub(crate) struct Process {
    pub name: String,
    log: PathBuf,
    child: Mutex<Child>,
    may_exit: AtomicBool,
}

impl Process {
    pub fn new(name: &str, log: PathBuf, child: Child) -> Self {
        Self { name: name.into(), log, child: Mutex::new(child), may_exit: AtomicBool::new(false) }
    }

    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let mut child = self.child.lock();
        // After the process has been reaped, its id may be reused by an unrelated process.
        if child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&child), signal)?;
        }
        Ok(())
    }

    pub fn allow_exit(&self) {
        self.may_exit.store(true, Ordering::Relaxed);
    }

    pub async fn stop(&self, signal: Signal) -> Result<ExitStatus> {
        self.allow_exit();
        self.signal(signal)?;
        self.exited().await
    }

    pub async fn exited(&self) -> Result<ExitStatus> {
        let check = async || self.child.lock().try_wait()?.context("it is still running");
        wait::until(&format!("{} exits", self.name), PATIENCE, || Ok(()), check).await
    }

    pub fn has_not_crashed(&self) -> Result<()> {
        match self.child.lock().try_wait()? {
            Some(status) if !self.may_exit.load(Ordering::Relaxed) => bail!("{} ended with {status}", self.name),
            _ => Ok(()),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        child.kill().ok();
        child.wait().ok();
    }
}
