//! What drover reports on the three kinds. Doc comments in these modules become the CRDs' descriptions.

mod conditions;
mod drain;
mod machine;
mod pool;

pub use self::{conditions::*, drain::*, machine::*, pool::*};
