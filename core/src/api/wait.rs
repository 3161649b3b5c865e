//! `wait`: a node's waiters for a key take turns, and only the first sleeps or asks the store.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::async_verbs::unanswered;
use super::limiter::{FOR_EVER, Limiter};
use super::wait_queue::{Place, QueueId, Queues};
use crate::base::future::{Pending, block_on, sleep, within};
use crate::base::key::Key;
use crate::base::process::{epoch, random};
use crate::limit::decision::{Decision, Reason};
use crate::limit::quota::Quota;
use crate::limit::rate::MAX_RATES;
use crate::local::outcome::Intent;
use crate::local::rate_set::{Receipts, Request};
use crate::store::task;

/// A refund, a reset or a new rate can end a wait early, so a long one looks again this often.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const OUTAGE_PAUSE: Duration = Duration::from_millis(100);
/// How long cost that was charged for later waiters stays good.
const CHARGE_LIFE: Duration = Duration::from_millis(100);
/// How long past the timeout an ask is still listened to, so that a late charge can be refunded.
const GRACE: Duration = Duration::from_secs(5);

static QUEUES: Queues<Line> = Queues::new();

/// What the waiters for a key know.
#[derive(Default)]
struct Line {
    /// The sum of their costs, each taken as at least 1.
    wanted: u128,
    /// What remained at the last answer.
    room: Option<u64>,
    /// Whether one has been refused since there was last room for all.
    is_short: bool,
    /// The last of those refusals that a waiter chose to wait out.
    holdup: Option<Decision>,
    /// Charged by an earlier waiter for those behind it.
    surplus: Option<Charge>,
    /// For how many more admissions to assume that other nodes wait for the key too.
    contested_for: u8,
}

/// Cost that the store has charged and no caller has been given. Dropping it refunds that.
struct Charge {
    limiter: Limiter,
    key: Arc<[u8]>,
    cost: u64,
    quotas: [Quota; MAX_RATES],
    receipts: Receipts,
    decision: Decision,
    expires: Instant,
    made_in: u64,
}

impl Charge {
    async fn ask(
        limiter: Limiter,
        key: Arc<[u8]>,
        cost: u64,
        deadline: Instant,
    ) -> Result<Self, Decision> {
        let mut request = limiter.waiting_request(&key, cost);
        let decision = limiter.shared.store.decide_async(&mut request, deadline).await;
        let (decision, Request { quotas, receipts, .. }) =
            (limiter.report(&request, decision), request);
        if decision.reason.is_some() {
            return Err(decision);
        }
        let expires = Instant::now() + CHARGE_LIFE.min(decision.reset_after);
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

impl Drop for Charge {
    fn drop(&mut self) {
        if self.cost > 0 && self.made_in == epoch() {
            self.limiter.undo(&self.key, self.cost, &self.receipts);
        }
    }
}

/// The store's answer to a waiter. If the waiter has gone, the charge is refunded before its place
/// is given up, so the next one's ask follows the refund.
struct Reply {
    charge: Result<Charge, Decision>,
    _waiter: Option<Arc<Waiter>>,
}

struct Waiter {
    limiter: Limiter,
    key: Arc<[u8]>,
    cost: u64,
    place: Place<Line>,
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let unwanted = self.line(|line| {
            line.wanted -= u128::from(self.cost.max(1));
            if line.wanted > 0 {
                return None;
            }
            (line.is_short, line.holdup) = (false, None);
            line.surplus.take()
        });
        drop(unwanted);
    }
}

impl Waiter {
    fn join(limiter: &Limiter, key: &Arc<[u8]>, cost: u64) -> Arc<Self> {
        let place = QUEUES.join(limiter.queue_id(key));
        place.shared(|line| line.wanted += u128::from(cost.max(1)));
        Arc::new(Self { limiter: limiter.clone(), key: key.clone(), cost, place })
    }

    fn line<R: Default>(&self, with: impl FnOnce(&mut Line) -> R) -> R {
        self.place.shared(with).unwrap_or_default()
    }

    async fn wait(self: &Arc<Self>, patience: &mut Patience) -> Decision {
        let (clock, mut losses) = (self.limiter.first_table().clock.manual(), 0);
        // Whether the last sleep was long enough for the cost to fit.
        let mut is_due = false;
        let mut expected = match self.await_turn(patience).await {
            Ok(()) => self.expected_refusal().filter(|it| patience.pause_for(it).is_some()),
            Err(refusal) => return refusal,
        };
        loop {
            let decision = match expected.take() {
                Some(refusal) => refusal,
                None => self.try_once(patience.deadline()).await,
            };
            let pause = patience.pause_for(&decision);
            let has_lost = is_due && decision.reason == Some(Reason::OverLimit);
            self.record(decision, pause.is_some(), has_lost);
            let Some(pause) = pause else { return decision };
            losses += u32::from(has_lost);
            let is_outage = decision.reason == Some(Reason::StoreUnreachable);
            is_due = !is_outage && pause <= LONGEST_PAUSE;
            patience.skip(pause);
            match clock {
                Some(clock) if !is_outage => clock.advance(pause),
                _ if is_due => sleep(pause + self.courtesy(pause, losses)).await,
                _ => sleep(pause.min(LONGEST_PAUSE)).await,
            }
        }
    }

    /// Ends when this waiter may try, or with its refusal. One whose time is up tries out of turn
    /// if those ahead are only on their way through.
    async fn await_turn(&self, patience: &Patience) -> Result<(), Decision> {
        let mut has_looked = false;
        let turn = poll_fn(|_| {
            if self.place.is_first() {
                return Poll::Ready(Ok(()));
            }
            if !has_looked && self.line(|line| line.is_short) {
                has_looked = true;
                let is_final = |it: &Decision| patience.pause_for(it).is_none();
                if let Some(refusal) = self.expected_refusal().filter(is_final) {
                    return Poll::Ready(Err(refusal));
                }
            }
            Poll::Pending
        });
        let outcome = within(patience.deadline(), turn).await;
        outcome.unwrap_or_else(|| self.line(|line| line.holdup).map_or(Ok(()), Err))
    }

    /// What the node's own tables refuse, if the last answer left no room. It spares an ask.
    fn expected_refusal(&self) -> Option<Decision> {
        let is_short = |line: &mut Line| line.room.is_some_and(|room| room < self.cost);
        let is_manual = self.limiter.first_table().clock.manual().is_some();
        if !self.line(is_short) || is_manual && self.place.is_first() {
            return None;
        }
        let mut request = self.limiter.request(&self.key, self.cost, Intent::Peek);
        let decision = self.limiter.shared.store.rate_set().decide(&mut request, false);
        Some(self.limiter.report(&request, decision)).filter(|it| !it.allowed)
    }

    async fn try_once(self: &Arc<Self>, deadline: Instant) -> Decision {
        let (surplus, mut request) = (
            self.line(|line| line.surplus.take()),
            self.limiter.waiting_request(&self.key, self.cost),
        );
        if let Some(charge) = surplus.filter(|it| it.covers(&request)) {
            return self.spend(charge);
        }
        if let Some(decision) = self.limiter.try_decide(&mut request) {
            return decision;
        }
        let waiter = self.clone();
        let reply = task::start(
            async move { Reply { charge: waiter.ask().await, _waiter: Some(waiter) } },
            || Reply { charge: Err(unanswered()), _waiter: None },
        );
        // Another try of a store that has failed must not outlast the wait.
        let holdup = self.line(|line| line.holdup);
        let reply = match holdup.filter(|it| it.reason == Some(Reason::StoreUnreachable)) {
            Some(outage) => within(deadline, reply).await.ok_or(outage),
            None => Ok(reply.await),
        };
        reply.and_then(|reply| reply.charge).map_or_else(|refusal| refusal, |it| self.spend(it))
    }

    /// Where there is plenty of room it asks for those behind too, or a key would get one admission
    /// for each round trip. Half of the room is left to other nodes.
    async fn ask(&self) -> Result<Charge, Decision> {
        let most = self.line(|line| line.wanted.min((line.room.unwrap_or(0) / 2).into()) as u64);
        let deadline = self.limiter.deadline();
        if most > self.cost {
            match self.ask_for(most, deadline).await {
                Err(Decision { reason: Some(Reason::OverLimit | Reason::NeverFits), .. }) => {}
                answer => return answer,
            }
        }
        self.ask_for(self.cost, deadline).await
    }

    async fn ask_for(&self, cost: u64, deadline: Instant) -> Result<Charge, Decision> {
        let ask = |deadline| Charge::ask(self.limiter.clone(), self.key.clone(), cost, deadline);
        if Instant::now() < deadline {
            let asked = task::start(ask(deadline + GRACE), || Err(unanswered()));
            if let Some(answer) = within(deadline, asked).await {
                return answer;
            }
        }
        // With no time left nothing is sent, and `on_outage` decides.
        ask(deadline).await
    }

    fn spend(&self, mut charge: Charge) -> Decision {
        let decision = charge.spend(self.cost);
        if charge.cost > 0 {
            drop(self.line(|line| line.surplus.replace(charge)));
        }
        decision
    }

    /// Tells the others of an answer.
    fn record(&self, decision: Decision, is_waited_out: bool, has_lost: bool) {
        let has_run_short = self.line(|line| {
            let was_short = line.is_short;
            line.room = Some(decision.remaining);
            if decision.allowed {
                line.contested_for = line.contested_for.saturating_sub(1);
                if u128::from(decision.remaining) + u128::from(self.cost) >= line.wanted {
                    (line.is_short, line.holdup) = (false, None);
                }
            } else {
                line.is_short = true;
                line.holdup = is_waited_out.then_some(decision).or(line.holdup);
                line.contested_for = if has_lost { 8 } else { line.contested_for };
            }
            line.is_short && !was_short
        });
        if has_run_short {
            self.place.wake_all();
        }
    }

    /// Nodes that wait for one key wake together, and the quickest would win every time. So each
    /// is late by a random time, which shrinks with the races that it has lost. A node that knows
    /// of no rival does so only now and then, to find out.
    fn courtesy(&self, pause: Duration, losses: u32) -> Duration {
        if !self.limiter.is_shared() {
            return Duration::ZERO;
        }
        let mut dice = fastrand::Rng::with_seed(random().unwrap_or(0));
        match self.line(|line| line.contested_for > 0) || dice.u8(..16) == 0 {
            true => (pause / 16 / losses.saturating_add(1)).mul_f64(dice.f64()),
            false => Duration::ZERO,
        }
    }
}

/// The time left to one `wait`.
enum Patience {
    Until(Instant),
    /// On a manual clock only the waiter's own pauses count.
    Manual(Duration),
}

impl Patience {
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
        let reason = decision.reason.filter(|_| !decision.allowed)?;
        let left = Some(self.left()).filter(|left| !left.is_zero())?;
        match reason {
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
            self.admit_unqueued(key, cost)
                .unwrap_or_else(|| block_on(self.wait_in_line(key.into(), cost, timeout)))
        })
    }

    /// [`wait`](Self::wait) for any executor. It arrives when it is first polled, and one that is
    /// dropped is charged nothing.
    pub fn wait_async(&self, key: impl Key, cost: u64, timeout: Duration) -> Pending<Decision> {
        let (limiter, key) = (self.clone(), key.with_bytes(|key| Arc::<[u8]>::from(key)));
        Pending::from_future(async move {
            match limiter.admit_unqueued(&key, cost) {
                Some(admission) => admission,
                None => Box::pin(limiter.wait_in_line(key, cost, timeout)).await,
            }
        })
    }

    fn queue_id(&self, key: &[u8]) -> QueueId {
        (self.id(), self.first_table().fingerprint(key))
    }

    fn waiting_request<'k>(&'k self, key: &'k [u8], cost: u64) -> Request<'k> {
        Request { is_waiting: true, bans: false, ..self.request(key, cost, Intent::Check) }
    }

    /// An admission that takes no time and passes nobody.
    fn admit_unqueued(&self, key: &[u8], cost: u64) -> Option<Decision> {
        if QUEUES.has_waiters(|| self.queue_id(key)) {
            return None;
        }
        self.try_decide(&mut self.waiting_request(key, cost)).filter(|it| it.allowed)
    }

    async fn wait_in_line(&self, key: Arc<[u8]>, cost: u64, timeout: Duration) -> Decision {
        if self.is_dry_run() {
            return self.check_async(&*key, cost).await;
        }
        let timeout = timeout.min(FOR_EVER);
        let mut patience = match self.first_table().clock.manual() {
            Some(_) => Patience::Manual(timeout),
            None => Patience::Until(Instant::now() + timeout),
        };
        loop {
            let waiter = Waiter::join(self, &key, cost);
            if let Some(decision) = waiter.place.attend(waiter.wait(&mut patience)).await {
                let refusal = decision.reason.filter(|_| !decision.allowed);
                refusal.inspect(|reason| self.count_refusal(&key, *reason));
                return decision;
            }
        }
    }
}
