//! The feed as a store uses it: which keys changed, taking their unsent cost, and bringing in what
//! the store reports. All of it is only for tables that were given signals.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::feed::Feed;
use super::rate_table::{RateTable, SWITCHING};
use super::signals::Signals;
use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::limit::period::Span;
use crate::limit::quota::Quota;
use crate::limit::rule::Rule;
use crate::limit::state::Taken;
use crate::limit::state::{Merge, Receipt, Share, State, Usage};
use crate::table::eviction::EvictionPolicy;
use crate::table::slot::{Entry, Swap};
use crate::table::slot_set::SlotSet;

/// Why a slot needs the store's attention. Each kind has its own set of slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dirty {
    /// The key has unsent cost.
    Changed,
    /// The key's unsent cost should be sent early, before the next interval.
    Urgent,
    Refused,
    /// The slot has a new key. After a probe, this is the slot's only dirty bit.
    Arrived,
}

/// A key that is in the table, as it was when it was found.
#[derive(Clone, Copy)]
pub(crate) struct KnownKey<'t> {
    table: &'t RateTable,
    entry: Entry<'t>,
}

impl<'t> KnownKey<'t> {
    pub(crate) fn slot(&self) -> usize {
        self.entry.index()
    }

    /// The key's last rate, if that came from `with_rate`.
    pub(crate) fn own(&self) -> Option<Quota> {
        self.table.own_of(&self.entry)
    }

    /// The key's last rate at a reading of the clock, and its state under that rate.
    pub(crate) fn view(&self, now: Micros) -> (Rule<'t>, State) {
        (self.table.rule_of(&self.entry, now), self.entry.state())
    }

    /// Merges a report into the key's state, and returns whether the key is now due an early send.
    pub(crate) fn learn(&mut self, usage: Usage, merge: Merge) -> bool {
        self.learn_if(usage, merge, || true)
    }

    /// [`Self::learn`], as long as the report holds after the key's state has been read.
    pub(crate) fn learn_if(
        &mut self,
        usage: Usage,
        merge: Merge,
        holds: impl Fn() -> bool,
    ) -> bool {
        let (table, steps) = (self.table, self.table.signals().steps());
        let learned = self.entry.update(|entry| {
            if !holds() {
                return (entry.state(), false);
            }
            let now = table.clock.now();
            let rule = table.rule_of(entry, now);
            let state = rule.learn(entry.state(), usage, merge, table.clock.unix(now));
            (state, rule.unsent(state) > 0 && rule.unsent_reaches_step(state, steps))
        });
        learned.unwrap_or(false)
    }

    /// Counts a bucket's unsent cost, up to this much, as if the key's share had applied to it.
    pub(crate) fn reweigh(&mut self, cost: u64) {
        let (table, share) = (self.table, self.table.share(self.slot()));
        self.entry.update(|entry| match (table.rule_of(entry, table.clock.now()), share) {
            (Rule::Bucket(bucket), Some(share)) => (bucket.reweigh(entry.state(), cost, share), ()),
            _ => (entry.state(), ()),
        });
    }

    /// Forgets this much of the unsent cost, oldest first. The caller must then replace the usage.
    pub(crate) fn discard_unsent(&mut self, cost: u64) {
        let table = self.table;
        self.entry.update(|entry| {
            let (now, state) = (table.clock.now(), entry.state());
            let rule = table.rule_of(entry, now);
            let (sent, _) = rule.take(state, table.clock.unix(now));
            (rule.charge(sent, rule.unsent(state).saturating_sub(cost)), ())
        });
    }
}

/// A dirty key, as the collector found it.
pub(crate) struct Visited<'t> {
    pub key: KnownKey<'t>,
    pub rule: Rule<'t>,
    /// The unsent cost that was there, before any lapsed.
    pub found: u64,
    pub state: State,
}

impl RateTable {
    #[inline(always)]
    pub(super) fn feed(&self) -> &Feed {
        self.feed.as_ref().expect("a table with a remote store has a feed")
    }

    #[inline(always)]
    pub(crate) fn signals(&self) -> &Arc<Signals> {
        &self.feed().signals
    }

    pub(crate) fn dirty_slots(&self, kind: Dirty) -> &SlotSet {
        match kind {
            Dirty::Changed => &self.feed().changed,
            Dirty::Urgent => &self.feed().urgent,
            Dirty::Refused => &self.feed().refused,
            Dirty::Arrived => &self.feed().arrived,
        }
    }

    pub(crate) fn set_dirty(&self, kind: Dirty, slot: usize) {
        self.dirty_slots(kind).insert(slot);
        self.signals().activity.wake(false);
    }

    /// Clears and visits the dirty slots of one kind.
    pub(crate) fn drain(&self, kind: Dirty, visit: impl FnMut(usize)) {
        self.dirty_slots(kind).drain(self.slots(), visit);
    }

    /// Whether the table is in `leased` mode.
    pub(crate) fn has_credits(&self) -> bool {
        self.feed().credits.is_some()
    }

    /// The digest of the key that is, or was last, in this slot.
    pub(crate) fn digest(&self, slot: usize) -> Digest {
        self.feed().digest(slot)
    }

    /// Brings a key's slot and digest into the cache. In a tight loop, the misses overlap.
    #[inline]
    pub(crate) fn prefetch(&self, slot: usize) {
        self.table.prefetch(slot);
        std::hint::black_box(self.digest(slot));
    }

    /// Unsent cost that will never reach the store.
    pub(crate) fn dropped(&self) -> u64 {
        self.feed().dropped.load(Relaxed)
    }

    #[cfg(feature = "gossip")]
    pub(crate) fn add_dropped(&self, cost: u64) {
        self.feed().dropped.fetch_add(cost, Relaxed);
    }

    fn known<'t>(&'t self, entry: Entry<'t>) -> KnownKey<'t> {
        KnownKey { table: self, entry }
    }

    /// The key in this slot, if it holds one.
    pub(crate) fn at(&self, slot: usize) -> Option<KnownKey<'_>> {
        self.table.at(slot).map(|entry| self.known(entry))
    }

    /// The key in this slot, if it is still that key.
    pub(crate) fn still_at(&self, slot: usize, digest: Digest) -> Option<KnownKey<'_>> {
        self.at(slot).filter(|_| self.digest(slot) == digest)
    }

    pub(crate) fn find(&self, key: &[u8]) -> Option<KnownKey<'_>> {
        self.table.find(self.fingerprint(key)).map(|entry| self.known(entry))
    }

    /// Puts a key in the table and under a rate, for a check that the store decides.
    pub(crate) fn track(&self, key: &[u8], own: Option<Quota>) -> Option<KnownKey<'_>> {
        let applied = self.applied(own);
        let mut entry = self.enter(key, self.fingerprint(key), applied)?;
        self.settle_under(&mut entry, applied);
        self.note_burst(entry.index(), own);
        Some(self.known(entry))
    }

    /// Looks at the key in a slot that was dirty. If `lapses` says so, it drops the key's unsent
    /// cost as far as that no longer limits anything. It swaps even when nothing changes, as
    /// [`SlotSet`] requires.
    pub(crate) fn visit(
        &self,
        slot: usize,
        lapses: impl Fn(&Rule, State) -> bool,
    ) -> Option<Visited<'_>> {
        loop {
            let mut entry = self.table.at_dirty(slot)?;
            let visited = entry.update(|entry| {
                let (rule, found) = (self.rule_of(entry, self.now()), entry.state());
                let state = if lapses(&rule, found) { rule.drop_lapsed(found) } else { found };
                (state, (rule, rule.unsent(found), state))
            });
            if let Some((rule, found, state)) = visited {
                return Some(Visited { key: self.known(entry), rule, found, state });
            }
        }
    }

    /// The part of its rate that the key in this slot has in an outage, if that is not all of it.
    pub(crate) fn share(&self, slot: usize) -> Option<Share> {
        let (share, ends) = self.feed().share(slot)?;
        (self.clock.coarse() <= ends).then_some(share)
    }

    /// When the key's share ends or ended, unless it has none.
    pub(crate) fn share_ends(&self, slot: usize) -> Option<Micros> {
        self.feed().share(slot).map(|(_, ends)| ends)
    }

    /// Gives the key this part of its rate until a reading of the table's clock, or takes it away.
    pub(crate) fn set_share(&self, slot: usize, share: Option<(f32, Micros)>) {
        match share {
            Some((part, ends)) => self.feed().set_share(slot, part, ends),
            None => self.feed().clear_share(slot),
        }
    }

    /// The key's refusals in an outage since the last call. A key with a share has none counted.
    pub(crate) fn take_refusals(&self, slot: usize) -> u32 {
        self.feed().take_refusals(slot)
    }

    /// Takes the unsent cost of the key in this slot. It swaps even when there is none, as
    /// [`SlotSet`] requires.
    pub(crate) fn take(&self, slot: usize) -> Option<Taken> {
        loop {
            let mut entry = self.table.at_dirty(slot)?;
            let digest = self.digest(slot);
            let taken = entry.update(|entry| {
                let now = self.clock.now();
                let (state, unsent) =
                    self.rule_of(entry, now).take(entry.state(), self.clock.unix(now));
                (state, Taken { digest, unsent, own: self.own_of(entry) })
            });
            if taken.is_some() {
                return taken;
            }
        }
    }

    /// The unsent cost in this slot.
    pub(crate) fn unsent_at(&self, slot: usize) -> u64 {
        let view = self.at(slot).map(|key| key.view(self.clock.coarse()));
        view.map_or(0, |(rule, state)| rule.unsent(state))
    }

    /// A report as it stands now under a rate, with nothing of this node's added.
    pub(crate) fn view_of(&self, usage: Usage, own: Option<Quota>) -> (Rule<'_>, State) {
        let now = self.clock.now();
        let rule = self.rule(own, now);
        (rule, rule.learn(0, usage, Merge::Replace, self.clock.unix(now)))
    }

    /// Keeps a report for when a check first brings the key. `own` is the rate that judged it.
    /// Unless `is_news`, it only corrects what was kept before.
    pub(crate) fn note_remote_usage(
        &self,
        digest: Digest,
        usage: Usage,
        own: Option<Quota>,
        merge: Merge,
        is_news: bool,
    ) {
        let (table, alias) = (&self.feed().remote_usage, self.feed().alias(digest));
        let ((rule, state), applied) = (self.view_of(usage, own), self.applied(own));
        let is_worth_keeping = is_news && rule.used(state) > 0;
        let prepare = |slot| {
            self.feed().set_remote_key(slot, digest, own);
            self.contents(state, applied)
        };
        let insert = || table.insert(alias, self, prepare);
        if let Some(mut entry) = table.find(alias).or_else(|| is_worth_keeping.then(insert)?) {
            if is_news {
                self.settle_under(&mut entry, applied);
                self.feed().set_remote_key(entry.index(), digest, own);
            }
            self.known(entry).learn(usage, merge);
        }
    }

    /// What is in use of a key, by what [`Self::note_remote_usage`] kept.
    pub(crate) fn remote_use(&self, digest: Digest) -> u64 {
        let kept = self.feed().remote_usage.find(self.feed().alias(digest));
        kept.map_or(0, |entry| self.rule_of(&entry, self.clock.coarse()).used(entry.state()))
    }

    /// How many slots [`Self::note_remote_usage`] has used.
    pub(crate) fn remote_slots(&self) -> usize {
        self.feed().remote_usage.len()
    }

    /// The key in one of those slots, and the rate that judged it. Only its view may be asked for.
    pub(crate) fn remote_at(&self, slot: usize) -> Option<(Digest, Option<Quota>, KnownKey<'_>)> {
        let entry = self.feed().remote_usage.at(slot)?;
        let (digest, own) = self.feed().remote_key(slot)?;
        Some((digest, own, self.known(entry)))
    }

    /// The window that holds this Unix time. A bucket's windows mean nothing.
    pub(crate) fn span(&self, own: Option<Quota>, unix: Micros) -> Span {
        self.period.span(unix, self.applied(own).quota.billing_day())
    }

    /// The receipt for a charge to the window that holds this Unix time.
    pub(crate) fn window_receipt(&self, own: Option<Quota>, unix: Micros) -> Receipt {
        self.rule(own, unix.wrapping_sub(self.clock.unix(0))).receipt(0)
    }

    /// The Unix time nearest to now in the window that a refund with this receipt belongs to.
    pub(crate) fn refund_time(&self, own: Option<Quota>, receipt: Option<Receipt>) -> Micros {
        let (now, unix) = (self.clock.now(), self.clock.unix(self.clock.now()));
        let (Rule::Window(window), Some(receipt)) = (self.rule(own, now), receipt) else {
            return unix;
        };
        let start = window.time_of(receipt);
        unix.min(self.span(own, start).end - 1).max(start)
    }

    /// The key's last rate here, if that came from `with_rate`.
    pub(crate) fn own_of_key(&self, key: &[u8]) -> Option<Quota> {
        self.find(key)?.own()
    }

    /// Clears lapsed keys in the `step`th of `steps` parts of the table, so that no window number
    /// stays long enough to come round again.
    pub(crate) fn sweep(&self, step: usize, steps: usize) {
        for table in [&self.table, &self.feed().remote_usage] {
            let part = table.len().div_ceil(steps);
            for mut entry in (step * part..(step + 1) * part).filter_map(|slot| table.at(slot)) {
                let rule = self.rule_of(&entry, self.clock.now());
                if entry.state() != 0 && rule.lapsed_for(entry.state()).is_some() {
                    let _: Swap = entry.swap(0);
                }
            }
        }
    }

    /// Whether a thread is moving the key in this slot to another rate, or died while it was.
    pub(crate) fn is_claimed(&self, slot: usize) -> bool {
        self.table.at(slot).is_some_and(|entry| entry.flags() & SWITCHING != 0)
    }

    pub(crate) fn release_claim_at(&self, slot: usize) {
        if let Some(mut entry) = self.table.at(slot) {
            Self::release_claim(&mut entry);
        }
    }

    /// In a forked child: what the parent admitted stays known, and is the parent's to send.
    pub(crate) fn disown_unsent(&self) {
        let feed = self.feed();
        for kind in [Dirty::Changed, Dirty::Urgent, Dirty::Refused] {
            self.drain(kind, |_| {});
        }
        feed.dropped.store(0, Relaxed);
        if let Some(credits) = &feed.credits {
            credits.clear(self.slots());
        }
        feed.remote_usage.entries().for_each(|mut entry| Self::release_claim(&mut entry));
        let now = self.clock.now();
        // Read each entry before writing it: a write would copy the page from the parent.
        for mut entry in self.table.entries() {
            Self::release_claim(&mut entry);
            feed.arrived.insert(entry.index());
            if self.rule_of(&entry, now).unsent(entry.state()) > 0 {
                self.take(entry.index());
            }
            feed.clear_share(entry.index());
        }
    }
}
