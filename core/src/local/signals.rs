//! What the checks of one limiter and the sync thread tell each other.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use crossbeam_utils::CachePadded;

use crate::base::atomic::{AtomicBool, AtomicU32, AtomicU64, Thread};
use crate::base::bits::ones;
use crate::base::digest::Digest;
use crate::base::process::{epoch, epoch_or_zero};
use crate::base::region::{Atomics, Placed, Region};
use crate::limit::options::OnOutage;

/// Every tag, as a set of one bit each.
pub(crate) const ALL_TAGS: u64 = u64::MAX;

pub(crate) struct Signals {
    /// The fork epoch in which the sync thread was started.
    epoch: AtomicU64,
    /// The tags whose part of the store is in an outage.
    down: AtomicU64,
    nodes: AtomicU32,
    /// All ones while the node is catching up, which makes every admission urgent. Otherwise zero.
    urgent_mask: AtomicU32,
    /// Whether callers wait for their turn, so that the store must have all cost promptly.
    is_paced: AtomicBool,
    pub(crate) on_outage: OnOutage,
    /// Wakes the sync thread for an urgent key.
    pub(crate) notify: CachePadded<Notify>,
    /// Wakes the sync thread for any slot that is newly dirty. A check only reads it unless it is
    /// armed, and so can miss an arming at the same moment: the sync thread must look once more, a
    /// while later.
    pub(crate) activity: CachePadded<Notify>,
}

impl Signals {
    /// For a host's limiter: whichever process syncs it is woken by the checks of all.
    pub(crate) fn within(region: &Arc<Region>, on_outage: OnOutage) -> Option<Self> {
        let notify = || Notify::within(Some(region)).map(CachePadded::new);
        Some(Self { notify: notify()?, activity: notify()?, ..Self::new(on_outage) })
    }

    pub(crate) fn new(on_outage: OnOutage) -> Self {
        Self {
            epoch: AtomicU64::new(epoch()),
            down: AtomicU64::new(0),
            nodes: AtomicU32::new(1),
            urgent_mask: AtomicU32::new(0),
            is_paced: AtomicBool::new(false),
            on_outage,
            notify: CachePadded::default(),
            activity: CachePadded::default(),
        }
    }

    /// False in a forked child until [`Self::adopt`].
    #[cfg(feature = "gossip")]
    #[inline(always)]
    pub(crate) fn is_this_process(&self) -> bool {
        // Acquire: pairs with `adopt`, which follows the discarding of the parent's counts.
        self.epoch.load(Acquire) == epoch()
    }

    /// Whether a check may leave the store out.
    #[inline(always)]
    pub(crate) fn is_healthy_here(&self) -> bool {
        (self.epoch.load(Acquire) ^ epoch_or_zero()) | self.down() == 0
    }

    pub(crate) fn adopt(&self) {
        self.epoch.store(epoch(), Release);
    }

    /// From now on no check is decided straight from the table.
    pub(crate) fn disown(&self) {
        self.epoch.store(u64::MAX, Release);
    }

    #[inline(always)]
    pub(crate) fn down(&self) -> u64 {
        // Acquire: pairs with `set_down`, which follows the setting of shares.
        self.down.load(Acquire)
    }

    /// Whether there is an outage in which a flood would get its whole limit on each node, unless
    /// refusals are counted.
    pub(crate) fn looks_for_floods(&self) -> bool {
        self.down() != 0 && self.on_outage == OnOutage::Local && self.nodes() > 1
    }

    pub(crate) fn is_down(&self, digest: Digest) -> bool {
        self.down() >> digest.tag() & 1 == 1
    }

    pub(crate) fn set_down(&self, tags: u64) {
        self.down.store(tags, Release);
    }

    pub(crate) fn nodes(&self) -> u32 {
        self.nodes.load(Relaxed)
    }

    pub(crate) fn set_nodes(&self, nodes: u32) {
        self.nodes.store(nodes.clamp(1, 1 << 20), Relaxed);
    }

    /// A key is sent early when its unsent cost reaches what remains of its limit, divided by this.
    #[inline(always)]
    pub(crate) fn steps(&self) -> u32 {
        (4 * self.nodes.load(Relaxed)) | self.urgent_mask.load(Relaxed)
    }

    /// A node that is catching up may not know that a key is used up, so it asks at once.
    pub(crate) fn set_catching_up(&self, is_catching_up: bool) {
        self.urgent_mask.store(if is_catching_up { u32::MAX } else { 0 }, Relaxed);
    }

    pub(crate) fn is_catching_up(&self) -> bool {
        self.urgent_mask.load(Relaxed) != 0
    }

    pub(crate) fn note_pacing(&self) {
        if !self.is_paced() {
            self.is_paced.store(true, Relaxed);
        }
    }

    pub(crate) fn is_paced(&self) -> bool {
        self.is_paced.load(Relaxed)
    }
}

/// Wakes the sync thread, at most once for each time it asks.
///
/// The sync thread arms it, collects the dirty slots, then parks. A check sets a dirty bit, then
/// wakes. Both swap `armed`, so whichever is second acquires the first: either the slot is
/// collected, or the check finds it armed and unparks the thread.
#[derive(Default)]
pub(crate) struct Notify {
    flags: Placed<Flags>,
    waker: AtomicPtr<Waker>,
}

/// Each is zero for false.
#[derive(Default)]
#[repr(C, align(128))]
struct Flags {
    armed: AtomicU32,
    woken: std::sync::atomic::AtomicU32,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Flags {}

impl Notify {
    pub(super) fn within(region: Option<&Arc<Region>>) -> Option<Self> {
        Some(Self { flags: Placed::within(region)?, waker: AtomicPtr::default() })
    }

    /// Called once in each process. A parent's waker is forgotten, not dropped.
    pub(crate) fn set_waker(&self, waker: Waker) {
        self.waker.store(Box::into_raw(Box::new(waker)), Release);
    }

    #[cfg_attr(not(feature = "gossip"), allow(dead_code, reason = "the models use it too"))]
    pub(crate) fn set_thread(&self, thread: Thread) {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        self.set_waker(Arc::new(Unpark(thread)).into());
    }

    pub(crate) fn arm(&self) {
        self.flags.armed.swap(1, AcqRel);
    }

    /// Treats a disarmed `Notify` as having woken the thread. On a host, a process can die between
    /// disarming it and waking the thread.
    pub(crate) fn assume_woken(&self) {
        if self.flags.armed.load(Acquire) == 0 {
            self.flags.woken.store(1, Release);
        }
    }

    /// Whether it has woken the thread since the last call, for a thread that several can wake.
    pub(crate) fn has_woken(&self) -> bool {
        // Acquire: pairs with `wake`, which follows the setting of the dirty bit.
        self.flags.woken.swap(0, Acquire) != 0
    }

    /// A check whose slot was already dirty owes no wake. It still gives one if it sees this armed,
    /// in case the thread that set the bit was stopped.
    #[inline]
    pub(crate) fn wake(&self, is_newly_dirty: bool) {
        let Flags { armed, woken } = &*self.flags;
        if (is_newly_dirty || armed.load(Relaxed) != 0) && armed.swap(0, AcqRel) != 0 {
            woken.store(1, Release);
            self.wake_anyway();
        }
    }

    /// Wakes the thread whether or not it has asked.
    pub(crate) fn wake_anyway(&self) {
        // SAFETY: it is null or a box from `set_waker`, and only `drop` frees that.
        if let Some(waker) = unsafe { self.waker.load(Acquire).as_ref() } {
            waker.wake_by_ref();
        }
    }
}

impl Drop for Notify {
    fn drop(&mut self) {
        let waker = *self.waker.get_mut();
        if !waker.is_null() {
            // SAFETY: it is a box from `set_waker`, and `&mut self` rules out a `wake`. Dropping
            // the waker only lowers a count, so it is safe in a child too.
            drop(unsafe { Box::from_raw(waker) });
        }
    }
}

/// Tells the one sync thread of many limiters which of them have woken it. Each has a flag, which
/// it may share with a few others.
#[derive(Default)]
pub(crate) struct Wakeups {
    flags: [std::sync::atomic::AtomicU64; Self::WORDS],
    thread: OnceLock<std::thread::Thread>,
}

struct Flag(Arc<Wakeups>, usize);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.flags[self.1 / 64].fetch_or(1 << (self.1 % 64), Release);
        self.0.wake_thread();
    }
}

impl Wakeups {
    const WORDS: usize = 16;

    pub(crate) fn flag_of(limiter: u32) -> usize {
        limiter as usize % (64 * Self::WORDS)
    }

    pub(crate) fn waker(self: &Arc<Self>, limiter: u32) -> Waker {
        Arc::new(Flag(self.clone(), Self::flag_of(limiter))).into()
    }

    /// The thread must look at the flags after this.
    pub(crate) fn set_thread(&self, thread: std::thread::Thread) {
        let _ = self.thread.set(thread);
    }

    pub(crate) fn wake_thread(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    #[cfg(any(test, feature = "simulation"))]
    pub(crate) fn has_any(&self) -> bool {
        self.flags.iter().any(|word| word.load(Relaxed) != 0)
    }

    /// Lowers and visits the flags that are up.
    pub(crate) fn drain(&self, mut visit: impl FnMut(usize)) {
        for (number, word) in self.flags.iter().enumerate() {
            let bits = if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Acquire) };
            ones(bits).for_each(|bit| visit(number * 64 + bit));
        }
    }
}
