//! Collects what the controller logs, separately for each thread, because each thread runs one schedule.

use std::{cell::RefCell, io, sync::Once};

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

thread_local! {
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Writer;

impl io::Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LINES.with_borrow_mut(|lines| lines.push(String::from_utf8_lossy(line).trim().to_owned()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start() {
    static SUBSCRIBER: Once = Once::new();
    SUBSCRIBER.call_once(|| {
        let lines = fmt::layer().with_writer(|| Writer).without_time().with_target(false).with_ansi(false);
        let own_lines = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
        tracing_subscriber::registry().with(lines).with(own_lines).init();
    });
    take();
}

/// The lines since the last call. Each starts with its level.
pub fn take() -> Vec<String> {
    LINES.take()
}
