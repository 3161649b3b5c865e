//! The controls in force on a limiter, and what they make of one check.
//!
//! Controls have a table of their own, so no flood of keys can evict one. A *subject* is a key, or
//! the whole limiter as [`EVERY_KEY`]. A subject's first entry, its *head*, holds when its block
//! and its rate end. A further entry, a *part*, holds its quota for each window. For the whole
//! limiter, the dry run stands where a block would. Every other kind of control is a
//! [record](super::records). All times are readings of the table's clock.
//!
//! One word, the [`Summary`], tells a check whether to look at all. A writer changes the entries
//! and then the summary, whose version rises each time. A writer that lifts a control works the
//! summary out afresh from the entries, and may store that only if the version is the one from
//! before it looked. So whatever it missed is either added afterwards or makes it fail.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::rate_table::RateTable;
use super::side_table::{HEAD, SideTable};
use super::signals::Notify;
use crate::base::atomic::{AtomicBool, AtomicU64};
use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::key_prefix::split_prefix;
use crate::base::log::warn;
use crate::base::network::Network;
use crate::base::region::{Placed, Region};
use crate::base::text::quoted;
use crate::base::thread::spawn;
use crate::limit::control::{Access, Action, Cause, Control, EVERY_KEY, Effect, Order, Sample};
use crate::limit::options::Algorithm;
use crate::limit::quota::Quota;
use crate::limit::rate::{DAY, MAX_RATES, Rate, join};
use crate::limit::state::State;
use crate::table::eviction::{EvictionPolicy, EvictionRank};
use crate::table::map::Table;
use crate::table::slot::Entry;
use crate::table::slot_set::SlotSet;

/// Beyond this many entries, new bans compete for room.
pub(crate) const CONTROL_ENTRIES: usize = if cfg!(tidegate_loom) { 4 } else { 1_000_000 };

/// The part of [`EVERY_KEY`] that has an operator's last change to a shared table.
const LAST_CHANGE: u64 = 1;
/// In that part, the high half of a value whose low half is the slot of a record.
const IN_SLOT: u64 = u32::MAX as u64;
/// Set in the numbers of the parts of [`EVERY_KEY`] that have the cap on a window.
const CAP: u64 = 1 << 62;
/// How long a key's bans are remembered after the last has ended.
const BANS_REMEMBERED: Micros = DAY;
const AT_MOST: Effect = Effect::AtMost(Vec::new());
/// Later than any reading.
const NEVER: Micros = 1 << 51;

/// A subject's first entry: when its block and its rate end.
#[derive(Clone, Copy, Default)]
struct Head {
    blocked_until: Micros,
    rated_until: Micros,
    /// A block's [`Cause`], or whether the dry run is on.
    detail: u8,
}

impl Head {
    #[inline(always)]
    fn unpack(state: State) -> Self {
        let rated_until = (state >> 24) as u64 & (2 * NEVER - 1);
        Self { blocked_until: (state >> 76) as u64, rated_until, detail: (state >> 12) as u8 }
    }

    fn pack(self) -> State {
        let detail = if self.blocked_until == 0 { 0 } else { self.detail };
        u128::from(self.blocked_until) << 76
            | u128::from(self.rated_until) << 24
            | u128::from(detail) << 12
    }

    /// When its block and its ban end. It has one of them at most.
    fn block_and_ban(self) -> [Micros; 2] {
        if self.detail == Cause::Ban as u8 {
            [0, self.blocked_until]
        } else {
            [self.blocked_until, 0]
        }
    }

    #[inline(always)]
    fn ends(self) -> Micros {
        self.blocked_until.max(self.rated_until)
    }
}

/// A part's state: when it ends, and a value.
pub(super) fn pack_part(ends: Micros, value: u64) -> State {
    u128::from(ends) << 76 | u128::from(value) << 12
}

pub(super) fn unpack_part(state: State) -> (Micros, u64) {
    ((state >> 76) as u64, (state >> 12) as u64)
}

/// From the top: which kinds of record may be in force, a version, whether keys and whether the
/// limiter may have controls, and the second by which all have ended.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Summary(u64);

impl Summary {
    const ON_LIMITER: u64 = 1 << 32;
    const ON_KEYS: u64 = 1 << 33;
    const VERSION: u64 = 1 << 34;
    const VERSIONS: u64 = Self::SAMPLES - Self::VERSION;
    const SAMPLES: u64 = 1 << 60;
    const CAPS: u64 = 1 << 61;
    const EXEMPTS: u64 = 1 << 62;
    const ON_NETWORKS: u64 = 1 << 63;

    /// The bits that a control sets. With none, it bears on no check.
    fn bits_for(Control { subject, effect, .. }: &Control) -> u64 {
        match effect {
            Effect::Network { .. } => Self::ON_NETWORKS,
            Effect::Exempt => Self::EXEMPTS | Self::ON_KEYS,
            Effect::AtMost(_) => Self::CAPS | Self::ON_LIMITER,
            Effect::Sample(Sample::Admissions) => Self::SAMPLES,
            Effect::Sample(_) | Effect::Bans { .. } | Effect::Prefix(_) => 0,
            _ if *subject == EVERY_KEY => Self::ON_LIMITER,
            _ => Self::ON_KEYS,
        }
    }

    #[inline(always)]
    fn has(self, bits: u64) -> bool {
        self.0 & bits != 0
    }

    #[inline(always)]
    fn ends(self) -> Micros {
        u64::from(self.0 as u32) * SECOND
    }

    fn next(self) -> Self {
        Self(self.0 & !Self::VERSIONS | self.0.wrapping_add(Self::VERSION) & Self::VERSIONS)
    }

    fn cleared(self) -> Self {
        Self(self.0 & Self::VERSIONS)
    }

    fn with(self, control: &Control) -> Self {
        match Self::bits_for(control) {
            0 => self,
            bits => {
                Self(self.0 >> 32 << 32 | bits | self.ends().max(control.ends).div_ceil(SECOND))
            }
        }
    }
}

/// The heads that bear on one check.
#[derive(Clone, Copy)]
pub(crate) struct Ruling {
    subject: Digest,
    key: Head,
    limiter: Head,
    now: Micros,
    is_capped: bool,
    pub is_exempt: bool,
}

impl Ruling {
    /// Zero if the key is not blocked.
    #[inline]
    pub(crate) fn blocked_for(&self) -> Micros {
        self.key.blocked_until.saturating_sub(self.now)
    }

    pub(crate) fn blocked_until(&self) -> Micros {
        self.key.blocked_until
    }

    #[inline]
    pub(crate) fn dry_run(&self) -> Option<bool> {
        (self.limiter.blocked_until > self.now).then_some(self.limiter.detail != 0)
    }
}

pub(crate) struct Controls {
    /// False only while nobody can have written to the table.
    is_watched: AtomicBool,
    /// The summary under which this process last found nothing in force.
    quiet: AtomicU64,
    side: SideTable,
    /// The limiter's windows, shortest first.
    rates: Vec<(Rate, Algorithm)>,
    /// For a table that operators write to: the limiter's name, the summary last seen, and the
    /// number of the change last logged.
    log: Option<(String, AtomicU64, AtomicU64)>,
    /// For a remote store: the slots of bans that it has not been told of, and how to call for
    /// that.
    bans: Option<SlotSet>,
    pub(crate) notify: Notify,
    /// The length of the last of those bans.
    ban_length: Placed<AtomicU64>,
}

impl Controls {
    pub(super) fn private(side: SideTable, rates: Vec<(Rate, Algorithm)>, is_synced: bool) -> Self {
        let bans = is_synced.then(SlotSet::default);
        let (is_watched, quiet) = (AtomicBool::new(false), AtomicU64::new(0));
        let (notify, ban_length) = Default::default();
        Self { is_watched, quiet, side, rates, log: None, bans, notify, ban_length }
    }

    /// For a host's limiter, whose leader sends the bans of every process. `None` if there is no
    /// room.
    pub(super) fn within(self, region: &Arc<Region>) -> Option<Self> {
        Some(Self {
            is_watched: AtomicBool::new(true),
            bans: Some(SlotSet::within(Some(region), Table::most_slots(CONTROL_ENTRIES))?),
            notify: Notify::within(Some(region))?,
            ban_length: Placed::within(Some(region))?,
            ..self
        })
    }

    /// Over a table that other processes write to.
    pub(crate) fn shared(side: SideTable, name: &str, rates: Vec<(Rate, Algorithm)>) -> Self {
        let logged = AtomicU64::new(unpack_part(side.get(EVERY_KEY, LAST_CHANGE)).0);
        let log = Some((quoted(name), AtomicU64::new(0), logged));
        Self { is_watched: AtomicBool::new(true), log, ..Self::private(side, rates, false) }
    }

    pub(crate) fn side(&self) -> &SideTable {
        &self.side
    }

    #[inline(always)]
    fn summary(&self) -> Summary {
        Summary(self.side.table.extra().load(Acquire))
    }

    /// False if a check need not ask for a [`Self::ruling`].
    #[inline(always)]
    pub(crate) fn may_apply(&self) -> bool {
        self.is_watched.load(Acquire) && self.summary().0 != self.quiet.load(Relaxed)
    }

    /// A number that changes whenever a control is imposed.
    #[inline]
    pub(crate) fn version(&self) -> u32 {
        (self.summary().0 / Summary::VERSION) as u32
    }

    /// `None` if nothing is imposed on this key of `table`.
    #[inline(always)]
    pub(crate) fn ruling(&self, table: &RateTable, key: &[u8], fingerprint: u64) -> Option<Ruling> {
        let summary = self.summary();
        if self.log.as_ref().is_some_and(|(_, seen, _)| seen.load(Relaxed) != summary.0) {
            self.log_change(summary);
        }
        let (mut subject, mut own) = (EVERY_KEY, 0);
        if summary.has(Summary::ON_KEYS) {
            subject = self.side.subject_in(table, key, fingerprint);
            own = self.side.get(subject, HEAD);
        }
        if summary.has(Summary::ON_NETWORKS | Summary::EXEMPTS)
            || summary.has(Summary::ON_KEYS) && split_prefix(key).is_some()
        {
            return self.rule_widely(summary, (subject, Head::unpack(own)), key);
        }
        // Reading the clock would cost as much as the rest, so only one key in 16 checks for
        // expiry.
        if own == 0 && !summary.has(Summary::ON_LIMITER) && !fingerprint.is_multiple_of(16) {
            return None;
        }
        self.rule(summary, subject, Head::unpack(own), false, self.side.clock.coarse())
    }

    /// For a key that controls other than its head can bear on: an exemption, a network's, or those
    /// of the client whose route or preflights it counts.
    #[inline(never)]
    fn rule_widely(&self, summary: Summary, own: (Digest, Head), key: &[u8]) -> Option<Ruling> {
        let now = self.side.clock.coarse();
        let client = match split_prefix(key).filter(|_| summary.has(Summary::ON_KEYS)) {
            Some((_, client)) => {
                let client = self.side.subject(client);
                (client, Head::unpack(self.side.get(client, HEAD)))
            }
            None => own,
        };
        let [blocks, bans] =
            [0, 1].map(|at| [own, client].map(|(_, head)| (head.block_and_ban()[at], false)));
        let exemption = |subject| match summary.has(Summary::EXEMPTS) {
            true => (self.record(subject, &Effect::Exempt).0, true),
            false => (0, true),
        };
        let address = summary.has(Summary::ON_NETWORKS).then(|| Network::of_key(key)).flatten();
        let networks = address.into_iter().flat_map(|address| self.networks_around(address));
        let of_keys = [blocks[0], exemption(own.0), blocks[1], exemption(client.0)];
        let access = Access::of(of_keys.into_iter().chain(networks).chain(bans), now);
        let blocked_until = if let Access::BlockedUntil(ends) = access { ends } else { 0 };
        let (subject, rated) = if own.1.rated_until > now { own } else { client };
        self.rule(summary, subject, Head { blocked_until, ..rated }, access == Access::Exempt, now)
    }

    #[inline(never)]
    fn rule(
        &self,
        summary: Summary,
        subject: Digest,
        key: Head,
        is_exempt: bool,
        coarse: Micros,
    ) -> Option<Ruling> {
        let has_own = summary.has(Summary::ON_LIMITER);
        let limiter = Head::unpack(if has_own { self.side.get(EVERY_KEY, HEAD) } else { 0 });
        if coarse >= summary.ends() {
            self.quiet.store(summary.0, Relaxed);
        }
        let now = if key.blocked_until > coarse { self.side.clock.now() } else { coarse };
        let is_capped = summary.has(Summary::CAPS) && self.record(EVERY_KEY, &AT_MOST).0 > now;
        // By the coarse clock, since a block that has only just ended may have an exemption behind
        // it.
        let applies = key.ends().max(limiter.ends()) > coarse || is_capped || is_exempt;
        applies.then_some(Ruling { subject, key, limiter, now, is_capped, is_exempt })
    }

    /// Whether a check must offer its admission to the tally.
    #[inline(always)]
    pub(crate) fn samples_admissions(&self) -> bool {
        self.summary().has(Summary::SAMPLES)
    }

    /// Whether admissions are still being sampled. If not, it clears the summary's bit, so that
    /// later checks need not ask.
    pub(crate) fn goes_on_sampling(&self, now: Micros) -> bool {
        let before = self.summary();
        let goes_on = self.record(EVERY_KEY, &Effect::Sample(Sample::Admissions)).0 > now;
        if !goes_on {
            let after = before.next().0 & !Summary::SAMPLES;
            let _ = self.side.table.extra().compare_exchange(before.0, after, AcqRel, Acquire);
        }
        goes_on
    }

    /// Whether an operator has turned the dry run on or off.
    pub(crate) fn dry_run(&self) -> Option<bool> {
        if !self.summary().has(Summary::ON_LIMITER) {
            return None;
        }
        let limiter = Head::unpack(self.side.get(EVERY_KEY, HEAD));
        (limiter.blocked_until > self.side.clock.coarse()).then_some(limiter.detail != 0)
    }

    /// The quota for the table with this number, given the one from `with_rate`.
    #[inline]
    pub(crate) fn quota(
        &self,
        ruling: &Ruling,
        number: usize,
        table: &RateTable,
        own: Option<Quota>,
    ) -> Option<Quota> {
        let of = |subject, head: Head| {
            let quota = (head.rated_until > ruling.now)
                .then(|| self.quota_of(subject, self.part_of(number), ruling.now))??;
            Some(quota.in_place_of(|| table.applied(own).quota, table.algorithm))
        };
        of(ruling.subject, ruling.key).or_else(|| {
            let usual = own.or_else(|| of(EVERY_KEY, ruling.limiter));
            let cap = ruling
                .is_capped
                .then(|| self.quota_of(EVERY_KEY, CAP | self.part_of(number), ruling.now));
            let uncapped = table.applied(usual).quota;
            let capped = cap.flatten().map(|cap| uncapped.at_most(cap, table.algorithm));
            capped.filter(|capped| *capped != uncapped).or(usual)
        })
    }

    /// Processes that share the table may differ in their windows.
    #[inline]
    fn part_of(&self, table: usize) -> u64 {
        let (rate, algorithm) = self.rates[table];
        rate.window << 2 | algorithm as u64
    }

    #[inline]
    fn quota_of(&self, subject: Digest, part: u64, now: Micros) -> Option<Quota> {
        let (ends, quota) = unpack_part(self.side.get(subject, part));
        (ends > now).then_some(Quota(quota))
    }

    /// The part that has a window's quota, for an effect that has rates.
    fn part_for(&self, effect: &Effect, table: usize) -> u64 {
        self.part_of(table) | if matches!(effect, Effect::AtMost(_)) { CAP } else { 0 }
    }

    pub(super) fn rates_of(&self, subject: Digest, like: &Effect, now: Micros) -> Vec<Rate> {
        let rate = |(table, (rate, algorithm)): (usize, &(Rate, Algorithm))| {
            Some(
                self.quota_of(subject, self.part_for(like, table), now)?
                    .rate(rate.window, *algorithm),
            )
        };
        self.rates.iter().enumerate().filter_map(rate).collect()
    }

    /// The subject's control of the same kind as `like`. Its end is zero if there is none.
    fn control(&self, subject: Digest, head: Head, like: &Effect, now: Micros) -> Control {
        let (effect, ends) = match like {
            Effect::Rate(_) if head.rated_until <= now => (Effect::Rate(Vec::new()), 0),
            Effect::Rate(_) => (Effect::Rate(self.rates_of(subject, like, now)), head.rated_until),
            Effect::Prefix(prefix) => (like.clone(), self.prefix_listed_until(prefix)),
            Effect::DryRun(_) => (Effect::DryRun(head.detail != 0), head.blocked_until),
            Effect::Block(_) => {
                let cause = Cause::ALL.get(usize::from(head.detail)).unwrap_or(&Cause::Operator);
                (Effect::Block(*cause), head.blocked_until)
            }
            _ => return self.recorded(subject, like, now),
        };
        Control { subject, effect, ends: if ends > now { ends } else { 0 } }
    }

    /// The subject's control of the same kind as `like`. Its end is zero if there is none.
    pub(crate) fn get(&self, subject: Digest, like: &Effect) -> Control {
        let head = Head::unpack(self.side.get(subject, HEAD));
        self.control(subject, head, like, self.side.clock.now())
    }

    pub(crate) fn in_force(&self) -> impl Iterator<Item = Control> {
        let now = self.side.clock.now();
        let heads = self.side.heads().map(|(subject, state)| (subject, Head::unpack(state)));
        let heads = heads.filter(move |(_, head)| head.ends() > now);
        let imposed = heads.flat_map(move |(subject, head)| {
            let controls =
                Effect::kinds_for(subject).map(|it| self.control(subject, head, &it, now));
            controls.into_iter().filter(|control| control.ends != 0)
        });
        let records =
            (0..self.side.table.len()).filter_map(move |slot| self.recorded_at(slot, now));
        imposed.chain(records.filter(|control| control.ends != 0)).chain(self.prefixes())
    }

    /// Carries out orders, and gives `done` each with the control that it found, or why it failed.
    pub(crate) fn carry_out<'o>(
        &self,
        orders: impl IntoIterator<Item = &'o Order>,
        mut done: impl FnMut(&Order, Result<Control, String>),
    ) {
        let mut is_overstated = false;
        for order in orders {
            let Control { subject, effect, ends } = &order.control;
            let former = self.get(*subject, effect);
            let is_cut_short = match order.action {
                Action::Lift => former.ends != 0,
                action => action == Action::Replace && *ends + SECOND < former.ends,
            };
            is_overstated |= is_cut_short
                && match Summary::bits_for(&former) {
                    0 => false,
                    Summary::ON_KEYS => former.ends + SECOND > self.summary().ends(),
                    _ => true,
                };
            done(order, self.write(order).map(|_| former));
        }
        if is_overstated {
            self.summarize();
        }
    }

    /// [`Self::carry_out`] for one order.
    pub(crate) fn apply(&self, order: &Order) -> Result<(), String> {
        let mut outcome = Ok(());
        self.carry_out([order], |_, former| outcome = former.map(drop));
        outcome
    }

    /// Returns the slot of the subject's head, or of the record.
    fn write(&self, Order { action, control, .. }: &Order) -> Result<usize, String> {
        let (subject, now) = (control.subject, self.side.clock.now());
        let is_over = *action == Action::Lift || control.ends <= now;
        let ends = if is_over { 0 } else { control.ends };
        let no_room = || String::from("there is no room for another control");
        match &control.effect {
            _ if *action == Action::Look => return Ok(0),
            Effect::Prefix(_) if is_over => return Ok(0),
            Effect::Prefix(prefix) => return self.list_prefix(prefix, ends).map(|()| 0),
            effect @ (Effect::Rate(rates) | Effect::AtMost(rates)) => {
                let quotas = quotas_of(if is_over { &[] } else { rates }, &self.rates)?;
                for (table, quota) in quotas.iter().enumerate().take(self.rates.len()) {
                    let state = quota.map_or(0, |quota| pack_part(ends, quota.0));
                    let part = self.part_for(effect, table);
                    self.side.update(subject, part, self, |_| state).ok_or_else(no_room)?;
                }
            }
            _ => {}
        }
        let write_head = |detail| self.write_head(subject, *action, detail, ends, now);
        let slot = match control.effect {
            Effect::Block(cause) => write_head(Some(cause as u8)),
            Effect::DryRun(is_on) => write_head(Some(is_on.into())),
            Effect::Rate(_) => write_head(None),
            _ => self.write_record(*action, control, ends),
        };
        let slot = slot.ok_or_else(no_room)?;
        if !is_over && Summary::bits_for(control) != 0 {
            let add = |word| Some(Summary(word).with(control).next().0);
            let _ = self.side.table.extra().fetch_update(AcqRel, Acquire, add);
            self.is_watched.store(true, Release);
        }
        Ok(slot)
    }

    /// With no `detail`, it is the end of the rate that is written.
    fn write_head(
        &self,
        subject: Digest,
        action: Action,
        detail: Option<u8>,
        ends: Micros,
        now: Micros,
    ) -> Option<usize> {
        let change = |state| {
            let head = Head::unpack(state);
            match (detail, action) {
                (None, _) => Head { rated_until: ends, ..head },
                (_, Action::Extend) if head.blocked_until >= ends => head,
                (_, Action::Ban) if head.blocked_until > now => head,
                (Some(detail), _) => Head { blocked_until: ends, detail, ..head },
            }
            .pack()
        };
        Some(self.side.update(subject, HEAD, self, change)?.0)
    }

    /// Recomputes the summary from the entries. If a writer gets in between, the old summary stays,
    /// which only makes checks look when they need not.
    fn summarize(&self) {
        let before = self.summary();
        let after = self.in_force().fold(before.cleared().next(), |summary, it| summary.with(&it));
        let _ = self.side.table.extra().compare_exchange(before.0, after.0, AcqRel, Acquire);
    }

    /// Blocks a key for this long unless it is blocked, and has any remote store told. It takes no
    /// lock.
    #[cold]
    pub(crate) fn ban(&self, table: &RateTable, key: &[u8], fingerprint: u64, length: Micros) {
        self.start_ban(self.side.subject_in(table, key, fingerprint), length, None);
    }

    /// [`Self::ban`] for the next of these lengths, or again for the last. Returns the length.
    #[cold]
    pub(crate) fn ban_in_steps(
        &self,
        table: &RateTable,
        key: &[u8],
        fingerprint: u64,
        lengths: &[Micros],
    ) -> Micros {
        if let [length] = *lengths {
            self.ban(table, key, fingerprint, length);
            return length;
        }
        let (subject, now) = (self.side.subject_in(table, key, fingerprint), self.side.clock.now());
        // The history is written after the ban and read before it, so racing threads take one step.
        let count = match self.recorded(subject, &Effect::NO_BANS, now) {
            Control { effect: Effect::Bans { count, .. }, ends: 1.., .. } => count,
            _ => 0,
        };
        if let left @ 1.. =
            Head::unpack(self.side.get(subject, HEAD)).blocked_until.saturating_sub(now)
        {
            return left;
        }
        let length = lengths[usize::from(count).min(lengths.len() - 1)];
        self.start_ban(subject, length, Some(count.saturating_add(1)));
        length
    }

    /// With `count`, the key's history then has so many bans.
    fn start_ban(&self, subject: Digest, length: Micros, count: Option<u8>) {
        let ends = self.side.clock.now() + length;
        let Ok(slot) = self.write(&Action::Ban.of(subject, Effect::Block(Cause::Ban), ends)) else {
            return;
        };
        if let Some(count) = count {
            let _ = self.write(&Action::Extend.of(
                subject,
                Effect::Bans { count, length },
                ends + BANS_REMEMBERED,
            ));
        }
        self.ban_length.store(length, Relaxed);
        self.flag_ban(slot);
    }

    fn flag_ban(&self, slot: usize) {
        if let Some(bans) = &self.bans {
            self.notify.wake(bans.reserve(slot + 1) && bans.insert_always(slot));
        }
    }

    /// Undoes [`Self::drain_bans`] for a ban that the store has not confirmed.
    pub(crate) fn put_back_ban(&self, ban: &Control) {
        if let Some((slot, 1..)) = self.side.update(ban.subject, HEAD, self, |head| head) {
            self.flag_ban(slot);
        }
    }

    /// An order that forgets a key's bans, if this one lifts its block and it has had any.
    pub(crate) fn forgetting_of_bans(&self, order: &Order) -> Option<Order> {
        let frees =
            order.action == Action::Lift && matches!(order.control.effect, Effect::Block(_));
        let history = frees.then(|| self.get(order.control.subject, &Effect::NO_BANS))?;
        (history.ends != 0).then(|| Action::Lift.on(history))
    }

    /// Visits the bans that have started here since the last call.
    pub(crate) fn drain_bans(&self, mut visit: impl FnMut(Order)) {
        let Some(bans) = &self.bans else { return };
        bans.drain(self.side.table.len(), |slot| {
            let Some((subject, state)) = self.side.head_at(slot) else { return };
            let (like, now) = (Effect::Block(Cause::Ban), self.side.clock.now());
            let ban = self.control(subject, Head::unpack(state), &like, now);
            if ban.effect == like && ban.ends != 0 {
                let history =
                    Some(self.recorded(subject, &Effect::NO_BANS, now)).filter(|it| it.ends != 0);
                let length = match history {
                    Some(Control { effect: Effect::Bans { length, .. }, .. }) => length,
                    _ => self.ban_length.load(Relaxed),
                };
                let age = (now + length).saturating_sub(ban.ends);
                visit(Order { age, ..Action::Ban.on(ban) });
                if let Some(history) = history {
                    visit(Order { age, ..Action::Extend.on(history) });
                }
            }
        });
    }

    /// Records an operator's change, for the processes that share the table to log.
    pub(crate) fn note_change(&self, control: &Control, changes: u64) {
        let is_rate = u64::from(matches!(control.effect, Effect::Rate(_)));
        let value = match self.slot_of_record(control) {
            Some(slot) => IN_SLOT << 32 | slot as u64,
            None => (control.subject.0 >> 64) as u64,
        };
        let note = |state| {
            let number = (unpack_part(state).0 & !1) + 2 * changes;
            pack_part(NEVER | number | is_rate, value)
        };
        self.side.update(EVERY_KEY, LAST_CHANGE, self, note);
        let _ =
            self.side.table.extra().fetch_update(AcqRel, Acquire, |it| Some(Summary(it).next().0));
    }

    #[cold]
    fn log_change(&self, summary: Summary) {
        let Some((name, seen, logged)) = &self.log else { return };
        seen.store(summary.0, Relaxed);
        let (number, high) = unpack_part(self.side.get(EVERY_KEY, LAST_CHANGE));
        let former = logged.fetch_max(number, Relaxed);
        if number <= former {
            return;
        }
        let (subject, now) = (Digest(u128::from(high) << 64), self.side.clock.now());
        let control = match high >> 32 {
            IN_SLOT => self.recorded_at(high as u32 as usize, now),
            _ => Some(self.get(subject, &Effect::kinds_for(subject)[number as usize % 2])),
        };
        let Some(control) = control else { return };
        let others = number % NEVER / 2 - former % NEVER / 2;
        let line = describe_change(
            &control.moved(now, self.side.clock.unix(now)),
            others.saturating_sub(1),
        );
        // The logger is the user's, and must not hold up this check.
        let line = format!("limiter {name}: {line}");
        let _ = spawn("tidegate-log", move || warn(&line));
    }

    /// Forgets everything, also what has ended, so that the clock can be set back.
    pub(crate) fn clear(&self) {
        self.side.clear();
        self.summarize();
    }

    /// Lifts every block and ban, and forgets the bans so far.
    pub(crate) fn lift_blocks(&self) {
        let blocks = self.in_force().filter(|it| {
            matches!(
                it.effect,
                Effect::Block(_) | Effect::Bans { .. } | Effect::Network { is_exempt: false, .. }
            )
        });
        let orders: Vec<_> = blocks.map(|control| Action::Lift.on(control)).collect();
        self.carry_out(&orders, |_, _| {});
    }
}

/// A node's log line for an operator's change, whose end is a Unix time.
pub(crate) fn describe_change(control: &Control, others: u64) -> String {
    let more = match others {
        0 => String::new(),
        1 => " (and 1 other change)".into(),
        _ => format!(" (and {others} other changes)"),
    };
    format!("by an operator's order, {}{more}", control.describe())
}

/// The quota that some rates give each of a limiter's windows, or why they do not fit it.
pub(crate) fn quotas_of(
    rates: &[Rate],
    limiter: &[(Rate, Algorithm)],
) -> Result<[Option<Quota>; MAX_RATES], String> {
    let mut quotas = [None; MAX_RATES];
    for rate in rates {
        let mut tables =
            quotas.iter_mut().zip(limiter).filter(|(_, it)| it.0.window == rate.window);
        let Some((quota, (_, algorithm))) = tables.next() else {
            let has = join(limiter.iter().map(|(rate, _)| *rate));
            return Err(format!("`{rate}` has a window that the limiter lacks: it has `{has}`"));
        };
        *quota = Some(Quota::of(*rate, *algorithm).map_err(|error| error.to_string())?);
        // During a deploy that changes the algorithm, nodes have either.
        tables.for_each(|(quota, (_, algorithm))| *quota = Quota::of(*rate, *algorithm).ok());
    }
    Ok(quotas)
}

impl EvictionPolicy for Controls {
    fn now(&self) -> Micros {
        self.side.clock.coarse()
    }

    fn rank(&self, entry: &Entry, now: Micros) -> EvictionRank {
        let (head, is_head) = (Head::unpack(entry.state()), SideTable::is_head(entry));
        let is_ban = is_head && head.detail == Cause::Ban as u8 && head.rated_until <= now;
        match if is_head { head.ends() } else { unpack_part(entry.state()).0 }.saturating_sub(now) {
            0 => EvictionRank::Idle,
            left if is_ban => EvictionRank::Used { is_unsent: false, used: left },
            _ if SideTable::is_listed(entry) && Self::is_ban_history(entry.state()) => {
                EvictionRank::Used { is_unsent: false, used: 0 }
            }
            _ => EvictionRank::Pinned,
        }
    }
}
