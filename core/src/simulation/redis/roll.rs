//! The roll of nodes, as `beat.lua` keeps it, but counted afresh where that keeps tallies.

use std::collections::BTreeMap;

use crate::base::clock::{Micros, SECOND};
use crate::store::redis::protocol::{Beat, Listing, PostId, RollReport, Tally};

pub(in crate::simulation) const ROLL_HORIZON: Micros = 300 * SECOND;

#[derive(Default)]
struct Enrolled {
    expires: Micros,
    since: u64,
    last_beat: u64,
    seats: BTreeMap<usize, Listing>,
}

#[derive(Default)]
pub(super) struct Roll {
    nodes: BTreeMap<u64, Enrolled>,
    version: u64,
    reap_at: Micros,
}

impl Roll {
    pub(super) fn beat(&mut self, id: u64, beat: &Beat, last_post: PostId) -> RollReport {
        let since = beat.number + 65_536 * self.version;
        let node =
            self.nodes.entry(id).or_insert_with(|| Enrolled { since, ..Enrolled::default() });
        let (since, mut own_changes) = (node.since, 0);
        if beat.number > node.last_beat {
            (node.last_beat, node.expires) = (beat.number, beat.now + beat.lifetime);
            for (seat, listing) in &beat.seats {
                own_changes += u64::from(node.seats.remove(seat) != *listing);
                node.seats.extend(listing.clone().map(|listing| (*seat, listing)));
            }
            if beat.leaving {
                own_changes += node.seats.len() as u64;
                self.nodes.remove(&id);
            }
            let gone = beat.struck_off.iter().filter_map(|id| self.nodes.remove(id));
            self.version += own_changes + gone.map(|it| it.seats.len() as u64).sum::<u64>();
            if beat.now >= self.reap_at || self.reap_at > beat.now + 2 * SECOND {
                let credible = beat.now + 1..beat.now + beat.lifetime + ROLL_HORIZON;
                let seats = |nodes: &BTreeMap<_, Enrolled>| {
                    nodes.values().map(|it| it.seats.len() as u64).sum::<u64>()
                };
                let before = seats(&self.nodes);
                self.nodes.retain(|_, node| credible.contains(&node.expires));
                self.version += before - seats(&self.nodes);
                self.reap_at = beat.now + SECOND;
            }
        }
        let tally = |listing: &Listing| {
            let seats = self.nodes.values().flat_map(|node| node.seats.values());
            let named = seats.filter(|seat| seat.name == listing.name);
            let agreeing = named.clone().filter(|seat| *seat == listing).count() as u32;
            Tally { nodes: named.count() as u32, agreeing }
        };
        let (versions, nodes) =
            ([self.version - own_changes, self.version], self.nodes.len() as u32);
        RollReport {
            since,
            versions,
            nodes,
            last_post,
            tallies: beat.counts.iter().map(tally).collect(),
        }
    }
}
