//! Looking into a shared store, and acting on its limiters while they run.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFrozenSet, PyList, PySet, PyString, PyTuple};
use tidegate::admin::{
    self, Control, KeyOrDigest, Listing, LogEntry, Node, Scope, Setting, TopOptions,
};
use tidegate::{Error, Key as _};

use crate::arguments::{Key, duration, seconds, url, wrong_type};
use crate::blocking;
use crate::error::exception;
use crate::status::{rates, statuses};

/// A key, or an instance of `tidegate.admin.Digest`.
enum Client {
    Key(Vec<u8>),
    Digest(String),
}

impl Client {
    fn of(key: &Bound<'_, PyAny>) -> PyResult<Self> {
        if key.is_instance(&module(key.py())?.getattr("Digest")?)? {
            return Ok(Self::Digest(key.extract()?));
        }
        Ok(Self::Key(Key::of(key)?.with_bytes(<[u8]>::to_vec)))
    }

    /// Of one key, or of a list, tuple or set. Also returns whether it was one.
    fn each_of(keys: &Bound<'_, PyAny>) -> PyResult<(Vec<Self>, bool)> {
        let is_sequence = keys.is_instance_of::<PyList>() || keys.is_instance_of::<PyTuple>();
        if !(is_sequence || keys.is_instance_of::<PySet>() || keys.is_instance_of::<PyFrozenSet>())
        {
            return Ok((vec![Self::of(keys)?], true));
        }
        Ok((keys.try_iter()?.map(|key| Self::of(&key?)).collect::<PyResult<_>>()?, false))
    }

    fn core(&self) -> KeyOrDigest<'_> {
        match self {
            Self::Key(key) => KeyOrDigest::Key(key),
            Self::Digest(digest) => KeyOrDigest::Digest(digest),
        }
    }
}

/// A limiter's name, or none for `tidegate.admin.ALL`.
struct Limiters(Option<String>);

impl Limiters {
    fn of(name: &Bound<'_, PyAny>) -> PyResult<Self> {
        if name.is(&module(name.py())?.getattr("ALL")?) {
            return Ok(Self(None));
        }
        let expected = "name must be a str or tidegate.admin.ALL";
        Ok(Self(Some(name.extract().map_err(|_| wrong_type(expected, name))?)))
    }

    fn scope(&self) -> Scope<'_> {
        self.0.as_deref().map_or(Scope::All, Scope::Named)
    }
}

type SetAccess = fn(&admin::Admin, Scope, &[KeyOrDigest], Duration) -> Result<Vec<Control>, Error>;

/// A view of a Redis or shm:// store, for support and operations. It does not count as a node.
/// `timeout` bounds each wait on the store, in seconds.
#[pyclass(frozen, module = "tidegate.admin")]
pub(crate) struct Admin(Arc<admin::Admin>);

#[pymethods]
impl Admin {
    #[new]
    #[pyo3(signature = (store, *, timeout = 5.0))]
    fn new(
        store: &Bound<'_, PyString>,
        #[pyo3(from_py_with = seconds)] timeout: f64,
    ) -> PyResult<Self> {
        let (url, timeout) = (url(store)?, duration("timeout", timeout)?);
        let admin = store.py().detach(|| admin::Admin::open(url, timeout));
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
    #[pyo3(signature = (name, key, *, reason = None))]
    fn reset(&self, name: String, key: &Bound<'_, PyAny>, reason: Option<&str>) -> PyResult<()> {
        let (py, client) = (key.py(), Client::of(key)?);
        self.because(reason)?.run(py, move |admin| admin.reset(&name, client.core()))
    }

    /// Refuses a key or a network, or each of a list. If it is blocked already, the later end stands.
    #[pyo3(signature = (name, key, seconds = 86400.0, *, reason = None))]
    fn block<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        key: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = crate::arguments::seconds)] seconds: f64,
        reason: Option<&str>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.because(reason)?.set_access(admin::Admin::block_many, name, key, seconds)
    }

    /// Admits a key or a network whatever it has used, or each of a list. They are still counted.
    #[pyo3(signature = (name, key, seconds = 86400.0, *, reason = None))]
    fn exempt<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        key: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = crate::arguments::seconds)] seconds: f64,
        reason: Option<&str>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.because(reason)?.set_access(admin::Admin::exempt_many, name, key, seconds)
    }

    /// Gives a key another rate. A window that it leaves out is not affected.
    #[pyo3(name = "override", signature = (name, key, rate, seconds = 86400.0, *, reason = None))]
    fn override_rate<'py>(
        &self,
        name: String,
        key: &Bound<'py, PyAny>,
        rate: String,
        #[pyo3(from_py_with = crate::arguments::seconds)] seconds: f64,
        reason: Option<&str>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, client, length) = (key.py(), Client::of(key)?, duration("seconds", seconds)?);
        let work = move |it: &admin::Admin| it.override_rate(&name, client.core(), &rate, length);
        control(py, &self.because(reason)?.run(py, work)?)
    }

    /// Replaces the rate in the code, caps every rate, or turns the dry run on or off.
    #[pyo3(signature = (
        name, rate = None, *, at_most = None, dry_run = None, seconds = 86400.0, reason = None,
    ))]
    fn set<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        rate: Option<String>,
        at_most: Option<String>,
        dry_run: Option<bool>,
        #[pyo3(from_py_with = crate::arguments::seconds)] seconds: f64,
        reason: Option<&str>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (limiters, length) = (Limiters::of(name)?, duration("seconds", seconds)?);
        if rate.is_none() && at_most.is_none() && dry_run.is_none() {
            return Err(PyTypeError::new_err("set() needs a rate, at_most or dry_run"));
        }
        self.because(reason)?.run_for_controls(name.py(), move |admin| {
            let (rate, at_most) =
                (rate.as_deref().map(Setting::Rate), at_most.as_deref().map(Setting::AtMost));
            let settings = [rate, at_most, dry_run.map(Setting::DryRun)].into_iter().flatten();
            let made = settings.map(|setting| admin.set(limiters.scope(), setting, length));
            Ok(made.collect::<Result<Vec<_>, _>>()?.concat())
        })
    }

    /// Lifts the block, exemption and override of a key, a network or each of a list. With no key it
    /// lifts what `set` did. It returns what it lifted.
    #[pyo3(signature = (name, key = None, *, reason = None))]
    fn unset<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        key: Option<&Bound<'py, PyAny>>,
        reason: Option<&str>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (limiters, clients) = (Limiters::of(name)?, key.map(Client::each_of).transpose()?);
        self.because(reason)?.run_for_controls(name.py(), move |admin| match clients {
            Some((all, _)) => {
                admin.unset_many(limiters.scope(), &Vec::from_iter(all.iter().map(Client::core)))
            }
            None => admin.unset_settings(limiters.scope()),
        })
    }

    /// The controls in force on a limiter, its keys and networks, or those that bear on one key.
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

    /// Up to `count` of the keys or networks that were refused or admitted most, of one limiter or of
    /// all. Admissions, networks and addresses are counted from when a call first asks, for an hour.
    #[pyo3(signature = (
        name = None, count = 10, *, by = "refused", group = None, addresses = false, since = 60.0,
    ))]
    #[expect(clippy::too_many_arguments)]
    fn top<'py>(
        &self,
        py: Python<'py>,
        name: Option<String>,
        count: usize,
        by: &str,
        group: Option<&Bound<'py, PyAny>>,
        addresses: bool,
        #[pyo3(from_py_with = seconds)] since: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        if !matches!(by, "refused" | "admitted") {
            return Err(PyValueError::new_err(format!(
                "by must be \"refused\" or \"admitted\", not {by:?}"
            )));
        }
        let (mut options, group) =
            (TopOptions::default(), group.map(|it| crate::arguments::count("group", it)));
        (options.name, options.count, options.since) = (name, count, duration("since", since)?);
        options.group = group.transpose()?.map(|bits| bits.try_into().unwrap_or(u8::MAX));
        (options.admitted, options.addresses) = (by == "admitted", addresses);
        let (top, module) = (self.run(py, move |admin| admin.top_with(&options))?, module(py)?);
        let limiters = top.limiters.iter().map(|it| {
            module.call_method1("TopLimiter", (&it.name, it.dry_run, it.refused, it.admitted))
        });
        let keys = top.keys.iter().map(|it| {
            let (digest, key) =
                (digest(py, &it.digest)?, it.key.as_deref().map(|key| text_or_bytes(py, key)));
            module.call_method1(
                "TopKey",
                (&it.name, it.dry_run, digest, key, it.refused, it.admitted, &it.address),
            )
        });
        let networks = top.networks.iter().map(|it| {
            module.call_method1(
                "TopNetwork",
                (&it.name, it.dry_run, &it.network, it.refused, it.admitted),
            )
        });
        let sampled_for = top.sampled_for.map(|time| time.as_secs_f64());
        module.call_method1(
            "Top",
            (tuple(py, limiters)?, tuple(py, keys)?, tuple(py, networks)?, sampled_for),
        )
    }

    /// The last 1,000 changes by operators, oldest first.
    fn log<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let entry = |LogEntry { time, user, host, name, change, reason, .. }: &LogEntry| {
            module(py)?
                .call_method1("LogEntry", (unix_seconds(*time), user, host, name, change, reason))
        };
        self.run(py, |admin| admin.log())?.iter().map(entry).collect()
    }
}

impl Admin {
    fn because(&self, reason: Option<&str>) -> PyResult<Self> {
        Ok(Self(self.0.because(reason.unwrap_or_default()).map_err(exception)?.into()))
    }

    /// One key in one limiter gives its control, and anything else a list.
    fn set_access<'py>(
        &self,
        verb: SetAccess,
        name: &Bound<'py, PyAny>,
        keys: &Bound<'py, PyAny>,
        seconds: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (limiters, (clients, is_one)) = (Limiters::of(name)?, Client::each_of(keys)?);
        let (length, is_one) = (duration("seconds", seconds)?, is_one && limiters.0.is_some());
        let mut made = self.run_for_controls(name.py(), move |admin| {
            verb(admin, limiters.scope(), &Vec::from_iter(clients.iter().map(Client::core)), length)
        })?;
        if is_one { Ok(made.remove(0)) } else { Ok(PyList::new(name.py(), made)?.into_any()) }
    }

    fn run_for_controls<'py>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(&admin::Admin) -> Result<Vec<Control>, Error> + Send + 'static,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.run(py, work)?.iter().map(|each| control(py, each)).collect()
    }

    fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&admin::Admin) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<T> {
        let admin = self.0.clone();
        // A call may wait many times, so the timeout does not bound it.
        blocking::run(py, Duration::MAX, move || work(&admin))?.map_err(exception)
    }
}

fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("tidegate.admin")
}

fn tuple<'py>(
    py: Python<'py>,
    items: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn node<'py>(py: Python<'py>, node: &Node) -> PyResult<Bound<'py, PyAny>> {
    module(py)?.call_method1("Node", (&node.host, node.pid, rates(py, &node.rates)?))
}

fn listing<'py>(py: Python<'py>, listing: &Listing) -> PyResult<Bound<'py, PyAny>> {
    let nodes = tuple(py, listing.nodes.iter().map(|each| node(py, each)))?;
    module(py)?.call_method1(
        "Listing",
        (&listing.name, listing.dry_run, rates(py, &listing.rates)?, nodes),
    )
}

fn digest<'py>(py: Python<'py>, digits: &str) -> PyResult<Bound<'py, PyAny>> {
    module(py)?.call_method1("Digest", (digits,))
}

fn control<'py>(py: Python<'py>, control: &Control) -> PyResult<Bound<'py, PyAny>> {
    let Control { name, kind, rate, dry_run, until, left, network, .. } = control;
    let digest = control.digest.as_ref().map(|digits| digest(py, digits)).transpose()?;
    let (kind, until, left) = (kind.as_str(), unix_seconds(*until), left.as_secs_f64());
    let fields = (name, kind, digest, rate, dry_run, until, left, control.to_string(), network);
    module(py)?.call_method1("Control", fields)
}

fn text_or_bytes<'py>(py: Python<'py>, key: &[u8]) -> Bound<'py, PyAny> {
    match std::str::from_utf8(key) {
        Ok(text) => PyString::new(py, text).into_any(),
        Err(_) => PyBytes::new(py, key).into_any(),
    }
}
