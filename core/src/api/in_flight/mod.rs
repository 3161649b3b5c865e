//! Limits on how many holders a key has at once.

pub(crate) mod builder;
pub(crate) mod handle;
mod node;
pub(crate) mod permit;
pub(crate) mod wait_lists;
