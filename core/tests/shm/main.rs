//! The `shm://` store, on real files and real processes.
#![cfg(not(tidegate_loom))]

mod apart;
mod damage;
mod portable;
mod privacy;
mod processes;
mod sharing;
mod space;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;
use tidegate::admin::Admin;
use tidegate::{Builder, Limiter};
use tidegate_testkit::wait_until;

/// Its window does not end, and it refills nothing, while a test runs.
const TEN: &str = "10/366 days";

/// A store in a folder of its own, which does not exist until a limiter makes it.
struct Store(TempDir);

impl Store {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn within(parent: &Path) -> Self {
        Self(TempDir::new_in(parent).unwrap())
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("store")
    }

    fn url(&self) -> String {
        format!("shm://{}", self.folder().display())
    }

    fn builder(&self, rate: &str) -> Builder {
        builder(&self.url(), rate)
    }

    fn limiter(&self, rate: &str) -> Limiter {
        self.builder(rate).build().unwrap()
    }

    fn admin(&self) -> Admin {
        Admin::open(&self.url(), Duration::from_secs(1)).unwrap()
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.folder()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
    }

    fn table(&self) -> PathBuf {
        let [table] = self.files("tidegate").try_into().expect("one table");
        table
    }

    /// Drops the last limiter. A child that another test started can still have its files open.
    fn leave(&self, limiter: Limiter) {
        drop(limiter);
        for path in self.files("tidegate") {
            let file = File::open(path).unwrap();
            wait_until("the table is free", || file.try_lock().is_ok());
            file.unlock().unwrap();
        }
    }
}

fn builder(url: &str, rate: &str) -> Builder {
    Limiter::builder(rate).name("api").store(url).max_keys(2000)
}

fn remaining(limiter: &Limiter, key: &str) -> u64 {
    limiter.peek(key, 1).remaining
}

#[track_caller]
fn assert_fails(builder: Builder, cause: &str) {
    let error = builder.build().unwrap_err().to_string();
    assert!(error.contains(cause), "{error:?} does not say {cause:?}");
}
