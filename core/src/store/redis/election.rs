//! Choosing one of the segments of shared memory that a host's processes have made for one purpose.
//!
//! Processes that find no live segment each make one, and declare it a candidate. Each then ends
//! every rival candidate that it sees, and only then makes its own live. Of any two, at least one
//! sees the other. So at most one goes live, and a process that loses looks again.

use std::sync::atomic::Ordering::SeqCst;

use crate::base::atomic::{AtomicU64, fence};

/// A segment that is still being set up has state zero.
const CANDIDATE: u64 = 1;
const LIVE: u64 = 2;
const ENDED: u64 = 3;

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct SegmentState(AtomicU64);

impl SegmentState {
    pub(crate) fn is_live(&self) -> bool {
        self.0.load(SeqCst) == LIVE
    }

    /// A process must call this before it searches for rival segments.
    pub(crate) fn become_candidate(&self) {
        self.0.store(CANDIDATE, SeqCst);
        fence(SeqCst);
    }

    /// Returns whether this candidate has gone live. If not, it has ended.
    pub(crate) fn win_against<'r>(&self, rivals: impl IntoIterator<Item = &'r Self>) -> bool {
        let change = |state: &Self, to| state.0.compare_exchange(CANDIDATE, to, SeqCst, SeqCst);
        let has_won = rivals.into_iter().all(|rival| change(rival, ENDED) != Err(LIVE))
            && change(self, LIVE).is_ok();
        if !has_won {
            self.end();
        }
        has_won
    }

    /// Makes later processes create a new segment, even if a closed limiter keeps this one
    /// attached.
    pub(crate) fn end(&self) {
        self.0.store(ENDED, SeqCst);
    }

    /// For a process that still uses the segment, such as a child whose parent has closed.
    pub(crate) fn keep_live(&self) {
        if !self.is_live() {
            self.0.store(LIVE, SeqCst);
        }
    }
}
