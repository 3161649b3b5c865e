//! `wait`. A process's callers that wait for one key form a queue, and only the first of them
//! sleeps or asks the store.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::async_verbs::unanswered;
use super::limiter::{FOR_EVER, Limiter};
use super::wait_queue::{QueueEntry, WaitQueues};
use crate::base::future::{Pending, block_on, sleep, within};
use crate::base::key::Key;
use crate::base::process::{PerProcess, epoch, random};
use crate::limit::decision::{Decision, Reason};
use crate::limit::quota::Quota;
use crate::limit::rate::MAX_RATES;
use crate::local::outcome::Intent;
use crate::local::rate_set::{Receipts, Request};
use crate::store::task;

/// A refund, a reset or a new rate can end a wait early, so a long wait checks again this often.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const OUTAGE_PAUSE: Duration = Duration::from_millis(100);
/// How long later waiters may spend cost that was charged in advance for them.
const PREPAID_LIFETIME: Duration = Duration::from_millis(100);
/// How long after its timeout the store's reply is still awaited, so that a late charge can be
/// refunded.
const LATE_REPLY_GRACE: Duration = Duration::from_secs(5);

/// Those of every limiter. A forked child has none.
static QUEUES: PerProcess<WaitQueues<KeyWaiters>> = PerProcess::new();

/// The state that the waiters for one key share.
#[derive(Default)]
struct KeyWaiters {
    /// The sum of their costs, each taken as at least 1.
    wanted: u128,
    /// `remaining` in the latest decision.
    room: Option<u64>,
    /// Whether a waiter has been refused since there was last room for all of them.
    is_short: bool,
    /// The latest of those refusals that a waiter is sleeping through.
    awaited_refusal: Option<Decision>,
    /// Cost that an earlier waiter had charged for the waiters behind it.
    surplus: Option<Prepaid>,
    /// For how many more admissions to assume that other nodes wait for the key too.
    contested_for: u8,
}

/// Cost that the store has charged and no caller has spent. Dropping it refunds the cost.
struct Prepaid {
    limiter: Limiter,
    key: Arc<[u8]>,
    cost: u64,
    quotas: [Quota; MAX_RATES],
    receipts: Receipts,
    decision: Decision,
    expires: Instant,
    made_in: u64,
}

impl Prepaid {
    async fn ask(
        limiter: Limiter,
        key: Arc<[u8]>,
        cost: u64,
        deadline: Instant,
    ) -> Result<Self, Decision> {
        let mut request = limiter.waiting_request(&key, cost);
        let decision = limiter.shared().store.decide_async(&mut request, deadline).await;
        let decision = limiter.report(&request, decision);
        let Request { quotas, receipts, .. } = request;
        if decision.reason.is_some() {
            return Err(decision);
        }
        let expires = Instant::now() + PREPAID_LIFETIME.min(decision.reset_after);
        Ok(Self { limiter, key, cost, quotas, receipts, decision, expires, made_in: epoch() })
    }

    fn covers(&self, request: &Request) -> bool {
        request.cost <= self.cost
            && request.quotas == self.quotas
            && request.blocked_for == 0
            && Instant::now() < self.expires
    }

    fn spend(&mut self, cost: u64) -> Decision {
        self.cost -= cost;
        Decision { remaining: self.decision.remaining.saturating_add(self.cost), ..self.decision }
    }
}

impl Drop for Prepaid {
    fn drop(&mut self) {
        if self.cost > 0 && self.made_in == epoch() {
            self.limiter.undo(&self.key, self.cost, &self.receipts);
        }
    }
}

/// The store's reply to a waiter. If the caller has gone, the fields drop in order: the cost is
/// refunded before the waiter leaves the queue, so the next waiter asks after the refund.
struct StoreReply {
    prepaid: Result<Prepaid, Decision>,
    _waiter: Option<Arc<WaitCall>>,
}

/// One call of `wait` that is in the queue.
struct WaitCall {
    limiter: Limiter,
    key: Arc<[u8]>,
    cost: u64,
    entry: QueueEntry<'static, KeyWaiters>,
}

impl Drop for WaitCall {
    fn drop(&mut self) {
        let unwanted = self.with_shared(|shared| {
            shared.wanted -= u128::from(self.cost.max(1));
            if shared.wanted > 0 {
                return None;
            }
            (shared.is_short, shared.awaited_refusal) = (false, None);
            shared.surplus.take()
        });
        drop(unwanted);
    }
}

impl WaitCall {
    fn join(limiter: &Limiter, key: &Arc<[u8]>, cost: u64) -> Arc<Self> {
        let entry = QUEUES.get_or_init(WaitQueues::new).join(limiter.queue_id(key));
        entry.shared(|shared| shared.wanted += u128::from(cost.max(1)));
        Arc::new(Self { limiter: limiter.clone(), key: key.clone(), cost, entry })
    }

    fn with_shared<R: Default>(&self, with: impl FnOnce(&mut KeyWaiters) -> R) -> R {
        self.entry.shared(with).unwrap_or_default()
    }

    async fn wait(self: &Arc<Self>, time_left: &mut TimeLeft) -> Decision {
        let (clock, mut lost_races) = (self.limiter.first_table().clock.manual(), 0);
        // Whether the last sleep was long enough for the cost to fit.
        let mut is_due = false;
        let mut expected = match self.await_turn(time_left).await {
            Ok(()) => self.expected_refusal().filter(|it| time_left.pause_for(it).is_some()),
            Err(refusal) => return refusal,
        };
        loop {
            let decision = match expected.take() {
                Some(refusal) => refusal,
                None => self.try_once(time_left.deadline()).await,
            };
            let pause = time_left.pause_for(&decision);
            let has_lost_race = is_due && decision.reason == Some(Reason::OverLimit);
            self.record(decision, pause.is_some(), has_lost_race);
            let Some(pause) = pause else { return decision };
            lost_races += u32::from(has_lost_race);
            let is_outage = decision.reason == Some(Reason::StoreUnreachable);
            is_due = !is_outage && pause <= LONGEST_PAUSE;
            time_left.skip(pause);
            match clock {
                Some(clock) if !is_outage => clock.advance(pause),
                _ if is_due => sleep(pause + self.jitter(pause, lost_races)).await,
                _ => sleep(pause.min(LONGEST_PAUSE)).await,
            }
        }
    }

    /// Returns when this waiter is first, or with its refusal. At its timeout it may try out of
    /// turn, unless a waiter ahead is sleeping through a refusal.
    async fn await_turn(&self, time_left: &TimeLeft) -> Result<(), Decision> {
        let mut has_looked = false;
        let turn = poll_fn(|_| {
            if self.entry.is_first() {
                return Poll::Ready(Ok(()));
            }
            if !has_looked && self.with_shared(|shared| shared.is_short) {
                has_looked = true;
                let is_final = |it: &Decision| time_left.pause_for(it).is_none();
                if let Some(refusal) = self.expected_refusal().filter(is_final) {
                    return Poll::Ready(Err(refusal));
                }
            }
            Poll::Pending
        });
        let outcome = within(time_left.deadline(), turn).await;
        outcome.unwrap_or_else(|| {
            self.with_shared(|shared| shared.awaited_refusal).map_or(Ok(()), Err)
        })
    }

    /// If the latest decision left no room, a refusal from the local tables. That saves asking the
    /// store.
    fn expected_refusal(&self) -> Option<Decision> {
        let is_short = |shared: &mut KeyWaiters| shared.room.is_some_and(|room| room < self.cost);
        let is_manual = self.limiter.first_table().clock.manual().is_some();
        if !self.with_shared(is_short) || is_manual && self.entry.is_first() {
            return None;
        }
        let mut request = self.limiter.request(&self.key, self.cost, Intent::Peek);
        let decision = self.limiter.shared().store.rate_set().decide(&mut request, false);
        Some(self.limiter.report(&request, decision)).filter(|it| !it.allowed)
    }

    async fn try_once(self: &Arc<Self>, deadline: Instant) -> Decision {
        let surplus = self.with_shared(|shared| shared.surplus.take());
        let mut request = self.limiter.waiting_request(&self.key, self.cost);
        if let Some(prepaid) = surplus.filter(|it| it.covers(&request)) {
            return self.spend(prepaid);
        }
        if let Some(decision) = self.limiter.try_decide(&mut request) {
            return decision;
        }
        let waiter = self.clone();
        let reply = task::start(
            async move { StoreReply { prepaid: waiter.ask().await, _waiter: Some(waiter) } },
            || StoreReply { prepaid: Err(unanswered()), _waiter: None },
        );
        // Another try of a store that has failed must not outlast the wait.
        let awaited_refusal = self.with_shared(|shared| shared.awaited_refusal);
        let reply = match awaited_refusal.filter(|it| it.reason == Some(Reason::StoreUnreachable)) {
            Some(outage) => within(deadline, reply).await.ok_or(outage),
            None => Ok(reply.await),
        };
        match reply.and_then(|reply| reply.prepaid) {
            Ok(prepaid) => self.spend(prepaid),
            Err(refusal) => refusal,
        }
    }

    /// Asks the store for this waiter's cost. With plenty of room it also asks for the waiters
    /// behind, or a key would get one admission for each round trip. Half the room is left to other
    /// nodes.
    async fn ask(&self) -> Result<Prepaid, Decision> {
        let most = self
            .with_shared(|shared| shared.wanted.min((shared.room.unwrap_or(0) / 2).into()) as u64);
        let deadline = self.limiter.deadline();
        if most > self.cost {
            match self.ask_for(most, deadline).await {
                Err(Decision { reason: Some(Reason::OverLimit | Reason::NeverFits), .. }) => {}
                answer => return answer,
            }
        }
        self.ask_for(self.cost, deadline).await
    }

    async fn ask_for(&self, cost: u64, deadline: Instant) -> Result<Prepaid, Decision> {
        let ask = |deadline| Prepaid::ask(self.limiter.clone(), self.key.clone(), cost, deadline);
        if Instant::now() < deadline {
            let asked = task::start(ask(deadline + LATE_REPLY_GRACE), || Err(unanswered()));
            if let Some(answer) = within(deadline, asked).await {
                return answer;
            }
        }
        // With no time left nothing is sent, and `on_outage` decides.
        ask(deadline).await
    }

    fn spend(&self, mut prepaid: Prepaid) -> Decision {
        let decision = prepaid.spend(self.cost);
        if prepaid.cost > 0 {
            drop(self.with_shared(|shared| shared.surplus.replace(prepaid)));
        }
        decision
    }

    /// Shares a decision with the other waiters, and wakes them if the key has just run short.
    fn record(&self, decision: Decision, is_waited_out: bool, has_lost_race: bool) {
        let has_run_short = self.with_shared(|shared| {
            let was_short = shared.is_short;
            shared.room = Some(decision.remaining);
            if decision.allowed {
                shared.contested_for = shared.contested_for.saturating_sub(1);
                if u128::from(decision.remaining) + u128::from(self.cost) >= shared.wanted {
                    (shared.is_short, shared.awaited_refusal) = (false, None);
                }
            } else {
                shared.is_short = true;
                if is_waited_out {
                    shared.awaited_refusal = Some(decision);
                }
                if has_lost_race {
                    shared.contested_for = 8;
                }
            }
            shared.is_short && !was_short
        });
        if has_run_short {
            self.entry.wake_all();
        }
    }

    /// Extra time to sleep. Nodes that wait for one key wake together, and the fastest would always
    /// win. So each adds a random delay, which shrinks with the races that it has lost. A node that
    /// knows of no rival adds one only 1 time in 16, to find out whether it has any.
    fn jitter(&self, pause: Duration, lost_races: u32) -> Duration {
        if !self.limiter.is_shared() {
            return Duration::ZERO;
        }
        let mut rng = fastrand::Rng::with_seed(random().unwrap_or(0));
        if self.with_shared(|shared| shared.contested_for > 0) || rng.u8(..16) == 0 {
            (pause / 16 / lost_races.saturating_add(1)).mul_f64(rng.f64())
        } else {
            Duration::ZERO
        }
    }
}

/// The time left to one `wait`.
enum TimeLeft {
    Until(Instant),
    /// On a manual clock only the waiter's own pauses count.
    Manual(Duration),
}

impl TimeLeft {
    fn left(&self) -> Duration {
        match self {
            Self::Until(deadline) => deadline.saturating_duration_since(Instant::now()),
            Self::Manual(left) => *left,
        }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.left()
    }

    fn skip(&mut self, pause: Duration) {
        if let Self::Manual(left) = self {
            *left = left.saturating_sub(pause);
        }
    }

    /// How long to sleep before the next try, or `None` if the decision is final.
    fn pause_for(&self, decision: &Decision) -> Option<Duration> {
        if decision.allowed {
            return None;
        }
        let left = self.left();
        match decision.reason? {
            _ if left.is_zero() => None,
            Reason::OverLimit | Reason::Blocked => {
                Some(decision.retry_after).filter(|pause| *pause <= left)
            }
            Reason::NeverFits => None,
            Reason::StoreUnreachable => Some(left.min(OUTAGE_PAUSE)),
        }
    }
}

impl Limiter {
    /// Sleeps until the cost is admitted, to pace outgoing calls. A process's waiters for one key
    /// are served in order of arrival. It refuses at once if the cost alone would take longer than
    /// `timeout`. On a [`ManualClock`](crate::ManualClock) it advances the clock instead.
    pub fn wait(&self, key: impl Key, cost: u64, timeout: Duration) -> Decision {
        key.with_bytes(|key| {
            self.admit_without_queueing(key, cost)
                .unwrap_or_else(|| block_on(self.wait_in_queue(key.into(), cost, timeout)))
        })
    }

    /// [`wait`](Self::wait) for any executor. It arrives when it is first polled, and one that is
    /// dropped is charged nothing.
    pub fn wait_async(&self, key: impl Key, cost: u64, timeout: Duration) -> Pending<Decision> {
        let (limiter, key) = (self.clone(), key.with_bytes(|key| Arc::<[u8]>::from(key)));
        Pending::from_future(async move {
            match limiter.admit_without_queueing(&key, cost) {
                Some(admission) => admission,
                None => Box::pin(limiter.wait_in_queue(key, cost, timeout)).await,
            }
        })
    }

    fn queue_id(&self, key: &[u8]) -> u64 {
        self.first.fingerprint(key) ^ self.id() as u64
    }

    fn waiting_request<'k>(&'k self, key: &'k [u8], cost: u64) -> Request<'k> {
        Request { is_waiting: true, bans: false, ..self.request(key, cost, Intent::Check) }
    }

    /// Admits the cost if it fits now and nobody is waiting for the key.
    fn admit_without_queueing(&self, key: &[u8], cost: u64) -> Option<Decision> {
        if QUEUES.get().is_some_and(|queues| queues.len(self.queue_id(key)) > 0) {
            return None;
        }
        self.try_decide(&mut self.waiting_request(key, cost)).filter(|it| it.allowed)
    }

    async fn wait_in_queue(&self, key: Arc<[u8]>, cost: u64, timeout: Duration) -> Decision {
        if self.is_dry_run() {
            return self.check_async(&*key, cost).await;
        }
        let timeout = timeout.min(FOR_EVER);
        let mut time_left = match self.first_table().clock.manual() {
            Some(_) => TimeLeft::Manual(timeout),
            None => TimeLeft::Until(Instant::now() + timeout),
        };
        loop {
            let waiter = WaitCall::join(self, &key, cost);
            if let Some(decision) = waiter.entry.run(waiter.wait(&mut time_left)).await {
                if !decision.allowed
                    && let Some(reason) = decision.reason
                {
                    self.count_refusal(&key, reason);
                }
                return decision;
            }
        }
    }
}
