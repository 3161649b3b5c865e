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
pub struct Pending<T>(Stage<T>);

enum Stage<T> {
    Ready(Option<T>),
    Running(Pin<Box<dyn Future<Output = T> + Send>>),
    Promised(Arc<Answer<T>>),
}

impl<T> Pending<T> {
    pub(crate) fn ready(value: T) -> Self {
        Self(Stage::Ready(Some(value)))
    }

    pub(crate) fn from_future(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(Stage::Running(Box::pin(future)))
    }
}

impl<T: Unpin> Future for Pending<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        match &mut self.get_mut().0 {
            Stage::Ready(value) => value.take().map_or(Poll::Pending, Poll::Ready),
            Stage::Running(future) => future.as_mut().poll(context),
            Stage::Promised(answer) => answer.poll(context),
        }
    }
}

/// Completes a [`Pending`] from any thread.
pub(crate) struct Promise<T>(Option<Arc<Answer<T>>>);

struct Answer<T> {
    state: Mutex<(Option<T>, Option<Waker>)>,
    made_in: u64,
    if_broken: fn() -> T,
}

/// The answer is `if_broken()` if the promise is dropped, and in the child of a fork, where the
/// thread that would keep it does not exist. Forks are seen once any [`PerProcess`] is in use.
pub(crate) fn promise<T>(if_broken: fn() -> T) -> (Promise<T>, Pending<T>) {
    let answer = Arc::new(Answer { state: Mutex::default(), made_in: epoch(), if_broken });
    (Promise(Some(answer.clone())), Pending(Stage::Promised(answer)))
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
        self.0.take().inspect(|answer| answer.set((answer.if_broken)()));
    }
}

impl<T> Answer<T> {
    fn set(&self, value: T) {
        if self.made_in == epoch() {
            let waker = std::mem::replace(&mut *lock(&self.state), (Some(value), None)).1;
            waker.into_iter().for_each(Waker::wake);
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

/// Not `std::thread::park`, whose one token the calling thread may have its own use for.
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
    /// The number tells apart alarms for one instant.
    due: BTreeMap<(Instant, u64), Waker>,
    numbered: u64,
    has_thread: bool,
}

static ALARMS: PerProcess<(Mutex<Alarms>, Condvar)> = PerProcess::new();

/// Sets an alarm, or changes the waker of the one at `place`. `None` if no thread can ring it.
fn set_alarm(due: Instant, place: Option<u64>, waker: Waker) -> Option<u64> {
    let (alarms, changed) = ALARMS.get_or_init(Default::default);
    let mut guard = lock(alarms);
    guard.has_thread =
        guard.has_thread || spawn("tidegate-timer", || ring(alarms, changed)).is_ok();
    if !guard.has_thread {
        return None;
    }
    guard.numbered += 1;
    let number = place.unwrap_or(guard.numbered);
    let is_soonest = guard.due.keys().next().is_none_or(|(soonest, _)| due < *soonest);
    let former = guard.due.insert((due, number), waker);
    // Dropping a waker runs its executor's code.
    drop(guard);
    drop(former);
    if is_soonest {
        changed.notify_one();
    }
    Some(number)
}

/// Wakes `waker` on the timer's thread. False if that thread cannot be started.
pub(crate) fn wake_at(due: Instant, waker: Waker) -> bool {
    set_alarm(due, None, waker).is_some()
}

/// A future that ends at an instant. Dropping it takes its alarm back.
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

fn ring(alarms: &Mutex<Alarms>, changed: &Condvar) {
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
