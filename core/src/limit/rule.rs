//! A rate at one moment, whatever its algorithm.

use super::bucket::Bucket;
use super::options::Algorithm;
use super::period::Period;
use super::quota::Quota;
use super::state::{Merge, Receipt, Share, State, Unsent, Usage};
use super::window::Window;
use crate::base::clock::Micros;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule<'p> {
    Bucket(Bucket),
    Window(Window<'p>),
}

macro_rules! either {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {
        impl Rule<'_> {$(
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
    fn limit() -> u64;
    /// The most that can be in use.
    fn capacity() -> u64;
    /// The length of the window that this moment is in.
    fn length() -> Micros;
    fn used(state: State) -> u64;
    fn fits(state: State, cost: u64) -> bool;
    /// Charges whether or not the cost fits. It must be within the algorithm's maximum.
    fn charge(state: State, cost: u64) -> State;
    /// Whether `fits` would answer the same, and `charge` count in the same window, if this
    /// rule's moment were up to `COARSE_LAG` behind the true time.
    fn is_settled(state: State, cost: u64, fits: bool) -> bool;
    /// The time until a cost within the capacity fits.
    fn wait(state: State, cost: u64) -> Micros;
    /// What is in use once a cost that fits is charged, and the time until nothing is.
    fn standing(state: State, charged: u64) -> (u64, Micros);
    /// How long the key has had nothing in use and nothing to send, if that is so.
    fn lapsed_for(state: State) -> Option<Micros>;
    /// The receipt for the charge that left this state.
    fn receipt(state: State) -> Receipt;
    /// Gives cost back, and returns the part of it that the store had already been sent.
    fn refund(state: State, cost: u64, receipt: Option<Receipt>) -> (State, u64);
    fn unsent(state: State) -> u64;
    /// Whether the unsent cost is at least one `steps`th of what remains.
    fn unsent_reaches_step(state: State, steps: u32) -> bool;
    /// Takes the unsent cost out. `unix` is this rule's moment.
    fn take(state: State, unix: Micros) -> (State, Unsent);
    /// Takes out what `take` once found, if that is all still there. This rule's moment must be the
    /// one of that take.
    fn take_part(state: State, part: Unsent) -> Option<State>;
    /// Forgets the unsent cost that no longer limits anything.
    fn drop_lapsed(state: State) -> State;
    /// The usage less what is unsent. `unix` is this rule's moment.
    fn sent_usage(state: State, unix: Micros) -> Usage;
    /// Merges in a report from the store. `unix` is this rule's moment.
    fn learn(state: State, usage: Usage, merge: Merge, unix: Micros) -> State;
    /// Charges against this node's share, or returns the time until that would fit.
    fn charge_share(state: State, cost: u64, share: Share) -> Result<State, Micros>;
}

impl<'p> Rule<'p> {
    /// A bucket drains by `now`, a monotonic reading. Windows are placed by its Unix time.
    #[inline(always)]
    pub(crate) fn new(
        algorithm: Algorithm,
        period: &'p Period,
        quota: Quota,
        now: Micros,
        unix: Micros,
        tracks_unsent: bool,
    ) -> Self {
        let sliding = match algorithm {
            Algorithm::TokenBucket => {
                return Self::Bucket(Bucket::new(quota, period.length, now, tracks_unsent));
            }
            Algorithm::FixedWindow => false,
            Algorithm::SlidingWindow => true,
        };
        Self::Window(Window::new(quota, period, sliding, unix, tracks_unsent))
    }

    #[inline(always)]
    pub(crate) fn remaining(&self, state: State) -> u64 {
        self.capacity().saturating_sub(self.used(state))
    }

    pub(crate) fn reset_after(&self, state: State) -> Micros {
        self.standing(state, 0).1
    }

    /// See [`Bucket::rounds_on_lag`].
    #[inline(always)]
    pub(crate) fn rounds_on_lag(&self, state: State) -> bool {
        matches!(self, Self::Bucket(bucket) if bucket.rounds_on_lag(state))
    }

    /// Moves a state from another rate at the same moment to this one, with what it has used.
    pub(crate) fn adopt(&self, state: State, from: &Self) -> State {
        match (self, from) {
            (Self::Bucket(bucket), Self::Bucket(from)) => bucket.adopt(state, from),
            (Self::Window(window), Self::Window(from)) => window.adopt(state, from),
            _ => state,
        }
    }
}
