//! The core's HTTP behaviour, for ASGI scopes and WSGI environs.

use std::net::IpAddr;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use tidegate::Key as _;
use tidegate::http::{self, ClientKey, Header, HeaderStyle, TrustedProxies};

use crate::arguments::{self, Key};
use crate::decision::Decision;
use crate::error::exception;
use crate::limiter::Limiter;

/// The HTTP options of one middleware or decorator.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Gate {
    is_asgi: bool,
    proxies: TrustedProxies,
    style: HeaderStyle,
}

#[pymethods]
impl Gate {
    #[new]
    fn new(is_asgi: bool, trusted_proxies: Vec<String>, headers: &str) -> PyResult<Self> {
        let proxies = TrustedProxies::new(trusted_proxies).map_err(exception)?;
        Ok(Self { is_asgi, proxies, style: headers.parse().map_err(exception)? })
    }

    /// Raises `ValueError` if the limiter's store was never chosen.
    #[staticmethod]
    fn require_store(limiter: &Limiter) -> PyResult<()> {
        http::require_store(limiter.core()).map_err(exception)
    }

    /// What a request is counted against: `chosen`, or the client if that is nothing.
    #[pyo3(signature = (request, chosen = None, /))]
    fn key<'py>(
        &self,
        request: &Bound<'py, PyDict>,
        chosen: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        self.with_key(request, chosen, |key| PyBytes::new(request.py(), key))
    }

    /// Checks a request if that needs no wait on the store. `None` means that nothing was charged.
    #[pyo3(signature = (limiter, request, chosen = None, cost = 1, /))]
    fn try_check(
        &self,
        limiter: &Bound<'_, Limiter>,
        request: &Bound<'_, PyDict>,
        chosen: Option<&Bound<'_, PyAny>>,
        #[pyo3(from_py_with = arguments::cost)] cost: u64,
    ) -> PyResult<Option<Verdict>> {
        Self::require_store(limiter.get())?;
        self.decide(limiter, request, chosen, cost)
    }

    /// The verdict for a check that had to wait.
    fn verdict(&self, limiter: Py<Limiter>, decision: &Decision) -> Verdict {
        Verdict { limiter, decision: decision.0, style: self.style }
    }
}

impl Gate {
    /// `try_check` for a limiter that is known to have a store.
    #[inline]
    pub(crate) fn decide(
        &self,
        limiter: &Bound<'_, Limiter>,
        request: &Bound<'_, PyDict>,
        chosen: Option<&Bound<'_, PyAny>>,
        cost: u64,
    ) -> PyResult<Option<Verdict>> {
        let core = limiter.get().core();
        let decision = self.with_key(request, chosen, |key| core.try_check(key, cost))?;
        Ok(decision.map(|decision| self.verdict(limiter.clone().unbind(), &Decision(decision))))
    }

    fn with_key<T>(
        &self,
        request: &Bound<'_, PyDict>,
        chosen: Option<&Bound<'_, PyAny>>,
        with: impl Fn(&[u8]) -> T,
    ) -> PyResult<T> {
        if let Some(chosen) = chosen
            && let Some(done) = Key::of(chosen)?.with_bytes(|key| http::chosen_key(key).map(&with))
        {
            return Ok(done);
        }
        let client = if self.is_asgi { self.of_scope(request) } else { self.of_environ(request) };
        Ok(with(client?.as_str().as_bytes()))
    }

    fn of_scope(&self, scope: &Bound<'_, PyDict>) -> PyResult<ClientKey> {
        let py = scope.py();
        let client = scope.get_item(intern!(py, "client"))?.filter(|client| !client.is_none());
        let peer = address(client.map(|client| client.get_item(0)).transpose()?);
        let mut lines = Vec::new();
        if self.proxies.reads_header_from(peer)
            && let Some(headers) = scope.get_item(intern!(py, "headers"))?
        {
            for line in headers.try_iter()? {
                let (name, value) = pair(&line?)?;
                if is_named(&name, "x-forwarded-for") {
                    lines.push(value);
                }
            }
        }
        Ok(self.proxies.client_key(peer, lines.iter().map(bytes_of)))
    }

    fn of_environ(&self, environ: &Bound<'_, PyDict>) -> PyResult<ClientKey> {
        let py = environ.py();
        let peer = address(environ.get_item(intern!(py, "REMOTE_ADDR"))?);
        let line = environ.get_item(intern!(py, "HTTP_X_FORWARDED_FOR"))?;
        Ok(self.proxies.client_key(peer, line.iter().map(bytes_of)))
    }
}

/// A decision about a request, with what it takes to answer it.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Verdict {
    #[pyo3(get)]
    limiter: Py<Limiter>,
    decision: tidegate::Decision,
    style: HeaderStyle,
}

#[pymethods]
impl Verdict {
    #[getter]
    pub(crate) fn allowed(&self) -> bool {
        self.decision.allowed
    }

    #[getter]
    fn decision(&self) -> Decision {
        Decision(self.decision)
    }

    #[getter]
    fn status(&self) -> u16 {
        http::status(&self.decision)
    }

    #[getter]
    fn message(&self) -> &'static str {
        http::message(&self.decision)
    }

    /// A copy of a response's headers with this verdict's, unless they show a tighter limit.
    #[pyo3(signature = (status, headers, /))]
    fn wsgi_headers<'py>(
        &self,
        status: u16,
        headers: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyList>> {
        self.merge(status, headers, |lines, header, value| lines.append((header.name(), value)))
    }

    /// The headers to set on a framework's response, whose present ones are `headers`.
    #[pyo3(signature = (status, headers, /))]
    fn changes(
        &self,
        status: u16,
        headers: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<(&'static str, String)>> {
        let mut changes = Vec::new();
        let shown = self.style.remaining_header().map(Header::name);
        let shown = shown.map(|name| headers.call_method1("get", (name,))).transpose()?;
        if self.supersedes(status, shown.filter(|shown| !shown.is_none())) {
            self.write(|header, value| changes.push((header.name(), value.to_owned())));
        }
        Ok(changes)
    }
}

impl Verdict {
    pub(crate) fn clone_ref(&self, py: Python<'_>) -> Self {
        Self { limiter: self.limiter.clone_ref(py), ..*self }
    }

    /// `wsgi_headers` with names and values as bytes.
    pub(crate) fn asgi_headers<'py>(
        &self,
        status: u16,
        headers: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyList>> {
        static NAMES: PyOnceLock<[Py<PyBytes>; Header::ALL.len()]> = PyOnceLock::new();
        let py = headers.py();
        let name = |header: Header| PyBytes::new(py, header.lowercase_name().as_bytes()).unbind();
        let names = NAMES.get_or_init(py, || Header::ALL.map(name));
        self.merge(status, headers, |lines, header, value| {
            lines.append((&names[header as usize], PyBytes::new(py, value.as_bytes())))
        })
    }

    fn write(&self, emit: impl FnMut(Header, &str)) {
        self.style.write(self.limiter.get().core(), &self.decision, emit);
    }

    fn supersedes(&self, status: u16, shown: Option<Bound<'_, PyAny>>) -> bool {
        let is_tighter =
            |shown| http::is_tighter_than_shown(&self.decision, status, bytes_of(&shown));
        !self.decision.allowed || shown.is_none_or(is_tighter)
    }

    /// The list is copied because an application may send one response object many times.
    fn merge<'py>(
        &self,
        status: u16,
        headers: &Bound<'py, PyAny>,
        append: impl Fn(&Bound<'py, PyList>, Header, &str) -> PyResult<()>,
    ) -> PyResult<Bound<'py, PyList>> {
        let lines = match headers.cast::<PyList>() {
            Ok(list) => list.get_slice(0, list.len()),
            Err(_) => headers.py().get_type::<PyList>().call1((headers,))?.cast_into()?,
        };
        let (mut shown, mut clashes) = (None, false);
        for line in &lines {
            let (name, value) = pair(&line)?;
            let name = bytes_of(&name);
            let is_it = |header: &Header| name.eq_ignore_ascii_case(header.name().as_bytes());
            let found = Header::ALL.into_iter().find(is_it);
            clashes |= found.is_some();
            if found.is_some() && found == self.style.remaining_header() {
                shown = Some(value);
            }
        }
        let mut result = Ok(());
        if self.supersedes(status, shown) {
            self.write(|header, value| {
                let removed = if clashes { remove(&lines, header) } else { Ok(()) };
                if let Err(error) = removed.and_then(|()| append(&lines, header, value)) {
                    result = Err(error);
                }
            });
        }
        result.map(|()| lines)
    }
}

fn remove(lines: &Bound<'_, PyList>, header: Header) -> PyResult<()> {
    for index in (0..lines.len()).rev() {
        if is_named(&pair(&lines.get_item(index)?)?.0, header.name()) {
            lines.del_item(index)?;
        }
    }
    Ok(())
}

/// ASGI lets a header be any sequence of two.
fn pair<'py>(line: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    match line.cast_exact::<PyTuple>() {
        Ok(tuple) => Ok((tuple.get_item(0)?, tuple.get_item(1)?)),
        Err(_) => Ok((line.get_item(0)?, line.get_item(1)?)),
    }
}

fn is_named(name: &Bound<'_, PyAny>, expected: &str) -> bool {
    bytes_of(name).eq_ignore_ascii_case(expected.as_bytes())
}

/// Anything but text or bytes is empty, which is no name and no address.
pub(crate) fn bytes_of<'a>(text: &'a Bound<'_, PyAny>) -> &'a [u8] {
    match text.cast::<PyBytes>() {
        Ok(bytes) => bytes.as_bytes(),
        Err(_) => text
            .cast::<PyString>()
            .ok()
            .and_then(|text| text.to_str().ok())
            .unwrap_or("")
            .as_bytes(),
    }
}

fn address(host: Option<Bound<'_, PyAny>>) -> Option<IpAddr> {
    http::parse_address(bytes_of(&host?))
}
