//! The examples that `build.rs` collected.

#[cfg(test)]
include!(concat!(env!("OUT_DIR"), "/examples.rs"));
