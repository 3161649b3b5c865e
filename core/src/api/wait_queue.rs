//! A process's waiters for each key, in order of arrival: the callers of `wait`, or those who want a
//! permit.
//!
//! A waiter joins and then tries for what it wants. Whoever frees that then reads the count of
//! waiters, and *notifies* the first that has not been notified. Each has a fence between its two
//! steps, so at least one sees the other.
//!
//! Where only the first waiter may try, one whose executor has stopped must not block the rest,
//! since the executor may be waiting for one of them. So a timer *probes* the first waiter: it wakes
//! it, and expects it to be polled. If it is not, all waiters are probed, and those that do not
//! respond are skipped until they are polled again.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

#[cfg(tidegate_loom)]
use loom::sync::{Mutex, MutexGuard};
#[cfg(not(tidegate_loom))]
use std::sync::{Mutex, MutexGuard};

use crate::base::atomic::{AtomicU32, fence};
use crate::base::future::wake_at;
use crate::base::process::epoch;
use crate::base::thread::catch_panic;

/// How long a waiter has to respond to a probe. While probes go on, an empty queue is kept for one
/// or two of these.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

const STRIPES: usize = if cfg!(tidegate_loom) { 1 } else { 256 };

/// A queue for each fingerprint that has waiters, with a `T` that they share.
pub(crate) struct WaitQueues<T = ()> {
    /// The number of waiters, striped by fingerprint, so that a key with none rarely takes the
    /// lock.
    waiting: [AtomicU32; STRIPES],
    state: Mutex<State<T>>,
}

#[derive(Default)]
struct State<T> {
    queues: BTreeMap<u64, Queue<T>>,
    tickets: u64,
    has_alarm: bool,
}

#[derive(Default)]
struct Queue<T> {
    /// The waiters by ticket, except those that failed to respond to a probe.
    responsive: BTreeMap<u64, Waiter>,
    /// How many waiters there are, responsive or not.
    entries: u32,
    is_probing_all: bool,
    is_idle: bool,
    shared: T,
}

#[derive(Default)]
struct Waiter {
    waker: Option<Waker>,
    is_notified: bool,
    is_probed: bool,
}

impl Waiter {
    fn probe(&mut self) -> Option<Waker> {
        self.is_probed = true;
        self.waker.take()
    }
}

impl<T> Queue<T> {
    fn notify_next(&mut self) -> Option<Waker> {
        let waiter = self.responsive.values_mut().find(|waiter| !waiter.is_notified)?;
        waiter.is_notified = true;
        waiter.waker.take()
    }

    /// Runs once every [`PROBE_INTERVAL`]. Returns whether to keep the queue.
    fn check_liveness(&mut self, woken: &mut Vec<Waker>) -> bool {
        let is_stuck = self.responsive.values().next().is_some_and(|first| first.is_probed);
        if is_stuck && self.is_probing_all {
            self.responsive.retain(|_, waiter| !waiter.is_probed);
            woken.extend(self.notify_next());
        } else if self.responsive.len() > 1 {
            let probed = self.responsive.values_mut().take(if is_stuck { usize::MAX } else { 1 });
            woken.extend(probed.filter_map(Waiter::probe));
        }
        self.is_probing_all = is_stuck && !self.is_probing_all && self.responsive.len() > 1;
        !std::mem::replace(&mut self.is_idle, self.entries == 0)
    }
}

/// Wakers run their executors' code, so the caller must hold no lock. A panic in one does not stop
/// the rest.
fn wake(wakers: impl IntoIterator<Item = Waker>) {
    for waker in wakers {
        let _ = catch_panic(|| waker.wake());
    }
}

impl<T: Default> WaitQueues<T> {
    pub(crate) fn new() -> Self {
        Self { waiting: std::array::from_fn(|_| AtomicU32::new(0)), state: Mutex::default() }
    }

    pub(crate) fn join(&self, fingerprint: u64) -> QueueEntry<'_, T> {
        let mut state = self.lock();
        state.tickets += 1;
        let (ticket, queue) = (state.tickets, state.queues.entry(fingerprint).or_default());
        queue.responsive.insert(ticket, Waiter::default());
        (queue.entries, queue.is_idle) = (queue.entries + 1, false);
        self.stripe(fingerprint).fetch_add(1, Relaxed);
        fence(SeqCst);
        QueueEntry { queues: self, fingerprint, ticket, made_in: Some(epoch()) }
    }
}

impl<T> WaitQueues<T> {
    #[inline(always)]
    fn stripe(&self, fingerprint: u64) -> &AtomicU32 {
        &self.waiting[fingerprint as usize % STRIPES]
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    #[inline(always)]
    pub(crate) fn may_have_waiters(&self, fingerprint: u64) -> bool {
        self.stripe(fingerprint).load(Relaxed) != 0
    }

    pub(crate) fn len(&self, fingerprint: u64) -> u32 {
        if !self.may_have_waiters(fingerprint) {
            return 0;
        }
        self.lock().queues.get(&fingerprint).map_or(0, |queue| queue.entries)
    }

    /// Call this after freeing what the waiters want, and a fence.
    #[inline(always)]
    pub(crate) fn notify_next(&self, fingerprint: u64) {
        #[cold]
        fn notify<T>(queues: &WaitQueues<T>, fingerprint: u64) {
            let waker = queues.lock().queues.get_mut(&fingerprint).and_then(Queue::notify_next);
            wake(waker);
        }
        if self.may_have_waiters(fingerprint) {
            notify(self, fingerprint);
        }
    }
}

/// The timer that probes.
struct Alarm<T: 'static>(&'static WaitQueues<T>);

impl<T: Send> Alarm<T> {
    fn set(queues: &'static WaitQueues<T>, state: &mut State<T>) {
        if !state.has_alarm && !state.queues.is_empty() {
            let due = Instant::now() + PROBE_INTERVAL;
            state.has_alarm = wake_at(due, Arc::new(Self(queues)).into());
        }
    }
}

impl<T: Send> Wake for Alarm<T> {
    fn wake(self: Arc<Self>) {
        let (mut state, mut woken) = (self.0.lock(), Vec::new());
        state.queues.retain(|_, queue| queue.check_liveness(&mut woken));
        state.has_alarm = false;
        Self::set(self.0, &mut state);
        drop(state);
        wake(woken);
    }
}

/// One waiter's entry in a queue. Dropping it gives any turn that it had to the next waiter.
pub(crate) struct QueueEntry<'q, T = ()> {
    queues: &'q WaitQueues<T>,
    fingerprint: u64,
    ticket: u64,
    /// `None` once it has left.
    made_in: Option<u64>,
}

impl<T> QueueEntry<'_, T> {
    /// `None` in a forked child, where a thread of the parent may have held the lock.
    fn with_queue<R>(&self, with: impl FnOnce(&mut Queue<T>) -> R) -> Option<R> {
        if self.made_in != Some(epoch()) {
            return None;
        }
        self.queues.lock().queues.get_mut(&self.fingerprint).map(with)
    }

    pub(super) fn is_first(&self) -> bool {
        self.with_queue(|it| it.responsive.range(..self.ticket).next().is_none()).unwrap_or(true)
    }

    /// Call this before each attempt. Returns how many waiters are ahead, up to `most`.
    pub(crate) fn begin_attempt(&self, most: u32) -> u32 {
        let ahead = self.with_queue(|Queue { responsive, .. }| {
            responsive.entry(self.ticket).and_modify(|waiter| waiter.is_notified = false);
            responsive.range(..self.ticket).take(most as usize).count() as u32
        });
        ahead.unwrap_or(0)
    }

    /// Ready if the waiter has been notified since its last attempt began.
    pub(crate) fn poll_notified(&self, context: &Context) -> Poll<()> {
        // Cloning and dropping a waker run its executor's code, so not under the lock.
        let mut waker = Some(context.waker().clone());
        let is_pending = self.with_queue(|queue| {
            let waiter = queue.responsive.get_mut(&self.ticket).filter(|it| !it.is_notified);
            waiter.map(|waiter| std::mem::swap(&mut waiter.waker, &mut waker))
        });
        if is_pending.flatten().is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Calls `with`, under the lock, on what the key's waiters share. That can outlive the last
    /// of them by a second. `None` in a forked child.
    pub(super) fn shared<R>(&self, with: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.with_queue(|queue| with(&mut queue.shared))
    }

    /// Wakes every other waiter for the key.
    pub(super) fn wake_all(&self) {
        let wakers = self.with_queue(|queue| {
            let others = queue.responsive.iter_mut().filter(|(ticket, _)| **ticket != self.ticket);
            others.filter_map(|(_, waiter)| waiter.waker.take()).collect::<Vec<_>>()
        });
        wake(wakers.unwrap_or_default());
    }

    /// Leaves the queue, and returns whether it was the key's last. If it `is_served`, there may be
    /// enough for the next waiter too.
    pub(crate) fn leave(&mut self, is_served: bool) -> bool {
        let Some((own, was_last)) = self.remove(is_served) else { return true };
        // An executor may keep something for a cancelled waiter until it is woken.
        wake(own.filter(|_| !is_served));
        was_last
    }

    /// Returns its waker, and whether it was the last.
    fn remove(&mut self, notifies: bool) -> Option<(Option<Waker>, bool)> {
        self.made_in.take().filter(|made_in| *made_in == epoch())?;
        let mut state = self.queues.lock();
        let (has_alarm, queue) = (state.has_alarm, state.queues.get_mut(&self.fingerprint)?);
        let was_first = queue.responsive.keys().next() == Some(&self.ticket);
        let waiter = queue.responsive.remove(&self.ticket).unwrap_or_default();
        let next = (notifies || was_first || waiter.is_notified).then(|| queue.notify_next());
        queue.entries -= 1;
        let was_last = queue.entries == 0;
        // Otherwise the alarm removes it.
        let emptied = (was_last && !has_alarm).then(|| state.queues.remove(&self.fingerprint));
        self.queues.stripe(self.fingerprint).fetch_sub(1, Relaxed);
        drop((state, emptied));
        wake(next.flatten());
        Some((waiter.waker, was_last))
    }
}

impl<T: Send> QueueEntry<'static, T> {
    /// Runs the future of a waiter that is probed, and polls it again when the waiter is notified or
    /// on [`wake_all`](Self::wake_all). `None` in a forked child, which must join the queue again.
    pub(super) async fn run<R>(&self, work: impl Future<Output = R>) -> Option<R> {
        let mut work = pin!(work);
        poll_fn(|context| {
            let waiter = Waiter { waker: Some(context.waker().clone()), ..Waiter::default() };
            if self.with_queue(|queue| queue.responsive.insert(self.ticket, waiter)).is_none() {
                return Poll::Ready(None);
            }
            let progress = work.as_mut().poll(context);
            // The timer is set only now, so that a wait which ends at once starts no thread.
            if progress.is_pending() {
                Alarm::set(self.queues, &mut self.queues.lock());
            }
            progress.map(Some)
        })
        .await
    }
}

impl<T> Drop for QueueEntry<'_, T> {
    fn drop(&mut self) {
        self.remove(false);
    }
}
