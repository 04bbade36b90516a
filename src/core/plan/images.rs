//! Where each system's official images are, and which one to take.

use strum::IntoEnumIterator;

use super::capacity::Shape;
use crate::{
    api::{
        host::Architecture, instance_spec::partition, joining::Joining, provider::ProviderSpec, reason::Reason,
        selector::ImageSelector, status::Cause, system::OperatingSystem, version::KubeVersion,
    },
    userdata::family::Accelerator,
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

/// All that decides a pool's image, apart from its instance types.
#[derive(Clone, Copy)]
pub struct ImageNeeds<'a> {
    pub provider: &'a ProviderSpec,
    pub kubelet: Option<&'a KubeVersion>,
    pub joining: &'a Joining,
}

/// Where to look for an image.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageLookup {
    pub source: ImageSource,
    pub architecture: Architecture,
    /// All of the above, and the region. A pinned image is kept for as long as this stays the same.
    pub inputs: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ImageSource {
    Selector(ImageSelector),
    /// The system's publisher, as [`query`] knows it.
    Publisher(OperatingSystem),
    /// The SSM parameter in which AWS publishes the family's image.
    PublicParameter(String),
}

impl ImageNeeds<'_> {
    /// The one look-up that suits all of these types.
    pub fn lookup(&self, shapes: &[Shape]) -> Result<ImageLookup, Cause> {
        let of = |shape: &Shape| self.lookup_for(shape.architecture, shape.accelerator());
        let Some(first) = shapes.first() else { return Ok(of(&Shape::default())) };
        let Some(other) = shapes.iter().find(|other| of(other) != of(first)) else { return Ok(of(first)) };
        let (first, other) = (&first.instance_type, &other.instance_type);
        let fix =
            "allow only one kind in cloudProviderSpec.instanceType, fallbackInstanceTypes and instanceRequirements";
        let message = format!("{first} and {other} need images with different drivers; {fix}");
        Err(Cause::new(Reason::ArchitectureMismatch, message))
    }

    /// The look-up that has found a pinned image, if the spec still leads to it.
    pub fn lookup_with(&self, inputs: &str) -> Option<ImageLookup> {
        let of = |architecture| Accelerator::iter().map(move |accelerator| self.lookup_for(architecture, accelerator));
        [Architecture::Amd64, Architecture::Arm64].into_iter().flat_map(of).find(|lookup| lookup.inputs == inputs)
    }

    fn lookup_for(&self, architecture: Architecture, accelerator: Accelerator) -> ImageLookup {
        let system = self.provider.system.unwrap_or(self.joining.default_system());
        let parameter = || self.joining.family(system).ok()?.image_parameter(self.kubelet?, architecture, accelerator);
        let source = match &self.provider.instance.image_selector {
            Some(selector) => ImageSource::Selector(selector.clone()),
            None => parameter().map_or(ImageSource::Publisher(system), ImageSource::PublicParameter),
        };
        let name = match &source {
            ImageSource::Publisher(system) => system.name().to_owned(),
            ImageSource::Selector(ImageSelector::Name { owner, pattern }) => format!("{owner}:{pattern}"),
            ImageSource::Selector(ImageSelector::Parameter(name)) | ImageSource::PublicParameter(name) => {
                format!("ssm:{name}")
            }
        };
        let inputs = format!("{name}/{}/{}", architecture.go_name(), self.provider.instance.region);
        ImageLookup { source, architecture, inputs }
    }

    /// Refuses one of AWS's images for Kubernetes whose name shows that it would not give the pool what it asks for.
    pub fn check(&self, image: &Image) -> Result<(), Cause> {
        let Some(kubelet) = self.kubelet.filter(|_| !self.joining.installs_software()) else { return Ok(()) };
        let named = [
            ("amazon-eks-node-al2023-", OperatingSystem::Amzn2023),
            ("amazon-eks-", OperatingSystem::Amzn2),
            ("bottlerocket-aws-k8s-", OperatingSystem::Bottlerocket),
        ];
        let system = named.into_iter().find(|(start, _)| image.name.starts_with(start)).map(|(_, system)| system);
        let minor = image.name.split('-').find_map(|part| part.strip_prefix("1.")?.parse::<u32>().ok());
        match system.zip(minor) {
            Some((system, minor)) if Some(system) != self.provider.system || minor != kubelet.minor => {
                let has = format!("image {} is {} with kubelet 1.{minor}", image.id, system.name());
                let fix = "change or remove cloudProviderSpec.ami or amiSelector";
                let message = format!("{has}, which operatingSystem and versions.kubelet do not ask for; {fix}");
                Err(Cause::new(Reason::InvalidSpec, message))
            }
            _ => Ok(()),
        }
    }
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
        OperatingSystem::Bottlerocket => return None,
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
