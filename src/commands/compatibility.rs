//! Every command, flag, annotation, label and tag of the first release must still exist.
//!
//! The files in `golden/` list them. New names may be added to the files, but no line may be changed or removed.
//! The lab's `compatibility` scenario does the same for JSON keys and metrics.

use std::collections::BTreeSet;

use clap::{Arg, Command, CommandFactory};

#[track_caller]
fn assert_none_is_missing(golden: &str, present: &BTreeSet<String>) {
    let missing: Vec<_> = golden.lines().filter(|line| !present.contains(*line)).collect();
    assert!(missing.is_empty(), "users may depend on these, and they are gone or have changed: {missing:#?}");
}

/// One line for each fact about a command, its flags and its subcommands, hidden ones included.
fn describe_command(parent: &str, command: &Command, lines: &mut BTreeSet<String>) {
    let path = format!("{parent}{}", command.get_name());
    lines.insert(path.clone());
    lines.extend(command.get_all_aliases().map(|alias| format!("{parent}{alias}")));
    lines.extend(command.get_arguments().flat_map(describe_flag).map(|fact| format!("{path} {fact}")));
    for subcommand in command.get_subcommands().filter(|subcommand| subcommand.get_name() != "help") {
        describe_command(&format!("{path} "), subcommand, lines);
    }
}

fn describe_flag(flag: &Arg) -> Vec<String> {
    let name = match flag.get_long() {
        Some(long) => format!("--{long}"),
        None => format!("<argument {}>", flag.get_index().unwrap()),
    };
    let value_count = flag.get_num_args().unwrap();
    let mut facts = Vec::new();
    facts.extend((!flag.is_required_set()).then(|| "is optional".to_owned()));
    facts.extend((value_count.min_values() == 0).then(|| "needs no value".to_owned()));
    facts.extend((value_count.max_values() > 0).then(|| "takes a value".to_owned()));
    facts.extend((value_count.max_values() > 1).then(|| "takes several values".to_owned()));
    facts.extend(flag.get_value_delimiter().map(|delimiter| format!("splits at {delimiter}")));
    facts.extend(flag.get_short().map(|short| format!("is also -{short}")));
    facts.extend(flag.get_all_aliases().into_iter().flatten().map(|alias| format!("is also --{alias}")));
    facts.extend(flag.get_env().map(|variable| format!("reads ${}", variable.display())));
    if value_count.takes_values() {
        facts.extend(flag.get_default_values().iter().map(|value| format!("defaults to {}", value.display())));
        for choice in flag.get_possible_values() {
            facts.extend(choice.get_name_and_aliases().map(|word| format!("accepts {word}")));
        }
    }
    facts.iter().map(|fact| format!("{name} {fact}")).collect()
}

#[test]
fn every_released_command_and_flag_still_exists() {
    let mut drover = super::Command::command().disable_help_flag(true);
    drover.build();
    let mut present = BTreeSet::new();
    describe_command("", &drover, &mut present);
    assert_none_is_missing(include_str!("golden/flags.txt"), &present);
}

/// The compiler reports a constant that nothing uses, so a name that is in the source is also in use.
#[test]
fn every_released_annotation_label_and_tag_still_exists() {
    let mut present = BTreeSet::new();
    let mut module = "top";
    for line in include_str!("../api/names.rs").lines().filter(|line| !line.trim_start().starts_with("//")) {
        if let Some(declaration) = line.strip_prefix("pub mod ") {
            module = declaration.trim_end_matches(" {");
        }
        let string_literals = line.split('"').skip(1).step_by(2);
        present.extend(string_literals.map(|name| format!("{module} {name}")));
    }
    assert_none_is_missing(include_str!("golden/names.txt"), &present);
}
