//! An operator's controls: setting, lifting and listing them.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::naming::Client;
use super::store::Admin;
use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::limit::control::{self, Action, Cause, EVERY_KEY, Effect, check_length};
use crate::limit::parse::parse_rates;
use crate::limit::rate::join;
use crate::local::controls::quotas_of;
use crate::store::inspect::{Listing, Target};

/// What a [`Control`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ControlKind {
    /// Replaces the rate in the code.
    Rate,
    /// Turns the dry run on or off.
    DryRun,
    /// Gives one key another rate.
    Override,
    /// Refuses one key, by the order of an operator or the application.
    Block,
    /// Refuses one key that went over its limit.
    Ban,
}

impl ControlKind {
    /// `rate`, `dry_run`, `override`, `block` or `ban`.
    pub fn as_str(self) -> &'static str {
        ["rate", "dry_run", "override", "block", "ban"][self as usize]
    }
}

/// Something that is imposed on a limiter or one of its keys for a time. It displays as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Control {
    /// The limiter's name.
    pub name: String,
    /// What it does.
    pub kind: ControlKind,
    /// The key's short digest, unless it is on the whole limiter.
    pub digest: Option<String>,
    /// The rate that it imposes, if any.
    pub rate: Option<String>,
    /// Whether it turns the dry run on or off, if it does either.
    pub dry_run: Option<bool>,
    /// When it ends, by the store's clock.
    pub until: SystemTime,
    /// The time to that, when it was read.
    pub left: Duration,
    stored: control::Control,
}

impl Control {
    fn of(limiter: &Listing, stored: control::Control, now: Micros) -> Self {
        let digest = (stored.subject != EVERY_KEY).then(|| stored.subject.short());
        let (kind, rate, dry_run) = match &stored.effect {
            Effect::Block(Cause::Ban) => (ControlKind::Ban, None, None),
            Effect::Block(_) => (ControlKind::Block, None, None),
            Effect::DryRun(is_on) => (ControlKind::DryRun, None, Some(*is_on)),
            Effect::Prefix(_) => unreachable!("a prefix is not shown as a control"),
            Effect::Rate(rates) if digest.is_none() => {
                (ControlKind::Rate, Some(join(rates.clone())), None)
            }
            Effect::Rate(rates) => (ControlKind::Override, Some(join(rates.clone())), None),
        };
        let until = SystemTime::UNIX_EPOCH + Duration::from_micros(stored.ends);
        let left = Duration::from_micros(stored.ends.saturating_sub(now));
        Self { name: limiter.name.clone(), kind, digest, rate, dry_run, until, left, stored }
    }
}

impl fmt::Display for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.stored.describe())
    }
}

/// Each control reaches every node within a second, applies to nodes that start later, holds through
/// an outage and ends after `length`, which is at most 366 days. A block beats an override, an
/// override beats `with_rate`, and that beats [`set_rate`](Self::set_rate).
impl Admin {
    /// Refuses a key. If it is blocked already, the later end stands.
    pub fn block(
        &self,
        name: &str,
        client: impl Client,
        length: Duration,
    ) -> Result<Control, Error> {
        self.with_client(&self.find(name)?, client, |limiter, target| {
            self.impose(limiter, target.subject, Effect::Block(Cause::Operator), length)
        })
    }

    /// Gives a key another rate. A window that it leaves out is not affected.
    pub fn override_rate(
        &self,
        name: &str,
        client: impl Client,
        rate: &str,
        length: Duration,
    ) -> Result<Control, Error> {
        self.with_client(&self.find(name)?, client, |limiter, target| {
            self.impose(limiter, target.subject, rate_for(limiter, rate)?, length)
        })
    }

    /// Replaces the rate in the code. A window that it leaves out is not affected.
    pub fn set_rate(&self, name: &str, rate: &str, length: Duration) -> Result<Control, Error> {
        let limiter = self.find(name)?;
        self.impose(&limiter, EVERY_KEY, rate_for(&limiter, rate)?, length)
    }

    /// Has a limiter admit everything and only report, or enforce its limit. It keeps its counts.
    pub fn set_dry_run(&self, name: &str, is_on: bool, length: Duration) -> Result<Control, Error> {
        self.impose(&self.find(name)?, EVERY_KEY, Effect::DryRun(is_on), length)
    }

    /// Lifts a limiter's own controls, and returns them. Those of its keys stay.
    pub fn unset(&self, name: &str) -> Result<Vec<Control>, Error> {
        let limiter = self.find(name)?;
        self.lift(&limiter, EVERY_KEY, &Effect::kinds_for(EVERY_KEY))
    }

    /// Lifts a key's block and override, and returns them. What it has used stays.
    pub fn unset_key(&self, name: &str, client: impl Client) -> Result<Vec<Control>, Error> {
        let limiter = self.find(name)?;
        self.with_counts(&limiter, client, |targets| {
            self.lift_each(&limiter, targets, &Effect::kinds_for(targets[0].subject))
        })
    }

    /// Forgets what a key has used, on every route too, and lifts its block, on every node.
    pub fn reset(&self, name: &str, client: impl Client) -> Result<(), Error> {
        let limiter = self.find(name)?;
        self.with_counts(&limiter, client, |targets| {
            // The counts go first, or a node that had yet to hear of them would ban the key again.
            self.inspector()?.reset(&limiter, targets)?;
            self.lift_each(&limiter, targets, &[Effect::Block(Cause::Operator)]).map(drop)
        })
    }

    /// All that are in force on a limiter and its keys, by kind and then by their ends.
    pub fn controls(&self, name: &str) -> Result<Vec<Control>, Error> {
        self.controls_in(&self.find(name)?)
    }

    /// [`controls`](Self::controls) for a limiter from [`list`](Self::list).
    pub fn controls_in(&self, limiter: &Listing) -> Result<Vec<Control>, Error> {
        let (stored, now) = (self.inspector()?.controls(limiter)?, self.inspector()?.now()?);
        let in_force = stored
            .into_iter()
            .filter(|it| it.ends > now && !matches!(it.effect, Effect::Prefix(_)));
        let mut controls: Vec<_> = in_force.map(|it| Control::of(limiter, it, now)).collect();
        controls.sort_by_key(|control| (control.kind, control.until));
        Ok(controls)
    }

    /// Those that bear on one key: its own, and then the limiter's.
    pub fn controls_on(
        &self,
        limiter: &Listing,
        client: impl Client,
    ) -> Result<Vec<Control>, Error> {
        self.with_counts(limiter, client, |targets| {
            let subjects = Vec::from_iter(targets.iter().map(|it| it.subject).chain([EVERY_KEY]));
            let (controls, now) = self.look(limiter, &subjects)?;
            Ok(controls.into_iter().map(|it| Control::of(limiter, it, now)).collect())
        })
    }

    /// The controls in force on these subjects, and the time.
    pub(super) fn look(
        &self,
        limiter: &Listing,
        subjects: &[Digest],
    ) -> Result<(Vec<control::Control>, Micros), Error> {
        let now = self.inspector()?.now()?;
        let looks = |subject: &Digest| {
            Effect::kinds_for(*subject).map(|it| Action::Look.of(*subject, it, 0))
        };
        let mut controls =
            self.inspector()?.carry_out(limiter, subjects.iter().flat_map(looks).collect(), now)?;
        controls.retain(|control| control.ends > now);
        Ok((controls, now))
    }

    fn impose(
        &self,
        limiter: &Listing,
        subject: Digest,
        effect: Effect,
        length: Duration,
    ) -> Result<Control, Error> {
        let (length, now) = (check_length("a control", length)?, self.inspector()?.now()?);
        let action =
            if matches!(effect, Effect::Block(_)) { Action::Extend } else { Action::Replace };
        let mut stands = self.inspector()?.carry_out(
            limiter,
            vec![action.of(subject, effect, now + length)],
            now,
        )?;
        Ok(Control::of(limiter, stands.remove(0), now))
    }

    /// Lifts the client's own controls, and those that any of its routes has.
    fn lift_each(
        &self,
        limiter: &Listing,
        targets: &[Target],
        kinds: &[Effect],
    ) -> Result<Vec<Control>, Error> {
        let mut lifted = self.lift(limiter, targets[0].subject, kinds)?;
        let routes = Vec::from_iter(targets[1..].iter().map(|target| target.subject));
        if !routes.is_empty() {
            for control in self.look(limiter, &routes)?.0 {
                lifted.extend(self.lift(limiter, control.subject, kinds)?);
            }
        }
        Ok(lifted)
    }

    fn lift(
        &self,
        limiter: &Listing,
        subject: Digest,
        kinds: &[Effect],
    ) -> Result<Vec<Control>, Error> {
        let (mut former, now) = self.look(limiter, &[subject])?;
        former.retain(|control| kinds.iter().any(|it| it.kind() == control.effect.kind()));
        // Also of what the store lacks or has damaged, since nodes may still hold that.
        let lifts = kinds.iter().map(|it| Action::Lift.of(subject, it.clone(), now + SECOND));
        self.inspector()?.carry_out(limiter, lifts.collect(), now)?;
        Ok(former.into_iter().map(|it| Control::of(limiter, it, now)).collect())
    }
}

fn rate_for(limiter: &Listing, text: &str) -> Result<Effect, Error> {
    let rates = parse_rates(text)?;
    quotas_of(&rates, &limiter.rates).map_err(Error::Invalid)?;
    Ok(Effect::Rate(rates.into_iter().map(|rate| rate.normalized()).collect()))
}
