//! Asks STS which instance has signed a proof of identity.

use super::{Ec2, api::Reply};
use crate::plan::proof::Proof;

impl Ec2 {
    pub async fn sts_host(&self) -> Reply<String> {
        self.api.sts_host().await
    }

    /// The ARN of whoever signed the proof.
    pub async fn signer(&self, proof: &Proof) -> Reply<String> {
        self.call("GetCallerIdentity", self.api.get_caller_identity(proof)).await
    }
}
