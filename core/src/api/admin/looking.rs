//! Finding the controls that are in force.

use super::control::Control;
use super::naming::Client;
use super::store::Admin;
use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::network::Network;
use crate::limit::control::{self, Action, EVERY_KEY, Effect};
use crate::store::inspect::{Listing, Target};

impl Admin {
    /// All that are in force on a limiter, its keys and networks, by kind and then by their ends.
    pub fn controls(&self, name: &str) -> Result<Vec<Control>, Error> {
        self.controls_in(&self.find(name)?)
    }

    /// [`controls`](Self::controls) for a limiter from [`list`](Self::list).
    pub fn controls_in(&self, limiter: &Listing) -> Result<Vec<Control>, Error> {
        let (stored, now) = (self.inspector()?.controls(limiter)?, self.inspector()?.now()?);
        let in_force = stored.into_iter().filter(|control| control.ends > now);
        let mut controls: Vec<_> =
            in_force.filter_map(|it| Control::of(limiter, it, now)).collect();
        controls.sort_by_key(|control| (control.kind, control.until));
        Ok(controls)
    }

    /// Those that bear on one key: its own, those of the networks around it from the narrowest, and
    /// the limiter's.
    pub fn controls_on(
        &self,
        limiter: &Listing,
        client: impl Client,
    ) -> Result<Vec<Control>, Error> {
        self.with_counts(limiter, client, |targets| {
            let (controls, now) = self.bearing_on(limiter, targets)?;
            Ok(controls.into_iter().filter_map(|it| Control::of(limiter, it, now)).collect())
        })
    }

    /// As [`Self::controls_on`] orders them, and the time.
    pub(super) fn bearing_on(
        &self,
        limiter: &Listing,
        targets: &[Target],
    ) -> Result<(Vec<control::Control>, Micros), Error> {
        let of =
            |subject| Effect::all_for(subject).into_iter().map(move |effect| (subject, effect));
        let networks = targets[0].key.and_then(Network::of_key).into_iter().flat_map(|client| {
            client.outer_lengths().rev().map(move |bits| {
                (
                    Digest(Network::new(client.address, bits).address),
                    Effect::Network { bits, is_exempt: false },
                )
            })
        });
        let topics =
            targets.iter().flat_map(|it| of(it.subject)).chain(networks).chain(of(EVERY_KEY));
        let now = self.inspector()?.now()?;
        let mut controls = self.look_at(limiter, topics.collect(), now)?;
        controls.retain(|control| control.ends > now);
        Ok((controls, now))
    }

    /// Each subject's control of that kind, which may be over.
    pub(super) fn look_at(
        &self,
        limiter: &Listing,
        topics: Vec<(Digest, Effect)>,
        now: Micros,
    ) -> Result<Vec<control::Control>, Error> {
        let looks = topics.into_iter().map(|(subject, like)| Action::Look.of(subject, like, 0));
        self.inspector()?.carry_out(limiter, looks.collect(), now)
    }
}
