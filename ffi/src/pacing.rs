//! Reading a bucket as a queue, for servers that delay a burst in place of serving it at once.

use std::mem::MaybeUninit;
use std::time::Duration;

use crate::arguments::required;
use crate::checks::{checks_of, tidegate_request};
use crate::decision::tidegate_decision;
use crate::error::{Failure, guard, status, tidegate_status};
use crate::pending::{Call, answered, start_then, tidegate_pending};

/// Where a request stands, if a bucket's use is a queue that is served at the bucket's rate.
#[repr(C)]
pub struct tidegate_pacing {
    /// The cost that is ahead of the request, in thousandths.
    pub ahead_thousandths: u64,
    /// How long to hold the request.
    pub delay_us: u64,
}

/// How long to hold a request so that a key's requests go on at its rate. `decision` must describe
/// a token bucket. `charged` is the part of its use that is the request's own: its cost, or 0 if it
/// was refused. A request with at most `undelayed` cost ahead of it has no delay.
///
/// Once it has been given an admission, this process's limiters with that rate send all their cost
/// promptly, even when they are past their share of Redis.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pace(
    decision: Option<&tidegate_decision>,
    charged: u64,
    undelayed: u64,
    pacing: Option<&mut MaybeUninit<tidegate_pacing>>,
) -> tidegate_status {
    status(|| {
        let decision = required("decision", decision)?;
        if decision.allowed {
            tidegate::note_paced_rate(decision.limit, Duration::from_micros(decision.window_us));
        }
        let (limit, window) = (u128::from(decision.limit), u128::from(decision.window_us));
        // In parts of a cost: 1 is `window` parts, and `limit` parts drain each microsecond.
        // `reset_after_us` was rounded up, which alone must not make a queue.
        let in_use = u128::from(decision.reset_after_us.saturating_sub(1)) * limit;
        let ahead = in_use.saturating_sub(u128::from(charged) * window);
        let held = ahead.saturating_sub(u128::from(undelayed) * window);
        let over = |parts: u128, by: u128| parts.div_ceil(by.max(1)).try_into().unwrap_or(u64::MAX);
        required("pacing", pacing)?.write(tidegate_pacing {
            ahead_thousandths: over(ahead.saturating_mul(1000), window),
            delay_us: if held == 0 { 0 } else { over(held + limit, limit) },
        });
        Ok(())
    })
}

/// tidegate_check_all_async that also sets `each`, an array of `count`, to each request's own
/// decision, for tidegate_pace. They mean nothing unless all were admitted. After TIDEGATE_PENDING,
/// tidegate_pending_each gives them.
///
/// Ownership: copies what it needs. Free *pending with tidegate_pending_free.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_check_each_async(
    requests: *const tidegate_request,
    count: usize,
    decision: Option<&mut MaybeUninit<tidegate_decision>>,
    each: *mut tidegate_decision,
    pending: Option<&mut MaybeUninit<*mut tidegate_pending>>,
) -> tidegate_status {
    let started = guard(|| {
        // SAFETY: the caller passes `count` requests, and room for as many decisions.
        let (checks, each) = unsafe { (checks_of(requests, count)?, room(each, count)?) };
        let decision = required("decision", decision)?;
        let call = || Call::CheckEach(tidegate::check_each_async(&checks), Vec::new());
        start_then(call, Some(decision), pending, |call, _| copy_each(&call, each))
    });
    started.unwrap_or_else(|failure| failure)
}

/// Sets up to `count` of the decisions of tidegate_check_each_async, once tidegate_pending_poll has
/// returned TIDEGATE_OK. For any other call it sets none.
///
/// Ownership: borrows its arguments. Thread safety: one thread at a time for each handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_pending_each(
    pending: Option<&mut tidegate_pending>,
    each: *mut tidegate_decision,
    count: usize,
) -> tidegate_status {
    status(|| {
        // SAFETY: the caller passes room for `count` decisions.
        copy_each(answered(pending)?.0, unsafe { room(each, count) }?);
        Ok(())
    })
}

/// # Safety
/// `each` is null, or has room for `count` decisions during `'a`.
unsafe fn room<'a>(
    each: *mut tidegate_decision,
    count: usize,
) -> Result<&'a mut [MaybeUninit<tidegate_decision>], Failure> {
    let each = required("each", std::ptr::NonNull::new(each))?;
    // SAFETY: by the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts_mut(each.as_ptr().cast(), count) })
}

fn copy_each(call: &Call, each: &mut [MaybeUninit<tidegate_decision>]) {
    if let Call::CheckEach(_, decisions) = call {
        for (place, own) in each.iter_mut().zip(decisions) {
            place.write((*own).into());
        }
    }
}
