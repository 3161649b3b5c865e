//! Statuses, the thread's last error, and the guard that every export runs under.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::arguments::inline_text;

/// How a call ended. A refused request is not a failure: it is TIDEGATE_OK with `allowed` false.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum tidegate_status {
    /// The call did its work.
    TIDEGATE_OK = 0,
    /// An argument or a setting is wrong, or the store does not offer the operation.
    TIDEGATE_INVALID = 1,
    /// The store could not be reached, or refused.
    TIDEGATE_STORE_ERROR = 2,
    /// A fault in the library, or a resource that the system refused.
    TIDEGATE_INTERNAL_ERROR = 3,
    /// Not a failure: the answer will come through a tidegate_pending.
    TIDEGATE_PENDING = 4,
    /// Not a failure: tidegate_try_check would have had to wait, and charged nothing.
    TIDEGATE_WOULD_WAIT = 5,
}

use tidegate_status::*;

pub(crate) struct Failure(pub tidegate_status, pub String);

impl Failure {
    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self(TIDEGATE_INVALID, message.into())
    }

    #[cold]
    fn of_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Self(TIDEGATE_INTERNAL_ERROR, format!("a fault in libtidegate: {text}"))
    }

    #[cold]
    #[inline(never)]
    fn record(self) -> tidegate_status {
        LAST_MESSAGE.set(inline_text(&self.1));
        LAST_STATUS.set(self.0);
        self.0
    }
}

impl From<tidegate::Error> for Failure {
    fn from(error: tidegate::Error) -> Self {
        match error {
            tidegate::Error::Invalid(message) => Self(TIDEGATE_INVALID, message),
            failure => Self(TIDEGATE_STORE_ERROR, failure.to_string()),
        }
    }
}

// Neither has a destructor, so both still work in `atexit` handlers and C++ static destructors.
thread_local! {
    static LAST_MESSAGE: Cell<[c_char; 1024]> = const { Cell::new([0; 1024]) };
    static LAST_STATUS: Cell<tidegate_status> = const { Cell::new(TIDEGATE_OK) };
}

/// Runs an export's body, and records its failure or panic. Success touches no thread-local.
#[inline(always)]
pub(crate) fn guard<T>(body: impl FnOnce() -> Result<T, Failure>) -> Result<T, tidegate_status> {
    catch_unwind(AssertUnwindSafe(|| body().map_err(Failure::record)))
        .unwrap_or_else(|panic| Err(Failure::of_panic(panic).record()))
}

/// [`guard`] for an export that returns a status.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result<(), Failure>) -> tidegate_status {
    guard(body).err().unwrap_or(TIDEGATE_OK)
}

/// [`guard`] for an export that frees a handle.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    status(|| {
        drop(handle);
        Ok(())
    });
}

/// The cause of this thread's latest failure, or "". A call that succeeds leaves it as it is.
/// It is never NULL, and never holds a password.
///
/// Ownership: the library's. The text changes at this thread's next failure, and ends with the
/// thread. Thread safety: each thread has its own.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_last_error() -> *const c_char {
    LAST_MESSAGE.with(|message| message.as_ptr().cast())
}

/// The status that goes with tidegate_last_error, for the calls that return none.
///
/// Ownership: none. Thread safety: each thread has its own.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_last_status() -> tidegate_status {
    LAST_STATUS.get()
}

/// Sets the last error to "" and the last status to TIDEGATE_OK.
///
/// Ownership: none. Thread safety: each thread has its own.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_clear_error() {
    Failure(TIDEGATE_OK, String::new()).record();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_error() -> String {
        // SAFETY: the message always ends in a NUL.
        unsafe { std::ffi::CStr::from_ptr(tidegate_last_error()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status(|| panic!("slot {} is torn", 7)), TIDEGATE_INTERNAL_ERROR);
        assert_eq!(last_error(), "a fault in libtidegate: slot 7 is torn");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        status(|| Err(Failure::invalid("é".repeat(600))));
        assert_eq!(last_error(), "é".repeat(511));
    }
}
