//! The current build goes on from what releases left in Redis and in `shm://`. The files here
//! are for release 0.1.0, and the folder for the one after it.
//!
//! Only the public API is used, so these tests hold whatever the formats become.
#![cfg(not(tidegate_loom))]

#[path = "../shm/apart.rs"]
mod apart;
mod b0f5431;
mod cases;
mod migration;
mod redis_counters;
mod restamp;
mod shm_files;

use std::path::{Path, PathBuf};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/fixtures").join(name)
}
