//! One table's dealings with the store: which of its slots are queued, the entries made of them,
//! and what the store's reports and other nodes' notices do to it.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use super::adjustments::Adjustments;
use super::backlog::{Backlog, Haste, Parcel, Round, Slot};
use super::config::Config;
use super::leases::Leases;
use super::messages::{Change, CounterId, Entry, LedgerId, News, Notice, Report, Terms};
use super::outbox::{Outbox, Rank};
use super::refusals::Refusals;
use super::served::Served;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::options::OnOutage;
use crate::limit::quota::Quota;
use crate::limit::state::{Merge, Unsent, Usage};
use crate::limit::window::Window;
use crate::local::directory::Directory;
use crate::local::exchange::{Known, Mark, Taken};
use crate::local::rate_table::RateTable;

/// The most entries that can wait outside the table.
const MAX_PARCELS: usize = 65_536;
const SWEEP_STEPS: u64 = 64;

/// A slot's place in the backlog. Times are in milliseconds, and they and the round wrap.
#[derive(Clone, Copy, Debug, Default)]
struct Waiting {
    /// The slot must be taken. None of its unsent cost is older than this time and round.
    is_owed: bool,
    since: u32,
    round: u32,
    /// When it was last taken, if ever.
    taken_at: Option<NonZeroU32>,
    /// Why its counter must be read even if nothing is unsent.
    reread: Option<Reread>,
    is_queued: bool,
    /// A bit for each [`Haste`] whose queue it is in.
    hurried: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reread {
    Notice,
    Refusal,
}

/// Running figures, for `stats` and `flush`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub dropped: u64,
    pub overshoot: u64,
    /// Changes that will never reach the store.
    pub losses: u64,
}

pub(super) struct Ledger {
    id: LedgerId,
    counter: CounterId,
    config: Config,
    table: Arc<RateTable>,
    leases: Option<Arc<Leases>>,
    directory: Directory<Served>,
    slots: Vec<Waiting>,
    owed: usize,
    /// By slot, the part of a bucket's unsent cost that has drained while it was held up.
    drained: BTreeMap<usize, (Digest, u64)>,
    /// The parcels that the store has not confirmed, and their cost.
    parcels: usize,
    cost_in_parcels: u64,
    adjustments: Adjustments,
    refusals: Refusals,
    /// When the marks were last collected.
    collected_at: Micros,
    /// The sweep step that it has reached.
    swept: u64,
    totals: Totals,
}

fn milliseconds(time: Micros) -> u32 {
    (time / MILLISECOND) as u32
}

impl Ledger {
    pub(super) fn new(
        id: LedgerId,
        name: &str,
        table: Arc<RateTable>,
        leases: Option<Arc<Leases>>,
        config: Config,
        now: Micros,
    ) -> Self {
        Self {
            id,
            counter: Terms::of(&table).counter(name),
            config,
            table,
            leases,
            directory: Directory::default(),
            slots: Vec::new(),
            owed: 0,
            drained: BTreeMap::new(),
            parcels: 0,
            cost_in_parcels: 0,
            adjustments: Adjustments::default(),
            refusals: Refusals::default(),
            collected_at: now,
            swept: 0,
            totals: Totals::default(),
        }
    }

    pub(super) fn id(&self) -> LedgerId {
        self.id
    }

    pub(super) fn counter(&self) -> CounterId {
        self.counter
    }

    pub(super) fn table(&self) -> &Arc<RateTable> {
        &self.table
    }

    pub(super) fn adjustments(&self) -> &Adjustments {
        &self.adjustments
    }

    pub(super) fn totals(&self) -> Totals {
        Totals { dropped: self.totals.dropped + self.table.dropped(), ..self.totals }
    }

    pub(super) fn has_room(&self) -> bool {
        self.parcels < MAX_PARCELS
    }

    /// Whether the store has all that was collected.
    pub(super) fn is_settled(&self) -> bool {
        self.owed == 0 && self.parcels == 0
    }

    /// The cost that was collected and that the store has not confirmed.
    pub(super) fn unsent(&self) -> u64 {
        let owed = self.slots.iter().enumerate().filter(|(_, it)| it.is_owed).take(self.owed);
        self.cost_in_parcels + owed.map(|(slot, _)| self.table.unsent_at(slot)).sum::<u64>()
    }

    /// Moves the checks' marks into the backlog, and returns whether there were any.
    pub(super) fn collect(&mut self, backlog: &mut Backlog, now: Micros) -> bool {
        let (table, mut found) = (self.table.clone(), false);
        table.drain(Mark::Changed, |slot| {
            self.queue(backlog, slot, None, now);
            found = true;
        });
        table.drain(Mark::Refused, |slot| {
            let digest = table.digest(slot);
            self.directory.record(&table, slot, digest);
            if self.refusals.note(&table, slot, digest, now) {
                self.queue(backlog, slot, Some(Reread::Refusal), now);
            }
            found = true;
        });
        found |= self.collect_urgent(backlog, now);
        self.collected_at = now;
        found
    }

    /// Makes every key in the table known by its digest, so that notices find it.
    pub(super) fn prepare_to_hear(&mut self, backlog: &mut Backlog, now: Micros) {
        self.collect(backlog, now);
        let table = &self.table;
        table.drain(Mark::Arrived, |slot| {
            _ = self.directory.record(table, slot, table.digest(slot))
        });
    }

    /// The others are left until they are due, as a check pays to set a mark that was cleared.
    pub(super) fn collect_urgent(&mut self, backlog: &mut Backlog, now: Micros) -> bool {
        let mut found = false;
        self.table.clone().drain(Mark::Urgent, |slot| {
            self.hurry(backlog, slot, now);
            found = true;
        });
        found
    }

    /// Returns whether it has work for the next round too.
    pub(super) fn begin_round(&mut self, backlog: &mut Backlog, now: Micros) -> bool {
        self.refusals.begin_round();
        self.collect(backlog, now) | self.refusals.find_floods(&self.table)
    }

    /// After a panic, when marks may have been lost.
    pub(super) fn mark_all_unsent(&self) {
        let unsent = (0..self.table.slots()).filter(|slot| self.table.unsent_at(*slot) > 0);
        unsent.for_each(|slot| self.table.mark(Mark::Changed, slot));
    }

    fn queue(
        &mut self,
        backlog: &mut Backlog,
        index: usize,
        reread: Option<Reread>,
        now: Micros,
    ) -> (Slot, Digest) {
        let (slot, digest) =
            (Slot { ledger: self.id, index: index as u32 }, self.table.digest(index));
        self.directory.record(&self.table, index, digest);
        if self.slots.len() <= index {
            self.slots.resize(index + 1, Waiting::default());
        }
        let waiting = &mut self.slots[index];
        if !std::mem::replace(&mut waiting.is_owed, true) {
            // A limiter that was idle is collected within an interval of its first check.
            let since = self.collected_at.max(now.saturating_sub(self.config.interval));
            (waiting.since, waiting.round) = (milliseconds(since), backlog.round() as u32);
            self.owed += 1;
        }
        waiting.reread = waiting.reread.max(reread);
        if !std::mem::replace(&mut waiting.is_queued, true) {
            backlog.push(slot, digest);
        }
        (slot, digest)
    }

    fn hurry(&mut self, backlog: &mut Backlog, index: usize, now: Micros) {
        let (slot, digest) = self.queue(backlog, index, None, now);
        let view = self.table.at(index).map(|key| key.view(self.table.clock.coarse()));
        let is_near = view.is_some_and(|(rule, state)| rule.used(state) * 2 >= rule.capacity());
        let haste = if is_near { Haste::NearLimit } else { Haste::Early };
        let waiting = &mut self.slots[index];
        if waiting.hurried >> haste as u8 & 1 == 0 {
            waiting.hurried |= 1 << haste as u8;
            backlog.hurry(slot, digest, haste);
        }
        let is_recent = |at: u32| milliseconds(now).wrapping_sub(at & !1) < milliseconds(SECOND);
        if waiting.taken_at.is_some_and(|at| is_recent(at.get())) {
            backlog.note_hot_key(digest);
        }
    }

    /// Takes a slot that has come out of a queue: the one for this haste, or the regular one.
    /// `is_late` says whether cost of an age was held up, and not just batched.
    pub(super) fn take(
        &mut self,
        (index, haste): (usize, Option<Haste>),
        (now, round): (Micros, Round),
        is_late: impl Fn(Micros) -> bool,
        parcels: &mut Vec<Parcel>,
    ) {
        let waiting = &mut self.slots[index];
        match haste {
            Some(haste) => waiting.hurried &= !(1 << haste as u8),
            None => waiting.is_queued = false,
        }
        if !std::mem::take(&mut waiting.is_owed) {
            return;
        }
        self.owed -= 1;
        waiting.taken_at = (milliseconds(now) | 1).try_into().ok();
        let age = u64::from(milliseconds(now).wrapping_sub(waiting.since)) * MILLISECOND
            + now % MILLISECOND;
        let round = round - u64::from((round as u32).wrapping_sub(waiting.round));
        let (reread, is_late) = (waiting.reread.take(), is_late(age));
        let Some(mut taken) = self.take_unsent(index) else { return };
        if is_late && self.table.signals().on_outage == OnOutage::Divide {
            self.undivide(index, age, &mut taken.unsent);
        }
        self.note_sent(index, taken.digest, taken.own);
        let Taken { digest, unsent, own } = taken;
        let change = if reread == Some(Reread::Refusal) { Change::Switch } else { Change::Read };
        let reads = unsent.cost == 0 && (reread.is_some() || unsent.usage.extra > 0);
        let read = reads.then_some(Entry { digest, at: unsent.usage.at, own, change });
        // A manual clock can have moved by any amount since the cost was admitted.
        let age = if self.config.follows_store { age } else { self.table.clock.now() };
        for entry in self.entries(taken, age).chain(read) {
            let entry = if is_late { entry.late(self.table.is_bucket()) } else { entry };
            parcels.push(self.wrap(entry, round, false));
        }
    }

    fn take_unsent(&mut self, slot: usize) -> Option<Taken> {
        let (noted, mut taken) = (self.drained.remove(&slot), self.table.take(slot)?);
        if let Some((_, drained)) = noted.filter(|(digest, _)| *digest == taken.digest) {
            taken.unsent.keep_undrained(taken.unsent.cost.saturating_sub(drained));
        }
        Some(taken)
    }

    /// Brings in a report, and returns whether the key is now due an early flush.
    fn learn(&mut self, key: &mut Known, usage: Usage, merge: Merge, now: Micros) -> bool {
        let is_held_up = |waiting: &Waiting| {
            let age = milliseconds(now).wrapping_sub(waiting.since);
            waiting.is_owed && age > milliseconds(self.config.patience())
        };
        // Once the bucket holds other nodes' cost too, it no longer shows how much of its own drained.
        if self.table.is_bucket() && self.slots.get(key.slot()).is_some_and(is_held_up) {
            let ((rule, state), digest) =
                (key.view(self.table.clock.now()), self.table.digest(key.slot()));
            let earlier = self.drained.get(&key.slot()).filter(|(of, _)| *of == digest);
            let drained = rule.unsent(state).saturating_sub(rule.used(state));
            self.drained.insert(key.slot(), (digest, drained.max(earlier.map_or(0, |it| it.1))));
        }
        key.learn(usage, merge)
    }

    /// Lets notices and restores reach a key that the store is being told of.
    pub(super) fn note_sent(&mut self, slot: usize, digest: Digest, own: Option<Quota>) {
        self.directory.record(&self.table, slot, digest);
        self.refusals.note_sent(slot, own);
    }

    /// Under `divide` an admission took the room of one from every node, so a bucket's use
    /// overstates its late cost. Cost from before the outage was noticed took only its own room,
    /// so what cannot have drained in the time stays.
    fn undivide(&self, slot: usize, age: Micros, unsent: &mut Unsent) {
        let table = &self.table;
        let Some(key) = table.at(slot).filter(|_| table.is_bucket()) else { return };
        let (rule, state) = key.view(table.clock.now());
        let drained = u128::from(age) * u128::from(rule.limit()) / u128::from(table.window());
        let least = u128::from(unsent.cost).saturating_sub(drained) as u64;
        let count = least.max(rule.used(state) / u64::from(table.signals().nodes()));
        unsent.keep_undrained(count);
    }

    /// The entries that carry this unsent cost: the previous window's first.
    fn entries(&self, taken: Taken, age: Micros) -> impl Iterator<Item = Entry> + use<> {
        let Taken { digest, unsent: Unsent { cost, usage }, own } = taken;
        let add = |at, cost, undrained| {
            (cost > 0).then_some(Entry {
                digest,
                at,
                own,
                change: Change::Add { cost, age, undrained },
            })
        };
        let earlier = if self.table.is_bucket() { 0 } else { usage.extra };
        let before = self.table.span(own, usage.at).start.saturating_sub(1);
        add(before, earlier, Usage::default()).into_iter().chain(add(usage.at, cost, usage))
    }

    /// Every parcel must come back to [`Self::confirm`] or [`Self::lose`].
    fn wrap(&mut self, entry: Entry, round: Round, is_adjustment: bool) -> Parcel {
        self.parcels += 1;
        self.cost_in_parcels += entry.change.cost();
        if is_adjustment {
            self.adjustments.add(&entry, Terms::of(&self.table).span(entry.own, entry.at));
        }
        Parcel { ledger: self.id, entry, is_adjustment, round }
    }

    fn unwrap(&mut self, parcel: &Parcel) {
        self.parcels -= 1;
        self.cost_in_parcels -= parcel.entry.change.cost();
        if parcel.is_adjustment {
            self.adjustments.settle(&parcel.entry);
        }
    }

    pub(super) fn adjust(&mut self, backlog: &mut Backlog, entry: Entry) {
        if entry.change == Change::Reset {
            self.drained.retain(|_, (of, _)| *of != entry.digest);
        }
        // Only an eventual limiter's refund has nobody waiting for it.
        let can_wait = !self.config.checks_wait
            && matches!(entry.change, Change::Refund(_) | Change::Undo { .. });
        backlog.push_parcel(self.wrap(entry, backlog.round() - u64::from(!can_wait), true));
    }

    /// Sends a slot's unsent cost as an adjustment, less what the store may have been charged.
    pub(super) fn send_now(&mut self, backlog: &mut Backlog, slot: usize, less: u64) {
        let Some(mut taken) = self.take_unsent(slot) else { return };
        self.note_sent(slot, taken.digest, taken.own);
        let unsent = &mut taken.unsent;
        unsent.cost = unsent.cost.saturating_sub(less);
        if self.table.is_bucket() {
            unsent.keep_undrained(unsent.cost);
        }
        self.entries(taken, 0).for_each(|entry| self.adjust(backlog, entry));
    }

    /// Gives a shard that has lost its data what it knew of these slots, where that was near the
    /// limit. False if there is no room for that yet.
    pub(super) fn restore(
        &mut self,
        backlog: &mut Backlog,
        shard: usize,
        slots: Range<usize>,
    ) -> bool {
        if self.parcels >= MAX_PARCELS / 2 {
            return false;
        }
        let (table, now) = (self.table.clone(), self.table.clock.now());
        for (slot, digest) in slots.map(|slot| (slot, table.digest(slot))) {
            let is_lost = backlog.shard_of(digest) == shard && !self.adjustments.has_any(digest);
            let Some(key) = is_lost.then(|| table.still_at(slot, digest)).flatten() else {
                continue;
            };
            let (rule, state) = key.view(now);
            let usage = rule.sent_usage(state, table.clock.unix(now));
            if rule.used(state) * 2 >= rule.capacity() && usage.count | usage.extra != 0 {
                let change = Change::Restore(usage);
                self.adjust(backlog, Entry { digest, at: usage.at, own: key.own(), change });
            }
        }
        true
    }

    /// The parcel will never reach the store.
    pub(super) fn lose(&mut self, parcel: &Parcel) {
        self.unwrap(parcel);
        self.totals.dropped += parcel.entry.change.cost();
        self.totals.losses += u64::from(parcel.entry.change.changes_count());
    }

    /// Takes in the store's answer. Unless `is_trusted`, the store may know less than this node.
    pub(super) fn confirm(
        &mut self,
        (parcel, report): (&Parcel, &Report),
        is_trusted: bool,
        backlog: &mut Backlog,
        outbox: &mut Outbox,
        now: Micros,
    ) {
        self.unwrap(parcel);
        let (table, entry) = (self.table.clone(), &parcel.entry);
        let (key, is_reset) =
            (self.directory.find(&table, entry.digest), entry.change == Change::Reset);
        let merge = if is_trusted || is_reset { Merge::Replace } else { Merge::Raise };
        if is_reset {
            self.void_credit(key);
        }
        if let Some(usage) = self.adjustments.after(entry.digest, report.usage, table.is_bucket()) {
            if let Some(mut key) = key {
                // What a node admits by asking is in no batch, so there it gets an equal share.
                if !self.config.checks_wait {
                    self.directory
                        .record(&table, key.slot(), entry.digest)
                        .add(&table, entry, report);
                }
                if self.learn(&mut key, usage, merge, now) {
                    self.hurry(backlog, key.slot(), now);
                }
            }
            if entry.change.cost() == 0 {
                table.note_remote_usage(entry.digest, (usage, entry.own), merge, false);
            }
        }
        self.spread(outbox, entry, (report.usage, report.is_news), now);
    }

    /// Accounts for a change that led to `usage`, and tells the fleet of it if it is news.
    pub(super) fn spread(
        &mut self,
        outbox: &mut Outbox,
        entry: &Entry,
        (usage, is_news): (Usage, bool),
        now: Micros,
    ) {
        let Entry { digest, own, change, .. } = *entry;
        let (rule, state) = self.table.view_of(usage, own);
        let (used, capacity) = (rule.used(state), rule.capacity());
        self.totals.overshoot += used.saturating_sub(capacity).min(change.cost());
        let (news, before) = match change {
            Change::Reset => (News::Reset, used),
            Change::Refund(cost) | Change::Undo { cost, .. } => (News::Lowered, used + cost),
            _ => (News::Raised, used.saturating_sub(change.cost())),
        };
        let rank = Rank::of(news, before, used, capacity);
        // A node may be refusing for want of what went back.
        let frees = news == News::Lowered && rank == Rank::Decisive;
        if (is_news || frees) && (self.config.flushes_early || news != News::Raised) {
            let notice = Notice { news, counter: self.counter, digest, usage, own };
            outbox.push_change(notice, rank, now);
        }
    }

    /// Takes in another node's notice, or a record. [`Self::prepare_to_hear`] comes first.
    pub(super) fn hear(&mut self, backlog: &mut Backlog, notice: &Notice, now: Micros) {
        let (table, Notice { news, digest, usage, own, .. }) = (self.table.clone(), *notice);
        let key = self.directory.find(&table, digest);
        if news == News::Reset {
            self.void_credit(key);
        }
        let merge = if news == News::Raised { Merge::Raise } else { Merge::Replace };
        if merge == Merge::Replace {
            self.adjustments.note_landed(digest);
        }
        let is_usable = match merge {
            // From before the store's clock stepped back, there is no telling a bucket's age.
            Merge::Raise if table.is_bucket() && self.config.follows_store => {
                usage.at <= table.clock.unix(now) + SECOND
            }
            Merge::Raise => true,
            // It may already include this node's refunds, which leaves only a lower bound.
            Merge::Replace => !self.adjustments.has_any(digest),
        };
        let usage = self.adjustments.after(digest, usage, table.is_bucket()).filter(|_| is_usable);
        let Some(usage) = usage else { return };
        table.note_remote_usage(digest, (usage, own), merge, key.is_none());
        let Some(mut key) = key else { return };
        // The notice may be older than what this node knew, so the store has the last word.
        if merge == Merge::Replace {
            self.queue(backlog, key.slot(), Some(Reread::Notice), now);
        }
        if self.learn(&mut key, usage, merge, now) || merge == Merge::Replace {
            self.hurry(backlog, key.slot(), now);
        }
    }

    /// Whether another node's notice says all that this one's would.
    pub(super) fn is_covered_by(&self, own: &Notice, heard: &Notice) -> bool {
        let (mine, theirs) = (own.usage, heard.usage);
        let window = |usage: Usage| self.table.span(own.own, usage.at).start;
        let is_as_full = match self.table.is_bucket() {
            true => theirs.count > mine.count,
            false => {
                window(theirs) == window(mine)
                    && theirs.count >= mine.count
                    && theirs.extra >= mine.extra
            }
        };
        // An earlier one may be from before a reset.
        let is_as_new = theirs.at >= mine.at && own.own == heard.own;
        [own.news, heard.news] == [News::Raised; 2] && is_as_new && is_as_full
    }

    fn void_credit(&self, key: Option<Known>) {
        if let (Some(leases), Some(key)) = (&self.leases, key) {
            leases.recall(key.slot());
        }
    }

    /// Holds each refused key under these tags to the part of it that this node was serving.
    pub(super) fn impose_shares(&mut self, backlog: &mut Backlog, tags: u64, now: Micros) {
        self.collect(backlog, now);
        let (table, directory) = (&self.table, &mut self.directory);
        let equal = 1.0 / table.signals().nodes() as f32;
        self.refusals.forget_calm_keys(table, self.config.patience());
        self.refusals.set_shares(table, tags, |slot| {
            directory.record(table, slot, table.digest(slot)).part().or(Some(equal))
        });
    }

    pub(super) fn lift_shares(&mut self, tags: u64) {
        self.refusals.set_shares(&self.table, tags, |_| None);
    }

    pub(super) fn do_chores(&mut self) {
        let table = &self.table;
        self.refusals.forget_calm_keys(table, self.config.patience());
        if !table.is_bucket() {
            let due = table.clock.now() / table.window() / (Window::SWEEP_WINDOWS / SWEEP_STEPS);
            for step in self.swept.max(due.saturating_sub(SWEEP_STEPS))..due {
                table.sweep((step % SWEEP_STEPS) as usize, SWEEP_STEPS as usize);
            }
            self.swept = due;
        }
    }
}
