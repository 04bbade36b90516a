//! What others have built on the resources that bootstrap created.

use super::Names;

/// Something that bootstrap did not make, and the ids and names of what it uses.
pub struct Dependent {
    pub name: String,
    pub uses: Vec<String>,
    /// drover launched it for this cluster.
    pub is_worker: bool,
}

impl Dependent {
    pub fn new(name: String, uses: impl IntoIterator<Item = String>) -> Self {
        Self { name, uses: uses.into_iter().collect(), is_worker: false }
    }
}

#[derive(Default)]
pub struct Dependents {
    /// Every instance in the region.
    pub instances: Vec<Dependent>,
    pub interfaces: Vec<Dependent>,
    /// Security groups, route tables and instance profiles.
    pub others: Vec<Dependent>,
}

/// How [`Dependent::uses`] names the node role. It has a prefix, because the instance profile has the same name.
pub fn role_resource(names: &Names) -> String {
    format!("role/{}", names.role())
}
