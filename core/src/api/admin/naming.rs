//! Naming limiters, and naming a client by its key, its network or the digest that `top` shows.

use std::collections::BTreeSet;
use std::fmt;

use super::control::Control;
use super::store::Admin;
use crate::base::clock::Micros;
use crate::base::digest;
use crate::base::error::Error;
use crate::base::key::Key;
use crate::base::key_prefix::split_prefix;
use crate::base::network::Network;
use crate::base::text::{quoted, trim};
use crate::limit::control::{self, Effect};
use crate::local::tally::{Counted, MINUTES_KEPT};
use crate::store::inspect::{Listing, Subjects, Target};

/// How many clients of one change the log names.
const LOGGED_CLIENTS: usize = 20;

/// The limiters that a change is for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Scope<'n> {
    /// The one of this name.
    Named(&'n str),
    /// Every one that the store has now, dry runs too.
    All,
}

/// Names a client by the digest that [`Admin::top`] or [`Admin::controls`] gave.
#[derive(Clone, Copy, Debug)]
pub struct Digest<'d>(pub &'d str);

/// A key or a digest, for a caller that learns which at run time.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum KeyOrDigest<'c> {
    /// The key's bytes.
    Key(&'c [u8]),
    /// As in [`Digest`].
    Digest(&'c str),
}

/// Any [`Key`], or a [`Digest`].
pub trait Client {
    /// Calls `with` on the key's bytes, or on the digest.
    #[doc(hidden)]
    fn with_name<R>(&self, with: impl FnOnce(KeyOrDigest) -> R) -> R;
}

impl<K: Key> Client for K {
    fn with_name<R>(&self, with: impl FnOnce(KeyOrDigest) -> R) -> R {
        self.with_bytes(|key| with(KeyOrDigest::Key(key)))
    }
}

impl Client for Digest<'_> {
    fn with_name<R>(&self, with: impl FnOnce(KeyOrDigest) -> R) -> R {
        with(KeyOrDigest::Digest(self.0))
    }
}

impl Client for KeyOrDigest<'_> {
    fn with_name<R>(&self, with: impl FnOnce(KeyOrDigest) -> R) -> R {
        with(*self)
    }
}

/// A client, as one limiter knows it.
pub(super) struct ResolvedClient<'c> {
    pub subject: digest::Digest,
    pub key: Option<&'c [u8]>,
    /// Present if the key is the text of a network.
    pub network: Option<Network>,
}

impl<'c> ResolvedClient<'c> {
    pub(super) fn key(Target { subject, key }: Target<'c>) -> Self {
        Self { subject, key, network: None }
    }

    /// If the client is a network, the subject and the effect of a control on it.
    pub(super) fn network_control(&self, is_exempt: bool) -> Option<(digest::Digest, Effect)> {
        let Network { address, bits } = self.network?;
        Some((digest::Digest(address), Effect::Network { bits, is_exempt }))
    }

    pub(super) fn control(
        &self,
        limiter: &Listing,
        stored: control::Control,
        now: Micros,
    ) -> Option<Control> {
        let mut control = Control::of(limiter, stored, now)?;
        control.key = self.key.filter(|_| control.digest.is_some()).map(Vec::from);
        Some(control)
    }
}

/// How the log names a client. Only an address is stored as text, and any other key as its digest.
impl fmt::Display for ResolvedClient<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = || Network::of_key(self.key.filter(|key| split_prefix(key).is_none())?);
        match self.network.or_else(address) {
            Some(network) => f.write_str(&network.brief()),
            None => write!(f, "key {}", self.subject.short()),
        }
    }
}

/// Names the first few clients, for the log.
pub(super) fn describe_clients(clients: &[ResolvedClient]) -> String {
    let (named, more) = clients.split_at(clients.len().min(LOGGED_CLIENTS));
    let mut names: Vec<_> = named.iter().map(ResolvedClient::to_string).collect();
    if !more.is_empty() {
        names.push(format!("and {} more", more.len()));
    }
    names.join(", ")
}

impl Admin {
    /// Resolves every client for every limiter, so that any mistake is found before anything
    /// changes.
    pub(super) fn resolve<'c>(
        &self,
        scope: Scope,
        clients: &[KeyOrDigest<'c>],
    ) -> Result<Vec<(Listing, Vec<ResolvedClient<'c>>)>, Error> {
        let mut resolved = Vec::new();
        for limiter in self.limiters_in(scope)? {
            let subject_of = self.inspector()?.subjects(&limiter)?;
            let mut resolved_clients = Vec::new();
            for client in clients {
                let target = self.target(&limiter, &subject_of, *client)?;
                let network = target.key.map_or(Ok(None), Network::parse)?;
                resolved_clients.push(ResolvedClient { network, ..ResolvedClient::key(target) });
            }
            resolved.push((limiter, resolved_clients));
        }
        Ok(resolved)
    }

    fn target<'c>(
        &self,
        limiter: &Listing,
        subject_of: &Subjects,
        client: KeyOrDigest<'c>,
    ) -> Result<Target<'c>, Error> {
        let (subject, key) = match client {
            KeyOrDigest::Key(key) => (subject_of(key), Some(key)),
            KeyOrDigest::Digest(digest) => (self.look_up(limiter, trim(digest))?, None),
        };
        Ok(Target { subject, key })
    }

    pub(super) fn with_client<T>(
        &self,
        limiter: &Listing,
        client: impl Client,
        work: impl FnOnce(&Listing, Target) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let subject_of = self.inspector()?.subjects(limiter)?;
        client.with_name(|named| work(limiter, self.target(limiter, &subject_of, named)?))
    }

    /// A short digest is completed from the keys that `top` has counted or that have a control.
    fn look_up(&self, limiter: &Listing, digits: &str) -> Result<digest::Digest, Error> {
        let is_hex =
            (12..=32).contains(&digits.len()) && digits.bytes().all(|it| it.is_ascii_hexdigit());
        let given = u128::from_str_radix(digits, 16).ok().filter(|number| is_hex && *number != 0);
        let given = given.ok_or_else(|| {
            Error::Invalid(format!(
                "{} is not a digest, which has 12 to 32 hex digits",
                quoted(digits)
            ))
        })?;
        if digits.len() == 32 {
            return Ok(digest::Digest(given));
        }
        let inspector = self.inspector()?;
        let tallies = inspector.tallies(MINUTES_KEPT)?.into_iter();
        let tallies = tallies.filter(|it| inspector.shares_subjects() || it.name == limiter.name);
        let counts = tallies.flat_map(|it| it.counts).filter(|it| it.series.of == Counted::Key);
        let controls = inspector.controls(limiter)?.into_iter().filter(|it| it.network().is_none());
        let known = counts.map(|it| it.subject).chain(controls.map(|it| it.subject));
        let mut matches: BTreeSet<_> =
            known.filter(|it| it.0 >> (128 - 4 * digits.len()) == given).collect();
        match (matches.pop_first(), matches.is_empty()) {
            (Some(subject), true) => Ok(subject),
            (Some(_), false) => {
                Err(Error::Invalid(format!("several keys have the digest {digits}; give the key")))
            }
            (None, _) => Err(Error::Invalid(format!(
                "no key with the digest {digits} has a control or was in top in the last hour; \
                 give the key"
            ))),
        }
    }
}
