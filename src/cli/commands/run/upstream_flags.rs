//! Lets `drover run` take the arguments of machine-controller's Deployment as they are.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Command, error::ErrorKind};

use crate::api::{
    fields::go_bool,
    upstream::{IGNORED_FLAGS, LIMITING_FLAGS, check_limit},
};

/// Gives each Go-style flag of `drover run` its second dash. An empty one is dropped: to Go it is unset.
pub fn with_two_dashes(arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let arguments: Vec<_> = arguments.into_iter().collect();
    if arguments.get(1).is_none_or(|command| command != "run") {
        return arguments;
    }
    let respell = |argument: OsString| match argument.to_str().and_then(|text| text.strip_prefix('-')) {
        Some(flag) if flag != "h" && flag.starts_with(|c: char| c.is_ascii_lowercase()) => {
            flag.split_once('=').is_none_or(|(_, value)| !value.is_empty()).then(|| format!("--{flag}").into())
        }
        _ => Some(argument),
    };
    arguments.into_iter().filter_map(respell).collect()
}

pub fn boolean(text: &str) -> Result<bool, String> {
    go_bool(text).ok_or_else(|| "use true or false".to_owned())
}

/// The flags that were given and do nothing here, each with the reason. Parsing fails on one that must not be ignored.
pub struct IdleFlags(pub Vec<(&'static str, &'static str)>);

impl clap::Args for IdleFlags {
    fn augment_args(command: Command) -> Command {
        let hidden = |name| Arg::new(name).long(name).hide(true).num_args(0..=1).action(ArgAction::Set);
        let limiting = LIMITING_FLAGS.map(|name| hidden(name).default_missing_value("true"));
        command.args(IGNORED_FLAGS.map(|(name, _)| hidden(name))).args(limiting)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for IdleFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        for name in LIMITING_FLAGS {
            check_limit(name, matches.get_one::<String>(name).map_or("", String::as_str))
                .map_err(|why| clap::Error::raw(ErrorKind::ValueValidation, format!("-{name} is refused: {why}\n")))?;
        }
        Ok(Self(IGNORED_FLAGS.into_iter().filter(|(name, _)| matches.contains_id(name)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
