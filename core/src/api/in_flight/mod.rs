//! Limits on how many holders a key has at once.

pub(crate) mod builder;
pub(crate) mod handle;
pub(crate) mod permit;
mod process;
