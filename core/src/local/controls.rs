//! The controls in force on a limiter: blocks, bans, other rates and the dry run.
//!
//! They have a table of their own, so no flood of keys can push one out. A subject's head holds when
//! its block and its rate end, and a further entry holds its quota for each window. For
//! [`EVERY_KEY`], the dry run stands where a block would. All times are readings of the table's clock.
//!
//! One word, the [`Summary`], tells a check whether to look at all. A writer changes the entries and
//! then the summary, whose version rises each time. A lifting works it out afresh from the entries,
//! and may store that only if the version is the one from before it looked. So whatever it missed is
//! either added afterwards or makes it fail.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::rate_table::RateTable;
use super::side_table::{HEAD, SideTable};
use super::signals::Notify;
use crate::base::atomic::{AtomicBool, AtomicU64};
use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::key_prefix::split_prefix;
use crate::base::log::warn;
use crate::base::text::quoted;
use crate::base::thread::spawn;
use crate::limit::control::{Action, Cause, Control, EVERY_KEY, Effect, Order};
use crate::limit::options::Algorithm;
use crate::limit::quota::Quota;
use crate::limit::rate::{MAX_RATES, Rate, join};
use crate::limit::state::State;
use crate::table::eviction::{EvictionPolicy, EvictionRank};
use crate::table::marks::Marks;
use crate::table::slot::Entry;

/// Beyond this many entries, new bans compete for room.
pub(crate) const CONTROL_ENTRIES: usize = if cfg!(tidegate_loom) { 4 } else { 1_000_000 };

/// The part of [`EVERY_KEY`] that has an operator's last change to a shared table.
const LAST_CHANGE: u64 = 1;
/// Later than any reading.
const NEVER: Micros = 1 << 51;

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

/// From the top: a version, whether keys and whether the limiter may have controls, and the second by
/// which all have ended.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Summary(u64);

impl Summary {
    const ON_LIMITER: u64 = 1 << 32;
    const ON_KEYS: u64 = 1 << 33;
    const VERSION: u64 = 1 << 34;

    #[inline(always)]
    fn ends(self) -> Micros {
        u64::from(self.0 as u32) * SECOND
    }

    fn next(self) -> Self {
        Self(self.0.wrapping_add(Self::VERSION))
    }

    fn cleared(self) -> Self {
        Self(self.0 & !(Self::VERSION - 1))
    }

    fn with(self, subject: Digest, ends: Micros) -> Self {
        let on = if subject == EVERY_KEY { Self::ON_LIMITER } else { Self::ON_KEYS };
        Self(self.0 >> 32 << 32 | on | self.ends().max(ends).div_ceil(SECOND))
    }
}

/// The heads that bear on one check.
#[derive(Clone, Copy)]
pub(crate) struct Ruling {
    subject: Digest,
    key: Head,
    limiter: Head,
    now: Micros,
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
    /// For a table that operators write to: the limiter's name, the summary last seen, and the number
    /// of the change last logged.
    log: Option<(String, AtomicU64, AtomicU64)>,
    /// For a remote store: the slots of bans that it has not been told of, and how to call for that.
    bans: Option<Marks>,
    pub(crate) notify: Notify,
    /// The length of the last of them.
    ban_length: std::sync::atomic::AtomicU64,
}

impl Controls {
    pub(super) fn private(side: SideTable, rates: Vec<(Rate, Algorithm)>, is_synced: bool) -> Self {
        let bans = is_synced.then(Marks::default);
        let (is_watched, quiet) = (AtomicBool::new(false), AtomicU64::new(0));
        let (notify, ban_length) = Default::default();
        Self { is_watched, quiet, side, rates, log: None, bans, notify, ban_length }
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

    /// `None` if nothing is imposed on this key of `table`.
    #[inline(always)]
    pub(crate) fn ruling(&self, table: &RateTable, key: &[u8], fingerprint: u64) -> Option<Ruling> {
        let summary = self.summary();
        if self.log.as_ref().is_some_and(|(_, seen, _)| seen.load(Relaxed) != summary.0) {
            self.log_change(summary);
        }
        let (mut subject, mut own) = (EVERY_KEY, 0);
        if summary.0 & Summary::ON_KEYS != 0 {
            subject = self.side.subject_in(table, key, fingerprint);
            own = self.side.get(subject, HEAD);
            if let Some((_, client)) = split_prefix(key) {
                return self.rule_with_client(summary, subject, Head::unpack(own), client);
            }
            // Reading the clock would cost as much as the rest, so most keys leave that to a few.
            if own == 0 && summary.0 & Summary::ON_LIMITER == 0 && !fingerprint.is_multiple_of(16) {
                return None;
            }
        }
        self.rule(summary, subject, Head::unpack(own))
    }

    /// A client's block and override hold for its prefixed keys, which can have their own too.
    #[inline(never)]
    fn rule_with_client(
        &self,
        summary: Summary,
        subject: Digest,
        own: Head,
        client: &[u8],
    ) -> Option<Ruling> {
        let client = self.side.subject(client);
        let of_client = Head::unpack(self.side.get(client, HEAD));
        let has_own_rate = own.rated_until != 0 && own.rated_until > self.side.clock.coarse();
        let (subject, rated) = if has_own_rate { (subject, own) } else { (client, of_client) };
        let blocked_until = own.blocked_until.max(of_client.blocked_until);
        self.rule(summary, subject, Head { blocked_until, ..rated })
    }

    #[inline(never)]
    fn rule(&self, summary: Summary, subject: Digest, key: Head) -> Option<Ruling> {
        let has_own = summary.0 & Summary::ON_LIMITER != 0;
        let limiter = Head::unpack(if has_own { self.side.get(EVERY_KEY, HEAD) } else { 0 });
        let ends = key.ends().max(limiter.ends());
        let now = self.side.clock.coarse();
        if now >= summary.ends() {
            self.quiet.store(summary.0, Relaxed);
        }
        let now = if key.blocked_until > now { self.side.clock.now() } else { now };
        (ends > now).then_some(Ruling { subject, key, limiter, now })
    }

    /// Whether an operator has turned the dry run on or off.
    pub(crate) fn dry_run(&self) -> Option<bool> {
        (self.summary().0 & Summary::ON_LIMITER != 0).then_some(())?;
        let limiter = Head::unpack(self.side.get(EVERY_KEY, HEAD));
        (limiter.blocked_until > self.side.clock.coarse()).then_some(limiter.detail != 0)
    }

    /// The quota for the table with this number, given the one from `with_rate`.
    #[inline]
    pub(crate) fn quota(
        &self,
        ruling: &Ruling,
        (number, table): (usize, &RateTable),
        own: Option<Quota>,
    ) -> Option<Quota> {
        let of = |subject, head: Head| {
            let quota = (head.rated_until > ruling.now)
                .then(|| self.quota_of(subject, number, ruling.now))??;
            table.expect(quota);
            Some(quota.in_place_of(|| table.applied(own).quota, table.algorithm))
        };
        of(ruling.subject, ruling.key).or(own).or_else(|| of(EVERY_KEY, ruling.limiter))
    }

    /// Processes that share the table may differ in their windows.
    #[inline]
    fn part_of(&self, table: usize) -> u64 {
        let (rate, algorithm) = self.rates[table];
        rate.window << 2 | algorithm as u64
    }

    #[inline]
    fn quota_of(&self, subject: Digest, table: usize, now: Micros) -> Option<Quota> {
        let (ends, quota) = unpack_part(self.side.get(subject, self.part_of(table)));
        (ends > now).then_some(Quota(quota))
    }

    /// The subject's control of the same kind as `like`. Its end is zero if there is none.
    fn control(&self, subject: Digest, head: Head, like: &Effect, now: Micros) -> Control {
        let rate = |(table, (rate, algorithm)): (usize, &(Rate, Algorithm))| {
            Some(self.quota_of(subject, table, now)?.rate(rate.window, *algorithm))
        };
        let (effect, ends) = match like {
            Effect::Rate(_) => {
                let rates = self.rates.iter().enumerate().filter_map(rate);
                (Effect::Rate(rates.collect()), head.rated_until)
            }
            Effect::Prefix(prefix) => (like.clone(), self.prefix_listed_until(prefix)),
            Effect::DryRun(_) => (Effect::DryRun(head.detail != 0), head.blocked_until),
            Effect::Block(_) => {
                let cause = Cause::ALL.get(usize::from(head.detail)).unwrap_or(&Cause::Operator);
                (Effect::Block(*cause), head.blocked_until)
            }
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
        imposed.chain(self.prefixes())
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
                && (*subject == EVERY_KEY || former.ends + SECOND > self.summary().ends());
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

    /// Returns the slot of the subject's head.
    fn write(&self, Order { action, control, .. }: &Order) -> Result<usize, String> {
        let (subject, now) = (control.subject, self.side.clock.now());
        let is_over = *action == Action::Lift || control.ends <= now;
        let ends = if is_over { 0 } else { control.ends };
        let no_room = || String::from("there is no room for another control");
        let detail = match &control.effect {
            _ if *action == Action::Look => return Ok(0),
            Effect::Prefix(_) if is_over => return Ok(0),
            Effect::Prefix(prefix) => return self.list_prefix(prefix, ends).map(|()| 0),
            Effect::Block(cause) => Some(*cause as u8),
            Effect::DryRun(is_on) => Some(u8::from(*is_on)),
            Effect::Rate(rates) => {
                let quotas = quotas_of(if is_over { &[] } else { rates }, &self.rates)?;
                for (table, quota) in quotas.iter().enumerate().take(self.rates.len()) {
                    let state = quota.map_or(0, |quota| pack_part(ends, quota.0));
                    let part = (subject, self.part_of(table));
                    self.side.update(part, self, |_| state).ok_or_else(no_room)?;
                }
                None
            }
        };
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
        let (slot, _) = self.side.update((subject, HEAD), self, change).ok_or_else(no_room)?;
        if !is_over {
            let add = |word| Some(Summary(word).with(subject, ends).next().0);
            let _ = self.side.table.extra().fetch_update(AcqRel, Acquire, add);
            self.is_watched.store(true, Release);
        }
        Ok(slot)
    }

    /// If a writer gets in between, the summary only goes on promising too much.
    fn summarize(&self) {
        let (before, now) = (self.summary(), self.side.clock.now());
        let ends = self.side.heads().map(|(subject, state)| (subject, Head::unpack(state).ends()));
        let after = ends
            .filter(|(_, ends)| *ends > now)
            .fold(before.cleared().next(), |summary, (subject, ends)| summary.with(subject, ends));
        let _ = self.side.table.extra().compare_exchange(before.0, after.0, AcqRel, Acquire);
    }

    /// Blocks a key for this long unless it is blocked, and has any remote store told. It takes no
    /// lock.
    #[cold]
    pub(crate) fn ban(&self, table: &RateTable, key: &[u8], fingerprint: u64, length: Micros) {
        let (subject, now) = (self.side.subject_in(table, key, fingerprint), self.side.clock.now());
        let order = Action::Ban.of(subject, Effect::Block(Cause::Ban), now + length);
        if let (Ok(slot), Some(bans)) = (self.write(&order), &self.bans) {
            self.ban_length.store(length, Relaxed);
            self.notify.wake(bans.reserve(slot + 1) && bans.mark_always(slot));
        }
    }

    /// Visits the bans that have started here since the last call.
    pub(crate) fn drain_bans(&self, mut visit: impl FnMut(Order)) {
        let Some(bans) = &self.bans else { return };
        bans.drain(self.side.table.len(), |slot| {
            let Some((subject, state)) = self.side.head_at(slot) else { return };
            let (like, now) = (Effect::Block(Cause::Ban), self.side.clock.now());
            let ban = self.control(subject, Head::unpack(state), &like, now);
            if ban.effect == like && ban.ends != 0 {
                let age = (now + self.ban_length.load(Relaxed)).saturating_sub(ban.ends);
                visit(Order { age, ..Action::Ban.on(ban) });
            }
        });
    }

    /// Leaves word of an operator's change, for the processes that share the table to log.
    pub(crate) fn note_change(&self, control: &Control) {
        let is_rate = u64::from(matches!(control.effect, Effect::Rate(_)));
        let note = |state| {
            let number = (unpack_part(state).0 | 1) + 1;
            pack_part(NEVER | number | is_rate, (control.subject.0 >> 64) as u64)
        };
        self.side.update((EVERY_KEY, LAST_CHANGE), self, note);
        self.side.table.extra().fetch_add(Summary::VERSION, AcqRel);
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
        let control = self.get(subject, &Effect::kinds_for(subject)[number as usize % 2]);
        let others = number % NEVER / 2 - former % NEVER / 2;
        let line =
            tell_of(&control.moved(now, self.side.clock.unix(now)), others.saturating_sub(1));
        // The logger is the user's, and must not hold up this check.
        let line = format!("limiter {name}: {line}");
        let _ = spawn("tidegate-log", move || warn(&line));
    }

    /// Lifts every block and ban.
    pub(crate) fn lift_blocks(&self) {
        let blocks = self.in_force().filter(|it| matches!(it.effect, Effect::Block(_)));
        let orders: Vec<_> = blocks.map(|control| Action::Lift.on(control)).collect();
        self.carry_out(&orders, |_, _| {});
    }
}

/// A node's log line for an operator's change, whose end is a Unix time.
pub(crate) fn tell_of(control: &Control, others: u64) -> String {
    let more = if others == 0 { String::new() } else { format!(" (and {others} other changes)") };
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
            _ => EvictionRank::Pinned,
        }
    }
}
