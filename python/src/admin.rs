//! Looking into a shared store, and acting on its limiters while they run.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};
use tidegate::admin::{Control, KeyOrDigest, Listing, Node, Status, TopKey};
use tidegate::{Algorithm, Error, Key as _, Rate};

use crate::arguments::{Key, duration, url};
use crate::blocking;
use crate::error::exception;

/// A key, or an instance of `tidegate.admin.Digest`.
enum Client {
    Key(Vec<u8>),
    Digest(String),
}

impl Client {
    fn of(key: &Bound<'_, PyAny>) -> PyResult<Self> {
        if key.is_instance(&key.py().import("tidegate.admin")?.getattr("Digest")?)? {
            return Ok(Self::Digest(key.extract()?));
        }
        Ok(Self::Key(Key::of(key)?.with_bytes(<[u8]>::to_vec)))
    }

    fn core(&self) -> KeyOrDigest<'_> {
        match self {
            Self::Key(key) => KeyOrDigest::Key(key),
            Self::Digest(digest) => KeyOrDigest::Digest(digest),
        }
    }
}

/// A view of a Redis or shm:// store, for support and operations. It does not count as a node.
/// `timeout` bounds each wait on the store, in seconds.
#[pyclass(frozen, module = "tidegate.admin")]
pub(crate) struct Admin(Arc<tidegate::admin::Admin>);

#[pymethods]
impl Admin {
    #[new]
    #[pyo3(signature = (store, *, timeout = 5.0))]
    fn new(store: &Bound<'_, PyString>, timeout: f64) -> PyResult<Self> {
        let (url, timeout) = (url(store)?, duration("timeout", timeout)?);
        let admin = store.py().detach(|| tidegate::admin::Admin::open(url, timeout));
        Ok(Self(Arc::new(admin.map_err(exception)?)))
    }

    /// The store's limiters, by name.
    fn limiters<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.run(py, |admin| admin.list())?.iter().map(|listed| listing(py, listed)).collect()
    }

    /// What a key has used of each of a limiter's rates, shortest window first.
    fn status<'py>(&self, name: String, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        let (py, client) = (key.py(), Client::of(key)?);
        statuses(py, &self.run(py, move |admin| admin.status(&name, client.core()))?)
    }

    /// Forgets what a key has used and lifts its block, on every node.
    fn reset(&self, name: String, key: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, client) = (key.py(), Client::of(key)?);
        self.run(py, move |admin| admin.reset(&name, client.core()))
    }

    /// Refuses a key. If it is blocked already, the later end stands.
    #[pyo3(signature = (name, key, seconds = 86400.0))]
    fn block<'py>(
        &self,
        name: String,
        key: &Bound<'py, PyAny>,
        seconds: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, client, length) = (key.py(), Client::of(key)?, duration("seconds", seconds)?);
        control(py, &self.run(py, move |admin| admin.block(&name, client.core(), length))?)
    }

    /// Gives a key another rate. A window that it leaves out is not affected.
    #[pyo3(name = "override", signature = (name, key, rate, seconds = 86400.0))]
    fn override_rate<'py>(
        &self,
        name: String,
        key: &Bound<'py, PyAny>,
        rate: String,
        seconds: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, client, length) = (key.py(), Client::of(key)?, duration("seconds", seconds)?);
        let made = self.run(py, move |it| it.override_rate(&name, client.core(), &rate, length))?;
        control(py, &made)
    }

    /// Replaces the rate in the code, turns the dry run on or off, or does both.
    #[pyo3(signature = (name, rate = None, *, dry_run = None, seconds = 86400.0))]
    fn set<'py>(
        &self,
        py: Python<'py>,
        name: String,
        rate: Option<String>,
        dry_run: Option<bool>,
        seconds: f64,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let length = duration("seconds", seconds)?;
        if rate.is_none() && dry_run.is_none() {
            return Err(PyTypeError::new_err("set() needs a rate, dry_run or both"));
        }
        self.run_for_controls(py, move |admin| {
            let rate = rate.map(|rate| admin.set_rate(&name, &rate, length)).transpose()?;
            let dry_run = dry_run.map(|is_on| admin.set_dry_run(&name, is_on, length));
            Ok(rate.into_iter().chain(dry_run.transpose()?).collect())
        })
    }

    /// Lifts a key's block and override, or with no key what `set` did. It returns what it lifted.
    #[pyo3(signature = (name, key = None))]
    fn unset<'py>(
        &self,
        py: Python<'py>,
        name: String,
        key: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let client = key.map(Client::of).transpose()?;
        self.run_for_controls(py, move |admin| match client {
            Some(client) => admin.unset_key(&name, client.core()),
            None => admin.unset(&name),
        })
    }

    /// The controls in force on a limiter and its keys, or those that bear on one key.
    #[pyo3(signature = (name, key = None))]
    fn controls<'py>(
        &self,
        py: Python<'py>,
        name: String,
        key: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let client = key.map(Client::of).transpose()?;
        self.run_for_controls(py, move |admin| match client {
            Some(client) => admin.controls_on(&admin.find(&name)?, client.core()),
            None => admin.controls(&name),
        })
    }

    /// Up to `count` of the most refused keys of the last minute, of one limiter or of all.
    #[pyo3(signature = (name = None, count = 10))]
    fn top<'py>(
        &self,
        py: Python<'py>,
        name: Option<String>,
        count: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let top = self.run(py, move |admin| admin.top(name.as_deref(), count))?;
        let module = py.import("tidegate.admin")?;
        let limiters = top.limiters.iter().map(|limiter| {
            module.call_method1("TopLimiter", (&limiter.name, limiter.dry_run, limiter.refused))
        });
        let keys = top.keys.iter().map(|key| top_key(py, key));
        module.call_method1("Top", (tuple(py, limiters)?, tuple(py, keys)?))
    }
}

impl Admin {
    fn run_for_controls<'py>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(&tidegate::admin::Admin) -> Result<Vec<Control>, Error> + Send + 'static,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.run(py, work)?.iter().map(|each| control(py, each)).collect()
    }

    fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&tidegate::admin::Admin) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<T> {
        let admin = self.0.clone();
        // A call may wait many times, so the timeout does not bound it.
        blocking::run(py, Duration::MAX, move || work(&admin))?.map_err(exception)
    }
}

fn tuple<'py>(
    py: Python<'py>,
    items: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)
}

fn rate<'py>(py: Python<'py>, rate: Rate, algorithm: Algorithm) -> PyResult<Bound<'py, PyAny>> {
    let window = rate.window().as_secs_f64();
    let fields = (rate.limit(), window, rate.burst(), algorithm.as_str(), rate.billing_day());
    py.import("tidegate._stats")?.call_method1("Rate", fields)
}

pub(crate) fn rates<'py>(
    py: Python<'py>,
    rates: &[(Rate, Algorithm)],
) -> PyResult<Bound<'py, PyTuple>> {
    tuple(py, rates.iter().map(|&(each, algorithm)| rate(py, each, algorithm)))
}

fn node<'py>(py: Python<'py>, node: &Node) -> PyResult<Bound<'py, PyAny>> {
    let fields = (&node.host, node.pid, rates(py, &node.rates)?);
    py.import("tidegate.admin")?.call_method1("Node", fields)
}

fn listing<'py>(py: Python<'py>, listing: &Listing) -> PyResult<Bound<'py, PyAny>> {
    let nodes = tuple(py, listing.nodes.iter().map(|each| node(py, each)))?;
    let fields = (&listing.name, listing.dry_run, rates(py, &listing.rates)?, nodes);
    py.import("tidegate.admin")?.call_method1("Listing", fields)
}

fn status<'py>(py: Python<'py>, status: &Status) -> PyResult<Bound<'py, PyAny>> {
    let (retry, reset) = (status.retry_after.as_secs_f64(), status.reset_after.as_secs_f64());
    let rate = rate(py, status.rate, status.algorithm)?;
    let blocked_for = status.blocked_for.as_secs_f64();
    let fields = (rate, status.used, status.remaining, retry, reset, blocked_for, status.route);
    py.import("tidegate._stats")?.call_method1("Status", fields)
}

pub(crate) fn statuses<'py>(py: Python<'py>, all: &[Status]) -> PyResult<Bound<'py, PyList>> {
    PyList::new(py, all.iter().map(|each| status(py, each)).collect::<PyResult<Vec<_>>>()?)
}

fn digest<'py>(py: Python<'py>, digits: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("tidegate.admin")?.call_method1("Digest", (digits,))
}

fn control<'py>(py: Python<'py>, control: &Control) -> PyResult<Bound<'py, PyAny>> {
    let Control { name, kind, rate, dry_run, until, left, .. } = control;
    let digest = control.digest.as_ref().map(|digits| digest(py, digits)).transpose()?;
    let until = until.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let (kind, left) = (kind.as_str(), left.as_secs_f64());
    let fields = (name, kind, digest, rate, dry_run, until, left, control.to_string());
    py.import("tidegate.admin")?.call_method1("Control", fields)
}

fn top_key<'py>(py: Python<'py>, top: &TopKey) -> PyResult<Bound<'py, PyAny>> {
    let key = top.key.as_deref().map(|key| match std::str::from_utf8(key) {
        Ok(text) => PyString::new(py, text).into_any(),
        Err(_) => PyBytes::new(py, key).into_any(),
    });
    let fields = (&top.name, top.dry_run, digest(py, &top.digest)?, key, top.refused);
    py.import("tidegate.admin")?.call_method1("TopKey", fields)
}
