//! The manual clock.

use std::mem::MaybeUninit;
use std::time::Duration;

use tidegate::ManualClock;

use crate::arguments::{micros, required};
use crate::error::{free, guard, status, tidegate_status};

/// A clock that moves only when told to, so that tests need not sleep.
pub struct tidegate_clock(pub(crate) ManualClock);

/// Makes a manual clock at this time since the Unix epoch. Every window starts at 0.
///
/// Ownership: free the result with tidegate_clock_free. Thread safety: any thread.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_clock_new(unix_time_us: u64) -> Option<Box<tidegate_clock>> {
    let start = Duration::from_micros(unix_time_us);
    guard(|| Ok(Box::new(tidegate_clock(ManualClock::at(start))))).ok()
}

/// Moves the clock forward, for every limiter that runs on it.
///
/// Ownership: borrows the clock. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_clock_advance(
    clock: Option<&tidegate_clock>,
    by_us: u64,
) -> tidegate_status {
    status(|| {
        required("clock", clock)?.0.advance(Duration::from_micros(by_us));
        Ok(())
    })
}

/// Reads the clock's time since the Unix epoch.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_clock_now(
    clock: Option<&tidegate_clock>,
    unix_time_us: Option<&mut MaybeUninit<u64>>,
) -> tidegate_status {
    status(|| {
        required("unix_time_us", unix_time_us)?.write(micros(required("clock", clock)?.0.now()));
        Ok(())
    })
}

/// Frees the handle. Limiters that run on the clock keep their time. NULL is ignored.
///
/// Ownership: takes the clock. Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_clock_free(clock: Option<Box<tidegate_clock>>) {
    free(clock);
}
