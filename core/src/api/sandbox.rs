//! Stand-ins for limiters, which count in memory on a manual clock. Python's `tidegate.testing` puts
//! them in place of the real ones.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::builder::Builder;
use super::limiter::{Limiter, Shared};
use crate::base::clock::{ManualClock, micros};
use crate::base::error::Error;
use crate::base::thread::lock;
use crate::base::url::StoreKind;
use crate::limit::quota::Quota;
use crate::store::memory::MemoryStore;
use crate::store::open::open;
use crate::store::sandbox::StandIn;
use crate::store::settings::Settings;

/// A set of stand-ins. It is used again for each test, since a caller may still hold one of them.
#[derive(Default)]
pub struct Sandbox {
    clock: ManualClock,
    is_down: Arc<AtomicBool>,
    state: Mutex<SandboxState>,
}

#[derive(Default)]
struct SandboxState {
    start: Duration,
    /// Each stand-in, with the real limiter that it replaces.
    stand_ins: Vec<(Weak<Shared>, Limiter)>,
}

impl Sandbox {
    /// Empties every stand-in, and sets the clock to this Unix time.
    pub fn begin(&self, start: Duration) {
        let mut state = lock(&self.state);
        state.start = start;
        state.stand_ins.retain(|(original, _)| original.strong_count() > 0);
        self.clock.rewind();
        self.is_down.store(false, Relaxed);
        state.stand_ins.iter().for_each(|(_, stand_in)| stand_in.reset_to(start));
    }

    /// Moves every stand-in's clock forward.
    pub fn advance(&self, by: Duration) {
        self.clock.advance(by);
    }

    /// The Unix time on that clock.
    pub fn now(&self) -> Duration {
        lock(&self.state).start + self.clock.now()
    }

    /// Whether the stand-ins of limiters on Redis act as in an outage.
    pub fn is_down(&self) -> &AtomicBool {
        &self.is_down
    }

    /// Limiters share a stand-in if they would share their counts and have the same options.
    pub fn stand_in(&self, limiter: &Limiter) -> Result<Limiter, Error> {
        let (mut state, original) = (lock(&self.state), Arc::downgrade(&limiter.as_built));
        let mut settings =
            Settings { clock: Some(self.clock.clone()), ..limiter.shared().settings.clone() };
        settings.rates =
            limiter.tables().iter().map(|table| (table.rate(), table.algorithm)).collect();
        if let Some((_, own)) = state.stand_ins.iter().find(|(known, _)| known.ptr_eq(&original)) {
            return Ok(own.with_rates_of(limiter));
        }
        let is_alike = |other: &&Limiter| {
            limiter.is_shared() && are_alike(&other.shared().settings, &settings)
        };
        let stand_in = match state.stand_ins.iter().map(|(_, other)| other).find(is_alike) {
            Some(alike) => alike.clone(),
            None => {
                let is_redis = matches!(
                    settings.url.as_deref().map(StoreKind::of),
                    Some(Ok(StoreKind::Redis))
                );
                let made = in_memory(settings, is_redis.then(|| self.is_down.clone()))?;
                made.reset_to(state.start);
                made
            }
        };
        state.stand_ins.push((original, stand_in.clone()));
        Ok(stand_in.with_rates_of(limiter))
    }
}

fn are_alike(a: &Settings, b: &Settings) -> bool {
    (&a.url, &a.name, &a.rates, a.dry_run, &a.time_zone, &a.ban, a.on_outage)
        == (&b.url, &b.name, &b.rates, b.dry_run, &b.time_zone, &b.ban, b.on_outage)
}

fn in_memory(settings: Settings, outage: Option<Arc<AtomicBool>>) -> Result<Limiter, Error> {
    let (memory, on_outage) = (MemoryStore(settings.private_tables(None)?), settings.on_outage);
    Ok(Limiter::over(Arc::new(StandIn { memory, outage, on_outage }), settings))
}

/// A limiter that was built during a test, and that opens its store only if it is used after it.
pub struct Deferred {
    kind: StoreKind,
    opened: OnceLock<Result<Limiter, Error>>,
}

impl Deferred {
    /// Also returns a limiter in memory that has the options, to make stand-ins from.
    pub fn of(builder: Builder) -> Result<(Self, Limiter), Error> {
        let (kind, settings) = builder.check()?;
        Ok((Self { kind, opened: OnceLock::new() }, in_memory(settings, None)?))
    }

    /// The real form of that limiter, or of one from its `with_rate`.
    pub fn open(&self, limiter: &Limiter) -> Result<Limiter, Error> {
        let settings = &limiter.shared().settings;
        let build = || Ok(Limiter::over(open(self.kind, settings)?, settings.clone()));
        self.opened
            .get_or_init(build)
            .as_ref()
            .map(|it| it.with_rates_of(limiter))
            .map_err(Error::clone)
    }

    /// The real limiter, if it has been needed.
    pub fn opened(&self) -> Option<&Limiter> {
        self.opened.get()?.as_ref().ok()
    }
}

impl Limiter {
    fn reset_to(&self, start: Duration) {
        self.first.clock.align(0, micros(start));
        for (table, (rate, algorithm)) in self.tables().iter().zip(&self.shared().settings.rates) {
            table.reset_all();
            table.set_quota(Quota::of(*rate, *algorithm).unwrap_or_default());
        }
        self.shared().controls.clear();
        self.shared().refusals.clear();
    }
}
