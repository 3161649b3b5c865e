//! Futures that run by themselves, on whichever thread wakes them. None may block.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use crate::base::future::{Pending, promise};
use crate::base::thread::{catch_panic, lock};

struct Task(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);

thread_local! {
    /// Present while this thread runs a task. Those that it wakes wait here, and not on its stack.
    static WOKEN: RefCell<Option<VecDeque<Arc<Task>>>> = const { RefCell::new(None) };
}

/// Runs `future` as far as it goes now, and to its end even if the answer is dropped. The answer is
/// `if_broken()` after a panic, and in the child of a fork.
pub(crate) fn start<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
    if_broken: fn() -> T,
) -> Pending<T> {
    let (promise, answer) = promise(if_broken);
    let run = async move {
        // The future lets go of its limiter before the caller is told.
        let value = future.await;
        promise.complete(value);
    };
    Arc::new(Task(Mutex::new(Some(Box::pin(run))))).wake();
    answer
}

/// Whether this thread is in a task, and so may be the one that brings in the store's replies.
pub(super) fn is_running() -> bool {
    WOKEN.try_with(|woken| woken.borrow().is_some()).unwrap_or(false)
}

impl Task {
    fn poll(self: &Arc<Self>) {
        let (mut slot, waker) = (lock(&self.0), Waker::from(self.clone()));
        let Some(future) = slot.as_mut() else { return };
        if catch_panic(|| future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending())
            != Ok(true)
        {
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
        while !was_running
            && let Some(task) = WOKEN.with_borrow_mut(|woken| {
                woken.as_mut()?.pop_front().or_else(|| woken.take().and(None))
            })
        {
            task.poll();
        }
    }
}
