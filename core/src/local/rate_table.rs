//! What many keys have used in one window: a table, an algorithm and a clock put together.
//!
//! A check brings the rate to judge by. A slot remembers the one last applied, since a bucket
//! drains at that rate and a month ends by it. That much is in the state, and a quota from
//! `with_rate` is in the slot's extra word. The exception is a bucket with a store, whose state has
//! no room for its limit: that is in one half of the extra word, and a flag says which.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::feed::Feed;
pub(crate) use super::feed::Remote;
use crate::base::atomic::{AtomicU64, AtomicU128};
use crate::base::clock::{COARSE_LAG, Clock, Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::fingerprint::Hasher;
use crate::limit::bucket::Bucket;
use crate::limit::options::Algorithm;
use crate::limit::period::Period;
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::limit::rule::Rule;
use crate::limit::state::{REFUSED, Receipt, State};
use crate::limit::window::Window;
use crate::table::eviction::{EvictionPolicy, EvictionRank};
use crate::table::map::Table;
use crate::table::memory::Memory;
use crate::table::slot::{Contents, Entry, Swap};

pub(crate) const MAX_KEYS: usize = crate::table::map::MAX_KEYS;

/// The key's last rate came from `with_rate`, so the limiter's own does not move it.
pub(super) const OWN: u128 = 0x100;
/// A bucket's limit is in the high half of the extra word.
pub(super) const HIGH_HALF: u128 = 0x200;
/// A thread is writing the other half.
pub(super) const SWITCHING: u128 = 0x400;

/// In a host's table, it flips each time that the key's unsent cost is taken.
pub(super) const TAKEN: u128 = 0x800;

/// A key that has been lapsed this long gives its slot to a new one even while there is room.
const IDLE: Micros = 60 * SECOND;

/// What a table counts, and how.
#[derive(Clone)]
pub(crate) struct Spec {
    pub algorithm: Algorithm,
    pub period: Period,
    /// For checks that bring no rate of their own.
    pub quota: Quota,
    pub clock: Clock,
    /// Keys the fingerprints, and must be secret.
    pub seed: u64,
}

/// What a table's code depends on. Where it is a constant, the other branches fall away.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub algorithm: Algorithm,
    pub is_synced: bool,
}

impl Shape {
    /// `algorithm` is its place in [`Algorithm::ALL`], as a constant parameter has it.
    pub(crate) const fn of(algorithm: usize, is_synced: bool) -> Self {
        Self { algorithm: Algorithm::ALL[algorithm], is_synced }
    }
}

/// The rate that a check brings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Applied {
    pub quota: Quota,
    /// Whether it came from `with_rate`.
    pub is_own: bool,
}

impl Applied {
    #[inline(always)]
    pub(super) fn own(self) -> Option<Quota> {
        self.is_own.then_some(self.quota)
    }

    #[inline(always)]
    pub(super) fn flag(self) -> u128 {
        if self.is_own { OWN } else { 0 }
    }
}

pub(crate) struct RateTable {
    pub(crate) hasher: Hasher,
    pub(super) seed: u64,
    base: AtomicU64,
    /// [`Self::trusts_coarse_clock`] for that quota.
    base_trusts_coarse_clock: AtomicBool,
    pub(crate) algorithm: Algorithm,
    pub(crate) clock: Clock,
    pub(crate) period: Period,
    pub(super) feed: Option<Box<Feed>>,
    pub(super) table: Table,
}

/// Call this before any use of a table.
pub(super) fn require_lock_free_words() -> Result<(), Error> {
    let why = "Tidegate needs a 128-bit compare-and-swap, which this processor lacks";
    if AtomicU128::is_lock_free() { Ok(()) } else { Err(Error::Invalid(why.into())) }
}

impl RateTable {
    /// A table in this process's own memory, or in the region that `remote` names.
    pub(crate) fn private(
        spec: Spec,
        max_keys: usize,
        remote: Option<Remote>,
    ) -> Result<Self, Error> {
        require_lock_free_words()?;
        let no_memory = || Error::Invalid("cannot map memory for a limiter's table".into());
        let memory = Memory::within(remote.as_ref().and_then(|it| it.region.as_ref()));
        let table = Table::create(memory.clone(), max_keys).map_err(|_| no_memory())?;
        let mut this = Self::over(table, spec);
        this.hasher = Hasher::with_numbers(this.seed);
        if let Some(remote) = remote {
            let heard = Table::create_aside(memory, max_keys).map_err(|_| no_memory())?;
            let feed = Feed::new(remote, heard, max_keys, this.fingerprint(b"aliases"));
            let feed = feed.ok_or_else(no_memory)?;
            if !feed.reserve(this.table.reserved()) {
                return Err(no_memory());
            }
            this.feed = Some(Box::new(feed));
        }
        Ok(this)
    }

    pub(super) fn over(table: Table, Spec { algorithm, period, quota, clock, seed }: Spec) -> Self {
        let (hasher, base) = (Hasher::new(seed), AtomicU64::new(quota.0));
        let base_trusts_coarse_clock = AtomicBool::new(false);
        let this = Self {
            hasher,
            seed,
            base,
            base_trusts_coarse_clock,
            algorithm,
            clock,
            period,
            feed: None,
            table,
        };
        this.replace_base(quota);
        this
    }

    /// Sets the quota of checks that bring none, moves no key, and returns the former quota.
    pub(super) fn replace_base(&self, quota: Quota) -> Quota {
        let former = Quota(self.base.swap(quota.0, AcqRel));
        // Of two threads that race here, the last to swap the flag must have seen the last quota.
        loop {
            let latest = self.applied(None).quota;
            self.base_trusts_coarse_clock
                .swap(self.trusts_coarse_clock(self.algorithm, latest), AcqRel);
            if self.applied(None).quota == latest {
                return former;
            }
        }
    }

    /// Whether a key has the same fingerprint in both.
    pub(crate) fn hashes_like(&self, other: &Self) -> bool {
        self.seed == other.seed
    }

    /// The most slots that it can come to have.
    pub(crate) fn most_slots(&self) -> usize {
        Table::most_slots(self.table.max_keys())
    }

    #[inline(always)]
    pub(crate) fn fingerprint(&self, key: &[u8]) -> u64 {
        self.hasher.fingerprint(key)
    }

    /// The length of the window, as in the rate.
    #[inline(always)]
    pub(crate) fn window(&self) -> Micros {
        self.period.length
    }

    #[inline(always)]
    pub(crate) fn is_bucket(&self) -> bool {
        self.algorithm == Algorithm::TokenBucket
    }

    /// Whether a remote store must be told of admissions.
    #[inline(always)]
    pub(crate) fn is_synced(&self) -> bool {
        self.feed.is_some()
    }

    /// Here and below, `own` is a quota from `with_rate`, and `None` means the table's.
    #[inline(always)]
    pub(super) fn applied(&self, own: Option<Quota>) -> Applied {
        match own {
            Some(quota) => Applied { quota, is_own: true },
            None => Applied { quota: Quota(self.base.load(Acquire)), is_own: false },
        }
    }

    pub(crate) fn rate_under(&self, own: Option<Quota>) -> Rate {
        self.applied(own).quota.rate(self.window(), self.algorithm)
    }

    pub(crate) fn rate(&self) -> Rate {
        self.rate_under(None)
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> Shape {
        Shape { algorithm: self.algorithm, is_synced: self.is_synced() }
    }

    #[inline(always)]
    pub(super) fn feed_as(&self, shape: Shape) -> Option<&Feed> {
        if shape.is_synced { self.feed.as_deref() } else { None }
    }

    /// Whether a check can be decided from the table with no regard to the store. False in an
    /// outage, and in a forked child that has yet to join its store.
    #[inline(always)]
    pub(crate) fn decides_alone(&self, shape: Shape) -> bool {
        match self.feed_as(shape) {
            Some(feed) => feed.signals.is_healthy_here(),
            None => true,
        }
    }

    #[inline(always)]
    pub(super) fn rule_as(&self, shape: Shape, quota: Quota, now: Micros) -> Rule<'_> {
        let Shape { algorithm, is_synced } = shape;
        let unix = if algorithm == Algorithm::TokenBucket { 0 } else { self.clock.unix(now) };
        Rule::new(algorithm, &self.period, quota, now, unix, is_synced)
    }

    /// A rate at a reading of the table's clock.
    #[inline]
    pub(crate) fn rule(&self, own: Option<Quota>, now: Micros) -> Rule<'_> {
        self.rule_as(self.shape(), self.applied(own).quota, now)
    }

    /// The limit at which a key's bucket drains.
    #[inline(always)]
    pub(super) fn refill_of(entry: &Entry, is_synced: bool) -> u32 {
        if !is_synced {
            return Bucket::limit_of(entry.state());
        }
        (entry.extra() >> if entry.flags() & HIGH_HALF == 0 { 0 } else { 32 }) as u32
    }

    /// The quota last applied to a key, by which its state is read.
    #[inline]
    pub(super) fn quota_of(&self, entry: &Entry) -> Quota {
        let (base, is_own) = (self.applied(None).quota, entry.flags() & OWN != 0);
        if self.is_bucket() {
            let limit = Self::refill_of(entry, self.is_synced());
            let noted = || match &self.feed {
                Some(feed) => feed.burst(entry.index()),
                None => Some(Quota(entry.extra()).burst()),
            };
            return Quota::bucket(
                limit,
                if is_own { noted().unwrap_or(limit) } else { base.burst() },
            );
        }
        let quota = if is_own { Quota(entry.extra()) } else { base };
        match Window::billing_day_of(entry.state()) {
            day @ 1.. if quota.billing_day() != 0 => quota.with_billing_day(day),
            _ => quota,
        }
    }

    /// The key's last quota, if that came from `with_rate`. In a host's table it may also have come
    /// from a process whose limiter has another bucket's limit or another billing day.
    pub(super) fn own_of(&self, entry: &Entry) -> Option<Quota> {
        if entry.flags() & OWN != 0 {
            return Some(self.quota_of(entry));
        }
        self.journal()?;
        let (base, quota) = (self.applied(None).quota, self.quota_of(entry));
        // The store would keep a limit of 0, and then never drain the bucket.
        if quota == base || self.is_bucket() && quota.refill() == 0 {
            return None;
        }
        // `set_quota` leaves an unused key at its former rate.
        let rule = self.rule_of(entry, self.clock.coarse());
        if rule.used(entry.state()) == 0 && rule.unsent(entry.state()) == 0 {
            return None;
        }
        // The slot lacks that process's burst, and the store forgets cost that is far past a burst.
        if self.is_bucket() && (base.burst() == base.refill() || base.burst() == 0) {
            return Some(Quota::bucket(quota.refill(), quota.refill().max(base.burst())));
        }
        Some(quota)
    }

    #[inline]
    pub(super) fn rule_of(&self, entry: &Entry, now: Micros) -> Rule<'_> {
        self.rule_as(self.shape(), self.quota_of(entry), now)
    }

    pub(super) fn note_burst(&self, slot: usize, own: Option<Quota>) {
        if let (Some(feed), Some(quota)) = (&self.feed, own) {
            feed.set_burst(slot, quota.burst());
        }
    }

    /// Whether this was the rate last applied to the key.
    #[inline(always)]
    pub(super) fn is_applied(shape: Shape, entry: &Entry, applied: Applied) -> bool {
        let is_noted = !applied.is_own || entry.extra() == applied.quota.0;
        entry.flags() & OWN == applied.flag()
            && match shape.algorithm {
                Algorithm::TokenBucket => {
                    Self::refill_of(entry, shape.is_synced) == applied.quota.refill()
                        && (shape.is_synced || is_noted)
                }
                Algorithm::SlidingWindow => is_noted,
                Algorithm::FixedWindow => {
                    let day = Window::billing_day_of(entry.state());
                    (day == applied.quota.billing_day() || day == 0) && is_noted
                }
            }
    }

    /// A key's state as another rate would have it, with nothing changed.
    #[inline]
    pub(super) fn view_under(&self, entry: &Entry, quota: Quota, now: Micros) -> (Rule<'_>, State) {
        let rule = self.rule_as(self.shape(), quota, now);
        (rule, rule.adopt(entry.state(), &self.rule_of(entry, now)))
    }

    /// Whether a charge may be stamped with the coarse clock.
    #[inline(always)]
    pub(super) fn trusts_coarse_clock(&self, algorithm: Algorithm, quota: Quota) -> bool {
        algorithm != Algorithm::TokenBucket || Bucket::drains_slowly(quota, self.window())
    }

    /// The same, with no arithmetic for the table's own quota.
    #[inline(always)]
    pub(super) fn applied_trusts_coarse_clock(
        &self,
        algorithm: Algorithm,
        applied: Applied,
    ) -> bool {
        match applied.is_own || algorithm != Algorithm::TokenBucket {
            true => self.trusts_coarse_clock(algorithm, applied.quota),
            false => self.base_trusts_coarse_clock.load(Relaxed),
        }
    }

    /// The time at which to rewrite a state. A bucket that is charged by the coarse clock is
    /// rewritten by it too, or its next check would find a trace of use from the future.
    pub(super) fn stamp(&self, quota: Quota) -> Micros {
        let is_coarse = self.is_bucket() && self.trusts_coarse_clock(self.algorithm, quota);
        if is_coarse { self.clock.coarse() } else { self.clock.now() }
    }

    /// A slot's contents for a state under this rate.
    #[inline(always)]
    pub(super) fn contents(&self, state: State, applied: Applied) -> Contents {
        let holds_limit = self.is_bucket() && !self.is_synced();
        let state = state | if holds_limit { Bucket::empty_at(applied.quota.refill()) } else { 0 };
        Contents { word: state | applied.flag(), extra: applied.quota.0 }
    }

    /// What other nodes have reported of a key that this one has not seen.
    #[inline]
    pub(super) fn remote_state(
        &self,
        feed: &Feed,
        digest: Digest,
        quota: Quota,
        now: impl Fn() -> Micros,
    ) -> State {
        let table = &feed.remote_usage;
        let Some(mut entry) = (table.len() > 0).then(|| table.find(feed.alias(digest))).flatten()
        else {
            return 0;
        };
        loop {
            let (_, state) = self.view_under(&entry, quota, now());
            if entry.is_unchanged() {
                return state;
            }
            if entry.reload() == Swap::Evicted {
                return 0;
            }
        }
    }

    /// The key's entry, made if need be. `None` if memory is short and no slot can be freed.
    #[inline]
    pub(super) fn enter(
        &self,
        key: &[u8],
        fingerprint: u64,
        applied: Applied,
    ) -> Option<Entry<'_>> {
        self.table.find(fingerprint).or_else(|| self.insert(key, fingerprint, applied))
    }

    /// [`Self::enter`] for a key that is likely to be new.
    #[inline]
    pub(super) fn enter_new(
        &self,
        key: &[u8],
        fingerprint: u64,
        applied: Applied,
    ) -> Option<Entry<'_>> {
        match self.table.seems_to_lack(fingerprint) {
            true => self.insert(key, fingerprint, applied),
            false => self.enter(key, fingerprint, applied),
        }
    }

    #[inline(never)]
    pub(super) fn insert(
        &self,
        key: &[u8],
        fingerprint: u64,
        applied: Applied,
    ) -> Option<Entry<'_>> {
        self.table.insert(fingerprint, self, |slot| {
            let Some(feed) = &self.feed else { return self.contents(0, applied) };
            let digest = Digest::of(key);
            feed.prepare(slot, digest);
            self.note_burst(slot, applied.own());
            let state = self.remote_state(feed, digest, applied.quota, || self.clock.now());
            self.contents(state, applied)
        })
    }

    /// Gives cost back here, and returns the part that the store must give back too.
    pub(crate) fn refund(&self, key: &[u8], cost: u64, receipt: Option<Receipt>) -> u64 {
        let refund = |entry: &Entry| {
            let now = self.stamp(self.quota_of(entry));
            self.rule_of(entry, now).refund(entry.state(), cost, receipt)
        };
        let entry = self.table.find(self.fingerprint(key));
        entry.and_then(|mut entry| entry.update(refund)).unwrap_or(cost)
    }

    /// How many windows have ended since the charge with this receipt. None has, for a bucket.
    pub(crate) fn windows_since(&self, own: Option<Quota>, receipt: Receipt) -> u64 {
        match (!self.is_bucket()).then(|| self.rule(own, self.clock.now())) {
            Some(Rule::Window(window)) => window.windows_since(receipt),
            _ => 0,
        }
    }

    /// Adds cost to the sliding window of a receipt, if that is the one before this. The caller
    /// tells the store.
    pub(crate) fn charge_previous(&self, key: &[u8], cost: u64, receipt: Receipt) {
        let charge = |entry: &Entry| match self.rule_of(entry, self.clock.now()) {
            Rule::Window(window) => (window.charge_previous(entry.state(), cost, receipt), ()),
            Rule::Bucket(_) => (entry.state(), ()),
        };
        if let Some(mut entry) = self.table.find(self.fingerprint(key)) {
            entry.update(charge);
        }
    }

    /// A rate now, and the state that the key with this fingerprint has under it.
    pub(crate) fn view(&self, fingerprint: u64, own: Option<Quota>) -> (Rule<'_>, State) {
        let (entry, now) = (self.table.find(fingerprint), self.clock.now());
        let state = entry.map_or(0, |it| self.view_under(&it, self.applied(own).quota, now).1);
        (self.rule(own, now), state)
    }

    /// The slot of the key with this fingerprint, if it has one.
    pub(crate) fn slot_of(&self, fingerprint: u64) -> Option<usize> {
        self.table.find_torn(fingerprint).map(|entry| entry.index())
    }

    /// Forgets every key's use.
    pub(crate) fn reset_all(&self) {
        for mut entry in self.table.entries() {
            entry.update(|_| (0, ()));
        }
    }

    /// Forgets the key's use here, including what is unsent.
    pub(crate) fn reset(&self, key: &[u8]) {
        let here = self.table.find(self.fingerprint(key));
        let feed = self.feed.as_deref();
        let remote = feed.and_then(|feed| feed.remote_usage.find(feed.alias(Digest::of(key))));
        for mut entry in here.into_iter().chain(remote) {
            entry.update(|_| (0, ()));
        }
    }

    /// The number of slots handed out. All keys are in the slots below it.
    pub(crate) fn slots(&self) -> usize {
        self.table.len()
    }

    /// Whether it has wanted memory or space that could not be had.
    pub(crate) fn has_run_short(&self) -> bool {
        self.table.has_run_short()
    }

    pub(crate) fn evictions(&self) -> u64 {
        let heard_of = self.feed.as_ref().map_or(0, |feed| feed.remote_usage.evictions());
        self.table.evictions() + heard_of
    }
}

impl EvictionPolicy for RateTable {
    #[inline]
    fn now(&self) -> Micros {
        // A window that the coarse clock has yet to reach would pass for one that is over.
        let is_brief = !self.is_bucket() && self.window() <= COARSE_LAG;
        if is_brief { self.clock.now() } else { self.clock.coarse() }
    }

    #[inline]
    fn rank(&self, entry: &Entry, now: Micros) -> EvictionRank {
        let (rule, state) = (self.rule_of(entry, now), entry.state());
        match rule.lapsed_for(state) {
            _ if entry.flags() & SWITCHING != 0 => EvictionRank::Pinned,
            Some(IDLE..) => EvictionRank::Idle,
            Some(_) => EvictionRank::Lapsed,
            None if state & REFUSED != 0 => EvictionRank::Refused(rule.used(state)),
            None => {
                EvictionRank::Used { is_unsent: rule.unsent(state) > 0, used: rule.used(state) }
            }
        }
    }

    fn evicted(&self, entry: &Entry) {
        if let Some(feed) = &self.feed {
            let unsent = self.rule_of(entry, self.clock.now()).unsent(entry.state());
            feed.dropped.fetch_add(unsent, Relaxed);
        }
    }

    fn reserve(&self, slots: usize) -> bool {
        self.feed.as_ref().is_none_or(|feed| feed.reserve(slots))
    }
}
