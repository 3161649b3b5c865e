//! A verdict as the status and headers of a response.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyAttributeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use tidegate::http::{self, Charge, Header, HeaderStyle, RequestKey};

use crate::decision::Decision;
use crate::error::exception;
use crate::hooks::call_plain;
use crate::limiter::Limiter;
use crate::recycling;

enum Source {
    Limiter(Py<Limiter>),
    /// A permit was refused, with this message.
    InFlight(Box<str>),
}

/// A decision about a request, with what it takes to answer it.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Verdict {
    source: Source,
    decision: tidegate::Decision,
    style: HeaderStyle,
    pub(crate) entry: Option<Entry>,
    refund_if: Option<Py<PyAny>>,
    is_concluded: AtomicBool,
    /// Whether a limit behind an adapter to the other protocol may still count it as paid.
    pub(crate) is_on_offer: AtomicBool,
    /// The decision's, until a refund raises it.
    remaining: AtomicU64,
}

/// A verdict's line in its request's ledger.
pub(crate) struct Entry {
    pub(crate) place: Place,
    pub(crate) charge: Charge,
    /// Present if the charge may be given back.
    pub(crate) reservation: Option<Py<PyAny>>,
}

/// Where a check stands among those of its request.
pub(crate) struct Place {
    pub(crate) key: RequestKey,
    /// Which middleware checks, if one does.
    pub(crate) middleware_id: Option<usize>,
    pub(crate) earlier: Option<Py<Verdict>>,
}

#[pymethods]
impl Verdict {
    /// The verdict for a decision that was made elsewhere.
    #[new]
    fn new(limiter: Py<Limiter>, decision: &Decision, headers: &str) -> PyResult<Self> {
        Ok(Self::plain(Source::Limiter(limiter), decision.0, headers.parse().map_err(exception)?))
    }

    #[getter]
    fn limiter(&self) -> PyResult<&Py<Limiter>> {
        match &self.source {
            Source::Limiter(limiter) => Ok(limiter),
            Source::InFlight(_) => Err(PyAttributeError::new_err("a permit has no limiter")),
        }
    }

    #[getter]
    fn allowed(&self) -> bool {
        self.decision.allowed
    }

    #[getter]
    fn decision<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Decision>> {
        recycling::object_for(py, self.decision)
    }

    #[getter]
    fn status(&self) -> u16 {
        http::status(&self.decision)
    }

    #[getter]
    fn message(&self) -> String {
        match &self.source {
            Source::Limiter(limiter) => http::message_for(limiter.get().core(), &self.decision),
            Source::InFlight(message) => message.to_string(),
        }
    }

    /// The value of `Retry-After`, which only a refusal has.
    #[getter]
    fn retry_after(&self) -> Option<u64> {
        http::retry_after(&self.decision)
    }

    /// Asks `refund_if` about the response's status, the first time only. The methods that add
    /// headers call it.
    #[inline]
    #[pyo3(signature = (status, /))]
    pub(crate) fn conclude(&self, py: Python<'_>, status: u16) -> PyResult<()> {
        self.is_on_offer.store(false, Relaxed);
        if let Some(refund_if) = &self.refund_if
            && self.decision.allowed
            && !self.is_concluded.swap(true, Relaxed)
            && call_plain(refund_if.bind(py), status.into_pyobject(py)?.as_any())?.is_truthy()?
        {
            self.refund(py);
        }
        Ok(())
    }

    /// A copy of a response's headers with this verdict's, unless they show a tighter limit.
    #[pyo3(signature = (status, headers, /))]
    fn wsgi_headers<'py>(
        &self,
        status: &str,
        headers: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyList>> {
        let lines = copy_of(headers)?;
        // The server says what is wrong with a status that has no code.
        let code = status.get(..3).and_then(|code| code.parse().ok()).unwrap_or(500);
        self.add_wsgi_lines(code, &lines).map(|()| lines)
    }

    /// The headers to set on a response whose present ones are the mapping `headers`.
    #[pyo3(signature = (status, headers, /))]
    fn changes(
        &self,
        status: u16,
        headers: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<(&'static str, String)>> {
        let mut changes = Vec::new();
        let shown = self.style.remaining_header().map(Header::name);
        let shown = shown.map(|name| headers.call_method1("get", (name,))).transpose()?;
        self.write(status, shown.filter(|shown| !shown.is_none()), |header, value| {
            changes.push((header.name(), value.to_owned()));
            Ok(())
        })?;
        Ok(changes)
    }

    /// Puts the headers on a response of Starlette, and the status on a refusal left at 200.
    #[pyo3(signature = (response, /))]
    fn add_to_starlette(&self, response: &Bound<'_, PyAny>) -> PyResult<()> {
        let lines = response.getattr(intern!(response.py(), "raw_headers"))?;
        self.add_asgi_lines(self.status_of(response)?, lines.cast()?)
    }

    /// The same for a response of Flask or Django, which it returns.
    #[pyo3(signature = (response, /))]
    fn add_to<'py>(&self, response: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, status) = (response.py(), self.status_of(&response)?);
        let headers = response.getattr(intern!(py, "headers"))?;
        self.conclude(py, status)?;
        for (name, value) in self.changes(status, &headers)? {
            headers.set_item(name, value)?;
        }
        Ok(response)
    }

    /// Adds the headers to the list that a Werkzeug response keeps them in.
    ///
    /// The frameworks' mappings test each name and value with Python code, which takes longer than
    /// all else that a limit does. These headers need no test.
    #[pyo3(signature = (status, lines, /))]
    fn add_wsgi_lines(&self, status: u16, lines: &Bound<'_, PyList>) -> PyResult<()> {
        let py = lines.py();
        self.merge(status, lines, |header, value| lines.append((&name_of(py, header).text, value)))
    }

    /// The same for Django, which keeps each name and value under the name in lower case.
    #[pyo3(signature = (status, store, /))]
    fn add_django_lines(&self, status: u16, store: &Bound<'_, PyDict>) -> PyResult<()> {
        let py = store.py();
        self.conclude(py, status)?;
        let shown =
            self.style.remaining_header().map(|it| store.get_item(&name_of(py, it).lowercase));
        let shown = shown.transpose()?.flatten().map(|line| line.get_item(1)).transpose()?;
        self.write(status, shown, |header, value| {
            let name = name_of(py, header);
            store.set_item(&name.lowercase, (&name.text, value))
        })
    }

    /// The same for ASGI.
    #[inline]
    #[pyo3(signature = (status, lines, /))]
    pub(crate) fn add_asgi_lines(&self, status: u16, lines: &Bound<'_, PyList>) -> PyResult<()> {
        let py = lines.py();
        self.merge(status, lines, |header, value| {
            lines.append((&name_of(py, header).bytes, PyBytes::new(py, value.as_bytes())))
        })
    }
}

/// One header's name in each form that a response needs.
struct Name {
    text: Py<PyString>,
    lowercase: Py<PyString>,
    bytes: Py<PyBytes>,
}

#[inline]
fn name_of(py: Python<'_>, header: Header) -> &'static Name {
    static NAMES: PyOnceLock<[Name; Header::ALL.len()]> = PyOnceLock::new();
    let name = |header: Header| Name {
        text: PyString::new(py, header.name()).unbind(),
        lowercase: PyString::new(py, header.lowercase_name()).unbind(),
        bytes: PyBytes::new(py, header.lowercase_name().as_bytes()).unbind(),
    };
    &NAMES.get_or_init(py, || Header::ALL.map(name))[header as usize]
}

impl Verdict {
    #[inline]
    fn plain(source: Source, decision: tidegate::Decision, style: HeaderStyle) -> Self {
        Self {
            source,
            decision,
            style,
            entry: None,
            refund_if: None,
            is_concluded: false.into(),
            is_on_offer: false.into(),
            remaining: decision.remaining.into(),
        }
    }

    #[inline]
    pub(crate) fn of(
        limiter: Py<Limiter>,
        style: HeaderStyle,
        entry: Entry,
        refund_if: Option<Py<PyAny>>,
    ) -> Self {
        let plain = Self::plain(Source::Limiter(limiter), entry.charge.decision, style);
        Self { entry: Some(entry), refund_if, ..plain }
    }

    pub(crate) fn of_permit(refusal: tidegate::Decision, message: String) -> Self {
        Self::plain(Source::InFlight(message.into()), refusal, HeaderStyle::None)
    }

    pub(crate) fn refund(&self, py: Python<'_>) {
        if let Some(Entry { charge, reservation: Some(reservation), .. }) = &self.entry {
            let settled = reservation.call_method1(py, intern!(py, "settle"), (0,));
            let after = charge.after_refund(settled.map(drop));
            self.remaining.store(after.remaining, Relaxed);
        }
    }

    /// Whether the request needs nothing more than headers on its response.
    #[inline]
    pub(crate) fn is_plain_admission(&self) -> bool {
        self.decision.allowed && self.refund_if.is_none()
    }

    /// A refusal that was left at 200 gets its own.
    #[inline]
    fn status_of(&self, response: &Bound<'_, PyAny>) -> PyResult<u16> {
        let name = intern!(response.py(), "status_code");
        let status = response.getattr(name)?.extract::<Option<u16>>()?.unwrap_or(200);
        if status != 200 || self.decision.allowed {
            return Ok(status);
        }
        response.setattr(name, self.status()).map(|()| self.status())
    }

    /// Gives `put` each header, unless the response has `shown` a tighter limit.
    #[inline]
    fn write(
        &self,
        status: u16,
        shown: Option<Bound<'_, PyAny>>,
        mut put: impl FnMut(Header, &str) -> PyResult<()>,
    ) -> PyResult<()> {
        let Source::Limiter(limiter) = &self.source else {
            return self
                .retry_after()
                .map_or(Ok(()), |it| put(Header::RetryAfter, &it.to_string()));
        };
        let decision =
            tidegate::Decision { remaining: self.remaining.load(Relaxed), ..self.decision };
        let is_tighter = |shown| http::is_tighter_than_shown(&decision, status, bytes_of(&shown));
        let mut result = Ok(());
        if !decision.allowed || shown.is_none_or(is_tighter) {
            self.style.write(limiter.get().core(), &decision, |header, value| {
                if let Err(error) = put(header, value) {
                    result = Err(error);
                }
            });
        }
        result
    }

    #[inline]
    fn merge(
        &self,
        status: u16,
        lines: &Bound<'_, PyList>,
        append: impl Fn(Header, &str) -> PyResult<()>,
    ) -> PyResult<()> {
        self.conclude(lines.py(), status)?;
        let (mut shown, mut clashes) = (None, false);
        for line in lines {
            let (name, value) = pair(&line)?;
            let name = bytes_of(&name);
            let is_it = |header: &Header| name.eq_ignore_ascii_case(header.name().as_bytes());
            let found = Header::ALL.into_iter().find(is_it);
            clashes |= found.is_some();
            if found.is_some() && found == self.style.remaining_header() {
                shown = Some(value);
            }
        }
        self.write(status, shown, |header, value| {
            if clashes {
                remove(lines, header)?;
            }
            append(header, value)
        })
    }
}

/// Headers are copied because an application may send one response object many times.
#[inline]
pub(crate) fn copy_of<'py>(headers: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
    match headers.cast_exact::<PyList>() {
        Ok(list) => Ok(list.get_slice(0, list.len())),
        Err(_) => Ok(headers.py().get_type::<PyList>().call1((headers,))?.cast_into()?),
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
pub(crate) fn pair<'py>(
    line: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    match line.cast_exact::<PyTuple>() {
        Ok(tuple) => Ok((tuple.get_item(0)?, tuple.get_item(1)?)),
        Err(_) => Ok((line.get_item(0)?, line.get_item(1)?)),
    }
}

pub(crate) fn is_named(name: &Bound<'_, PyAny>, expected: &str) -> bool {
    bytes_of(name).eq_ignore_ascii_case(expected.as_bytes())
}

/// Anything but text or bytes is empty, which is no name and no address.
#[inline]
pub(crate) fn bytes_of<'a>(text: &'a Bound<'_, PyAny>) -> &'a [u8] {
    // Under abi3 a test for a subclass is a call, and one for the exact class is not.
    if let Ok(bytes) = text.cast_exact::<PyBytes>() {
        return bytes.as_bytes();
    }
    match text.cast_exact::<PyString>().or_else(|_| text.cast()) {
        Ok(text) => text.to_str().unwrap_or("").as_bytes(),
        Err(_) => text.cast::<PyBytes>().map_or(&[], |bytes| bytes.as_bytes()),
    }
}
