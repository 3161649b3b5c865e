//! A process's waiters for permits, by key and in order of arrival.
//!
//! Each released permit notifies the first waiter that has not been notified. A waiter may take a
//! permit only if that leaves one for each waiter ahead of it. So a waiter that is slow to respond
//! holds up one permit, and no more.
//!
//! A waiter increments the count of waiters and then tries for a permit. A holder releases its
//! permit and then reads that count. Each has a fence between its two steps, so at least one sees
//! the other.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, Waker};

#[cfg(tidegate_loom)]
use loom::sync::{Mutex, MutexGuard};
#[cfg(not(tidegate_loom))]
use std::sync::{Mutex, MutexGuard};

use crate::base::atomic::{AtomicU32, fence};

const STRIPES: usize = if cfg!(tidegate_loom) { 1 } else { 256 };

pub(crate) struct WaitLists {
    /// The number of waiters, striped by fingerprint, so that a key with none rarely takes the
    /// lock.
    waiting: [AtomicU32; STRIPES],
    by_key: Mutex<HashMap<u64, WaitList>>,
}

#[derive(Default)]
struct WaitList {
    waiters: BTreeMap<u64, ListedWaiter>,
    last_number: u64,
}

#[derive(Default)]
struct ListedWaiter {
    is_notified: bool,
    waker: Option<Waker>,
}

/// Identifies a waiter. It must be given back to [`WaitLists::leave`].
#[derive(Clone, Copy)]
pub(crate) struct WaitTicket {
    fingerprint: u64,
    number: u64,
}

impl WaitList {
    fn notify_next(&mut self) -> Option<Waker> {
        let waiter = self.waiters.values_mut().find(|waiter| !waiter.is_notified)?;
        waiter.is_notified = true;
        waiter.waker.take()
    }

    fn is_first(&self, ticket: WaitTicket) -> bool {
        self.waiters.keys().next() == Some(&ticket.number)
    }
}

impl WaitLists {
    pub(crate) fn new() -> Self {
        Self { waiting: std::array::from_fn(|_| AtomicU32::new(0)), by_key: Mutex::default() }
    }

    #[inline(always)]
    fn stripe(&self, fingerprint: u64) -> &AtomicU32 {
        &self.waiting[fingerprint as usize % STRIPES]
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, WaitList>> {
        self.by_key.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    #[inline(always)]
    pub(crate) fn may_have_waiters(&self, fingerprint: u64) -> bool {
        self.stripe(fingerprint).load(Relaxed) != 0
    }

    pub(crate) fn len(&self, fingerprint: u64) -> u32 {
        if !self.may_have_waiters(fingerprint) {
            return 0;
        }
        self.lock().get(&fingerprint).map_or(0, |list| list.waiters.len() as u32)
    }

    pub(crate) fn join(&self, fingerprint: u64) -> WaitTicket {
        let mut wait_lists = self.lock();
        let list = wait_lists.entry(fingerprint).or_default();
        list.last_number += 1;
        list.waiters.insert(list.last_number, ListedWaiter::default());
        self.stripe(fingerprint).fetch_add(1, Relaxed);
        fence(SeqCst);
        WaitTicket { fingerprint, number: list.last_number }
    }

    /// Call this before each attempt to take a permit. Returns how many waiters are ahead, up to
    /// `most`.
    pub(crate) fn begin_attempt(&self, ticket: WaitTicket, most: u32) -> u32 {
        let mut wait_lists = self.lock();
        let Some(list) = wait_lists.get_mut(&ticket.fingerprint) else { return 0 };
        list.waiters.entry(ticket.number).and_modify(|waiter| waiter.is_notified = false);
        list.waiters.range(..ticket.number).take(most as usize).count() as u32
    }

    /// Ready if the waiter has been notified since its last attempt began.
    pub(crate) fn poll_notified(&self, ticket: WaitTicket, context: &Context) -> Poll<()> {
        // Cloning and dropping a waker run its executor's code, so not under the lock.
        let mut waker = Some(context.waker().clone());
        let mut wait_lists = self.lock();
        let list = wait_lists.get_mut(&ticket.fingerprint);
        match list.and_then(|list| list.waiters.get_mut(&ticket.number)) {
            Some(waiter) if !waiter.is_notified => std::mem::swap(&mut waiter.waker, &mut waker),
            _ => return Poll::Ready(()),
        }
        Poll::Pending
    }

    /// Call this after releasing a permit and a fence.
    #[inline(always)]
    pub(crate) fn notify_next(&self, fingerprint: u64) {
        #[cold]
        fn notify(wait_lists: &WaitLists, fingerprint: u64) {
            let waker = wait_lists.lock().get_mut(&fingerprint).and_then(WaitList::notify_next);
            if let Some(waker) = waker {
                waker.wake();
            }
        }
        if self.may_have_waiters(fingerprint) {
            notify(self, fingerprint);
        }
    }

    /// Removes a waiter, and returns whether it was the key's last.
    pub(crate) fn leave(&self, ticket: WaitTicket, is_served: bool) -> bool {
        let mut wait_lists = self.lock();
        let Some(list) = wait_lists.get_mut(&ticket.fingerprint) else { return true };
        let was_first = list.is_first(ticket);
        let waiter = list.waiters.remove(&ticket.number);
        let was_notified = waiter.as_ref().is_some_and(|waiter| waiter.is_notified);
        let next = if is_served || was_first || was_notified { list.notify_next() } else { None };
        let was_last = list.waiters.is_empty();
        if was_last {
            wait_lists.remove(&ticket.fingerprint);
        }
        self.stripe(ticket.fingerprint).fetch_sub(1, Relaxed);
        drop(wait_lists);
        // An executor may keep something for a cancelled waiter until it is woken.
        let own = waiter.and_then(|waiter| waiter.waker).filter(|_| !is_served);
        for waker in [next, own].into_iter().flatten() {
            waker.wake();
        }
        was_last
    }
}
