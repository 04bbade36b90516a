//! `drover crds`

use std::io::Write;

use super::shipped;
use crate::api::crd;

fn yaml() -> anyhow::Result<String> {
    shipped::as_yaml(crd::definitions())
}

pub fn execute() -> anyhow::Result<()> {
    Ok(std::io::stdout().write_all(yaml()?.as_bytes())?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_shipped_crds_are_current() {
        crate::commands::generated::keep_current("manifests/crds.yaml", &super::yaml().unwrap());
    }
}
