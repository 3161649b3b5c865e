//! How the verbs of a host's limiter reach the process that leads it, which may be any or none.

use super::board::Board;
use super::messages::{Change, Entry};
use crate::base::digest::Digest;
use crate::limit::state::Taken;
use crate::limit::state::{Unsent, Usage};
use crate::local::journal::{CellId, Kind, Record};
use crate::local::rate_set::RateSet;
use crate::local::rate_table::RateTable;

/// Leaves an adjustment for the leader. A read has it send the key's unsent cost first.
pub(super) fn post(table: &RateTable, key: &[u8], Entry { digest, at, own, change }: Entry) {
    let moment = Usage { at, ..Usage::default() };
    let (kind, cost, usage) = match change {
        Change::Add { cost, .. } => (Kind::Charge, cost, moment),
        Change::Refund(cost) => (Kind::Refund, cost, moment),
        Change::Undo { cost, level } => (Kind::Undo, cost, level),
        Change::Reset => (Kind::Reset, 0, moment),
        _ => (Kind::Send, 0, moment),
    };
    let slot = table.find(key).map_or(u32::MAX, |key| key.slot() as u32);
    let taken = Taken { digest, unsent: Unsent { cost, usage }, own };
    let Some(journal) = table.journal() else { return };
    if journal.post(&Record { kind, slot, taken, made_at: table.clock.now() }).is_none() {
        journal.count_loss();
    }
    table.signals().activity.wake(true);
    table.signals().notify.wake(true);
}

/// The changes to a key that the store had not confirmed at one moment, each with its table.
#[derive(Default)]
pub(super) struct Posted(Vec<(usize, CellId)>);

impl Posted {
    pub(super) fn of(rate_set: &RateSet, digest: Digest) -> Self {
        let journals = rate_set.tables.iter().flat_map(|table| table.journal()).enumerate();
        let cells = journals.flat_map(|(at, it)| it.cells_of(digest).map(move |cell| (at, cell)));
        Self(cells.collect())
    }

    pub(super) fn is_confirmed(&self, rate_set: &RateSet) -> bool {
        let is_pending = |(table, cell): &(usize, CellId)| {
            rate_set.tables[*table].journal().is_some_and(|journal| journal.is_pending(*cell))
        };
        !self.0.iter().any(is_pending)
    }
}

/// Asks the leader to send all the cost that may not wait, or with `is_whole` all. Returns whether it
/// has, whenever that is asked.
pub(super) fn ask_for_flush<'b>(
    board: &'b Board,
    rate_set: &RateSet,
    is_whole: bool,
) -> impl Fn() -> bool + use<'b> {
    let flushes = &board.flushes[usize::from(is_whole)];
    let request = flushes.make();
    rate_set.tables[0].signals().notify.wake_anyway();
    move || flushes.is_met(request)
}
