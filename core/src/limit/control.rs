//! What is imposed on a key, a network or a whole limiter for a time.
//!
//! A control's *subject* is the digest that says whom it is on: a key, a network's address, or
//! [`EVERY_KEY`].

use std::fmt;
use std::time::Duration;

use super::rate::{Rate, join};
use crate::base::clock::{MILLISECOND, Micros, SECOND, micros};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::network::Network;

/// The longest that a control lasts.
pub(crate) const LONGEST_CONTROL: Micros = 366 * 86_400 * SECOND;

pub(crate) fn check_length(what: &str, length: Duration) -> Result<Micros, Error> {
    let length_in_micros = micros(length);
    if (MILLISECOND..=LONGEST_CONTROL).contains(&length_in_micros) {
        return Ok(length_in_micros);
    }
    Err(Error::Invalid(format!("{what} must last from 1 millisecond to 366 days, not {length:?}")))
}

/// The subject of a control that is on a whole limiter.
pub(crate) const EVERY_KEY: Digest = Digest(0);

/// The subject of an [`Effect::Prefix`]. It is the same on every store.
#[inline]
pub(crate) fn prefix_subject(prefix: &[u8]) -> Digest {
    Digest(u128::from(rapidhash::v3::rapidhash_v3(prefix)) << 64)
}

/// Who made a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Application,
    Ban,
    Operator,
}

impl Cause {
    pub(crate) const ALL: [Self; 3] = [Self::Application, Self::Ban, Self::Operator];
}

/// What a control does. A subject has at most one control of each [kind](Self::kind).
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Block(Cause),
    /// Replaces the rates of these windows. Other windows keep theirs.
    Rate(Vec<Rate>),
    /// Only on [`EVERY_KEY`].
    DryRun(bool),
    /// Imposes nothing. It records that clients have counts under this key prefix.
    Prefix(Vec<u8>),
    /// Only on a key.
    Exempt,
    /// Caps the rates of these windows. Only on [`EVERY_KEY`].
    AtMost(Vec<Rate>),
    /// Imposes nothing. It records how often a key has been banned, and how long the last ban was.
    Bans {
        count: u8,
        length: Micros,
    },
    /// Only on [`EVERY_KEY`].
    Sample(Sample),
    /// A block or an exemption. The subject is the network's address.
    Network {
        bits: u8,
        is_exempt: bool,
    },
}

/// What nodes can be asked to count for `top`. They always count refusals by key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sample {
    Admissions,
    Addresses,
    /// [Groups](Network::group) of this many bits, from 1 to 32.
    Networks(u8),
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Admissions => f.write_str("admissions"),
            Self::Addresses => f.write_str("addresses"),
            Self::Networks(bits) => write!(f, "networks by /{bits}"),
        }
    }
}

/// The combined result of the blocks and exemptions on a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Exempt,
    /// The time is in the past if the key is not blocked.
    BlockedUntil(Micros),
}

impl Access {
    /// Each item is a control's end time, and whether it is an exemption. They come in order of
    /// precedence: the key's block, its exemption, its networks from the narrowest, and last its
    /// ban.
    pub(crate) fn of(controls: impl IntoIterator<Item = (Micros, bool)>, now: Micros) -> Self {
        let mut blocked_until = 0;
        for (ends, is_exempt) in controls.into_iter().filter(|(ends, _)| *ends > now) {
            match is_exempt {
                true if blocked_until == 0 => return Self::Exempt,
                // The key is admitted as soon as the narrower blocks end.
                true if ends > blocked_until => break,
                true => {}
                false => blocked_until = blocked_until.max(ends),
            }
        }
        Self::BlockedUntil(blocked_until)
    }
}

impl Effect {
    pub(crate) const NO_BANS: Self = Self::Bans { count: 0, length: 0 };

    /// The [kind](Self::kind) of a `/0` network. A network of `n` bits has this plus `n`.
    pub(crate) const FIRST_NETWORK: u8 = 127;

    /// The number of this kind of effect. Stores keep these numbers, so they must not change.
    pub(crate) fn kind(&self) -> u8 {
        match self {
            Self::Block(_) => 0,
            Self::Rate(_) => 1,
            Self::DryRun(_) => 2,
            Self::Prefix(_) => 3,
            Self::Exempt => 4,
            Self::AtMost(_) => 5,
            Self::Bans { .. } => 6,
            Self::Sample(Sample::Admissions) => 7,
            Self::Sample(Sample::Addresses) => 8,
            Self::Sample(Sample::Networks(bits)) => 16 + bits,
            Self::Network { bits, .. } => Self::FIRST_NETWORK + bits,
        }
    }

    /// A placeholder effect for a [kind](Self::kind) of 4 or more.
    pub(crate) fn of_kind(kind: u8) -> Option<Self> {
        Some(match kind {
            4 => Self::Exempt,
            5 => Self::AtMost(Vec::new()),
            6 => Self::NO_BANS,
            7 => Self::Sample(Sample::Admissions),
            8 => Self::Sample(Sample::Addresses),
            17..=48 => Self::Sample(Sample::Networks(kind - 16)),
            _ => Self::Network { bits: kind.checked_sub(Self::FIRST_NETWORK)?, is_exempt: false },
        })
    }

    pub(crate) fn rates(&self) -> &[Rate] {
        match self {
            Self::Rate(rates) | Self::AtMost(rates) => rates,
            _ => &[],
        }
    }

    /// One of each kind that an operator can lift from a key, or from the whole limiter.
    pub(crate) fn all_for(subject: Digest) -> Vec<Self> {
        let more: &[Self] = match subject {
            EVERY_KEY => &[Self::AtMost(Vec::new())],
            _ => &[Self::Exempt, Self::NO_BANS],
        };
        [&Self::kinds_for(subject), more].concat()
    }

    /// One of each of the two kinds that the table of controls keeps in a subject's head entry.
    pub(crate) fn kinds_for(subject: Digest) -> [Self; 2] {
        let first = match subject {
            EVERY_KEY => Self::DryRun(false),
            _ => Self::Block(Cause::Operator),
        };
        [first, Self::Rate(Vec::new())]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Control {
    pub subject: Digest,
    pub effect: Effect,
    /// When it ends, on the clock of whichever table or store holds it. Zero once it is lifted.
    pub ends: Micros,
}

impl Control {
    pub(crate) fn prefix(prefix: Vec<u8>, ends: Micros) -> Self {
        Self { subject: prefix_subject(&prefix), effect: Effect::Prefix(prefix), ends }
    }

    /// Converts the end to another clock. `from` and `to` are the two clocks' readings at one
    /// moment. A control that has ended stays ended.
    pub(crate) fn moved(self, from: Micros, to: Micros) -> Self {
        let left = self.ends.saturating_sub(from).min(LONGEST_CONTROL + SECOND);
        Self { ends: if left == 0 { 0 } else { to + left }, ..self }
    }

    pub(crate) fn is_operators(&self) -> bool {
        use Effect::{Bans, Block, Prefix};
        !matches!(self.effect, Block(Cause::Application | Cause::Ban) | Prefix(_) | Bans { .. })
    }

    pub(crate) fn network(&self) -> Option<Network> {
        let Effect::Network { bits, .. } = self.effect else { return None };
        Some(Network::new(self.subject.0, bits))
    }

    /// A sentence for the operator. `ends` must be a Unix time.
    pub(crate) fn describe(&self) -> String {
        let key = self
            .network()
            .map_or_else(|| format!("key {}", self.subject.short()), |it| it.to_string());
        let what = match (&self.effect, self.subject, self.ends) {
            (Effect::Prefix(_), ..) => return "a route is counted apart".into(),
            (Effect::Bans { count, .. }, ..) => return format!("{key} has had {count} bans"),
            (Effect::Sample(sample), _, 0) => return format!("{sample} are no longer sampled"),
            (Effect::Network { .. }, _, 0) => {
                return format!("{key} is no longer blocked or exempt");
            }
            (Effect::Exempt, _, 0) => return format!("{key} is no longer exempt"),
            (Effect::AtMost(_), _, 0) => return "rates are no longer capped".into(),
            (Effect::Block(_), _, 0) => return format!("{key} is no longer blocked"),
            (Effect::Rate(_), EVERY_KEY, 0) => return "the rate is the code's again".into(),
            (Effect::Rate(_), _, 0) => return format!("{key} is no longer overridden"),
            (Effect::DryRun(_), _, 0) => return "the dry run is as in the code again".into(),
            (Effect::Block(Cause::Ban), ..) => format!("{key} is banned"),
            (Effect::Block(_) | Effect::Network { is_exempt: false, .. }, ..) => {
                format!("{key} is blocked")
            }
            (Effect::Exempt | Effect::Network { .. }, ..) => format!("{key} is exempt"),
            (Effect::AtMost(rates), ..) => format!("every rate is at most {}", join(rates.clone())),
            (Effect::Sample(sample), ..) => format!("{sample} are sampled for top"),
            (Effect::Rate(rates), EVERY_KEY, _) => format!("the rate is {}", join(rates.clone())),
            (Effect::Rate(rates), ..) => format!("{key} gets {}", join(rates.clone())),
            (Effect::DryRun(is_on), ..) => {
                format!("the dry run is {}", if *is_on { "on" } else { "off" })
            }
        };
        format!("{what} {}", until(self.ends))
    }
}

/// Such as `until 2027-01-03T06:00:00Z`.
pub(crate) fn until(unix: Micros) -> String {
    let time = jiff::Timestamp::from_second(unix.div_ceil(SECOND) as i64);
    format!("until {}", time.unwrap_or(jiff::Timestamp::MAX))
}

/// What to do with a control. `controls.lua` knows these by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Reads the stored control, and changes nothing.
    Look,
    Replace,
    /// Replaces the stored control if that ends earlier.
    Extend,
    /// Starts a ban, unless the key has been blocked or freed since the order was given.
    Ban,
    /// Ends the control. The store remembers that until the order's `ends` at least, to tell nodes.
    Lift,
    /// Puts the control back in a store that has no record of it.
    Restore,
}

/// A request to read or change one control.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Order {
    pub action: Action,
    pub control: Control,
    /// How long ago the order was given. A delayed order does not undo a later one.
    pub age: Micros,
}

impl Action {
    pub(crate) fn of(self, subject: Digest, effect: Effect, ends: Micros) -> Order {
        self.on(Control { subject, effect, ends })
    }

    pub(crate) fn on(self, control: Control) -> Order {
        Order { action: self, control, age: 0 }
    }
}
