//! Several limits checked as one.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{self, Key, wrong_type};
use crate::blocking::{self, may_block};
use crate::call::{Call, Work};
use crate::decision::Decision;
use crate::limiter::Limiter;

const SHAPE: &str = "each check must be a tuple (limiter, key) or (limiter, key, cost)";

type Given<'py> = (Bound<'py, Limiter>, Bound<'py, PyAny>, u64);
type Check<'a> = (&'a tidegate::Limiter, Key<'a>, u64);

fn unpack<'py>(check: &Bound<'py, PyAny>) -> PyResult<Given<'py>> {
    let check = check.cast::<PyTuple>().map_err(|_| wrong_type(SHAPE, check))?;
    let cost = match check.len() {
        2 => 1,
        3 => arguments::cost(&check.get_item(2)?)?,
        length => return Err(PyTypeError::new_err(format!("{SHAPE}, not one of length {length}"))),
    };
    Ok((check.get_item(0)?.cast_into()?, check.get_item(1)?, cost))
}

/// Reads the whole list first, so that a bad entry charges nothing.
fn with_checks<R>(checks: &Bound<'_, PyAny>, with: impl FnOnce(&[Check]) -> R) -> PyResult<R> {
    let given: Vec<_> = checks.try_iter()?.map(|check| unpack(&check?)).collect::<PyResult<_>>()?;
    let checks =
        given.iter().map(|(limiter, key, cost)| Ok((limiter.get().core(), Key::of(key)?, *cost)));
    Ok(with(&checks.collect::<PyResult<Vec<_>>>()?))
}

/// Checks each `(limiter, key)` or `(limiter, key, cost)`, and charges all of them or none.
/// The decision is the tightest.
#[pyfunction]
#[pyo3(signature = (checks, /))]
pub(crate) fn check_all(py: Python<'_>, checks: &Bound<'_, PyAny>) -> PyResult<Decision> {
    let decision = with_checks(checks, |checks| {
        let waiting = checks.iter().filter(|(limiter, ..)| limiter.may_wait());
        match waiting.map(|(limiter, ..)| limiter.timeout()).sum() {
            Duration::ZERO => Ok(tidegate::check_all(checks)),
            bound if may_block(py, bound) => Ok(py.detach(|| tidegate::check_all(checks))),
            _ => blocking::finish(py, tidegate::check_all_async(checks)),
        }
    });
    decision?.map(Decision)
}

/// `check_all` that never blocks the event loop.
#[pyfunction]
#[pyo3(signature = (checks, /))]
pub(crate) fn acheck_all(checks: &Bound<'_, PyAny>) -> PyResult<Call> {
    let pending = with_checks(checks, |checks| tidegate::check_all_async(checks))?;
    Ok(Call::new("acheck_all", Work::Decision(pending)))
}
