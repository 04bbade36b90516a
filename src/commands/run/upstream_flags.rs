//! Lets `drover run` take the arguments of machine-controller's Deployment as they are.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::api::{fields::go_bool, upstream::IGNORED_FLAGS};

const CSR_APPROVER: &str = "node-csr-approver";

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

/// The flags that were given and do nothing here, each with the reason.
pub struct IdleFlags(pub Vec<(&'static str, &'static str)>);

impl clap::Args for IdleFlags {
    fn augment_args(command: Command) -> Command {
        let hidden = |name| Arg::new(name).long(name).hide(true).num_args(0..=1).action(ArgAction::Set);
        let approver = hidden(CSR_APPROVER).default_missing_value("true").value_parser(boolean);
        command.args(IGNORED_FLAGS.map(|(name, _)| hidden(name))).arg(approver)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for IdleFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given: Vec<_> = IGNORED_FLAGS.into_iter().filter(|(name, _)| matches.contains_id(name)).collect();
        if matches.get_one(CSR_APPROVER) == Some(&false) {
            given.push((CSR_APPROVER, "drover always approves or denies the certificate requests of its own nodes"));
        }
        Ok(Self(given))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
