//! What the limits on one request have charged it.
//!
//! An admission is left in the request's ledger, a dict that every limit on the request sees. A
//! later limit with the same counts and key then charges only what it costs beyond that.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::http::{Charge, RequestKey};

use crate::http::{Entry, Place, Verdict};

/// Where a ledger holds the request's latest admission.
pub(crate) const ADMISSION: &str = "tidegate.admission";

impl Place {
    #[inline]
    pub(crate) fn next(
        ledger: &Bound<'_, PyDict>,
        key: RequestKey,
        middleware_id: Option<usize>,
    ) -> PyResult<Self> {
        let py = ledger.py();
        let latest = ledger.get_item(intern!(py, ADMISSION))?;
        let mut earlier = latest.and_then(|latest| Some(latest.cast_into().ok()?.unbind()));
        // A scope or environ that comes to one middleware again is a new request made from the old.
        let own = admissions(&earlier).find(|past| past.place.middleware_id == middleware_id);
        if let (Some(own), Some(_)) = (own, middleware_id) {
            earlier = own.place.earlier.as_ref().map(|outer| outer.clone_ref(py));
        }
        Ok(Self { key, middleware_id, earlier })
    }

    /// What the request has already paid to this limiter's counts under this key.
    #[inline]
    pub(crate) fn paid(&self, limiter: &tidegate::Limiter) -> Option<&Charge> {
        admissions(&self.earlier)
            .find(|past| past.charge.is_to(limiter) && past.place.key == self.key)
            .map(|past| &past.charge)
    }
}

#[inline]
pub(crate) fn record(ledger: &Bound<'_, PyDict>, admission: &Bound<'_, Verdict>) -> PyResult<()> {
    ledger.set_item(intern!(ledger.py(), ADMISSION), admission)
}

/// Carries a middleware's admission between ASGI and WSGI. An adapter from one to the other builds a
/// new scope or environ, which has no ledger, but keeps the context's variables.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Bridge {
    /// For WSGI and for ASGI: a `ContextVar` with its latest admission.
    latest: [Py<PyAny>; 2],
    /// Whether each has a gate. A process that uses one protocol pays for none of this.
    has_gate: [AtomicBool; 2],
}

#[pymethods]
impl Bridge {
    #[new]
    fn new(wsgi: Py<PyAny>, asgi: Py<PyAny>) -> Self {
        Self { latest: [wsgi, asgi], has_gate: Default::default() }
    }
}

impl Bridge {
    pub(crate) fn add_gate(&self, is_asgi: bool) {
        self.has_gate[usize::from(is_asgi)].store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn offer(&self, admission: &Bound<'_, Verdict>, is_asgi: bool) -> PyResult<()> {
        let py = admission.py();
        if self.has_gate[usize::from(!is_asgi)].load(Relaxed) {
            admission.get().is_on_offer.store(true, Relaxed);
            self.latest[usize::from(is_asgi)].call_method1(py, intern!(py, "set"), (admission,))?;
        }
        Ok(())
    }

    /// Starts an empty ledger with the other protocol's admission. A context can outlive its request,
    /// and a handler can make many requests of its own, so an admission is taken only once, and only
    /// until its response starts.
    #[inline]
    pub(crate) fn receive(&self, ledger: &Bound<'_, PyDict>, is_asgi: bool) -> PyResult<()> {
        let (py, other) = (ledger.py(), usize::from(!is_asgi));
        if !self.has_gate[other].load(Relaxed) || ledger.contains(intern!(py, ADMISSION))? {
            return Ok(());
        }
        match self.latest[other].bind(py).call_method0(intern!(py, "get"))?.cast_exact::<Verdict>()
        {
            Ok(outer) if outer.get().is_on_offer.swap(false, Relaxed) => record(ledger, outer),
            _ => Ok(()),
        }
    }
}

/// An admission and those before it, latest first.
fn admissions(latest: &Option<Py<Verdict>>) -> impl Iterator<Item = &Entry> {
    fn open(link: &Option<Py<Verdict>>) -> Option<&Entry> {
        link.as_ref()?.get().entry.as_ref()
    }
    std::iter::successors(open(latest), |entry| open(&entry.place.earlier))
}
