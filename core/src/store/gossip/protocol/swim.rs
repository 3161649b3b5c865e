//! Who is alive: foca's SWIM, on the node's time and through its signed packets.

use std::collections::{BTreeMap, BTreeSet};
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use foca::{Foca, Member, NoCustomBroadcast, Notification, PostcardCodec, Timer};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use serde::{Deserialize, Serialize};

use super::transport::{MAX_PEERS, SESSION_TIMEOUT, Transport};
use super::wire::{Message, NodeId, ROOM};
use crate::base::clock::{Micros, micros};

/// A node's identity in SWIM. It has no address, since a node that listens on every interface does
/// not know its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SwimId {
    node: NodeId,
    /// Raised to come back after being declared down.
    life: u32,
}

impl foca::Identity for SwimId {
    type Addr = NodeId;

    fn renew(&self) -> Option<Self> {
        Some(Self { life: self.life.checked_add(1)?, ..*self })
    }

    fn addr(&self) -> NodeId {
        self.node
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        self.life > other.life
    }
}

type Protocol = Foca<SwimId, PostcardCodec, Xoshiro256PlusPlus, NoCustomBroadcast>;

#[derive(Default)]
struct SwimTimers {
    /// By time, then by order of arrival.
    due: BTreeMap<(Micros, u64), Timer<SwimId>>,
    submitted: u64,
    changed: bool,
}

struct Effects<'a>(&'a mut SwimTimers, &'a mut Transport);

impl foca::Runtime<SwimId> for Effects<'_> {
    fn notify(&mut self, _: Notification<'_, SwimId>) {
        self.0.changed = true;
    }

    fn send_to(&mut self, to: SwimId, data: &[u8]) {
        self.1.send(to.node, &Message::Swim(data.to_vec()));
    }

    fn submit_after(&mut self, timer: Timer<SwimId>, after: Duration) {
        self.0.submitted += 1;
        self.0.due.insert((self.1.now + micros(after), self.0.submitted), timer);
    }
}

pub(super) struct Swim {
    foca: Protocol,
    timers: SwimTimers,
}

impl Swim {
    pub fn new(node: NodeId, seed: u64) -> Self {
        let config = foca::Config {
            max_packet_size: const { NonZeroUsize::new(ROOM).unwrap() },
            remove_down_after: Some(Duration::from_micros(SESSION_TIMEOUT)),
            // The fleet calls on lost peers itself, since it has their addresses.
            periodic_announce_to_down_members: None,
            ..foca::Config::new_lan(const { NonZeroU32::new(32).unwrap() })
        };
        let (identity, rng) = (SwimId { node, life: 0 }, SeedableRng::seed_from_u64(seed));
        Self {
            foca: Foca::new(identity, config, rng, PostcardCodec),
            timers: SwimTimers::default(),
        }
    }

    // foca's errors are about one packet or one late timer, and it carries on after each.

    pub fn handle_data(&mut self, data: &[u8], transport: &mut Transport) {
        if self.foca.iter_membership_state().len() < 8 * MAX_PEERS {
            let _ = self.foca.handle_data(data, Effects(&mut self.timers, transport));
        }
    }

    pub fn handle_timeout(&mut self, transport: &mut Transport) {
        while let Some(due) =
            self.timers.due.first_entry().filter(|due| due.key().0 <= transport.now)
        {
            let timer = due.remove();
            let _ = self.foca.handle_timer(timer, Effects(&mut self.timers, transport));
        }
    }

    pub fn announce(&mut self, node: NodeId, transport: &mut Transport) {
        let _ = self.foca.announce(SwimId { node, life: 0 }, Effects(&mut self.timers, transport));
    }

    /// For a node that is known to be gone, with no need to probe it.
    pub fn declare_down(&mut self, node: NodeId, transport: &mut Transport) {
        let known = self.foca.iter_members().map(|member| *member.id()).find(|id| id.node == node);
        let down = Member::down(known.unwrap_or(SwimId { node, life: 0 }));
        let _ =
            self.foca.apply_many([down].into_iter(), true, Effects(&mut self.timers, transport));
    }

    pub fn poll_timeout(&self) -> Micros {
        self.timers.due.first_key_value().map_or(Micros::MAX, |((due, _), _)| *due)
    }

    /// The other live nodes, if they may have changed since the last call.
    pub fn poll_members(&mut self) -> Option<BTreeSet<NodeId>> {
        if !std::mem::take(&mut self.timers.changed) {
            return None;
        }
        Some(self.foca.iter_members().map(|member| member.id().node).collect())
    }
}
