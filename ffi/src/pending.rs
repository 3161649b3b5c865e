//! A future behind a descriptor that an event loop can watch.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use tidegate::pacer::{AcquireError, Ticket};
use tidegate::{Decision, Error, Pending, Permit, Reservation, Status};

use crate::arguments::required;
use crate::decision::tidegate_decision;
use crate::error::tidegate_status::{self, *};
use crate::error::{Failure, free, guard};
use crate::http::tidegate_bytes;
use crate::pacer::{Untaken, outcome};
use crate::reports::name_of;

pub(crate) enum Call {
    Check(Pending<Decision>),
    /// With each request's own decision, once there is an answer.
    CheckEach(Pending<(Decision, Vec<Decision>)>, Vec<Decision>),
    /// With its answer, until that is taken.
    Reserve(Box<(Pending<Reservation>, Option<Reservation>)>),
    Usage(Pending<Result<Vec<Status>, Error>>, Vec<Status>),
    Command(Pending<Result<(), Error>>),
    /// With its answer, until that is taken.
    Acquire(Pending<Permit>, Option<Permit>),
    Pace(Box<Pending<Result<Ticket, AcquireError>>>, Untaken),
}

type Answer = Result<Option<Decision>, Error>;

impl Call {
    fn poll(&mut self, waker: &Waker) -> Poll<Answer> {
        let context = &mut Context::from_waker(waker);
        match self {
            Self::Check(call) => Pin::new(call).poll(context).map(|decision| Ok(Some(decision))),
            Self::CheckEach(call, answer) => Pin::new(call).poll(context).map(|(all, each)| {
                *answer = each;
                Ok(Some(all))
            }),
            Self::Reserve(both) => {
                let (call, answer) = &mut **both;
                Pin::new(call).poll(context).map(|made| Ok(Some(answer.insert(made).decision)))
            }
            Self::Usage(call, answer) => Pin::new(call).poll(context).map_ok(|statuses| {
                *answer = statuses;
                None
            }),
            Self::Command(call) => Pin::new(call).poll(context).map_ok(|()| None),
            Self::Pace(call, answer) => Pin::new(call).poll(context).map(|ticket| {
                answer.0 = outcome(ticket)?;
                Ok(None)
            }),
            Self::Acquire(call, answer) => Pin::new(call).poll(context).map(|permit| {
                *answer = Some(permit);
                Ok(None)
            }),
        }
    }
}

/// The descriptor is made only when asked for, so a shortage of them loses no answer.
#[derive(Default)]
struct Bell {
    rung: bool,
    wire: Option<Wire>,
}

struct Wire {
    reader: File,
    /// An eventfd is its own.
    writer: Option<File>,
}

impl Wire {
    fn open() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if tidegate::is_linux() {
            // SAFETY: the call takes no pointers.
            let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
            if fd < 0 {
                return Err(io::Error::last_os_error());
            }
            // SAFETY: the descriptor is open and nothing else owns it.
            let reader = unsafe { std::os::fd::FromRawFd::from_raw_fd(fd) };
            return Ok(Self { reader, writer: None });
        }
        let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        let [reader, writer] = [reader, writer].map(|end| std::os::fd::OwnedFd::from(end).into());
        Ok(Self { reader, writer: Some(writer) })
    }

    fn raise(&self) {
        // It is written once between reads, so it cannot be full.
        let _ = self.writer.as_ref().unwrap_or(&self.reader).write(&1u64.to_ne_bytes());
    }
}

impl Bell {
    fn ring(&mut self) {
        if let (false, Some(wire)) = (std::mem::replace(&mut self.rung, true), &self.wire) {
            wire.raise();
        }
    }

    fn silence(&mut self) {
        if let (true, Some(wire)) = (std::mem::take(&mut self.rung), &self.wire) {
            let _ = (&wire.reader).read(&mut [0; 8]);
        }
    }

    fn descriptor(&mut self) -> io::Result<c_int> {
        if let Some(wire) = &self.wire {
            return Ok(wire.reader.as_raw_fd());
        }
        let wire = self.wire.insert(Wire::open()?);
        if self.rung {
            wire.raise();
        }
        Ok(wire.reader.as_raw_fd())
    }
}

#[derive(Default)]
struct SharedBell(Mutex<Bell>);

impl SharedBell {
    fn lock(&self) -> MutexGuard<'_, Bell> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for SharedBell {
    fn wake(self: Arc<Self>) {
        self.lock().ring();
    }
}

/// A call that has started and has no answer yet. It belongs to the process that started it.
pub struct tidegate_pending {
    /// Never dropped in a forked child, where its locks may be held by threads that are gone.
    call: ManuallyDrop<Call>,
    answer: Poll<Answer>,
    bell: Arc<SharedBell>,
    process: u32,
}

impl tidegate_pending {
    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn advance(&mut self) {
        if self.answer.is_pending() {
            // First, so that a ring during the poll is not lost.
            self.bell.lock().silence();
            self.answer = self.call.poll(&self.bell.clone().into());
            if self.answer.is_ready() {
                self.bell.lock().ring();
            }
        }
    }
}

impl Drop for tidegate_pending {
    fn drop(&mut self) {
        // A waker may outlive the handle, and the descriptor must not.
        if !self.is_inherited() {
            self.bell.lock().wire = None;
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.call) };
        } else if let Ok(mut bell) = self.bell.0.try_lock() {
            bell.wire = None;
        }
    }
}

fn own(pending: Option<&mut tidegate_pending>) -> Result<&mut tidegate_pending, Failure> {
    match required("pending", pending)? {
        pending if pending.is_inherited() => {
            Err(Failure::invalid("this call was started before fork(); the parent has its answer"))
        }
        pending => Ok(pending),
    }
}

/// A call that has succeeded, and its decision if it has one.
pub(crate) fn answered(
    pending: Option<&mut tidegate_pending>,
) -> Result<(&mut Call, Option<Decision>), Failure> {
    let pending = own(pending)?;
    match pending.answer {
        Poll::Ready(Ok(decision)) => Ok((&mut pending.call, decision)),
        _ => Err(Failure::invalid(
            "tidegate_pending_poll has not returned TIDEGATE_OK for this call",
        )),
    }
}

fn deliver(
    answer: Answer,
    decision: Option<&mut MaybeUninit<tidegate_decision>>,
) -> Result<tidegate_status, Failure> {
    if let Some(answer) = answer? {
        required("decision", decision)?.write(answer.into());
    }
    Ok(TIDEGATE_OK)
}

/// Answers at once if it can, with no allocation, and otherwise hands out a pending handle.
pub(crate) fn start(
    call: impl FnOnce() -> Call,
    decision: Option<&mut MaybeUninit<tidegate_decision>>,
    pending: Option<&mut MaybeUninit<*mut tidegate_pending>>,
) -> Result<tidegate_status, Failure> {
    start_then(call, decision, pending, |_, _| {})
}

/// [`start`] for a call with more outputs, which `finish` writes if it is answered at once.
pub(crate) fn start_then(
    call: impl FnOnce() -> Call,
    decision: Option<&mut MaybeUninit<tidegate_decision>>,
    pending: Option<&mut MaybeUninit<*mut tidegate_pending>>,
    finish: impl FnOnce(Call, Option<Decision>),
) -> Result<tidegate_status, Failure> {
    let pending = required("pending", pending)?;
    let mut call = call();
    if let Poll::Ready(answer) = call.poll(Waker::noop()) {
        let answer = answer?;
        let status = deliver(Ok(answer), decision)?;
        finish(call, answer);
        pending.write(std::ptr::null_mut());
        return Ok(status);
    }
    let mut handle = Box::new(tidegate_pending {
        call: ManuallyDrop::new(call),
        answer: Poll::Pending,
        bell: Arc::default(),
        process: std::process::id(),
    });
    handle.advance();
    pending.write(Box::into_raw(handle));
    Ok(TIDEGATE_PENDING)
}

/// A descriptor that becomes readable when tidegate_pending_poll should be called. It is opened
/// at the first call, and suits poll, select and epoll, level- or edge-triggered. Returns -1 and
/// sets the last error on failure; the call goes on, and can still be polled.
///
/// Ownership: the handle's. Do not read or close it, and stop watching it before
/// tidegate_pending_free. Thread safety: one thread at a time for each handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pending_fd(pending: Option<&mut tidegate_pending>) -> c_int {
    let opened = guard(|| {
        own(pending)?.bell.lock().descriptor().map_err(|cause| {
            Failure(TIDEGATE_INTERNAL_ERROR, format!("cannot open a descriptor: {cause}"))
        })
    });
    opened.unwrap_or(-1)
}

/// Returns TIDEGATE_PENDING if there is no answer yet, even just after the descriptor was
/// readable: go on watching it. Any other status is the call's own, and is repeated by later
/// polls. `decision` may be NULL for a call that gives none. It never waits.
///
/// Ownership: borrows its arguments. Thread safety: one thread at a time for each handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pending_poll(
    pending: Option<&mut tidegate_pending>,
    decision: Option<&mut MaybeUninit<tidegate_decision>>,
) -> tidegate_status {
    let polled = guard(|| {
        let pending = own(pending)?;
        if matches!(*pending.call, Call::Check(_) | Call::CheckEach(..) | Call::Reserve(..)) {
            required("decision", decision.as_ref())?;
        }
        pending.advance();
        match pending.answer.clone() {
            Poll::Ready(answer) => deliver(answer, decision),
            Poll::Pending => Ok(TIDEGATE_PENDING),
        }
    });
    polled.unwrap_or_else(|failure| failure)
}

/// The tidegate_name of the limiter that a call's decision describes, once tidegate_pending_poll
/// has returned TIDEGATE_OK. `data` is NULL if there is none, and on misuse.
///
/// Ownership: the bytes are static. Thread safety: one thread at a time for each handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pending_name(pending: Option<&mut tidegate_pending>) -> tidegate_bytes {
    name_of(guard(|| Ok(answered(pending)?.1)).ok().flatten().and_then(|decision| decision.name))
}

/// Closes the descriptor and frees the handle, answered or not. A check that is on its way to the
/// store may still be charged; a wait is not, and gives up its place. NULL is ignored.
///
/// Ownership: takes the handle. Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_pending_free(pending: Option<Box<tidegate_pending>>) {
    free(pending);
}
