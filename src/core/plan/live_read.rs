//! The one way in which a decision says that the cache is not enough.
//!
//! Each kind has its own watch, so the cache can be behind, and further behind for one kind than for another. A decision
//! that would do harm on stale data returns a [`LiveRead`] instead. The controller reads those objects from the API
//! server into the cache, and asks for the decision again, telling it which reads are done.

use crate::api::object::Key;

#[derive(Clone, Debug, PartialEq)]
pub enum LiveRead {
    Deployment(Key),
    Set(Key),
    Node(Key),
    Machines(Vec<Key>),
    /// The Machines that match a label selector and have a mark for deletion which the cache has not seen.
    MarkedMachines {
        namespace: String,
        selector: String,
    },
    /// Every launch record and every Machine, which between them name every launch and every instance.
    AllLaunches,
    AllNodes,
}

impl LiveRead {
    /// This read, unless it is among those that are `done`.
    pub fn unless_in(self, done: &[Self]) -> Option<Self> {
        (!done.contains(&self)).then_some(self)
    }
}
