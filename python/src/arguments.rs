//! Keys, costs and times, as Python gives them.

use std::time::Duration;

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyInt, PyList, PyMemoryView, PyString, PyTuple};
use pyo3::{ffi, intern};

pub(crate) fn wrong_type(expected: &str, given: &Bound<'_, PyAny>) -> PyErr {
    match given.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("{expected}, not {name}")),
        Err(error) => error,
    }
}

/// The usual keys are borrowed from immutable objects, so they stay valid without the GIL.
pub(crate) enum Key<'a> {
    Borrowed(&'a [u8]),
    Number(i64),
    Copied(Vec<u8>),
}

impl tidegate::Key for Key<'_> {
    #[inline]
    fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R {
        match self {
            Self::Borrowed(bytes) => with(bytes),
            Self::Number(number) => number.with_bytes(with),
            Self::Copied(bytes) => with(bytes),
        }
    }
}

impl<'a> Key<'a> {
    #[inline]
    pub(crate) fn of(key: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = key.cast::<PyString>() {
            return match text.to_str() {
                Ok(text) => Ok(Self::Borrowed(text.as_bytes())),
                Err(_) => Self::of_surrogates(text),
            };
        }
        if let Ok(bytes) = key.cast::<PyBytes>() {
            return Ok(Self::Borrowed(bytes.as_bytes()));
        }
        if key.is_exact_instance_of::<PyInt>()
            && let Ok(number) = key.extract()
        {
            return Ok(Self::Number(number));
        }
        Self::of_unusual(key)
    }

    /// A client can put a lone surrogate in JSON, and must be limited rather than raise.
    #[cold]
    fn of_surrogates(text: &Bound<'_, PyString>) -> PyResult<Self> {
        let encode = text.py().get_type::<PyString>().getattr("encode")?;
        Ok(Self::Copied(encode.call1((text, "utf-8", "surrogatepass"))?.extract()?))
    }

    #[cold]
    fn of_unusual(key: &Bound<'_, PyAny>) -> PyResult<Self> {
        if key.is_instance_of::<PyByteArray>() || key.is_instance_of::<PyMemoryView>() {
            return Ok(Self::Copied(key.py().get_type::<PyBytes>().call1((key,))?.extract()?));
        }
        if is_named_by_its_text(key)? {
            return Ok(Self::Copied(key.str()?.to_str()?.into()));
        }
        // A bool is nearly always a comparison passed by mistake, and would put everyone on one key.
        if key.is_instance_of::<PyBool>() || !key.hasattr(intern!(key.py(), "__index__"))? {
            return Err(wrong_type("a key must be a UUID, an IP address, str, bytes or int", key));
        }
        Ok(Self::Copied(integer(key)?.str()?.to_str()?.into()))
    }
}

/// A `UUID`, or an address or network of `ipaddress`. The text of other objects need not tell one
/// from another.
fn is_named_by_its_text(key: &Bound<'_, PyAny>) -> PyResult<bool> {
    for class in key.get_type().mro() {
        let module = class.getattr(intern!(key.py(), "__module__"))?;
        if matches!(module.extract(), Ok("uuid" | "ipaddress")) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `operator.index`, whose result is a plain `int` even for an enum.
fn integer<'py>(number: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the object is live, and the call returns a new reference or sets an exception.
    unsafe { Bound::from_owned_ptr_or_err(number.py(), ffi::PyNumber_Index(number.as_ptr())) }
}

/// A whole number from 0 up. One past 64 bits stops there, which is past every maximum.
pub(crate) fn count(name: &str, given: &Bound<'_, PyAny>) -> PyResult<u64> {
    given.extract().or_else(|error: PyErr| {
        if error.is_instance_of::<PyTypeError>(given.py()) {
            Err(wrong_type(&format!("{name} must be an int"), given))
        } else if !error.is_instance_of::<PyOverflowError>(given.py()) {
            Err(error)
        } else if integer(given)?.lt(0)? {
            Err(PyValueError::new_err(format!("{name} must not be negative")))
        } else {
            Ok(u64::MAX)
        }
    })
}

pub(crate) fn cost(given: &Bound<'_, PyAny>) -> PyResult<u64> {
    count("cost", given)
}

/// A number of seconds, or a `timedelta`.
pub(crate) fn seconds(time: &Bound<'_, PyAny>) -> PyResult<f64> {
    time.extract().or_else(|error: PyErr| match time.getattr_opt("total_seconds")? {
        Some(total_seconds) => total_seconds.call0()?.extract(),
        None if error.is_instance_of::<PyTypeError>(time.py()) => {
            Err(wrong_type("a time must be a number of seconds or a timedelta", time))
        }
        None => Err(error),
    })
}

pub(crate) fn seconds_or_none(time: &Bound<'_, PyAny>) -> PyResult<Option<f64>> {
    (!time.is_none()).then(|| seconds(time)).transpose()
}

/// One time, or a list or tuple of them.
pub(crate) fn durations(name: &str, times: &Bound<'_, PyAny>) -> PyResult<Vec<Duration>> {
    let one = |time: &Bound<'_, PyAny>| duration(name, seconds(time)?);
    match times.is_instance_of::<PyList>() || times.is_instance_of::<PyTuple>() {
        true => times.try_iter()?.map(|time| one(&time?)).collect(),
        false => Ok(vec![one(times)?]),
    }
}

/// Infinity is the longest time there is.
pub(crate) fn duration(name: &str, seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(PyValueError::new_err(format!("{name} must be 0 or more seconds, not {seconds}")))
}

/// How long `wait` may take. With no timeout it is for ever.
pub(crate) fn patience(timeout: Option<f64>) -> PyResult<Duration> {
    timeout.map_or(Ok(Duration::MAX), |seconds| duration("timeout", seconds))
}

/// Python's own encoding error would carry the whole URL, password and all.
pub(crate) fn url<'a>(store: &'a Bound<'_, PyString>) -> PyResult<&'a str> {
    store.to_str().map_err(|_| PyValueError::new_err("the store URL is not valid Unicode"))
}
