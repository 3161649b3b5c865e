//! The node's heartbeat, and the count of the nodes that have each of its limiters.
//!
//! Each limiter takes a seat under the node's name, once. The store tallies the seats, and clears
//! those of a node whose heartbeats stop. The tallies are read again only when their version has
//! changed, so a heartbeat costs the same for any number of limiters.

use std::collections::{BTreeMap, BTreeSet};

use super::channel::Channel;
use super::messages::{Beat, Call, Listing, MemberId, RollReport, Tally};
use crate::base::clock::{MILLISECOND, Micros, SECOND};

/// The most seats that one heartbeat changes, and the most that it counts again.
const PAGE: usize = 256;

#[derive(Default)]
pub(super) struct Roll {
    channel: Channel,
    seats: Vec<Option<(MemberId, Listing)>>,
    seat_of: BTreeMap<MemberId, usize>,
    free_seats: Vec<usize>,
    /// The seats that the store may have otherwise.
    changed: BTreeSet<usize>,
    /// The seats that the heartbeat now out changes, and the limiters that it counts.
    changing: Vec<usize>,
    counting: Vec<MemberId>,
    /// How many seats from `next_count` on have an old count, and when more may be counted.
    stale: usize,
    next_count: usize,
    count_at: Micros,
    /// From the last report.
    since: Option<u64>,
    version: u64,
    nodes: u32,
    /// The longest that any of its limiters stays listed.
    retention: Micros,
    /// Whether it is leaving, and whether the heartbeat now out says so.
    is_leaving: bool,
    says_farewell: bool,
    has_left: bool,
    /// Other nodes to take off the roll, and how many of them the heartbeat now out names.
    struck_off: (Vec<u64>, usize),
}

impl Roll {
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

    /// Seats a limiter, or announces its new rates.
    pub(super) fn seat(&mut self, member: MemberId, listing: Listing) {
        let seat = *self.seat_of.entry(member).or_insert_with(|| {
            self.free_seats.pop().unwrap_or_else(|| {
                self.seats.push(None);
                self.seats.len() - 1
            })
        });
        (self.is_leaving, self.has_left) = (false, false);
        self.retention = self.retention.max(listing.retention());
        self.set(seat, Some((member, listing)));
    }

    pub(super) fn unseat(&mut self, member: MemberId) {
        if let Some(seat) = self.seat_of.remove(&member) {
            self.free_seats.push(seat);
            self.set(seat, None);
        }
    }

    fn set(&mut self, seat: usize, taken: Option<(MemberId, Listing)>) {
        self.seats[seat] = taken;
        self.changed.insert(seat);
        self.channel.ready_at(0);
    }

    /// Makes the next heartbeat the last.
    pub(super) fn leave(&mut self) {
        self.is_leaving = true;
        self.channel.ready_at(0);
    }

    /// Whether it is off the roll, and has no reason to be on it.
    pub(super) fn is_absent(&self) -> bool {
        self.has_left || self.seats.is_empty()
    }

    pub(super) fn strike_off(&mut self, node: u64) {
        self.struck_off.0.push(node);
    }

    pub(super) fn poll(&mut self, now: Micros, store_now: Micros) -> Option<(u64, Call)> {
        if !self.channel.is_ready(now) || self.has_left {
            return None;
        }
        // What a heartbeat that was never answered had to say.
        self.changed.extend(self.changing.drain(..));
        self.changing.extend(std::iter::from_fn(|| self.changed.pop_first()).take(PAGE));
        let mut counted = self.changing.clone();
        if now >= self.count_at && self.stale > 0 {
            let (first, seats) = (self.next_count, self.seats.len());
            counted.extend((first..first + self.stale.min(PAGE)).map(|seat| seat % seats));
        }
        let counted = counted.into_iter().filter_map(|seat| self.seats[seat].clone());
        let counts;
        (self.counting, counts) = counted.unzip();
        let listing = |seat: usize| self.seats[seat].clone().map(|(_, listing)| listing);
        let seats = self.changing.iter().map(|seat| (*seat, listing(*seat))).collect();
        self.says_farewell = self.is_leaving;
        let number = self.channel.send(now);
        let (lifetime, retention) = (3 * self.period() + 5 * SECOND, self.retention);
        let leaving = self.is_leaving;
        let struck_off = self.struck_off.0.clone();
        self.struck_off.1 = struck_off.len();
        let beat = Beat {
            number,
            now: store_now,
            lifetime,
            retention,
            leaving,
            struck_off,
            seats,
            counts,
        };
        Some((number, Call::Beat(beat)))
    }

    /// Returns the limiters that were counted.
    pub(super) fn hear(
        &mut self,
        report: RollReport,
        sent_at: Micros,
        now: Micros,
    ) -> Vec<(MemberId, Tally)> {
        self.nodes = report.nodes;
        self.has_left = self.says_farewell && self.is_leaving;
        self.struck_off.0.drain(..std::mem::take(&mut self.struck_off.1));
        if sent_at >= self.count_at && self.stale > 0 {
            let counted = self.stale.min(PAGE);
            (self.stale, self.next_count) = (self.stale - counted, self.next_count + counted);
            self.count_at = now + self.period();
        }
        let changing = std::mem::take(&mut self.changing);
        if self.since.replace(report.since) != Some(report.since) {
            // The store had dropped this node, and its seats with it.
            self.changed.extend(self.seat_of.values().filter(|seat| !changing.contains(seat)));
        } else if report.versions[0] != self.version {
            self.stale = self.seats.len();
        }
        self.version = report.versions[1];
        self.channel.ready_at(match self.stale {
            _ if self.is_leaving || self.says_farewell || !self.changed.is_empty() => now,
            0 => now + self.period(),
            _ => self.count_at.min(now + self.period()),
        });
        self.counting.drain(..).zip(report.tallies).collect()
    }
}
