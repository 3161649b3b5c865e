//! The answer to a check, as C sees it.

use std::ffi::c_char;
use std::time::Duration;

use tidegate::{Decision, Reason};

use crate::error::{Failure, guard};

/// Why a request was refused: one of TIDEGATE_REASON_*.
pub type tidegate_reason = u32;
/// The request was within its limits.
pub const TIDEGATE_REASON_NONE: tidegate_reason = 0;
/// The key has used too much for now.
pub const TIDEGATE_REASON_OVER_LIMIT: tidegate_reason = 1;
/// The cost is more than the limit ever admits at once. Waiting will not help.
pub const TIDEGATE_REASON_NEVER_FITS: tidegate_reason = 2;
/// The store is unreachable and on_outage is TIDEGATE_ON_OUTAGE_DENY.
pub const TIDEGATE_REASON_STORE_UNREACHABLE: tidegate_reason = 3;
/// The key is blocked or banned.
pub const TIDEGATE_REASON_BLOCKED: tidegate_reason = 4;

/// The answer to a check. With several limits, it describes the tightest.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tidegate_decision {
    /// Whether to serve the request.
    pub allowed: bool,
    /// Why the request was refused or, in a dry run, would have been.
    pub reason: tidegate_reason,
    /// The cost admitted per window.
    pub limit: u64,
    /// The length of that window. For a calendar's, the length of the current one.
    pub window_us: u64,
    /// The cost that could be admitted now. With a burst it can be above `limit`.
    pub remaining: u64,
    /// How long until the same request would be admitted; 0 if it was.
    pub retry_after_us: u64,
    /// How long until the key has its whole allowance again.
    pub reset_after_us: u64,
}

impl From<Decision> for tidegate_decision {
    #[inline]
    fn from(decision: Decision) -> Self {
        // The core made these times from microseconds, so there is nothing to round or to cap.
        let micros = |time: Duration| time.as_micros() as u64;
        Self {
            allowed: decision.allowed,
            reason: reason_number(decision.reason),
            limit: decision.limit,
            window_us: micros(decision.window),
            remaining: decision.remaining,
            retry_after_us: micros(decision.retry_after),
            reset_after_us: micros(decision.reset_after),
        }
    }
}

impl tidegate_decision {
    pub(crate) fn to_core(self) -> Result<Decision, Failure> {
        Ok(Decision {
            allowed: self.allowed,
            reason: reason_of(self.reason)?,
            limit: self.limit,
            window: Duration::from_micros(self.window_us),
            remaining: self.remaining,
            retry_after: Duration::from_micros(self.retry_after_us),
            reset_after: Duration::from_micros(self.reset_after_us),
            name: None,
        })
    }
}

#[inline]
pub(crate) fn reason_number(reason: Option<Reason>) -> tidegate_reason {
    match reason {
        None => TIDEGATE_REASON_NONE,
        Some(Reason::NeverFits) => TIDEGATE_REASON_NEVER_FITS,
        Some(Reason::StoreUnreachable) => TIDEGATE_REASON_STORE_UNREACHABLE,
        Some(Reason::Blocked) => TIDEGATE_REASON_BLOCKED,
        Some(_) => TIDEGATE_REASON_OVER_LIMIT,
    }
}

fn reason_of(reason: tidegate_reason) -> Result<Option<Reason>, Failure> {
    match reason {
        TIDEGATE_REASON_NONE => Ok(None),
        TIDEGATE_REASON_OVER_LIMIT => Ok(Some(Reason::OverLimit)),
        TIDEGATE_REASON_NEVER_FITS => Ok(Some(Reason::NeverFits)),
        TIDEGATE_REASON_STORE_UNREACHABLE => Ok(Some(Reason::StoreUnreachable)),
        TIDEGATE_REASON_BLOCKED => Ok(Some(Reason::Blocked)),
        _ => Err(Failure::invalid(format!("unknown reason {reason}; use a TIDEGATE_REASON_*"))),
    }
}

/// "none", "over_limit", "never_fits", "store_unreachable" or "blocked". Any other value gives
/// "unknown" and sets the last error.
///
/// Ownership: the text is static. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_reason_name(reason: tidegate_reason) -> *const c_char {
    let name = match guard(|| reason_of(reason)) {
        Ok(None) => c"none",
        Ok(Some(Reason::OverLimit)) => c"over_limit",
        Ok(Some(Reason::NeverFits)) => c"never_fits",
        Ok(Some(Reason::StoreUnreachable)) => c"store_unreachable",
        Ok(Some(Reason::Blocked)) => c"blocked",
        _ => c"unknown",
    };
    name.as_ptr()
}
