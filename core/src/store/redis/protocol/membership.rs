//! The node's heartbeat, and the count of the nodes that have each of its limiters.
//!
//! Each limiter is registered once, under the node's name and an index. The store counts the
//! registrations, and removes those of a node whose heartbeats stop. The node reads the counts
//! again only when their version has changed, so a heartbeat costs the same for any number of
//! limiters.

use std::collections::{BTreeMap, BTreeSet};

use super::channel::Channel;
use super::messages::{Beat, Call, MemberId, MembershipReport, NodeCount, RateListing};
use crate::base::clock::{MILLISECOND, Micros, SECOND};

/// The most registrations that one heartbeat changes, and the most that it counts again.
const PAGE: usize = 256;

#[derive(Default)]
pub(super) struct Membership {
    channel: Channel,
    registrations: Vec<Option<(MemberId, RateListing)>>,
    index_of: BTreeMap<MemberId, usize>,
    free_indexes: Vec<usize>,
    /// The indexes whose registrations the store may not have up to date.
    changed: BTreeSet<usize>,
    /// The indexes that the heartbeat in flight changes, and the limiters that it counts.
    changing: Vec<usize>,
    counting: Vec<MemberId>,
    /// How many registrations from `next_count` on have an old count, and when more may be counted.
    stale: usize,
    next_count: usize,
    count_at: Micros,
    /// From the last report.
    since: Option<u64>,
    version: u64,
    nodes: u32,
    /// The longest that any of its limiters stays listed.
    retention: Micros,
    /// Whether the node is leaving, and whether the heartbeat in flight says so.
    is_leaving: bool,
    beat_says_leaving: bool,
    has_left: bool,
    /// Other nodes to deregister, and how many of them the heartbeat in flight names.
    dead_nodes: (Vec<u64>, usize),
}

impl Membership {
    pub(super) fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    /// One failure is retried at once, and is usually a stale connection.
    pub(super) fn keeps_failing(&self) -> bool {
        self.channel.failures() > 1
    }

    /// All the nodes on the store, whatever their limiters.
    pub(super) fn nodes(&self) -> u32 {
        self.nodes.max(1)
    }

    /// A large fleet beats less often, so that an idle one costs the store little.
    pub(super) fn period(&self) -> Micros {
        SECOND.max(u64::from(self.nodes) * 5 * MILLISECOND)
    }

    /// Registers a limiter, or announces its new rates.
    pub(super) fn register(&mut self, member: MemberId, listing: RateListing) {
        let index = *self.index_of.entry(member).or_insert_with(|| {
            self.free_indexes.pop().unwrap_or_else(|| {
                self.registrations.push(None);
                self.registrations.len() - 1
            })
        });
        (self.is_leaving, self.has_left) = (false, false);
        self.retention = self.retention.max(listing.retention());
        self.set(index, Some((member, listing)));
    }

    pub(super) fn unregister(&mut self, member: MemberId) {
        if let Some(index) = self.index_of.remove(&member) {
            self.free_indexes.push(index);
            self.set(index, None);
        }
    }

    fn set(&mut self, index: usize, taken: Option<(MemberId, RateListing)>) {
        self.registrations[index] = taken;
        self.changed.insert(index);
        self.channel.ready_at(0);
    }

    /// Makes the next heartbeat the last.
    pub(super) fn leave(&mut self) {
        self.is_leaving = true;
        self.channel.ready_at(0);
    }

    /// Whether the node has deregistered, or has never had a limiter to register.
    pub(super) fn is_absent(&self) -> bool {
        self.has_left || self.registrations.is_empty()
    }

    pub(super) fn remove_node(&mut self, node: u64) {
        self.dead_nodes.0.push(node);
    }

    pub(super) fn poll(&mut self, now: Micros, store_now: Micros) -> Option<(u64, Call)> {
        if !self.channel.is_ready(now) || self.has_left {
            return None;
        }
        // Send again the changes of a heartbeat that was never answered.
        self.changed.extend(self.changing.drain(..));
        self.changing.extend(std::iter::from_fn(|| self.changed.pop_first()).take(PAGE));
        let mut counted = self.changing.clone();
        if now >= self.count_at && self.stale > 0 {
            let (first, registrations) = (self.next_count, self.registrations.len());
            counted
                .extend((first..first + self.stale.min(PAGE)).map(|index| index % registrations));
        }
        let counted = counted.into_iter().filter_map(|index| self.registrations[index].clone());
        let counts;
        (self.counting, counts) = counted.unzip();
        let listing = |index: usize| self.registrations[index].clone().map(|(_, listing)| listing);
        let registrations = self.changing.iter().map(|index| (*index, listing(*index))).collect();
        self.beat_says_leaving = self.is_leaving;
        let number = self.channel.send(now);
        let (lifetime, retention) = (3 * self.period() + 5 * SECOND, self.retention);
        let leaving = self.is_leaving;
        let dead_nodes = self.dead_nodes.0.clone();
        self.dead_nodes.1 = dead_nodes.len();
        let beat = Beat {
            number,
            now: store_now,
            lifetime,
            retention,
            leaving,
            dead_nodes,
            registrations,
            counts,
        };
        Some((number, Call::Beat(beat)))
    }

    /// Returns the limiters that were counted.
    pub(super) fn receive(
        &mut self,
        report: MembershipReport,
        sent_at: Micros,
        now: Micros,
    ) -> Vec<(MemberId, NodeCount)> {
        self.nodes = report.nodes;
        self.has_left = self.beat_says_leaving && self.is_leaving;
        self.dead_nodes.0.drain(..std::mem::take(&mut self.dead_nodes.1));
        if sent_at >= self.count_at && self.stale > 0 {
            let counted = self.stale.min(PAGE);
            (self.stale, self.next_count) = (self.stale - counted, self.next_count + counted);
            self.count_at = now + self.period();
        }
        let changing = std::mem::take(&mut self.changing);
        if self.since.replace(report.since) != Some(report.since) {
            // The store had dropped this node, and its registrations with it.
            self.changed.extend(self.index_of.values().filter(|index| !changing.contains(index)));
        } else if report.versions[0] != self.version {
            self.stale = self.registrations.len();
        }
        self.version = report.versions[1];
        self.channel.ready_at(match self.stale {
            _ if self.is_leaving || self.beat_says_leaving || !self.changed.is_empty() => now,
            0 => now + self.period(),
            _ => self.count_at.min(now + self.period()),
        });
        self.counting.drain(..).zip(report.node_counts).collect()
    }
}
