//! Reservations, usage and blocks.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::time::Duration;

use tidegate::Reservation;

use crate::admin::{tidegate_usages, usages};
use crate::arguments::required;
use crate::checks::keyed;
use crate::decision::tidegate_decision;
use crate::error::{Failure, free, guard, status, tidegate_status};
use crate::limiter::{core, tidegate_limiter};
use crate::pending::{Call, answered, start, start_then, tidegate_pending};

/// An admitted estimate that has yet to be settled. It keeps its limiter's counts open.
pub struct tidegate_reservation(Reservation);

fn handle(reservation: Option<Reservation>) -> *mut tidegate_reservation {
    let admitted = reservation.filter(|reservation| reservation.decision.allowed);
    admitted.map_or(null_mut(), |it| Box::into_raw(Box::new(tidegate_reservation(it))))
}

/// tidegate_check for an estimate. *reservation is NULL if the cost was refused.
///
/// Ownership: give *reservation to tidegate_settle or tidegate_reservation_free.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_reserve(
    limiter: Option<&tidegate_limiter>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
    decision: Option<&mut MaybeUninit<tidegate_decision>>,
    reservation: Option<&mut MaybeUninit<*mut tidegate_reservation>>,
) -> tidegate_status {
    status(|| {
        // SAFETY: the caller passes `key_len` bytes.
        let (limiter, key) = unsafe { keyed(limiter, key, key_len) }?;
        let decision = required("decision", decision)?;
        let reservation = required("reservation", reservation)?;
        let made = limiter.reserve(key, cost);
        decision.write(made.decision.into());
        reservation.write(handle(Some(made)));
        Ok(())
    })
}

/// tidegate_reserve for an event loop. It answers as tidegate_check_async does. After
/// TIDEGATE_PENDING, tidegate_pending_reservation gives the reservation.
///
/// Ownership: as for tidegate_reserve. Free *pending with tidegate_pending_free.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_reserve_async(
    limiter: Option<&tidegate_limiter>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
    decision: Option<&mut MaybeUninit<tidegate_decision>>,
    reservation: Option<&mut MaybeUninit<*mut tidegate_reservation>>,
    pending: Option<&mut MaybeUninit<*mut tidegate_pending>>,
) -> tidegate_status {
    let started = guard(|| {
        // SAFETY: the caller passes `key_len` bytes.
        let (limiter, key) = unsafe { keyed(limiter, key, key_len) }?;
        let decision = required("decision", decision)?;
        let reservation = required("reservation", reservation)?;
        let call = || Call::Reserve(Box::new((limiter.reserve_async(key, cost), None)));
        start_then(call, Some(decision), pending, |call, _| {
            if let Call::Reserve(both) = call {
                reservation.write(handle(both.1));
            }
        })
    });
    started.unwrap_or_else(|failure| failure)
}

/// The reservation of a call for which tidegate_pending_poll has returned TIDEGATE_OK. NULL if the
/// cost was refused, if it has been taken already, and on misuse.
///
/// Ownership: as for tidegate_reserve. Thread safety: one thread at a time for each handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pending_reservation(
    pending: Option<&mut tidegate_pending>,
) -> *mut tidegate_reservation {
    let taken = guard(|| match answered(pending)?.0 {
        Call::Reserve(both) => Ok(handle(both.1.take())),
        _ => Err(Failure::invalid("this call is not from tidegate_reserve_async")),
    });
    taken.unwrap_or(null_mut())
}

/// Makes `actual` the cost, in the windows that were charged, whether or not it fits. It does not
/// wait for the store. NULL is ignored.
///
/// Ownership: takes the reservation, even if it fails.
/// Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_settle(
    reservation: Option<Box<tidegate_reservation>>,
    actual: u64,
) -> tidegate_status {
    status(|| Ok(reservation.map_or(Ok(()), |reservation| reservation.0.settle(actual))?))
}

/// Frees a reservation, and its estimate stands. NULL is ignored.
///
/// Ownership: takes the reservation. Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_reservation_free(reservation: Option<Box<tidegate_reservation>>) {
    free(reservation);
}

/// What a key has used of each rate, or NULL on failure. On Redis it asks the store in every mode,
/// and waits up to the timeout.
///
/// Ownership: free the result with tidegate_usages_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_usage_of(
    limiter: Option<&tidegate_limiter>,
    key: *const c_void,
    key_len: usize,
) -> *mut tidegate_usages {
    let read = guard(|| {
        // SAFETY: the caller passes `key_len` bytes.
        let (limiter, key) = unsafe { keyed(limiter, key, key_len) }?;
        Ok(usages(&limiter.usage(key)?))
    });
    read.unwrap_or(null_mut())
}

/// tidegate_usage_of as this node knows it. It never waits, and is NULL only for a bad argument.
///
/// Ownership: free the result with tidegate_usages_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_known_usage_of(
    limiter: Option<&tidegate_limiter>,
    key: *const c_void,
    key_len: usize,
) -> *mut tidegate_usages {
    let read = guard(|| {
        // SAFETY: the caller passes `key_len` bytes.
        let (limiter, key) = unsafe { keyed(limiter, key, key_len) }?;
        Ok(usages(&limiter.known_usage(key)))
    });
    read.unwrap_or(null_mut())
}

/// tidegate_usage_of for an event loop. It answers as tidegate_check_async does. After
/// TIDEGATE_PENDING, tidegate_pending_usage gives the usage.
///
/// Ownership: free *usage with tidegate_usages_free, and *pending with tidegate_pending_free.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_usage_of_async(
    limiter: Option<&tidegate_limiter>,
    key: *const c_void,
    key_len: usize,
    usage: Option<&mut MaybeUninit<*mut tidegate_usages>>,
    pending: Option<&mut MaybeUninit<*mut tidegate_pending>>,
) -> tidegate_status {
    let started = guard(|| {
        // SAFETY: the caller passes `key_len` bytes.
        let (limiter, key) = unsafe { keyed(limiter, key, key_len) }?;
        let usage = required("usage", usage)?;
        start_then(
            || Call::Usage(limiter.usage_async(key), Vec::new()),
            None,
            pending,
            |call, _| {
                if let Call::Usage(_, statuses) = call {
                    usage.write(usages(&statuses));
                }
            },
        )
    });
    started.unwrap_or_else(|failure| failure)
}

/// The usage of a call for which tidegate_pending_poll has returned TIDEGATE_OK. NULL on misuse.
///
/// Ownership: free the result with tidegate_usages_free.
/// Thread safety: one thread at a time for each handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pending_usage(
    pending: Option<&mut tidegate_pending>,
) -> *mut tidegate_usages {
    let taken = guard(|| match answered(pending)?.0 {
        Call::Usage(_, statuses) => Ok(usages(statuses)),
        _ => Err(Failure::invalid("this call is not from tidegate_usage_of_async")),
    });
    taken.unwrap_or(null_mut())
}

/// Refuses a key on every node for this long, 1 ms to 366 days. A second block keeps the later end,
/// and tidegate_reset lifts it. It holds here at once, and waits up to the timeout for the store.
/// If that fails, the block is still sent when the store is back.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_block(
    limiter: Option<&tidegate_limiter>,
    key: *const c_void,
    key_len: usize,
    length_us: u64,
) -> tidegate_status {
    status(|| {
        // SAFETY: the caller passes `key_len` bytes.
        let (limiter, key) = unsafe { keyed(limiter, key, key_len) }?;
        Ok(limiter.block(key, Duration::from_micros(length_us))?)
    })
}

/// tidegate_block for an event loop. It answers as tidegate_check_async does.
///
/// Ownership: copies what it needs. Free *pending with tidegate_pending_free.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_block_async(
    limiter: Option<&tidegate_limiter>,
    key: *const c_void,
    key_len: usize,
    length_us: u64,
    pending: Option<&mut MaybeUninit<*mut tidegate_pending>>,
) -> tidegate_status {
    let started = guard(|| {
        // SAFETY: the caller passes `key_len` bytes.
        let (limiter, key) = unsafe { keyed(limiter, key, key_len) }?;
        let length = Duration::from_micros(length_us);
        start(|| Call::Command(limiter.block_async(key, length)), None, pending)
    });
    started.unwrap_or_else(|failure| failure)
}

/// Forgets every key's use and lifts every block, for tests. It works on memory:// and shm://.
///
/// Ownership: borrows the limiter. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_reset_all(limiter: Option<&tidegate_limiter>) -> tidegate_status {
    status(|| Ok(core(limiter)?.reset_all()?))
}
