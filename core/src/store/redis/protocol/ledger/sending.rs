//! Turning a table's unsent cost, and its adjustments, into updates for the store.

use std::ops::Range;

use super::keys::{EARLY, HOT, OWED, QUEUED, REFUSED, REREAD, REWEIGHED};
use super::state::{Ledger, MAX_UPDATES};
use crate::base::clock::{MILLISECOND, Micros};
use crate::limit::options::OnOutage;
use crate::limit::quota::Quota;
use crate::limit::state::Taken;
use crate::limit::state::{Unsent, Usage};
use crate::local::exchange::Dirty;
use crate::local::journal::{CellId, Label};
use crate::store::redis::protocol::backlog::{Backlog, Origin, Priority, Update};
use crate::store::redis::protocol::messages::{BatchEntry, Change, CounterSpec};
use crate::store::redis::protocol::traffic::Context;

/// What a restore is taken to cost the store, with its record.
const STORE_TIME_PER_RESTORE: Micros = 20;

/// Cost that lapses after this long in the backlog was held up by the store, and counts as dropped.
const LONG_QUEUE: Micros = 100 * MILLISECOND;

/// What has held up a shard's cost.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delay {
    /// Cost that is older than this was delayed by more than batching.
    pub late_after: Micros,
    /// Cost that is older than this met an outage.
    pub outage_after: Micros,
}

/// Which of a table's keys are being restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RestoreSource {
    Checked,
    /// The keys that only other nodes have reported. Every node has them, so this is bulk work.
    Heard,
}

impl Ledger {
    /// Takes a slot that has come out of a queue, and adds its updates to a batch.
    pub(crate) fn take(
        &mut self,
        slot: usize,
        priority: Priority,
        delay: Delay,
        now: Micros,
        batch: &mut Vec<Update>,
    ) {
        let key = &mut self.keys[slot];
        key.clear(match priority {
            Priority::NearLimit => EARLY[0],
            Priority::Urgent => EARLY[1],
            _ => QUEUED,
        });
        if !key.clear(OWED) {
            return;
        }
        self.owed -= 1;
        let (age, seen) = (key.age(now), key.seen());
        let read = if key.has(REFUSED) { Change::Switch } else { Change::Read };
        let rereads = key.clear(REFUSED | REREAD);
        key.clear(HOT | REWEIGHED);
        key.stamp(now);
        let has_waited = self.keys.set_waiting(slot, false);
        let Some((mut taken, cell)) = self.take_unsent(slot) else { return };
        let met_outage = age > delay.outage_after;
        if met_outage && self.table.signals().on_outage == OnOutage::Divide {
            self.undivide(slot, age, &mut taken.unsent);
        }
        let Taken { digest, unsent, own } = taken;
        let has_queued = age > self.config.interval + LONG_QUEUE;
        // Cost that is gone with no window's end since it was seen was refunded, not lost.
        let met_an_end =
            || unsent.usage.at.saturating_sub(age) < self.table.span(own, unsent.usage.at).start;
        if has_queued && !met_outage && !has_waited && !self.table.is_bucket() && met_an_end() {
            let lapsed = seen.saturating_sub(unsent.cost + unsent.usage.extra);
            self.totals.dropped += lapsed;
            self.has_lapsed_in_queue |= lapsed > 0;
        }
        let reads = unsent.cost == 0 && (rereads || unsent.usage.extra > 0);
        let read = reads.then_some(BatchEntry { digest, at: unsent.usage.at, own, change: read });
        let is_late = has_waited || age > delay.late_after;
        // A manual clock can have moved by any amount since the cost was admitted.
        let age = if self.config.follows_store { age } else { self.table.clock.now() };
        for entry in self.entries(taken, age).chain(read) {
            let entry = entry.late(is_late && self.table.is_bucket());
            batch.push(self.wrap(entry, Origin::Slot(slot as u32), cell));
        }
    }

    /// Whether cost that may not wait has lapsed in the backlog since the last call. Such cost
    /// leaves the backlog at once, so the age of what is there would not show that the node is
    /// behind.
    pub(crate) fn take_has_lapsed_in_queue(&mut self) -> bool {
        std::mem::take(&mut self.has_lapsed_in_queue)
    }

    fn take_unsent(&mut self, slot: usize) -> Option<(Taken, Option<CellId>)> {
        self.note_arrival(slot);
        let (seen, drained) = (self.keys.see(slot, 0), self.drained.remove(&slot));
        let table = &*self.table;
        let (mut taken, cell) = match self.journal() {
            None => (table.take(slot)?, None),
            Some(_) => table.take_into_journal(slot, self.term).or_else(|| {
                // The journal is full, or another process leads and must find the cost.
                if table.unsent_at(slot) > 0 {
                    table.set_dirty(Dirty::Changed, slot);
                }
                None
            })?,
        };
        if let Some((_, drained)) = drained.filter(|(digest, _)| *digest == taken.digest) {
            taken.unsent.keep_undrained(taken.unsent.cost.saturating_sub(drained));
        }
        if table.is_bucket() && taken.unsent.cost > seen {
            let table = self.table.clone();
            let rule = table.rule(taken.own, 0);
            self.add_to_shadow(slot, &rule, taken.unsent.cost - seen);
        }
        self.keys[slot].note_told(taken.own);
        Some((taken, cell))
    }

    /// Lets notices and restores reach a key that a check is asking the store about.
    pub(crate) fn note_asked(&mut self, slot: usize, own: Option<Quota>) {
        self.note_arrival(slot);
        self.keys[slot].note_told(own);
    }

    /// Under `divide` an admission took the room of one from every node, so a bucket's use
    /// overstates its late cost. Cost from before the outage was noticed took only its own room,
    /// so what cannot have drained in the time stays.
    fn undivide(&self, slot: usize, age: Micros, unsent: &mut Unsent) {
        let table = &self.table;
        let Some(key) = table.at(slot).filter(|_| table.is_bucket()) else { return };
        let (rule, state) = key.view(table.clock.now());
        let drained = u128::from(age) * u128::from(rule.limit()) / u128::from(table.window());
        let least = u128::from(unsent.cost).saturating_sub(drained) as u64;
        let count = least.max(rule.used(state) / u64::from(table.signals().nodes()));
        unsent.keep_undrained(count);
    }

    /// The entries that carry this unsent cost: the previous window's first.
    pub(super) fn entries(
        &self,
        taken: Taken,
        age: Micros,
    ) -> impl Iterator<Item = BatchEntry> + use<> {
        let Taken { digest, unsent: Unsent { cost, usage }, own } = taken;
        let add = |at, cost, undrained| BatchEntry {
            digest,
            at,
            own,
            change: Change::Add { cost, age, undrained },
        };
        let earlier = (!self.table.is_bucket() && usage.extra > 0).then(|| {
            let before = self.table.span(own, usage.at).start.saturating_sub(1);
            add(before, usage.extra, Usage::default())
        });
        earlier.into_iter().chain((cost > 0).then(|| add(usage.at, cost, usage)))
    }

    /// Every update must come back to [`Self::unwrap`] or [`Self::lose`].
    pub(super) fn wrap(
        &mut self,
        entry: BatchEntry,
        origin: Origin,
        cell: Option<CellId>,
    ) -> Update {
        if let Some(cell) = cell {
            self.cells.insert(cell);
        }
        self.updates += 1;
        // A damaged journal can hold any cost.
        self.cost_in_updates = self.cost_in_updates.wrapping_add(entry.change.cost());
        if !matches!(origin, Origin::Slot(_)) {
            self.adjustments.add(&entry, CounterSpec::of(&self.table).span(entry.own, entry.at));
        }
        Update { ledger: self.id, entry, origin, cell }
    }

    /// `label` is that of the batch in which the update has come to its end, if it has.
    pub(crate) fn unwrap(&mut self, update: &Update, label: Option<Label>) {
        if let Some((journal, cell)) = self.table.journal().zip(update.cell) {
            self.cells.remove(&cell);
            if let Some(label) = label {
                journal.free(cell, label);
            }
        }
        self.updates -= 1;
        self.cost_in_updates = self.cost_in_updates.wrapping_sub(update.entry.change.cost());
        if !matches!(update.origin, Origin::Slot(_)) {
            self.adjustments.settle(&update.entry);
        }
    }

    /// The update will never reach the store.
    pub(crate) fn lose(&mut self, update: &Update, label: Label) {
        match self.journal() {
            _ if !update.entry.change.changes_count() => {}
            Some(journal) => journal.count_loss(),
            None => self.totals.losses += 1,
        }
        self.totals.dropped += update.entry.change.cost();
        self.unwrap(update, Some(label));
    }

    pub(crate) fn adjust(&mut self, backlog: &mut Backlog, entry: BatchEntry) {
        let update = self.wrap(entry, Origin::Adjustment, None);
        self.queue_adjustment(backlog, update);
    }

    pub(super) fn queue_adjustment(&mut self, backlog: &mut Backlog, update: Update) {
        let BatchEntry { digest, change, .. } = update.entry;
        if change == Change::Reset
            && let Some(key) = self.directory.find(&self.table, digest)
        {
            self.drained.remove(&key.slot());
        }
        // Only an eventual limiter's refund has nobody waiting for it.
        let can_wait =
            !self.config.checks_wait && matches!(change, Change::Refund(_) | Change::Undo { .. });
        backlog.push_adjustment(update, !can_wait);
    }

    /// Sends a slot's unsent cost as an adjustment, less what the store may have been charged.
    pub(crate) fn send_now(&mut self, backlog: &mut Backlog, slot: usize, less: u64) {
        let has_waited = self.keys.is_waiting(slot);
        self.keys.set_waiting(slot, has_waited && self.keys[slot].has(OWED));
        let Some((mut taken, cell)) = self.take_unsent(slot) else { return };
        let unsent = &mut taken.unsent;
        unsent.cost = unsent.cost.saturating_sub(less);
        if self.table.is_bucket() {
            unsent.keep_undrained(unsent.cost);
        }
        for entry in self.entries(taken, 0) {
            let entry = entry.late(has_waited && self.table.is_bucket());
            let update = self.wrap(entry, Origin::Adjustment, cell);
            self.queue_adjustment(backlog, update);
        }
    }

    /// How many slots [`Self::restore`] has to go through.
    pub(crate) fn slots_of(&self, keys: RestoreSource) -> usize {
        match keys {
            RestoreSource::Checked => self.table.slots(),
            RestoreSource::Heard => self.table.remote_slots(),
        }
    }

    /// Restores the keys in these slots that are near their limit, for tags whose server has lost
    /// its data. Returns the first slot that has to wait for room or for a turn.
    pub(crate) fn restore(
        &mut self,
        keys: RestoreSource,
        slots: Range<usize>,
        tags: u64,
        cx: &mut Context,
    ) -> usize {
        let (table, now) = (self.table.clone(), self.table.clock.now());
        for slot in slots.clone() {
            let is_turn = keys == RestoreSource::Checked || cx.traffic.turns.may_work(cx.now);
            if self.updates >= MAX_UPDATES / 2 || !is_turn {
                return slot;
            }
            let found = match keys {
                RestoreSource::Checked => {
                    table.at(slot).map(|key| (table.digest(slot), key.own(), key))
                }
                RestoreSource::Heard => table.remote_at(slot),
            };
            let Some((digest, own, key)) = found else { continue };
            if tags >> digest.tag() & 1 == 0 || self.adjustments.has_any(digest) {
                continue;
            }
            let (rule, state) = key.view(now);
            let usage = rule.sent_usage(state, table.clock.unix(now));
            let is_near = rule.used(state) * 2 >= table.rule(own, now).capacity();
            if is_near && usage.count | usage.extra != 0 {
                let entry =
                    BatchEntry { digest, at: usage.at, own, change: Change::Restore(usage) };
                let origin = match keys {
                    RestoreSource::Checked => Origin::Adjustment,
                    RestoreSource::Heard => {
                        cx.traffic.turns.spend(STORE_TIME_PER_RESTORE);
                        Origin::Relayed
                    }
                };
                cx.backlog.push_adjustment(self.wrap(entry, origin, None), true);
            }
        }
        slots.end
    }
}
