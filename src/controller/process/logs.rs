//! Structured logs on standard error.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

pub fn init(as_json: bool, debug: bool) {
    // Only the lines of drover's own crates, whose names all begin so: the libraries can log whole requests, with tokens and keys in them.
    let level = if debug { LevelFilter::DEBUG } else { LevelFilter::INFO };
    let lines = fmt::layer().with_writer(stderr).with_target(false);
    let lines = match as_json {
        true => lines.json().flatten_event(true).with_span_list(false).boxed(),
        false => lines.with_ansi(stderr().is_terminal()).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("drover", level)).init();
}
