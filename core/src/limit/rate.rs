//! A rate: one limit over one window.

use std::fmt;
use std::time::Duration;

use crate::base::clock::{MILLISECOND, Micros, SECOND};

const MINUTE: Micros = 60 * SECOND;
const HOUR: Micros = 60 * MINUTE;
pub(crate) const DAY: Micros = 24 * HOUR;
pub(crate) const WEEK: Micros = 7 * DAY;

/// Stands for a calendar month. It is the average length plus a microsecond, so that it equals no
/// window that a user can write.
pub(crate) const MONTH: Micros = 2_629_746 * SECOND + 1;

pub(crate) const MAX_RATES: usize = 8;

/// The largest limit and cost of a fixed window.
pub(crate) const MAX_QUOTA: u64 = 10_000_000_000_000;
/// The largest limit and cost of the other algorithms.
pub(crate) const MAX_LIMIT: u64 = u32::MAX as u64;

/// The limit of an `unlimited` rate, which no count can reach. Where no limit applies, a
/// [`Decision`](crate::Decision)'s limit is at least this.
pub const UNLIMITED: u64 = 1 << 48;

/// Each unit's length and spellings. The first two, singular and plural, are the ones printed.
pub(super) const UNITS: [(Micros, &[&str]); 7] = [
    (MONTH, &["month", "months", "mo", "mon"]),
    (WEEK, &["week", "weeks", "w", "wk", "wks"]),
    (DAY, &["day", "days", "d"]),
    (HOUR, &["hour", "hours", "h", "hr", "hrs"]),
    (MINUTE, &["minute", "minutes", "m", "min", "mins"]),
    (SECOND, &["second", "seconds", "s", "sec", "secs"]),
    (MILLISECOND, &["millisecond", "milliseconds", "ms", "msec"]),
];

/// One limit over one window. It prints in a form that parses back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub(crate) limit: u64,
    pub(crate) window: Micros,
    pub(crate) burst: Option<u64>,
    /// From 1 to 31 for a month, and otherwise 0.
    pub(crate) billing_day: u8,
}

impl Rate {
    /// The cost admitted per window, or [`UNLIMITED`].
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Whether it counts and never refuses.
    pub fn is_unlimited(&self) -> bool {
        self.limit == UNLIMITED
    }

    /// The length of the window. For a calendar month, the average.
    pub fn window(&self) -> Duration {
        Duration::from_millis(self.window / MILLISECOND)
    }

    /// The most that is admitted at once: the limit, unless a burst was given.
    pub fn burst(&self) -> u64 {
        if self.limit == 0 { 0 } else { self.burst.unwrap_or(self.limit) }
    }

    /// For a calendar month, the day on which it starts.
    pub fn billing_day(&self) -> Option<u8> {
        (self.window == MONTH).then_some(self.billing_day)
    }

    /// Leaves out a burst that changes nothing, so that rates which agree compare equal.
    pub(crate) fn normalized(self) -> Self {
        Self { burst: Some(self.burst()).filter(|burst| *burst != self.limit), ..self }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = UNITS.iter().find(|(length, _)| self.window.is_multiple_of(*length));
        let (length, names) = whole.unwrap_or(&UNITS[UNITS.len() - 1]);
        let limit: &dyn fmt::Display = if self.is_unlimited() { &"unlimited" } else { &self.limit };
        match self.window / length {
            1 => write!(f, "{limit}/{}", names[0])?,
            many => write!(f, "{limit}/{many} {}", names[1])?,
        }
        if self.billing_day > 1 {
            write!(f, " from day {}", self.billing_day)?;
        }
        if let Some(burst) = self.burst {
            write!(f, " burst {burst}")?;
        }
        Ok(())
    }
}

/// For example `60/minute; 1000/day`.
pub(crate) fn join(rates: impl IntoIterator<Item = Rate>) -> String {
    rates.into_iter().map(|rate| rate.to_string()).collect::<Vec<_>>().join("; ")
}
