//! Careful walks of a chain: finding, inserting and unlinking.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::layout::{Slot, Tier};
use super::link::Link;
use super::room::{Owned, Tenant};
use super::{Entry, Table, generation};
use crate::primitives::AtomicU64;

pub(super) enum Walk<'t> {
    Found(Entry<'t>),
    /// The key was not in the chain while its head had this value.
    Absent {
        head: Link,
        /// The link that ended the chain, and where it is.
        end: (&'t AtomicU64, Link),
    },
}

fn swap(cell: &AtomicU64, from: Link, to: Link) -> bool {
    cell.compare_exchange(from.0, to.0, AcqRel, Acquire).is_ok()
}

impl Table {
    pub(crate) fn find(&self, fingerprint: u64) -> Option<Entry<'_>> {
        self.glance(fingerprint).or_else(|| self.locate(fingerprint).map(|(_, entry)| entry))
    }

    pub(super) fn locate(&self, fingerprint: u64) -> Option<(Tier, Entry<'_>)> {
        self.heads.note_open(self.open_tier());
        for &tier in &self.layout.tiers {
            match self.walk(tier.head(fingerprint), Some(fingerprint)) {
                Walk::Found(entry) => return Some((tier, entry)),
                Walk::Absent { head, .. } if head.is_sealed() => {}
                Walk::Absent { .. } => break,
            }
        }
        None
    }

    /// Finds the key, or gives it a slot. `prepare` fills in whatever else is kept for a slot of
    /// that index and returns the first state; no other thread can see the key until it returns.
    #[cold]
    pub(crate) fn insert(
        &self,
        fingerprint: u64,
        tenant: &impl Tenant,
        prepare: impl FnOnce(usize) -> u128,
    ) -> Entry<'_> {
        let (tier, head) = match self.place_for(fingerprint) {
            Ok(place) => place,
            Err(entry) => return entry,
        };
        let Owned { index, generation } = match self.make_room(fingerprint, tenant) {
            Ok(owned) => owned,
            Err(entry) => return entry,
        };
        let (slot, generation) = (&self.slots[index], generation + 1);
        // Release: a reader who sees this also sees that the old generation has ended.
        slot.fingerprint.store(fingerprint, Release);
        let word = prepare(index) | u128::from(generation);
        slot.replace(word);

        let mut place = Ok((tier, head));
        loop {
            let (tier, head) = match place {
                Ok(place) => place,
                Err(winner) => {
                    self.leave_spare(index, generation);
                    return winner;
                }
            };
            let next = Link(slot.next.load(Acquire)).unsealed().pointed_as(head);
            slot.next.store(next.0, Release);
            let new_head = head.pointed_as(Link::to(index, generation));
            if swap(&self.heads[tier.head(fingerprint)], head, new_head) {
                return Entry { slot, index, word };
            }
            place = self.place_for(fingerprint);
        }
    }

    /// The head at which the key belongs, or its entry if it is already there.
    fn place_for(&self, fingerprint: u64) -> Result<(Tier, Link), Entry<'_>> {
        self.heads.note_open(self.open_tier());
        let mut tiers = &self.layout.tiers[..];
        loop {
            let (tier, is_last) = (tiers[0], tiers.len() == 1);
            match self.walk(tier.head(fingerprint), Some(fingerprint)) {
                Walk::Found(entry) => {
                    if tier < self.open_tier() {
                        self.leave_shortcut(fingerprint, entry);
                    }
                    return Err(entry);
                }
                Walk::Absent { head, .. } if is_last => return Ok((tier, head)),
                Walk::Absent { head, .. } if head.is_sealed() => tiers = &tiers[1..],
                Walk::Absent { head, .. } if tier >= self.open_tier() => return Ok((tier, head)),
                Walk::Absent { head, .. } => {
                    swap(&self.heads[tier.head(fingerprint)], head, head.sealed());
                }
            }
        }
    }

    /// Ends the key's chain in the open tier with a link to it, unless another key's is there.
    fn leave_shortcut(&self, fingerprint: u64, entry: Entry) {
        let walked = self.walk(self.open_tier().head(fingerprint), None);
        let Walk::Absent { end: (cell, end), .. } = walked else { return };
        let is_current = |slot: &Slot| generation(slot.word.load()) == end.generation();
        if !self.slots.get(end.index()).is_some_and(is_current) {
            let shortcut = Link::to(entry.index, generation(entry.word)).shortcut();
            swap(cell, end, end.pointed_as(shortcut));
        }
    }

    /// Walks a chain until it finds `wanted`, unlinking each evicted slot on the way.
    pub(super) fn walk(&self, head: usize, wanted: Option<u64>) -> Walk<'_> {
        let head = &self.heads[head];
        'restart: loop {
            let mut first = Link(head.load(Acquire));
            let (mut came_by, mut link) = (head, first);
            // Only damaged shared memory has a chain longer than the table.
            for _ in 0..=self.slots.len() {
                let next_in_chain = self.slots.get(link.index()).filter(|_| !link.is_shortcut());
                let Some(slot) = next_in_chain else { break };
                let fingerprint = slot.fingerprint.load(Acquire);
                let next = Link(slot.next.load(Acquire));
                let word = slot.word.load();
                if came_by.load(Acquire) != link.0 {
                    continue 'restart;
                }
                if generation(word) == link.generation() {
                    if wanted == Some(fingerprint) {
                        return Walk::Found(Entry { slot, index: link.index(), word });
                    }
                    (came_by, link) = (&slot.next, next);
                    continue;
                }
                let past = link.pointed_as(next);
                let sealed = next.is_sealed() || swap(&slot.next, next, next.sealed());
                if !(sealed && swap(came_by, link, past)) {
                    continue 'restart;
                }
                if std::ptr::eq(came_by, head) {
                    first = past;
                }
                link = past;
            }
            return Walk::Absent { head: first, end: (came_by, link) };
        }
    }
}
