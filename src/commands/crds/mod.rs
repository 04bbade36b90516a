//! `drover crds`

use std::io::Write;

use crate::api::crd;

fn yaml() -> anyhow::Result<String> {
    let mut text = String::new();
    for definition in crd::definitions() {
        text += "---\n";
        text += &serde_saphyr::to_string(&definition)?;
    }
    Ok(text)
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
