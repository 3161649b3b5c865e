//! A process's waiters for permits, by key and in order of arrival.
//!
//! Each permit that is given back calls the first waiter that has not been called. A waiter may take
//! a permit only if that leaves one for each waiter ahead of it, so one that is slow to answer keeps
//! its own permit from the others and no more.
//!
//! A waiter counts itself and then looks for a permit. A holder gives its permit back and then looks
//! at that count. With a fence between the two steps of each, one sees the other.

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
    /// The number of waiters, by a part of the fingerprint, so that other keys take no lock.
    waiting: [AtomicU32; STRIPES],
    by_key: Mutex<HashMap<u64, Line>>,
}

#[derive(Default)]
struct Line {
    waiters: BTreeMap<u64, Waiter>,
    numbered: u64,
}

#[derive(Default)]
struct Waiter {
    is_called: bool,
    waker: Option<Waker>,
}

/// A waiter's place, which it must [leave](WaitLists::leave).
#[derive(Clone, Copy)]
pub(crate) struct Place {
    fingerprint: u64,
    number: u64,
}

impl Line {
    fn call_next(&mut self) -> Option<Waker> {
        let waiter = self.waiters.values_mut().find(|waiter| !waiter.is_called)?;
        waiter.is_called = true;
        waiter.waker.take()
    }

    fn is_first(&self, place: Place) -> bool {
        self.waiters.keys().next() == Some(&place.number)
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

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, Line>> {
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
        self.lock().get(&fingerprint).map_or(0, |line| line.waiters.len() as u32)
    }

    pub(crate) fn join(&self, fingerprint: u64) -> Place {
        let mut lines = self.lock();
        let line = lines.entry(fingerprint).or_default();
        line.numbered += 1;
        line.waiters.insert(line.numbered, Waiter::default());
        self.stripe(fingerprint).fetch_add(1, Relaxed);
        fence(SeqCst);
        Place { fingerprint, number: line.numbered }
    }

    /// Comes before each look for a permit. Returns how many are ahead, counting up to `most`.
    pub(crate) fn begin_look(&self, place: Place, most: u32) -> u32 {
        let mut lines = self.lock();
        let Some(line) = lines.get_mut(&place.fingerprint) else { return 0 };
        line.waiters.entry(place.number).and_modify(|waiter| waiter.is_called = false);
        line.waiters.range(..place.number).take(most as usize).count() as u32
    }

    /// Ready if it has been called since its last look began.
    pub(crate) fn poll_call(&self, place: Place, context: &Context) -> Poll<()> {
        // Cloning and dropping a waker run its executor's code, so not under the lock.
        let mut waker = Some(context.waker().clone());
        let mut lines = self.lock();
        let line = lines.get_mut(&place.fingerprint);
        match line.and_then(|line| line.waiters.get_mut(&place.number)) {
            Some(waiter) if !waiter.is_called => std::mem::swap(&mut waiter.waker, &mut waker),
            _ => return Poll::Ready(()),
        }
        Poll::Pending
    }

    /// Follows the giving back of a permit, and a fence.
    #[inline(always)]
    pub(crate) fn call_next(&self, fingerprint: u64) {
        #[cold]
        fn call(lines: &WaitLists, fingerprint: u64) {
            let waker = lines.lock().get_mut(&fingerprint).and_then(Line::call_next);
            waker.into_iter().for_each(Waker::wake);
        }
        if self.may_have_waiters(fingerprint) {
            call(self, fingerprint);
        }
    }

    /// Returns whether it was the last.
    pub(crate) fn leave(&self, place: Place, is_served: bool) -> bool {
        let mut lines = self.lock();
        let Some(line) = lines.get_mut(&place.fingerprint) else { return true };
        let was_first = line.is_first(place);
        let waiter = line.waiters.remove(&place.number);
        let was_called = waiter.as_ref().is_some_and(|waiter| waiter.is_called);
        let next = (is_served || was_first || was_called).then(|| line.call_next()).flatten();
        let was_last = line.waiters.is_empty();
        if was_last {
            lines.remove(&place.fingerprint);
        }
        self.stripe(place.fingerprint).fetch_sub(1, Relaxed);
        drop(lines);
        // An executor may keep something for a cancelled waiter until it is woken.
        let own = waiter.and_then(|waiter| waiter.waker).filter(|_| !is_served);
        next.into_iter().chain(own).for_each(Waker::wake);
        was_last
    }
}
