//! Pins the names and hash labels that release 6dda031 gave to MachineSets. `api::golden_tests` explains the format.

use super::children::set_keys;
use crate::api::{fixtures::decode, golden_tests::check};

#[test]
fn a_template_gives_the_set_names_that_it_did() {
    check(include_str!("golden/set-names.txt"), |deployment| {
        set_keys(&decode(&deployment)).take(2).map(|(key, hash)| format!("set: {key} {hash}")).collect()
    });
}
