//! What `tidegate.testing` needs: every limiter of the process, swapped for a stand-in.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tidegate::sandbox::Deferred;

use crate::arguments::{duration, seconds};

/// How many sandboxes can be open, one inside another.
const DEPTHS: usize = 8;

static SANDBOXES: LazyLock<[tidegate::sandbox::Sandbox; DEPTHS]> = LazyLock::new(Default::default);
static OPEN: AtomicUsize = AtomicUsize::new(0);
/// A process that runs no tests pays only for reading this.
static HAS_BEEN_USED: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_open() -> bool {
    OPEN.load(Acquire) > 0
}

pub(crate) trait HasStandIn: Sized {
    fn stand_in(&self, depth: usize) -> Self;

    fn opened(&self, deferred: &Deferred) -> Self;
}

/// It dereferences to the limiter, or to its stand-in while a sandbox is open.
pub(crate) struct Swappable<T> {
    /// As it was built.
    pub(crate) own: T,
    /// If that was in a sandbox.
    pub(crate) deferred: Option<Arc<Deferred>>,
    /// For outside any sandbox, and then for each depth. They stay, since a thread may be using one.
    others: OnceLock<Box<[OnceLock<T>; DEPTHS + 1]>>,
}

impl<T> Swappable<T> {
    pub(crate) fn new(own: T, deferred: Option<Arc<Deferred>>) -> Self {
        Self { own, deferred, others: OnceLock::new() }
    }
}

impl Swappable<tidegate::Limiter> {
    /// The one that may have a store to join or leave.
    pub(crate) fn real(&self) -> &tidegate::Limiter {
        self.deferred.as_ref().and_then(|deferred| deferred.opened()).unwrap_or(&self.own)
    }
}

impl<T: HasStandIn> Swappable<T> {
    #[cold]
    fn current(&self) -> &T {
        let other = |place: usize| &self.others.get_or_init(Box::default)[place];
        match (OPEN.load(Acquire), &self.deferred) {
            (0, None) => &self.own,
            (0, Some(deferred)) => other(0).get_or_init(|| self.own.opened(deferred)),
            (open, _) => other(open).get_or_init(|| self.own.stand_in(open - 1)),
        }
    }
}

impl<T: HasStandIn> Deref for Swappable<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        if HAS_BEEN_USED.load(Relaxed) { self.current() } else { &self.own }
    }
}

/// These can fail only in a process that runs tests, where a panic is an exception that fails one.
impl HasStandIn for tidegate::Limiter {
    fn stand_in(&self, depth: usize) -> Self {
        SANDBOXES[depth]
            .stand_in(self)
            .unwrap_or_else(|error| panic!("no sandbox for {self:?}: {error}"))
    }

    fn opened(&self, deferred: &Deferred) -> Self {
        let cannot =
            |error| panic!("{self:?} was built in a sandbox, and cannot open its store: {error}");
        deferred.open(self).unwrap_or_else(cannot)
    }
}

/// Permits have no clock, and a test gives back those that it takes, so one stand-in serves for all.
impl HasStandIn for tidegate::InFlight {
    fn stand_in(&self, _depth: usize) -> Self {
        static BY_NAME: Mutex<BTreeMap<(String, String), tidegate::InFlight>> =
            Mutex::new(BTreeMap::new());
        let Some((store, name)) = self.store().zip(self.name()).filter(|it| it.0 != "memory://")
        else {
            return self.clone();
        };
        let build =
            || tidegate::InFlight::builder(self.limit()).name(name).store("memory://").build();
        let mut by_name = BY_NAME.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = by_name
            .entry((store, name.into()))
            .or_insert_with(|| build().expect("its options were checked"));
        shared.with_limit(self.limit()).expect("its limit was checked")
    }

    fn opened(&self, _: &Deferred) -> Self {
        self.clone()
    }
}

/// The clock and the store of the limiters in a `tidegate.testing.sandbox()`.
#[pyclass(frozen, module = "tidegate.testing")]
pub(crate) struct Sandbox {
    depth: usize,
    is_open: AtomicBool,
}

impl Sandbox {
    fn core(&self) -> PyResult<&tidegate::sandbox::Sandbox> {
        let is_open = self.is_open.load(Relaxed).then(|| &SANDBOXES[self.depth]);
        is_open.ok_or_else(|| PyRuntimeError::new_err("this sandbox has ended"))
    }
}

#[pymethods]
impl Sandbox {
    #[staticmethod]
    fn _open(#[pyo3(from_py_with = seconds)] start: f64) -> PyResult<Self> {
        let (start, depth) = (duration("start", start)?, OPEN.load(Acquire));
        let too_deep =
            || PyRuntimeError::new_err(format!("at most {DEPTHS} sandboxes can be open"));
        SANDBOXES.get(depth).ok_or_else(too_deep)?.begin(start);
        HAS_BEEN_USED.store(true, Relaxed);
        OPEN.store(depth + 1, Release);
        Ok(Self { depth, is_open: true.into() })
    }

    fn _close(&self) {
        self.is_open.store(false, Relaxed);
        OPEN.fetch_min(self.depth, Release);
    }

    /// Moves the clock of every limiter forward.
    fn advance(&self, #[pyo3(from_py_with = seconds)] seconds: f64) -> PyResult<()> {
        self.core()?.advance(duration("the step", seconds)?);
        Ok(())
    }

    /// The Unix time on that clock.
    fn now(&self) -> PyResult<f64> {
        Ok(self.core()?.now().as_secs_f64())
    }

    /// While it is true, limiters on Redis act as if that were unreachable.
    #[getter]
    fn outage(&self) -> PyResult<bool> {
        Ok(self.core()?.is_down().load(Relaxed))
    }

    #[setter]
    fn set_outage(&self, is_down: bool) -> PyResult<()> {
        self.core()?.is_down().store(is_down, Relaxed);
        Ok(())
    }
}
