//! Moving a slot's unsent cost into a host's journal. [`journal`](super::journal) explains the
//! gate, the flag and why this is safe.

use super::journal::{CellId, CellView, ChangeKind, Journal, JournalRecord};
use super::rate_table::{RateTable, TAKEN};
use crate::limit::state::Taken;
use crate::table::slot::Swap;

impl RateTable {
    /// Only a host's table has one.
    pub(crate) fn journal(&self) -> Option<&Journal> {
        self.feed.as_ref()?.journal.as_ref()
    }

    /// loom's atomics cannot be in a region, so a model's journal is on the heap.
    #[cfg(all(test, tidegate_loom))]
    pub(crate) fn add_journal(&mut self) {
        self.feed.as_mut().unwrap().journal = Journal::within(None);
    }

    /// Leads the table from now on, unless a later term does, and ends any take that was under way.
    pub(crate) fn take_over(&self, term: u64) {
        if let Some((found, flag)) = self.journal().and_then(|journal| journal.take_over(term)) {
            self.finish_take(&found, flag, term, true);
        }
    }

    /// [`Self::take`] into a journal cell, which is returned if there was any cost. `None` also if
    /// another process leads by now, or if there is no room.
    pub(crate) fn take_into_journal(
        &self,
        slot: usize,
        term: u64,
    ) -> Option<(Taken, Option<CellId>)> {
        loop {
            let (taken, begun) = self.begin_take(slot)?;
            let Some((found, flag)) = begun else { return Some((taken, None)) };
            if self.finish_take(&found, flag, term, false)? {
                return Some((taken, Some(found.cell)));
            }
        }
    }

    /// Fills in a cell with the slot's unsent cost, if it has any, and returns the slot's flag too.
    pub(crate) fn begin_take(&self, slot: usize) -> Option<(Taken, Option<(CellView, bool)>)> {
        loop {
            let mut entry = self.table.at_dirty(slot)?;
            let (digest, own, now) = (self.digest(slot), self.own_of(&entry), self.clock.now());
            let (state, unsent) =
                self.rule_of(&entry, now).take(entry.state(), self.clock.unix(now));
            let taken = Taken { digest, unsent, own };
            if unsent.cost > 0 || !self.is_bucket() && unsent.usage.extra > 0 {
                let record = JournalRecord {
                    kind: ChangeKind::Take,
                    slot: slot as u32,
                    taken,
                    made_at: now,
                };
                let flag = entry.flags() & TAKEN != 0;
                return Some((taken, Some((self.journal()?.begin_take(record, flag)?, flag))));
            } else if entry.swap(state) == Swap::Done {
                return Some((taken, None));
            }
        }
    }

    /// Moves the cell's cost out of its slot, and posts the cell. False if a refund or a reset has
    /// taken that cost since, and the cell is free again. `None` if another leads by now.
    pub(crate) fn finish_take(
        &self,
        found: &CellView,
        flag: bool,
        term: u64,
        is_named: bool,
    ) -> Option<bool> {
        let (journal, cell) = (self.journal()?, found.cell);
        let has_left = self.move_out(found, flag, term, is_named)?;
        // Once the gate names no cell, no later leader will move this one's cost.
        let is_decided = has_left || journal.pass_gate(term, None);
        (is_decided && journal.end_take(cell, has_left)).then_some(has_left)
    }

    /// Returns whether the cell's cost has left its slot. `is_named` says that the gate has the
    /// cell.
    fn move_out(
        &self,
        CellView { cell, record, .. }: &CellView,
        flag: bool,
        term: u64,
        mut is_named: bool,
    ) -> Option<bool> {
        let (journal, slot) = (self.journal()?, record.slot as usize);
        // Every process must judge by the moment of the take, however late it comes to this.
        let then = record.taken.unsent.usage.at.wrapping_sub(self.clock.unix(0));
        loop {
            let entry = self.table.at(slot).filter(|_| self.digest(slot) == record.taken.digest);
            if !journal.pass_gate(term, Some(*cell)) {
                if !is_named {
                    journal.end_take(*cell, false);
                }
                return None;
            }
            is_named = true;
            // A key that has been evicted has taken its unsent cost with it.
            let Some(mut entry) = entry.filter(|it| (it.flags() & TAKEN != 0) == flag) else {
                return Some(true);
            };
            let rule = self.rule_of(&entry, if self.is_bucket() { record.made_at } else { then });
            let Some(rest) = rule.take_part(entry.state(), record.taken.unsent) else {
                return Some(false);
            };
            if entry.swap_with_flags(rest, entry.flags() ^ TAKEN) == Swap::Done {
                return Some(true);
            }
        }
    }
}
