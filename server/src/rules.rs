//! A configuration in force: its rules with their limiters.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::Duration;

use ahash::HashMap;
use tidegate::{Algorithm, Builder, Error, Limiter};
use tokio::sync::OnceCell;

use crate::config::{Config, Loading, Rule};
use crate::metrics::Hits;
use crate::units::{self, Unit};
use crate::{Result, names};

/// Each `build` waits for the store, so many wait at once.
const BUILDERS: usize = 64;

/// The options that every limiter gets.
#[derive(Clone, Default)]
pub struct Common {
    pub store: Option<String>,
    pub timeout: Option<Duration>,
    pub sync_interval: Option<Duration>,
    pub max_keys: Option<usize>,
    pub reveal_keys: bool,
}

impl Common {
    fn build(&self, mut builder: Builder, name: &str) -> std::result::Result<Limiter, Error> {
        builder = self.store.iter().fold(builder, Builder::store);
        builder = self.timeout.into_iter().fold(builder, Builder::timeout);
        builder = self.sync_interval.into_iter().fold(builder, Builder::sync_interval);
        builder = self.max_keys.into_iter().fold(builder, Builder::max_keys);
        builder.name(name).reveal_keys(self.reveal_keys).build()
    }
}

/// What is counted under one name.
pub struct Counter {
    /// `None` for an unlimited rule.
    pub limiter: Option<Limiter>,
    pub hits: Arc<Hits>,
    /// Whether the rate is one fixed window, as every rate of envoyproxy/ratelimit is.
    pub is_fixed_window: bool,
    /// Whether it has been asked with 0 hits, which shows that costs are reported afterwards.
    pub is_postpaid: AtomicBool,
}

impl Counter {
    fn new(limiter: Option<Limiter>, hits: Arc<Hits>) -> Self {
        let is_fixed = |it: &Limiter| matches!(it.rates()[..], [(_, Algorithm::FixedWindow)]);
        let is_fixed_window = limiter.as_ref().is_none_or(is_fixed);
        Self { limiter, hits, is_fixed_window, is_postpaid: AtomicBool::new(false) }
    }
}

/// A domain's limiters for descriptors that bring their own limit, by unit. Each is built when
/// first needed.
type Overrides = [OnceCell<(Limiter, Counter)>; units::COUNT];

#[derive(Default)]
pub struct Rules {
    pub config: Config,
    /// In the order of the configuration's rules.
    pub counters: Vec<Counter>,
    overrides: HashMap<String, Arc<Overrides>>,
    pub loading: Loading,
    common: Common,
}

impl Rules {
    pub fn empty(loading: Loading, common: Common) -> Self {
        Self { loading, common, ..Self::default() }
    }

    /// The rules that follow these. A rule that stays keeps its limiter, and so its counts. On an
    /// error nothing has changed.
    pub fn followed_by(&self, config: Config) -> Result<Self> {
        let old = self.config.rules.iter().zip(&self.counters);
        let old: HashMap<_, _> = old.map(|old| (&old.0.limiter_name, old)).collect();
        let counter = |rule: &Rule| self.counter(rule, old.get(&rule.limiter_name).copied());
        let counters = in_parallel(&config.rules, counter)?;
        for (rule, counter) in config.rules.iter().zip(&counters) {
            if let (Some(limit), Some(limiter)) = (&rule.limit, &counter.limiter)
                && let Some((before, _)) = old.get(&rule.limiter_name)
                && before.limit.as_ref().is_some_and(|before| before.rate != limit.rate)
            {
                // It cannot fail: the limiter was built with this rate, or has been tried with it.
                let _ = limiter.set_rate(&limit.rate);
            }
        }
        let carry = |domain: &String| {
            (domain.clone(), self.overrides.get(domain).cloned().unwrap_or_default())
        };
        let overrides = config.domains.keys().map(carry).collect();
        let (loading, common) = (self.loading.clone(), self.common.clone());
        Ok(Self { config, counters, overrides, loading, common })
    }

    fn counter(&self, rule: &Rule, old: Option<(&Rule, &Counter)>) -> Result<Counter> {
        let hits = old.map(|(_, counter)| counter.hits.clone()).unwrap_or_default();
        let Some(limit) = &rule.limit else { return Ok(Counter::new(None, hits)) };
        let old = old.and_then(|(rule, counter)| rule.limit.as_ref().zip(counter.limiter.as_ref()));
        let limiter = match old.filter(|(old, limiter)| limit.can_take_over(old, limiter)) {
            Some((_, limiter)) => Ok(limiter.clone()),
            None => self.common.build(limit.builder(), &rule.limiter_name),
        };
        let limiter =
            limiter.map_err(|error| format!("{error} (for the rule at {})", rule.place))?;
        Ok(Counter::new(Some(limiter), hits))
    }

    /// The limiter for a configured domain's overrides in a known unit.
    pub async fn for_overrides(
        &self,
        domain: &str,
        unit: Unit,
    ) -> std::result::Result<&(Limiter, Counter), Error> {
        let cell = self.overrides.get(domain).zip(units::position(unit));
        let (cells, position) = cell.ok_or_else(|| Error::Invalid("no such limiter".into()))?;
        let build = async || {
            let name = names::of_overrides(&self.loading.prefix, domain, unit);
            let rate = units::rate(u32::MAX, unit, self.loading.calendar_month);
            let builder = Limiter::builder(&rate).algorithm(Algorithm::FixedWindow);
            let common = self.common.clone();
            let built = tokio::task::spawn_blocking(move || common.build(builder, &name)).await;
            let limiter = built.map_err(|error| Error::Store(error.to_string()))??;
            Ok((limiter.clone(), Counter::new(Some(limiter), Arc::default())))
        };
        cells[position].get_or_try_init(build).await
    }

    /// Every name that is counted under, with its limiter and its hits.
    pub fn all(&self) -> impl Iterator<Item = (&str, Option<&Limiter>, &Hits)> {
        let rules = self.config.rules.iter().zip(&self.counters);
        let rules = rules.map(|(rule, it)| (&*rule.limiter_name, it.limiter.as_ref(), &*it.hits));
        let built = self.overrides.values().flat_map(|cells| cells.iter().flat_map(OnceCell::get));
        rules.chain(
            built.map(|(it, counter)| (it.name().unwrap_or_default(), Some(it), &*counter.hits)),
        )
    }
}

fn in_parallel<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    thread::scope(|scope| {
        let mut workers = Vec::new();
        for share in items.chunks(items.len().div_ceil(BUILDERS).max(1)) {
            let work = || share.iter().map(&work).collect::<Result<Vec<_>>>();
            let worker = thread::Builder::new().spawn_scoped(scope, work);
            workers.push(worker.map_err(|error| format!("cannot start a thread: {error}"))?);
        }
        let mut done = Vec::with_capacity(items.len());
        for worker in workers {
            done.extend(worker.join().map_err(|_| "building a limiter panicked")??);
        }
        Ok(done)
    })
}
