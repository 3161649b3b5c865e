//! A control as an operator sees it.

use std::fmt;
use std::time::{Duration, SystemTime};

use crate::base::clock::Micros;
use crate::limit::control::{self, Cause, EVERY_KEY, Effect};
use crate::limit::rate::join;
use crate::store::inspect::Listing;

/// What a [`Control`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ControlKind {
    /// Replaces the rate in the code.
    Rate,
    /// Lowers every rate but an override's to this one.
    AtMost,
    /// Turns the dry run on or off.
    DryRun,
    /// Gives one key another rate.
    Override,
    /// Admits a key or a network whatever it has used.
    Exempt,
    /// Refuses a key or a network, by the order of an operator or the application.
    Block,
    /// Refuses one key that went over its limit.
    Ban,
}

impl ControlKind {
    /// `rate`, `at_most`, `dry_run`, `override`, `exempt`, `block` or `ban`.
    pub fn as_str(self) -> &'static str {
        ["rate", "at_most", "dry_run", "override", "exempt", "block", "ban"][self as usize]
    }
}

/// Something that is imposed on a limiter, one of its keys or a network for a time. It displays as a
/// sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Control {
    /// The limiter's name.
    pub name: String,
    /// What it does.
    pub kind: ControlKind,
    /// The key's short digest, if it is on one key.
    pub digest: Option<String>,
    /// That key, if the call which returned this was given it.
    pub key: Option<Vec<u8>>,
    /// Such as `198.51.100.0/24`, if it is on a network.
    pub network: Option<String>,
    /// The rate that it imposes, if any.
    pub rate: Option<String>,
    /// Whether it turns the dry run on or off, if it does either.
    pub dry_run: Option<bool>,
    /// When it ends, by the store's clock.
    pub until: SystemTime,
    /// How long it had left when it was read.
    pub left: Duration,
    stored: control::Control,
}

impl Control {
    /// `None` for a record that imposes nothing.
    pub(super) fn of(limiter: &Listing, stored: control::Control, now: Micros) -> Option<Self> {
        let network = stored.network().map(|network| network.to_string());
        let is_on_key = stored.subject != EVERY_KEY && network.is_none();
        let (kind, rates, dry_run) = match &stored.effect {
            Effect::Block(Cause::Ban) => (ControlKind::Ban, None, None),
            Effect::Block(_) | Effect::Network { is_exempt: false, .. } => {
                (ControlKind::Block, None, None)
            }
            Effect::Exempt | Effect::Network { .. } => (ControlKind::Exempt, None, None),
            Effect::DryRun(is_on) => (ControlKind::DryRun, None, Some(*is_on)),
            Effect::Rate(rates) if is_on_key => (ControlKind::Override, Some(rates), None),
            Effect::Rate(rates) => (ControlKind::Rate, Some(rates), None),
            Effect::AtMost(rates) => (ControlKind::AtMost, Some(rates), None),
            Effect::Prefix(_) | Effect::Bans { .. } | Effect::Sample(_) => return None,
        };
        Some(Self {
            name: limiter.name.clone(),
            kind,
            digest: is_on_key.then(|| stored.subject.short()),
            key: None,
            network,
            rate: rates.map(|rates| join(rates.clone())),
            dry_run,
            until: SystemTime::UNIX_EPOCH + Duration::from_micros(stored.ends),
            left: Duration::from_micros(stored.ends.saturating_sub(now)),
            stored,
        })
    }
}

impl fmt::Display for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.stored.describe())
    }
}
