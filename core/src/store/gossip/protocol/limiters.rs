//! What a node does for each of its limiters: joining, flushing, reporting and leaving.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::membership::CUT_OFF;
use super::shared_rate::SharedRate;
use super::sync::LedgerSync;
use super::wire::{MAX_LIMITERS, RateId, RosterEntry};
use super::{GossipNode, LimiterId};
use crate::base::clock::{Micros, micros};
use crate::base::error::Error;
use crate::local::rate_set::RateSet;
use crate::local::rate_table::RateTable;
use crate::store::settings::Settings;
use crate::store::stats::Stats;

pub(super) struct AttachedLimiter {
    pub rate_set: RateSet,
    pub name: u64,
    /// One for each table.
    pub rate_ids: Vec<RateId>,
    pub interval: Micros,
    pub next_round: Micros,
    pub next_audit: Micros,
    max_keys: usize,
}

impl AttachedLimiter {
    pub fn listing(&self) -> RosterEntry {
        let limits = self.rate_set.tables.iter().map(|table| table.rate().limit);
        RosterEntry { name: self.name, rates: hash(&(&self.rate_ids, limits.collect::<Vec<_>>())) }
    }
}

/// A hash that is the same in every build.
fn hash(value: &impl serde::Serialize) -> u64 {
    let digest = Sha256::digest(postcard::to_allocvec(value).expect("a vector takes any value"));
    u64::from_be_bytes(std::array::from_fn(|at| digest[at]))
}

/// Tables share counts only if their windows start and end together.
fn rate_id(name: u64, table: &RateTable) -> RateId {
    let rate_id = hash(&(name, table.period.id(), table.algorithm.as_str()));
    table.rate().billing_day().map_or(rate_id, |day| hash(&(rate_id, day)))
}

/// The versions that a flush waits to have confirmed.
pub(crate) struct PendingFlush(Vec<(RateId, u64)>);

impl GossipNode {
    /// The tables must have been made with signals, and count in windows.
    pub(crate) fn attach(
        &mut self,
        now: Micros,
        settings: &Settings,
        rate_set: RateSet,
    ) -> Result<LimiterId, Error> {
        if self.limiters.len() >= MAX_LIMITERS {
            let problem = format!("one gossip:// store serves at most {MAX_LIMITERS} limiters");
            return Err(Error::Invalid(problem));
        }
        self.set_time(now);
        let name = hash(&(&settings.name, settings.dry_run));
        let rate_ids = rate_set.tables.iter().map(|table| rate_id(name, table));
        let interval = micros(settings.sync_interval);
        let limiter = AttachedLimiter {
            rate_ids: rate_ids.collect(),
            rate_set,
            name,
            interval,
            // Nodes that start together should not all send together.
            next_round: now + self.rng.u64(interval / 2..=interval),
            next_audit: now + interval,
            max_keys: settings.max_keys,
        };
        self.last_id += 1;
        self.add_limiter(self.last_id, limiter);
        Ok(self.last_id)
    }

    pub(super) fn add_limiter(&mut self, id: LimiterId, limiter: AttachedLimiter) {
        for (&rate_id, table) in limiter.rate_ids.iter().zip(limiter.rate_set.tables.iter()) {
            let new =
                || SharedRate::new(limiter.name, rate_id, LedgerSync::new(self.rng.u64(..), table));
            let shared_rate = self.shared_rates.entry(rate_id).or_insert_with(new);
            shared_rate.sync.attach_table(id, table.clone(), limiter.max_keys);
        }
        self.limiters.insert(id, limiter);
        self.handle_new_rates(self.now());
    }

    /// Whatever has not been flushed is lost.
    pub(crate) fn detach(&mut self, now: Micros, id: LimiterId) {
        self.limiters.remove(&id);
        self.shared_rates.retain(|_, shared_rate| shared_rate.sync.detach_table(id));
        self.handle_new_rates(now);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.limiters.is_empty()
    }

    /// Tells the peers of a change to a limiter's limits.
    pub(crate) fn handle_new_rates(&mut self, now: Micros) {
        self.set_time(now);
        self.membership.set_roster(self.limiters.values().map(AttachedLimiter::listing).collect());
        self.apply_membership();
    }

    fn rate_ids(&self, id: LimiterId) -> Vec<RateId> {
        self.limiters.get(&id).map(|limiter| limiter.rate_ids.clone()).unwrap_or_default()
    }

    /// Whether the limiter has fetched the counts of every peer. `None` if no node that was
    /// there before this one has answered so far, though one might.
    pub(crate) fn is_caught_up(&self, id: LimiterId) -> Option<bool> {
        if !self.membership.has_live_session() {
            return (!self.membership.has_seeds()).then_some(true);
        }
        let fetching = self.rate_ids(id).iter().any(|at| self.shared_rates[at].is_catching_up());
        let has_all = self.membership.is_introduced() && !fetching;
        (!has_all || self.membership.has_met_the_fleet()).then_some(has_all)
    }

    /// Marks this node as past its start, so that nodes which come later may catch up from it.
    pub(crate) fn settle(&mut self) {
        self.membership.settle();
    }

    /// Sends all that the limiter has admitted.
    pub(crate) fn begin_flush(&mut self, now: Micros, id: LimiterId) -> PendingFlush {
        self.set_time(now);
        let mut versions = Vec::new();
        for rate_id in self.rate_ids(id) {
            let Some(shared_rate) = self.shared_rates.get_mut(&rate_id) else { continue };
            shared_rate.sync.gather(id);
            while shared_rate.sync.has_due() {
                shared_rate.sync.step();
            }
            shared_rate.push(&mut self.membership.transport, &mut self.rng);
            shared_rate.remind_soon(now);
            versions.push((rate_id, shared_rate.sync.ledger.head));
        }
        PendingFlush(versions)
    }

    /// Succeeds once every live peer has the counts. Until then it says what is missing.
    pub(crate) fn poll_flush(&self, flush: &PendingFlush) -> Result<(), String> {
        for (rate_id, version) in flush.0.iter().filter(|(_, version)| *version > 0) {
            let Some(shared_rate) = self.shared_rates.get(rate_id) else { continue };
            let late = shared_rate
                .behind(*version)
                .next()
                .or_else(|| self.membership.peer_without_roster());
            if let Some(address) = late.and_then(|peer| self.membership.address(peer)) {
                return Err(format!("the node at {address} has not confirmed the counts"));
            }
            if shared_rate.sync.ledger.confirmed < *version {
                return Err(CUT_OFF.into());
            }
        }
        Ok(())
    }

    /// Fills in all but `last_error`, which is for the driver to keep.
    pub(crate) fn report(&mut self, now: Micros, id: LimiterId, stats: &mut Stats) {
        let Some(limiter) = self.limiters.get(&id) else { return };
        let own = limiter.listing();
        let peers: Vec<_> = self.membership.sharing(own.name).collect();
        stats.nodes = 1 + peers.len() as u64;
        stats.disagreeing_nodes = peers.iter().filter(|peer| peer.1 != own.rates).count() as u64;
        stats.connected = self.membership.is_connected();
        let age = |heard_at| Duration::from_micros(now.saturating_sub(heard_at));
        stats.last_sync_age = self.membership.transport.heard_at.map(age);
        // Every rate is charged the same cost, so the figures of the tables do not add up.
        for (rate_id, table) in limiter.rate_ids.iter().zip(limiter.rate_set.tables.iter()) {
            let Some(shared_rate) = self.shared_rates.get_mut(rate_id) else { continue };
            let dropped = shared_rate.sync.ledger.dropped.saturating_add(table.dropped());
            let unsent =
                shared_rate.sync.untaken(id).saturating_add(shared_rate.unconfirmed_cost());
            stats.unsent = stats.unsent.max(unsent);
            stats.dropped = stats.dropped.max(dropped);
            stats.overshoot = stats.overshoot.max(shared_rate.sync.overshoot);
            stats.evictions += shared_rate.sync.ledger.evictions;
        }
    }
}
