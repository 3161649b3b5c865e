//! What every simulated fleet can do, whatever its store.

use std::sync::Arc;

use super::timeline::NodeClock;
use crate::base::clock::{Clock, Micros};
use crate::base::error::Error;
use crate::limit::decision::Decision;
use crate::local::outcome::Intent;
use crate::local::rate_set::{RateSet, Request};
use crate::local::signals::Signals;
use crate::store::settings::Settings;

/// How long a sync thread takes to wake when a check wakes it.
pub(super) const WAKE_DELAY: Micros = 50;

/// Nodes with one limiter each. Times are true Unix times.
pub(super) trait Fleet {
    fn run_until(&mut self, time: Micros);

    /// Starts a check now. Its verdict comes later if it has to wait.
    fn check(&mut self, node: usize, client: usize, cost: u32);

    /// The checks that have ended since this was last called.
    fn take_verdicts(&mut self) -> Vec<Verdict>;

    /// Cuts the first `nodes` nodes off from the others and from any server, until that time.
    fn partition(&mut self, nodes: usize, until: Micros);

    /// Whether every node knows of all the others.
    fn has_converged(&self) -> bool;

    fn load(&self) -> Load;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Verdict {
    pub node: usize,
    pub client: usize,
    pub cost: u32,
    pub began: Micros,
    pub ended: Micros,
    pub decision: Decision,
}

/// What the nodes sent to keep their counts together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// Calls to Redis, or gossip packets.
    pub messages: u64,
    /// Counters that those calls read or changed. Zero for gossip.
    pub counters: u64,
}

pub(super) fn key_of(client: usize) -> [u8; 8] {
    (client as u64).to_le_bytes()
}

/// A node's tables, with a seed in place of the system's randomness.
pub(super) fn rate_set(
    settings: &Settings,
    clock: &NodeClock,
    is_shared: bool,
    seed: u64,
) -> Result<RateSet, Error> {
    let signals = is_shared.then(|| Arc::new(Signals::new(settings.on_outage)));
    settings.seeded_tables(signals.as_ref(), Clock::new(Some(clock.manual.clone())), seed)
}

/// A check that the node's own tables answer.
pub(super) fn check_here(
    rate_set: &RateSet,
    node: usize,
    client: usize,
    cost: u32,
    now: Micros,
) -> Verdict {
    let key = key_of(client);
    let decision = rate_set.decide(&mut Request::new(&key, cost.into(), Intent::Check), false);
    Verdict { node, client, cost, began: now, ended: now, decision }
}

/// Nodes that share nothing.
pub(super) struct Alone {
    rate_sets: Vec<RateSet>,
    clock: NodeClock,
    now: Micros,
    verdicts: Vec<Verdict>,
}

impl Alone {
    pub(super) fn new(settings: &Settings, nodes: usize, now: Micros) -> Result<Self, Error> {
        let clock = NodeClock::new(now, 0);
        let rate_sets = (0..nodes).map(|_| rate_set(settings, &clock, false, 1));
        Ok(Self {
            rate_sets: rate_sets.collect::<Result<_, _>>()?,
            clock,
            now,
            verdicts: Vec::new(),
        })
    }
}

impl Fleet for Alone {
    fn run_until(&mut self, time: Micros) {
        self.now = time;
        self.clock.move_to(time);
    }

    /// With fewer tables than nodes, the nodes share them.
    fn check(&mut self, node: usize, client: usize, cost: u32) {
        let rate_set = &self.rate_sets[node % self.rate_sets.len()];
        self.verdicts.push(check_here(rate_set, node, client, cost, self.now));
    }

    fn take_verdicts(&mut self) -> Vec<Verdict> {
        std::mem::take(&mut self.verdicts)
    }

    fn partition(&mut self, _nodes: usize, _until: Micros) {}

    fn has_converged(&self) -> bool {
        true
    }

    fn load(&self) -> Load {
        Load::default()
    }
}
