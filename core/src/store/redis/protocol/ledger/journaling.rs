//! What a ledger does only for a host's table, whose updates are in a journal until the store has
//! them.

use super::state::Ledger;
use crate::base::clock::{Micros, SECOND};
use crate::limit::state::Usage;
use crate::local::journal::{CellView, ChangeKind, Journal, Label};
use crate::store::redis::protocol::backlog::{Backlog, Origin, Update};
use crate::store::redis::protocol::messages::{BatchEntry, Change};
use crate::store::redis::protocol::traffic::Context;

/// An update that another leader has sent, and the store may have applied.
pub(crate) struct InDoubt {
    pub update: Update,
    pub label: Label,
    pub age: Micros,
}

impl Ledger {
    pub(crate) fn lead(&mut self, term: u64) {
        self.term = term;
    }

    pub(super) fn journal(&self) -> Option<&Journal> {
        // Only a host's table has a term, which is quicker to read than the table.
        if self.term == 0 { None } else { self.table.journal() }
    }

    /// Whether another process has taken the table over, and knows it better by now.
    pub(super) fn is_deposed(&self) -> bool {
        self.journal().is_some_and(|journal| !journal.is_led_under(self.term))
    }

    /// Queues what the host's processes have posted. Returns whether there was anything.
    pub(crate) fn adopt_posts(&mut self, backlog: &mut Backlog) -> bool {
        let Some(journal) = self.journal().filter(|it| it.posts() != self.posts) else {
            return false;
        };
        let (posts, found) = (journal.posts(), journal.take_posts());
        self.posts = posts;
        found.iter().filter(|it| it.label.is_none()).for_each(|it| self.adopt(it, backlog));
        true
    }

    /// Queues all that the journal holds and this ledger does not. Returns what must first be
    /// settled with the store.
    pub(crate) fn inherit(&mut self, cx: &mut Context) -> Vec<InDoubt> {
        let (mut in_doubt, now) = (Vec::new(), self.table.clock.now());
        for found in self.journal().map(Journal::all).unwrap_or_default() {
            let Some(label) = found.label else {
                self.adopt(&found, cx.backlog);
                continue;
            };
            let age = now.saturating_sub(found.record.made_at);
            let updates = self.updates_of(&found);
            in_doubt.extend(updates.into_iter().map(|update| InDoubt { update, label, age }));
        }
        in_doubt
    }

    fn adopt(&mut self, found: &CellView, backlog: &mut Backlog) {
        let slot = found.record.slot as usize;
        if found.record.kind == ChangeKind::Send
            && self.table.still_at(slot, found.record.taken.digest).is_some()
        {
            self.send_now(backlog, slot, 0);
        }
        for update in self.updates_of(found) {
            self.queue_adjustment(backlog, update);
        }
    }

    /// The updates in a cell, or none if this ledger already holds the cell.
    fn updates_of(&mut self, CellView { cell, record, .. }: &CellView) -> Vec<Update> {
        if self.cells.contains(cell) {
            return Vec::new();
        }
        let (taken, slot) = (record.taken, record.slot as usize);
        let (cost, usage) = (taken.unsent.cost, taken.unsent.usage);
        if slot < self.table.slots() {
            self.note_arrival(slot);
        }
        let change = match record.kind {
            ChangeKind::Take => {
                let is_bucket = self.table.is_bucket();
                let entries = self.entries(taken, 0).map(|entry| entry.late(is_bucket));
                let origin = Origin::Slot(record.slot);
                return entries.map(|entry| self.wrap(entry, origin, Some(*cell))).collect();
            }
            ChangeKind::Charge => Change::Add { cost, age: 0, undrained: Usage::default() },
            ChangeKind::Refund => Change::Refund(cost),
            ChangeKind::Undo => Change::Undo { cost, level: usage },
            ChangeKind::Reset => Change::Reset,
            ChangeKind::Send => Change::Read,
        };
        let entry = BatchEntry { digest: taken.digest, at: usage.at, own: taken.own, change };
        vec![self.wrap(entry, Origin::Adjustment, Some(*cell))]
    }

    /// Puts the updates of one cell in the batch with this label. False if another leader has the
    /// cell, and they are gone from here.
    pub(crate) fn claim(&mut self, updates: &[Update], label: Label, cx: &mut Context) -> bool {
        let cell = self.journal().zip(updates[0].cell);
        let is_claimed = cell.is_none_or(|(journal, cell)| journal.claim(cell, label));
        if !is_claimed {
            updates.iter().for_each(|update| self.unwrap(update, None));
            // That leader may be gone already, and a scan passes over the cells that this one
            // holds.
            if !self.is_deposed() {
                cx.must_inherit.insert(self.id);
            }
        }
        is_claimed
    }

    /// The store will never apply the batch with this label, so the update may go in another.
    pub(crate) fn unclaim(&self, update: &Update, label: Label) {
        if let Some((journal, cell)) = self.journal().zip(update.cell) {
            journal.post_again(cell, label);
        }
    }

    /// A process that died as it moved a key to another rate has left that key claimed. A live one
    /// holds a claim for under a microsecond.
    pub(super) fn release_old_claims(&mut self, now: Micros) {
        for (slot, _) in self.claims.extract_if(.., |(_, seen_at)| *seen_at + SECOND <= now) {
            self.table.release_claim_at(slot);
        }
    }
}
