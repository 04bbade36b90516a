//! Completion of commands and flags, for shells and for kubectl.

use clap::CommandFactory;

use super::{Command, output::print};

#[derive(clap::Args)]
pub struct Args {
    /// For example, in ~/.bashrc: source <(drover completions bash)
    shell: clap_complete::Shell,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    // The generator would panic if it met a closed pipe itself.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "drover", &mut script);
    print([String::from_utf8_lossy(&script).trim_end()])
}

/// Answers kubectl, which passes the words after `kubectl drover`, the unfinished one last.
pub fn for_kubectl(words: &[String]) -> anyhow::Result<()> {
    let mut root = Command::command();
    root.build();
    let (unfinished, before) = words.split_last().map_or(("", words), |(last, before)| (last.as_str(), before));
    let command = before.iter().fold(&root, |command, word| command.find_subcommand(word).unwrap_or(command));
    let mut candidates: Vec<_> = match unfinished.starts_with('-') {
        true => command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect(),
        false => command.get_subcommands().map(|it| it.get_name().to_owned()).collect(),
    };
    candidates.retain(|candidate| candidate.starts_with(unfinished));
    // The last line says whether the shell should offer file names: 4 is no.
    let directive = if candidates.is_empty() { ":0" } else { ":4" };
    print(candidates.iter().map(String::as_str).chain([directive]))
}
