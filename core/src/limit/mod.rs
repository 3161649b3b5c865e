//! Rates, their periods, and the algorithms as pure functions of a key's state, a rate and the time.

pub(crate) mod bucket;
pub(crate) mod control;
pub(crate) mod decision;
pub(crate) mod options;
pub(crate) mod parse;
pub(crate) mod period;
pub(crate) mod quota;
pub(crate) mod rate;
pub(crate) mod rule;
#[cfg(all(feature = "pacer", not(tidegate_loom)))]
pub(crate) mod schedule;
pub(crate) mod state;
pub(crate) mod window;
