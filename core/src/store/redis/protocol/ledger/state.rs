//! What the node keeps for one table.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::hash::BuildHasherDefault;
use std::sync::Arc;

use super::adjustments::Adjustments;
use super::keys::{Keys, Served};
use super::passes::Passes;
use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::limit::rule::Rule;
use crate::limit::window::Window;
use crate::local::directory::Directory;
use crate::local::exchange::Dirty;
use crate::local::journal::CellId;
use crate::local::rate_table::RateTable;
use crate::store::redis::protocol::config::Config;
use crate::store::redis::protocol::leases::Leases;
use crate::store::redis::protocol::messages::{CounterId, CounterSpec, LedgerId, Notice};
use crate::store::redis::protocol::traffic::SLOTS_PER_POLL;

/// With this many updates outside the table, a refund or a reset fails.
pub(super) const MAX_UPDATES: usize = 65_536;
const SWEEP_STEPS: u64 = 64;

/// How much of a key's cost one of so many nodes may leave waiting.
pub(super) fn allowance(rule: &Rule, nodes: u32) -> u64 {
    rule.capacity() / (10 * u64::from(nodes))
}

/// What a key has been offered in the present stretch of one window.
pub(super) struct Offered {
    pub since: Micros,
    pub cost: u64,
}

/// Running figures, for `stats` and `flush`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub dropped: u64,
    pub overshoot: u64,
    /// Changes that will never reach the store.
    pub losses: u64,
}

pub(crate) struct Ledger {
    pub(super) id: LedgerId,
    pub(super) counter: CounterId,
    pub(super) config: Config,
    pub(super) table: Arc<RateTable>,
    pub(super) leases: Option<Arc<Leases>>,
    pub(super) directory: Directory,
    /// While the directory lacks some new keys, the pass that will have added them.
    pub(super) awaited_pass: Option<u64>,
    /// The notices that may be about those new keys, by the pass that each waits for.
    pub(super) kept_notices: BTreeMap<(u64, Digest), Notice>,
    pub(super) keys: Keys,
    /// How many keys are owed.
    pub(super) owed: usize,
    pub(super) has_lapsed_in_queue: bool,
    pub(super) passes: Passes,
    /// By slot, the reading of the table's clock at which the key's shadow will have drained.
    pub(super) shadows: Vec<Micros>,
    /// Whether any node of the fleet has cost waiting.
    pub(super) cost_waits_somewhere: bool,
    /// By slot, for the keys that have been refused in this outage and have no share.
    pub(super) offered: BTreeMap<usize, Offered>,
    /// The refused keys that this round has read again, of each kind.
    pub(super) rereads: [usize; 2],
    /// By slot, the part of a bucket's unsent cost that has drained while it was held up.
    pub(super) drained: BTreeMap<usize, (Digest, u64)>,
    /// The cost that has just begun to wait: when it was found, its slot and its amount.
    pub(super) newly_waiting: VecDeque<(Micros, usize, u64)>,
    /// The updates that the store has not confirmed, and their cost.
    pub(super) updates: usize,
    pub(super) cost_in_updates: u64,
    pub(super) adjustments: Adjustments,
    /// For a host's table: the term under which this node leads it, how many journal posts the node
    /// has seen, the cells of its updates, and the slots that were found claimed, with when.
    pub(super) term: u64,
    pub(super) posts: u64,
    pub(super) cells: HashSet<CellId, BuildHasherDefault<rapidhash::fast::RapidHasher<'static>>>,
    pub(super) claims: Vec<(usize, Micros)>,
    /// The step that the sweep of lapsed windows has reached.
    pub(super) swept: u64,
    pub(super) totals: Totals,
}

impl Ledger {
    pub(crate) fn new(
        id: LedgerId,
        name: &str,
        table: Arc<RateTable>,
        leases: Option<Arc<Leases>>,
        config: Config,
        now: Micros,
    ) -> Self {
        Self {
            id,
            counter: CounterSpec::of(&table).counter(name),
            config,
            table,
            leases,
            directory: Directory::default(),
            awaited_pass: None,
            kept_notices: BTreeMap::new(),
            keys: Keys::default(),
            owed: 0,
            has_lapsed_in_queue: false,
            passes: Passes::new(now),
            shadows: Vec::new(),
            cost_waits_somewhere: false,
            offered: BTreeMap::new(),
            rereads: [0; 2],
            drained: BTreeMap::new(),
            newly_waiting: VecDeque::new(),
            updates: 0,
            cost_in_updates: 0,
            adjustments: Adjustments::default(),
            term: 0,
            posts: 0,
            cells: HashSet::default(),
            claims: Vec::new(),
            swept: 0,
            totals: Totals::default(),
        }
    }

    pub(crate) fn id(&self) -> LedgerId {
        self.id
    }

    pub(crate) fn counter(&self) -> CounterId {
        self.counter
    }

    pub(crate) fn table(&self) -> &Arc<RateTable> {
        &self.table
    }

    pub(crate) fn adjustments(&self) -> &Adjustments {
        &self.adjustments
    }

    pub(crate) fn totals(&self) -> Totals {
        self.totals
    }

    pub(crate) fn has_room(&self) -> bool {
        self.updates < MAX_UPDATES
    }

    /// Whether the store has all that was collected, but for cost that waits.
    pub(crate) fn is_settled(&self) -> bool {
        self.owed == 0 && self.updates == 0
    }

    pub(crate) fn is_sending(&self) -> bool {
        self.updates > 0
    }

    pub(crate) fn has_waiting_cost(&self) -> bool {
        self.keys.has_waiting()
    }

    /// The cost that the store has not confirmed. Of very many keys that have changed since the
    /// last round, most count as 1.
    pub(crate) fn unsent(&self) -> u64 {
        let (dirty, slots) = (self.table.dirty_slots(Dirty::Changed), self.table.slots());
        let mut unsent = self.cost_in_updates.saturating_add(self.keys.seen());
        self.prefetch(dirty.iter(slots).take(SLOTS_PER_POLL));
        for slot in dirty.iter(slots).take(SLOTS_PER_POLL) {
            unsent = unsent + self.table.unsent_at(slot) - self.keys[slot].seen();
        }
        unsent + dirty.count(slots).saturating_sub(SLOTS_PER_POLL) as u64
    }

    /// Brings all that is kept of these slots into the cache. Keys that changed are scattered, and
    /// in this tight loop their misses overlap.
    pub(crate) fn prefetch(&self, slots: impl Iterator<Item = usize>) {
        for slot in slots {
            self.table.prefetch(slot);
            std::hint::black_box((self.keys[slot], self.shadows.get(slot).copied()));
        }
    }

    /// Forgets the slot's former key, if the slot has a new one.
    pub(super) fn note_arrival(&mut self, slot: usize) {
        if self.directory.add_if_new(&self.table, slot) {
            self.forget_former_key(slot);
        }
    }

    pub(super) fn forget_former_key(&mut self, slot: usize) {
        self.keys.see(slot, 0);
        self.keys[slot].served = Served::default();
        self.keys[slot].note_told(None);
        if let Some(shadow) = self.shadows.get_mut(slot) {
            *shadow = 0;
        }
        self.offered.remove(&slot);
    }

    pub(crate) fn run_maintenance(&mut self, now: Micros) {
        self.release_old_claims(now);
        let table = &self.table;
        if !table.is_bucket() {
            let due = table.clock.now() / table.window() / (Window::SWEEP_WINDOWS / SWEEP_STEPS);
            for step in self.swept.max(due.saturating_sub(SWEEP_STEPS))..due {
                table.sweep((step % SWEEP_STEPS) as usize, SWEEP_STEPS as usize);
            }
            self.swept = due;
        }
    }
}
