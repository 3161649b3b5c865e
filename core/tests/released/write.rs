//! Writes the fixtures. It is compiled only in a checkout of the release; see `README.md`.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use tidegate::{Algorithm, Builder, ManualClock};
use tidegate_testkit::Redis;

use crate::cases::*;
use crate::fixture;
use crate::redis_counters::{counters, open};
use crate::restamp::restamp;
use crate::shm_files::MAX_KEYS;
use crate::spending::{spend, spend_previous_window};

#[test]
fn redis_counters() {
    let redis = Redis::start();
    let before = ManualClock::at(REDIS_TIME - WINDOW / 2);
    spend_previous_window(open(&redis, one_rate(Algorithm::SlidingWindow), &before));
    spend(|builder| open(&redis, builder, &ManualClock::at(REDIS_TIME)));
    let mut text = String::new();
    for key in counters(&redis) {
        write!(text, "{key} {} ", redis.query::<u64>(&["PTTL", &key])).unwrap();
        if key.contains(":b:") {
            assert_eq!(redis.query::<u64>(&["HLEN", &key]), 2);
            let (total, drained): (u64, Vec<u8>) = redis.query(&["HMGET", &key, "n", "d"]);
            let hex: String = drained.iter().map(|byte| format!("{byte:02x}")).collect();
            writeln!(text, "{total} {hex}").unwrap();
        } else {
            writeln!(text, "{}", redis.query::<u64>(&["GET", &key])).unwrap();
        }
    }
    fs::write(fixture("redis.txt"), text).unwrap();
}

fn tables(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "tidegate"))
}

#[test]
fn shm_files() {
    let folder = TempDir::new().unwrap();
    let url = format!("shm://{}", folder.path().display());
    let open = |builder: Builder| builder.store(&url).max_keys(MAX_KEYS).build().unwrap();
    spend_previous_window(open(one_rate(Algorithm::SlidingWindow)));
    tables(folder.path()).for_each(|path| restamp(&path, WINDOW));
    spend(open);

    let limiter = grown().store(&url).build().unwrap();
    (0..GROWN_KEYS).for_each(|key| assert!(limiter.allow(key)));
    // Keys from before the growth get a shortcut when they are next used. Some are left without.
    for key in 0..GROWN_KEYS {
        (1..grown_use(key)).for_each(|_| assert!(limiter.allow(key)));
    }
    drop(limiter);

    fs::create_dir_all(fixture("shm")).unwrap();
    for path in tables(folder.path()) {
        let packed =
            File::create(fixture(&format!("shm/{}.gz", path.file_name().unwrap().display())));
        let mut gzip = Command::new("gzip");
        assert!(gzip.arg("-9nc").arg(path).stdout(packed.unwrap()).status().unwrap().success());
    }
}
