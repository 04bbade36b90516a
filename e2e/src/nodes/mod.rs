//! What runs on the instances.

mod certificate;
mod kubelet;
mod light;
mod real;
mod userdata;

pub use certificate::CertificateRequest;
pub use kubelet::UNINITIALIZED;
pub use light::{Behaviour, Hold, LightNodes};
pub(crate) use real::Network;
pub use real::{BRIDGE, RealNodes};
pub use userdata::UserData;
