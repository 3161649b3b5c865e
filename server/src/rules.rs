//! A configuration in force: its rules with their counters.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use ahash::{HashMap, HashSet};
use tidegate::Limiter;
use tidegate::admin::Admin;
use tokio::time::Instant;

use crate::config::{Config, Limit, Loading, Rule};
use crate::counter::{Common, Counter};
use crate::units::{self, Unit};
use crate::{Result, names};

/// The most limiters that are built ahead of their first call. Each takes tens of kilobytes.
const MAX_BUILT_AHEAD: usize = 2000;

/// Each `build` waits for the store, so many wait at once.
const BUILDERS: usize = 64;

/// The least time that the store gets to list its limiters.
const LISTING_TIME: Duration = Duration::from_secs(2);

/// A domain's counters for descriptors that bring their own limit, by unit.
type Overrides = [OnceLock<Arc<Counter>>; units::COUNT];

#[derive(Default)]
pub struct Rules {
    pub config: Config,
    /// In the order of the configuration's rules.
    pub counters: Vec<Arc<Counter>>,
    overrides: HashMap<String, Arc<Overrides>>,
    /// Any rule's limiter, which shows how the store is doing.
    pub sample: Option<Limiter>,
    /// False until there has been a configuration.
    pub is_loaded: bool,
    pub loading: Loading,
    pub common: Common,
}

impl Rules {
    pub fn empty(loading: Loading, common: Common) -> Self {
        Self { loading, common, ..Self::default() }
    }

    /// The rules that follow these. A rule that stays keeps its limiter, and so its counts. On an
    /// error nothing has changed.
    pub fn followed_by(&self, config: Config) -> Result<Self> {
        let needs_store = |rule: &&Rule| rule.limit.as_ref().is_some_and(|it| !it.is_eventual());
        if let (None, Some(rule)) = (&self.common.store, config.rules.iter().find(needs_store)) {
            return Err(format!(
                "the `mode` of the rule `{}` needs a store; give --store, or set REDIS_URL",
                rule.limiter_name
            ));
        }
        let old = self.config.rules.iter().zip(&self.counters);
        let old: HashMap<_, _> = old.map(|old| (&*old.0.limiter_name, old)).collect();
        let (mut counters, mut unbuilt) = (Vec::with_capacity(config.rules.len()), Vec::new());
        for rule in &config.rules {
            let old = old.get(&*rule.limiter_name).copied();
            let kept = old.filter(|(before, counter)| self.can_keep(before, counter, rule));
            counters.push(kept.map(|(_, counter)| counter.clone()).unwrap_or_else(|| {
                let (name, replaced) = (rule.limiter_name.clone(), old.map(|old| &**old.1));
                let counter = Arc::new(Counter::new(name, rule.limit.clone(), replaced));
                unbuilt.extend(rule.limit.as_ref().map(|_| counter.clone()));
                counter
            }));
        }
        let sample = self.build_ahead(&counters, unbuilt)?;
        for (rule, counter) in config.rules.iter().zip(&counters) {
            if let Some(limit) = &rule.limit {
                counter.set_limit(limit);
            }
        }
        let carry = |domain: &String| {
            (domain.clone(), self.overrides.get(domain).cloned().unwrap_or_default())
        };
        let overrides = config.domains.keys().map(carry).collect();
        let (loading, common) = (self.loading.clone(), self.common.clone());
        Ok(Self { config, counters, overrides, sample, is_loaded: true, loading, common })
    }

    fn can_keep(&self, before: &Rule, counter: &Counter, rule: &Rule) -> bool {
        let (Some(before), Some(limit)) = (&before.limit, &rule.limit) else {
            return before.limit.is_none() && rule.limit.is_none();
        };
        limit.can_take_over(before, self.sample.as_ref().is_some_and(Limiter::is_remote))
            && counter.limiter().is_none_or(|limiter| limiter.with_rate(&limit.rate).is_ok())
    }

    /// Builds the limiters that should not wait for their first call, and returns one limiter.
    fn build_ahead(
        &self,
        all: &[Arc<Counter>],
        mut unbuilt: Vec<Arc<Counter>>,
    ) -> Result<Option<Limiter>> {
        let build = |counter: &Arc<Counter>| {
            let built = counter.build(&self.common);
            built.map_err(|error| format!("{error} (for the rule `{}`)", counter.name))
        };
        let any_limiter = || all.iter().find_map(|counter| counter.limiter().cloned());
        // One limiter is always built, so a bad store or login shows now.
        if any_limiter().is_none() && !unbuilt.is_empty() {
            build(&unbuilt.remove(0))?;
        }
        let Some(sample) = any_limiter() else { return Ok(None) };
        // On gossip, a node has only what its own limiters have heard.
        let is_gossip = sample.is_remote() && !is_on_redis(&sample);
        if all.len() > MAX_BUILT_AHEAD && !is_gossip && !unbuilt.is_empty() {
            let listed = self.listed_in_store(&sample);
            unbuilt.retain(|counter| listed.contains(&*counter.name));
            unbuilt.truncate(MAX_BUILT_AHEAD);
        }
        in_parallel(&unbuilt, build)?;
        Ok(Some(sample))
    }

    /// The limiters that Redis may have counts for. None if it does not say.
    fn listed_in_store(&self, sample: &Limiter) -> HashSet<String> {
        let is_answering = is_on_redis(sample) && sample.stats().connected;
        let Some(url) = self.common.store.as_ref().filter(|_| is_answering) else {
            return HashSet::default();
        };
        let listed = Admin::open(url, sample.timeout().max(LISTING_TIME)).and_then(|it| it.list());
        listed.into_iter().flatten().map(|limiter| limiter.name).collect()
    }

    /// How long a call may wait for limiters to be built, if its caller has this much patience.
    /// `None` where a build waits for no network.
    pub fn building_deadline(&self, patience: Duration) -> Option<Instant> {
        let wait = match &self.sample {
            Some(sample) if is_on_redis(sample) && sample.stats().connected => sample.timeout(),
            Some(sample) if is_on_redis(sample) => Duration::ZERO,
            _ => return None,
        };
        Some(Instant::now() + wait.min(patience))
    }

    /// The counter for a configured domain's overrides in a known unit.
    pub fn for_overrides(&self, domain: &str, unit: Unit) -> Option<&Arc<Counter>> {
        Some(self.overrides.get(domain)?[units::position(unit)?].get_or_init(|| {
            let name = names::of_overrides(&self.loading.prefix, domain, unit);
            let limit = Limit::fixed(units::rate(u32::MAX, unit, self.loading.calendar_month));
            Arc::new(Counter::new(name.into(), limit.map(Arc::new), None))
        }))
    }

    /// The counters of rules and overrides, but for those that have been idle from the start.
    pub fn active(&self) -> impl Iterator<Item = &Arc<Counter>> {
        let cells = self.overrides.values().flat_map(|cells| cells.iter().flat_map(OnceLock::get));
        self.counters.iter().chain(cells).filter(|counter| counter.is_active())
    }
}

pub fn is_on_redis(limiter: &Limiter) -> bool {
    let is_gossip = |url: String| url.to_ascii_lowercase().starts_with("gossip");
    limiter.is_remote() && !limiter.store().is_some_and(is_gossip)
}

fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) -> Result + Sync) -> Result {
    thread::scope(|scope| {
        let mut workers = Vec::new();
        for share in items.chunks(items.len().div_ceil(BUILDERS).max(1)) {
            let work = || share.iter().try_for_each(&work);
            let worker = thread::Builder::new().spawn_scoped(scope, work);
            workers.push(worker.map_err(|error| format!("cannot start a thread: {error}"))?);
        }
        workers
            .into_iter()
            .try_for_each(|it| it.join().map_err(|_| "building a limiter panicked")?)
    })
}
