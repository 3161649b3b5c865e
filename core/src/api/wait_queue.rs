//! A process's waiters for each key, in order of arrival.
//!
//! A waiter whose executor has stopped must not block those behind it, since the executor may be
//! waiting for one of them. So a timer *probes* the first waiter: it wakes it, and expects it to be
//! polled. If it is not, all waiters are probed, and those that do not respond are skipped until
//! they are polled again.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crate::base::future::wake_at;
use crate::base::process::{PerProcess, epoch};
use crate::base::thread::{catch_panic, lock};

/// How long a waiter has to respond to a probe. An empty queue is kept for one or two of these.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// The address of whatever is waited for, and a key's fingerprint.
pub(super) type QueueId = (usize, u64);

/// A queue for each key that has waiters, with a `T` that they share. A forked child has none.
pub(super) struct WaitQueues<T>(PerProcess<Arc<Registry<T>>>);

#[derive(Default)]
struct Registry<T> {
    entries: AtomicUsize,
    state: Mutex<RegistryState<T>>,
}

#[derive(Default)]
struct RegistryState<T> {
    queues: BTreeMap<QueueId, KeyWaitQueue<T>>,
    tickets: u64,
    has_alarm: bool,
}

#[derive(Default)]
struct KeyWaitQueue<T> {
    /// The waiters by ticket, except those that failed to respond to a probe.
    responsive: BTreeMap<u64, QueuedWaker>,
    /// How many waiters there are, responsive or not.
    entries: usize,
    is_probing_all: bool,
    is_idle: bool,
    shared: T,
}

#[derive(Default)]
struct QueuedWaker {
    waker: Option<Waker>,
    is_probed: bool,
}

impl QueuedWaker {
    fn probe(&mut self) -> Option<Waker> {
        self.is_probed = true;
        self.waker.take()
    }
}

impl<T> KeyWaitQueue<T> {
    fn first_waker(&mut self) -> Option<Waker> {
        self.responsive.values_mut().next()?.waker.take()
    }

    /// Runs once every [`PROBE_INTERVAL`]. Returns whether to keep the queue.
    fn check_liveness(&mut self, woken: &mut Vec<Waker>) -> bool {
        let is_stuck = self.responsive.values().next().is_some_and(|first| first.is_probed);
        if is_stuck && self.is_probing_all {
            self.responsive.retain(|_, waiter| !waiter.is_probed);
            woken.extend(self.first_waker());
        } else if self.responsive.len() > 1 {
            let probed = self.responsive.values_mut().take(if is_stuck { usize::MAX } else { 1 });
            woken.extend(probed.filter_map(QueuedWaker::probe));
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

impl<T: Send + 'static> Registry<T> {
    fn set_alarm(self: &Arc<Self>, state: &mut RegistryState<T>) {
        if !state.has_alarm && !state.queues.is_empty() {
            state.has_alarm = wake_at(Instant::now() + PROBE_INTERVAL, self.clone().into());
        }
    }
}

impl<T: Send + 'static> Wake for Registry<T> {
    fn wake(self: Arc<Self>) {
        let (mut state, mut woken) = (lock(&self.state), Vec::new());
        state.queues.retain(|_, queue| queue.check_liveness(&mut woken));
        state.has_alarm = false;
        self.set_alarm(&mut state);
        drop(state);
        wake(woken);
    }
}

impl<T: Default + Send + 'static> WaitQueues<T> {
    pub(super) const fn new() -> Self {
        Self(PerProcess::new())
    }

    /// It takes no lock while the process has no waiter at all.
    #[inline]
    pub(super) fn has_waiters(&self, id: impl FnOnce() -> QueueId) -> bool {
        self.0.get().is_some_and(|registry| {
            registry.entries.load(SeqCst) > 0
                && lock(&registry.state).queues.get(&id()).is_some_and(|queue| queue.entries > 0)
        })
    }

    pub(super) fn join(&'static self, id: QueueId) -> QueueEntry<T> {
        let registry = self.0.get_or_init(Default::default);
        let mut state = lock(&registry.state);
        state.tickets += 1;
        let (ticket, queue) = (state.tickets, state.queues.entry(id).or_default());
        queue.responsive.insert(ticket, QueuedWaker::default());
        (queue.entries, queue.is_idle) = (queue.entries + 1, false);
        registry.entries.fetch_add(1, SeqCst);
        QueueEntry { registry, id, ticket, made_in: epoch() }
    }
}

/// One waiter's entry in a queue. Dropping it wakes the next waiter.
pub(super) struct QueueEntry<T: Send + 'static> {
    registry: &'static Arc<Registry<T>>,
    id: QueueId,
    ticket: u64,
    made_in: u64,
}

impl<T: Send> QueueEntry<T> {
    /// `None` in a forked child, where a thread of the parent may have held the lock.
    fn with_queue<R>(&self, with: impl FnOnce(&mut KeyWaitQueue<T>) -> R) -> Option<R> {
        if self.made_in != epoch() {
            return None;
        }
        lock(&self.registry.state).queues.get_mut(&self.id).map(with)
    }

    /// Runs a waiter's future, and polls it again when the waiter becomes first or on
    /// [`wake_all`](Self::wake_all). `None` in a forked child, which must join the queue again.
    pub(super) async fn run<R>(&self, work: impl Future<Output = R>) -> Option<R> {
        let mut work = pin!(work);
        poll_fn(|context| {
            let waiter = QueuedWaker { waker: Some(context.waker().clone()), is_probed: false };
            if self.with_queue(|queue| queue.responsive.insert(self.ticket, waiter)).is_none() {
                return Poll::Ready(None);
            }
            let progress = work.as_mut().poll(context);
            // The timer is set only now, so that a wait which ends at once starts no thread.
            if progress.is_pending() {
                self.registry.set_alarm(&mut lock(&self.registry.state));
            }
            progress.map(Some)
        })
        .await
    }

    pub(super) fn is_first(&self) -> bool {
        let is_first =
            |queue: &mut KeyWaitQueue<T>| queue.responsive.range(..self.ticket).next().is_none();
        self.with_queue(is_first).unwrap_or(true)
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
}

impl<T: Send> Drop for QueueEntry<T> {
    fn drop(&mut self) {
        let left = self.with_queue(|queue| {
            queue.entries -= 1;
            self.registry.entries.fetch_sub(1, SeqCst);
            let was_first = queue.responsive.keys().next() == Some(&self.ticket);
            let waiter = queue.responsive.remove(&self.ticket);
            let next = if was_first { queue.first_waker() } else { None };
            (waiter, next, queue.entries == 0)
        });
        let Some((_waiter, next, is_empty)) = left else { return };
        if is_empty {
            let mut state = lock(&self.registry.state);
            // Otherwise the alarm removes it.
            if !state.has_alarm && state.queues.get(&self.id).is_some_and(|it| it.entries == 0) {
                state.queues.remove(&self.id);
            }
        }
        wake(next);
    }
}
