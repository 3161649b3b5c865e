//! Sending the core's warnings to the host's log.

use std::ffi::{c_char, c_void};

use log::{LevelFilter, Log, Metadata, Record};

use crate::arguments::{inline_text, required};
use crate::error::{Failure, status, tidegate_status};

/// Receives one warning, with no line end. `message` lasts only for the call. It runs on any
/// thread, the library's own included, and must not block, throw or call the library.
pub type tidegate_log_handler =
    Option<unsafe extern "C" fn(context: *mut c_void, message: *const c_char)>;

struct HostLog {
    handler: unsafe extern "C" fn(*mut c_void, *const c_char),
    context: usize,
}

impl Log for HostLog {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == "tidegate"
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let message: [c_char; 1024] = inline_text(&record.args().to_string());
            // SAFETY: the host gave a handler that any thread may call with this context.
            unsafe { (self.handler)(self.context as *mut c_void, message.as_ptr()) };
        }
    }

    fn flush(&self) {}
}

/// Sends warnings, such as the start and end of an outage, to `handler` in place of stderr. It
/// can be set once in a process. `context` may be NULL.
///
/// Ownership: `handler` and `context` must stay valid until the process ends.
/// Thread safety: any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_set_log_handler(
    handler: tidegate_log_handler,
    context: *mut c_void,
) -> tidegate_status {
    status(|| {
        let host = HostLog { handler: required("handler", handler)?, context: context as usize };
        log::set_boxed_logger(Box::new(host))
            .map_err(|_| Failure::invalid("this process already has a log handler"))?;
        log::set_max_level(LevelFilter::Warn);
        Ok(())
    })
}
