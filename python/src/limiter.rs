//! The limiter and its verbs. `shortcuts` adds `allow`, and a faster way into `check`.

use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyList, PyString, PyTuple};
use tidegate::Reason;
use tidegate::sandbox::Deferred;

use crate::arguments::{self, Key, count, duration, patience, url};
use crate::blocking::{self, BRIEF, may_block};
use crate::call::{Call, Work};
use crate::clock::ManualClock;
use crate::decision::Decision;
use crate::error::exception;
use crate::reservation::Reservation;
use crate::sandbox::{self, Swappable};
use crate::status::{self, StatusMaker};

/// A rate limiter, from a rate such as "100/minute". Any thread may call it, and it goes on
/// working in a forked child. Times are in seconds.
#[pyclass(frozen, weakref, module = "tidegate")]
pub(crate) struct Limiter {
    core: ManuallyDrop<Swappable<tidegate::Limiter>>,
    /// For a limiter from `with_rate`, the one that was built. Only that one is told of a fork or
    /// an exit, so it must live as long as this.
    origin: Option<Py<Limiter>>,
    /// The option as it was given, which an operator's `set` does not change.
    #[pyo3(get, name = "_built_as_dry_run")]
    is_built_as_dry_run: bool,
    /// Those from `with_rate` use their origin's.
    status_maker: OnceLock<Box<StatusMaker>>,
}

impl Limiter {
    pub(crate) fn core(&self) -> &tidegate::Limiter {
        &self.core
    }

    /// Never a stand-in.
    pub(crate) fn real(&self) -> &tidegate::Limiter {
        self.core.real()
    }

    fn statuses<'py>(
        &self,
        py: Python<'py>,
        all: &[tidegate::Status],
    ) -> PyResult<Bound<'py, PyList>> {
        let kept = &self.origin.as_ref().map_or(self, Py::get).status_maker;
        if let Some(maker) = kept.get() {
            return maker.list(py, all);
        }
        let made = Box::new(StatusMaker::new(py)?);
        kept.get_or_init(|| made).list(py, all)
    }

    #[inline]
    pub(crate) fn decide(
        &self,
        py: Python<'_>,
        key: &Key,
        cost: u64,
    ) -> PyResult<tidegate::Decision> {
        match self.core.try_check(key, cost) {
            Some(decision) => Ok(decision),
            None if may_block(py, self.core.timeout()) => {
                Ok(py.detach(|| self.core.check(key, cost)))
            }
            None => blocking::finish(py, self.core.check_async(key, cost)),
        }
    }

    fn store_wait(&self) -> Duration {
        if self.core.is_remote() { self.core.timeout() } else { Duration::ZERO }
    }
}

impl Drop for Limiter {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let core = unsafe { ManuallyDrop::take(&mut self.core) };
        if self.origin.is_none() && core.real().is_remote() {
            let mut core = Some(core);
            // Dropping the last clone flushes. An exiting interpreter cannot be attached to, and
            // has no other thread to give the GIL to.
            Python::try_attach(|py| py.detach(|| drop(core.take())));
        }
    }
}

#[pymethods]
impl Limiter {
    #[new]
    #[pyo3(signature = (
        rate, *, name = None, store = None, algorithm = None, mode = None, on_outage = None,
        sync_interval = None, timeout = None, max_keys = None, dry_run = false, clock = None,
        time_zone = None, ban = None, reveal_keys = false, node = None,
    ))]
    #[expect(clippy::too_many_arguments)]
    fn new<'py>(
        py: Python<'py>,
        rate: &str,
        name: Option<&str>,
        store: Option<&Bound<'py, PyString>>,
        algorithm: Option<&str>,
        mode: Option<&str>,
        on_outage: Option<&str>,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] sync_interval: Option<f64>,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
        max_keys: Option<&Bound<'py, PyAny>>,
        dry_run: bool,
        clock: Option<&Bound<'py, ManualClock>>,
        time_zone: Option<&str>,
        ban: Option<&Bound<'py, PyAny>>,
        reveal_keys: bool,
        node: Option<&str>,
    ) -> PyResult<Bound<'py, Self>> {
        let timeout = timeout.map(|seconds| duration("timeout", seconds)).transpose()?;
        let mut builder =
            tidegate::Limiter::builder(rate).dry_run(dry_run).reveal_keys(reveal_keys);
        macro_rules! set {
            ($($option:ident => $value:expr,)+) => {$(
                if let Some($option) = $option {
                    builder = builder.$option($value);
                }
            )+};
        }
        set! {
            name => name,
            store => url(store)?,
            algorithm => algorithm.parse().map_err(exception)?,
            mode => mode.parse().map_err(exception)?,
            on_outage => on_outage.parse().map_err(exception)?,
            sync_interval => duration("sync_interval", sync_interval)?,
            timeout => timeout,
            max_keys => count("max_keys", max_keys)?.try_into().unwrap_or(usize::MAX),
            clock => &clock.get().0,
            time_zone => time_zone,
            node => node.parse().map_err(exception)?,
        }
        if let Some(ban) = ban {
            builder = builder.bans(arguments::durations("ban", ban)?);
        }
        let core = if sandbox::is_open() {
            let (deferred, own) = Deferred::of(builder).map_err(exception)?;
            Swappable::new(own, Some(deferred.into()))
        } else {
            let bound = store.map_or(Duration::ZERO, |_| timeout.unwrap_or(BRIEF));
            let built = blocking::run(py, bound, || builder.build())?;
            Swappable::new(built.map_err(exception)?, None)
        };
        let (core, status_maker) = (ManuallyDrop::new(core), OnceLock::new());
        let limiter = Bound::new(
            py,
            Self { core, origin: None, is_built_as_dry_run: dry_run, status_maker },
        )?;
        if limiter.get().real().is_shared() {
            py.import("tidegate._process")?.call_method1("track", (&limiter,))?;
        }
        Ok(limiter)
    }

    /// A limiter that shares this one's counts and options, and judges by another rate. It is
    /// cheap enough to make on each request, and closing it leaves this one open.
    fn with_rate(this: &Bound<'_, Self>, rate: &str) -> PyResult<Self> {
        let Swappable { own, deferred, .. } = &*this.get().core;
        let core = ManuallyDrop::new(Swappable::new(
            own.with_rate(rate).map_err(exception)?,
            deferred.clone(),
        ));
        Ok(Self {
            core,
            origin: Some(Self::_origin(this)),
            status_maker: OnceLock::new(),
            ..*this.get()
        })
    }

    /// The limiter that was built, whose counts this one shares.
    #[getter]
    fn _origin(this: &Bound<'_, Self>) -> Py<Self> {
        this.get().origin.as_ref().unwrap_or(this.as_unbound()).clone_ref(this.py())
    }

    /// `allow` for any cost, with the figures behind the answer.
    #[pyo3(signature = (key, cost = 1))]
    fn check(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<Decision> {
        self.decide(key.py(), &Key::of(key)?, cost).map(Decision)
    }

    /// `check` if that needs no wait on the store. `None` means that nothing was charged.
    #[pyo3(signature = (key, cost = 1))]
    fn try_check(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<Option<Decision>> {
        Ok(self.core.try_check(Key::of(key)?, cost).map(Decision))
    }

    /// What `check` would answer, with nothing charged.
    #[pyo3(signature = (key, cost = 1))]
    fn peek(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<Decision> {
        let (py, key) = (key.py(), Key::of(key)?);
        Ok(Decision(match self.core.may_wait() {
            false => self.core.peek(key, cost),
            true if may_block(py, self.core.timeout()) => py.detach(|| self.core.peek(key, cost)),
            true => blocking::finish(py, self.core.peek_async(key, cost))?,
        }))
    }

    /// Sleeps until the cost is admitted, to pace outgoing calls. Waiters for one key are served
    /// in order of arrival. It refuses at once if the cost alone would take longer than `timeout`.
    #[pyo3(signature = (key, cost = 1, timeout = None))]
    fn wait(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
    ) -> PyResult<Decision> {
        let pending = self.core.wait_async(Key::of(key)?, cost, patience(timeout)?);
        blocking::finish(key.py(), pending).map(Decision)
    }

    /// `check` for an estimate, which the `Reservation` can correct once.
    #[pyo3(signature = (key, cost = 1))]
    fn reserve(
        this: Bound<'_, Self>,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<Reservation> {
        let (py, core, key) = (key.py(), this.get().core(), Key::of(key)?);
        let reservation = match core.may_wait() {
            false => core.reserve(key, cost),
            true if may_block(py, core.timeout()) => py.detach(|| core.reserve(key, cost)),
            true => blocking::finish(py, core.reserve_async(key, cost))?,
        };
        Ok(Reservation::new(reservation, this.into_any().unbind()))
    }

    /// What a key has used of each rate, shortest window first. It asks Redis in every mode.
    fn usage<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        let (py, key) = (key.py(), Key::of(key)?);
        let usage = match self.store_wait() {
            Duration::ZERO => self.core.usage(key),
            wait if may_block(py, wait) => py.detach(|| self.core.usage(key)),
            _ => blocking::finish(py, self.core.usage_async(key))?,
        };
        self.statuses(py, &usage.map_err(exception)?)
    }

    /// `usage` as this node knows it. It never waits or fails.
    fn known_usage<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        self.statuses(key.py(), &self.core.known_usage(Key::of(key)?))
    }

    /// Refuses a key on every node for this long. A second block keeps the later end, and `reset`
    /// lifts it.
    fn block(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = crate::arguments::seconds)] seconds: f64,
    ) -> PyResult<()> {
        let (py, key, length) = (key.py(), Key::of(key)?, duration("seconds", seconds)?);
        if may_block(py, self.store_wait()) {
            return py.detach(|| self.core.block(key, length)).map_err(exception);
        }
        blocking::finish(py, self.core.block_async(key, length))?.map_err(exception)
    }

    /// Forgets every key's use and lifts every block, for tests on memory:// and shm://.
    fn reset_all(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.core.reset_all()).map_err(exception)
    }

    /// Charges a cost whether or not it fits. It never waits.
    fn charge(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<()> {
        self.core.charge(Key::of(key)?, cost).map_err(exception)
    }

    /// Gives back cost, but never more than is in use. It never waits.
    fn refund(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<()> {
        self.core.refund(Key::of(key)?, cost).map_err(exception)
    }

    /// Forgets what a key has used and lifts its block, on every node.
    fn reset(&self, key: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, key) = (key.py(), Key::of(key)?);
        if may_block(py, self.store_wait()) {
            return py.detach(|| self.core.reset(key)).map_err(exception);
        }
        blocking::finish(py, self.core.reset_async(key))?.map_err(exception)
    }

    /// Changes this process's limits and bursts, never a window, and keeps what has been used.
    fn set_rate(&self, rate: &str) -> PyResult<()> {
        self.core.set_rate(rate).map_err(exception)
    }

    /// Returns when the store has every count admitted so far, or raises `StoreError`.
    #[pyo3(signature = (timeout = 5.0))]
    fn flush(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = crate::arguments::seconds)] timeout: f64,
    ) -> PyResult<()> {
        let timeout = duration("timeout", timeout)?;
        if !self.core.is_remote() || may_block(py, timeout) {
            return py.detach(|| self.core.flush(timeout)).map_err(exception);
        }
        blocking::finish(py, self.core.flush_async(timeout))?.map_err(exception)
    }

    /// `check` that never blocks the event loop.
    #[pyo3(signature = (key, cost = 1))]
    fn acheck(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<Call> {
        Ok(Call::new("acheck", Work::Decision(self.core.check_async(Key::of(key)?, cost))))
    }

    /// `peek` that never blocks the event loop.
    #[pyo3(signature = (key, cost = 1))]
    fn apeek(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<Call> {
        Ok(Call::new("apeek", Work::Decision(self.core.peek_async(Key::of(key)?, cost))))
    }

    /// `wait` that never blocks the event loop.
    #[pyo3(signature = (key, cost = 1, timeout = None))]
    fn wait_async(
        this: Bound<'_, Self>,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
    ) -> PyResult<Call> {
        let pending = this.get().core.wait_async(Key::of(key)?, cost, patience(timeout)?);
        Ok(Call::new("wait_async", Work::Wait(pending, this.into_any().unbind())))
    }

    /// `reserve` that never blocks the event loop.
    #[pyo3(signature = (key, cost = 1))]
    fn areserve(
        this: Bound<'_, Self>,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<Call> {
        let pending = this.get().core.reserve_async(Key::of(key)?, cost);
        let limiter = this.into_any().unbind();
        let work = Work::object(pending, move |py, core| {
            Ok(Py::new(py, Reservation::new(core, limiter.clone_ref(py)))?.into_any())
        });
        Ok(Call::new("areserve", work))
    }

    /// `usage` that never blocks the event loop.
    fn ausage(&self, key: &Bound<'_, PyAny>) -> PyResult<Call> {
        Ok(Call::new("ausage", Work::Usage(self.core.usage_async(Key::of(key)?))))
    }

    /// `block` that never blocks the event loop.
    fn ablock(
        &self,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = crate::arguments::seconds)] seconds: f64,
    ) -> PyResult<Call> {
        let pending = self.core.block_async(Key::of(key)?, duration("seconds", seconds)?);
        Ok(Call::new("ablock", Work::Nothing(pending)))
    }

    /// `reset` that never blocks the event loop.
    fn areset(&self, key: &Bound<'_, PyAny>) -> PyResult<Call> {
        Ok(Call::new("areset", Work::Nothing(self.core.reset_async(Key::of(key)?))))
    }

    /// `flush` that never blocks the event loop.
    #[pyo3(signature = (timeout = 5.0))]
    fn aflush(
        &self,
        #[pyo3(from_py_with = crate::arguments::seconds)] timeout: f64,
    ) -> PyResult<Call> {
        let timeout = duration("timeout", timeout)?;
        let work = if self.core.is_remote() {
            Work::Nothing(self.core.flush_async(timeout))
        } else {
            Work::Done
        };
        Ok(Call::new("aflush", work))
    }

    /// A snapshot of the limiter's health. It never waits for the store.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (stats, fields) = (py.detach(|| self.core.stats()), PyDict::new(py));
        macro_rules! copy {
            ($($field:ident),+) => { $(fields.set_item(stringify!($field), &stats.$field)?;)+ };
        }
        copy!(keys, evictions, connected, last_error, unsent, behind, dropped);
        copy!(nodes, disagreeing_nodes, overshoot, would_refuse, refused);
        copy!(processes, alone_because);
        let by_reason = Reason::ALL.map(|reason| (reason.as_str(), stats.refused_for(reason)));
        fields.set_item("refused_by_reason", by_reason.into_py_dict(py)?)?;
        fields.set_item("last_sync_age", stats.last_sync_age.map(|age| age.as_secs_f64()))?;
        py.import("tidegate._stats")?.call_method("Stats", (), Some(&fields))
    }

    /// In a forked child, joins the store and catches up. `os.fork` calls it for you.
    fn after_fork(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core().clone();
        blocking::run(py, self.store_wait(), move || core.after_fork())
    }

    /// Flushes for a bounded time and leaves the store. Later checks follow `on_outage`.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core().clone();
        blocking::run(py, self.store_wait(), move || core.close())?.map_err(exception)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let core = self.core().clone();
        let closed = blocking::run(kind.py(), self.store_wait(), move || core.close())?;
        // A failed flush must not replace the exception that ended the block.
        if kind.is_none() { closed.map_err(exception) } else { Ok(()) }
    }

    /// The current rates, such as "60/minute; 1000/day".
    #[getter]
    fn rate(&self) -> String {
        self.core.rate()
    }

    /// The current rates, shortest window first, each with its algorithm.
    #[getter]
    fn rates<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        status::rates(py, &self.core.rates())
    }

    #[getter]
    fn name(&self) -> Option<&str> {
        self.core.name()
    }

    /// The store's URL with any secret hidden.
    #[getter]
    fn store(&self) -> String {
        self.core.store().unwrap_or_else(|| "memory://".into())
    }

    /// The time zone as its database spells it, if one was given.
    #[getter]
    fn time_zone(&self) -> Option<&str> {
        self.core.time_zone()
    }

    #[getter]
    fn mode(&self) -> &'static str {
        self.core.mode().as_str()
    }

    #[getter]
    fn on_outage(&self) -> &'static str {
        self.core.on_outage().as_str()
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.core.timeout().as_secs_f64()
    }

    #[getter]
    fn dry_run(&self) -> bool {
        self.core.is_dry_run()
    }

    /// Whether a check can ever wait for the store.
    #[getter]
    fn may_wait(&self) -> bool {
        self.core.may_wait()
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "a Limiter cannot be pickled or copied; to share its counts, build one with the same \
             name and store in each process",
        ))
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let form = "Limiter(%r, name=%r, store=%r, mode=%r)".into_pyobject(py)?;
        form.rem((self.rate(), self.name(), self.store(), self.mode()))
    }
}
