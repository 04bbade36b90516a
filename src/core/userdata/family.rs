//! What differs between the families of systems, apart from their userdata.

use super::eks::{bottlerocket, nodeadm};
use crate::api::{
    host::Architecture,
    joining::{Family, Joining},
    problem::Problems,
    provider::ProviderSpec,
    version::KubeVersion,
};

/// The hardware for which an image needs drivers.
#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumIter)]
pub enum Accelerator {
    #[default]
    None,
    Nvidia,
    Neuron,
}

impl Joining {
    /// Refuses a system that cannot join, and the fields that its family cannot express. Their paths are relative to
    /// `providerSpec.value`.
    pub fn check(&self, provider: &ProviderSpec) -> Result<(), Problems> {
        let Some(system) = provider.system else { return Ok(()) };
        match self.family(system)? {
            Family::SetupScript => Ok(()),
            Family::Nodeadm => nodeadm::check(provider).or_value(()),
            Family::Bottlerocket => bottlerocket::check(provider).or_value(()),
        }
    }
}

impl Family {
    /// The public SSM parameter with the newest image, if the family has one.
    pub fn image_parameter(
        self,
        kubelet: &KubeVersion,
        architecture: Architecture,
        accelerator: Accelerator,
    ) -> Option<String> {
        match self {
            Self::SetupScript => None,
            Self::Nodeadm => Some(nodeadm::image_parameter(kubelet, architecture, accelerator)),
            Self::Bottlerocket => Some(bottlerocket::image_parameter(kubelet, architecture, accelerator)),
        }
    }

    /// The device that `diskSize` describes, if that is not the root device.
    pub fn data_device(self) -> Option<&'static str> {
        (self == Self::Bottlerocket).then_some(bottlerocket::DATA_DEVICE)
    }
}
