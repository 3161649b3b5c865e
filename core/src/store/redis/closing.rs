//! Leaving the fleet, in a bounded time.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::member::Member;
use crate::Error;
use crate::clock::monotonic;
use crate::lane::ALL_TAGS;
use crate::process::lock;
use crate::stats::Stats;
use crate::sync::{Leases, Node};

/// Closing gives up after this long with no answer, and after the longer time in any case.
const SILENCE: Duration = Duration::from_millis(750);
const LIMIT: Duration = Duration::from_secs(10);
/// How long a logger gets for the last lines.
const LAST_WORDS: Duration = Duration::from_millis(100);

impl Member {
    /// Starts handing back credit and sending what is unsent.
    pub(super) fn begin_closing(self: &Arc<Self>) {
        self.is_closing.store(true, SeqCst);
        self.drive(|node, now| {
            node.retry_now();
            node.begin_flush(now)
        });
        self.review_at.store(0, SeqCst);
        self.link.wake_by(0);
    }

    /// Only the first call does anything, but none returns before it has finished: the process
    /// may be about to end.
    pub(super) fn close(self: &Arc<Self>, started: Instant) -> Result<(), Error> {
        let mut outcome = Ok(());
        self.closed.call_once_force(|_| {
            outcome = self.leave(started);
            self.stop();
            self.report_loss(&outcome, started);
        });
        outcome
    }

    /// Hands back credit, flushes and leaves the roll, for as long as the store keeps answering.
    fn leave(self: &Arc<Self>, started: Instant) -> Result<(), Error> {
        let is_out = || self.signals.down() != 0;
        // Limiters that are dropped one after another wait for a dead store once.
        let given_up = lock(&self.link.given_up_at).is_some_and(|at| at.elapsed() < SILENCE);
        let silence = match given_up {
            true => Duration::ZERO,
            false if is_out() => self.timeout.min(SILENCE),
            false => SILENCE,
        };
        let patience = |node: &Node| {
            let quiet_for = Duration::from_micros(monotonic().saturating_sub(node.last_synced()?));
            let until = Instant::now() + silence.checked_sub(quiet_for).filter(|_| !is_out())?;
            Some(until.min(started + LIMIT))
        };
        self.begin_closing();
        drop(self.wait_until(started + silence, |_| self.leases.iter().all(Leases::is_settled)));
        let flushed = self.flush_while(started + silence, patience);
        // The rest of a Cluster may still take the next limiter's counts.
        let is_all_out = !self.link.address.is_cluster() || self.signals.down() == ALL_TAGS;
        if flushed.is_err() && is_all_out && !given_up && Instant::now() >= started + silence {
            *lock(&self.link.given_up_at) = Some(Instant::now());
        }
        if flushed.is_ok() {
            self.drive(|node, _| node.leave());
            let deadline = Instant::now().min(started + silence) + self.timeout.min(silence) / 2;
            drop(self.wait_until(deadline, |state| state.node.has_left() || is_out()));
        }
        flushed
    }

    /// Ends all traffic, and every wait for it.
    pub(super) fn stop(&self) {
        let mut state = lock(&self.state);
        state.node.stop();
        state.is_closed = true;
        self.signals.set_down(ALL_TAGS);
        drop(state);
        self.progressed.notify_all();
        self.link.leave(self);
    }

    /// Dropping and exit have no other way to tell.
    fn report_loss(self: &Arc<Self>, outcome: &Result<(), Error>, started: Instant) {
        let (mut state, mut stats) = (lock(&self.state), Stats::default());
        if let Err(cause) = outcome {
            state.node.report(monotonic(), &mut stats);
            let line = format!("closed with a cost of {} unsent: {cause}", stats.unsent);
            self.log(state, Vec::from_iter((stats.unsent > 0).then_some(line)));
        } else {
            drop(state);
        }
        let deadline = Instant::now().min(started + SILENCE) + LAST_WORDS;
        drop(self.wait_until(deadline, |state| state.unlogged.is_empty()));
    }
}
