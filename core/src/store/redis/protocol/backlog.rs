//! What a syncer's limiters owe the store, queued by tag and by priority.
//!
//! Unsent cost stays in its table until a batch is built, so most of what is queued is slot
//! numbers, each at most once, and an outage of any length needs no more room than the tables.

use std::collections::VecDeque;

use super::messages::{Entry, LedgerId};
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

#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub ledger: LedgerId,
    pub index: u32,
}

/// A change that has left its table, and that the store has not confirmed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Update {
    pub ledger: LedgerId,
    pub entry: Entry,
    pub origin: Origin,
    /// In a host's journal. The updates of one cell are next to each other, and go in one batch.
    pub cell: Option<CellId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The unsent cost of this slot, or a read of its key.
    Slot(u32),
    Adjustment,
    /// A restore of what the fleet told this node, which the fleet need not hear again.
    Hearsay,
}

#[derive(Debug, Default)]
struct Queues {
    adjustments: VecDeque<(Update, Round)>,
    hurried: [VecDeque<Slot>; 2],
    regular: VecDeque<(Slot, Round)>,
}

pub(super) struct Backlog {
    by_tag: Vec<Queues>,
    /// For each [`Priority`], a bit for each tag that has something in that queue.
    occupied: [u64; 4],
    /// The tags with a hurried key that this node is asked about often.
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

    pub(super) fn push(&mut self, slot: Slot, tag: usize) {
        let round = self.round;
        self.queues(tag, Priority::Regular).regular.push_back((slot, round));
        self.awaited = round;
    }

    /// Lets a queued slot go before its round ends.
    pub(super) fn hurry(&mut self, slot: Slot, tag: usize, priority: Priority) {
        self.queues(tag, priority).hurried[usize::from(priority == Priority::Urgent)]
            .push_back(slot);
    }

    pub(super) fn note_hot_key(&mut self, tag: usize) {
        self.hot |= 1 << tag;
    }

    pub(super) fn push_adjustment(&mut self, update: Update, is_due: bool) {
        self.push_update(update, self.round - u64::from(is_due));
    }

    /// Queues it as if in this round.
    pub(super) fn push_update(&mut self, update: Update, round: Round) {
        self.awaited = self.awaited.max(round);
        let queue = &mut self.queues(update.entry.digest.tag(), Priority::Adjustment).adjustments;
        // They go in order, so those ahead of this one are due when it is.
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

    /// A regular slot comes out only once it is due.
    pub(super) fn pop_slot(&mut self, tag: usize, priority: Priority) -> Option<Slot> {
        let Queues { hurried, regular, .. } = &mut self.by_tag[tag];
        let (popped, is_empty) = if priority == Priority::Regular {
            let is_due = regular.front().is_some_and(|(_, round)| *round < self.round);
            let popped = if is_due { regular.pop_front().map(|(slot, _)| slot) } else { None };
            (popped, regular.is_empty())
        } else {
            let queue = &mut hurried[usize::from(priority == Priority::Urgent)];
            (queue.pop_front(), queue.is_empty())
        };
        if is_empty {
            self.occupied[priority as usize] &= !(1 << tag);
        }
        if is_empty && hurried.iter().all(VecDeque::is_empty) {
            self.hot &= !(1 << tag);
        }
        // A flood leaves long queues behind. One that only shrank would pin the heap where it lies.
        if regular.is_empty() && regular.capacity() > 256 {
            *regular = VecDeque::new();
            hurried.iter_mut().for_each(VecDeque::shrink_to_fit);
        }
        popped
    }

    /// The earliest round that still has something queued under these tags, or else the present one.
    pub(super) fn oldest_round(&self, tags: u64) -> Round {
        let slots = ones(tags & self.tags_with(Priority::Regular))
            .filter_map(|tag| Some(self.by_tag[tag].regular.front()?.1));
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

    /// Drops what a limiter that has gone left behind, which in an outage no batch would take.
    pub(super) fn forget(&mut self, is_gone: impl Fn(LedgerId) -> bool) {
        for (tag, Queues { adjustments, hurried, regular }) in self.by_tag.iter_mut().enumerate() {
            adjustments.retain(|(update, _)| !is_gone(update.ledger));
            hurried.iter_mut().for_each(|queue| queue.retain(|slot| !is_gone(slot.ledger)));
            regular.retain(|(slot, _)| !is_gone(slot.ledger));
            let lengths = [adjustments.len(), hurried[0].len(), hurried[1].len(), regular.len()];
            for (occupied, length) in self.occupied.iter_mut().zip(lengths) {
                *occupied &= !(u64::from(length == 0) << tag);
            }
        }
    }
}
