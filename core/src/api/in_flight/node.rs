//! What one process holds of an `InFlight`: its permits and its waiters. A forked child starts anew.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::wait_lists::{Place, WaitLists};
use crate::base::atomic::{fence, fence_after_swap};
use crate::base::future::within;
use crate::base::process::epoch;
use crate::limit::decision::Reason;
use crate::local::holders::{Holders, Taken};
use crate::store::permits::{Claim, PermitGrant, PermitHolder, PermitResult, Token};

const ANCHORS: usize = 16;

#[allow(clippy::large_enum_variant, reason = "a box would be one more pointer for each permit")]
pub(super) enum Counts {
    Private(Holders),
    Shared(Arc<dyn PermitHolder>),
}

pub(super) struct Node {
    pub counts: Counts,
    pub lines: WaitLists,
    made_in: u64,
}

/// A reference to the node with its own count, so that threads do not meet on one cache line.
pub(super) type Anchor = Arc<CachePadded<Arc<Node>>>;

pub(super) struct Anchors {
    pub node: Arc<Node>,
    by_thread: [Anchor; ANCHORS],
}

impl Anchors {
    pub(super) fn new(counts: Counts) -> Self {
        let node = Arc::new(Node { counts, lines: WaitLists::new(), made_in: epoch() });
        Self { by_thread: std::array::from_fn(|_| Arc::new(node.clone().into())), node }
    }

    #[inline(always)]
    pub(super) fn anchor(&self) -> Anchor {
        static THREADS: AtomicUsize = AtomicUsize::new(1);
        thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
        if NUMBER.get() == 0 {
            NUMBER.set(THREADS.fetch_add(1, Relaxed));
        }
        self.by_thread[NUMBER.get() % ANCHORS].clone()
    }
}

impl From<Taken> for PermitGrant {
    #[inline(always)]
    fn from(Taken { slot, held }: Taken) -> Self {
        Self { token: [slot as u64, 0], held }
    }
}

impl Node {
    #[inline(always)]
    pub(super) fn is_inherited(&self) -> bool {
        self.made_in != epoch()
    }

    /// Decides if that needs no waiting.
    pub(super) fn try_take(&self, claim: Claim) -> Option<PermitResult> {
        match &self.counts {
            _ if claim.limit == 0 => Some(Err(Reason::NeverFits.into())),
            _ if claim.ahead >= claim.limit => Some(Err(Reason::OverLimit.into())),
            Counts::Private(holders) => {
                let taken = holders.take(claim.fingerprint, claim.limit - claim.ahead);
                Some(taken.map(PermitGrant::from).ok_or(Reason::OverLimit.into()))
            }
            Counts::Shared(holder) => holder.try_take(claim),
        }
    }

    async fn take(&self, claim: Claim<'_>, terms: &Terms) -> PermitResult {
        match (self.try_take(claim), &self.counts) {
            (None, Counts::Shared(holder)) => {
                holder.take(claim, Instant::now() + terms.store_timeout, terms.may_block).await
            }
            (verdict, _) => verdict.unwrap_or(Err(Reason::OverLimit.into())),
        }
    }

    #[inline(always)]
    pub(super) fn give_back(&self, token: Token, fingerprint: u64) {
        match &self.counts {
            Counts::Private(holders) => {
                holders.give_back(token[0] as usize);
                fence_after_swap();
            }
            Counts::Shared(holder) => {
                holder.give_back(token);
                fence(SeqCst);
            }
        }
        self.lines.call_next(fingerprint);
    }

    /// Takes a permit, waiting in line for one if there is time.
    pub(super) async fn acquire(&self, claim: Claim<'_>, terms: Terms) -> PermitResult {
        if terms.patience.is_zero() {
            let ahead = self.lines.len(claim.fingerprint);
            return self.take(Claim { ahead, ..claim }, &terms).await;
        }
        let place = self.lines.join(claim.fingerprint);
        let mut waiter =
            Waiter { node: self, claim, place, is_served: false, has_place_in_store: false };
        let (mut waited, mut position, mut moved_at) = (Duration::ZERO, None, Duration::ZERO);
        loop {
            let ahead = self.lines.begin_look(place, claim.limit);
            // Also if it is cancelled during the call.
            waiter.has_place_in_store = true;
            let verdict = self.take(Claim { ahead, waited: Some(waited), ..claim }, &terms).await;
            waiter.is_served = verdict.is_ok();
            waiter.has_place_in_store = verdict.is_err() || ahead > 0 && !waited.is_zero();
            waited = terms.arrived.elapsed();
            let nodes_ahead = match verdict {
                Err(refusal) if may_pass(&verdict) && waited < terms.patience => {
                    refusal.nodes_ahead
                }
                _ => return verdict,
            };
            if position.replace((ahead, nodes_ahead)) != Some((ahead, nodes_ahead)) {
                moved_at = waited;
            }
            let mut look_at = terms.patience;
            // The first looks soon while its turn is near and the line moves, and otherwise seldom.
            if let (Counts::Shared(holder), 0) = (&self.counts, ahead) {
                let [shortest, longest] = holder.pauses();
                let pause = ((waited - moved_at) / 4).max(shortest * nodes_ahead.saturating_add(1));
                look_at = look_at.min(waited + pause.min(longest));
            } else if ahead < claim.limit {
                // No release here may call it: those ahead may have stopped, or have lower limits.
                look_at = look_at.min(waited + Duration::from_secs(1));
            }
            let call = std::future::poll_fn(|context| self.lines.poll_call(place, context));
            within(terms.arrived + look_at, call).await;
            waited = terms.arrived.elapsed();
        }
    }
}

/// Whether it is a refusal that waiting may cure.
pub(super) fn may_pass(verdict: &PermitResult) -> bool {
    verdict.is_err_and(|refusal| refusal.reason != Reason::NeverFits)
}

/// A future that a forked child neither runs nor drops, since its ask and its place are the parent's.
pub(super) struct Uninherited<F> {
    future: Option<Pin<Box<F>>>,
    made_in: u64,
}

impl<F> Uninherited<F> {
    pub(super) fn new(future: F) -> Self {
        Self { future: Some(Box::pin(future)), made_in: epoch() }
    }
}

impl<F: Future> Future for Uninherited<F> {
    type Output = Option<F::Output>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let is_own = self.made_in == epoch();
        match &mut self.future {
            Some(future) if is_own => future.as_mut().poll(context).map(Some),
            _ => Poll::Ready(None),
        }
    }
}

impl<F> Drop for Uninherited<F> {
    fn drop(&mut self) {
        if self.made_in != epoch() {
            std::mem::forget(self.future.take());
        }
    }
}

/// How one call may wait.
pub(super) struct Terms {
    pub arrived: Instant,
    pub patience: Duration,
    pub store_timeout: Duration,
    pub may_block: bool,
}

/// Leaves the line however the wait ends.
struct Waiter<'a> {
    node: &'a Node,
    claim: Claim<'a>,
    place: Place,
    is_served: bool,
    has_place_in_store: bool,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.node.lines.leave(self.place, self.is_served)
            && self.has_place_in_store
            && let Counts::Shared(holder) = &self.node.counts
        {
            holder.withdraw(self.claim.key, self.claim.fingerprint);
        }
    }
}
