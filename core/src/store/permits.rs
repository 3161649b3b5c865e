//! What a store that processes share does for an `InFlight`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::interface::BoxFuture;
use crate::base::error::Error;
use crate::limit::decision::Reason;

/// A request for a permit.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'k> {
    pub key: &'k [u8],
    pub fingerprint: u64,
    pub limit: u32,
    /// How many of this process's waiters came before it. A permit is left for each.
    pub ahead: u32,
    /// How long the caller has waited, if it stays in the queue after a refusal. It is zero on the
    /// first attempt, and only then.
    pub waited: Option<Duration>,
}

/// Whatever the store needs to take a permit back.
pub(crate) type Token = [u64; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PermitGrant {
    pub token: Token,
    /// How many permits the key now holds, including this one.
    pub held: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PermitRefusal {
    pub reason: Reason,
    /// How many other processes have waited longer for the key.
    pub nodes_ahead: u32,
}

impl From<Reason> for PermitRefusal {
    fn from(reason: Reason) -> Self {
        Self { reason, nodes_ahead: 0 }
    }
}

pub(crate) type PermitResult = Result<PermitGrant, PermitRefusal>;

pub(crate) trait PermitStore: Send + Sync {
    /// Makes this process a holder, with no permits yet. A forked child calls it again.
    fn join(self: Arc<Self>) -> Result<Arc<dyn PermitHolder>, Error>;
}

/// One process's membership of a store. Its permits last for as long as this does.
pub(crate) trait PermitHolder: Send + Sync {
    /// Decides if that needs no waiting. Otherwise it changes nothing.
    fn try_take(&self, claim: Claim) -> Option<PermitResult>;

    /// Decides by the deadline. Dropping the future leaves nothing taken.
    fn take<'a>(
        &'a self,
        claim: Claim<'a>,
        _deadline: Instant,
        _may_block: bool,
    ) -> BoxFuture<'a, PermitResult> {
        Box::pin(async move { self.try_take(claim).expect("a store that can wait overrides this") })
    }

    /// Never waits.
    fn give_back(&self, token: Token);

    /// Gives up this process's place among those that wait for a key.
    fn withdraw(&self, key: &[u8], fingerprint: u64);

    /// The shortest and longest pause between a first waiter's attempts. It has to poll, since no
    /// other process can wake it.
    fn pauses(&self) -> [Duration; 2];

    /// Returns when the store knows of every permit given back so far.
    fn flush(&self, _deadline: Instant) -> Result<(), Error> {
        Ok(())
    }
}
