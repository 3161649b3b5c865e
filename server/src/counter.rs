//! What is counted under one name. Its limiter can be built as late as its first call.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use tidegate::{Builder, Error, Limiter, NodeScope};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::config::Limit;
use crate::log::log;
use crate::metrics::Hits;
use crate::stand_in::StandIn;

/// How long a limiter that could not be built is left before the next try.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The options that every limiter gets.
#[derive(Clone, Default)]
pub struct Common {
    pub store: Option<String>,
    pub timeout: Option<Duration>,
    pub sync_interval: Option<Duration>,
    pub max_keys: Option<usize>,
    pub reveal_keys: bool,
    pub node: Option<NodeScope>,
}

impl Common {
    fn build(&self, mut builder: Builder, name: &str) -> Result<Limiter, Error> {
        builder = self.store.iter().fold(builder, Builder::store);
        builder = self.timeout.into_iter().fold(builder, Builder::timeout);
        builder = self.sync_interval.into_iter().fold(builder, Builder::sync_interval);
        builder = self.max_keys.into_iter().fold(builder, Builder::max_keys);
        builder = self.node.into_iter().fold(builder, Builder::node);
        builder.name(name).reveal_keys(self.reveal_keys).build()
    }
}

pub struct Counter {
    pub name: Arc<str>,
    limiter: OnceLock<Limiter>,
    state: Mutex<State>,
    hits: OnceLock<Arc<Hits>>,
    /// Whether the rate is one fixed window, as every rate of envoyproxy/ratelimit is.
    pub is_fixed_window: bool,
    /// Whether it has been asked with 0 hits, which shows that costs are reported afterwards.
    pub is_postpaid: AtomicBool,
}

struct State {
    /// `None` for an unlimited rule.
    limit: Option<Arc<Limit>>,
    /// A build that a call has started, and its outcome once it has one.
    building: Option<watch::Receiver<Option<Result<(), Error>>>>,
    stand_in: Option<Arc<StandIn>>,
}

/// The limiter for one call.
pub struct InUse<'c> {
    limiter: Cow<'c, Limiter>,
    /// Held until the call has been charged.
    _stand_in: Option<Arc<StandIn>>,
}

impl InUse<'_> {
    /// Judges by another rate from now on. Returns false if the limiter lacks its window.
    pub fn apply_rate(&mut self, rate: &str) -> bool {
        self.limiter.with_rate(rate).map(|other| self.limiter = Cow::Owned(other)).is_ok()
    }
}

impl Deref for InUse<'_> {
    type Target = Limiter;

    fn deref(&self) -> &Limiter {
        &self.limiter
    }
}

impl<'c> From<&'c Limiter> for InUse<'c> {
    fn from(limiter: &'c Limiter) -> Self {
        Self { limiter: Cow::Borrowed(limiter), _stand_in: None }
    }
}

impl Counter {
    /// It takes over the hits of the counter that it replaces.
    pub fn new(name: Arc<str>, limit: Option<Arc<Limit>>, replaced: Option<&Self>) -> Self {
        Self {
            name,
            limiter: OnceLock::new(),
            hits: replaced.map(|it| it.hits.clone()).unwrap_or_default(),
            is_fixed_window: limit.as_deref().is_none_or(Limit::is_fixed_window),
            is_postpaid: AtomicBool::new(false),
            state: Mutex::new(State { limit, building: None, stand_in: None }),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` until it is built, and for an unlimited rule.
    pub fn limiter(&self) -> Option<&Limiter> {
        self.limiter.get()
    }

    pub fn hits(&self) -> &Hits {
        self.hits.get_or_init(Arc::default)
    }

    /// Whether it has a limiter or has had a call.
    pub fn is_active(&self) -> bool {
        self.limiter().is_some() || self.hits.get().is_some()
    }

    /// Waits for the store, for the timeout at most.
    pub fn build(&self, common: &Common) -> Result<(), Error> {
        let Some(limit) = self.state().limit.clone() else { return Ok(()) };
        let limiter = common.build(limit.builder(), &self.name)?;
        let mut state = self.state();
        if let Some(reloaded) = state.limit.as_ref().filter(|it| it.rate != limit.rate) {
            limiter.set_rate(&reloaded.rate)?;
        }
        if let Some(stand_in) = state.stand_in.take() {
            stand_in.hand_over(&limiter);
        }
        let _ = self.limiter.set(limiter);
        Ok(())
    }

    /// For a limit that [`Limit::can_take_over`] from the present one.
    pub fn set_limit(&self, limit: &Arc<Limit>) {
        let mut state = self.state();
        if state.limit.replace(limit.clone()).is_some_and(|before| before.rate != limit.rate) {
            let stand_in = state.stand_in.as_ref().map(|it| &it.limiter);
            for limiter in self.limiter().into_iter().chain(stand_in) {
                // It cannot fail, since the windows are the same.
                let _ = limiter.set_rate(&limit.rate);
            }
        }
    }

    /// Has the limiter built on another thread, unless it is there or on its way.
    pub fn start_building(self: &Arc<Self>, common: &Common) {
        let mut state = self.state();
        if self.limiter().is_some() || state.building.is_some() {
            return;
        }
        let (outcome, building) = watch::channel(None);
        state.building = Some(building);
        let (counter, common) = (self.clone(), common.clone());
        tokio::task::spawn_blocking(move || {
            let built = counter.build(&common);
            outcome.send_replace(Some(built.clone()));
            if let Err(error) = built {
                log(format!("cannot build the limiter `{}`: {error}", counter.name));
                thread::sleep(RETRY_AFTER);
            }
            counter.state().building = None;
        });
    }

    /// Waits for a build that has been started. Past the deadline, or if the build fails, the call
    /// gets a stand-in. A call with no deadline, and any in `strict` or `leased`, gets none.
    pub async fn wait(&self, key: &str, deadline: Option<Instant>) -> Result<InUse<'_>, Error> {
        let (building, limit) = {
            let state = self.state();
            (state.building.clone(), state.limit.clone())
        };
        let deadline = deadline.filter(|_| limit.as_deref().is_some_and(Limit::is_eventual));
        let failure = async { building?.wait_for(Option::is_some).await.ok()?.clone()?.err() };
        let failure = match deadline {
            Some(deadline) if deadline <= Instant::now() => None,
            Some(deadline) => timeout_at(deadline, failure).await.ok().flatten(),
            None => failure.await,
        };
        let mut state = self.state();
        if let Some(limiter) = self.limiter() {
            return Ok(limiter.into());
        }
        let Some(limit) = state.limit.clone().filter(|_| deadline.is_some()) else {
            return Err(failure.unwrap_or(Error::Store("the limiter could not be built".into())));
        };
        let stand_in = match &state.stand_in {
            Some(stand_in) => stand_in.clone(),
            None => state.stand_in.insert(Arc::new(StandIn::new(limit.builder())?)).clone(),
        };
        stand_in.note(key);
        Ok(InUse { limiter: Cow::Owned(stand_in.limiter.clone()), _stand_in: Some(stand_in) })
    }
}
