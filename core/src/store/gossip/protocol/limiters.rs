//! What a node does for each of its limiters: joining, flushing, reporting and leaving.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::book::Book;
use super::fleet::CUT_OFF;
use super::tally::Tally;
use super::wire::{Channel, Listing, MAX_LIMITERS};
use super::{GossipNode, LimiterId};
use crate::base::clock::{Micros, micros};
use crate::base::error::Error;
use crate::local::rate_set::RateSet;
use crate::local::rate_table::RateTable;
use crate::store::settings::Settings;
use crate::store::stats::Stats;

pub(super) struct Attached {
    pub rate_set: RateSet,
    pub name: u64,
    /// One for each table.
    pub channels: Vec<Channel>,
    pub interval: Micros,
    pub next_round: Micros,
    pub next_audit: Micros,
    max_keys: usize,
}

impl Attached {
    pub fn listing(&self) -> Listing {
        let limits = self.rate_set.tables.iter().map(|table| table.rate().limit);
        Listing { name: self.name, rates: hash(&(&self.channels, limits.collect::<Vec<_>>())) }
    }
}

/// The same in every build.
fn hash(value: &impl serde::Serialize) -> u64 {
    let digest = Sha256::digest(postcard::to_allocvec(value).expect("a vector takes any value"));
    u64::from_be_bytes(std::array::from_fn(|at| digest[at]))
}

/// Tables share counts only if their windows start and end together.
fn channel(name: u64, table: &RateTable) -> Channel {
    let channel = hash(&(name, table.period.id(), table.algorithm.as_str()));
    table.rate().billing_day().map_or(channel, |day| hash(&(channel, day)))
}

/// The versions that a flush waits to have confirmed.
pub(crate) struct Flush(Vec<(Channel, u64)>);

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
        let channels = rate_set.tables.iter().map(|table| channel(name, table));
        let interval = micros(settings.sync_interval);
        let limiter = Attached {
            channels: channels.collect(),
            rate_set,
            name,
            interval,
            // Nodes that start together should not all send together.
            next_round: now + self.dice.u64(interval / 2..=interval),
            next_audit: now + interval,
            max_keys: settings.max_keys,
        };
        self.last_id += 1;
        self.seat(self.last_id, limiter);
        Ok(self.last_id)
    }

    pub(super) fn seat(&mut self, id: LimiterId, limiter: Attached) {
        for (&channel, table) in limiter.channels.iter().zip(limiter.rate_set.tables.iter()) {
            let new = || Tally::new(limiter.name, channel, Book::new(self.dice.u64(..), table));
            let tally = self.tallies.entry(channel).or_insert_with(new);
            tally.book.seat(id, table.clone(), limiter.max_keys);
        }
        self.limiters.insert(id, limiter);
        self.handle_new_rates(self.now());
    }

    /// Whatever has not been flushed is lost.
    pub(crate) fn detach(&mut self, now: Micros, id: LimiterId) {
        self.limiters.remove(&id);
        self.tallies.retain(|_, tally| tally.book.unseat(id));
        self.handle_new_rates(now);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.limiters.is_empty()
    }

    /// Tells the peers of a change to a limiter's limits.
    pub(crate) fn handle_new_rates(&mut self, now: Micros) {
        self.set_time(now);
        self.fleet.set_roster(self.limiters.values().map(Attached::listing).collect());
        self.follow_fleet();
    }

    fn channels(&self, id: LimiterId) -> Vec<Channel> {
        self.limiters.get(&id).map(|limiter| limiter.channels.clone()).unwrap_or_default()
    }

    /// Whether the limiter has fetched the counts of every peer. `None` if no node that was
    /// there before this one has answered so far, though one might.
    pub(crate) fn is_caught_up(&self, id: LimiterId) -> Option<bool> {
        if !self.fleet.has_company() {
            return (!self.fleet.has_seeds()).then_some(true);
        }
        let fetching = self.channels(id).iter().any(|at| self.tallies[at].is_catching_up());
        let has_all = self.fleet.is_introduced() && !fetching;
        (!has_all || self.fleet.has_met_the_fleet()).then_some(has_all)
    }

    /// The wait to catch up is over, so nodes that come later may catch up from this one.
    pub(crate) fn settle(&mut self) {
        self.fleet.settle();
    }

    /// Sends all that the limiter has admitted.
    pub(crate) fn begin_flush(&mut self, now: Micros, id: LimiterId) -> Flush {
        self.set_time(now);
        let mut versions = Vec::new();
        for channel in self.channels(id) {
            let Some(tally) = self.tallies.get_mut(&channel) else { continue };
            tally.book.gather(id);
            while tally.book.has_due() {
                tally.book.step();
            }
            tally.push(&mut self.fleet.post, &mut self.dice);
            tally.remind_soon(now);
            versions.push((channel, tally.book.ledger.head));
        }
        Flush(versions)
    }

    /// Succeeds once every live peer has the counts. Until then it says what is missing.
    pub(crate) fn poll_flush(&self, flush: &Flush) -> Result<(), String> {
        for (channel, version) in flush.0.iter().filter(|(_, version)| *version > 0) {
            let Some(tally) = self.tallies.get(channel) else { continue };
            let late = tally.behind(*version).next().or_else(|| self.fleet.stranger());
            if let Some(address) = late.and_then(|peer| self.fleet.address(peer)) {
                return Err(format!("the node at {address} has not confirmed the counts"));
            }
            if tally.book.ledger.confirmed < *version {
                return Err(CUT_OFF.into());
            }
        }
        Ok(())
    }

    /// Fills in all but `last_error`, which is for the driver to keep.
    pub(crate) fn report(&mut self, now: Micros, id: LimiterId, stats: &mut Stats) {
        let Some(limiter) = self.limiters.get(&id) else { return };
        let own = limiter.listing();
        let peers: Vec<_> = self.fleet.sharing(own.name).collect();
        stats.nodes = 1 + peers.len() as u64;
        stats.disagreeing_nodes = peers.iter().filter(|peer| peer.1 != own.rates).count() as u64;
        stats.connected = self.fleet.is_connected();
        let age = |heard_at| Duration::from_micros(now.saturating_sub(heard_at));
        stats.last_sync_age = self.fleet.post.heard_at.map(age);
        // Every rate is charged the same cost, so the figures of the tables do not add up.
        for (channel, table) in limiter.channels.iter().zip(limiter.rate_set.tables.iter()) {
            let Some(tally) = self.tallies.get_mut(channel) else { continue };
            let dropped = tally.book.ledger.dropped.saturating_add(table.dropped());
            let unsent = tally.book.untaken(id).saturating_add(tally.unconfirmed_cost());
            stats.unsent = stats.unsent.max(unsent);
            stats.dropped = stats.dropped.max(dropped);
            stats.overshoot = stats.overshoot.max(tally.book.overshoot);
            stats.evictions += tally.book.ledger.evictions;
        }
    }
}
