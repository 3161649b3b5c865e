//! What one process holds of an `InFlight`: its permits and its waiters. A forked child starts anew.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use crate::api::wait_queue::{QueueEntry, WaitQueues};
use crate::base::atomic::{fence, fence_after_swap};
use crate::base::future::within;
use crate::base::process::epoch;
use crate::limit::decision::Reason;
use crate::local::holders::{Holders, TakenPermit};
use crate::store::permits::{Claim, PermitGrant, PermitHolder, PermitResult, Token};

const HANDLES: usize = 16;

#[allow(clippy::large_enum_variant, reason = "a box would be one more pointer for each permit")]
pub(super) enum PermitCounts {
    Private(Holders),
    Shared(Arc<dyn PermitHolder>),
}

pub(super) struct ProcessPermits {
    pub counts: PermitCounts,
    /// A waiter may take a permit only if that leaves one for each waiter ahead of it. So one that
    /// is slow to respond holds up one permit and no more, and none need be probed.
    pub waiters: WaitQueues,
    made_in: u64,
}

/// A reference to the process's permits, with a reference count of its own. Each permit holds one.
/// Threads use different handles, so that they do not contend for one cache line.
pub(super) type PermitHandle = Arc<CachePadded<Arc<ProcessPermits>>>;

pub(super) struct PermitHandles {
    pub permits: Arc<ProcessPermits>,
    by_thread: [PermitHandle; HANDLES],
}

impl PermitHandles {
    pub(super) fn new(counts: PermitCounts) -> Self {
        let permits =
            Arc::new(ProcessPermits { counts, waiters: WaitQueues::new(), made_in: epoch() });
        Self { by_thread: std::array::from_fn(|_| Arc::new(permits.clone().into())), permits }
    }

    #[inline(always)]
    pub(super) fn for_this_thread(&self) -> PermitHandle {
        static THREADS: AtomicUsize = AtomicUsize::new(1);
        thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
        if NUMBER.get() == 0 {
            NUMBER.set(THREADS.fetch_add(1, Relaxed));
        }
        self.by_thread[NUMBER.get() % HANDLES].clone()
    }
}

impl From<TakenPermit> for PermitGrant {
    #[inline(always)]
    fn from(TakenPermit { slot, held }: TakenPermit) -> Self {
        Self { token: [slot as u64, 0], held }
    }
}

impl ProcessPermits {
    #[inline(always)]
    pub(super) fn is_inherited(&self) -> bool {
        self.made_in != epoch()
    }

    /// Decides if that needs no waiting.
    pub(super) fn try_take(&self, claim: Claim) -> Option<PermitResult> {
        match &self.counts {
            _ if claim.limit == 0 => Some(Err(Reason::NeverFits.into())),
            _ if claim.ahead >= claim.limit => Some(Err(Reason::OverLimit.into())),
            PermitCounts::Private(holders) => {
                let taken = holders.take(claim.fingerprint, claim.limit - claim.ahead);
                Some(taken.map(PermitGrant::from).ok_or(Reason::OverLimit.into()))
            }
            PermitCounts::Shared(holder) => holder.try_take(claim),
        }
    }

    async fn take(&self, claim: Claim<'_>, options: &WaitOptions) -> PermitResult {
        match (self.try_take(claim), &self.counts) {
            (None, PermitCounts::Shared(holder)) => {
                holder.take(claim, Instant::now() + options.store_timeout, options.may_block).await
            }
            (result, _) => result.unwrap_or(Err(Reason::OverLimit.into())),
        }
    }

    #[inline(always)]
    pub(super) fn give_back(&self, token: Token, fingerprint: u64) {
        match &self.counts {
            PermitCounts::Private(holders) => {
                holders.give_back(token[0] as usize);
                fence_after_swap();
            }
            PermitCounts::Shared(holder) => {
                holder.give_back(token);
                fence(SeqCst);
            }
        }
        self.waiters.notify_next(fingerprint);
    }

    /// Takes a permit, and waits in the key's queue for one if the timeout allows.
    pub(super) async fn acquire(&self, claim: Claim<'_>, options: WaitOptions) -> PermitResult {
        if options.timeout.is_zero() {
            let ahead = self.waiters.len(claim.fingerprint);
            return self.take(Claim { ahead, ..claim }, &options).await;
        }
        let entry = self.waiters.join(claim.fingerprint);
        let mut waiter =
            WaitGuard { permits: self, claim, entry, is_served: false, is_queued_in_store: false };
        let (mut waited, mut position, mut moved_at) = (Duration::ZERO, None, Duration::ZERO);
        loop {
            let ahead = waiter.entry.begin_attempt(claim.limit);
            // Set first, in case the future is dropped during the call.
            waiter.is_queued_in_store = true;
            let result = self.take(Claim { ahead, waited: Some(waited), ..claim }, &options).await;
            waiter.is_served = result.is_ok();
            waiter.is_queued_in_store = result.is_err() || ahead > 0 && !waited.is_zero();
            waited = options.arrived.elapsed();
            let nodes_ahead = match result {
                Err(refusal) if is_worth_waiting(&result) && waited < options.timeout => {
                    refusal.nodes_ahead
                }
                _ => return result,
            };
            if position.replace((ahead, nodes_ahead)) != Some((ahead, nodes_ahead)) {
                moved_at = waited;
            }
            let mut retry_at = options.timeout;
            // A release in another process cannot notify the first waiter, so it polls: often while
            // its turn is near and the queue moves, and otherwise seldom.
            if let (PermitCounts::Shared(holder), 0) = (&self.counts, ahead) {
                let [shortest, longest] = holder.pauses();
                let pause = ((waited - moved_at) / 4).max(shortest * nodes_ahead.saturating_add(1));
                retry_at = retry_at.min(waited + pause.min(longest));
            } else if ahead < claim.limit {
                // The waiters ahead may have stopped or have lower limits, so poll as well.
                retry_at = retry_at.min(waited + Duration::from_secs(1));
            }
            let notified = std::future::poll_fn(|context| waiter.entry.poll_notified(context));
            within(options.arrived + retry_at, notified).await;
            waited = options.arrived.elapsed();
        }
    }
}

/// Whether the result is a refusal that could become a grant by waiting.
pub(super) fn is_worth_waiting(result: &PermitResult) -> bool {
    result.is_err_and(|refusal| refusal.reason != Reason::NeverFits)
}

/// A future that a forked child neither polls nor drops, since its request to the store and its
/// place in the queue belong to the parent.
pub(super) struct ParentOnly<F> {
    future: Option<Pin<Box<F>>>,
    made_in: u64,
}

impl<F> ParentOnly<F> {
    pub(super) fn new(future: F) -> Self {
        Self { future: Some(Box::pin(future)), made_in: epoch() }
    }
}

impl<F: Future> Future for ParentOnly<F> {
    type Output = Option<F::Output>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let is_own = self.made_in == epoch();
        match &mut self.future {
            Some(future) if is_own => future.as_mut().poll(context).map(Some),
            _ => Poll::Ready(None),
        }
    }
}

impl<F> Drop for ParentOnly<F> {
    fn drop(&mut self) {
        if self.made_in != epoch() {
            std::mem::forget(self.future.take());
        }
    }
}

/// How one call may wait.
pub(super) struct WaitOptions {
    pub arrived: Instant,
    pub timeout: Duration,
    pub store_timeout: Duration,
    pub may_block: bool,
}

/// Leaves the queue when it is dropped, however the wait ends.
struct WaitGuard<'a> {
    permits: &'a ProcessPermits,
    claim: Claim<'a>,
    entry: QueueEntry<'a>,
    is_served: bool,
    is_queued_in_store: bool,
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        if self.entry.leave(self.is_served)
            && self.is_queued_in_store
            && let PermitCounts::Shared(holder) = &self.permits.counts
        {
            holder.withdraw(self.claim.key, self.claim.fingerprint);
        }
    }
}
