//! Where a ledger stands in going over its table. `collecting` has the steps.

use crate::base::clock::Micros;
use crate::limit::rate::Rate;
use crate::local::exchange::Mark;

/// Which of the cost that may wait a pass makes owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    /// As much as the node's share has room for.
    AsRoomAllows,
    /// That, and all that would never lapse.
    ForClosing,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// From this slot on.
    Marks(Mark, usize),
    /// Every slot from this one on, when marks may have been lost.
    Scan(usize),
    /// So many more words of waiting keys may be looked at, and so many must.
    Waiting { most: usize, least: usize },
}

/// All that decides how much of a key's cost may wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Policy {
    pub(super) nodes: u32,
    pub(super) rate: Rate,
    pub(super) is_paced: bool,
}

pub(super) struct Passes {
    pub(super) current: Option<(Stage, Release)>,
    pub(super) wanted: Option<Release>,
    pub(super) scans: bool,
    pub(super) begun: u64,
    /// When the present pass began, and when the one before did.
    pub(super) began_at: [Micros; 2],
    /// The next word of waiting keys to look at.
    pub(super) next_word: usize,
    /// As it was when every waiting key was last looked at.
    pub(super) policy: Option<Policy>,
    pub(super) has_found: bool,
}

impl Passes {
    pub(super) fn new(now: Micros) -> Self {
        Self {
            current: None,
            wanted: None,
            scans: false,
            begun: 0,
            began_at: [now; 2],
            next_word: 0,
            policy: None,
            has_found: false,
        }
    }
}
