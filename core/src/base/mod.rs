//! What any program needs: errors, clocks, keys, fork, threads, logging and store URLs.

pub(crate) mod atomic;
pub(crate) mod bits;
pub(crate) mod clock;
pub(crate) mod digest;
pub(crate) mod error;
pub(crate) mod fingerprint;
pub(crate) mod future;
pub(crate) mod key;
pub(crate) mod key_prefix;
pub(crate) mod log;
pub(crate) mod network;
pub(crate) mod platform;
pub(crate) mod process;
pub(crate) mod region;
mod spelling;
pub(crate) mod text;
pub(crate) mod thread;
pub(crate) mod url;
