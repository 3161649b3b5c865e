//! The changes to a host's table that are on their way to the store. They are in shared memory, so
//! that any process can see each through exactly once, whichever process dies.
//!
//! One process at a time *leads* the table, under a *term* that grows with each takeover. Any
//! process may post a change. The leader takes unsent cost out of slots, and sends both kinds.
//!
//! # States of a cell
//! - *Free*. Whoever sets the cell's bit in `used` may fill it in.
//! - *Taking*: its cost is leaving a slot, or has just left it.
//! - *Posted*: it has yet to be sent.
//! - *Sent*: it is in the batch that its label names, which the store may have applied.
//!
//! Each step is one swap of the cell's state, which also holds its ticket. So of two leaders, one
//! puts a posted cell in a batch and the other finds that it cannot.
//!
//! # Taking
//! The cost must leave the slot and enter the cell together, and those are two words. So the swap
//! that takes the cost also flips a flag in the slot, and the cell says which way the flag was. The
//! `gate` holds the term and names the one cell that is taking. A taker swaps the gate between
//! reading the slot and swapping it, and a new leader swaps the gate before it reads the slot. So a
//! deposed taker has at most one swap left, and the new leader makes the same one itself: the cost
//! leaves once, and the flag says that it has. To defeat that, a taker must stop just before its
//! swap until refunds or resets have brought the slot back to the very same word.
//!
//! A process that dies at any instruction loses at most the one cell that it is filling in or
//! freeing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::base::atomic::{AtomicU64, AtomicU128};
use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::base::region::{AtomicArray, Atomics, Placed, Region};
use crate::limit::quota::Quota;
use crate::limit::state::{Taken, Unsent, Usage};
use crate::table::column::Column;
use crate::table::slot_set::SlotSet;

/// The cells for posts and those for takes. Each post can call for one take, so takes have as many,
/// and enough more for a full batch under every tag. loom makes every atomic anew for each
/// schedule, so there the two share a few.
const MOST_POSTS: usize = 65_536;
const TAKES: Range<usize> = 0..if cfg!(tidegate_loom) { 7 } else { MOST_POSTS + 20_480 };
const POSTS: Range<usize> =
    if cfg!(tidegate_loom) { TAKES } else { TAKES.end..TAKES.end + MOST_POSTS };

const FREE: u128 = 0;
const TAKING: u128 = 1;
const POSTED: u128 = 2;
const SENT: u128 = 3;

/// The highest term. Only damaged memory holds a later one.
pub(crate) const LAST_TERM: u64 = 1 << 62;

const TICKET_BITS: u32 = 27;
const LABEL_SHIFT: u32 = 2 + TICKET_BITS;

/// What a change is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChangeKind {
    /// Cost that was unsent in the slot.
    Take,
    /// Cost for a window that is over.
    Charge,
    Refund,
    Undo,
    Reset,
    /// Asks for the slot's unsent cost to be sent now.
    Send,
}

const KINDS: [ChangeKind; 6] = [
    ChangeKind::Take,
    ChangeKind::Charge,
    ChangeKind::Refund,
    ChangeKind::Undo,
    ChangeKind::Reset,
    ChangeKind::Send,
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct JournalRecord {
    pub kind: ChangeKind,
    pub slot: u32,
    /// The key, its rate and the amounts. For any kind, `usage.at` is the change's time.
    pub taken: Taken,
    /// A reading of the table's clock.
    pub made_at: Micros,
}

/// One use of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CellId {
    pub index: u32,
    /// Grows with each use of any cell, and wraps.
    ticket: u32,
}

/// Names a batch to the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Label {
    /// Below [`Self::SERIES`].
    pub series: u64,
    /// The one tag of its keys, if the store keeps slots apart.
    pub shard: Option<usize>,
    /// Below 2^36.
    pub sequence: u64,
}

impl Label {
    pub(crate) const SERIES: u64 = 1 << 56;

    fn pack(self) -> u128 {
        let shard = self.shard.map_or(64, |tag| tag as u128);
        (u128::from(self.series) << 43 | u128::from(self.sequence) << 7 | shard) << LABEL_SHIFT
    }

    fn unpack(state: u128) -> Self {
        let bits = state >> LABEL_SHIFT;
        let shard = Some(bits as usize % 128).filter(|tag| *tag < 64);
        Self { series: (bits >> 43) as u64, shard, sequence: (bits >> 7) as u64 % (1 << 36) }
    }
}

impl CellId {
    fn state(self, kind: u128) -> u128 {
        u128::from(self.ticket) << 2 | kind
    }

    fn of(index: usize, state: u128) -> Self {
        Self { index: index as u32, ticket: (state >> 2) as u32 % (1 << TICKET_BITS) }
    }
}

#[derive(Default)]
#[repr(C)]
struct Cell {
    state: AtomicU128,
    words: AtomicArray<AtomicU64, 10>,
}

#[derive(Default)]
#[repr(C)]
struct JournalHeader {
    /// The term, above one more than the index of the cell that is taking, above its ticket.
    gate: AtomicU128,
    tickets: AtomicU64,
    /// How many changes have been posted, and how many will never reach the store.
    posts: AtomicU64,
    losses: AtomicU64,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Cell {}
// SAFETY: as above.
unsafe impl Atomics for JournalHeader {}

pub(crate) struct Journal {
    header: Placed<JournalHeader>,
    cells: Column<Cell>,
    used: SlotSet,
    /// The posted cells that the leader may not know of.
    posted: SlotSet,
}

/// A cell that is posted or sent, as it was read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CellView {
    pub cell: CellId,
    pub record: JournalRecord,
    pub label: Option<Label>,
    /// The cell's ticket before it wrapped, by which changes are put in order.
    pub number: u64,
}

fn gate(term: u64, taking: Option<CellId>) -> u128 {
    let taking = taking.map_or(0, |cell| u64::from(cell.index + 1) << 32 | u64::from(cell.ticket));
    u128::from(term) << 64 | u128::from(taking)
}

impl Journal {
    pub(super) fn within(region: Option<&Arc<Region>>) -> Option<Self> {
        let (used, posted) =
            (SlotSet::within(region, POSTS.end)?, SlotSet::within(region, POSTS.end)?);
        let cells = Column::within(region, POSTS.end)?;
        let is_mapped = used.reserve(POSTS.end) && posted.reserve(POSTS.end);
        let header =
            Placed::within(region).filter(|_| is_mapped && cells.map(POSTS.end).is_ok())?;
        Some(Self { header, cells, used, posted })
    }

    pub(crate) fn is_led_under(&self, term: u64) -> bool {
        self.term() == term
    }

    /// The term of the last takeover.
    pub(crate) fn term(&self) -> u64 {
        (self.header.gate.load() >> 64) as u64
    }

    /// A number that changes after each post.
    pub(crate) fn posts(&self) -> u64 {
        self.header.posts.load(Acquire)
    }

    pub(crate) fn losses(&self) -> u64 {
        self.header.losses.load(Acquire)
    }

    /// Call this before freeing the change's cell, so that whoever waits for the cell sees the
    /// loss.
    pub(crate) fn count_loss(&self) {
        self.header.losses.fetch_add(1, AcqRel);
    }

    /// Whether a post would find a cell. Cells are used lowest first, so only the last need be
    /// read.
    pub(crate) fn has_room(&self) -> bool {
        !self.used.contains(POSTS.end - 1)
    }

    fn fill(
        &self,
        cells: Range<usize>,
        record: &JournalRecord,
        kind: u128,
        flag: bool,
    ) -> Option<CellId> {
        let index = self.used.insert_first_absent(cells)?;
        let (cell, number) = (self.cells.get(index)?, self.header.tickets.fetch_add(1, AcqRel) + 1);
        let Taken { digest, unsent: Unsent { cost, usage }, own } = record.taken;
        let [low, high] = [digest.0 as u64, (digest.0 >> 64) as u64];
        let about = u64::from(record.slot) << 32 | u64::from(flag) << 8 | record.kind as u64;
        let (own, Usage { at, count, extra }) = (own.unwrap_or(Quota::NONE).0, usage);
        let words = [low, high, own, cost, at, count, extra, about, record.made_at, number];
        // Release: whoever reads one of these then sees that the cell's last use has ended.
        cell.words.0.iter().zip(words).for_each(|(word, value)| word.store(value, Release));
        let id = CellId::of(index, u128::from(number) << 2);
        cell.state.store(id.state(kind));
        Some(id)
    }

    /// The cell's state, what it holds, and the flag of a take. `None` if it is free or changes
    /// hands.
    fn read(&self, index: usize) -> Option<(u128, CellView, bool)> {
        let cell = self.cells.get(index)?;
        let state = Some(cell.state.load()).filter(|state| state & SENT != FREE)?;
        let [low, high, own, cost, at, count, extra, about, made_at, number] =
            cell.words.0.each_ref().map(|word| word.load(Acquire));
        let (id, after) = (CellId::of(index, state), cell.state.load());
        if after & SENT == FREE || CellId::of(index, after) != id {
            return None;
        }
        let taken = Taken {
            digest: Digest(u128::from(high) << 64 | u128::from(low)),
            unsent: Unsent { cost, usage: Usage { at, count, extra } },
            own: Some(Quota(own)).filter(|quota| *quota != Quota::NONE),
        };
        let kind = *KINDS.get(usize::from(about as u8))?;
        let record = JournalRecord { kind, slot: (about >> 32) as u32, taken, made_at };
        let label = (after & SENT == SENT).then(|| Label::unpack(after));
        Some((after & SENT, CellView { cell: id, record, label, number }, about >> 8 & 1 == 1))
    }

    /// Returns whether the cell had the state.
    fn swap(&self, cell: CellId, from: u128, to: u128) -> bool {
        let found = self.cells.get(cell.index as usize);
        let is_swapped = found.is_some_and(|it| it.state.compare_exchange(from, to).is_ok());
        if is_swapped && to == FREE {
            self.used.remove(cell.index as usize);
        }
        is_swapped
    }

    /// `None` if there is no room.
    pub(crate) fn post(&self, record: &JournalRecord) -> Option<CellId> {
        let cell = self.fill(POSTS, record, POSTED, false)?;
        self.announce(cell);
        Some(cell)
    }

    fn announce(&self, cell: CellId) {
        self.posted.insert_always(cell.index as usize);
        self.header.posts.fetch_add(1, AcqRel);
    }

    fn in_order(&self, cells: impl Iterator<Item = usize>) -> Vec<CellView> {
        let read =
            cells.filter_map(|index| self.read(index)).filter(|(state, ..)| *state != TAKING);
        let mut found: Vec<_> = read.map(|(_, found, _)| found).collect();
        found.sort_unstable_by_key(|found| found.number);
        found
    }

    /// What has been posted since the last call, oldest first.
    pub(crate) fn take_posts(&self) -> Vec<CellView> {
        self.take_posts_up_to(self.header.tickets.load(Acquire))
    }

    fn take_posts_up_to(&self, last_ticket: u64) -> Vec<CellView> {
        let mut cells = Vec::new();
        self.posted.drain(POSTS.end, |index| cells.push(index));
        let mut found = self.in_order(cells.into_iter());
        // A post that came during the drain may follow one that the drain had already passed.
        let during = last_ticket.saturating_add(1)..=self.header.tickets.load(Acquire);
        for late in found.extract_if(.., |it| during.contains(&it.number)) {
            self.announce(late.cell);
        }
        found
    }

    /// All that is posted or sent, oldest first.
    pub(crate) fn all(&self) -> Vec<CellView> {
        self.in_order(self.used.iter(POSTS.end))
    }

    /// The cells that hold a change to this key.
    pub(crate) fn cells_of(&self, digest: Digest) -> impl Iterator<Item = CellId> {
        // Any other take has left its cost in the slot, and never ends if its taker has died.
        let named = self.header.gate.load() << 64 >> 64;
        let may_match = move |index: &usize| {
            self.cells.get(*index).is_some_and(|it| it.words.0[0].load(Acquire) == digest.0 as u64)
        };
        let read = self.used.iter(POSTS.end).filter(may_match).filter_map(|index| self.read(index));
        read.filter(move |(state, found, _)| *state != TAKING || named == gate(0, Some(found.cell)))
            .map(|(_, found, _)| found.cell)
    }

    /// Whether the store has yet to answer the cell's change.
    pub(crate) fn is_pending(&self, cell: CellId) -> bool {
        let state = self.cells.get(cell.index as usize).map_or(FREE, |it| it.state.load());
        state & SENT != FREE && CellId::of(cell.index as usize, state) == cell
    }

    /// Puts a posted cell in a batch. False if another leader has claimed or freed it.
    pub(crate) fn claim(&self, cell: CellId, label: Label) -> bool {
        self.swap(cell, cell.state(POSTED), cell.state(SENT) | label.pack())
    }

    /// Whether the cell is still in this batch.
    pub(crate) fn is_in(&self, cell: CellId, label: Label) -> bool {
        let found = self.cells.get(cell.index as usize);
        found.is_some_and(|it| it.state.load() == cell.state(SENT) | label.pack())
    }

    /// The store has the batch, or never will.
    pub(crate) fn free(&self, cell: CellId, label: Label) {
        self.swap(cell, cell.state(SENT) | label.pack(), FREE);
    }

    /// The store has not applied the batch and never will, so the cell must be sent again.
    pub(crate) fn post_again(&self, cell: CellId, label: Label) {
        if self.swap(cell, cell.state(SENT) | label.pack(), cell.state(POSTED)) {
            self.announce(cell);
        }
    }

    /// Makes this term the leader's, unless a later term leads. Returns any take that was under
    /// way, with its flag.
    pub(super) fn take_over(&self, term: u64) -> Option<(CellView, bool)> {
        let mut seen = self.header.gate.load();
        while !(term..LAST_TERM).contains(&((seen >> 64) as u64))
            && let Err(newer) =
                self.header.gate.compare_exchange(seen, gate(term, None) | seen << 64 >> 64)
        {
            seen = newer;
        }
        let (state, found, flag) = self.read(((seen >> 32) as u32).checked_sub(1)? as usize)?;
        (state == TAKING && found.cell.ticket == seen as u32).then_some((found, flag))
    }

    /// `flag` is the slot's. `None` if there is no room.
    pub(super) fn begin_take(&self, record: JournalRecord, flag: bool) -> Option<CellView> {
        Some(CellView {
            cell: self.fill(TAKES, &record, TAKING, flag)?,
            record,
            label: None,
            number: 0,
        })
    }

    /// Posts the cell if its cost has left the slot, and otherwise frees it. False if another
    /// leader has ended the take.
    pub(super) fn end_take(&self, cell: CellId, has_left: bool) -> bool {
        self.swap(cell, cell.state(TAKING), if has_left { cell.state(POSTED) } else { FREE })
    }

    /// Makes the gate name this cell, or none. False if another process leads by now.
    pub(super) fn pass_gate(&self, term: u64, taking: Option<CellId>) -> bool {
        let seen = self.header.gate.load();
        (seen >> 64) as u64 == term
            && self.header.gate.compare_exchange(seen, gate(term, taking)).is_ok()
    }
}

#[cfg(all(test, not(tidegate_loom)))]
mod tests {
    use super::*;

    fn record(kind: ChangeKind) -> JournalRecord {
        let taken = Taken { digest: Digest(1), unsent: Unsent::default(), own: None };
        JournalRecord { kind, slot: 0, taken, made_at: 0 }
    }

    #[test]
    fn posts_are_taken_in_the_order_in_which_they_were_made() {
        let journal = Journal::within(None).unwrap();
        let numbers = |found: Vec<CellView>| Vec::from_iter(found.iter().map(|it| it.number));
        let [_, second, _] = [(); 3].map(|()| journal.post(&record(ChangeKind::Refund)).unwrap());
        // The last two come during a drain, which has already passed the second's cell.
        journal.posted.remove(second.index as usize);
        assert_eq!(numbers(journal.take_posts_up_to(1)), [1]);
        journal.announce(second);
        assert_eq!(numbers(journal.take_posts()), [2, 3]);
    }
}
