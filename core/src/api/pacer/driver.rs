//! The task that takes a key's turns for this process, while it has waiting calls or reports to
//! send.
//!
//! A *turn* offers the first few waiting calls to the key's schedule, and returns those that may
//! go. The process's replica of the schedule then shows when the next call fits, and the driver
//! sleeps until then.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::queue::{DriverState, KeyQueue, Outage, QueueState};
use crate::base::clock::monotonic;
use crate::base::future::within;
use crate::base::log::warn;
use crate::base::process::random;
use crate::limit::options::OnOutage;
use crate::limit::schedule::entry::{Admission, CallReport, Flow, ScheduleEntry, WaitingCall};
use crate::limit::schedule::{PROCESS_TIMEOUT, Schedule};
use crate::store::pacer::PacerStore;
use crate::store::pacer::turn::Turn;
use crate::store::task;

/// A turn offers this many waiters, plus twice as many as the last turn admitted.
const FEWEST_OFFERED: usize = 6;
const MOST_OFFERED: usize = 256;

/// A process with calls waiting or in flight takes a turn this often, or the schedule would time it
/// out.
const HEARTBEAT: Duration = Duration::from_micros(PROCESS_TIMEOUT as u64 / 3);

/// The longest pause between turns while a waiter depends on what other processes do.
const LONGEST_POLL: Duration = Duration::from_millis(100);

/// How long after an outage other processes may still be pacing without the store.
const RECOVERY: Duration = Duration::from_millis(1500);

/// Asks for a turn within `delay`, and unlocks the state.
pub(super) fn request_turn(
    queue: &Arc<KeyQueue>,
    mut state: MutexGuard<QueueState>,
    delay: Duration,
) {
    let due = Instant::now() + delay;
    if state.due.is_some_and(|earlier| earlier <= due) {
        return;
    }
    state.due = Some(due);
    let (idle_driver, sleeping) = (state.idle_driver.take(), state.driver_waker.take());
    drop(state);
    if let Some(driver_state) = idle_driver {
        drop(task::start(drive(queue.clone(), driver_state), || ()));
    } else if let Some(driver_waker) = sleeping {
        driver_waker.wake();
    }
}

async fn drive(queue: Arc<KeyQueue>, mut driver_state: Box<DriverState>) {
    loop {
        let due = {
            let Some(mut state) = queue.state() else { return };
            let Some(due) = state.due else {
                state.idle_driver = Some(driver_state);
                return;
            };
            due
        };
        if due <= Instant::now() {
            take_turn(&queue, &mut driver_state).await;
            continue;
        }
        let is_sooner = poll_fn(|context| match queue.state() {
            Some(mut state) if state.due == Some(due) => {
                state.driver_waker = Some(context.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        });
        within(due, is_sooner).await;
    }
}

async fn take_turn(queue: &Arc<KeyQueue>, driver_state: &mut DriverState) -> Option<()> {
    let config = &queue.config;
    if driver_state.process == 0 || std::mem::take(&mut driver_state.replica.has_duplicate_id) {
        driver_state.process = random().unwrap_or(monotonic());
    }
    let (entry, last_id, flushes) = {
        let mut state = queue.state()?;
        state.due = None;
        let depth = (FEWEST_OFFERED + 2 * driver_state.last_admitted).min(MOST_OFFERED);
        let entry = ScheduleEntry {
            process: driver_state.process,
            rates: config.paced_rates.clone(),
            max_in_flight: config.max_in_flight,
            in_flight: state.in_flight,
            calls: offer(&mut state, driver_state.schedule(), depth),
            reports: std::mem::take(&mut state.reports),
        };
        (entry, state.last_id, std::mem::take(&mut state.flushes))
    };
    let admissions = match &config.store {
        None => driver_state.apply_in_memory(&entry),
        Some(store) => driver_state.apply_in_store(queue, store, &entry).await,
    };
    let is_refused = admissions.len() < entry.calls.len();
    driver_state.last_admitted = admissions.len();
    driver_state.misses =
        if is_refused && admissions.is_empty() { driver_state.misses + 1 } else { 0 };
    let wait = if is_refused { Some(driver_state.wait(queue)) } else { None };

    let mut state = queue.state()?;
    let mut woken = deliver(&mut state, &entry, admissions);
    if is_refused {
        state.refused_up_to = last_id;
        woken.extend(time_out(&mut state, last_id));
    } else if state.waiters.is_empty() {
        state.overdue.clear();
    }
    let is_shared = config.store.is_some();
    let pause = if !state.reports.is_empty() && !is_shared
        || driver_state.replica.owes_snapshot() && driver_state.outage.is_none()
    {
        Some(Duration::ZERO)
    } else if !state.waiters.is_empty() {
        wait.or(Some(Duration::ZERO))
    } else if is_refused {
        // The schedule still has calls whose callers have gone.
        Some(Duration::ZERO)
    } else {
        // What was admitted during an outage must reach the store, unless the pacer was dropped.
        let has_unsent = driver_state.outage.is_some() && Arc::strong_count(queue) > 1;
        (is_shared && (state.in_flight > 0 || has_unsent)).then_some(HEARTBEAT)
    };
    state.due = state.due.into_iter().chain(pause.map(|pause| Instant::now() + pause)).min();
    drop(state);
    for waker in woken {
        waker.wake();
    }
    let outcome = driver_state.outage.as_ref().map_or(Ok(()), |outage| Err(outage.cause.clone()));
    for flush in flushes {
        flush.complete(outcome.clone());
    }
    Some(())
}

/// A flow's next waiter. The greatest is the one that a schedule would choose.
struct NextInFlow {
    flow: Flow,
    served: f64,
    id: u64,
}

impl Ord for NextInFlow {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_priority = other.flow.priority.cmp(&self.flow.priority);
        by_priority.then(other.served.total_cmp(&self.served)).then(other.id.cmp(&self.id))
    }
}

impl PartialOrd for NextInFlow {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for NextInFlow {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for NextInFlow {}

/// The `depth` waiters that would go first.
fn offer(state: &mut QueueState, schedule: &Schedule, depth: usize) -> Vec<WaitingCall> {
    let after = |state: &QueueState, flow, id: u64| {
        let bounds = (std::ops::Bound::Excluded((flow, id)), std::ops::Bound::Unbounded);
        state.waiters.range(bounds).next().map(|(index, _)| *index)
    };
    let firsts = std::iter::successors(state.waiters.keys().next().copied(), |(flow, _)| {
        after(state, *flow, u64::MAX)
    });
    let mut candidates: BinaryHeap<_> =
        firsts.map(|(flow, id)| NextInFlow { flow, served: schedule.served(flow), id }).collect();
    let mut calls = Vec::new();
    while calls.len() < depth
        && let Some(NextInFlow { flow, served, id }) = candidates.pop()
        && let Some(waiter) = state.waiters.get_mut(&(flow, id))
    {
        waiter.is_offered = true;
        let costs = waiter.costs;
        calls.push(WaitingCall { id, flow, costs });
        if let Some((_, id)) = after(state, flow, id).filter(|(next, _)| *next == flow) {
            let served = served + schedule.share_of(costs.map(|cost| cost as f64));
            candidates.push(NextInFlow { flow, served, id });
        }
    }
    state.offered_down_to =
        calls.last().filter(|_| calls.len() == depth).map(|it| it.flow.priority);
    calls
}

/// Gives each admission to its waiter, and returns the wakers to wake.
fn deliver(
    state: &mut QueueState,
    entry: &ScheduleEntry,
    admissions: Vec<(u64, Admission)>,
) -> Vec<Waker> {
    let mut woken = Vec::new();
    for (id, admission) in admissions {
        let Some(WaitingCall { flow, costs, .. }) = entry.calls.iter().find(|it| it.id == id)
        else {
            continue;
        };
        if let Some(waiter) = state.waiters.remove(&(*flow, id)) {
            state.in_flight += u64::from(entry.max_in_flight.is_some());
            state.answers.insert(id, Some(admission));
            woken.extend(waiter.waker);
        } else {
            // It was cancelled during the turn.
            let changes = costs.map(|cost| -(cost as i64));
            state.reports.push(CallReport::Settled { at: admission.at, flow: *flow, changes });
            state.due = Some(Instant::now());
        }
    }
    woken
}

/// Ends the waiters up to `last_id` whose timeout had passed before their first turn.
fn time_out(state: &mut QueueState, last_id: u64) -> Vec<Waker> {
    let mut woken = Vec::new();
    for (flow, id) in std::mem::take(&mut state.overdue) {
        if id > last_id {
            state.overdue.push((flow, id));
        } else if let Some(waiter) = state.waiters.remove(&(flow, id)) {
            state.answers.insert(id, None);
            state.due = Some(Instant::now());
            woken.extend(waiter.waker);
        }
    }
    woken
}

/// Multiplies an entry's costs by `weight`, so that the process keeps to `1 / weight` of each
/// limit.
fn weighted(entry: &ScheduleEntry, weight: u64) -> ScheduleEntry {
    let mut entry = entry.clone();
    for call in &mut entry.calls {
        call.costs = call.costs.map(|cost| cost.saturating_mul(weight));
    }
    for report in &mut entry.reports {
        if let CallReport::Settled { changes, .. } = report {
            *changes = changes.map(|change| change.saturating_mul(weight as i64));
        }
    }
    entry
}

impl DriverState {
    fn schedule(&self) -> &Schedule {
        self.outage.as_ref().map_or(&self.replica.schedule, |outage| &outage.schedule)
    }

    fn apply_in_memory(&mut self, entry: &ScheduleEntry) -> Vec<(u64, Admission)> {
        self.read_at = monotonic() as f64;
        self.replica.schedule.apply(entry, self.read_at)
    }

    async fn apply_in_store(
        &mut self,
        queue: &KeyQueue,
        store: &PacerStore,
        entry: &ScheduleEntry,
    ) -> Vec<(u64, Admission)> {
        let settings = &queue.config.settings;
        if self.outage.as_ref().is_none_or(|outage| store.may_be_back(outage.failed_at)) {
            match self.ask(queue, store, entry).await {
                Ok(admissions) => return admissions,
                Err(cause) => self.fail(queue, store, cause),
            }
        }
        let Some(Outage { schedule, weight, .. }) = &mut self.outage else { return Vec::new() };
        let mut entry = weighted(entry, *weight);
        entry.max_in_flight = entry.max_in_flight.map(|most| most.div_ceil(*weight));
        if settings.on_outage == OnOutage::Deny {
            entry.calls.clear();
        }
        self.read_at = monotonic() as f64;
        schedule.apply(&entry, self.read_at)
    }

    async fn ask(
        &mut self,
        queue: &KeyQueue,
        store: &PacerStore,
        entry: &ScheduleEntry,
    ) -> Result<Vec<(u64, Admission)>, String> {
        let (config, sent) = (&queue.config, monotonic() as f64);
        if let Some(outage) = &self.outage {
            self.recovery = Some((Instant::now() + RECOVERY, outage.weight));
        }
        self.recovery.take_if(|(until, _)| *until < Instant::now());
        let mut entry = weighted(entry, self.recovery.map_or(1, |(_, weight)| weight));
        if let Some(Outage { schedule, started, weight, .. }) = &self.outage {
            entry.reports.extend(schedule.reports_since(*started, *weight as f64, sent));
        }
        let pauses = entry.reports.iter().map(|report| match report {
            CallReport::Paused { length } => *length,
            CallReport::Observed { allowance, .. } => allowance.reset.unwrap_or(0.0),
            _ => 0.0,
        });
        let longest =
            config.paced_rates.iter().map(|it| 2.0 * it.window).chain(pauses).fold(0.0, f64::max);
        let deadline = Instant::now() + config.settings.timeout;
        let turn = Turn {
            key: queue.key,
            entry: &entry,
            keep_for: longest + 20.0 * PROCESS_TIMEOUT,
            deadline,
        };
        let admissions = store.take_turn(&mut self.replica, turn).await?;
        self.read_at = sent.midpoint(monotonic() as f64);
        if self.outage.take().is_some() && config.has_warned.swap(false, Relaxed) {
            warn(&format!(
                "pacer `{}`: the outage ended",
                config.settings.name.as_deref().unwrap_or_default()
            ));
        }
        Ok(admissions)
    }

    fn fail(&mut self, queue: &KeyQueue, store: &PacerStore, cause: String) {
        let (config, failed_at) = (&queue.config, Instant::now());
        let on_outage = config.settings.on_outage;
        if !config.has_warned.swap(true, Relaxed) {
            let name = config.settings.name.as_deref().unwrap_or_default();
            warn(&format!("pacer `{name}`: outage, pacing with on_outage={on_outage}: {cause}"));
        }
        let shared = &self.replica.schedule;
        let (schedule, started, weight) = match self.outage.take() {
            Some(Outage { schedule, started, weight, .. }) => (schedule, started, weight),
            None => {
                let processes = store.processes().max(shared.processes() as u64);
                let weight = if on_outage == OnOutage::Divide { processes } else { 1 };
                (shared.fork(self.read_at), shared.now(), weight)
            }
        };
        self.outage = Some(Outage { schedule, started, weight, failed_at, cause });
    }

    /// How long to sleep for, when the last turn left calls waiting.
    fn wait(&self, queue: &KeyQueue) -> Duration {
        let is_alone = queue.config.store.is_none() || self.outage.is_some();
        // Poll with backoff if other processes' calls keep going first, or if room depends on them.
        let backoff = LONGEST_POLL.min(Duration::from_micros(250) * (1 << self.misses.min(10)));
        let wait = match self.schedule().wait_of(self.process) {
            Some(wait) => {
                let left = self.read_at + wait + 50.0 - monotonic() as f64;
                let left = Duration::from_micros(left as u64);
                if is_alone || self.misses < 2 { left } else { left.max(backoff) }
            }
            None if is_alone && self.last_admitted == 0 => HEARTBEAT,
            None => backoff,
        };
        wait.min(HEARTBEAT)
    }
}
