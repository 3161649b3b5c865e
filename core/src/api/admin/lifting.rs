//! Lifting controls, and resetting a key.

use std::collections::BTreeMap;

use super::control::Control;
use super::naming::{Client, KeyOrDigest, ResolvedClient, Scope, describe_clients};
use super::store::Admin;
use crate::api::client_counts::prefixed_keys;
use crate::base::clock::SECOND;
use crate::base::error::Error;
use crate::base::network::Network;
use crate::limit::control::{Action, Cause, EVERY_KEY, Effect};
use crate::store::inspect::{Listing, Target};

impl Admin {
    /// Lifts a limiter's own controls, and returns them. Those of its keys stay.
    pub fn unset(&self, name: &str) -> Result<Vec<Control>, Error> {
        self.unset_settings(Scope::Named(name))
    }

    /// [`unset`](Self::unset) for each limiter.
    pub fn unset_settings(&self, scope: Scope) -> Result<Vec<Control>, Error> {
        let whole = [ResolvedClient::key(Target { subject: EVERY_KEY, key: None })];
        let mut lifted = Vec::new();
        for limiter in self.limiters_in(scope)? {
            lifted.extend(self.lift(&limiter, &whole, &Effect::all_for(EVERY_KEY))?);
        }
        if !lifted.is_empty() {
            self.write_log(scope, "unset what was set")?;
        }
        Ok(lifted)
    }

    /// Lifts the block, exemption and override of a key or a network, and returns them. What it has
    /// used stays, and so do the controls of any network around it.
    pub fn unset_key(&self, name: &str, client: impl Client) -> Result<Vec<Control>, Error> {
        client.with_name(|client| self.unset_many(Scope::Named(name), &[client]))
    }

    /// [`unset_key`](Self::unset_key) for each client in each limiter.
    pub fn unset_many(&self, scope: Scope, clients: &[KeyOrDigest]) -> Result<Vec<Control>, Error> {
        let (resolved, mut lifted) = (self.resolve(scope, clients)?, Vec::new());
        for (limiter, clients) in &resolved {
            let Some(first) = clients.first() else { break };
            lifted.extend(self.lift(limiter, clients, &Effect::all_for(first.subject))?);
        }
        if !lifted.is_empty()
            && let Some((_, clients)) = resolved.first()
        {
            self.write_log(scope, &format!("unset {}", describe_clients(clients)))?;
        }
        Ok(lifted)
    }

    /// Forgets what a key has used, on every route too, and its bans so far. It lifts the key's block,
    /// on every node.
    pub fn reset(&self, name: &str, client: impl Client) -> Result<(), Error> {
        let limiter = self.find(name)?;
        self.with_counts(&limiter, client, |targets| {
            // Reset the counts before lifting the ban. Otherwise a node that still had the old
            // counts would ban the key again.
            self.inspector()?.reset(&limiter, targets)?;
            // The key of an IPv6 client spells a network, and its block is stored as that network's.
            let network = targets[0].key.and_then(|key| Network::parse(key).ok()?);
            let clients = [ResolvedClient { network, ..ResolvedClient::key(targets[0]) }];
            self.lift(&limiter, &clients, &[Effect::Block(Cause::Operator), Effect::NO_BANS])?;
            self.write_log(Scope::Named(name), &format!("reset {}", clients[0]))
        })
    }

    /// Lifts the controls of these kinds that each client or any of its routes has, and returns them.
    fn lift(
        &self,
        limiter: &Listing,
        clients: &[ResolvedClient],
        kinds: &[Effect],
    ) -> Result<Vec<Control>, Error> {
        let now = self.inspector()?.now()?;
        let has_keys = clients.iter().any(|client| client.key.is_some());
        let with_routes = if has_keys { self.prefixes(limiter)? } else { Vec::new() };
        let subject_of = self.inspector()?.subjects(limiter)?;
        let (mut by_subject, mut queries) = (BTreeMap::new(), Vec::new());
        for client in clients {
            queries.extend(client.network_control(false));
            queries.extend(kinds.iter().map(|kind| (client.subject, kind.clone())));
            by_subject.insert(client.subject, client);
            for key in client.key.iter().flat_map(|key| prefixed_keys(&with_routes, key)) {
                by_subject.insert(subject_of(&key), client);
            }
        }
        let of_routes = with_routes.into_iter().filter(|it| by_subject.contains_key(&it.subject));
        let found = self.read_controls(limiter, queries, now)?.into_iter().chain(of_routes);
        let is_wanted = |effect: &Effect| match effect {
            Effect::Network { is_exempt, .. } => !is_exempt || kinds.contains(&Effect::Exempt),
            _ => kinds.iter().any(|kind| kind.kind() == effect.kind()),
        };
        let found =
            found.filter(|it| is_wanted(&it.effect)).map(|it| ((it.subject, it.effect.kind()), it));
        let mut found: Vec<_> = BTreeMap::from_iter(found).into_values().collect();
        // For one client, lift even controls that the store does not show, since nodes may still
        // hold them. For a list of clients, that would fill the store with needless records.
        found.retain(|it| it.ends > now || clients.len() == 1);
        let lifts =
            found.iter().map(|it| Action::Lift.of(it.subject, it.effect.clone(), now + SECOND));
        self.inspector()?.carry_out(limiter, lifts.collect(), now)?;
        let lifted = found.into_iter().filter(|it| it.ends > now).filter_map(|it| match by_subject
            .get(&it.subject)
        {
            Some(client) => client.control(limiter, it, now),
            None => Control::of(limiter, it, now),
        });
        Ok(lifted.collect())
    }
}
