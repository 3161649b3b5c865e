//! A calendar month's counter, as `month.lua` keeps it.

use super::clock::Reading;
use crate::base::clock::Micros;
use crate::limit::rate::DAY;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Month {
    pub count: u64,
    /// The end of the period last applied, or zero.
    pub ends: Micros,
    /// The end of the last period that lapsed.
    lapsed: Micros,
    /// The latest time of a change.
    pub at: Micros,
}

impl Month {
    /// As it stands at `at`, for a caller whose time is `now`.
    pub(super) fn as_of(self, at: Micros, now: Micros) -> Self {
        if self.ends > now + 63 * DAY {
            Self::default()
        } else if at >= self.ends {
            Self { count: 0, ends: 0, lapsed: self.ends, at: self.at }
        } else {
            self
        }
    }

    /// Whether it has seen the end of the period that holds `at` and ends at `ends`.
    fn is_ahead(&self, at: Micros, ends: Micros) -> bool {
        at < self.lapsed || ends <= self.at
    }

    /// Whether the counter is ahead because the period is over, and not because the clock went
    /// back.
    pub(super) fn is_over(&self, at: Micros, ends: Micros, clock: Reading) -> bool {
        self.is_ahead(at, ends) && self.at <= clock.latest
    }

    /// What to store for this count, if anything.
    pub(super) fn with(self, count: u64, switches: bool, at: Micros, ends: Micros) -> Option<Self> {
        let moves = self.ends == 0 || switches && !self.is_ahead(at, ends);
        let ends = if moves { ends } else { self.ends };
        let changed = Self { count, ends, at: at.max(self.at), ..self };
        (count != self.count || count > 0 && ends != self.ends).then_some(changed)
    }
}
