//! Released `shm://` files, opened by the first process of a new build.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tempfile::TempDir;
use tidegate::{Algorithm, Builder, Limiter};

use crate::cases::*;
use crate::fixture;
use crate::restamp::{restamp, unix_time};

/// That of every fixture but the grown table, which has the default.
pub const MAX_KEYS: usize = 2000;

pub struct Store {
    pub folder: TempDir,
    /// A `gzip` that another test is starting would hold this one's tables open.
    _alone: MutexGuard<'static, ()>,
}

impl Store {
    /// The files of the limiter with this name, as if written `age` ago.
    pub fn released(name: &str, age: Duration) -> Self {
        Self::released_in(&std::env::temp_dir(), name, age)
    }

    pub fn released_in(parent: &Path, name: &str, age: Duration) -> Self {
        Self::unpack(parent, "shm", &[name], |path| restamp(path, age))
    }

    /// Copies these limiters' files from a folder of the fixtures to a new one in `parent`.
    pub fn unpack(parent: &Path, from: &str, names: &[&str], restamp: impl Fn(&Path)) -> Self {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let folder = TempDir::new_in(parent).unwrap();
        for entry in fs::read_dir(fixture(from)).unwrap() {
            let packed = entry.unwrap().path();
            let file_name = packed.file_stem().unwrap().to_str().unwrap();
            if names.iter().any(|name| file_name.starts_with(&format!("{name}-"))) {
                let path = folder.path().join(file_name);
                let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
                let mut gzip = Command::new("gzip");
                assert!(
                    gzip.arg("-dc").arg(&packed).stdout(file.unwrap()).status().unwrap().success()
                );
                restamp(&path);
            }
        }
        Self { folder, _alone }
    }

    pub fn url(&self) -> String {
        format!("shm://{}", self.folder.path().display())
    }

    pub fn open(&self, builder: Builder) -> Limiter {
        builder.store(self.url()).build().unwrap()
    }
}

#[test]
fn each_algorithm_goes_on_from_its_counts() {
    assert_each_algorithm_goes_on(|name| Store::released(name, Duration::ZERO));
}

pub fn assert_each_algorithm_goes_on(released: impl Fn(&str) -> Store) {
    for max_keys in [MAX_KEYS, 5 * MAX_KEYS] {
        for algorithm in Algorithm::ALL {
            let store = released(algorithm.as_str());
            let limiter = store.open(one_rate(algorithm).max_keys(max_keys));
            // The weight of the window before falls by 1 every 22 hours, which may be just now.
            let steady = Duration::from_secs(5);
            let weight = |time| carried_over(algorithm, time);
            tidegate_testkit::wait_until("the previous window's weight is steady", || {
                weight(unix_time() - steady) == weight(unix_time() + steady)
            });
            let carried = weight(unix_time());
            for (key, used) in keys() {
                assert_goes_on(&limiter, &key, LIMIT - carried - used);
            }
            assert_refusals_and_resets_stand(&limiter);
        }
    }
}

#[test]
fn buckets_drained_while_no_process_ran() {
    let algorithm = Algorithm::TokenBucket;
    let store = Store::released(algorithm.as_str(), WINDOW / 100);
    let limiter = store.open(one_rate(algorithm).max_keys(MAX_KEYS));
    let drained = LIMIT / 100;
    for (key, used) in keys() {
        assert_goes_on(&limiter, &key, LIMIT - used.saturating_sub(drained));
    }
    assert_eq!(limiter.peek(USED_UP, 1).remaining, drained);
    assert!(!limiter.allow(IN_DEBT));
}

#[test]
fn a_fixed_window_that_ended_while_no_process_ran_is_forgotten() {
    let algorithm = Algorithm::FixedWindow;
    let store = Store::released(algorithm.as_str(), WINDOW);
    let limiter = store.open(one_rate(algorithm).max_keys(MAX_KEYS));
    keys().for_each(|(key, _)| assert_goes_on(&limiter, &key, LIMIT));
}

#[test]
fn two_rates_go_on_each_from_its_own_counts() {
    let store = Store::released("two_rates", Duration::ZERO);
    let limiter = store.open(two_rates(TWO_RATES).max_keys(MAX_KEYS));
    keys().for_each(|(key, used)| assert_goes_on(&limiter, &key, left_of_two_rates(used)));
}

#[test]
fn a_table_that_had_grown_keeps_every_key_through_another_restart() {
    let store = Store::released("grown", Duration::ZERO);
    for spent_since in [0, 1] {
        let limiter = store.open(grown());
        for key in 0..GROWN_KEYS {
            let left = LIMIT - grown_use(key) - spent_since;
            assert_eq!(limiter.check(key, 1).remaining, left - 1, "key {key}");
        }
        assert_eq!(limiter.stats().keys, GROWN_KEYS);
    }
}
