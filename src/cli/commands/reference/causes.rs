//! Why nodes leave and what holds them, from the tables that the controller decides by.

use super::markdown::{code, prose, table};
use crate::plan::{
    machine,
    pool::{self, causes::CAUSES},
};

fn holds() -> impl Iterator<Item = (usize, (&'static str, &'static [pool::causes::DisruptionCause]))> {
    let of_pools = pool::holds::HOLDS.iter().map(|row| (row.about, row.causes));
    (1..).zip(of_pools.chain(machine::holds::HOLDS.iter().map(|row| (row.about, row.causes))))
}

pub fn causes() -> String {
    let row = |(cause, about): &(pool::causes::DisruptionCause, &str)| {
        let held_by = holds().filter(|(_, (_, causes))| causes.contains(cause)).map(|(number, _)| number.to_string());
        let held_by = held_by.collect::<Vec<_>>().join(", ");
        let is_forced = if cause.is_forced() { "yes" } else { "no" };
        [code(&cause.to_string()), prose(about.trim()), is_forced.to_owned(), held_by]
    };
    table(["Cause", "Meaning", "Forced", "Holds"], CAUSES.iter().map(row))
}

pub fn hold_list() -> String {
    holds().map(|(number, (about, _))| format!("{number}. {about}.")).collect::<Vec<_>>().join("\n")
}
