//! The live nodes and their registrations, as `beat.lua` keeps them. This counts afresh where the
//! script keeps running counts.

use std::collections::BTreeMap;

use crate::base::clock::{Micros, SECOND};
use crate::store::redis::protocol::{Beat, MembershipReport, NodeCount, PostId, RateListing};

pub(in crate::simulation) const MEMBERSHIP_HORIZON: Micros = 300 * SECOND;

#[derive(Default)]
struct LiveNode {
    expires: Micros,
    since: u64,
    last_beat: u64,
    registrations: BTreeMap<usize, RateListing>,
}

#[derive(Default)]
pub(super) struct Membership {
    nodes: BTreeMap<u64, LiveNode>,
    version: u64,
    reap_at: Micros,
}

impl Membership {
    pub(super) fn beat(&mut self, id: u64, beat: &Beat, last_post: PostId) -> MembershipReport {
        let since = beat.number + 65_536 * self.version;
        let node =
            self.nodes.entry(id).or_insert_with(|| LiveNode { since, ..LiveNode::default() });
        let (since, mut own_changes) = (node.since, 0);
        if beat.number > node.last_beat {
            (node.last_beat, node.expires) = (beat.number, beat.now + beat.lifetime);
            for (registration, listing) in &beat.registrations {
                own_changes += u64::from(node.registrations.remove(registration) != *listing);
                node.registrations.extend(listing.clone().map(|listing| (*registration, listing)));
            }
            if beat.leaving {
                own_changes += node.registrations.len() as u64;
                self.nodes.remove(&id);
            }
            let gone = beat.dead_nodes.iter().filter_map(|id| self.nodes.remove(id));
            self.version += own_changes + gone.map(|it| it.registrations.len() as u64).sum::<u64>();
            if beat.now >= self.reap_at || self.reap_at > beat.now + 2 * SECOND {
                let credible = beat.now + 1..beat.now + beat.lifetime + MEMBERSHIP_HORIZON;
                let registrations = |nodes: &BTreeMap<_, LiveNode>| {
                    nodes.values().map(|it| it.registrations.len() as u64).sum::<u64>()
                };
                let before = registrations(&self.nodes);
                self.nodes.retain(|_, node| credible.contains(&node.expires));
                self.version += before - registrations(&self.nodes);
                self.reap_at = beat.now + SECOND;
            }
        }
        let node_count = |listing: &RateListing| {
            let registrations = self.nodes.values().flat_map(|node| node.registrations.values());
            let named = registrations.filter(|registration| registration.name == listing.name);
            let agreeing =
                named.clone().filter(|registration| *registration == listing).count() as u32;
            NodeCount { nodes: named.count() as u32, agreeing }
        };
        let (versions, nodes) =
            ([self.version - own_changes, self.version], self.nodes.len() as u32);
        MembershipReport {
            since,
            versions,
            nodes,
            last_post,
            node_counts: beat.counts.iter().map(node_count).collect(),
        }
    }
}
