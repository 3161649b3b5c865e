//! A process's waiters for each key, in order of arrival.
//!
//! A waiter whose executor has stopped must not stop those behind it, which may be what the
//! executor waits for. So a first waiter that ignores a wake brings a roll call, and whoever misses
//! that is passed over until it is polled again.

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

/// How long a waiter has to answer a wake. An empty queue is kept for a round or two.
const ROUND: Duration = Duration::from_millis(500);

/// The address of whatever is waited for, and a key's fingerprint.
pub(super) type QueueId = (usize, u64);

/// A queue for each key that has waiters, with a `T` that they share. A forked child has none.
pub(super) struct Queues<T>(PerProcess<Arc<Registry<T>>>);

#[derive(Default)]
struct Registry<T> {
    places: AtomicUsize,
    state: Mutex<State<T>>,
}

#[derive(Default)]
struct State<T> {
    queues: BTreeMap<QueueId, Queue<T>>,
    tickets: u64,
    has_alarm: bool,
}

#[derive(Default)]
struct Queue<T> {
    /// By ticket, without those that missed a roll call.
    present: BTreeMap<u64, Waiter>,
    places: usize,
    is_calling_roll: bool,
    is_idle: bool,
    shared: T,
}

#[derive(Default)]
struct Waiter {
    waker: Option<Waker>,
    owes_answer: bool,
}

impl Waiter {
    fn call(&mut self) -> Option<Waker> {
        self.owes_answer = true;
        self.waker.take()
    }
}

impl<T> Queue<T> {
    fn first_waker(&mut self) -> Option<Waker> {
        self.present.values_mut().next()?.waker.take()
    }

    /// Runs once a round. It returns whether to keep the queue.
    fn inspect(&mut self, woken: &mut Vec<Waker>) -> bool {
        let is_stuck = self.present.values().next().is_some_and(|first| first.owes_answer);
        if is_stuck && self.is_calling_roll {
            self.present.retain(|_, waiter| !waiter.owes_answer);
            woken.extend(self.first_waker());
        } else if self.present.len() > 1 {
            let called = self.present.values_mut().take(if is_stuck { usize::MAX } else { 1 });
            woken.extend(called.filter_map(Waiter::call));
        }
        self.is_calling_roll = is_stuck && !self.is_calling_roll && self.present.len() > 1;
        !std::mem::replace(&mut self.is_idle, self.places == 0)
    }
}

/// Wakers run their executors' code, so no lock may be held, and one's panic must spare the rest.
fn wake(wakers: impl IntoIterator<Item = Waker>) {
    wakers.into_iter().for_each(|waker| drop(catch_panic(|| waker.wake())));
}

impl<T: Send + 'static> Registry<T> {
    fn set_alarm(self: &Arc<Self>, state: &mut State<T>) {
        state.has_alarm = state.has_alarm
            || !state.queues.is_empty() && wake_at(Instant::now() + ROUND, self.clone().into());
    }
}

impl<T: Send + 'static> Wake for Registry<T> {
    fn wake(self: Arc<Self>) {
        let (mut state, mut woken) = (lock(&self.state), Vec::new());
        state.queues.retain(|_, queue| queue.inspect(&mut woken));
        state.has_alarm = false;
        self.set_alarm(&mut state);
        drop(state);
        wake(woken);
    }
}

impl<T: Default + Send + 'static> Queues<T> {
    pub(super) const fn new() -> Self {
        Self(PerProcess::new())
    }

    /// It takes no lock while the process has no waiter at all.
    #[inline]
    pub(super) fn has_waiters(&self, id: impl FnOnce() -> QueueId) -> bool {
        self.0.get().is_some_and(|registry| {
            registry.places.load(SeqCst) > 0
                && lock(&registry.state).queues.get(&id()).is_some_and(|queue| queue.places > 0)
        })
    }

    pub(super) fn join(&'static self, id: QueueId) -> Place<T> {
        let registry = self.0.get_or_init(Default::default);
        let mut state = lock(&registry.state);
        state.tickets += 1;
        let (ticket, queue) = (state.tickets, state.queues.entry(id).or_default());
        queue.present.insert(ticket, Waiter::default());
        (queue.places, queue.is_idle) = (queue.places + 1, false);
        registry.places.fetch_add(1, SeqCst);
        Place { registry, id, ticket, made_in: epoch() }
    }
}

/// One waiter's place. Dropping it wakes the next.
pub(super) struct Place<T: Send + 'static> {
    registry: &'static Arc<Registry<T>>,
    id: QueueId,
    ticket: u64,
    made_in: u64,
}

impl<T: Send> Place<T> {
    /// `None` in a forked child, where a thread of the parent may have held the lock.
    fn with_queue<R>(&self, with: impl FnOnce(&mut Queue<T>) -> R) -> Option<R> {
        let mut state = (self.made_in == epoch()).then(|| lock(&self.registry.state))?;
        state.queues.get_mut(&self.id).map(with)
    }

    /// Runs the whole of a waiter's work, which is polled again when the waiter becomes first and
    /// on [`wake_all`](Self::wake_all). `None` in a forked child, which must join again.
    pub(super) async fn attend<R>(&self, work: impl Future<Output = R>) -> Option<R> {
        let mut work = pin!(work);
        poll_fn(|context| {
            let waiter = Waiter { waker: Some(context.waker().clone()), owes_answer: false };
            if self.with_queue(|queue| queue.present.insert(self.ticket, waiter)).is_none() {
                return Poll::Ready(None);
            }
            let progress = work.as_mut().poll(context);
            // Not before, so that waits which take no time start no thread.
            if progress.is_pending() {
                self.registry.set_alarm(&mut lock(&self.registry.state));
            }
            progress.map(Some)
        })
        .await
    }

    pub(super) fn is_first(&self) -> bool {
        let is_first = |queue: &mut Queue<T>| queue.present.range(..self.ticket).next().is_none();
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
            let others = queue.present.iter_mut().filter(|(ticket, _)| **ticket != self.ticket);
            others.filter_map(|(_, waiter)| waiter.waker.take()).collect::<Vec<_>>()
        });
        wake(wakers.unwrap_or_default());
    }
}

impl<T: Send> Drop for Place<T> {
    fn drop(&mut self) {
        let left = self.with_queue(|queue| {
            queue.places -= 1;
            self.registry.places.fetch_sub(1, SeqCst);
            let was_first = queue.present.keys().next() == Some(&self.ticket);
            let waiter = queue.present.remove(&self.ticket);
            (waiter, was_first.then(|| queue.first_waker()).flatten(), queue.places == 0)
        });
        let Some((_waiter, next, is_empty)) = left else { return };
        if is_empty {
            let mut state = lock(&self.registry.state);
            // Otherwise the alarm removes it.
            if !state.has_alarm && state.queues.get(&self.id).is_some_and(|it| it.places == 0) {
                state.queues.remove(&self.id);
            }
        }
        wake(next);
    }
}
