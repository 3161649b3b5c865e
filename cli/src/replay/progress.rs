//! Signs of life on standard error, for a log large enough to need them.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

/// Steps before the first report, and between looks at the clock.
const STRIDE: u64 = 100_000;

pub struct Progress {
    steps: u64,
    shown: Option<Instant>,
    on_terminal: bool,
}

impl Progress {
    pub fn new() -> Self {
        Self { steps: 0, shown: None, on_terminal: io::stderr().is_terminal() }
    }

    pub fn step(&mut self, describe: impl FnOnce() -> String) {
        self.steps += 1;
        // A terminal has one line that is redrawn. Anywhere else the lines pile up.
        let (pause, start, end) =
            if self.on_terminal { (100, "\r\x1b[K", "") } else { (5000, "", "\n") };
        let is_due = |shown: Instant| shown.elapsed() >= Duration::from_millis(pause);
        if self.steps.is_multiple_of(STRIDE) && self.shown.is_none_or(is_due) {
            let _ = write!(io::stderr(), "{start}{}{end}", describe());
            self.shown = Some(Instant::now());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_terminal && self.shown.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
