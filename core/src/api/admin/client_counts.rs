//! Finding all of a client's counts: its own, and those of its routes and preflights.

use super::naming::Client;
use super::store::Admin;
use crate::api::client_counts::prefixed_keys;
use crate::base::error::Error;
use crate::limit::control::{Action, Control};
use crate::store::inspect::{Listing, Target};

impl Admin {
    /// Calls `work` with all of a client's counts, its own first. A digest names only one count.
    pub(super) fn with_counts<T>(
        &self,
        limiter: &Listing,
        client: impl Client,
        work: impl FnOnce(&[Target]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.with_client(limiter, client, |limiter, own| {
            let keys = match own.key {
                Some(key) => prefixed_keys(&self.prefixes(limiter)?, key),
                None => Vec::new(),
            };
            let subject_of = self.inspector()?.subjects(limiter)?;
            let of_routes =
                keys.iter().map(|key| Target { subject: subject_of(key), key: Some(key) });
            let targets = Vec::from_iter([own].into_iter().chain(of_routes));
            work(&targets)
        })
    }

    /// The limiter's controls in force, if any of them records a prefix, and otherwise none. Most
    /// limiters have no prefix, and their bans then need not be read.
    pub(super) fn prefixes(&self, limiter: &Listing) -> Result<Vec<Control>, Error> {
        let (inspector, now) = (self.inspector()?, self.inspector()?.now()?);
        let look = Action::Look.on(Control::prefix(Vec::new(), 0));
        if inspector.carry_out(limiter, vec![look], now)?.iter().all(|it| it.ends <= now) {
            return Ok(Vec::new());
        }
        let mut controls = inspector.controls(limiter)?;
        controls.retain(|control| control.ends > now);
        Ok(controls)
    }
}
