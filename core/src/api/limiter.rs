//! The public handle, and the verbs that are not on a request's path.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::base::clock::{Micros, micros};
use crate::base::error::Error;
use crate::base::future::block_on;
use crate::base::key::{AnyKey, Key};
use crate::base::process::PerProcess;
use crate::base::thread::lock;
use crate::base::url::StoreKind;
use crate::limit::decision::Decision;
use crate::limit::options::{Algorithm, Mode, OnOutage};
use crate::limit::quota::Quota;
use crate::limit::rate::{Rate, join};
use crate::local::controls::Controls;
use crate::local::rate_set::{OwnRates, RateSet};
use crate::local::rate_table::RateTable;
use crate::local::recent::Recent;
use crate::local::refusals::Refusals;
use crate::local::uncontrolled::Uncontrolled;
use crate::store::interface::Store;
use crate::store::settings::Settings;
use crate::store::stats::Stats;

/// Longer than any real wait, and short enough to add to an `Instant` without overflow.
pub(super) const FOR_EVER: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// A rate limiter. Clones share one table, and any thread may call it.
///
/// ```
/// let limiter = tidegate::Limiter::new("2/minute")?;
/// assert!(limiter.allow("203.0.113.7"));
/// assert_eq!(limiter.check("203.0.113.7", 1).remaining, 0);
/// assert!(!limiter.allow("203.0.113.7"));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct Limiter {
    pub(super) check_fns: CheckFns,
    /// The first of `as_built.tables`. Keeping it here saves a check from following two more
    /// pointers.
    pub(super) first: Arc<RateTable>,
    /// This and `first` are for a check's first attempt. All else goes through [`Self::shared`].
    pub(super) as_built: Arc<Shared>,
    /// Present in a limiter from `with_rate`.
    pub(super) own_rates: Option<Arc<OwnRates>>,
}

/// The forms of `allow` and `check` that were compiled for this limiter's algorithm and options.
/// Each takes the key and its fingerprint.
#[derive(Clone, Copy)]
pub(super) struct CheckFns {
    pub allow: fn(&Limiter, &dyn AnyKey, u64) -> bool,
    pub check: fn(&Limiter, &dyn AnyKey, u64, u64) -> Decision,
}

/// What a limiter shares with its clones and with those from `with_rate`.
pub(super) struct Shared {
    /// For limiters from `with_rate`.
    pub own_check_fns: CheckFns,
    /// Whether the limiter has one table, and its checks never wait.
    pub is_one_local_rate: bool,
    /// Whether a refusal needs only to be counted: the limiter has no dry run and no bans.
    pub only_counts_refusals: bool,
    /// Shortest window first.
    pub tables: Arc<[Arc<RateTable>]>,
    pub store: Arc<dyn Store>,
    pub settings: Settings,
    pub name: Option<&'static str>,
    /// The length of a first ban, a second and so on.
    pub ban: Option<Box<[Micros]>>,
    pub controls: Arc<Controls>,
    /// Which slots of the first table hold a key that is known to have no control.
    pub uncontrolled: Uncontrolled,
    pub refusals: Arc<Refusals>,
    /// The blocks during which the store has already been asked for the key's use.
    pub asked_blocks: Recent,
    /// The limiter that has taken over, if the store was replaced. Every first attempt then fails.
    pub successor: OnceLock<Limiter>,
}

/// Leaks one copy of each name, so that a [`Decision`] can hold the name and stay `Copy`.
pub(crate) fn intern(name: &str) -> &'static str {
    static NAMES: PerProcess<Mutex<BTreeSet<&'static str>>> = PerProcess::new();
    let mut names = lock(NAMES.get_or_init(Mutex::default));
    let kept = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(kept);
    kept
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.store.close(Instant::now());
    }
}

impl Limiter {
    pub(super) fn with_check_fns(
        store: Arc<dyn Store>,
        settings: Settings,
        [check_fns, own_check_fns]: [CheckFns; 2],
    ) -> Self {
        let RateSet { tables, controls, refusals } = store.rate_set().clone();
        let first = tables[0].clone();
        let may_wait =
            first.is_synced() && settings.mode != Mode::Eventual || store.judges_every_check();
        let name = settings.name.as_deref().map(intern);
        let ban =
            settings.ban.as_ref().map(|lengths| lengths.iter().copied().map(micros).collect());
        let only_counts_refusals = !settings.dry_run && ban.is_none();
        let is_one_local_rate = tables.len() == 1 && !may_wait;
        let shared = Arc::new(Shared {
            own_check_fns,
            is_one_local_rate,
            only_counts_refusals,
            tables,
            store,
            settings,
            name,
            ban,
            controls,
            uncontrolled: Uncontrolled::new(first.most_slots()),
            refusals,
            asked_blocks: Recent::default(),
            successor: OnceLock::new(),
        });
        let replaced = Arc::downgrade(&shared);
        shared.store.when_replaced(Box::new(move |store| {
            let Some(shared) = replaced.upgrade() else { return drop(store.close(Instant::now())) };
            let check_fns = [check_fns, own_check_fns];
            let _ = shared.successor.set(Self::with_check_fns(
                store,
                shared.settings.clone(),
                check_fns,
            ));
        }));
        Self { check_fns, first, as_built: shared, own_rates: None }
    }

    #[inline]
    pub(super) fn shared(&self) -> &Shared {
        let mut shared = &*self.as_built;
        while let Some(successor) = shared.successor.get() {
            shared = &successor.as_built;
        }
        shared
    }

    #[inline]
    pub(super) fn first_table(&self) -> &RateTable {
        &self.shared().tables[0]
    }

    /// This limiter, with any rates that `other` got from `with_rate`. Both must have the same
    /// windows.
    pub(super) fn with_rates_of(&self, other: &Self) -> Self {
        let Some(own_rates) = &other.own_rates else { return self.clone() };
        Self {
            check_fns: self.as_built.own_check_fns,
            own_rates: Some(own_rates.clone()),
            ..self.clone()
        }
    }

    pub(super) fn tables(&self) -> &[Arc<RateTable>] {
        &self.shared().tables
    }

    /// The quota that `with_rate` gave this limiter for a table. `None` means the table's own.
    #[inline(always)]
    pub(super) fn own(&self, table: usize) -> Option<Quota> {
        self.own_rates.as_ref()?.get(table)
    }

    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout()
    }

    /// Forgets what a key has used, on every route too, and lifts its block, on every node. It waits
    /// up to the timeout for the store.
    pub fn reset(&self, key: impl Key) -> Result<(), Error> {
        key.with_bytes(|key| {
            let deadline = self.deadline();
            let prefixed = self.reset_prefixed(key, deadline);
            self.shared().store.reset(key, deadline)?;
            block_on(prefixed)
        })
    }

    /// Returns when the store has every count admitted so far, or fails with the cause. Counts
    /// that the store refused fail the next flush, once.
    pub fn flush(&self, timeout: Duration) -> Result<(), Error> {
        self.shared().store.flush(timeout.min(FOR_EVER))
    }

    /// A snapshot of the limiter's health. It never waits for the store.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats { connected: true, nodes: 1, processes: 1, ..Stats::default() };
        for table in self.tables() {
            stats.keys = stats.keys.max(table.slots() as u64);
            stats.evictions += table.evictions();
        }
        self.shared().store.report(&mut stats);
        let [refused @ .., would_refuse] = self.shared().refusals.totals();
        (stats.refused, stats.refused_by_reason) = (refused.iter().sum(), refused);
        stats.would_refuse = would_refuse;
        if self.tables().iter().any(|table| table.has_run_short()) {
            stats.last_error.get_or_insert_with(|| {
                "a table could get no more memory or space, and behaves as at max_keys".into()
            });
        }
        stats
    }

    /// In a forked child, joins the store now and waits up to the timeout to catch up. Without
    /// it the child joins at its first call. Anywhere else it does nothing.
    pub fn after_fork(&self) {
        self.shared().store.after_fork();
    }

    /// Flushes for a bounded time and leaves the store, as dropping the last clone and normal
    /// exit do. On Redis, later checks follow `on_outage`. On a limiter from
    /// [`with_rate`](Self::with_rate) it does nothing.
    pub fn close(&self) -> Result<(), Error> {
        match self.own_rates {
            None => self.shared().store.close(Instant::now()),
            Some(_) => Ok(()),
        }
    }

    /// The current rates, shortest window first, each with its algorithm.
    pub fn rates(&self) -> Vec<(Rate, Algorithm)> {
        let tables = self.tables().iter().enumerate();
        tables
            .map(|(number, table)| (table.rate_under(self.own(number)), table.algorithm))
            .collect()
    }

    /// The current rates as text, such as `60/minute; 1000/day`.
    pub fn rate(&self) -> String {
        join(self.rates().into_iter().map(|(rate, _)| rate))
    }

    /// The name, if one was given.
    pub fn name(&self) -> Option<&'static str> {
        self.as_built.name
    }

    /// The store's URL with any secret hidden, or `None` if no store was chosen.
    pub fn store(&self) -> Option<String> {
        self.as_built.settings.redacted_url()
    }

    /// An id that is equal for limiters that share their tables.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.as_built).addr()
    }

    pub(crate) fn has_store(&self) -> bool {
        self.as_built.settings.url.is_some()
    }

    /// Whether other processes can share the counts, as on any store but `memory://`.
    #[doc(hidden)]
    pub fn is_shared(&self) -> bool {
        let url = self.as_built.settings.url.as_deref();
        url.is_some_and(|url| !matches!(StoreKind::of(url), Ok(StoreKind::Memory)))
    }

    /// Whether the store is across a network, so that joining, flushing and leaving it take time.
    #[inline]
    #[doc(hidden)]
    pub fn is_remote(&self) -> bool {
        self.first.is_synced()
    }

    /// The time zone as its database spells it, if one was given.
    pub fn time_zone(&self) -> Option<&str> {
        self.as_built.settings.time_zone.as_ref().map(|zone| zone.name())
    }

    /// The mode.
    pub fn mode(&self) -> Mode {
        self.as_built.settings.mode
    }

    /// What checks do during an outage.
    pub fn on_outage(&self) -> OnOutage {
        self.as_built.settings.on_outage
    }

    /// The longest of any wait on the store.
    pub fn timeout(&self) -> Duration {
        self.as_built.settings.timeout
    }

    /// Whether refusals are only reported, by the code's choice or an operator's.
    #[inline]
    pub fn is_dry_run(&self) -> bool {
        let Shared { controls, settings, .. } = self.shared();
        let by_operator = if controls.may_apply() { controls.dry_run() } else { None };
        by_operator.unwrap_or(settings.dry_run)
    }

    /// Whether a check can ever wait for the store.
    #[inline]
    pub fn may_wait(&self) -> bool {
        self.mode() != Mode::Eventual && self.first.is_synced()
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("rate", &self.rate())
            .field("name", &self.name())
            .field("store", &self.store())
            .field("mode", &self.mode())
            .finish_non_exhaustive()
    }
}
