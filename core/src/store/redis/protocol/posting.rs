//! How a process passes its refunds, resets and flushes to the leader of a host's limiter. They go
//! through shared memory, so it does not matter which process leads, or whether any does yet.

use super::host_state::HostState;
use super::messages::{BatchEntry, Change};
use crate::base::digest::Digest;
use crate::limit::state::Taken;
use crate::limit::state::{Unsent, Usage};
use crate::local::journal::{CellId, ChangeKind, JournalRecord};
use crate::local::rate_set::RateSet;
use crate::local::rate_table::RateTable;

/// Leaves an adjustment for the leader. A read has it send the key's unsent cost first.
pub(super) fn post(
    table: &RateTable,
    key: &[u8],
    BatchEntry { digest, at, own, change }: BatchEntry,
) {
    let moment = Usage { at, ..Usage::default() };
    let (kind, cost, usage) = match change {
        Change::Add { cost, .. } => (ChangeKind::Charge, cost, moment),
        Change::Refund(cost) => (ChangeKind::Refund, cost, moment),
        Change::Undo { cost, level } => (ChangeKind::Undo, cost, level),
        Change::Reset => (ChangeKind::Reset, 0, moment),
        _ => (ChangeKind::Send, 0, moment),
    };
    let slot = table.find(key).map_or(u32::MAX, |key| key.slot() as u32);
    let taken = Taken { digest, unsent: Unsent { cost, usage }, own };
    let Some(journal) = table.journal() else { return };
    if journal.post(&JournalRecord { kind, slot, taken, made_at: table.clock.now() }).is_none() {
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

/// Asks the leader to send all the cost that may not wait, or with `is_whole` all cost. Returns a
/// function that tells whether the leader has done so.
pub(super) fn ask_for_flush<'b>(
    host_state: &'b HostState,
    rate_set: &RateSet,
    is_whole: bool,
) -> impl Fn() -> bool + use<'b> {
    let flushes = &host_state.flushes[usize::from(is_whole)];
    let request = flushes.make();
    rate_set.tables[0].signals().notify.wake_anyway();
    move || flushes.is_met(request)
}
