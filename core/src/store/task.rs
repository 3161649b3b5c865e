//! A minimal executor: a task is polled on whichever thread wakes it, so no task may block.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use crate::base::future::{Pending, promise};
use crate::base::thread::{catch_panic, lock};

struct Task(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);

thread_local! {
    /// Present while this thread runs a task. Tasks that are woken meanwhile queue here, so that
    /// wakes do not recurse.
    static WOKEN: RefCell<Option<VecDeque<Arc<Task>>>> = const { RefCell::new(None) };
}

/// Polls `future` now, and runs it to its end even if the result is dropped. The result is
/// `if_broken()` after a panic, and in a forked child.
pub(crate) fn start<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
    if_broken: fn() -> T,
) -> Pending<T> {
    let (promise, answer) = promise(if_broken);
    let run = async move {
        // The future is dropped, with any limiter that it holds, before the caller is woken.
        let value = future.await;
        promise.complete(value);
    };
    Arc::new(Task(Mutex::new(Some(Box::pin(run))))).wake();
    answer
}

/// Whether this thread is polling a task. It may then be the thread that reads the store's replies.
pub(super) fn is_running() -> bool {
    WOKEN.try_with(|woken| woken.borrow().is_some()).unwrap_or(false)
}

impl Task {
    fn poll(self: &Arc<Self>) {
        let (mut slot, waker) = (lock(&self.0), Waker::from(self.clone()));
        let Some(future) = slot.as_mut() else { return };
        let polled = catch_panic(|| future.as_mut().poll(&mut Context::from_waker(&waker)));
        if polled != Ok(Poll::Pending) {
            let _ = catch_panic(|| *slot = None);
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let was_running = is_running();
        let queue = |woken: &RefCell<Option<VecDeque<_>>>| {
            woken.borrow_mut().get_or_insert_default().push_back(self.clone())
        };
        if WOKEN.try_with(queue).is_err() {
            // The thread is ending, and its locals are gone.
            return self.poll();
        }
        if was_running {
            return;
        }
        while let Some(task) = next_woken() {
            task.poll();
        }
    }
}

/// Takes the next task from this thread's queue. With none left, the thread is no longer running one.
fn next_woken() -> Option<Arc<Task>> {
    WOKEN.with_borrow_mut(|woken| {
        let next = woken.as_mut()?.pop_front();
        if next.is_none() {
            *woken = None;
        }
        next
    })
}
