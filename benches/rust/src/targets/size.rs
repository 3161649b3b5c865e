//! The rows for the space that a table takes, and for what its growth costs a check.

use std::fs;
use std::os::unix::fs::MetadataExt;

use tempfile::TempDir;
use tidegate::Limiter;

use super::report::Report;
use crate::check::tidegate;
use crate::keys::IPV4_TEXT;
use crate::peers::{governor_with_ahash, per_day};
use crate::space::Space;
use crate::timing::time_each;

const MILLION: usize = 1_000_000;

/// What the process took, and the bytes that its files hold in `/dev/shm`.
fn on_shm(keys: usize) -> (Space, f64) {
    let folder = TempDir::with_prefix_in("tidegate-bench-", "/dev/shm").unwrap();
    let space = Space::of(&format!("shm://{}", folder.path().display()), keys);
    let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap());
    (space, files.map(|file| file.blocks() * 512).sum::<u64>() as f64)
}

pub fn space(report: &mut Report) {
    let in_memory = |keys| Space::of("memory://", keys);
    let mut kilobytes = |name: &str, most, bytes: &dyn Fn() -> f64| {
        report.at_most(&format!("size/one-key/{name}"), most, "KB", || bytes() / 1e3);
    };
    kilobytes("memory", 64.0, &|| in_memory(1).memory);
    kilobytes("shm/memory", 64.0, &|| on_shm(1).0.memory);
    kilobytes("shm/files", 1000.0, &|| on_shm(1).1);
    let mut each_key = |name: &str, bytes: &dyn Fn() -> f64| {
        let name = format!("size/million-keys/{name}");
        report.at_most(&name, 80.0, "bytes a key", || bytes() / MILLION as f64);
    };
    each_key("memory", &|| in_memory(MILLION).memory);
    each_key("shm/files", &|| on_shm(MILLION).1);
}

/// A stall of the table's own is in every round, and one of the host's is not. So the figure is
/// that of the round whose longest check was shortest.
pub fn longest_check(report: &mut Report) {
    let options = report.options;
    report.unjudged("growth/longest-check", "no stall", || {
        let size = options.sizes.iter().max().unwrap().get();
        let requests = IPV4_TEXT.requests(size);
        let longest = |times: Vec<f64>| times.into_iter().fold(0.0, f64::max) / 1e3;
        let (mut ours, mut theirs) = (f64::MAX, f64::MAX);
        for _ in 0..options.rounds.get() {
            ours = ours.min(longest(time_each(&requests, tidegate(Limiter::builder("100/day")))));
            theirs = theirs.min(longest(time_each(&requests, governor_with_ahash(per_day(100)))));
        }
        format!("{ours:.0} µs up to {size} keys; governor {theirs:.0} µs")
    });
}
