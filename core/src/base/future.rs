//! Futures that work on any executor: promises, sleeping, and blocking on one.

use std::collections::BTreeMap;
use std::pin::{Pin, pin};
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crate::base::process::{PerProcess, epoch};
use crate::base::thread::{catch_panic, lock, spawn, wait_while};

const IDLE: Duration = Duration::from_secs(10);

/// The answer to a call that may wait. It needs no particular executor, and borrows nothing.
#[must_use = "the answer must be awaited"]
pub struct Pending<T>(PendingState<T>);

enum PendingState<T> {
    Ready(Option<T>),
    Running(Pin<Box<dyn Future<Output = T> + Send>>),
    Promised(Arc<PromiseState<T>>),
}

impl<T> Pending<T> {
    pub(crate) fn ready(value: T) -> Self {
        Self(PendingState::Ready(Some(value)))
    }

    pub(crate) fn from_future(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(PendingState::Running(Box::pin(future)))
    }
}

impl<T: Unpin> Future for Pending<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        match &mut self.get_mut().0 {
            PendingState::Ready(value) => value.take().map_or(Poll::Pending, Poll::Ready),
            PendingState::Running(future) => future.as_mut().poll(context),
            PendingState::Promised(answer) => answer.poll(context),
        }
    }
}

/// Completes a [`Pending`] from any thread.
pub(crate) struct Promise<T>(Option<Arc<PromiseState<T>>>);

struct PromiseState<T> {
    /// The value once it is set, and the waker of the task that awaits it.
    state: Mutex<(Option<T>, Option<Waker>)>,
    /// The epoch of the process that made the promise.
    made_in: u64,
    if_broken: fn() -> T,
}

/// Makes a promise and its future. The future gives `if_broken()` if the promise is dropped. It
/// does so in a forked child too, which lacks the thread that would complete the promise.
pub(crate) fn promise<T>(if_broken: fn() -> T) -> (Promise<T>, Pending<T>) {
    let answer = Arc::new(PromiseState { state: Mutex::default(), made_in: epoch(), if_broken });
    (Promise(Some(answer.clone())), Pending(PendingState::Promised(answer)))
}

impl<T> Promise<T> {
    pub(crate) fn complete(mut self, value: T) {
        if let Some(answer) = self.0.take() {
            answer.set(value);
        }
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(answer) = self.0.take() {
            answer.set((answer.if_broken)());
        }
    }
}

impl<T> PromiseState<T> {
    fn set(&self, value: T) {
        if self.made_in == epoch() {
            let waker = std::mem::replace(&mut *lock(&self.state), (Some(value), None)).1;
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }

    fn poll(&self, context: &Context<'_>) -> Poll<T> {
        if self.made_in != epoch() {
            // A thread of the parent may have held the lock.
            let value = self.state.try_lock().ok().and_then(|mut state| state.0.take());
            return Poll::Ready(value.unwrap_or_else(self.if_broken));
        }
        let mut state = lock(&self.state);
        if let Some(value) = state.0.take() {
            return Poll::Ready(value);
        }
        let replaced = state.1.replace(context.waker().clone());
        // Dropping a waker runs the executor's code.
        drop(state);
        drop(replaced);
        Poll::Pending
    }
}

/// Puts a thread to sleep until its future is woken. `std::thread::park` would not do: a thread has
/// one park token, and the caller may be using it.
#[derive(Default)]
struct Parker {
    is_woken: Mutex<bool>,
    woken: Condvar,
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        *lock(&self.is_woken) = true;
        self.woken.notify_one();
    }
}

/// Runs `future` on this thread, which sleeps while it is pending.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Some(value) = block_until(Instant::now() + IDLE, future.as_mut()) {
            return value;
        }
    }
}

/// [`block_on`] that gives up at `deadline`.
pub(crate) fn block_until<T>(deadline: Instant, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, parker) = (pin!(future), Arc::<Parker>::default());
    let waker = Waker::from(parker.clone());
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        let (mut is_woken, timed_out) =
            wait_while(&parker.woken, lock(&parker.is_woken), deadline, |is_woken| !*is_woken);
        if timed_out {
            return None;
        }
        *is_woken = false;
    }
}

#[derive(Default)]
struct Alarms {
    /// Keyed by time and then by a serial number, since alarms can share an instant.
    due: BTreeMap<(Instant, u64), Waker>,
    last_number: u64,
    has_thread: bool,
}

static ALARMS: PerProcess<(Mutex<Alarms>, Condvar)> = PerProcess::new();

/// Sets an alarm and returns its number. Given the number of an `existing` alarm, it replaces that
/// alarm's waker. `None` if the timer thread cannot be started.
fn set_alarm(due: Instant, existing: Option<u64>, waker: Waker) -> Option<u64> {
    let (alarms, changed) = ALARMS.get_or_init(Default::default);
    let mut guard = lock(alarms);
    if !guard.has_thread {
        spawn("tidegate-timer", || run_timer_thread(alarms, changed)).ok()?;
        guard.has_thread = true;
    }
    guard.last_number += 1;
    let number = existing.unwrap_or(guard.last_number);
    let is_soonest = guard.due.keys().next().is_none_or(|(soonest, _)| due < *soonest);
    let replaced = guard.due.insert((due, number), waker);
    // Dropping a waker runs its executor's code.
    drop(guard);
    drop(replaced);
    if is_soonest {
        changed.notify_one();
    }
    Some(number)
}

/// Wakes `waker` on the timer's thread. False if that thread cannot be started.
pub(crate) fn wake_at(due: Instant, waker: Waker) -> bool {
    set_alarm(due, None, waker).is_some()
}

/// A future that ends at an instant. Dropping it cancels its alarm.
pub(crate) struct Sleep {
    until: Instant,
    /// The alarm's number, and the epoch of the process that set it.
    alarm: Option<(u64, u64)>,
}

pub(crate) fn sleep(pause: Duration) -> Sleep {
    Sleep { until: Instant::now() + pause, alarm: None }
}

impl Sleep {
    fn number(&self) -> Option<u64> {
        self.alarm.filter(|(_, set_in)| *set_in == epoch()).map(|(number, _)| number)
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let left = self.until.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Poll::Ready(());
        }
        let number = set_alarm(self.until, self.number(), context.waker().clone());
        self.alarm = number.map(|number| (number, epoch()));
        if number.is_none() {
            std::thread::sleep(left.min(Duration::from_millis(10)));
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let Some((number, (alarms, changed))) = self.number().zip(ALARMS.get()) else { return };
        let mut guard = lock(alarms);
        let was_soonest = guard.due.keys().next() == Some(&(self.until, number));
        let waker = guard.due.remove(&(self.until, number));
        drop(guard);
        drop(waker);
        if was_soonest {
            changed.notify_one();
        }
    }
}

/// The output of `future`, or `None` if it is still pending at `deadline`.
pub(crate) async fn within<T>(deadline: Instant, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut alarm) = (pin!(future), Sleep { until: deadline, alarm: None });
    std::future::poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending => Pin::new(&mut alarm).poll(context).map(|()| None),
    })
    .await
}

/// Wakes each alarm when it is due. The thread ends after [`IDLE`] with no alarm.
fn run_timer_thread(alarms: &Mutex<Alarms>, changed: &Condvar) {
    let first = |alarms: &Alarms| alarms.due.keys().next().map(|(due, _)| *due);
    loop {
        let guard = lock(alarms);
        let next = first(&guard);
        let until = next.unwrap_or_else(|| Instant::now() + IDLE);
        let (mut guard, timed_out) =
            wait_while(changed, guard, until, |alarms| first(alarms) == next);
        if !timed_out {
            continue;
        }
        let Some((_, waker)) = guard.due.pop_first() else {
            guard.has_thread = false;
            return;
        };
        drop(guard);
        // A waker that panics must not silence every other alarm.
        let _ = catch_panic(|| waker.wake());
    }
}
