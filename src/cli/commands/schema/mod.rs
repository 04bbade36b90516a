//! `drover schema`, and the code that `hack/generate` runs to make that schema and the admission policy that warns.

#[cfg(test)]
mod admission_policy;
#[cfg(test)]
#[cfg(test)]
mod json_schema;

use super::output::print;

pub fn execute() -> anyhow::Result<()> {
    print([include_str!("../../../../manifests/schema.json").trim_end()])
}
