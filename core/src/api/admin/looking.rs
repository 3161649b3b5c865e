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
    /// The controls in force on a limiter, its keys and networks, ordered by kind and then by end.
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

    /// The controls that affect one key: its own, those of the networks around it from the
    /// narrowest, and the limiter's.
    pub fn controls_on(
        &self,
        limiter: &Listing,
        client: impl Client,
    ) -> Result<Vec<Control>, Error> {
        self.with_counts(limiter, client, |targets| {
            let (controls, now) = self.controls_affecting(limiter, targets)?;
            Ok(controls.into_iter().filter_map(|it| Control::of(limiter, it, now)).collect())
        })
    }

    /// The stored controls for [`Self::controls_on`], and the store's time.
    pub(super) fn controls_affecting(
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
        let queries =
            targets.iter().flat_map(|it| of(it.subject)).chain(networks).chain(of(EVERY_KEY));
        let now = self.inspector()?.now()?;
        let mut controls = self.read_controls(limiter, queries.collect(), now)?;
        controls.retain(|control| control.ends > now);
        Ok((controls, now))
    }

    /// Reads, for each subject and effect, the stored control of that kind. It may have ended.
    pub(super) fn read_controls(
        &self,
        limiter: &Listing,
        queries: Vec<(Digest, Effect)>,
        now: Micros,
    ) -> Result<Vec<control::Control>, Error> {
        let looks = queries.into_iter().map(|(subject, like)| Action::Look.of(subject, like, 0));
        self.inspector()?.carry_out(limiter, looks.collect(), now)
    }
}
