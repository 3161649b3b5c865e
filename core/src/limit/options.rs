//! The options that are a choice among names.

use std::fmt;
use std::str::FromStr;

use super::rate::{MONTH, Rate};
use crate::base::clock::SECOND;
use crate::base::error::Error;
use crate::base::text::{quoted, trim};

macro_rules! choice {
    ($(#[$doc:meta])* $option:literal $type:ident { $($(#[$variant_doc:meta])* $variant:ident $name:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$variant_doc])* $variant,)+
        }

        impl $type {
            /// Every choice.
            pub const ALL: [Self; [$($name),+].len()] = [$(Self::$variant),+];

            /// The name that settings use.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                choose($option, text, Self::ALL.map(|choice| (choice, choice.as_str())))
            }
        }
    };
}

/// Ignores letter case and how the words are joined.
fn choose<T: Copy, const N: usize>(
    option: &str,
    text: &str,
    choices: [(T, &str); N],
) -> Result<T, Error> {
    let letters = |name: &str| trim(name).replace(['_', '-', ' '], "").to_lowercase();
    let wanted = letters(text);
    let found = choices.iter().find(|(_, name)| letters(name) == wanted);
    found.map(|(choice, _)| *choice).ok_or_else(|| {
        let (names, text) = (choices.map(|(_, name)| name), quoted(text));
        let (others, last) = (names[..N - 1].join(", "), names[N - 1]);
        Error::Invalid(format!("unknown {option} {text}; use {others} or {last}"))
    })
}

choice! {
    /// What counts as one node on Redis.
    "node" NodeScope {
        /// All of a host's processes, which share one table and are exact among themselves.
        Host "host",
        /// Each process, with a table of its own.
        Process "process",
    }
}

choice! {
    /// How use is counted against the limit.
    "algorithm" Algorithm {
        /// Use drains steadily, and up to `burst` is admitted at once.
        TokenBucket "token_bucket",
        /// The count starts again at each multiple of the window since the Unix epoch.
        FixedWindow "fixed_window",
        /// A fixed window that also counts a shrinking part of the one before.
        SlidingWindow "sliding_window",
    }
}

choice! {
    /// What a check waits for, and so how exact it is across a fleet.
    "mode" Mode {
        /// Never waits for the store. The fleet can overshoot a little.
        Eventual "eventual",
        /// Spends credit granted in advance, and waits only when it has none. Never overshoots.
        Leased "leased",
        /// Asks the store on every check. Exact.
        Strict "strict",
    }
}

choice! {
    /// What checks do while the store is unreachable.
    "on_outage" OnOutage {
        /// Go on from what this node knew. A key that was being refused keeps only its share.
        Local "local",
        /// Allow this node's equal part of every limit.
        Divide "divide",
        /// Refuse.
        Deny "deny",
    }
}

impl Algorithm {
    /// A bucket would let a quota such as `1000/day` admit nearly twice that on the first day.
    pub(crate) fn default_for(rate: &Rate) -> Self {
        if rate.window != MONTH && rate.burst.is_some() || rate.window <= 60 * SECOND {
            Self::TokenBucket
        } else {
            Self::FixedWindow
        }
    }
}
