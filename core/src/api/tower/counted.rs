//! What a request has been charged, so that stacked layers do not count it twice.

use http::Extensions;

use crate::api::http::{Charge, RequestKey};
use crate::api::limiter::Limiter;

/// An admission. It travels in the request's extensions.
#[derive(Clone)]
pub(super) struct RecordedCharge {
    pub(super) key: RequestKey,
    /// The response future of the layer that made it keeps the limiter alive.
    pub(super) charge: Charge,
}

#[derive(Clone)]
struct Admissions {
    first: RecordedCharge,
    later: Vec<RecordedCharge>,
}

impl RecordedCharge {
    /// The latest admission of this request to a limiter's counts under a key.
    #[inline]
    pub(super) fn find<'r>(
        request: &'r Extensions,
        limiter: &Limiter,
        key: &RequestKey,
    ) -> Option<&'r Charge> {
        let Admissions { first, later } = request.get()?;
        let mut latest_first = later.iter().rev().chain([first]);
        let found = latest_first.find(|it| it.charge.is_to(limiter) && it.key == *key);
        found.map(|counted| &counted.charge)
    }

    #[inline]
    pub(super) fn record(self, request: &mut Extensions) {
        match request.get_mut::<Admissions>() {
            Some(admissions) => admissions.later.push(self),
            None => {
                request.insert(Admissions { first: self, later: Vec::new() });
            }
        }
    }
}
