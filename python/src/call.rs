//! The coroutine that the async verbs return.

use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use pyo3::exceptions::{PyRuntimeError, PyStopIteration, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyType;
use pyo3::{ffi, intern};
use tidegate::Pending;

use crate::bell::Bell;
use crate::error::exception;
use crate::forks::forks;
use crate::recycling;
use crate::status::statuses;

pub(crate) enum Work {
    Decision(Pending<tidegate::Decision>),
    /// The future holds a clone of the limiter. Keeping the original too means that the last
    /// drop, which can block, happens where the GIL is released.
    Wait(Pending<tidegate::Decision>, #[expect(dead_code)] Py<PyAny>),
    Usage(Pending<Result<Vec<tidegate::Status>, tidegate::Error>>),
    Nothing(Pending<Result<(), tidegate::Error>>),
    /// From [`Work::object`].
    Object(Box<dyn MakesObject>),
    Value(Py<PyAny>),
    Done,
}

/// Work that ends with an object of a class which this module does not know.
pub(crate) trait MakesObject: Send {
    fn poll(&mut self, py: Python<'_>, context: &mut Context<'_>) -> Poll<PyResult<Py<PyAny>>>;
}

impl<T: Send + Unpin, F> MakesObject for (Pending<T>, F)
where
    F: Fn(Python<'_>, T) -> PyResult<Py<PyAny>> + Send,
{
    fn poll(&mut self, py: Python<'_>, context: &mut Context<'_>) -> Poll<PyResult<Py<PyAny>>> {
        let (pending, make) = self;
        Pin::new(pending).poll(context).map(|answer| make(py, answer))
    }
}

impl Work {
    /// `make` turns the core's answer into the coroutine's result. It is dropped after `pending`.
    pub(crate) fn object<T: Send + Unpin + 'static>(
        pending: Pending<T>,
        make: impl Fn(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + 'static,
    ) -> Self {
        Self::Object(Box::new((pending, make)))
    }

    fn poll(&mut self, py: Python<'_>, waker: &Waker) -> Poll<PyResult<Py<PyAny>>> {
        let context = &mut Context::from_waker(waker);
        Poll::Ready(Ok(match self {
            Self::Decision(pending) | Self::Wait(pending, _) => {
                let decision = ready!(Pin::new(pending).poll(context));
                recycling::object_for(py, decision)?.into_any().unbind()
            }
            Self::Usage(pending) => {
                let usage = ready!(Pin::new(pending).poll(context)).map_err(exception)?;
                statuses(py, &usage)?.into_any().unbind()
            }
            Self::Nothing(pending) => {
                ready!(Pin::new(pending).poll(context)).map_err(exception)?;
                py.None()
            }
            Self::Object(work) => return work.poll(py, context),
            Self::Value(value) => value.clone_ref(py),
            Self::Done => py.None(),
        }))
    }
}

/// How far a coroutine has come when it gives control back.
enum Step<'py> {
    /// What makes the event loop resume it when that is worthwhile.
    Yield(Bound<'py, PyAny>),
    /// Its result. It must not be a tuple or an exception, which `PyErr_SetObject` would not pass
    /// on as they are.
    Return(Py<PyAny>),
}

/// A coroutine that has no truth value, so that a forgotten `await` cannot admit everything.
#[pyclass(frozen, subclass, module = "tidegate._tidegate")]
pub(crate) struct Call {
    verb: &'static str,
    forks: u64,
    state: Mutex<Option<State>>,
}

/// The work, and while it sleeps the generator that `Wakeups.park` made.
type State = (Work, Option<Py<PyAny>>);

impl Call {
    pub(crate) fn new(verb: &'static str, work: Work) -> Self {
        Self { verb, forks: forks(), state: Mutex::new(Some((work, None))) }
    }

    fn replace(&self, state: Option<State>) -> Option<State> {
        std::mem::replace(&mut *self.state.lock().unwrap_or_else(PoisonError::into_inner), state)
    }

    fn misuse(&self, problem: &str) -> PyErr {
        PyRuntimeError::new_err(format!("this {}() {problem}", self.verb))
    }

    fn resume<'py>(&self, value: &Bound<'py, PyAny>) -> PyResult<Step<'py>> {
        let py = value.py();
        if self.forks != forks() {
            return Err(self.misuse("was started before a fork; call it again in the child"));
        }
        let state = self.replace(None).ok_or_else(|| self.misuse("was already awaited"))?;
        let (mut work, mut parked, mut value) = (state.0, state.1, Some(value));
        loop {
            if let Some(sleep) = parked {
                match sleep.bind(py).call_method1(intern!(py, "send"), (value,)) {
                    Ok(request) => {
                        self.replace(Some((work, Some(sleep))));
                        return Ok(Step::Yield(request));
                    }
                    Err(end) if end.is_instance_of::<PyStopIteration>(py) => {}
                    Err(cancellation) => return Err(cancellation),
                }
            }
            if let Poll::Ready(result) = work.poll(py, Waker::noop()) {
                return result.map(Step::Return);
            }
            let module = py.import(intern!(py, "tidegate._wakeups"))?;
            let wakeups = module.call_method0(intern!(py, "running"))?;
            let (waker, ticket) = Bell::of(&wakeups)?.get().waker();
            if let Poll::Ready(result) = work.poll(py, &waker) {
                return result.map(Step::Return);
            }
            parked = Some(wakeups.call_method1(intern!(py, "park"), (ticket,))?.unbind());
            value = None;
        }
    }
}

#[pymethods]
impl Call {
    fn __await__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    /// `await` comes here, and `Ok(None)` ends it. CPython then takes the result from the
    /// `StopIteration` that is set, or gives Python's `None` if no exception is set.
    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        match self.resume(py.None().bind(py))? {
            Step::Yield(request) => return Ok(Some(request)),
            Step::Return(result) if result.is_none(py) => {}
            // It is set directly, since making and normalising a `PyErr` costs more than a check.
            // SAFETY: the thread is attached, and both objects are alive.
            Step::Return(result) => unsafe {
                ffi::PyErr_SetObject(ffi::PyExc_StopIteration, result.as_ptr());
            },
        }
        Ok(None)
    }

    fn send<'py>(&self, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        match self.resume(value)? {
            Step::Yield(request) => Ok(request),
            Step::Return(result) => Err(PyStopIteration::new_err((result,))),
        }
    }

    #[pyo3(signature = (error, value = None, _traceback = None, /))]
    fn throw(
        &self,
        error: Bound<'_, PyAny>,
        value: Option<Bound<'_, PyAny>>,
        _traceback: Option<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.close();
        Err(match (error.cast::<PyType>(), value) {
            (Ok(class), Some(value)) => PyErr::from_type(class.clone(), value.unbind()),
            _ => PyErr::from_value(error),
        })
    }

    fn close(&self) {
        self.replace(None);
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        // The `repr` of a task tests the truth of its coroutine, and `asyncio.run` takes one.
        let caller = py.import("sys")?.call_method0("_getframe")?.getattr("f_globals")?;
        if caller.call_method1("get", ("__name__",))?.eq("asyncio.base_tasks")? {
            return Ok(true);
        }
        let verb = self.verb;
        Err(PyTypeError::new_err(format!("{verb}() has no truth value until it is awaited")))
    }

    fn __repr__(&self) -> String {
        format!("<coroutine {}()>", self.verb)
    }
}
