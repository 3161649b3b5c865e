//! The side of a lane that a sync thread works with: which keys changed, taking their unsent cost,
//! and bringing in what the store reports.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Lane, Signals};
use crate::Error;
use crate::algorithm::{Merge, Rule, Share, State, Unsent, Usage};
use crate::key::Digest;
use crate::primitives::{AtomicU32, AtomicU64};
use crate::table::{Entry, Marks, Table, Zeroed};

/// The most keys that a node remembers from notices alone.
const MAX_HEARD: usize = 100_000;

pub(crate) struct Outbox {
    /// Slots with unsent cost.
    pub(crate) changed: Marks,
    /// Those that should not wait for the next interval.
    pub(crate) urgent: Marks,
    pub(crate) refused: Marks,
    pub(crate) signals: Arc<Signals>,
    /// Unsent cost lost with evicted keys.
    pub(crate) dropped: std::sync::atomic::AtomicU64,
    /// Two words for each slot, written only by the slot's owner.
    digests: Zeroed<AtomicU64>,
    /// For each slot, its share during an outage in parts of [`Self::SHARE_PARTS`]; zero for none.
    shares: Zeroed<AtomicU32>,
    /// States by digest, for keys that others reported and this node may yet be asked about. A
    /// digest does not give the fingerprint, so they cannot go in the main table.
    heard: Table,
}

impl Outbox {
    pub(crate) const SHARE_PARTS: u32 = 1 << 20;

    pub(super) fn new(table: &Table, signals: Arc<Signals>) -> Result<Self, Error> {
        let slots = table.slot_count();
        Ok(Self {
            changed: Marks::new(slots)?,
            urgent: Marks::new(slots)?,
            refused: Marks::new(slots)?,
            signals,
            dropped: 0.into(),
            digests: Zeroed::new(2 * slots)?,
            shares: Zeroed::new(slots)?,
            heard: Table::private(slots.min(MAX_HEARD), table.fingerprint(b"heard"))?,
        })
    }

    pub(super) fn prepare(&self, index: usize, digest: Digest) -> State {
        // Release: a reader who sees the new digest then fails to swap the old generation.
        self.digests[2 * index].store(digest.0 as u64, Release);
        self.digests[2 * index + 1].store((digest.0 >> 64) as u64, Release);
        if self.share(index).is_some() {
            self.shares[index].store(0, Relaxed);
        }
        self.heard_state(digest)
    }

    /// It belongs to an entry if it is read between loading that entry and swapping it.
    pub(crate) fn digest(&self, index: usize) -> Digest {
        let [low, high] = [0, 1].map(|half| self.digests[2 * index + half].load(Acquire));
        Digest(u128::from(high) << 64 | u128::from(low))
    }

    /// A keyed hash of a digest, since clients can choose their digests' bits.
    pub(crate) fn alias(&self, digest: Digest) -> u64 {
        self.heard.fingerprint(&digest.0.to_le_bytes())
    }

    pub(super) fn heard_state(&self, digest: Digest) -> State {
        self.heard.find(self.alias(digest)).map_or(0, |entry| entry.state())
    }

    pub(super) fn forget_heard(&self, digest: Digest) {
        if let Some(mut entry) = self.heard.find(self.alias(digest)) {
            entry.update(|_| (0, ()));
        }
    }

    #[cold]
    pub(super) fn hurry(&self, index: usize) {
        self.signals.bell.ring(self.urgent.mark(index));
    }

    pub(super) fn share(&self, index: usize) -> Option<Share> {
        let part = self.shares[index].load(Relaxed);
        (part > 0).then_some(Share { part, whole: Self::SHARE_PARTS })
    }
}

impl Lane {
    /// Only for lanes that were given signals.
    #[inline(always)]
    pub(crate) fn outbox(&self) -> &Outbox {
        self.outbox.as_ref().expect("a lane with a remote store has an outbox")
    }

    /// The entry in this slot, if it still holds that key.
    pub(crate) fn entry_of(&self, index: usize, digest: Digest) -> Option<Entry<'_>> {
        self.table.at(index).filter(|_| self.outbox().digest(index) == digest)
    }

    /// Takes the unsent cost of the key in this slot. It swaps even when there is none, as
    /// [`Marks`] requires.
    pub(crate) fn take(&self, index: usize) -> Option<(Digest, Unsent)> {
        loop {
            let mut entry = self.table.at_marked(index)?;
            let digest = self.outbox().digest(index);
            let taken = entry.update(|state| {
                let now = self.clock.now();
                self.rule(now).take(state, self.clock.unix(now))
            });
            if let Some(unsent) = taken {
                return Some((digest, unsent));
            }
        }
    }

    /// Brings a report into an entry, and returns whether the key is now due an early flush.
    pub(crate) fn learn(&self, mut entry: Entry, usage: Usage, merge: Merge) -> bool {
        let steps = self.outbox().signals.steps();
        let learned = entry.update(|state| {
            let now = self.clock.now();
            let rule = self.rule(now);
            let state = rule.learn(state, usage, merge, self.clock.unix(now));
            (state, rule.unsent(state) > 0 && rule.unsent_reaches_step(state, steps))
        });
        learned.unwrap_or(false)
    }

    /// A report as it stands now, with nothing of this node's added.
    pub(crate) fn view_of(&self, usage: Usage) -> (Rule, State) {
        let now = self.clock.now();
        let rule = self.rule(now);
        (rule, rule.learn(0, usage, Merge::Replace, self.clock.unix(now)))
    }

    /// Keeps a report for when a check first brings the key. Unless `is_news`, it only corrects
    /// what was kept before.
    pub(crate) fn hear(&self, digest: Digest, usage: Usage, merge: Merge, is_news: bool) {
        let (heard, alias) = (&self.outbox().heard, self.outbox().alias(digest));
        let (rule, state) = self.view_of(usage);
        let worth_keeping = is_news && rule.used(state) > 0;
        let made = || worth_keeping.then(|| heard.insert(alias, self, |_| state));
        if let Some(entry) = heard.find(alias).or_else(made) {
            self.learn(entry, usage, merge);
        }
    }

    /// Sets the share, in parts of [`Outbox::SHARE_PARTS`], that applies during an outage.
    pub(crate) fn set_share(&self, index: usize, digest: Digest, part: Option<u32>) {
        let (outbox, Some(mut entry)) = (self.outbox(), self.entry_of(index, digest)) else {
            return;
        };
        outbox.shares[index].store(part.map_or(0, |part| part.max(1)), Relaxed);
        let (rule, share) = (self.rule(self.clock.now()), outbox.share(index));
        let kept = entry.update(|state| match (rule, share) {
            (Rule::Bucket(bucket), Some(share)) => (bucket.reweigh(state, share), ()),
            _ => (state, ()),
        });
        if kept.is_none() {
            outbox.shares[index].store(0, Relaxed);
        }
    }

    /// The unsent cost in this slot.
    pub(crate) fn unsent_at(&self, index: usize) -> u64 {
        let unsent = |entry: Entry| self.rule(self.clock.coarse()).unsent(entry.state());
        self.table.at(index).map_or(0, unsent)
    }

    /// Clears lapsed keys in the `step`th of `steps` parts of the lane, so that no window number
    /// stays long enough to come round again.
    pub(crate) fn sweep(&self, step: usize, steps: usize) {
        for table in [&self.table, &self.outbox().heard] {
            let part = table.len().div_ceil(steps);
            for mut entry in (step * part..(step + 1) * part).filter_map(|index| table.at(index)) {
                let rule = self.rule(self.clock.now());
                if entry.state() != 0 && rule.lapsed_for(entry.state()).is_some() {
                    entry.swap(0);
                }
            }
        }
    }

    /// In a forked child: what the parent admitted stays known, and is the parent's to send.
    pub(crate) fn disown_unsent(&self) {
        let outbox = self.outbox();
        for marks in [&outbox.changed, &outbox.urgent, &outbox.refused] {
            marks.drain(|_| {});
        }
        outbox.dropped.store(0, Relaxed);
        let rule = self.rule(self.clock.now());
        for index in 0..self.table.len() {
            // Read first: a write would copy the page.
            if self.table.at(index).is_some_and(|entry| rule.unsent(entry.state()) > 0) {
                self.take(index);
            }
            if outbox.share(index).is_some() {
                outbox.shares[index].store(0, Relaxed);
            }
        }
    }
}
