//! Telling a forked child from its parent.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A number that changes in the child of every `os.fork`.
pub(crate) fn forks() -> u64 {
    FORKS.load(Relaxed)
}

/// Called in the child.
pub(crate) fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}
