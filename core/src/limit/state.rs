//! What the algorithms keep for a key, and what they exchange with a store.

use super::quota::Quota;
use crate::base::clock::Micros;
use crate::base::digest::Digest;

/// A key's state. It is 128 bits, so that the count, the part of it that the store has not been
/// told, and the table's own bits change in one compare-and-swap. Zero is a key never seen. The
/// algorithms leave the low 12 bits zero.
pub(crate) type State = u128;

/// Set by a refusal and cleared by an admission, so that keys being refused are evicted last.
pub(crate) const REFUSED: State = 1 << 12;

/// What a key has used, in a form that does not depend on a node's own clock or limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// The Unix time at which it held.
    pub at: Micros,
    /// A bucket's use, rounded up, or this window's count.
    pub count: u64,
    /// What the rounding added, in parts of the window's length; or the previous window's count.
    pub extra: u64,
}

/// Admissions taken from a key to be sent to the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Unsent {
    /// All of the cost for a bucket; for a window, what was admitted in the one at `usage.at`.
    pub cost: u64,
    /// For a bucket, the part of `cost` that has not drained. For a window, `count` is `cost`,
    /// and `extra` is what was admitted in the window before.
    pub usage: Usage,
}

impl Unsent {
    /// For a bucket: no more than this much of the cost has yet to drain.
    pub(crate) fn keep_undrained(&mut self, most: u64) {
        if most < self.usage.count {
            (self.usage.count, self.usage.extra) = (most, 0);
        }
    }
}

/// A key's unsent cost, now the store's to send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Taken {
    pub digest: Digest,
    pub unsent: Unsent,
    /// The key's last rate, if that came from `with_rate`.
    pub own: Option<Quota>,
}

/// How a report from the store is combined with what the node knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Merge {
    /// It includes everything that this node has sent.
    Replace,
    /// It may be old, or lack a batch in flight, so it is only a lower bound.
    Raise,
}

/// The part of a limit that one node may use by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub part: u32,
    pub whole: u32,
}

impl Share {
    pub(super) fn of(self, amount: u64) -> u64 {
        (u128::from(amount) * u128::from(self.part)).div_ceil(self.whole.into()) as u64
    }
}

/// Where a charge landed, so that undoing it cannot take away a later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Receipt(u128);

impl Receipt {
    /// `place` is the level that a bucket reached or a window's number, clear of the low 32 bits.
    /// `basis` is the limit or the billing day by which that is read.
    #[inline(always)]
    pub(super) fn new(place: u128, basis: u32) -> Self {
        Self(place | u128::from(basis))
    }

    pub(super) fn place(self) -> u128 {
        self.0 >> 32 << 32
    }

    pub(super) fn basis(self) -> u32 {
        self.0 as u32
    }
}
