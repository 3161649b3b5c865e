//! What a store can tell of its limiters to someone who does not know their rates.

use std::time::Duration;

use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::limit::control::{Control, Order};
use crate::limit::options::Algorithm;
use crate::limit::period::Period;
use crate::limit::quota::Quota;
use crate::limit::rate::{Rate, UNLIMITED};
use crate::limit::rule::Rule;
use crate::limit::state::{State, Usage};
use crate::local::rate_set::Request;
use crate::local::tally::Count;

/// How many of the operators' changes a store keeps.
pub(crate) const LOG_ENTRIES: usize = 1000;

/// A limiter that a store knows of.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The limiter's name.
    pub name: String,
    /// Whether these are the separate counts of a dry run.
    pub dry_run: bool,
    /// Each rate in use, with the limit that a node announced last.
    pub rates: Vec<(Rate, Algorithm)>,
    /// The nodes that are alive, where the store keeps track of them.
    pub nodes: Vec<Node>,
}

/// One live node of a limiter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// The host's name.
    pub host: String,
    /// The process on that host.
    pub pid: u32,
    /// The rates that this node applies.
    pub rates: Vec<(Rate, Algorithm)>,
}

/// What one key has used of one rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rate.
    pub rate: Rate,
    /// Its algorithm.
    pub algorithm: Algorithm,
    /// The cost in use, which can be over the limit.
    pub used: u64,
    /// The cost that could be admitted now, or [`UNLIMITED`].
    pub remaining: u64,
    /// How long until a cost of 1 is admitted.
    pub retry_after: Duration,
    /// How long until nothing is in use.
    pub reset_after: Duration,
    /// The time left of the key's block or ban, or zero.
    pub blocked_for: Duration,
    /// Under `per_route`, the route that these figures are for: the one with the least left. It is
    /// empty for the requests that match no route.
    pub route: Option<&'static str>,
}

impl Status {
    pub(crate) fn of(rate: Rate, algorithm: Algorithm, rule: &Rule, state: State) -> Self {
        let (wait, remaining) = match rate.limit {
            0 => (rule.length(), 0),
            UNLIMITED => (0, UNLIMITED),
            _ => (rule.wait(state, 1), rule.remaining(state)),
        };
        Self {
            rate,
            algorithm,
            used: rule.used(state),
            remaining,
            retry_after: Duration::from_micros(wait),
            reset_after: Duration::from_micros(rule.reset_after(state)),
            blocked_for: Duration::ZERO,
            route: None,
        }
    }

    /// Applies the request's block or exemption to the status.
    pub(crate) fn with_controls_of(self, request: &Request) -> Self {
        let retry_after = if request.is_exempt { Duration::ZERO } else { self.retry_after };
        Self { retry_after, ..self }.blocked(request.blocked_for)
    }

    pub(crate) fn blocked(self, left: Micros) -> Self {
        let blocked_for = Duration::from_micros(left);
        Self { blocked_for, retry_after: self.retry_after.max(blocked_for), ..self }
    }
}

/// One key's counter, as a store has it.
pub(crate) struct Reading {
    /// The rate in the limiter's [`Listing`].
    pub rate: Rate,
    pub algorithm: Algorithm,
    pub period: Period,
    pub usage: Usage,
    /// The quota last applied to the key, if that came from `with_rate` or a control.
    pub own: Option<Quota>,
    /// The limit last applied to the key, if the store records it.
    pub limit: Option<u64>,
}

/// A key, whose text an operator may not have.
#[derive(Clone, Copy)]
pub(crate) struct Target<'k> {
    pub subject: Digest,
    pub key: Option<&'k [u8]>,
}

/// The counts for `top` of one limiter, from one node or, on `shm://`, from all of them.
pub(crate) struct Tallied {
    pub name: String,
    pub dry_run: bool,
    /// The Unix time at which the counts were read.
    pub now: Micros,
    pub counts: Vec<Count>,
}

pub(crate) type Subjects = Box<dyn Fn(&[u8]) -> Digest>;

/// What a store does for an `Admin`. Limiters are those that it listed, and times are Unix times.
pub(crate) trait Inspect: Send + Sync {
    fn now(&self) -> Result<Micros, Error>;
    fn list(&self) -> Result<Vec<Listing>, Error>;
    /// A function from each of a limiter's keys to its subject.
    fn subjects(&self, limiter: &Listing) -> Result<Subjects, Error>;
    /// Whether a key has the same subject in every limiter.
    fn shares_subjects(&self) -> bool;
    /// For each target, a reading for each rate.
    fn read(&self, limiter: &Listing, targets: &[Target]) -> Result<Vec<Vec<Reading>>, Error>;
    fn reset(&self, limiter: &Listing, targets: &[Target]) -> Result<(), Error>;
    /// Applies the orders, and returns for each the control that is stored afterwards.
    fn carry_out(
        &self,
        limiter: &Listing,
        orders: Vec<Order>,
        now: Micros,
    ) -> Result<Vec<Control>, Error>;
    /// The controls in force, and perhaps some that have ended.
    fn controls(&self, limiter: &Listing) -> Result<Vec<Control>, Error>;
    /// The counts of this minute and of the `minutes_before` before it.
    fn tallies(&self, minutes_before: u64) -> Result<Vec<Tallied>, Error>;
    /// The lines of the operators' log, oldest first.
    fn log(&self) -> Result<Vec<String>, Error>;
    fn append_to_log(&self, line: &str) -> Result<(), Error>;
}
