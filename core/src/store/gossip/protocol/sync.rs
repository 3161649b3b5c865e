//! Moves counts between one rate's ledger and the local tables that count that rate.
//!
//! A table is only ever raised to the ledger's total plus its own unsent cost. So what a table knew
//! before, as in a forked child, is never counted twice.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::LimiterId;
use super::ledger::CountLedger;
use super::spans::VersionRange;
use super::wire::{Origin, OriginCount};
use crate::base::clock::{Clock, Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::options::Algorithm;
use crate::limit::period::Period;
use crate::limit::rate::{MAX_LIMIT, MAX_QUOTA};
use crate::limit::state::Taken;
use crate::limit::state::{Merge, Usage};
use crate::limit::window::Window;
use crate::local::directory::Directory;
use crate::local::exchange::Dirty;
use crate::local::rate_table::RateTable;

/// Keys handled in one step, so that packets are not kept waiting.
const BATCH: usize = 2048;
const COUNTS_PER_KEY: usize = 2;
const LEAST_CAPACITY: usize = 4096;

/// One limiter's table. A process may have several limiters of one name.
struct AttachedTable {
    limiter: LimiterId,
    table: Arc<RateTable>,
    /// The keys that have been given the ledger's totals.
    directory: Directory,
    /// Slots below this have been looked at once, marked or not.
    scanned: usize,
    /// Slots with unsent cost, which stays in the table for now so that an undo can cancel it.
    waiting: BTreeSet<usize>,
    due: Vec<usize>,
}

pub(super) struct LedgerSync {
    pub ledger: CountLedger,
    /// All the cost that has been taken from the tables. It wraps.
    pub taken: u64,
    pub overshoot: u64,
    /// Whether a peer's counts have made a key due for an early send.
    pub has_urgent: bool,
    tables: Vec<AttachedTable>,
    clock: Clock,
    period: Period,
    billing_day: u8,
    /// How many windows before the current one still count.
    past_windows: u64,
    /// The current window's number, and the Unix time of its start.
    window: u64,
    start: Micros,
    expiring: bool,
}

impl LedgerSync {
    pub fn new(origin: Origin, table: &RateTable) -> Self {
        let is_sliding = table.algorithm == Algorithm::SlidingWindow;
        Self {
            ledger: CountLedger::new(origin, if is_sliding { MAX_LIMIT } else { MAX_QUOTA }),
            taken: 0,
            overshoot: 0,
            has_urgent: false,
            tables: Vec::new(),
            clock: table.clock.clone(),
            period: table.period.clone(),
            billing_day: table.rate().billing_day,
            past_windows: is_sliding.into(),
            window: 0,
            start: 0,
            expiring: false,
        }
    }

    pub fn attach_table(&mut self, limiter: LimiterId, table: Arc<RateTable>, max_keys: usize) {
        let capacity = (COUNTS_PER_KEY * max_keys).max(LEAST_CAPACITY);
        self.ledger.capacity = self.ledger.capacity.max(capacity);
        let (directory, waiting) = Default::default();
        self.tables.push(AttachedTable {
            limiter,
            table,
            directory,
            scanned: 0,
            waiting,
            due: Vec::new(),
        });
        self.advance_window();
        self.apply_all_totals(self.oldest());
    }

    /// Returns whether any table is left.
    pub fn detach_table(&mut self, limiter: LimiterId) -> bool {
        self.tables.retain(|attached| attached.limiter != limiter);
        !self.tables.is_empty()
    }

    fn oldest(&self) -> u64 {
        self.window.saturating_sub(self.past_windows)
    }

    fn unix(&self) -> Micros {
        self.clock.unix(self.clock.now())
    }

    fn window_at(&self, unix: Micros) -> u64 {
        self.period.span(unix, self.billing_day).number
    }

    /// Moves to the current window, and applies the counts that nodes with fast clocks sent for it
    /// early.
    fn advance_window(&mut self) {
        let (former, window) = (self.window, self.period.span(self.unix(), self.billing_day));
        if window.number > former {
            (self.window, self.start, self.expiring) = (window.number, window.start, true);
            self.index_new_keys();
            self.apply_all_totals(self.oldest().max(former + 1));
        }
    }

    fn apply_all_totals(&mut self, from: u64) {
        let keys = (from..=self.window).flat_map(|window| self.ledger.keys_in(window));
        for digest in keys.collect::<BTreeSet<_>>() {
            self.apply_totals(digest);
        }
    }

    /// Finds the keys that checks have brought since the last call.
    fn index_new_keys(&mut self) {
        let mut newcomers = Vec::new();
        for AttachedTable { table, directory, scanned, waiting, .. } in &mut self.tables {
            let mut record = |slot| {
                if table.at(slot).is_some() && directory.add_if_new(table, slot) {
                    newcomers.push(table.digest(slot));
                }
            };
            table.drain(Dirty::Refused, &mut record);
            table.drain(Dirty::Changed, |slot| {
                record(slot);
                waiting.insert(slot);
            });
            let len = table.slots();
            for slot in std::mem::replace(scanned, len)..len {
                record(slot);
                if table.unsent_at(slot) > 0 {
                    waiting.insert(slot);
                }
            }
        }
        for digest in newcomers {
            self.apply_totals(digest.0.to_be_bytes());
        }
    }

    /// Gives the tables a key's totals.
    fn apply_totals(&mut self, key: [u8; 16]) {
        let place = (self.window, key);
        let count = self.ledger.total(place);
        let previous = (self.oldest()..self.window).map(|window| self.ledger.total((window, key)));
        let usage = Usage { at: self.start, count, extra: previous.sum() };
        if count == 0 && usage.extra == 0 {
            return;
        }
        let digest = Digest(u128::from_be_bytes(key));
        let mut excess = None;
        for AttachedTable { table, directory, due, .. } in &mut self.tables {
            let Some(mut key) = directory.find(table, digest) else {
                table.note_remote_usage(digest, usage, None, Merge::Raise, true);
                continue;
            };
            if key.learn(usage, Merge::Raise) {
                table.set_dirty(Dirty::Urgent, key.slot());
                self.has_urgent = true;
            }
            // With cost unsent from the window before, a state has no room for others' counts.
            let (rule, state) = key.view(table.clock.now());
            if rule.take(state, 0).1.usage.extra > 0 {
                due.push(key.slot());
            }
            // By the key's own rate, which may have come from `with_rate`.
            let used = rule.used(rule.learn(0, usage, Merge::Raise, usage.at));
            let over = used.saturating_sub(rule.capacity());
            excess = Some(excess.map_or(over, |least| over.min(least)));
        }
        if let Some(excess @ 1..) = excess {
            self.overshoot = self
                .overshoot
                .saturating_add(self.ledger.attribute_overshoot(place, count, excess));
        }
    }

    /// Merges another origin's counts, and returns whether any version was new.
    pub fn merge(&mut self, origin: Origin, span: VersionRange, counts: &[OriginCount]) -> bool {
        if origin == self.ledger.own {
            return false;
        }
        self.advance_window();
        self.index_new_keys();
        for &OriginCount { offset, window, digest, cost } in counts {
            if (self.oldest()..=self.window + 1).contains(&window)
                && self.ledger.raise((window, digest), origin, span.after + offset, cost)
            {
                self.apply_totals(digest);
            }
        }
        self.ledger.see(origin, span)
    }

    /// Makes all of a limiter's unsent cost due.
    pub fn gather(&mut self, limiter: LimiterId) {
        self.index_new_keys();
        for attached in self.tables.iter_mut().filter(|attached| attached.limiter == limiter) {
            attached.waiting.extend(attached.due.drain(..));
            attached.due.extend(std::mem::take(&mut attached.waiting));
        }
    }

    /// Makes the urgent keys due first, and returns whether there were any.
    pub fn gather_urgent(&mut self) -> bool {
        self.has_urgent = false;
        let mut found = false;
        for AttachedTable { table, due, .. } in &mut self.tables {
            table.signals().notify.arm();
            table.drain(Dirty::Urgent, |slot| {
                found = true;
                due.push(slot);
            });
        }
        found
    }

    /// Moves a batch of what is due from the tables to the ledger.
    pub fn step(&mut self) {
        self.advance_window();
        self.expiring = self.expiring && self.ledger.expire(self.oldest(), BATCH);
        for number in 0..self.tables.len() {
            let due = &mut self.tables[number].due;
            for slot in due.split_off(due.len().saturating_sub(BATCH)) {
                self.take(number, slot);
            }
        }
    }

    fn take(&mut self, number: usize, slot: usize) {
        let AttachedTable { table, directory, waiting, .. } = &mut self.tables[number];
        waiting.remove(&slot);
        let Some(Taken { digest, unsent, .. }) = table.take(slot) else { return };
        directory.add_if_new(table, slot);
        let (key, window) = (digest.0.to_be_bytes(), self.window_at(unsent.usage.at));
        let before = (window.saturating_sub(1), unsent.usage.extra);
        for (window, cost) in [before, (window, unsent.cost)] {
            if cost > 0 && window >= self.oldest() {
                self.ledger.add((window, key), cost);
                self.taken = self.taken.wrapping_add(cost);
            }
        }
        self.apply_totals(key);
    }

    /// Sweeps a part of each table for expired keys. Call it once a second, with a count of the
    /// calls.
    pub fn sweep_step(&mut self, second: u64) {
        self.index_new_keys();
        let steps = (Window::SWEEP_WINDOWS / 4 * self.period.length / SECOND).clamp(1, 3600);
        for attached in &self.tables {
            attached.table.sweep((second % steps) as usize, steps as usize);
        }
        if second.is_multiple_of(60) {
            self.ledger.prune();
        }
    }

    pub fn has_due(&self) -> bool {
        self.tables.iter().any(|attached| !attached.due.is_empty())
    }

    /// How long until there is work for [`Self::step`], if any is foreseen.
    pub fn idle_for(&self) -> Option<Micros> {
        if self.expiring || self.has_due() {
            return Some(0);
        }
        self.ledger.keys_in(self.window + 1).next()?;
        let wait =
            self.period.start_of(self.window + 1, self.billing_day).saturating_sub(self.unix());
        // A manual clock may stand still just short of the edge.
        Some(wait.max(crate::base::clock::MILLISECOND))
    }

    /// The cost still in a limiter's table.
    pub fn untaken(&mut self, limiter: LimiterId) -> u64 {
        self.index_new_keys();
        let in_table = |AttachedTable { table, waiting, due, .. }: &AttachedTable| -> u64 {
            let due: BTreeSet<_> = due.iter().copied().collect();
            waiting.union(&due).map(|slot| table.unsent_at(*slot)).fold(0, u64::saturating_add)
        };
        self.tables.iter().filter(|attached| attached.limiter == limiter).map(in_table).sum()
    }
}
