//! Reconciling a node's counts with Redis.

mod directory;

pub(crate) use directory::Directory;
