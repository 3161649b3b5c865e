//! The name by which Redis knows a node, and tells its retries from new calls.
//!
//! A forked child makes its own. But Lambda's SnapStart and CRIU resume many processes from one
//! memory image, threads and all, and the only sign is that the wall clock has leapt. So a node
//! that has stood still takes a new name. A call that is sent again keeps the name that it first
//! had.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::base::clock::{Micros, SECOND, wall};
use crate::base::error::Error;
use crate::base::process::random;
use crate::base::thread::lock;

/// A node that wakes this late may have been resumed from an image. If it was only slow, a new name
/// is harmless.
const STANDSTILL: Micros = 2 * SECOND;

pub(super) struct Identity(Mutex<IdentityState>);

struct IdentityState {
    id: u64,
    /// The wall time by which the node's thread should next wake. `None` until it first sleeps.
    due_at: Option<Micros>,
    /// The number of each caller's last ask, and the name that it was sent under.
    last_calls: HashMap<u64, (u64, u64)>,
}

impl IdentityState {
    fn current(&mut self) -> u64 {
        let now = wall();
        if self.due_at.is_some_and(|due_at| now > due_at.saturating_add(STANDSTILL))
            && let Ok(id) = random()
        {
            (self.id, self.due_at) = (id, Some(now));
        }
        self.id
    }
}

impl Identity {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self(Mutex::new(IdentityState {
            id: random()?,
            due_at: None,
            last_calls: HashMap::new(),
        })))
    }

    /// The node's thread calls this before each sleep.
    pub(super) fn expect_wake_in(&self, sleep: Micros) {
        let mut state = lock(&self.0);
        state.current();
        state.due_at = Some(wall().saturating_add(sleep));
    }

    pub(super) fn current(&self) -> u64 {
        lock(&self.0).current()
    }

    /// The name for a caller's ask with this number, whether it is new or a retry.
    pub(super) fn of_ask(&self, caller: u64, number: u64) -> u64 {
        let mut state = lock(&self.0);
        let new_call = (number, state.current());
        let last = state.last_calls.entry(caller).or_insert(new_call);
        if last.0 != number {
            *last = new_call;
        }
        last.1
    }
}

pub(super) fn text(id: u64) -> String {
    format!("{id:016x}")
}
