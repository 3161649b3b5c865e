//! The core's errors as exceptions.

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(
    tidegate,
    StoreError,
    PyException,
    "The store could not be reached, or refused. The message never holds a password."
);

pub(crate) fn exception(error: tidegate::Error) -> PyErr {
    match error {
        tidegate::Error::Invalid(message) => PyValueError::new_err(message),
        failure => StoreError::new_err(failure.to_string()),
    }
}
