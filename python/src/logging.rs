//! Carries the core's warnings to the `logging` logger `tidegate`.
//!
//! Whoever warns only queues the line. A writer thread, which lives while there are lines, takes
//! the GIL and runs the handlers. It is not one of Python's threads, since the core's cannot start
//! those, and one that was always there would make every fork warn and keep a sub-interpreter from
//! ending. It enters an interpreter only between `start_logging` and `stop_logging`.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{process, ptr, thread};

use log::{LevelFilter, Log, Metadata, Record};
use pyo3::ffi;
use pyo3::prelude::*;
use tidegate::without_signals;

const NAME: &str = "tidegate";
const MAX_WAITING: usize = 1000;

/// How long a fork or an exit waits for a handler that is stuck.
const PATIENCE: Duration = Duration::from_secs(2);

/// What Python's own threads get on Linux.
const STACK_SIZE: usize = 8 << 20;

/// Sends warnings to this interpreter. A forked child must call it again.
#[pyfunction]
pub(crate) fn start_logging(py: Python<'_>) {
    let interpreter = Interpreter::current(py);
    let mut state = Queue::current().unwrap_or_else(Queue::install).lock();
    if !state.listeners.contains(&interpreter) {
        state.listeners.push(interpreter);
    }
    if log::set_logger(&Enqueue).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

/// Waits for the lines that are queued. It keeps the GIL if there are none.
pub(crate) fn flush_logging(py: Python<'_>) {
    if let Some(queue) = Queue::current() {
        queue.wait_while(py, PATIENCE, |state| state.has_writer);
    }
}

/// Flushes, and keeps the writer out of this interpreter from then on.
#[pyfunction]
pub(crate) fn stop_logging(py: Python<'_>) {
    let Some(queue) = Queue::current() else { return };
    let interpreter = Interpreter::current(py);
    flush_logging(py);
    queue.lock().listeners.retain(|listener| *listener != interpreter);
    // Only the main interpreter can end while a thread is still in it.
    let patience = if Interpreter::is_main(py) { PATIENCE } else { Duration::MAX };
    queue.wait_while(py, patience, |state| state.entered == Some(interpreter));
}

thread_local! {
    /// Whether this thread is between `pause_logging` and `resume_logging`.
    static IS_FORKING: Cell<bool> = const { Cell::new(false) };
}

/// Keeps the writer out of Python during a fork, or the child could inherit a stream's lock held.
#[pyfunction]
pub(crate) fn pause_logging(py: Python<'_>) {
    if let Some(queue) = Queue::current()
        && !IS_FORKING.replace(true)
    {
        queue.lock().forks += 1;
        queue.wait_while(py, PATIENCE, |state| state.entered.is_some());
    }
}

/// Ends the pause, in the parent or in the child.
#[pyfunction]
pub(crate) fn resume_logging() {
    if IS_FORKING.replace(false)
        && let Some(queue) = Queue::current()
    {
        queue.change(|state| state.forks -= 1);
    }
}

struct Enqueue;

impl Log for Enqueue {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == NAME
            && Queue::current().is_some_and(|queue| {
                let state = queue.lock();
                !state.listeners.is_empty() && state.lines.len() < MAX_WAITING
            })
    }

    /// The core has asked `enabled`, and itself writes to standard error what that turns down.
    fn log(&self, record: &Record) {
        if let Some(queue) = Queue::current().filter(|_| record.target() == NAME) {
            queue.push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

/// One for each process: a child never touches the one it inherits, whose lock may be held.
struct Queue {
    pid: u32,
    /// Never held while waiting for the GIL.
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    listeners: Vec<Interpreter>,
    has_writer: bool,
    /// Where the writer has a thread state.
    entered: Option<Interpreter>,
    /// How many threads are forking.
    forks: usize,
}

static QUEUE: AtomicPtr<Queue> = AtomicPtr::new(ptr::null_mut());

impl Queue {
    fn current() -> Option<&'static Self> {
        // SAFETY: it is null or a box that `install` leaked.
        unsafe { QUEUE.load(Acquire).as_ref() }.filter(|queue| queue.pid == process::id())
    }

    /// Runs in the first import or in a child's only thread, so never twice at once.
    fn install() -> &'static Self {
        let state = Mutex::new(State { forks: IS_FORKING.get().into(), ..State::default() });
        let queue =
            &*Box::leak(Box::new(Self { pid: process::id(), state, changed: Condvar::new() }));
        QUEUE.store(ptr::from_ref(queue).cast_mut(), Release);
        queue
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// Releases the GIL only if it has to wait.
    fn wait_while(&self, py: Python<'_>, limit: Duration, waiting: impl Fn(&State) -> bool + Sync) {
        if waiting(&self.lock()) {
            py.detach(|| drop(self.changed.wait_timeout_while(self.lock(), limit, |s| waiting(s))));
        }
    }

    fn push(&'static self, line: String) {
        let had_writer = self.change(|state| {
            state.lines.push_back(line);
            std::mem::replace(&mut state.has_writer, true)
        });
        let writer =
            || thread::Builder::new().name("tidegate-python".into()).stack_size(STACK_SIZE);
        if !had_writer && without_signals(|| writer().spawn(|| self.write())).is_err() {
            while let Some(line) = self.next_line() {
                write_to_stderr(&line);
            }
        }
    }

    /// The writer must end once this returns `None`.
    fn next_line(&self) -> Option<String> {
        self.change(|state| {
            state.has_writer = !state.lines.is_empty();
            state.lines.pop_front()
        })
    }

    fn write(&self) {
        while let Some(line) = self.next_line() {
            let listeners = self.lock().listeners.clone();
            if listeners.into_iter().filter(|listener| self.offer(*listener, &line)).count() == 0 {
                write_to_stderr(&line);
            }
        }
    }

    /// Whether the interpreter took the line.
    fn offer(&self, interpreter: Interpreter, line: &str) -> bool {
        let waited = self.changed.wait_while(self.lock(), |state| state.forks > 0);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        if !state.listeners.contains(&interpreter) {
            return false;
        }
        state.entered = Some(interpreter);
        drop(state);
        // SAFETY: the writer has no thread state, and `stop_logging` waits for `entered` to clear.
        let is_taken = unsafe { interpreter.enter(|py| log_warning(py, line).unwrap_or(false)) };
        self.change(|state| state.entered = None);
        is_taken.unwrap_or(false)
    }
}

/// False if the application has said nothing of where the line should go.
fn log_warning(py: Python<'_>, line: &str) -> PyResult<bool> {
    if !py.import("sys")?.getattr("modules")?.contains("logging")? {
        return Ok(false);
    }
    let logging = py.import("logging")?;
    let logger = logging.call_method1("getLogger", (NAME,))?;
    if !logger.call_method1("isEnabledFor", (logging.getattr("WARNING")?,))?.is_truthy()? {
        return Ok(true);
    }
    let has_handlers = logger.call_method0("hasHandlers")?.is_truthy()?;
    if has_handlers {
        logger.call_method1("warning", (line,))?;
    }
    Ok(has_handlers)
}

/// Not `eprintln!`, whose lock a child would inherit if it forked now.
fn write_to_stderr(line: &str) {
    let line = format!("{NAME}: {line}\n");
    // SAFETY: the pointer and the length are those of one string.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// The address of a `PyInterpreterState`.
#[derive(Clone, Copy, PartialEq)]
struct Interpreter(usize);

impl Interpreter {
    fn current(_: Python<'_>) -> Self {
        // SAFETY: the thread is attached.
        Self(unsafe { ffi::PyInterpreterState_Get() }.expose_provenance())
    }

    fn is_main(_: Python<'_>) -> bool {
        // SAFETY: the thread is attached.
        unsafe { ffi::PyInterpreterState_GetID(ffi::PyInterpreterState_Get()) == 0 }
    }

    /// Runs `work` in this interpreter, unless Python has ended. `Python::attach` alone would
    /// always choose the main one.
    ///
    /// # Safety
    ///
    /// The thread has no thread state, and the interpreter does not end during the call.
    unsafe fn enter<T>(self, work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
        // SAFETY: the state is made, attached, cleared, detached and freed in the order that
        // CPython asks for. As the thread's first, it is also the one that `try_attach` finds.
        unsafe {
            if ffi::Py_IsInitialized() == 0 {
                return None;
            }
            let state = ffi::PyThreadState_New(ptr::with_exposed_provenance_mut(self.0));
            if state.is_null() {
                return None;
            }
            ffi::PyEval_RestoreThread(state);
            let result = Python::try_attach(work);
            ffi::PyThreadState_Clear(state);
            ffi::PyEval_SaveThread();
            ffi::PyThreadState_Delete(state);
            result
        }
    }
}
