//! The check over a table, all or nothing, and the feed through which a store follows it.
//!
//! Nothing above this layer touches `table` directly. A store knows a key by its digest and by the
//! number of its slot.

pub(crate) mod attempt;
pub(crate) mod chain;
pub(crate) mod check;
pub(crate) mod controls;
mod counting;
pub(crate) mod credit;
#[cfg(any(feature = "redis", feature = "gossip"))]
pub(crate) mod directory;
pub(crate) mod exchange;
mod feed;
#[cfg(not(tidegate_loom))]
mod file;
pub(crate) mod holders;
pub(crate) mod journal;
mod leasing;
pub(crate) mod outcome;
pub(crate) mod paced_rates;
mod prefix_list;
pub(crate) mod rate_set;
pub(crate) mod rate_table;
pub(crate) mod recent;
mod records;
pub(crate) mod refusals;
pub(crate) mod sampler;
pub(crate) mod shares;
pub(crate) mod side_table;
pub(crate) mod signals;
mod switch;
mod taking;
pub(crate) mod tally;
#[cfg(all(test, not(tidegate_loom)))]
mod tests;
pub(crate) mod together;
pub(crate) mod uncontrolled;
