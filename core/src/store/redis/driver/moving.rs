//! Moving a limiter to its new user's table, once the process has changed user.
//!
//! A check may be anywhere in the old table, and none can be stopped. So a second store is opened
//! beside the first, and the limiter is told to use it. The first closes as usual once the calls
//! that wait on it have their answers.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::RedisStore;
use crate::base::error::Error;
use crate::base::log::warn;
use crate::base::process::PerProcess;
use crate::base::thread::spawn;
use crate::limit::quota::Quota;
use crate::store::interface::{Replace, Store};

const LOOK_EVERY: Duration = Duration::from_millis(1);

pub(super) struct Moving {
    replace: OnceLock<Replace>,
    has_begun: PerProcess<AtomicBool>,
    /// Each call that may wait for Redis holds a clone.
    calls: Arc<()>,
}

impl Default for Moving {
    fn default() -> Self {
        Self { replace: OnceLock::new(), has_begun: PerProcess::new(), calls: Arc::default() }
    }
}

impl Moving {
    pub(super) fn when_replaced(&self, replace: Replace) {
        let _ = self.replace.set(replace);
    }

    /// A move leaves the store open until this is dropped.
    pub(super) fn begin_call(&self) -> Arc<()> {
        self.calls.clone()
    }

    /// The wait has a bound, since a forked child inherits the calls of its parent's threads.
    fn wait_for_calls(&self, timeout: Duration) {
        let started = Instant::now();
        loop {
            // First, for a call that has chosen this store and has yet to begin.
            std::thread::sleep(LOOK_EVERY);
            if Arc::strong_count(&self.calls) == 1 || started.elapsed() >= timeout {
                return;
            }
        }
    }
}

/// Starts the move on a thread of its own, unless it has begun.
pub(super) fn begin(store: &Weak<RedisStore>) {
    let Some(store) = store.upgrade().filter(|it| it.moving.replace.get().is_some()) else {
        return;
    };
    let has_begun = store.moving.has_begun.get_or_init(AtomicBool::default);
    if has_begun.load(SeqCst) {
        return;
    }
    let moved = store.clone();
    let run = move || {
        if let Err(cause) = move_out(&moved) {
            warn(&format!("this process has changed user, and cannot join anew: {cause}"));
        }
    };
    has_begun.store(spawn("tidegate-move", run).is_ok(), SeqCst);
}

fn move_out(old: &RedisStore) -> Result<(), Error> {
    // The new user may not be able to read the files that the URL names.
    let new = RedisStore::open_at(old.address.clone(), &old.settings)?;
    for (table, former) in new.rate_set.tables.iter().zip(&*old.rate_set.tables) {
        table.set_quota(Quota::of(former.rate(), former.algorithm)?);
    }
    new.rates_changed();
    let (Some(replace), Ok(host), Ok(())) =
        (old.moving.replace.get(), &old.host, old.require_open())
    else {
        return new.close(Instant::now());
    };
    replace(new as Arc<dyn Store>);
    old.rate_set.tables[0].signals().disown();
    old.moving.wait_for_calls(old.settings.timeout);
    // A failure to send the last cost has been logged.
    let _ = old.close(Instant::now());
    host.group.give_up_access();
    Ok(())
}
