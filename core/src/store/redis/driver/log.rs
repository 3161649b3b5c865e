//! One limiter's lines for the operator. The logger is the user's, and may block or panic, so they
//! are written on a thread that does nothing else.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use crate::base::log::warn;
use crate::base::text::quoted;
use crate::base::thread::{catch_panic, lock, spawn, wait_while};

const MAX_UNWRITTEN: usize = 16;

pub(super) struct Log {
    label: String,
    /// The first line stays in the queue while it is being written.
    unwritten: Mutex<VecDeque<String>>,
    emptied: Condvar,
}

impl Log {
    pub(super) fn new(name: &str) -> Arc<Self> {
        Arc::new(Self { label: quoted(name), unwritten: Mutex::default(), emptied: Condvar::new() })
    }

    /// Queues a line. If this returns true, the caller must call [`Self::start_writing`].
    pub(super) fn push(&self, line: String) -> bool {
        let mut unwritten = lock(&self.unwritten);
        unwritten.push_back(line);
        unwritten.truncate(MAX_UNWRITTEN);
        unwritten.len() == 1
    }

    pub(super) fn start_writing(self: &Arc<Self>) {
        let log = self.clone();
        if spawn("tidegate-log", move || log.write()).is_err() {
            self.write();
        }
    }

    fn write(&self) {
        let mut next = lock(&self.unwritten).front().cloned();
        while let Some(line) = next {
            let _ = catch_panic(|| warn(&format!("limiter {}: {line}", self.label)));
            let mut unwritten = lock(&self.unwritten);
            unwritten.pop_front();
            next = unwritten.front().cloned();
        }
        self.emptied.notify_all();
    }

    pub(super) fn wait_until_written(&self, deadline: Instant) {
        drop(wait_while(&self.emptied, lock(&self.unwritten), deadline, |lines| !lines.is_empty()));
    }
}
