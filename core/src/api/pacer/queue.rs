//! One process's side of one key: its calls that wait, and what it has yet to tell the fleet.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Instant;

use super::config::Config;
use crate::base::digest::Digest;
use crate::base::future::Promise;
use crate::base::process::epoch;
use crate::base::thread::lock;
use crate::limit::schedule::Schedule;
use crate::limit::schedule::entry::{Costs, Grant, Lane, Report};
use crate::store::pacer::turn::Replica;

pub(super) struct KeyQueue {
    pub config: Arc<Config>,
    pub key: Digest,
    /// When this process first had an answer from the partner, on the monotonic clock.
    pub first_answer: AtomicU64,
    made_in: u64,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// By lane and then id, which is the order of arrival.
    pub waiters: BTreeMap<(Lane, u64), Waiter>,
    pub last_id: u64,
    /// For waiters that have yet to take it: their grant, or `None` if they timed out.
    pub answers: HashMap<u64, Option<Grant>>,
    /// The tickets that are out, counted only under a limit on them.
    pub in_flight: u64,
    pub reports: Vec<Report>,
    pub flushes: Vec<Promise<Result<(), String>>>,
    /// When the next turn is needed.
    pub due: Option<Instant>,
    /// Waiters up to this id have been through a turn that had no room for them.
    pub refused_up_to: u64,
    /// Waiters whose timeout passed before they had a turn.
    pub overdue: Vec<(Lane, u64)>,
    /// The lowest priority of the last turn's wants, if that turn had to leave waiters out.
    pub offered_down_to: Option<u8>,
    /// Wakes the driver while it sleeps.
    pub driver: Option<Waker>,
    /// What the driver keeps. It is here while there is nothing to drive.
    pub idle: Option<Box<Knowledge>>,
}

pub(super) struct Waiter {
    pub costs: Costs,
    pub waker: Option<Waker>,
    pub is_offered: bool,
}

/// What a process knows of a key's schedule. On `memory://` the replica is the schedule itself.
#[derive(Default)]
pub(super) struct Knowledge {
    pub replica: Replica,
    /// This process's id in the schedule, or zero before its first turn.
    pub process: u64,
    /// The monotonic clock at the replica's last entry.
    pub read_at: f64,
    pub outage: Option<Outage>,
    /// Until then its costs are still multiplied by this, since other processes may still be alone.
    pub recovery: Option<(Instant, u64)>,
    /// How many calls the last turn brought.
    pub last_granted: usize,
    /// How many turns in a row have brought nothing.
    pub misses: u32,
}

/// A process that goes on alone. It keeps to its share by multiplying its costs by `weight`.
pub(super) struct Outage {
    pub schedule: Schedule,
    /// On the schedule's clock.
    pub started: f64,
    pub weight: u64,
    pub failed_at: Instant,
    pub cause: String,
}

impl KeyQueue {
    pub fn new(config: Arc<Config>, key: &[u8]) -> Self {
        let mut knowledge = Box::<Knowledge>::default();
        knowledge.replica.schedule.adopt(&config.terms);
        let state = Mutex::new(State { idle: Some(knowledge), ..State::default() });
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
    pub fn state(&self) -> Option<MutexGuard<'_, State>> {
        (self.made_in == epoch()).then(|| lock(&self.state))
    }
}
