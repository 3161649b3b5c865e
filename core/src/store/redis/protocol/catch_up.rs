//! Reading the store's records of the keys that are near their limit, for a limiter that is new or
//! has missed notices.
//!
//! Each tag has two pages of records. Those of used-up keys are read first. A call reads a bounded
//! number of records and returns a cursor, so a call that fails loses only its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::channel::{Channel, PagedCalls};
use super::messages::{LedgerId, MemberId, Pages};
use super::traffic::Turns;
use crate::base::clock::Micros;
use crate::base::digest::TAGS;

/// What reading a record is taken to cost the store.
const STORE_TIME_PER_RECORD: Micros = 2;

/// What is left to read of one table's records under some tags.
#[derive(Clone, Debug)]
pub(super) struct Read {
    pub ledger: LedgerId,
    pub pages: Pages,
}

#[derive(Default)]
pub(super) struct CatchUp {
    /// Three queues: reads that have not begun, reads among used-up keys, and the rest. Most of the
    /// first kind take one call, so only those run concurrently.
    waiting: [VecDeque<Read>; 3],
    calls: PagedCalls<Read>,
    /// How many reads each limiter has waiting or out.
    left: BTreeMap<MemberId, usize>,
    /// The tables that missed notices while they were being read. They are read again afterwards,
    /// since a read that kept restarting might never finish.
    again: BTreeSet<LedgerId>,
}

impl CatchUp {
    pub(super) fn backoff(&mut self) -> &mut Channel {
        &mut self.calls.backoff
    }

    pub(super) fn is_done(&self, member: MemberId) -> bool {
        !self.left.contains_key(&member)
    }

    /// Reads all the records of one limiter's tables.
    pub(super) fn begin(&mut self, ledgers: &[LedgerId]) {
        if ledgers.iter().any(|ledger| !self.is_done(ledger.member)) {
            return self.again.extend(ledgers);
        }
        for &ledger in ledgers {
            self.push(Read { ledger, pages: Pages::of(0..TAGS) });
        }
    }

    /// Drops the reads of a limiter that has gone.
    pub(super) fn forget(&mut self, member: MemberId) {
        if self.left.remove(&member).is_some() {
            self.again.retain(|ledger| ledger.member != member);
            self.calls.out.retain(|_, read| read.ledger.member != member);
            for reads in &mut self.waiting {
                reads.retain(|read| read.ledger.member != member);
            }
        }
    }

    fn push(&mut self, read: Read) {
        *self.left.entry(read.ledger.member).or_default() += 1;
        self.requeue(read);
    }

    fn requeue(&mut self, read: Read) {
        let has_begun = read.pages.has_begun();
        let queue = usize::from(has_begun) + usize::from(read.pages.has_read_used_up_keys());
        self.waiting[queue].push_back(read);
    }

    /// The next read to make. Its attempt number must come back to [`Self::settle`].
    pub(super) fn poll(
        &mut self,
        turns: &Turns,
        is_sharded: bool,
        now: Micros,
    ) -> Option<(u64, Read)> {
        if self.calls.next_ready()? > now || !turns.may_work(now) {
            return None;
        }
        let queues = if self.calls.out.values().any(|read| read.pages.has_begun()) { 1 } else { 3 };
        let mut read = self.waiting[..queues].iter_mut().find_map(VecDeque::pop_front)?;
        let tags = read.pages.tags.clone();
        if is_sharded && tags.len() > 1 {
            self.push(Read { pages: Pages::of(tags.start + 1..tags.end), ..read });
            read.pages = Pages::of(tags.start..tags.start + 1);
        }
        Some((self.calls.send(read.clone()), read))
    }

    /// Ends an attempt, which read so many records and left these pages, or failed. Returns the
    /// limiter that made it.
    pub(super) fn settle(
        &mut self,
        attempt: u64,
        progress: Option<(usize, Pages)>,
        turns: &mut Turns,
    ) -> Option<MemberId> {
        let mut read = self.calls.out.remove(&attempt)?;
        let member = read.ledger.member;
        if let Some((records, rest)) = progress {
            turns.spend(records as u64 * STORE_TIME_PER_RECORD);
            read.pages = rest;
        }
        if !read.pages.is_empty() {
            self.requeue(read);
        } else if let Some(left @ 2..) = self.left.remove(&member) {
            self.left.insert(member, left - 1);
        } else {
            let again: Vec<_> =
                self.again.iter().filter(|it| it.member == member).copied().collect();
            self.again.retain(|ledger| ledger.member != member);
            self.begin(&again);
        }
        Some(member)
    }

    /// Requeues a read, to be made one tag at a time. False if it covered only one tag.
    pub(super) fn split(&mut self, attempt: u64) -> bool {
        let is_wide = self.calls.out.get(&attempt).is_some_and(|read| read.pages.tags.len() > 1);
        if is_wide && let Some(read) = self.calls.out.remove(&attempt) {
            self.requeue(read);
        }
        is_wide
    }

    pub(super) fn abandon(&mut self) {
        std::mem::take(&mut self.calls.out).into_values().for_each(|read| self.requeue(read));
    }

    pub(super) fn wake_at(&self) -> Option<Micros> {
        self.calls.next_ready().filter(|_| self.waiting.iter().any(|reads| !reads.is_empty()))
    }
}
