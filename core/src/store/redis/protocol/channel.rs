//! The state of a series of calls: which are in flight, how long they have been failing, and when to
//! make the next.

use std::collections::BTreeMap;

use crate::base::clock::{MILLISECOND, Micros, SECOND};

const FIRST_BACKOFF: Micros = 10 * MILLISECOND;
const LONGEST_BACKOFF: Micros = SECOND;

/// Calls that are made one at a time.
#[derive(Debug, Default)]
pub(super) struct Channel {
    attempt: u64,
    sent_at: Option<Micros>,
    /// When an earlier call on the same connection was last answered.
    moved_up_at: Micros,
    /// When the first of the current run of failed calls was sent, and when its retry failed too.
    failing_since: Option<Micros>,
    failed_again_at: Option<Micros>,
    failures: u32,
    /// No call is made before this.
    ready_at: Micros,
    has_answered: bool,
}

impl Channel {
    pub(super) fn is_ready(&self, now: Micros) -> bool {
        self.sent_at.is_none() && now >= self.ready_at
    }

    /// When it will next be ready, unless that depends on a reply.
    pub(super) fn next_ready(&self) -> Option<Micros> {
        self.sent_at.is_none().then_some(self.ready_at)
    }

    pub(super) fn ready_at(&mut self, time: Micros) {
        self.ready_at = time;
    }

    /// Cuts a backoff short.
    pub(super) fn retry_now(&mut self) {
        if self.failures > 0 {
            self.ready_at = 0;
        }
    }

    pub(super) fn failures(&self) -> u32 {
        self.failures
    }

    pub(super) fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// When this channel began to count as failing, or will if its call gets no answer. A call and
    /// its first retry get `allowance` to be answered.
    pub(super) fn troubled_since(&self, allowance: Micros) -> Option<Micros> {
        let since = self.failing_since.or(self.sent_at.map(|at| at.max(self.moved_up_at)))?;
        Some(self.failed_again_at.unwrap_or(Micros::MAX).min(since + allowance))
    }

    /// Calls to one primary share a connection, so a wait behind calls that get answers is no
    /// silence. Later calls do not count, or a healthy primary would hide a frozen one.
    pub(super) fn move_up(&mut self, answered_was_sent_at: Micros, now: Micros) {
        if self.sent_at >= Some(answered_was_sent_at) {
            self.moved_up_at = now;
        }
    }

    /// Returns the attempt's number.
    pub(super) fn send(&mut self, now: Micros) -> u64 {
        self.sent_at = Some(now);
        self.attempt += 1;
        self.attempt
    }

    /// Ends an attempt, and returns when it was sent unless it had been given up.
    pub(super) fn settle(
        &mut self,
        attempt: u64,
        is_answered: bool,
        now: Micros,
        rng: &mut fastrand::Rng,
    ) -> Option<Micros> {
        let sent_at = self.sent_at.take_if(|_| attempt == self.attempt)?;
        self.count(is_answered, sent_at, now, rng);
        Some(sent_at)
    }

    /// The first retry is at once, since a connection may only have gone stale. Later ones back
    /// off, with jitter so that a fleet does not return in step.
    pub(super) fn count(
        &mut self,
        is_answered: bool,
        sent_at: Micros,
        now: Micros,
        rng: &mut fastrand::Rng,
    ) {
        if is_answered {
            (self.failing_since, self.failed_again_at) = (None, None);
            (self.failures, self.has_answered, self.ready_at) = (0, true, 0);
            return;
        }
        self.failing_since.get_or_insert(sent_at);
        if self.failures == 1 {
            self.failed_again_at = Some(now);
        }
        let longest = (FIRST_BACKOFF << self.failures.min(10)).min(LONGEST_BACKOFF);
        self.ready_at = now + if self.failures == 0 { 0 } else { rng.u64(longest / 2..=longest) };
        self.failures = self.failures.saturating_add(1);
    }

    pub(super) fn abandon(&mut self) {
        self.sent_at = None;
    }
}

/// Calls that read on from a cursor, of which several may be in flight. Each has a `T`.
pub(super) struct PagedCalls<T> {
    /// By attempt.
    pub out: BTreeMap<u64, T>,
    /// It never has a call in flight.
    pub backoff: Channel,
}

impl<T> Default for PagedCalls<T> {
    fn default() -> Self {
        Self { out: BTreeMap::new(), backoff: Channel::default() }
    }
}

impl<T> PagedCalls<T> {
    /// More would delay the node's batches.
    const MOST_OUT: usize = 16;

    /// When another call may be made, unless that depends on a reply.
    pub(super) fn next_ready(&self) -> Option<Micros> {
        let most = if self.backoff.failures > 0 { 1 } else { Self::MOST_OUT };
        (self.out.len() < most).then_some(self.backoff.ready_at)
    }

    /// Returns the attempt's number.
    pub(super) fn send(&mut self, call: T) -> u64 {
        self.backoff.attempt += 1;
        self.out.insert(self.backoff.attempt, call);
        self.backoff.attempt
    }
}
