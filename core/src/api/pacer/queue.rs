//! One process's side of one key: its calls that wait, and what it has yet to tell the fleet.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Instant;

use super::config::PacerConfig;
use crate::base::digest::Digest;
use crate::base::future::Promise;
use crate::base::process::epoch;
use crate::base::thread::lock;
use crate::limit::schedule::Schedule;
use crate::limit::schedule::entry::{Admission, CallReport, Costs, Flow};
use crate::store::pacer::turn::Replica;

pub(super) struct KeyQueue {
    pub config: Arc<PacerConfig>,
    pub key: Digest,
    /// When this process first had an answer from the provider, on the monotonic clock.
    pub first_answer: AtomicU64,
    made_in: u64,
    state: Mutex<QueueState>,
}

#[derive(Default)]
pub(super) struct QueueState {
    /// By flow and then id, which is the order of arrival.
    pub waiters: BTreeMap<(Flow, u64), QueuedCall>,
    pub last_id: u64,
    /// The results that waiters have not collected yet, by id. `None` means a timeout.
    pub answers: HashMap<u64, Option<Admission>>,
    /// The tickets that are out, counted only under a limit on them.
    pub in_flight: u64,
    pub reports: Vec<CallReport>,
    pub flushes: Vec<Promise<Result<(), String>>>,
    /// When the next turn is needed.
    pub due: Option<Instant>,
    /// Waiters up to this id have been through a turn that had no room for them.
    pub refused_up_to: u64,
    /// Waiters whose timeout passed before they had a turn.
    pub overdue: Vec<(Flow, u64)>,
    /// The lowest priority that the last turn offered, if that turn had to leave waiters out.
    pub offered_down_to: Option<u8>,
    /// Wakes the driver while it sleeps.
    pub driver_waker: Option<Waker>,
    /// The driver's state, which is kept here while the driver is not running.
    pub idle_driver: Option<Box<DriverState>>,
}

pub(super) struct QueuedCall {
    pub costs: Costs,
    pub waker: Option<Waker>,
    pub is_offered: bool,
}

/// What a process knows of a key's schedule. On `memory://` the replica is the schedule itself.
#[derive(Default)]
pub(super) struct DriverState {
    pub replica: Replica,
    /// This process's id in the schedule, or zero before its first turn.
    pub process: u64,
    /// The monotonic clock at the replica's last entry.
    pub read_at: f64,
    pub outage: Option<Outage>,
    /// After an outage, an end time and a weight. Costs are multiplied by the weight until then,
    /// since other processes may not have reached the store yet.
    pub recovery: Option<(Instant, u64)>,
    /// How many calls the last turn admitted.
    pub last_admitted: usize,
    /// How many turns in a row have admitted nothing.
    pub misses: u32,
}

/// The state of a process that paces without its store. It keeps to its share by multiplying its
/// costs by `weight`.
pub(super) struct Outage {
    pub schedule: Schedule,
    /// On the schedule's clock.
    pub started: f64,
    pub weight: u64,
    pub failed_at: Instant,
    pub cause: String,
}

impl KeyQueue {
    pub fn new(config: Arc<PacerConfig>, key: &[u8]) -> Self {
        let mut driver_state = Box::<DriverState>::default();
        driver_state.replica.schedule.set_rates(&config.paced_rates);
        let state =
            Mutex::new(QueueState { idle_driver: Some(driver_state), ..QueueState::default() });
        Self {
            config,
            key: Digest::of(key),
            first_answer: u64::MAX.into(),
            made_in: epoch(),
            state,
        }
    }

    /// `None` in a forked child, which must leave its parent's calls alone.
    #[inline]
    pub fn state(&self) -> Option<MutexGuard<'_, QueueState>> {
        if self.made_in == epoch() { Some(lock(&self.state)) } else { None }
    }
}
