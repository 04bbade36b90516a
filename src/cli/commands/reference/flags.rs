//! Every command and its flags, from clap.

use clap::{Arg, Command, CommandFactory};

use super::markdown::{code, prose, table};

/// A flag under one of these headings is listed once, if several commands have it.
const SHARED: [&str; 2] = ["Cluster", "Node defaults"];

pub fn sections() -> String {
    let mut drover = crate::commands::Command::command().disable_help_subcommand(true).disable_help_flag(true);
    drover.build();
    let mut commands = leaves(&drover, "drover");
    commands.sort_by_key(|(name, _)| name != "drover run");

    let all = || commands.iter().flat_map(|(_, command)| shown(command));
    let mut shared: Vec<&Arg> = Vec::new();
    for flag in all().filter(|flag| flag.get_help_heading().is_some_and(|heading| SHARED.contains(&heading))) {
        if all().filter(|other| is_same(flag, other)).count() > 1 && !shared.iter().any(|known| is_same(flag, known)) {
            shared.push(flag);
        }
    }
    let of_commands = commands.iter().map(|(name, command)| section(name, command, &shared));
    let of_headings = SHARED.map(|heading| {
        let flags = shared.iter().copied().filter(|flag| flag.get_help_heading() == Some(heading));
        format!("### {heading}\n\n{}", flag_table(flags.collect()))
    });
    of_commands.chain(of_headings).collect::<Vec<_>>().join("\n\n")
}

fn is_same(flag: &Arg, other: &Arg) -> bool {
    (flag.get_help_heading(), flag.get_long(), flag.get_help())
        == (other.get_help_heading(), other.get_long(), other.get_help())
}

fn leaves<'a>(command: &'a Command, name: &str) -> Vec<(String, &'a Command)> {
    if !command.has_subcommands() {
        return vec![(name.to_owned(), command)];
    }
    let visible = command.get_subcommands().filter(|inner| !inner.is_hide_set());
    visible.flat_map(|inner| leaves(inner, &format!("{name} {}", inner.get_name()))).collect()
}

fn shown(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|flag| !flag.is_hide_set())
}

fn section(name: &str, command: &Command, shared: &[&Arg]) -> String {
    let mut text = format!("### {name}\n\n{}.", prose(&command.get_about().unwrap_or_default().to_string()));
    for heading in SHARED.iter().filter(|it| shown(command).any(|flag| flag.get_help_heading() == Some(it))) {
        text += &format!(" See also [{heading}](#{}).", heading.to_lowercase().replace(' ', "-"));
    }
    let own: Vec<_> = shown(command).filter(|flag| !shared.iter().any(|known| is_same(flag, known))).collect();
    if own.is_empty() { text } else { format!("{text}\n\n{}", flag_table(own)) }
}

fn flag_table(flags: Vec<&Arg>) -> String {
    table(["Flag", "Meaning", "Default"], flags.into_iter().map(row))
}

fn row(flag: &Arg) -> [String; 3] {
    let takes_value = flag.get_action().takes_values();
    let choices: Vec<_> = flag.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    let value = match flag.get_value_names() {
        Some([name]) if choices.is_empty() || name == "BOOL" => name.to_string(),
        _ => choices.join("|"),
    };
    let mut spelling = flag.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    spelling += &match flag.get_long() {
        None if flag.is_last_set() => format!("-- {value}"),
        None => value,
        Some(long) if !takes_value => format!("--{long}"),
        Some(long) if flag.get_num_args().is_some_and(|count| count.min_values() == 0) => format!("--{long}[={value}]"),
        Some(long) => format!("--{long} {value}"),
    };

    let help = flag.get_help().unwrap_or_default().to_string();
    let (meaning, told_default) = help.split_once(" [default: ").unwrap_or((&help, ""));
    let default = match (flag.get_default_values(), flag.get_env()) {
        _ if flag.is_required_set() => "Required".to_owned(),
        ([value], _) if takes_value => code(&value.to_string_lossy()),
        (_, Some(variable)) => code(&format!("${}", variable.to_string_lossy())),
        _ => prose(told_default.trim_end_matches(']')),
    };
    [code(&spelling), prose(meaning), default]
}
