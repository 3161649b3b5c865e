//! A client's counts under [prefixes](crate::base::key_prefix), as `per_route` makes them, and how
//! `usage` and `reset` of its key reach them.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::async_verbs::unconfirmed;
use super::limiter::{Limiter, intern};
use crate::base::error::Error;
use crate::base::key::Key;
use crate::base::key_prefix::{route_of, split_prefix};
use crate::base::log::warn;
use crate::base::text::quoted;
use crate::limit::control::{Action, Control, Effect, LONGEST_CONTROL};
use crate::limit::rate::DAY;
use crate::local::outcome::Intent;
use crate::store::inspect::Status;
use crate::store::task;

impl Limiter {
    /// Records a key's prefix as a control, so that `usage` and `reset` can find the counts under
    /// it. The record outlasts any count made now. It never waits.
    #[inline]
    pub(super) fn list_prefix_of(&self, key: &[u8]) {
        let Some((prefix, _)) = split_prefix(key) else { return };
        let controls = &self.shared().controls;
        // A sliding window's count lasts for two windows. The record is renewed once a day.
        let length =
            (2 * self.tables()[self.tables().len() - 1].window() + 2 * DAY).min(LONGEST_CONTROL);
        let ends = controls.side().clock.coarse() + length;
        if controls.prefix_listed_until(prefix) + DAY < ends {
            self.record_prefix(prefix, ends);
        }
    }

    #[cold]
    fn record_prefix(&self, prefix: &[u8], ends: u64) {
        static WARNED: AtomicBool = AtomicBool::new(false);
        // The empty prefix tells an `Admin` that there are others to read.
        let list = |prefix: &[u8]| {
            let order = Action::Extend.on(Control::prefix(prefix.into(), ends));
            self.shared().controls.apply(&order)?;
            self.shared().store.share_control(order);
            Ok::<_, String>(())
        };
        let has_marker = self.shared().controls.prefix_listed_until(b"") + DAY >= ends;
        let listed = if has_marker { list(prefix) } else { list(b"").and_then(|()| list(prefix)) };
        if let Err(cause) = listed
            && !WARNED.swap(true, Relaxed)
        {
            let route = quoted(route_of(prefix).unwrap_or_default());
            warn(&format!("reset and usage of a client do not reach the route {route}: {cause}"));
        }
    }

    fn prefixed_keys(&self, key: &[u8]) -> Vec<Vec<u8>> {
        prefixed_keys(&self.shared().controls.prefixes(), key)
    }

    /// Starts to reset each of a client's prefixed counts. The future ends when all have.
    pub(super) fn reset_prefixed(
        &self,
        key: &[u8],
        deadline: Instant,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let start = |key: Vec<u8>| {
            let store = self.shared().store.clone();
            task::start(async move { store.reset_async(&key, deadline).await }, unconfirmed)
        };
        let resets: Vec<_> = self.prefixed_keys(key).into_iter().map(start).collect();
        async move {
            for reset in resets {
                reset.await?;
            }
            Ok(())
        }
    }

    /// For each rate, the status with the least left among a client's own count and its routes'.
    pub(super) async fn usage_by(
        &self,
        key: &[u8],
        deadline: Instant,
    ) -> Result<Vec<Status>, Error> {
        let request = self.request(key, 1, Intent::Peek);
        let start = |key: Vec<u8>| {
            let (limiter, route) = (self.clone(), intern(route_of(&key)?));
            let read = async move {
                let request = limiter.request(&key, 1, Intent::Peek);
                let statuses = limiter.shared().store.usage(&request, deadline).await?;
                Ok((statuses, request.blocked_for))
            };
            Some((route, task::start(read, unconfirmed)))
        };
        let routes: Vec<_> = self.prefixed_keys(key).into_iter().filter_map(start).collect();
        let own = self.shared().store.usage(&request, deadline).await?;
        let mut statuses: Vec<_> = own.iter().map(|it| it.with_controls_of(&request)).collect();
        let client_blocked_for = Duration::from_micros(request.blocked_for);
        for (route, read) in routes {
            let (of_route, blocked_for) = read.await?;
            let of_route = of_route.iter().map(|status| status.blocked(blocked_for));
            keep_tightest(&mut statuses, client_blocked_for, route, of_route);
        }
        Ok(statuses)
    }

    /// [`usage`](Self::usage) as this node knows it. It never waits or fails. On Redis it lacks what
    /// other nodes have admitted since this one last heard of the key.
    ///
    /// ```
    /// let api = tidegate::Limiter::new("1000/day")?;
    /// assert!(api.check("acme", 800).allowed);
    /// assert_eq!(api.known_usage("acme")[0].used, 800);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn known_usage(&self, key: impl Key) -> Vec<Status> {
        key.with_bytes(|key| {
            let mut statuses = self.known_statuses(key);
            let client_blocked_for = statuses[0].blocked_for;
            for key in self.prefixed_keys(key) {
                if let Some(route) = route_of(&key) {
                    keep_tightest(
                        &mut statuses,
                        client_blocked_for,
                        intern(route),
                        self.known_statuses(&key),
                    );
                }
            }
            statuses
        })
    }

    fn known_statuses(&self, key: &[u8]) -> Vec<Status> {
        let request = self.request(key, 1, Intent::Peek);
        let statuses = self.tables().iter().enumerate().map(|(number, table)| {
            let (rule, state) = table.view_known(key, request.own(number));
            Status::of(table.rate_under(request.own(number)), table.algorithm, &rule, state)
        });
        statuses.map(|status| status.with_controls_of(&request)).collect()
    }
}

/// A client's key under each prefix that these controls list.
pub(super) fn prefixed_keys(controls: &[Control], key: &[u8]) -> Vec<Vec<u8>> {
    let prefixed = |control: &Control| match &control.effect {
        Effect::Prefix(prefix) if !prefix.is_empty() => Some([prefix, key].concat()),
        _ => None,
    };
    controls.iter().filter_map(prefixed).collect()
}

/// Replaces each of a client's statuses with the route's, if the route is banned or has less left.
/// A block of the client applies to every route alike, so it is left out of the comparison.
pub(super) fn keep_tightest(
    statuses: &mut [Status],
    client_blocked_for: Duration,
    route: &'static str,
    of_route: impl IntoIterator<Item = Status>,
) {
    let tightness = |status: &Status| {
        let ban = status.blocked_for.saturating_sub(client_blocked_for);
        (ban, (status.used > 0).then_some((Reverse(status.remaining), status.retry_after)))
    };
    for (status, other) in statuses.iter_mut().zip(of_route) {
        if tightness(&other) > tightness(status) {
            *status = Status { route: Some(route), ..other };
        }
    }
}
