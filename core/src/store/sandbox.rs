//! A store in memory that stands in for any other in a test, and can pretend that Redis is down.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::inspect::Status;
use super::interface::{BoxFuture, Store};
use super::memory::MemoryStore;
use super::stats::Stats;
use crate::base::clock::{Micros, SECOND};
use crate::base::error::Error;
use crate::limit::decision::{Decision, Reason};
use crate::limit::options::OnOutage;
use crate::local::outcome::Intent;
use crate::local::rate_set::{RateSet, Request};

const OUTAGE: &str = "the sandbox is in an outage";

pub(crate) struct StandIn {
    pub memory: MemoryStore,
    /// Whether the real store is pretended to be down. Present only for Redis.
    pub outage: Option<Arc<AtomicBool>>,
    pub on_outage: OnOutage,
}

impl StandIn {
    fn require_up(&self) -> Result<(), Error> {
        if self.outage.as_ref().is_some_and(|is_down| is_down.load(Relaxed)) {
            Err(Error::Store(OUTAGE.into()))
        } else {
            Ok(())
        }
    }
}

impl Store for StandIn {
    fn rate_set(&self) -> &RateSet {
        self.memory.rate_set()
    }

    fn judges_every_check(&self) -> bool {
        self.outage.is_some()
    }

    /// A lone node's share is the whole limit, so only `deny` makes a difference.
    fn try_decide(&self, request: &mut Request) -> Option<Decision> {
        let denies = self.on_outage == OnOutage::Deny && request.intent != Intent::Charge;
        if !denies || self.require_up().is_ok() {
            return self.memory.try_decide(request);
        }
        let peeked = self.memory.try_decide(&mut request.with_intent(Intent::Peek))?;
        let reason = Some(Reason::StoreUnreachable);
        let retry_after = std::time::Duration::from_micros(SECOND);
        Some(match peeked.reason {
            Some(Reason::NeverFits) => peeked,
            _ => Decision { allowed: false, remaining: 0, retry_after, reason, ..peeked },
        })
    }

    fn reset_async<'a>(
        &'a self,
        key: &'a [u8],
        deadline: Instant,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            self.require_up()?;
            self.memory.reset_async(key, deadline).await
        })
    }

    /// As on Redis, a block that is not confirmed still holds.
    fn block<'a>(
        &'a self,
        key: &'a [u8],
        length: Micros,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(
            async move { self.memory.block(key, length, deadline).await.and(self.require_up()) },
        )
    }

    fn usage<'a>(
        &'a self,
        request: &'a Request,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Vec<Status>, Error>> {
        Box::pin(async move {
            self.require_up()?;
            self.memory.usage(request, deadline).await
        })
    }

    fn flush_async(&self, _deadline: Instant) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { self.require_up() })
    }

    fn report(&self, stats: &mut Stats) {
        stats.connected = self.require_up().is_ok();
        stats.last_error = (!stats.connected).then(|| OUTAGE.into());
    }
}
