//! Imposing an operator's controls.

use std::time::Duration;

use super::control::Control;
use super::naming::{Client, KeyOrDigest, ResolvedClient, Scope, describe_clients};
use super::store::Admin;
use crate::base::clock::Micros;
use crate::base::error::Error;
use crate::limit::control::{Action, Cause, EVERY_KEY, Effect, Order, check_length, until};
use crate::limit::parse::parse_rates;
use crate::limit::rate::{Rate, join};
use crate::local::controls::quotas_of;
use crate::store::inspect::Listing;

/// What [`Admin::set`] can change of a whole limiter. Windows that a rate does not name keep their
/// limit.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Setting<'r> {
    /// Replaces the rate in the code. It does not reach a check that uses `with_rate`.
    Rate(&'r str),
    /// Lowers any rate to this one, also one from `with_rate`. Only an override or an exemption
    /// passes it.
    AtMost(&'r str),
    /// Makes the limiter admit everything and only report, or enforce its limit. It keeps its
    /// counts.
    DryRun(bool),
}

/// Each control reaches every node within a second, applies to nodes that start later, holds through
/// an outage and ends after `length`, which is at most 366 days.
///
/// Of a block and an exemption, the one on the key or the narrower network wins. Either beats an
/// override, an override beats `with_rate`, and that beats [`set_rate`](Self::set_rate).
impl Admin {
    /// Refuses a key, or every address in a network such as `198.51.100.0/24`. If it is blocked
    /// already, the later end stands. If it is exempt, that ends.
    pub fn block(
        &self,
        name: &str,
        client: impl Client,
        length: Duration,
    ) -> Result<Control, Error> {
        client.with_name(|it| Ok(self.block_many(Scope::Named(name), &[it], length)?.remove(0)))
    }

    /// Admits a key or a network whatever it has used, and goes on counting that. If it is blocked,
    /// that ends.
    pub fn exempt(
        &self,
        name: &str,
        client: impl Client,
        length: Duration,
    ) -> Result<Control, Error> {
        client.with_name(|it| Ok(self.exempt_many(Scope::Named(name), &[it], length)?.remove(0)))
    }

    /// [`block`](Self::block) for each client in each limiter. If one is malformed, nothing changes.
    pub fn block_many(
        &self,
        scope: Scope,
        clients: &[KeyOrDigest],
        length: Duration,
    ) -> Result<Vec<Control>, Error> {
        self.set_access(scope, clients, false, length)
    }

    /// [`exempt`](Self::exempt) for each client in each limiter. If one is malformed, nothing changes.
    pub fn exempt_many(
        &self,
        scope: Scope,
        clients: &[KeyOrDigest],
        length: Duration,
    ) -> Result<Vec<Control>, Error> {
        self.set_access(scope, clients, true, length)
    }

    /// Blocks or exempts clients, and lifts the opposite control from each.
    fn set_access(
        &self,
        scope: Scope,
        clients: &[KeyOrDigest],
        is_exempt: bool,
        length: Duration,
    ) -> Result<Vec<Control>, Error> {
        let length = check_length("a control", length)?;
        let resolved = self.resolve(scope, clients)?;
        let (now, mut made) = (self.inspector()?.now()?, Vec::new());
        let (block, ends) = (Effect::Block(Cause::Operator), now + length);
        let (effect, opposite) =
            if is_exempt { (Effect::Exempt, block) } else { (block, Effect::Exempt) };
        for (limiter, clients) in &resolved {
            let queries = |effect: &Effect| -> Vec<_> {
                let on_key = |client: &ResolvedClient| (client.subject, effect.clone());
                clients
                    .iter()
                    .map(|it| it.network_control(is_exempt).unwrap_or(on_key(it)))
                    .collect()
            };
            let (mut orders, mut lifts) = (Vec::new(), Vec::new());
            let previous = self.read_controls(limiter, queries(&opposite), now)?;
            for ((subject, effect), previous) in queries(&effect).into_iter().zip(previous) {
                let is_same_block =
                    !is_exempt && (previous.effect == effect || previous.network().is_none());
                if previous.ends > now && previous.network().is_none() {
                    lifts.push(Action::Lift.on(previous));
                }
                let action = if is_same_block { Action::Extend } else { Action::Replace };
                orders.push(action.of(subject, effect, ends));
            }
            orders.append(&mut lifts);
            let stored = self.inspector()?.carry_out(limiter, orders, now)?;
            for (client, stored) in clients.iter().zip(stored) {
                made.extend(client.control(limiter, stored, now));
            }
        }
        if !clients.is_empty()
            && let Some((_, clients)) = resolved.first()
        {
            let verb = if is_exempt { "exempt" } else { "block" };
            self.write_log(
                scope,
                &format!("{verb} {} {}", describe_clients(clients), until(ends)),
            )?;
        }
        Ok(made)
    }

    /// Gives a key another rate. Windows that you do not name keep their limit.
    pub fn override_rate(
        &self,
        name: &str,
        client: impl Client,
        rate: &str,
        length: Duration,
    ) -> Result<Control, Error> {
        let (limiter, rates) = (self.find(name)?, rates_in(rate)?);
        quotas_of(&rates, &limiter.rates).map_err(Error::Invalid)?;
        let (length, now) = (check_length("a control", length)?, self.inspector()?.now()?);
        self.with_client(&limiter, client, |limiter, target| {
            let (client, rate) = (ResolvedClient::key(target), join(rates.clone()));
            let order = Action::Replace.of(target.subject, Effect::Rate(rates), now + length);
            let mut made = self.impose(limiter, order, now)?;
            made.key = target.key.map(Vec::from);
            let change = format!("override {client} with {rate} {}", until(now + length));
            self.write_log(Scope::Named(name), &change)?;
            Ok(made)
        })
    }

    /// [`set`](Self::set) of [`Setting::Rate`] on one limiter.
    pub fn set_rate(&self, name: &str, rate: &str, length: Duration) -> Result<Control, Error> {
        Ok(self.set(Scope::Named(name), Setting::Rate(rate), length)?.remove(0))
    }

    /// [`set`](Self::set) of [`Setting::AtMost`] on one limiter.
    pub fn set_at_most(&self, name: &str, rate: &str, length: Duration) -> Result<Control, Error> {
        Ok(self.set(Scope::Named(name), Setting::AtMost(rate), length)?.remove(0))
    }

    /// [`set`](Self::set) of [`Setting::DryRun`] on one limiter.
    pub fn set_dry_run(&self, name: &str, is_on: bool, length: Duration) -> Result<Control, Error> {
        Ok(self.set(Scope::Named(name), Setting::DryRun(is_on), length)?.remove(0))
    }

    /// Changes each limiter that the setting fits, and returns a control for each. A rate fits if the
    /// limiter has its windows. It is an error if none does.
    pub fn set(
        &self,
        scope: Scope,
        setting: Setting,
        length: Duration,
    ) -> Result<Vec<Control>, Error> {
        let (effect, words) = match setting {
            Setting::Rate(rate) => (Effect::Rate(rates_in(rate)?), "the rate to"),
            Setting::AtMost(rate) => (Effect::AtMost(rates_in(rate)?), "at most"),
            Setting::DryRun(true) => (Effect::DryRun(true), "the dry run on"),
            Setting::DryRun(false) => (Effect::DryRun(false), "the dry run off"),
        };
        let (length, limiters) = (check_length("a control", length)?, self.limiters_in(scope)?);
        let (now, rates) = (self.inspector()?.now()?, effect.rates());
        let (mut made, mut mismatch) = (Vec::new(), None);
        for limiter in &limiters {
            match quotas_of(rates, &limiter.rates) {
                Err(cause) => mismatch = Some(cause),
                Ok(_) => {
                    let order = Action::Replace.of(EVERY_KEY, effect.clone(), now + length);
                    made.push(self.impose(limiter, order, now)?);
                }
            }
        }
        if made.is_empty()
            && let Some(cause) = mismatch
        {
            return Err(Error::Invalid(cause));
        }
        let what = format!("{words} {}", join(rates.iter().copied()));
        self.write_log(scope, &format!("set {} {}", what.trim_end(), until(now + length)))?;
        Ok(made)
    }

    fn impose(&self, limiter: &Listing, order: Order, now: Micros) -> Result<Control, Error> {
        let stored = self.inspector()?.carry_out(limiter, vec![order], now)?.remove(0);
        Control::of(limiter, stored, now)
            .ok_or_else(|| Error::Store("the store kept another kind of control".into()))
    }
}

fn rates_in(text: &str) -> Result<Vec<Rate>, Error> {
    Ok(parse_rates(text)?.into_iter().map(Rate::normalized).collect())
}
