//! What is imposed on a key or a whole limiter for a time: a block, another rate or a dry run.

use std::time::Duration;

use super::rate::{Rate, join};
use crate::base::clock::{MILLISECOND, Micros, SECOND, micros};
use crate::base::digest::Digest;
use crate::base::error::Error;

/// The longest that a control lasts.
pub(crate) const LONGEST_CONTROL: Micros = 366 * 86_400 * SECOND;

pub(crate) fn check_length(what: &str, length: Duration) -> Result<Micros, Error> {
    Some(micros(length)).filter(|it| (MILLISECOND..=LONGEST_CONTROL).contains(it)).ok_or_else(
        || {
            Error::Invalid(format!(
                "{what} must last from 1 millisecond to 366 days, not {length:?}"
            ))
        },
    )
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

/// A subject has at most one of each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Block(Cause),
    /// A window that it leaves out is not affected.
    Rate(Vec<Rate>),
    /// Only on [`EVERY_KEY`].
    DryRun(bool),
    /// Imposes nothing. It records that clients have counts under this key prefix.
    Prefix(Vec<u8>),
}

impl Effect {
    pub(crate) fn kind(&self) -> u8 {
        match self {
            Self::Block(_) => 0,
            Self::Rate(_) => 1,
            Self::DryRun(_) => 2,
            Self::Prefix(_) => 3,
        }
    }

    /// One of each kind that a subject can have.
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
    /// On its holder's clock. Zero once it has been lifted.
    pub ends: Micros,
}

impl Control {
    pub(crate) fn prefix(prefix: Vec<u8>, ends: Micros) -> Self {
        Self { subject: prefix_subject(&prefix), effect: Effect::Prefix(prefix), ends }
    }

    /// On another clock, given what each shows at one moment. One that is over stays over.
    pub(crate) fn moved(self, from: Micros, to: Micros) -> Self {
        let left = self.ends.saturating_sub(from).min(LONGEST_CONTROL + SECOND);
        Self { ends: if left == 0 { 0 } else { to + left }, ..self }
    }

    pub(crate) fn is_operators(&self) -> bool {
        !matches!(self.effect, Effect::Block(Cause::Application | Cause::Ban) | Effect::Prefix(_))
    }

    /// What now holds, given that `ends` is a Unix time.
    pub(crate) fn describe(&self) -> String {
        let key = format!("key {}", self.subject.short());
        let what = match (&self.effect, self.subject, self.ends) {
            (Effect::Prefix(_), ..) => return "a route is counted apart".into(),
            (Effect::Block(_), _, 0) => return format!("{key} is no longer blocked"),
            (Effect::Rate(_), EVERY_KEY, 0) => return "the rate is the code's again".into(),
            (Effect::Rate(_), _, 0) => return format!("{key} is no longer overridden"),
            (Effect::DryRun(_), _, 0) => return "the dry run is as in the code again".into(),
            (Effect::Block(Cause::Ban), ..) => format!("{key} is banned"),
            (Effect::Block(_), ..) => format!("{key} is blocked"),
            (Effect::Rate(rates), EVERY_KEY, _) => format!("the rate is {}", join(rates.clone())),
            (Effect::Rate(rates), ..) => format!("{key} gets {}", join(rates.clone())),
            (Effect::DryRun(is_on), ..) => {
                format!("the dry run is {}", if *is_on { "on" } else { "off" })
            }
        };
        let ends = jiff::Timestamp::from_second(self.ends.div_ceil(SECOND) as i64);
        format!("{what} until {}", ends.unwrap_or(jiff::Timestamp::MAX))
    }
}

/// What to do with a control. `controls.lua` knows these by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Only reports the one that is there.
    Look,
    Replace,
    /// Replaces one that ends earlier.
    Extend,
    /// Starts a ban, unless the key has been blocked or freed since the order was given.
    Ban,
    /// A store tells of the lifting until the control's end at least.
    Lift,
    /// Puts it back in a store that has no record of it.
    Restore,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Order {
    pub action: Action,
    pub control: Control,
    /// How long ago it was given. One that was held up does not undo what has been ordered since.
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
