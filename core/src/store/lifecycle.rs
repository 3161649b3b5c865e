//! The life of a limiter on a shared store: it joins when it is built, joins again as another node
//! in a forked child, and leaves once, when it is closed or dropped or the process exits.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Instant;

use super::interface::Store;
use super::task;
use crate::base::clock::{MILLISECOND, Micros, SECOND, micros, monotonic};
use crate::base::error::Error;
use crate::base::log::warn;
use crate::base::process::{PerProcess, Retried};
use crate::base::thread::{catch_panic, lock, spawn};

/// The bounds on how long closing waits for a store that does not answer.
pub(super) const SHORTEST_WAIT: Micros = 750 * MILLISECOND;
const LONGEST_WAIT: Micros = 10 * SECOND;

/// A store that processes share: the steps of its lifecycle that differ from store to store.
pub(super) trait SharedStore: Store + Sized + 'static {
    /// One process's membership of the store.
    type Member: Send + Sync;

    fn lifecycle(&self) -> &Lifecycle<Self>;

    /// Does not wait for the store.
    fn join(&self, is_child: bool) -> Result<Self::Member, Error>;

    /// Waits up to the timeout to learn what the others know. An error fails `build`.
    fn catch_up(&self, _member: &Self::Member) -> Result<(), Error> {
        Ok(())
    }

    /// Starts sending what is unsent, without waiting.
    fn begin_leaving(&self, _member: &Self::Member) {}

    /// Flushes until the deadline of a [`Closing`] that started then, and leaves.
    fn leave(&self, member: &Self::Member, started: Micros) -> Result<(), Error>;
}

pub(super) struct Lifecycle<S: SharedStore> {
    store: Weak<S>,
    member: Retried<S::Member>,
    /// Set by the first process to join. A process that finds it set is a forked child.
    has_joined: AtomicBool,
    is_closed: AtomicBool,
    /// Makes a second caller of `close` wait for the first, since the process may be about to end.
    left: PerProcess<Once>,
}

fn closed_error() -> Error {
    Error::Store("the limiter is closed".into())
}

impl<S: SharedStore> Lifecycle<S> {
    /// Makes the store, joins it, and catches up.
    pub(super) fn open(make: impl FnOnce(Self) -> S) -> Result<Arc<S>, Error> {
        let store = Arc::new_cyclic(|store| {
            let (has_joined, is_closed) = Default::default();
            make(Self {
                store: store.clone(),
                member: Retried::new(),
                has_joined,
                is_closed,
                left: PerProcess::new(),
            })
        });
        let member = match store.lifecycle().member(&store) {
            Ok(member) => member,
            Err(error) => {
                store.lifecycle().is_closed.store(true, SeqCst);
                return Err(error);
            }
        };
        if let Err(error) = store.catch_up(member) {
            let _ = store.close(Instant::now());
            return Err(error);
        }
        Ok(store)
    }

    #[cfg(feature = "redis")]
    pub(super) fn store(&self) -> Weak<S> {
        self.store.clone()
    }

    /// This process's membership. A forked child joins the store on its first call.
    #[inline]
    pub(super) fn member(&self, store: &S) -> Result<&S::Member, Error> {
        if self.is_closed.load(SeqCst) {
            return Err(closed_error());
        }
        self.member.get_or_try(|is_first_try| {
            if self.is_closed.load(SeqCst) {
                Err(closed_error())
            } else {
                self.join(store, is_first_try)
            }
        })
    }

    /// This process's membership if it has ever joined, also after `close`.
    pub(super) fn joined(&self) -> Option<&S::Member> {
        self.member.get()
    }

    /// Until this succeeds, checks go through the store, and the store tries to join again.
    #[cold]
    fn join(&self, store: &S, is_first_try: bool) -> Result<S::Member, Error> {
        let is_child = self.has_joined.swap(true, SeqCst);
        let synced = || store.rate_set().tables.iter().filter(|table| table.is_synced());
        if is_first_try {
            // The parent sends what is unsent, so a child disowns its copy. A host's table, which
            // has a journal, is shared and not copied.
            for table in synced().filter(|table| is_child && table.journal().is_none()) {
                table.disown_unsent();
            }
            close_at_exit(self.store.clone());
        }
        let joined = store.join(is_child);
        if is_child
            && is_first_try
            && let Err(cause) = &joined
        {
            warn(&format!("this forked process cannot join the store yet: {cause}"));
        }
        let member = joined?;
        if let Some(table) = synced().next() {
            table.signals().adopt();
        }
        Ok(member)
    }

    pub(super) fn after_fork(&self, store: &S) {
        if self.member.get().is_none()
            && let Ok(member) = self.member(store)
        {
            // A rejection shows in `stats`; the child goes on as in an outage.
            let _ = store.catch_up(member);
        }
    }

    pub(super) fn close(&self, store: &S, started: Instant) -> Result<(), Error> {
        // A task can drop the last clone of a limiter. Its thread may be the one that reads the
        // store's replies, so another thread must do the waiting.
        if let Some(store) = self.store.upgrade().filter(|_| task::is_running())
            && spawn("tidegate-close", move || _ = store.close(started)).is_ok()
        {
            return Ok(());
        }
        let was_closed = self.is_closed.swap(true, SeqCst);
        // A child that never used the limiter has nothing to send, and one that could not join gets
        // a last try. One that is joining on another thread is waited for.
        self.member.skip_pause();
        let member = self.member.get_or_try(|is_first_try| {
            if is_first_try || was_closed { Err(closed_error()) } else { self.join(store, false) }
        });
        let started = monotonic().saturating_sub(micros(started.elapsed()));
        let mut outcome = Ok(());
        if let Ok(member) = member {
            self.left
                .get_or_init(Once::new)
                .call_once_force(|_| outcome = store.leave(member, started));
        }
        outcome
    }
}

/// The one deadline of a close.
pub(super) struct Closing {
    started: Micros,
    timeout: Micros,
}

impl Closing {
    pub(super) fn new(started: Micros, timeout: Micros) -> Self {
        Self { started, timeout }
    }

    pub(super) fn started(&self) -> Micros {
        self.started
    }

    /// The wait runs from the start of the close, or from the store's last answer. A silent store
    /// gets the timeout, since it may still answer. One that keeps failing gets [`SHORTEST_WAIT`].
    pub(super) fn deadline(&self, answered_at: Option<Micros>, keeps_failing: bool) -> Micros {
        let wait = if keeps_failing { SHORTEST_WAIT } else { self.timeout.max(SHORTEST_WAIT) };
        (answered_at.unwrap_or(0).max(self.started) + wait).min(self.started + LONGEST_WAIT)
    }
}

/// A store that is closed by an `atexit` handler, since exit drops neither statics nor leaked
/// handles.
trait ClosedAtExit: Store {
    fn begin_closing(&self);
}

impl<S: SharedStore> ClosedAtExit for S {
    fn begin_closing(&self) {
        let lifecycle = self.lifecycle();
        if let Some(member) = lifecycle.joined()
            && !lifecycle.is_closed.load(SeqCst)
        {
            self.begin_leaving(member);
        }
    }
}

static OPEN_STORES: PerProcess<Mutex<Vec<Weak<dyn ClosedAtExit>>>> = PerProcess::new();

fn close_at_exit(store: Weak<dyn ClosedAtExit>) {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn at_exit() {
        let _ = catch_panic(close_stores);
    }
    if !INSTALLED.swap(true, SeqCst) {
        // SAFETY: it is a plain function that does not unwind.
        unsafe { libc::atexit(at_exit) };
    }
    let mut stores = lock(OPEN_STORES.get_or_init(Mutex::default));
    if stores.len() == stores.capacity() {
        stores.retain(|store| store.strong_count() > 0);
    }
    stores.push(store);
}

fn close_stores() {
    let Some(stores) = OPEN_STORES.get() else { return };
    let stores: Vec<_> = lock(stores).iter().filter_map(Weak::upgrade).collect();
    // One start for all, so that a dead store is waited for once and not once per limiter.
    let started = Instant::now();
    stores.iter().for_each(|store| store.begin_closing());
    for store in &stores {
        let _ = store.close(started);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_close_waits_as_long_as_the_manual_says() {
        let wait = |timeout, answered_at, keeps_failing| {
            Closing::new(SECOND, timeout).deadline(answered_at, keeps_failing) - SECOND
        };
        assert_eq!(wait(100 * MILLISECOND, None, false), 750 * MILLISECOND);
        assert_eq!(wait(3 * SECOND, None, false), 3 * SECOND);
        assert_eq!(wait(3 * SECOND, None, true), 750 * MILLISECOND);
        assert_eq!(wait(3 * SECOND, Some(2 * SECOND), false), 4 * SECOND);
        assert_eq!(wait(3 * SECOND, Some(60 * SECOND), false), 10 * SECOND);
    }
}
