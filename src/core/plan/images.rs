//! Where each system's official images are, and which one to take.

use crate::api::{
    host::Architecture, instance_spec::partition, provider::ProviderSpec, selector::ImageSelector,
    system::OperatingSystem,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image {
    pub id: String,
    pub name: String,
    /// In ISO 8601, which sorts as text.
    pub created: String,
    pub architecture: String,
    pub root_device: String,
    pub root_gib: i32,
}

pub struct ImageQuery {
    pub owner: String,
    pub name_pattern: String,
}

/// What a look-up of the image depends on. A pinned image is kept for as long as this stays the same.
pub fn lookup_inputs(provider: &ProviderSpec, architecture: Architecture) -> String {
    let source = match &provider.instance.image_selector {
        None => provider.system.unwrap_or(OperatingSystem::Ubuntu).name().to_owned(),
        Some(ImageSelector::Name { owner, pattern }) => format!("{owner}:{pattern}"),
        Some(ImageSelector::Parameter(name)) => format!("ssm:{name}"),
    };
    format!("{source}/{}/{}", architecture.go_name(), provider.instance.region)
}

/// `None` outside AWS's main partition, where the publishers have other account ids.
pub fn query(system: OperatingSystem, architecture: Architecture, region: &str) -> Option<ImageQuery> {
    let arch = architecture.go_name();
    let (owner, name_pattern) = match system {
        OperatingSystem::Ubuntu => {
            ("099720109477", format!("ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{arch}-server-*"))
        }
        OperatingSystem::Debian => ("136693071363", format!("debian-12-{arch}-*")),
        OperatingSystem::Amzn2023 => ("137112412989", "al2023-ami-2*-kernel-6.1-*".to_owned()),
        OperatingSystem::Amzn2 => ("137112412989", "amzn2-ami-kernel-5.10-hvm-2*-gp2".to_owned()),
        OperatingSystem::RockyLinux => ("792107900819", "Rocky-9-EC2-Base-9.*".to_owned()),
        OperatingSystem::Rhel => ("309956199498", "RHEL-9.*_HVM*-Hourly2-*".to_owned()),
        OperatingSystem::Flatcar => ("075585003325", "Flatcar-stable-*-hvm".to_owned()),
    };
    (partition(region) == "aws").then_some(ImageQuery { owner: owner.to_owned(), name_pattern })
}

/// A beta is taken only if nothing else matches. Red Hat rebuilds old releases, so the release counts before the date.
pub fn newest(images: Vec<Image>) -> Option<Image> {
    let release = |name: &str| {
        let mut numbers = name.strip_prefix("RHEL-")?.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    };
    let is_released = |image: &Image| !image.name.to_lowercase().contains("beta");
    images.into_iter().max_by_key(|it| (is_released(it), release(&it.name), it.created.clone(), it.id.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_beta_or_a_rebuild_of_an_old_release_is_not_the_newest() {
        let newest_of = |names: &[&str]| {
            let image = |(age, name): (usize, &&str)| Image {
                name: (*name).to_owned(),
                created: age.to_string(),
                ..Image::default()
            };
            newest(names.iter().enumerate().map(image).collect()).unwrap().name
        };
        assert_eq!(newest_of(&["RHEL-8.10.0_HVM", "RHEL-8.6.0_HVM", "RHEL-8.11.0_HVM_BETA"]), "RHEL-8.10.0_HVM");
        assert_eq!(newest_of(&["node-1", "node-2", "node-3-beta"]), "node-2");
        assert_eq!(newest_of(&["beta-1", "beta-2"]), "beta-2");
    }
}
