//! The answer to `acquire`.

use std::fmt;

use super::process::{PermitHandle, PermitHandles};
use crate::limit::decision::Reason;
use crate::store::permits::{PermitGrant, Token};

/// One of a key's places under an [`InFlight`](crate::InFlight), or the refusal of one.
///
/// It is held until it is dropped or released, on any thread, and needs no renewing. In a forked
/// child it holds nothing and frees nothing.
#[must_use = "it is released when it is dropped, and limits nothing unless `is_granted` is read"]
pub struct Permit {
    /// Present while the permit is held.
    permits: Option<PermitHandle>,
    token: Token,
    fingerprint: u64,
    limit: u32,
    remaining: u32,
    reason: Option<Reason>,
}

impl Permit {
    #[inline(always)]
    pub(super) fn granted(
        handles: &PermitHandles,
        grant: PermitGrant,
        fingerprint: u64,
        limit: u32,
    ) -> Self {
        let permits = Some(handles.for_this_thread());
        let remaining = limit.saturating_sub(grant.held);
        Self { permits, token: grant.token, fingerprint, limit, remaining, reason: None }
    }

    pub(super) fn refused(reason: Reason, limit: u32) -> Self {
        let reason = Some(reason);
        Self { permits: None, token: [0; 2], fingerprint: 0, limit, remaining: 0, reason }
    }

    /// Whether to go ahead. Releasing does not change it.
    #[inline]
    pub fn is_granted(&self) -> bool {
        self.reason.is_none()
    }

    /// Why it was refused. [`Reason::NeverFits`] is for a limit of 0.
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// The limit that it was judged by.
    pub fn limit(&self) -> u64 {
        self.limit.into()
    }

    /// How many more the key could have had when this was granted. Zero for a refusal.
    pub fn remaining(&self) -> u64 {
        self.remaining.into()
    }

    /// Gives it back, as dropping it does. It never waits, and a second call does nothing.
    #[inline]
    pub fn release(&mut self) {
        match self.permits.take() {
            Some(permits) if permits.is_inherited() => std::mem::forget(permits),
            Some(permits) => permits.give_back(self.token, self.fingerprint),
            None => {}
        }
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit")
            .field("granted", &self.is_granted())
            .field("limit", &self.limit)
            .field("remaining", &self.remaining)
            .field("reason", &self.reason)
            .finish()
    }
}
