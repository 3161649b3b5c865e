//! The part of a rate that can differ from key to key, in one word so that it changes atomically.

use super::options::Algorithm;
use super::rate::{MAX_LIMIT, MONTH, Rate, UNLIMITED};
use crate::base::clock::Micros;
use crate::base::error::Error;

const DAY_SHIFT: u32 = 56;

/// The low bits hold the limit. The high bits hold a bucket's burst, or a window's billing day.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Quota(pub u64);

impl Quota {
    /// No rate gives this word, since a limit of 0 has a burst of 0.
    pub(crate) const NONE: Self = Self(1 << 63);

    /// An `unlimited` bucket. Its burst is 0, so no cost fits and the fast path never decides its
    /// checks. An `unlimited` window needs no special word, since it has room for a limit that no
    /// count reaches.
    pub(crate) const UNLIMITED_BUCKET: Self = Self(u32::MAX as u64);

    /// Replaces [`Self::UNLIMITED_BUCKET`] wherever a cost must be judged. Its odd burst tells it
    /// from `4294967295/minute`, and [`Self::of`] refuses the one rate that would give this word.
    pub(crate) const WIDEST_BUCKET: Self = Self(4_294_967_001 << 32 | u32::MAX as u64);

    /// An error if the algorithm cannot apply the rate.
    #[inline]
    pub(crate) fn of(rate: Rate, algorithm: Algorithm) -> Result<Self, Error> {
        let fault = match algorithm {
            Algorithm::FixedWindow | Algorithm::SlidingWindow if rate.burst.is_some() => {
                "has a burst, which needs token_bucket"
            }
            Algorithm::FixedWindow => {
                return Ok(Self(u64::from(rate.billing_day) << DAY_SHIFT | rate.limit));
            }
            _ if rate.window == MONTH => "is a calendar month, which needs fixed_window",
            Algorithm::TokenBucket if rate.is_unlimited() => return Ok(Self::UNLIMITED_BUCKET),
            _ if !rate.is_unlimited() && rate.limit.max(rate.burst()) > MAX_LIMIT => {
                "goes over 4294967295, which needs fixed_window"
            }
            Algorithm::SlidingWindow => return Ok(Self(rate.limit)),
            Algorithm::TokenBucket => match Self::bucket(rate.limit as u32, rate.burst() as u32) {
                Self::WIDEST_BUCKET => {
                    return Err(Error::Invalid(format!(
                        "`{rate}` stands for `unlimited` in a store; choose another burst"
                    )));
                }
                quota => return Ok(quota),
            },
        };
        Err(Error::Invalid(format!("`{rate}` {fault}, not {algorithm}")))
    }

    #[inline(always)]
    pub(crate) fn bucket(limit: u32, burst: u32) -> Self {
        Self(u64::from(burst) << 32 | u64::from(limit))
    }

    #[inline(always)]
    pub(crate) fn refill(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub(crate) fn burst(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub(crate) fn window_limit(self) -> u64 {
        self.0 & ((1 << DAY_SHIFT) - 1)
    }

    #[inline(always)]
    pub(crate) fn billing_day(self) -> u8 {
        (self.0 >> DAY_SHIFT) as u8 & 31
    }

    #[inline(always)]
    pub(crate) fn is_unlimited(self, algorithm: Algorithm) -> bool {
        match algorithm {
            Algorithm::TokenBucket => self == Self::UNLIMITED_BUCKET || self == Self::WIDEST_BUCKET,
            _ => self.window_limit() == UNLIMITED,
        }
    }

    /// The most that is admitted at once.
    #[inline(always)]
    pub(crate) fn capacity(self, algorithm: Algorithm) -> u64 {
        if algorithm == Algorithm::TokenBucket { self.burst().into() } else { self.window_limit() }
    }

    pub(crate) fn with_billing_day(self, day: u8) -> Self {
        Self(u64::from(day) << DAY_SHIFT | self.window_limit())
    }

    /// This quota, as a control imposes it in place of the key's `usual` one. A rate with no
    /// billing day parses as day 1. It takes the usual day, since to move a month's end would grant
    /// the month again.
    #[inline]
    pub(crate) fn in_place_of(self, usual: impl FnOnce() -> Self, algorithm: Algorithm) -> Self {
        if algorithm == Algorithm::FixedWindow && self.billing_day() == 1 {
            self.with_billing_day(usual().billing_day())
        } else {
            self
        }
    }

    /// This quota, with its limit and its burst lowered to the cap's.
    pub(crate) fn at_most(self, cap: Self, algorithm: Algorithm) -> Self {
        match algorithm {
            _ if cap.is_unlimited(algorithm) => self,
            Algorithm::TokenBucket if self.is_unlimited(algorithm) => cap,
            Algorithm::TokenBucket => {
                Self::bucket(self.refill().min(cap.refill()), self.burst().min(cap.burst()))
            }
            _ => Self(self.window_limit().min(cap.window_limit()))
                .with_billing_day(self.billing_day()),
        }
    }

    pub(crate) fn rate(self, window: Micros, algorithm: Algorithm) -> Rate {
        match algorithm {
            Algorithm::TokenBucket if self.is_unlimited(algorithm) => {
                Rate { limit: UNLIMITED, window, burst: None, billing_day: 0 }
            }
            Algorithm::TokenBucket => {
                let (limit, burst) = (self.refill().into(), Some(self.burst().into()));
                Rate { limit, window, burst, billing_day: 0 }.normalized()
            }
            _ => Rate {
                limit: self.window_limit(),
                window,
                burst: None,
                billing_day: self.billing_day(),
            },
        }
    }
}

impl Rate {
    /// The rate as a store must judge it: an `unlimited` bucket becomes [`Quota::WIDEST_BUCKET`].
    pub(crate) fn as_stored(self, algorithm: Algorithm) -> Self {
        let widest = Quota::WIDEST_BUCKET;
        if algorithm == Algorithm::TokenBucket && self.is_unlimited() {
            Self { limit: widest.refill().into(), burst: Some(widest.burst().into()), ..self }
        } else {
            self
        }
    }
}
