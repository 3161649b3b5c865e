//! What a syncer's limiters owe the store, queued by tag and by priority.
//!
//! Unsent cost stays in its table until a batch is built, so most of what is queued is slot
//! numbers, each at most once, and an outage of any length needs no more room than the tables.

use std::collections::VecDeque;

use super::messages::{BatchEntry, LedgerId};
use crate::base::bits::ones;
use crate::base::digest::TAGS;
use crate::local::journal::CellId;

/// Rounds number the flushes. Whatever was queued in an earlier round is due.
pub(super) type Round = u64;

/// A tag's queues, in the order in which a batch takes from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Priority {
    /// Refunds, resets and the like, which came before the cost that is still in the table.
    Adjustment,
    /// An urgent key that has used half of its limit.
    NearLimit,
    Urgent,
    /// Every owed key, once its round has ended.
    Regular,
}

/// A slot of one table, whose unsent cost is taken when a batch is built.
#[derive(Clone, Copy, Debug)]
pub(super) struct QueuedSlot {
    pub ledger: LedgerId,
    pub index: u32,
}

/// A change that has left its table, and that the store has not confirmed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Update {
    pub ledger: LedgerId,
    pub entry: BatchEntry,
    pub origin: Origin,
    /// The update's cell in a host's journal. One cell's updates are adjacent, and go in one batch.
    pub cell: Option<CellId>,
}

impl Update {
    pub(super) fn slot(&self) -> Option<usize> {
        match self.origin {
            Origin::Slot(slot) => Some(slot as usize),
            Origin::Adjustment | Origin::Relayed => None,
        }
    }
}

/// Where an update came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The unsent cost of this slot, or a read of its key.
    Slot(u32),
    Adjustment,
    /// A restore of a count that other nodes reported, so the fleet needs no notice of it.
    Relayed,
}

#[derive(Debug, Default)]
struct Queues {
    adjustments: VecDeque<(Update, Round)>,
    early: [VecDeque<QueuedSlot>; 2],
    regular: SlotQueue,
}

/// Slots in order, each with its round. A pass queues many slots of one table in one round, so they
/// are kept in runs, at four bytes a slot.
#[derive(Debug, Default)]
struct SlotQueue {
    runs: VecDeque<SlotRun>,
    indexes: VecDeque<u32>,
}

#[derive(Clone, Copy, Debug)]
struct SlotRun {
    ledger: LedgerId,
    round: Round,
    length: usize,
}

impl SlotQueue {
    fn push(&mut self, QueuedSlot { ledger, index }: QueuedSlot, round: Round) {
        match self.runs.back_mut() {
            Some(last) if (last.ledger, last.round) == (ledger, round) => last.length += 1,
            _ => self.runs.push_back(SlotRun { ledger, round, length: 1 }),
        }
        self.indexes.push_back(index);
    }

    /// The first slot, if it was queued before this round.
    fn pop_before(&mut self, round: Round) -> Option<QueuedSlot> {
        let run = self.runs.front_mut().filter(|run| run.round < round)?;
        let slot = QueuedSlot { ledger: run.ledger, index: self.indexes.pop_front()? };
        run.length -= 1;
        if run.length == 0 {
            self.runs.pop_front();
        }
        Some(slot)
    }

    fn forget(&mut self, is_gone: impl Fn(LedgerId) -> bool) {
        let mut ledgers =
            self.runs.iter().flat_map(|run| std::iter::repeat_n(run.ledger, run.length));
        self.indexes.retain(|_| ledgers.next().is_some_and(|ledger| !is_gone(ledger)));
        self.runs.retain(|run| !is_gone(run.ledger));
    }

    fn len(&self) -> usize {
        self.indexes.len()
    }
}

pub(super) struct Backlog {
    by_tag: Vec<Queues>,
    /// For each [`Priority`], a bit for each tag that has something in that queue.
    occupied: [u64; 4],
    /// The tags that have a key queued for an early send which this node checks often.
    hot: u64,
    round: Round,
    /// The last round in which something was queued that is not due until that round ends.
    awaited: Round,
}

impl Backlog {
    pub(super) fn new() -> Self {
        let by_tag = (0..TAGS).map(|_| Queues::default()).collect();
        Self { by_tag, occupied: [0; 4], hot: 0, round: 1, awaited: 0 }
    }

    pub(super) fn round(&self) -> Round {
        self.round
    }

    /// Makes all that is queued due.
    pub(super) fn end_round(&mut self) {
        self.round += 1;
    }

    pub(super) fn awaits_round(&self) -> bool {
        self.awaited == self.round
    }

    fn queues(&mut self, tag: usize, priority: Priority) -> &mut Queues {
        self.occupied[priority as usize] |= 1 << tag;
        &mut self.by_tag[tag]
    }

    pub(super) fn push(&mut self, slot: QueuedSlot, tag: usize) {
        let round = self.round;
        self.queues(tag, Priority::Regular).regular.push(slot, round);
        self.awaited = round;
    }

    /// Queues a slot for an early send, before its round ends.
    pub(super) fn queue_early(&mut self, slot: QueuedSlot, tag: usize, priority: Priority) {
        self.queues(tag, priority).early[usize::from(priority == Priority::Urgent)].push_back(slot);
    }

    pub(super) fn note_hot_key(&mut self, tag: usize) {
        self.hot |= 1 << tag;
    }

    pub(super) fn push_adjustment(&mut self, update: Update, is_due: bool) {
        self.push_update(update, self.round - u64::from(is_due));
    }

    /// Queues an update as if it had come in this round.
    pub(super) fn push_update(&mut self, update: Update, round: Round) {
        self.awaited = self.awaited.max(round);
        let queue = &mut self.queues(update.entry.digest.tag(), Priority::Adjustment).adjustments;
        // Adjustments go in order, so those ahead of this one become due when it does.
        for (_, ahead) in queue.iter_mut().rev().take_while(|(_, ahead)| *ahead > round) {
            *ahead = round;
        }
        queue.push_back((update, round));
    }

    /// Takes back a batch that the store did not apply. It goes again before all else.
    pub(super) fn put_back(&mut self, updates: Vec<Update>) {
        for update in updates.into_iter().rev() {
            let queues = self.queues(update.entry.digest.tag(), Priority::Adjustment);
            queues.adjustments.push_front((update, 0));
        }
    }

    /// The tags that have something in this queue, due or not.
    pub(super) fn tags_with(&self, priority: Priority) -> u64 {
        self.occupied[priority as usize]
    }

    pub(super) fn has_hot_key(&self, tags: u64) -> bool {
        self.hot & tags & (self.tags_with(Priority::NearLimit) | self.tags_with(Priority::Urgent))
            != 0
    }

    /// Whether the tag's next adjustment must go with this one.
    pub(super) fn continues(&self, tag: usize, last: &Update) -> bool {
        let next = self.by_tag[tag].adjustments.front();
        next.is_some_and(|(next, _)| {
            next.cell.is_some() && (next.ledger, next.cell) == (last.ledger, last.cell)
        })
    }

    pub(super) fn pop_adjustment(&mut self, tag: usize) -> Option<Update> {
        let queue = &mut self.by_tag[tag].adjustments;
        let popped = queue.pop_front().map(|(update, _)| update);
        if queue.is_empty() {
            queue.shrink_to(4);
            self.occupied[Priority::Adjustment as usize] &= !(1 << tag);
        }
        popped
    }

    /// The slots that are next in a tag's regular queue, as far as they are of one table and are
    /// due.
    pub(super) fn upcoming(&self, tag: usize) -> Option<(LedgerId, impl Iterator<Item = usize>)> {
        let SlotQueue { runs, indexes } = &self.by_tag[tag].regular;
        let run = runs.front().filter(|run| run.round < self.round)?;
        Some((run.ledger, indexes.iter().take(run.length).map(|index| *index as usize)))
    }

    /// A regular slot comes out only once it is due.
    pub(super) fn pop_slot(&mut self, tag: usize, priority: Priority) -> Option<QueuedSlot> {
        let Queues { early, regular, .. } = &mut self.by_tag[tag];
        let (popped, is_empty) = if priority == Priority::Regular {
            (regular.pop_before(self.round), regular.len() == 0)
        } else {
            let queue = &mut early[usize::from(priority == Priority::Urgent)];
            (queue.pop_front(), queue.is_empty())
        };
        if is_empty {
            self.occupied[priority as usize] &= !(1 << tag);
        }
        if is_empty && early.iter().all(VecDeque::is_empty) {
            self.hot &= !(1 << tag);
        }
        // A flood leaves long queues behind. Replace the queue, since shrinking it in place would
        // keep the heap from being returned.
        if regular.len() == 0 && regular.indexes.capacity() > 256 {
            *regular = SlotQueue::default();
            early.iter_mut().for_each(VecDeque::shrink_to_fit);
        }
        popped
    }

    /// The earliest round that still has something queued under these tags, or else the present
    /// one.
    pub(super) fn oldest_round(&self, tags: u64) -> Round {
        let slots = ones(tags & self.tags_with(Priority::Regular))
            .filter_map(|tag| Some(self.by_tag[tag].regular.runs.front()?.round));
        let adjustments = ones(tags & self.tags_with(Priority::Adjustment))
            .filter_map(|tag| Some(self.by_tag[tag].adjustments.front()?.1));
        slots.chain(adjustments).fold(self.round, Round::min)
    }

    /// How many updates these tags owe, at most.
    pub(super) fn len(&self, tags: u64) -> usize {
        let occupied = self.tags_with(Priority::Regular) | self.tags_with(Priority::Adjustment);
        let each = ones(tags & occupied).map(|tag| &self.by_tag[tag]);
        each.map(|queues| queues.regular.len() + queues.adjustments.len()).sum()
    }

    /// Drops what closed limiters left queued. In an outage no batch would remove it.
    pub(super) fn forget(&mut self, is_gone: impl Fn(LedgerId) -> bool) {
        for (tag, Queues { adjustments, early, regular }) in self.by_tag.iter_mut().enumerate() {
            adjustments.retain(|(update, _)| !is_gone(update.ledger));
            early.iter_mut().for_each(|queue| queue.retain(|slot| !is_gone(slot.ledger)));
            regular.forget(&is_gone);
            let lengths = [adjustments.len(), early[0].len(), early[1].len(), regular.len()];
            for (occupied, length) in self.occupied.iter_mut().zip(lengths) {
                *occupied &= !(u64::from(length == 0) << tag);
            }
        }
    }
}
