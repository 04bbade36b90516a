//! The right to change anything. It lapses by itself, so a leader that was frozen or cut off does not act late.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Clone, Copy, Default)]
enum Right {
    #[default]
    None,
    Until(Instant),
    Unlimited,
}

#[derive(Clone, Default)]
pub struct Fence(Arc<Mutex<Right>>);

impl Fence {
    /// For a controller that runs without leader election.
    pub fn unlimited() -> Self {
        Self(Arc::new(Mutex::new(Right::Unlimited)))
    }

    pub fn allow_until(&self, deadline: Instant) {
        *self.0.lock() = Right::Until(deadline);
    }

    pub fn revoke(&self) {
        *self.0.lock() = Right::None;
    }

    pub fn allows(&self) -> bool {
        match *self.0.lock() {
            Right::None => false,
            Right::Until(deadline) => Instant::now() < deadline,
            Right::Unlimited => true,
        }
    }
}
