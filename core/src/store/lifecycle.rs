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

/// Closing waits at least this long for a store that does not answer, and never beyond the longest.
pub(super) const SHORTEST_WAIT: Micros = 750 * MILLISECOND;
const LONGEST_WAIT: Micros = 10 * SECOND;

/// The steps that differ from store to store.
pub(super) trait SharedStore: Store + Sized + 'static {
    /// What one process holds of the store.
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
    /// Set by the first process to join, so that the rest know themselves for children.
    has_joined: AtomicBool,
    is_closed: AtomicBool,
    /// Has a second closer wait for the first: the process may be about to end.
    left: PerProcess<Once>,
}

fn is_closed() -> Error {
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
        let joined = store.lifecycle().member(&store);
        let member = joined.inspect_err(|_| store.lifecycle().is_closed.store(true, SeqCst))?;
        store.catch_up(member).inspect_err(|_| _ = store.close(Instant::now()))?;
        Ok(store)
    }

    /// This process's place in the store, which a forked child takes here.
    #[inline]
    pub(super) fn member(&self, store: &S) -> Result<&S::Member, Error> {
        if self.is_closed.load(SeqCst) {
            return Err(is_closed());
        }
        self.member.get_or_try(|is_first_try| match self.is_closed.load(SeqCst) {
            true => Err(is_closed()),
            false => self.join(store, is_first_try),
        })
    }

    /// The place that it has or had, if it has taken one.
    pub(super) fn joined(&self) -> Option<&S::Member> {
        self.member.get()
    }

    /// Until it succeeds, checks go through the store, which tries again.
    #[cold]
    fn join(&self, store: &S, is_first_try: bool) -> Result<S::Member, Error> {
        let is_child = self.has_joined.swap(true, SeqCst);
        let synced = || store.rate_set().tables.iter().filter(|table| table.is_synced());
        if is_first_try {
            // A host's table is the same one in the child.
            let copies = synced().filter(|table| is_child && table.journal().is_none());
            copies.for_each(|table| table.disown_unsent());
            close_at_exit(self.store.clone());
        }
        let member = store.join(is_child).inspect_err(|cause| {
            if is_child && is_first_try {
                warn(&format!("this forked process cannot join the store yet: {cause}"));
            }
        })?;
        synced().take(1).for_each(|table| table.signals().adopt());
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
        // A task that held the last clone of a limiter must not wait for replies that its own
        // thread would bring in.
        if let Some(store) = self.store.upgrade().filter(|_| task::is_running())
            && spawn("tidegate-close", move || _ = store.close(started)).is_ok()
        {
            return Ok(());
        }
        let was_closed = self.is_closed.swap(true, SeqCst);
        // A child that never used the limiter has nothing to send, and one that could not join gets
        // a last try. One that is joining on another thread is waited for.
        self.member.skip_pause();
        let member = self.member.get_or_try(|is_first_try| match is_first_try || was_closed {
            true => Err(is_closed()),
            false => self.join(store, false),
        });
        let (started, mut outcome) =
            (monotonic().saturating_sub(micros(started.elapsed())), Ok(()));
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

    /// It runs from the start, or from the store's last answer. A store that is only silent may
    /// yet answer within the timeout, and one that keeps failing gets the shortest wait.
    pub(super) fn deadline(&self, answered_at: Option<Micros>, keeps_failing: bool) -> Micros {
        let wait = if keeps_failing { SHORTEST_WAIT } else { self.timeout.max(SHORTEST_WAIT) };
        (answered_at.unwrap_or(0).max(self.started) + wait).min(self.started + LONGEST_WAIT)
    }
}

/// Normal exit drops neither statics nor leaked handles.
trait ClosedAtExit: Store {
    fn begin_closing(&self);
}

impl<S: SharedStore> ClosedAtExit for S {
    fn begin_closing(&self) {
        let lifecycle = self.lifecycle();
        lifecycle
            .joined()
            .filter(|_| !lifecycle.is_closed.load(SeqCst))
            .inspect(|member| self.begin_leaving(member));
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
