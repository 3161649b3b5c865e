//! Where a ledger stands in going over its table. `collecting` has the steps.

use crate::base::clock::Micros;
use crate::limit::rate::Rate;
use crate::local::exchange::Dirty;

/// Which of the cost that may wait a pass makes owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FlushScope {
    /// As much as the node's share has room for.
    AsRoomAllows,
    /// As much as there is room for, and all cost that would never lapse.
    ForClosing,
    All,
}

/// How far a pass has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// The dirty slots of one kind, from this slot on.
    Dirty(Dirty, usize),
    /// Every slot from this one on, when dirty bits may have been lost.
    Scan(usize),
    /// The waiting keys, 64 to a word. The pass must look at `least` more words, and may look at
    /// `most`.
    Waiting { most: usize, least: usize },
}

/// All that decides how much of a key's cost may wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct WaitPolicy {
    pub(super) nodes: u32,
    pub(super) rate: Rate,
    pub(super) is_paced: bool,
}

#[derive(Default)]
pub(super) struct Passes {
    pub(super) current: Option<(Stage, FlushScope)>,
    pub(super) wanted: Option<FlushScope>,
    pub(super) scans: bool,
    pub(super) begun: u64,
    /// When the present pass began, and when the one before did.
    pub(super) began_at: [Micros; 2],
    /// The next word of waiting keys to look at.
    pub(super) next_word: usize,
    /// The policy when every waiting key was last looked at.
    pub(super) policy: Option<WaitPolicy>,
    pub(super) has_found: bool,
}

impl Passes {
    pub(super) fn new(now: Micros) -> Self {
        Self { began_at: [now; 2], ..Self::default() }
    }
}
