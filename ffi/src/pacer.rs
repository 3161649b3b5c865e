//! The pacer, and its tickets.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use tidegate::Pacer;
use tidegate::pacer::{AcquireError, Call, Priority, Ticket};

use crate::arguments::{list, required, text};
use crate::error::{Failure, free, guard, status, tidegate_status};
use crate::options::{self, tidegate_options};
use crate::pending::{self, answered, start_then, tidegate_pending};

/// Spends a partner's allowance evenly across a fleet. One made before fork() works in the child.
pub struct tidegate_pacer(Pacer);

/// Permission to make one call. It holds a place in flight until it is freed.
pub struct tidegate_ticket(Ticket);

/// Which calls go first: one of TIDEGATE_PRIORITY_*.
pub type tidegate_priority = u32;
/// The default.
pub const TIDEGATE_PRIORITY_NORMAL: tidegate_priority = 0;
/// Goes before the others, in whichever process they wait.
pub const TIDEGATE_PRIORITY_HIGH: tidegate_priority = 1;
/// Has what the others leave.
pub const TIDEGATE_PRIORITY_LOW: tidegate_priority = 2;

/// A named rate of a pacer, such as {"tokens", "240,000/minute"}.
#[repr(C)]
pub struct tidegate_named_rate {
    pub name: *const c_char,
    pub rate: *const c_char,
}

/// A call's cost in the rate of that name.
#[repr(C)]
pub struct tidegate_cost {
    pub name: *const c_char,
    pub amount: u64,
}

/// A header of a partner's response. Neither part need end in a NUL.
#[repr(C)]
pub struct tidegate_response_header {
    pub name: *const c_char,
    pub name_len: usize,
    pub value: *const c_char,
    pub value_len: usize,
}

/// What a call asks a pacer for. One that is all zeros costs one of "requests".
#[repr(C)]
pub struct tidegate_call {
    /// Each key has the whole of every limit. It may be NULL if key_len is 0.
    pub key: *const c_void,
    pub key_len: usize,
    /// It may be NULL if cost_count is 0.
    pub costs: *const tidegate_cost,
    pub cost_count: usize,
    /// Within a priority, tenants that wait get equal shares of the scarcest rate. It may be NULL.
    pub tenant: *const c_char,
    pub priority: tidegate_priority,
}

/// # Safety
/// `costs` is as the header describes it.
unsafe fn read_costs<'a>(
    costs: *const tidegate_cost,
    count: usize,
) -> Result<Vec<(&'a str, u64)>, Failure> {
    // SAFETY: by the caller's promise.
    let name = |cost: &tidegate_cost| required("name", unsafe { text("name", cost.name) }?);
    // SAFETY: by the caller's promise.
    unsafe { list("costs", costs, count) }?.iter().map(|it| Ok((name(it)?, it.amount))).collect()
}

/// # Safety
/// The call's pointers are as the header describes them.
unsafe fn read_call(given: Option<&tidegate_call>, timeout_us: u64) -> Result<Call, Failure> {
    let call = Call::new().timeout(Duration::from_micros(timeout_us));
    let Some(given) = given else { return Ok(call) };
    // SAFETY: by the caller's promise.
    let (key, costs, tenant) = unsafe {
        let key = list("key", given.key.cast::<u8>(), given.key_len)?;
        (key, read_costs(given.costs, given.cost_count)?, text("tenant", given.tenant)?)
    };
    let priority = match given.priority {
        TIDEGATE_PRIORITY_NORMAL => Priority::Normal,
        TIDEGATE_PRIORITY_HIGH => Priority::High,
        TIDEGATE_PRIORITY_LOW => Priority::Low,
        other => {
            return Err(Failure::invalid(format!(
                "unknown priority {other}; use a TIDEGATE_PRIORITY_*"
            )));
        }
    };
    let call = call.key(key).priority(priority).tenant(tenant.unwrap_or_default());
    Ok(costs.into_iter().fold(call, |call, (name, amount)| call.cost(name, amount)))
}

/// A timeout is no failure.
pub(crate) fn outcome(
    answer: Result<Ticket, AcquireError>,
) -> Result<Option<Box<tidegate_ticket>>, tidegate::Error> {
    match answer {
        Ok(ticket) => Ok(Some(Box::new(tidegate_ticket(ticket)))),
        Err(AcquireError::TimedOut) => Ok(None),
        Err(error) => Err(tidegate::Error::Invalid(error.to_string())),
    }
}

/// Makes a pacer. If `in_flight` is not 0, a key has at most that many tickets out at once.
/// `options` may be NULL. Of them it takes name, store, on_outage (divide by default) and
/// timeout_us, and any other is an error. It waits up to the timeout to join the store.
///
/// Returns NULL for a bad setting, rejected credentials or gossip://.
///
/// Ownership: copies what it needs of its arguments. Free the result with tidegate_pacer_free.
/// Thread safety: any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_pacer_new(
    rates: *const tidegate_named_rate,
    rate_count: usize,
    in_flight: u64,
    options: *const tidegate_options,
) -> Option<Box<tidegate_pacer>> {
    let made = guard(|| {
        // SAFETY: the caller passes `rate_count` pairs of strings, and options as described.
        let builder = unsafe {
            let read = |it: &tidegate_named_rate| {
                Ok((
                    required("name", text("name", it.name)?)?,
                    required("rate", text("rate", it.rate)?)?,
                ))
            };
            let rates = list("rates", rates, rate_count)?.iter().map(read);
            let rates = rates.collect::<Result<Vec<_>, Failure>>()?;
            options::apply_to_pacer(Pacer::builder(rates), options)?
        };
        let builder = if in_flight == 0 { builder } else { builder.in_flight(in_flight) };
        Ok(Box::new(tidegate_pacer(builder.build()?)))
    });
    made.ok()
}

/// Frees the handle, after waiting a bounded time for the store to hear what its tickets have
/// reported. So call it before the process ends. Its tickets must still be freed. NULL is ignored.
///
/// Ownership: takes the handle. Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pacer_free(pacer: Option<Box<tidegate_pacer>>) {
    free(pacer);
}

/// Returns when the store has all that this process's tickets have reported, or fails with the cause.
///
/// Ownership: borrows the handle. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pacer_flush(
    pacer: Option<&tidegate_pacer>,
    timeout_us: u64,
) -> tidegate_status {
    status(|| Ok(required("pacer", pacer)?.0.flush(Duration::from_micros(timeout_us))?))
}

/// Waits up to `timeout_us` until every cost of the call fits, and charges them together. `call` may
/// be NULL. A timeout is TIDEGATE_OK with *ticket NULL, and a cost that can never fit is an error.
///
/// Ownership: borrows its arguments. Free *ticket with tidegate_ticket_free.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_pacer_acquire(
    pacer: Option<&tidegate_pacer>,
    call: Option<&tidegate_call>,
    timeout_us: u64,
    ticket: Option<&mut MaybeUninit<Option<Box<tidegate_ticket>>>>,
) -> tidegate_status {
    status(|| {
        let (pacer, ticket) = (&required("pacer", pacer)?.0, required("ticket", ticket)?);
        // SAFETY: the caller passes a call as the header describes it.
        ticket.write(outcome(pacer.acquire(&unsafe { read_call(call, timeout_us) }?))?);
        Ok(())
    })
}

/// tidegate_pacer_acquire for an event loop. It answers as tidegate_check_async does, but take a
/// pending answer with tidegate_pending_ticket. Freeing *pending before that leaves nothing charged.
///
/// Ownership: copies what it needs. Free *pending with tidegate_pending_free.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_pacer_acquire_async(
    pacer: Option<&tidegate_pacer>,
    call: Option<&tidegate_call>,
    timeout_us: u64,
    ticket: Option<&mut MaybeUninit<Option<Box<tidegate_ticket>>>>,
    pending: Option<&mut MaybeUninit<*mut tidegate_pending>>,
) -> tidegate_status {
    let started = guard(|| {
        let (pacer, ticket) = (&required("pacer", pacer)?.0, required("ticket", ticket)?);
        // SAFETY: the caller passes a call as the header describes it.
        let call = unsafe { read_call(call, timeout_us) }?;
        let start = || pending::Call::Pace(pacer.acquire_async(&call).into(), Untaken(None));
        start_then(start, None, pending, |call, _| {
            if let pending::Call::Pace(_, mut answer) = call {
                ticket.write(answer.0.take());
            }
        })
    });
    started.unwrap_or_else(|failure| failure)
}

/// A ticket that is given back unless the caller takes it.
pub(crate) struct Untaken(pub Option<Box<tidegate_ticket>>);

impl Drop for Untaken {
    fn drop(&mut self) {
        if let Some(ticket) = &mut self.0 {
            ticket.0.cancel();
        }
    }
}

/// Takes the answer of tidegate_pacer_acquire_async, after tidegate_pending_poll has returned
/// TIDEGATE_OK for it. *ticket is NULL after a timeout, and once the ticket has been taken.
///
/// Ownership: borrows its arguments. Free *ticket with tidegate_ticket_free.
/// Thread safety: one thread at a time for each handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pending_ticket(
    pending: Option<&mut tidegate_pending>,
    ticket: Option<&mut MaybeUninit<Option<Box<tidegate_ticket>>>>,
) -> tidegate_status {
    status(|| match (required("ticket", ticket)?, answered(pending)?) {
        (ticket, (pending::Call::Pace(_, answer), _)) => Ok(_ = ticket.write(answer.0.take())),
        _ => Err(Failure::invalid("this call has no ticket to give")),
    })
}

/// Brings the fleet in line with what the partner's response says is left, and pauses it for a
/// Retry-After. It does not wait. `headers` may be NULL if header_count is 0.
///
/// Ownership: borrows its arguments. Thread safety: any thread, one at a time for each ticket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_ticket_observe(
    ticket: Option<&mut tidegate_ticket>,
    http_status: u16,
    headers: *const tidegate_response_header,
    header_count: usize,
) -> tidegate_status {
    status(|| {
        // SAFETY: the caller passes `header_count` headers, whose parts have their lengths.
        let headers = unsafe {
            let read = |it: &tidegate_response_header| {
                Ok((
                    list("name", it.name.cast::<u8>(), it.name_len)?,
                    list("value", it.value.cast::<u8>(), it.value_len)?,
                ))
            };
            list("headers", headers, header_count)?
                .iter()
                .map(read)
                .collect::<Result<Vec<_>, Failure>>()?
        };
        required("ticket", ticket)?.0.observe(http_status, headers);
        Ok(())
    })
}

/// Makes these the call's costs, and leaves the others as they were estimated. It does not wait,
/// and a second time it does nothing.
///
/// Ownership: borrows its arguments. Thread safety: any thread, one at a time for each ticket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_ticket_settle(
    ticket: Option<&mut tidegate_ticket>,
    costs: *const tidegate_cost,
    cost_count: usize,
) -> tidegate_status {
    status(|| {
        // SAFETY: the caller passes `cost_count` costs.
        let costs = unsafe { read_costs(costs, cost_count) }?;
        Ok(required("ticket", ticket)?.0.settle(costs)?)
    })
}

/// For a call that was not sent: gives back its whole cost, unless it is settled, and frees the
/// ticket. NULL is ignored.
///
/// Ownership: takes the ticket. Thread safety: no other call may be using this ticket.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_ticket_cancel(ticket: Option<Box<tidegate_ticket>>) {
    free(Some(Box::new(Untaken(ticket))));
}

/// Frees the ticket and its place in flight. If it is not settled, its estimate stands. It does not
/// wait. NULL is ignored.
///
/// Ownership: takes the ticket. Thread safety: no other call may be using this ticket.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_ticket_free(ticket: Option<Box<tidegate_ticket>>) {
    free(ticket);
}
