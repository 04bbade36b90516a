//! What others have built on the resources that bootstrap created.

use super::Names;

/// Something that bootstrap did not make, and the ids and names of what it uses.
pub struct Tenant {
    pub name: String,
    pub uses: Vec<String>,
    /// drover launched it for this cluster.
    pub is_worker: bool,
}

impl Tenant {
    pub fn new(name: String, uses: impl IntoIterator<Item = String>) -> Self {
        Self { name, uses: uses.into_iter().collect(), is_worker: false }
    }
}

#[derive(Default)]
pub struct Tenants {
    /// All of the region's.
    pub instances: Vec<Tenant>,
    pub interfaces: Vec<Tenant>,
    /// Security groups, route tables and instance profiles.
    pub others: Vec<Tenant>,
}

/// What a [`Tenant`] calls the node role, since the plain name is its profile's.
pub fn role_resource(names: &Names) -> String {
    format!("role/{}", names.role())
}
