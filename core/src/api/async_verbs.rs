//! The forms of the verbs that never block an event loop.

use std::time::{Duration, Instant};

use super::limiter::{FOR_EVER, Limiter};
use crate::base::error::Error;
use crate::base::future::Pending;
use crate::base::key::Key;
use crate::limit::decision::{Decision, Reason};
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::store::task;

/// The decision for a check whose task panicked, or was started before a fork.
pub(super) fn unanswered() -> Decision {
    let (reason, retry_after) = (Some(Reason::StoreUnreachable), Duration::from_secs(1));
    Decision { allowed: false, limit: 0, remaining: 0, retry_after, reason, ..Decision::UNLIMITED }
}

/// The error for any other verb in those cases.
pub(super) fn unconfirmed<T>() -> Result<T, Error> {
    Err(Error::Store("the store's answer did not reach this process".into()))
}

impl Limiter {
    /// [`check`](Self::check) for any executor. The check starts at once, and dropping the future
    /// does not undo it. One that needs no wait is ready, and allocates nothing.
    pub fn check_async(&self, key: impl Key, cost: u64) -> Pending<Decision> {
        key.with_bytes(|key| self.ask_async(key, cost, Intent::Check))
    }

    /// [`peek`](Self::peek) for any executor.
    pub fn peek_async(&self, key: impl Key, cost: u64) -> Pending<Decision> {
        key.with_bytes(|key| self.ask_async(key, cost, Intent::Peek))
    }

    /// [`reset`](Self::reset) for any executor.
    pub fn reset_async(&self, key: impl Key) -> Pending<Result<(), Error>> {
        if !self.first.is_synced() {
            return Pending::ready(self.reset(key));
        }
        let (limiter, deadline) = (self.clone(), self.deadline());
        let key = key.with_bytes(<[u8]>::to_vec);
        let reset = async move {
            let prefixed = limiter.reset_prefixed(&key, deadline);
            limiter.shared().store.reset_async(&key, deadline).await?;
            prefixed.await
        };
        task::start(reset, unconfirmed)
    }

    /// [`flush`](Self::flush) for any executor.
    pub fn flush_async(&self, timeout: Duration) -> Pending<Result<(), Error>> {
        let (limiter, deadline) = (self.clone(), Instant::now() + timeout.min(FOR_EVER));
        task::start(async move { limiter.shared().store.flush_async(deadline).await }, unconfirmed)
    }

    /// Asks the store about a request that [`Self::try_decide`] could not decide. It waits for the
    /// timeout at most.
    pub(super) async fn ask(&self, request: &mut Request<'_>, deadline: Instant) -> Decision {
        let decision =
            self.shared().store.decide_async(request, deadline.min(self.deadline())).await;
        self.note_asked(request, &decision);
        self.report(request, decision)
    }

    fn ask_async(&self, key: &[u8], cost: u64, intent: Intent) -> Pending<Decision> {
        let at_once = match intent {
            Intent::Check => self.try_check_bytes(key, cost),
            _ => self.try_decide(&mut self.request(key, cost, intent)),
        };
        if let Some(decision) = at_once {
            return Pending::ready(decision);
        }
        let (limiter, key, deadline) = (self.clone(), key.to_vec(), self.deadline());
        task::start(
            async move { limiter.ask(&mut limiter.request(&key, cost, intent), deadline).await },
            unanswered,
        )
    }
}
