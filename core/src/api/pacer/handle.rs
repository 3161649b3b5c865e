//! The public handle and its verbs.

use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rapidhash::RapidHashMap;
use smallvec::SmallVec;

use super::call::{AcquireError, Call};
use super::config::{PacerConfig, largest_of};
use super::driver::request_turn;
use super::llm;
use super::queue::{KeyQueue, QueuedCall};
use super::ticket::Ticket;
use crate::api::limiter::FOR_EVER;
use crate::base::clock::monotonic;
use crate::base::error::Error;
use crate::base::future::{Pending, block_on, block_until, promise, within};
use crate::base::process::PerProcess;
use crate::base::thread::lock;

use crate::limit::rate::Rate;
use crate::limit::schedule::entry::{Costs, Flow};

/// Changes to the waiters that are not urgent wait this long, so that many share one turn.
const BATCH_DELAY: Duration = Duration::from_millis(2);

const LONGEST_DROP: Duration = Duration::from_secs(10);

/// Spends a provider's allowance evenly across a fleet, by priority and tenant. Clones share their
/// state, any thread may call it, and it goes on working in a forked child.
#[derive(Clone)]
pub struct Pacer(Arc<PacerInner>);

/// Keys are inline because the default one is empty. An empty `Box` points at no memory, and
/// glibc's AVX-512 `memcmp` is slow on such a pointer.
type QueuesByKey = RapidHashMap<SmallVec<[u8; 16]>, Arc<KeyQueue>>;

struct PacerInner {
    config: Arc<PacerConfig>,
    queues: PerProcess<Mutex<QueuesByKey>>,
}

impl PacerInner {
    fn flush(&self, timeout: Duration) -> Result<(), Error> {
        let (Some(queues), Some(_)) = (self.queues.get(), &self.config.store) else {
            return Ok(());
        };
        let queues: Vec<_> = lock(queues).values().cloned().collect();
        let mut turns = Vec::new();
        for queue in &queues {
            if let Some(mut state) = queue.state().filter(|state| state.idle_driver.is_none()) {
                let (promise, turn) = promise(|| Err("the process has forked".into()));
                state.flushes.push(promise);
                turns.push(turn);
                request_turn(queue, state, Duration::ZERO);
            }
        }
        let deadline = Instant::now() + timeout.min(FOR_EVER);
        let late = || Err("it did not answer in time".into());
        let outcome =
            turns.into_iter().try_for_each(|it| block_until(deadline, it).unwrap_or_else(late));
        outcome.map_err(|cause| {
            Error::Store(format!("the store has not heard of every call: {cause}"))
        })
    }
}

impl Drop for PacerInner {
    fn drop(&mut self) {
        let _ = self.flush(self.config.settings.timeout.min(LONGEST_DROP));
    }
}

impl Pacer {
    pub(super) fn over(config: PacerConfig) -> Self {
        Self(Arc::new(PacerInner { config: Arc::new(config), queues: PerProcess::new() }))
    }

    /// Waits until every cost of the call fits, and charges them together.
    pub fn acquire(&self, call: &Call) -> Result<Ticket, AcquireError> {
        self.try_acquire(call)?.map_or_else(|| block_on(self.acquire_async(call)), Ok)
    }

    /// [`acquire`](Self::acquire) for any executor. It joins the waiters when it is first polled,
    /// and dropping it leaves nothing charged.
    pub fn acquire_async(&self, call: &Call) -> Pending<Result<Ticket, AcquireError>> {
        let costs = match self.costs_of(call) {
            Ok(costs) => costs,
            Err(error) => return Pending::ready(Err(error)),
        };
        let (queue, flow, timeout) = (self.queue(&call.key), call.flow(), call.timeout);
        Pending::from_future(async move {
            match admit(queue, flow, costs) {
                Ok(ticket) => Ok(ticket),
                Err(queue) => wait(queue, flow, costs, timeout).await,
            }
        })
    }

    /// [`acquire`](Self::acquire) if that needs no wait, for a turn or for a store. `None` means
    /// that nothing was charged, and is the only answer on a shared store.
    #[inline]
    pub fn try_acquire(&self, call: &Call) -> Result<Option<Ticket>, AcquireError> {
        let costs = self.costs_of(call)?;
        Ok(admit(self.queue(&call.key), call.flow(), costs).ok())
    }

    /// If the pacer counts tokens and the request is a call to OpenAI or Anthropic, the estimate of
    /// them by the name of each rate. Give the response to [`Ticket::read_body`].
    pub fn estimate(&self, path: &str, body: &[u8]) -> Vec<(&'static str, u64)> {
        let config = &self.0.config;
        let counts_tokens = llm::NAMES.iter().any(|name| config.largest(name).is_some());
        if !counts_tokens {
            return Vec::new();
        }
        let Some(tokens) = llm::estimate(path, body) else { return Vec::new() };
        // Only the provider knows whether a call is really too large.
        let fitted = |(name, cost): (_, u64)| Some((name, cost.min(config.largest(name)?.max(1))));
        tokens.costs().into_iter().filter_map(fitted).collect()
    }

    /// Returns when the store has all that this process's tickets have reported, or fails with the
    /// cause. Dropping the last clone does that too, for up to the timeout.
    pub fn flush(&self, timeout: Duration) -> Result<(), Error> {
        self.0.flush(timeout)
    }

    /// In a forked child, counts it among the pacer's processes before its first call. It does not
    /// wait.
    pub fn after_fork(&self) {
        if let Some(store) = &self.0.config.store {
            store.join();
        }
    }

    /// Each rate with its name.
    pub fn limits(&self) -> impl Iterator<Item = (&str, Rate)> {
        self.0.config.rates.iter().map(|(name, rate)| (name.as_str(), *rate))
    }

    /// The name, if one was given.
    pub fn name(&self) -> Option<&str> {
        self.0.config.settings.name.as_deref()
    }

    /// The store's URL with any secret hidden, or `None` if no store was chosen.
    pub fn store(&self) -> Option<String> {
        self.0.config.settings.redacted_url()
    }

    /// The longest of any one wait on the store.
    pub fn timeout(&self) -> Duration {
        self.0.config.settings.timeout
    }

    /// Whether other processes can share its limits.
    pub fn is_shared(&self) -> bool {
        self.0.config.store.is_some()
    }

    #[inline]
    fn costs_of(&self, call: &Call) -> Result<Costs, AcquireError> {
        let config = &self.0.config;
        let mut costs = config.default_costs;
        for (name, amount) in &call.costs {
            config.set(&mut costs, name, *amount).map_err(AcquireError::Invalid)?;
        }
        match config.rates.iter().zip(costs).find(|((_, rate), cost)| *cost > largest_of(rate)) {
            Some(((name, rate), cost)) => {
                Err(AcquireError::Invalid(format!("{name}={cost} can never fit in {rate}")))
            }
            None => Ok(costs),
        }
    }

    #[inline]
    fn queue(&self, key: &[u8]) -> Arc<KeyQueue> {
        let mut queues = lock(self.0.queues.get_or_init(Mutex::default));
        if let Some(queue) = queues.get(key) {
            return queue.clone();
        }
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| Arc::strong_count(queue) > 1 || !self.may_forget(queue));
            let kept = queues.len();
            queues.reserve(kept.max(16));
        }
        let queue = Arc::new(KeyQueue::new(self.0.config.clone(), key));
        queues.insert(key.into(), queue.clone());
        drop(queues);
        self.after_fork();
        queue
    }

    /// Whether a key's queue can be removed. It is kept while its calls still count, since an
    /// outage would start from its replica.
    fn may_forget(&self, queue: &KeyQueue) -> bool {
        let Some(mut state) = queue.state() else { return true };
        let Some(driver_state) = &mut state.idle_driver else { return false };
        let (schedule, now) = (&mut driver_state.replica.schedule, monotonic() as f64);
        if self.is_shared() {
            schedule.fork(driver_state.read_at).is_idle(now)
        } else {
            schedule.is_idle(now)
        }
    }
}

/// Admits a call without a turn, which works on `memory://` if it fits and no call is waiting.
/// Otherwise it returns the queue.
#[inline]
fn admit(queue: Arc<KeyQueue>, flow: Flow, costs: Costs) -> Result<Ticket, Arc<KeyQueue>> {
    let admitted = queue.state().filter(|_| queue.config.store.is_none()).and_then(|mut state| {
        let most = queue.config.max_in_flight;
        if most.is_some_and(|most| state.in_flight >= most) {
            return None;
        }
        let now = monotonic();
        let admission = state.idle_driver.as_mut()?.replica.schedule.admit(&costs, now as f64)?;
        state.in_flight += u64::from(most.is_some());
        Some((admission, now))
    });
    match admitted {
        Some((admission, now)) => Ok(Ticket::new(queue, flow, costs, admission, now)),
        None => Err(queue),
    }
}

async fn wait(
    queue: Arc<KeyQueue>,
    flow: Flow,
    costs: Costs,
    timeout: Option<Duration>,
) -> Result<Ticket, AcquireError> {
    let deadline = timeout.filter(|it| *it < FOR_EVER).map(|timeout| Instant::now() + timeout);
    let waiting = WaitingGuard::join(queue, flow, costs)?;
    if let Some(deadline) = deadline {
        if let Some(answer) = within(deadline, poll_fn(|context| waiting.poll(context))).await {
            return answer;
        }
        waiting.ask_for_last_turn()?;
    }
    poll_fn(|context| waiting.poll(context)).await
}

fn forked() -> AcquireError {
    AcquireError::Invalid("the call was started before a fork; make it again in the child".into())
}

/// A call's place among the waiters, which it leaves however the wait ends.
struct WaitingGuard {
    queue: Arc<KeyQueue>,
    flow: Flow,
    id: u64,
    costs: Costs,
}

impl WaitingGuard {
    fn join(queue: Arc<KeyQueue>, flow: Flow, costs: Costs) -> Result<Self, AcquireError> {
        let mut state = queue.state().ok_or_else(forked)?;
        state.last_id += 1;
        let id = state.last_id;
        let is_first = state.waiters.range((flow, 0)..(flow, id)).next().is_none();
        state.waiters.insert((flow, id), QueuedCall { costs, waker: None, is_offered: false });
        if state.offered_down_to.is_none_or(|lowest| flow.priority < lowest) {
            request_turn(&queue, state, Duration::ZERO);
        } else if is_first || state.idle_driver.is_some() {
            request_turn(&queue, state, BATCH_DELAY);
        } else {
            drop(state);
        }
        Ok(Self { queue, flow, id, costs })
    }

    fn poll(&self, context: &Context) -> Poll<Result<Ticket, AcquireError>> {
        // Cloning and dropping a waker run its executor's code, so not under the lock.
        let mut waker = Some(context.waker().clone());
        let mut state = self.queue.state().ok_or_else(forked)?;
        if let Some(waiter) = state.waiters.get_mut(&(self.flow, self.id)) {
            std::mem::swap(&mut waiter.waker, &mut waker);
            return Poll::Pending;
        }
        let admission = state.answers.remove(&self.id).flatten().ok_or(AcquireError::TimedOut)?;
        Poll::Ready(Ok(Ticket::new(
            self.queue.clone(),
            self.flow,
            self.costs,
            admission,
            monotonic(),
        )))
    }

    /// Called at the timeout. It fails if a turn has already refused the call, and otherwise asks
    /// for one more turn, so that even a timeout of zero gets one try.
    fn ask_for_last_turn(&self) -> Result<(), AcquireError> {
        let mut state = self.queue.state().ok_or_else(forked)?;
        if state.answers.contains_key(&self.id) {
            return Ok(());
        } else if self.id <= state.refused_up_to {
            return Err(AcquireError::TimedOut);
        }
        state.overdue.push((self.flow, self.id));
        request_turn(&self.queue, state, Duration::ZERO);
        Ok(())
    }
}

impl Drop for WaitingGuard {
    fn drop(&mut self) {
        let Some(mut state) = self.queue.state() else { return };
        let waiter = state.waiters.remove(&(self.flow, self.id));
        if waiter.as_ref().is_some_and(|waiter| waiter.is_offered) {
            state.offered_down_to = None;
            return request_turn(&self.queue, state, BATCH_DELAY);
        }
        let untaken = state.answers.remove(&self.id).flatten();
        drop(state);
        if let Some(admission) = untaken {
            Ticket::new(self.queue.clone(), self.flow, self.costs, admission, monotonic()).cancel();
        }
    }
}

impl fmt::Debug for Pacer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits: Vec<_> = self.limits().map(|(name, rate)| format!("{name}: {rate}")).collect();
        f.debug_struct("Pacer")
            .field("limits", &limits)
            .field("name", &self.name())
            .field("store", &self.store())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_is_admitted_at_its_timeout_gets_its_ticket() {
        let pacer = Pacer::new("1/hour").unwrap();
        let join = || {
            let costs = pacer.0.config.default_costs;
            WaitingGuard::join(pacer.queue(b""), Flow::default(), costs).unwrap()
        };
        let [admitted, refused] = [join(), join()];
        tidegate_testkit::wait_until("a turn refuses", || refused.ask_for_last_turn().is_err());
        assert!(admitted.ask_for_last_turn().is_ok());
        assert!(matches!(
            admitted.poll(&Context::from_waker(std::task::Waker::noop())),
            Poll::Ready(Ok(_))
        ));
    }
}
