//! The three algorithms, as pure functions of a key's state and the time.
//!
//! A [`Rule`] is a rate at one moment. A [`State`] is 128 bits, so that the count, the part of it
//! that the store has not been told, and the table's own bits change in one compare-and-swap.

mod bucket;
mod estimate;
mod window;

pub(crate) use bucket::{Bucket, Drain};
pub(crate) use estimate::Estimate;
pub(crate) use window::Window;

use crate::clock::Micros;

/// A key's state. Zero is a key never seen. The algorithms leave the low [`RESERVED_BITS`] zero.
pub(crate) type State = u128;

pub(crate) const RESERVED_BITS: u32 = 11;

/// Set by a refusal and cleared by an admission, so that keys being refused are evicted last.
pub(crate) const REFUSED: State = 2 << RESERVED_BITS;

/// Set with [`REFUSED`] if not even a cost of 1 fitted, and cleared by any other change.
pub(crate) const FULL: State = 1 << RESERVED_BITS;

/// Both layouts keep the unsent cost in the 32 bits from here.
const UNSENT_SHIFT: u32 = RESERVED_BITS + 2;

#[inline(always)]
pub(crate) fn unsent_field(state: State) -> u32 {
    (state >> UNSENT_SHIFT) as u32
}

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
    pub cost: u32,
    /// For a bucket, the part of `cost` that has not drained. For a window, `count` is `cost`,
    /// and `extra` is what was admitted in the window before.
    pub usage: Usage,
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
    fn of(self, amount: u64) -> u64 {
        (amount * u64::from(self.part)).div_ceil(self.whole.into())
    }
}

/// Where a charge landed, so that undoing it cannot take away a later one.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt(u128);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    Bucket(Bucket),
    Window(Window),
}

macro_rules! either {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {
        impl Rule {$(
            $(#[$doc])*
            #[inline(always)]
            pub(crate) fn $name(&self, $($argument: $type),*) -> $output {
                match self {
                    Self::Bucket(bucket) => bucket.$name($($argument),*),
                    Self::Window(window) => window.$name($($argument),*),
                }
            }
        )+}
    };
}

either! {
    /// The most that can be in use.
    fn capacity() -> u64;
    fn used(state: State) -> u64;
    fn fits(state: State, cost: u32) -> bool;
    /// Charges whether or not the cost fits.
    fn charge(state: State, cost: u32) -> State;
    /// Whether `fits` would answer the same, and `charge` count in the same window, if this
    /// rule's moment were up to `COARSE_LAG` behind the true time.
    fn is_settled(state: State, cost: u32, fits: bool) -> bool;
    /// The time until a cost within the capacity fits.
    fn wait(state: State, cost: u32) -> Micros;
    /// The time until nothing is in use.
    fn reset_after(state: State) -> Micros;
    /// How long the key has had nothing in use and nothing to send, if that is so.
    fn lapsed_for(state: State) -> Option<Micros>;
    /// The receipt for the charge that left this state.
    fn receipt(state: State) -> Receipt;
    /// Gives cost back, and returns the part of it that the store had already been sent.
    fn refund(state: State, cost: u32, receipt: Option<Receipt>) -> (State, u32);
    fn unsent(state: State) -> u64;
    /// Whether the unsent cost is at least one `steps`th of what remains.
    fn unsent_reaches_step(state: State, steps: u32) -> bool;
    /// Takes the unsent cost out. `unix` is this rule's moment.
    fn take(state: State, unix: Micros) -> (State, Unsent);
    /// The usage less what is unsent. `unix` is this rule's moment.
    fn sent_usage(state: State, unix: Micros) -> Usage;
    /// Brings in a report from the store. `unix` is this rule's moment.
    fn learn(state: State, usage: Usage, merge: Merge, unix: Micros) -> State;
    /// Charges against this node's share, or returns the time until that would fit.
    fn charge_share(state: State, cost: u32, share: Share) -> Result<State, Micros>;
}

impl Rule {
    #[inline(always)]
    pub(crate) fn remaining(&self, state: State) -> u64 {
        self.capacity().saturating_sub(self.used(state))
    }
}
