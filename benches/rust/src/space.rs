//! The space that a limiter takes, measured in a fresh process.

use std::fs;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};
use tidegate::Limiter;
use tidegate_testkit::PATIENCE;

/// How much the process grew, in bytes.
#[derive(Serialize, Deserialize)]
pub struct Space {
    /// Resident pages, private and shared. Code mapped from files is left out.
    pub memory: f64,
}

impl Space {
    pub fn of(url: &str, keys: usize) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--space", url, &keys.to_string()]).stderr(Stdio::inherit());
        serde_json::from_slice(&child.output().unwrap().stdout).unwrap()
    }

    fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let bytes = |field| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
            line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
        };
        Self { memory: bytes("RssAnon:") + bytes("RssShmem:") }
    }
}

/// The fresh process.
pub fn print(url: &str, keys: usize) {
    let before = Space::now();
    let limiter = Limiter::builder("100/hour").name(format!("{keys}")).store(url).build().unwrap();
    (0..keys).for_each(|key| assert!(limiter.allow(key)));
    limiter.flush(PATIENCE).unwrap();
    let after = Space::now();
    let growth = Space { memory: after.memory - before.memory };
    println!("{}", serde_json::to_string(&growth).unwrap());
}
