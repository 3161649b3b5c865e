//! Requires that a web integration's limits have a store. Under a server with several processes, a
//! limit with none would silently count in each process alone.

use crate::api::in_flight::handle::InFlight;
use crate::api::limiter::Limiter;
use crate::base::error::Error;

/// Fails for a limiter whose store was never chosen, since each worker would count alone.
pub fn require_store(limiter: &Limiter) -> Result<(), Error> {
    if limiter.has_store() {
        Ok(())
    } else {
        Err(no_store(&format!("the limiter for `{}`", limiter.rate())))
    }
}

/// [`require_store`] for an `InFlight`.
pub fn require_in_flight_store(in_flight: &InFlight) -> Result<(), Error> {
    match in_flight.store() {
        Some(_) => Ok(()),
        None => Err(no_store(&format!("the limit of {} in flight", in_flight.limit()))),
    }
}

fn no_store(limit: &str) -> Error {
    Error::Invalid(format!(
        "{limit} has no store, so each worker would count alone: give it a shared store such as \
         redis:// or shm://, or memory:// if that is what you want"
    ))
}
