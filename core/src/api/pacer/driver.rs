//! Takes a key's turns for this process, for as long as it has calls that wait or news to give.
//!
//! A turn offers the first few waiters to the schedule, and brings back those that may go. The
//! replica then tells when the next one will, so the driver sleeps until then.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::queue::{KeyQueue, Knowledge, Outage, State};
use crate::base::clock::monotonic;
use crate::base::future::within;
use crate::base::log::warn;
use crate::base::process::random;
use crate::limit::options::OnOutage;
use crate::limit::schedule::entry::{Entry, Grant, Lane, Report, Want};
use crate::limit::schedule::{LAPSE, Schedule};
use crate::store::pacer::PacerStore;
use crate::store::pacer::turn::Turn;
use crate::store::task;

/// How many waiters a turn offers: these, and twice as many as the last turn brought.
const FEWEST_WANTS: usize = 6;
const MOST_WANTS: usize = 256;

/// A process that waits or has calls in flight takes a turn this often, or it would lapse.
const HEARTBEAT: Duration = Duration::from_micros(LAPSE as u64 / 3);

/// The longest pause between turns while a waiter depends on what other processes do.
const LONGEST_POLL: Duration = Duration::from_millis(100);

/// How long after an outage other processes may still be going on alone.
const RECOVERY: Duration = Duration::from_millis(1500);

/// Asks for a turn within `delay`, and unlocks the state.
pub(super) fn request_turn(queue: &Arc<KeyQueue>, mut state: MutexGuard<State>, delay: Duration) {
    let due = Instant::now() + delay;
    if state.due.is_some_and(|earlier| earlier <= due) {
        return;
    }
    state.due = Some(due);
    let (idle, sleeping) = (state.idle.take(), state.driver.take());
    drop(state);
    if let Some(knowledge) = idle {
        drop(task::start(drive(queue.clone(), knowledge), || ()));
    } else if let Some(driver) = sleeping {
        driver.wake();
    }
}

async fn drive(queue: Arc<KeyQueue>, mut knowledge: Box<Knowledge>) {
    loop {
        let due = {
            let Some(mut state) = queue.state() else { return };
            let Some(due) = state.due else { return state.idle = Some(knowledge) };
            due
        };
        if due <= Instant::now() {
            take_turn(&queue, &mut knowledge).await;
            continue;
        }
        let is_sooner = poll_fn(|context| match queue.state() {
            Some(mut state) if state.due == Some(due) => {
                state.driver = Some(context.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        });
        within(due, is_sooner).await;
    }
}

async fn take_turn(queue: &Arc<KeyQueue>, knowledge: &mut Knowledge) -> Option<()> {
    let config = &queue.config;
    if knowledge.process == 0 || std::mem::take(&mut knowledge.replica.has_twin) {
        knowledge.process = random().unwrap_or(monotonic());
    }
    let (entry, last_id, flushes) = {
        let mut state = queue.state()?;
        state.due = None;
        let depth = (FEWEST_WANTS + 2 * knowledge.last_granted).min(MOST_WANTS);
        let entry = Entry {
            process: knowledge.process,
            rates: config.terms.clone(),
            max_in_flight: config.max_in_flight,
            in_flight: state.in_flight,
            wants: offer(&mut state, knowledge.schedule(), depth),
            reports: std::mem::take(&mut state.reports),
        };
        (entry, state.last_id, std::mem::take(&mut state.flushes))
    };
    let grants = match &config.store {
        None => knowledge.apply_in_memory(&entry),
        Some(store) => knowledge.apply_in_store(queue, store, &entry).await,
    };
    let is_refused = grants.len() < entry.wants.len();
    knowledge.last_granted = grants.len();
    knowledge.misses = if is_refused && grants.is_empty() { knowledge.misses + 1 } else { 0 };
    let wait = is_refused.then(|| knowledge.wait(queue));

    let mut state = queue.state()?;
    let mut woken = deliver(&mut state, &entry, grants);
    if is_refused {
        state.refused_up_to = last_id;
        woken.extend(time_out(&mut state, last_id));
    } else if state.waiters.is_empty() {
        state.overdue.clear();
    }
    let is_shared = config.store.is_some();
    let pause = if !state.reports.is_empty() && !is_shared
        || knowledge.replica.owes_snapshot() && knowledge.outage.is_none()
    {
        Some(Duration::ZERO)
    } else if !state.waiters.is_empty() {
        wait.or(Some(Duration::ZERO))
    } else if is_refused {
        // The schedule still has wants whose waiters have gone.
        Some(Duration::ZERO)
    } else {
        // What it admitted alone must reach the store, unless the pacer has gone.
        let has_news = knowledge.outage.is_some() && Arc::strong_count(queue) > 1;
        (is_shared && (state.in_flight > 0 || has_news)).then_some(HEARTBEAT)
    };
    state.due = state.due.into_iter().chain(pause.map(|pause| Instant::now() + pause)).min();
    drop(state);
    woken.into_iter().for_each(Waker::wake);
    let outcome = knowledge.outage.as_ref().map_or(Ok(()), |outage| Err(outage.cause.clone()));
    flushes.into_iter().for_each(|flush| flush.complete(outcome.clone()));
    Some(())
}

/// A lane's next waiter. The greatest is the one that a schedule would choose.
struct Candidate {
    lane: Lane,
    served: f64,
    id: u64,
}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_priority = other.lane.priority.cmp(&self.lane.priority);
        by_priority.then(other.served.total_cmp(&self.served)).then(other.id.cmp(&self.id))
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Candidate {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Candidate {}

/// The `depth` waiters that would go first.
fn offer(state: &mut State, schedule: &Schedule, depth: usize) -> Vec<Want> {
    let after = |state: &State, lane, id: u64| {
        let bounds = (std::ops::Bound::Excluded((lane, id)), std::ops::Bound::Unbounded);
        state.waiters.range(bounds).next().map(|(place, _)| *place)
    };
    let firsts = std::iter::successors(state.waiters.keys().next().copied(), |(lane, _)| {
        after(state, *lane, u64::MAX)
    });
    let mut candidates: BinaryHeap<_> =
        firsts.map(|(lane, id)| Candidate { lane, served: schedule.served(lane), id }).collect();
    let mut wants = Vec::new();
    while wants.len() < depth
        && let Some(Candidate { lane, served, id }) = candidates.pop()
        && let Some(waiter) = state.waiters.get_mut(&(lane, id))
    {
        waiter.is_offered = true;
        let costs = waiter.costs;
        wants.push(Want { id, lane, costs });
        if let Some((_, id)) = after(state, lane, id).filter(|(next, _)| *next == lane) {
            let served = served + schedule.share_of(costs.map(|cost| cost as f64));
            candidates.push(Candidate { lane, served, id });
        }
    }
    state.offered_down_to =
        wants.last().filter(|_| wants.len() == depth).map(|it| it.lane.priority);
    wants
}

fn deliver(state: &mut State, entry: &Entry, grants: Vec<(u64, Grant)>) -> Vec<Waker> {
    let mut woken = Vec::new();
    for (id, grant) in grants {
        let Some(Want { lane, costs, .. }) = entry.wants.iter().find(|it| it.id == id) else {
            continue;
        };
        if let Some(waiter) = state.waiters.remove(&(*lane, id)) {
            state.in_flight += u64::from(entry.max_in_flight.is_some());
            state.answers.insert(id, Some(grant));
            woken.extend(waiter.waker);
        } else {
            // It was cancelled during the turn.
            let changes = costs.map(|cost| -(cost as i64));
            state.reports.push(Report::Settled { at: grant.at, lane: *lane, changes });
            state.due = Some(Instant::now());
        }
    }
    woken
}

/// Ends the waiters up to `last_id` whose timeout had passed before their first turn.
fn time_out(state: &mut State, last_id: u64) -> Vec<Waker> {
    let mut woken = Vec::new();
    for (lane, id) in std::mem::take(&mut state.overdue) {
        if id > last_id {
            state.overdue.push((lane, id));
        } else if let Some(waiter) = state.waiters.remove(&(lane, id)) {
            state.answers.insert(id, None);
            state.due = Some(Instant::now());
            woken.extend(waiter.waker);
        }
    }
    woken
}

/// The entry of a process that stands for `weight` processes.
fn weighted(entry: &Entry, weight: u64) -> Entry {
    let mut entry = entry.clone();
    for want in &mut entry.wants {
        want.costs = want.costs.map(|cost| cost.saturating_mul(weight));
    }
    for report in &mut entry.reports {
        if let Report::Settled { changes, .. } = report {
            *changes = changes.map(|change| change.saturating_mul(weight as i64));
        }
    }
    entry
}

impl Knowledge {
    fn schedule(&self) -> &Schedule {
        self.outage.as_ref().map_or(&self.replica.schedule, |outage| &outage.schedule)
    }

    fn apply_in_memory(&mut self, entry: &Entry) -> Vec<(u64, Grant)> {
        self.read_at = monotonic() as f64;
        self.replica.schedule.apply(entry, self.read_at)
    }

    async fn apply_in_store(
        &mut self,
        queue: &KeyQueue,
        store: &PacerStore,
        entry: &Entry,
    ) -> Vec<(u64, Grant)> {
        let settings = &queue.config.settings;
        if self.outage.as_ref().is_none_or(|outage| store.may_be_back(outage.failed_at)) {
            match self.ask(queue, store, entry).await {
                Ok(grants) => return grants,
                Err(cause) => self.fail(queue, store, cause),
            }
        }
        let Some(Outage { schedule, weight, .. }) = &mut self.outage else { return Vec::new() };
        let mut entry = weighted(entry, *weight);
        entry.max_in_flight = entry.max_in_flight.map(|most| most.div_ceil(*weight));
        if settings.on_outage == OnOutage::Deny {
            entry.wants.clear();
        }
        self.read_at = monotonic() as f64;
        schedule.apply(&entry, self.read_at)
    }

    async fn ask(
        &mut self,
        queue: &KeyQueue,
        store: &PacerStore,
        entry: &Entry,
    ) -> Result<Vec<(u64, Grant)>, String> {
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
            Report::Paused { length } => *length,
            Report::Heard { allowance, .. } => allowance.reset.unwrap_or(0.0),
            _ => 0.0,
        });
        let longest =
            config.terms.iter().map(|it| 2.0 * it.window).chain(pauses).fold(0.0, f64::max);
        let deadline = Instant::now() + config.settings.timeout;
        let turn =
            Turn { key: queue.key, entry: &entry, keep_for: longest + 20.0 * LAPSE, deadline };
        let grants = store.take_turn(&mut self.replica, turn).await?;
        self.read_at = sent.midpoint(monotonic() as f64);
        if self.outage.take().is_some() && config.has_warned.swap(false, Relaxed) {
            warn(&format!(
                "pacer `{}`: the outage ended",
                config.settings.name.as_deref().unwrap_or_default()
            ));
        }
        Ok(grants)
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
        // Others' calls keep coming ahead, or it is up to them when there is room.
        let backoff = LONGEST_POLL.min(Duration::from_micros(250) * (1 << self.misses.min(10)));
        let wait = match self.schedule().wait_of(self.process) {
            Some(wait) => {
                let left = self.read_at + wait + 50.0 - monotonic() as f64;
                let left = Duration::from_micros(left as u64);
                if is_alone || self.misses < 2 { left } else { left.max(backoff) }
            }
            None if is_alone && self.last_granted == 0 => HEARTBEAT,
            None => backoff,
        };
        wait.min(HEARTBEAT)
    }
}
