//! What a process tells a pacer's schedule. Times are microseconds.

use serde::{Deserialize, Serialize};

use crate::limit::rate::MAX_RATES;

/// An amount for each of a pacer's rates, in their order.
pub(crate) type Costs = [u64; MAX_RATES];

/// One rate of a pacer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PacedRate {
    /// A hash of the rate's name.
    pub name: u64,
    pub window: f64,
    pub limit: f64,
    /// How much may go at once, or `None` for a rate that only caps its window.
    pub burst: Option<f64>,
}

/// The calls of one priority and tenant, which go in order of arrival. Flows of one priority share
/// the rates fairly. Priority 0 is the highest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Flow {
    pub priority: u8,
    /// A hash of the tenant's name.
    pub tenant: u64,
}

/// A call that waits for admission.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct WaitingCall {
    /// Unique within its process.
    pub id: u64,
    pub flow: Flow,
    pub costs: Costs,
}

/// An admission, as later reports refer to it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Admission {
    /// On the schedule's clock.
    pub at: f64,
    pub positions: [LogPosition; MAX_RATES],
}

/// Where a call stands in a rate's log. Both amounts include the call.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LogPosition {
    /// What the fleet had spent in the last window.
    pub in_window: f64,
    /// What the call's slice of the log held.
    pub in_slice: f64,
}

/// What a response said of one rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Allowance {
    pub remaining: f64,
    /// The time from the call's admission until the provider's limit resets, if the response said.
    pub reset: Option<f64>,
    /// How far `reset` may have been rounded up.
    pub rounding: f64,
}

/// What a process has learned about calls since they were admitted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum CallReport {
    /// The call that was admitted `at` cost this much more than its estimate, or less.
    Settled { at: f64, flow: Flow, changes: [i64; MAX_RATES] },
    /// The provider's rate-limit headers, in its response to the call that was admitted `at`.
    Observed { rate: usize, at: f64, position: LogPosition, allowance: Allowance },
    /// The provider asked for a pause, as with `Retry-After`.
    Paused { length: f64 },
    /// The call that was admitted `at` may have reached the provider as late as `until`.
    Delayed { at: f64, until: f64, costs: Costs },
    /// Cost that the process admitted by itself this long ago, in an outage.
    Spent { rate: usize, age: f64, amount: f64 },
}

/// What a process sends to the schedule in one turn. It replaces the process's earlier entries,
/// except that their reports stay applied.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ScheduleEntry {
    pub process: u64,
    pub rates: Vec<PacedRate>,
    pub max_in_flight: Option<u64>,
    pub in_flight: u64,
    /// The first few of its calls that wait, in order.
    pub calls: Vec<WaitingCall>,
    pub reports: Vec<CallReport>,
}
