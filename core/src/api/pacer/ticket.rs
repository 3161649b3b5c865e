//! An admitted call.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::driver::request_turn;
use super::headers;
use super::llm::UsageReader;
use super::queue::KeyQueue;
use crate::base::clock::{Micros, monotonic};
use crate::base::error::Error;
use crate::limit::rate::MAX_QUOTA;
use crate::limit::schedule::entry::{Admission, CallReport, Costs, Flow};

/// A report that is not urgent waits this long, to share a turn with others.
const REPORT_DELAY: Duration = Duration::from_millis(30);

/// The longest that a call is assumed to spend connecting, in microseconds.
const LONGEST_CONNECTING: f64 = 1e6;

/// Permission to make one call. It holds a place in flight until it is dropped or released. Left
/// unsettled, its estimate stands. In a forked child it does nothing.
#[must_use = "it holds a place in flight until it is dropped"]
pub struct Ticket {
    queue: Arc<KeyQueue>,
    flow: Flow,
    costs: Costs,
    admission: Admission,
    /// On the monotonic clock.
    admitted: Micros,
    is_in_flight: bool,
    is_settled: bool,
    usage: Option<Box<UsageReader>>,
}

impl Ticket {
    #[inline]
    pub(super) fn new(
        queue: Arc<KeyQueue>,
        flow: Flow,
        costs: Costs,
        admission: Admission,
        admitted: Micros,
    ) -> Self {
        let is_in_flight = queue.config.max_in_flight.is_some();
        Self {
            queue,
            flow,
            costs,
            admission,
            admitted,
            is_in_flight,
            is_settled: false,
            usage: None,
        }
    }

    /// Brings the fleet in line with what the provider's response says is left, and pauses it for a
    /// `Retry-After`. It never waits, and never raises a limit.
    pub fn observe(
        &mut self,
        status: u16,
        headers: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
    ) {
        let config = &self.queue.config;
        let timing = headers::Timing {
            now: SystemTime::now(),
            latency: (monotonic() - self.admitted) as f64,
        };
        let observed = headers::read(status, headers, &config.rates, timing);
        let mut reports =
            Vec::from_iter(observed.pause.map(|length| CallReport::Paused { length }));
        for (rate, allowance) in observed.allowances {
            let mut position = self.admission.positions[rate];
            // A provider does not count a call that it refuses.
            if status == 429 {
                position.in_window -= self.costs[rate] as f64;
            }
            reports.push(CallReport::Observed { rate, at: self.admission.at, position, allowance });
        }
        reports.extend(self.allow_for_connecting(timing.latency));
        self.report(reports, observed.pause.is_some());
    }

    /// A process's first calls have to connect, so they reach the provider late. This moves them
    /// later in the log. Otherwise they would expire here while the provider's sliding log still
    /// counts them.
    fn allow_for_connecting(&mut self, latency: f64) -> Option<CallReport> {
        if self.admitted > self.queue.first_answer.fetch_min(monotonic(), Relaxed) {
            return None;
        }
        let windows =
            self.queue.config.paced_rates.iter().map(|paced_rates| paced_rates.window / 2.0);
        let at = self.admission.at;
        self.admission.at += windows.fold(latency.min(LONGEST_CONNECTING), f64::min);
        Some(CallReport::Delayed { at, until: self.admission.at, costs: self.costs })
    }

    /// Makes these the call's costs, and leaves the others as they were estimated. It never waits.
    /// A second time it does nothing.
    pub fn settle(
        &mut self,
        costs: impl IntoIterator<Item = (impl AsRef<str>, u64)>,
    ) -> Result<(), Error> {
        let mut actual = self.costs;
        for (name, amount) in costs {
            if amount > MAX_QUOTA {
                return Err(Error::Invalid(format!(
                    "a cost must be from 0 to {MAX_QUOTA}, not {amount}"
                )));
            }
            self.queue
                .config
                .set(&mut actual, name.as_ref().as_bytes(), amount)
                .map_err(Error::Invalid)?;
        }
        if !std::mem::replace(&mut self.is_settled, true) {
            self.correct(actual);
        }
        Ok(())
    }

    /// Takes the next part of a response's body, after any decompression. If that is OpenAI's or
    /// Anthropic's, streamed or not, the ticket settles its tokens from the `usage` in it.
    pub fn read_body(&mut self, part: &[u8]) {
        if !self.is_settled
            && let Some(usage) = self.usage.get_or_insert_default().read(part)
        {
            let mut actual = self.costs;
            for (name, amount) in usage.costs() {
                // A pacer need not have every kind of token.
                let _ = self.queue.config.set(&mut actual, name.as_bytes(), amount.min(MAX_QUOTA));
            }
            self.correct(actual);
        }
    }

    /// For a call that was not sent: gives back its whole cost, unless it is settled, and its place.
    pub fn cancel(&mut self) {
        if !std::mem::replace(&mut self.is_settled, true) {
            self.correct(Costs::default());
        }
        self.release();
    }

    /// Frees its place in flight, as dropping it does. It can still be settled.
    #[inline]
    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_in_flight)
            && let Some(mut state) = self.queue.state()
        {
            state.in_flight -= 1;
            if self.queue.config.store.is_some() || state.idle_driver.is_none() {
                request_turn(&self.queue, state, Duration::ZERO);
            }
        }
    }

    fn correct(&mut self, actual: Costs) {
        let estimate = std::mem::replace(&mut self.costs, actual);
        if actual != estimate {
            let changes = std::array::from_fn(|rate| actual[rate] as i64 - estimate[rate] as i64);
            let settled = CallReport::Settled { at: self.admission.at, flow: self.flow, changes };
            self.report(vec![settled], actual == Costs::default());
        }
    }

    fn report(&self, reports: Vec<CallReport>, is_urgent: bool) {
        if reports.is_empty() {
            return;
        }
        let Some(mut state) = self.queue.state() else { return };
        let is_shared = self.queue.config.store.is_some();
        if !is_shared && let Some(driver_state) = &mut state.idle_driver {
            return driver_state.replica.schedule.report(&reports, monotonic() as f64);
        }
        state.reports.extend(reports);
        let delay = if is_urgent || !is_shared { Duration::ZERO } else { REPORT_DELAY };
        request_turn(&self.queue, state, delay);
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let costs = self.queue.config.rates.iter().map(|(name, _)| name).zip(self.costs);
        f.write_str("Ticket ")?;
        f.debug_map().entries(costs).finish()
    }
}
