//! From a request's head to what the service does with it. Nothing here knows the inner service or
//! the body, so a request is read in place and this is compiled once.

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{Response, StatusCode};

use super::counted::RecordedCharge;
use super::reply::{add_headers, misconfigured, refusal};
use super::request::is_preflight;
use super::{RateLimitLayer, Route};
use crate::api::http::{Bill, Charge, RequestKey, Routed, require_store};
use crate::api::limiter::Limiter;
use crate::api::reservation::Reservation;
use crate::base::future::Pending;
use crate::limit::decision::Decision;

const NO_PEER: &str = "the request has no peer address. With axum, enable tidegate's `axum` \
    feature and serve `into_make_service_with_connect_info::<SocketAddr>()`; with another server, \
    put the SocketAddr in the request's extensions; on a Unix socket, trust the proxy `unix`";

/// What to do with a request.
pub(super) enum NextStep {
    /// Pass it to the inner service. `None` if it was not checked.
    Serve(Option<Admitted>),
    Answer(Box<Response<String>>),
    /// Wait for the store, which gives the next step.
    Wait(Box<PendingCheck>),
}

/// The key of a request, in its extensions, for the inner service that takes its permit.
#[derive(Clone)]
pub(super) struct PermitKey(pub(super) RequestKey);

/// Marks a response in which that service refused a permit. Such a request costs no rate.
#[derive(Clone)]
pub(super) struct NotServed;

/// The limit that applies to a request.
struct AppliedLimit {
    layer: RateLimitLayer,
    /// The index of its route, or `None` for the layer's default.
    listed: Option<usize>,
    chosen: Option<Limiter>,
    others: Option<Box<OtherLimits>>,
}

/// The other limits on a request whose path can be read in several ways.
struct OtherLimits {
    /// The routes still to check, as in [`AppliedLimit::listed`]. The last is next.
    to_check: Vec<Option<usize>>,
    admitted: Option<Admitted>,
}

/// What it takes to finish the response to an admitted request.
pub(super) struct Admitted {
    limit: AppliedLimit,
    decision: Decision,
    refundable: Option<Box<(Reservation, Charge)>>,
}

/// A check that is waiting for the store.
pub(super) struct PendingCheck {
    limit: Option<AppliedLimit>,
    key: RequestKey,
    bill: Bill,
    store_call: StoreCall,
}

/// A cost that may be given back is reserved, so that it goes back to the window that was charged.
enum StoreCall {
    Check(Pending<Decision>),
    Reserve(Box<Pending<Reservation>>),
}

impl RateLimitLayer {
    pub(super) fn first_step(&self, head: &mut Parts) -> NextStep {
        let routed = match &self.0.peer {
            Some(peer) if self.0.only_passes_peer => {
                head.extensions.insert(SocketAddr::new(peer.address, 0));
                Routed::Exempt
            }
            _ => self.0.route_of(head),
        };
        let (listed, others) = match routed {
            Routed::Listed(index) => (Some(*index), None),
            Routed::Unlisted => (None, None),
            Routed::Exempt => return NextStep::Serve(None),
            Routed::Several(indexes) => {
                let mut to_check = Vec::from_iter(indexes.iter().rev().map(|it| it.copied()));
                (to_check.pop().flatten(), Some(Box::new(OtherLimits { to_check, admitted: None })))
            }
        };
        self.check(listed, others, head)
    }

    #[inline(always)]
    fn check(
        &self,
        listed: Option<usize>,
        others: Option<Box<OtherLimits>>,
        head: &mut Parts,
    ) -> NextStep {
        let config = &*self.0;
        let (route, default_route) = (config.route(listed), &config.default_route);
        let chosen = route.limiter_for.as_ref().and_then(|choose| choose(head));
        if let Some(Err(error)) = chosen.as_ref().map(require_store) {
            return NextStep::Answer(misconfigured(&error.to_string()).into());
        }
        // Only the default route can lack a limiter, and it is always checked last.
        let limiter = chosen.as_ref().or(route.limiter.as_ref());
        if limiter.is_none() && !config.takes_permits {
            return NextStep::Serve(others.and_then(|others| others.admitted));
        }

        let key = route.key.as_ref().or(default_route.key.as_ref()).and_then(|key| key(head));
        let Some(mut key) = key.or_else(|| config.client_key(head).map(RequestKey::Client)) else {
            return NextStep::Answer(misconfigured(NO_PEER).into());
        };
        if is_preflight(head) {
            key = key.for_preflight();
            if let Some(limiter) = limiter {
                key.register_with(limiter);
            }
        }
        // A request takes one permit, under the key of its most specific route.
        if config.takes_permits && others.as_ref().is_none_or(|it| it.admitted.is_none()) {
            head.extensions.insert(PermitKey(key.clone()));
        }
        let Some(limiter) = limiter else {
            return NextStep::Serve(others.and_then(|others| others.admitted));
        };
        #[cfg(feature = "axum")]
        if route.is_per_route {
            key = key.for_route(limiter, super::request::matched_route(head));
        }
        let cost = route.cost.as_ref().or(default_route.cost.as_ref()).map_or(1, |cost| cost(head));

        let earlier = RecordedCharge::find(&head.extensions, limiter, &key);
        let bill = Bill::new(cost, earlier);
        let may_refund = config.takes_permits || config.refund_if(listed).is_some();
        let at_once = || if may_refund { None } else { limiter.try_check(&key, bill.due()) };
        if let Some(decision) = bill.standing(limiter, earlier).or_else(at_once) {
            let limit = AppliedLimit { layer: self.clone(), listed, chosen, others };
            return limit.step_after(&key, bill, decision, None, head);
        }
        let store_call = if may_refund {
            StoreCall::Reserve(Box::new(limiter.reserve_async(&key, bill.due())))
        } else {
            StoreCall::Check(limiter.check_async(&key, bill.due()))
        };
        let limit = Some(AppliedLimit { layer: self.clone(), listed, chosen, others });
        NextStep::Wait(Box::new(PendingCheck { limit, key, bill, store_call }))
    }
}

impl AppliedLimit {
    #[inline]
    fn route(&self) -> &Route {
        self.layer.0.route(self.listed)
    }

    #[inline]
    fn limiter(&self) -> &Limiter {
        let default_route = || self.route().limiter.as_ref();
        self.chosen
            .as_ref()
            .or_else(default_route)
            .expect("a request that is checked has a limiter")
    }

    #[inline(always)]
    fn step_after(
        self,
        key: &RequestKey,
        bill: Bill,
        decision: Decision,
        reservation: Option<Reservation>,
        head: &mut Parts,
    ) -> NextStep {
        let charge = bill.settle(self.limiter(), decision);
        let decision = charge.decision;
        if !decision.allowed {
            let response = refusal(&self.layer.0, self.route(), self.limiter(), head, decision);
            return NextStep::Answer(response.into());
        }
        let refundable = reservation.map(|reservation| Box::new((reservation, charge)));
        let has_next = self.others.as_ref().is_some_and(|others| !others.to_check.is_empty());
        if self.layer.0.records_charges || has_next {
            RecordedCharge { key: key.clone(), charge }.record(&mut head.extensions);
        }
        if has_next {
            return Admitted { limit: self, decision, refundable }.check_next(head);
        }
        NextStep::Serve(Some(Admitted { limit: self, decision, refundable }))
    }
}

impl PendingCheck {
    pub(super) fn poll(&mut self, context: &mut Context<'_>, head: &mut Parts) -> Poll<NextStep> {
        let (decision, reservation) = match &mut self.store_call {
            StoreCall::Check(pending) => (ready!(Pin::new(pending).poll(context)), None),
            StoreCall::Reserve(pending) => {
                let reservation = ready!(Pin::new(&mut **pending).poll(context));
                (reservation.decision, Some(reservation))
            }
        };
        let limit = self.limit.take().expect("a question is answered once");
        Poll::Ready(limit.step_after(&self.key, self.bill, decision, reservation, head))
    }
}

impl Admitted {
    #[cold]
    #[inline(never)]
    fn check_next(mut self, head: &mut Parts) -> NextStep {
        let (layer, others) = (self.limit.layer.clone(), self.limit.others.as_mut());
        let mut to_check = others.map(|it| std::mem::take(&mut it.to_check)).unwrap_or_default();
        let listed = to_check.pop().flatten();
        layer.check(listed, Some(Box::new(OtherLimits { to_check, admitted: Some(self) })), head)
    }

    /// `response` is `None` after an error of the inner service.
    #[inline]
    pub(super) fn finish<B>(&mut self, mut response: Option<&mut Response<B>>) {
        let refundable = response.as_deref_mut().filter(|_| self.refundable.is_some());
        let is_served =
            refundable.and_then(|it| it.extensions_mut().remove::<NotServed>()).is_none();
        let status = response.as_ref().map_or(StatusCode::INTERNAL_SERVER_ERROR, |it| it.status());
        let mut next = Some(self);
        while let Some(admitted) = next {
            if admitted.refundable.is_some() {
                admitted.refund_if_free(is_served.then_some(status));
            }
            let Self { limit, decision, .. } = admitted;
            if is_served && let Some(response) = response.as_deref_mut() {
                add_headers(&limit.layer.0, limit.route(), limit.limiter(), decision, response);
            }
            next = limit.others.as_mut().and_then(|others| others.admitted.as_mut());
        }
    }

    /// A request that was not served has no status, and is free.
    fn refund_if_free(&mut self, status: Option<StatusCode>) {
        let Some((reservation, charge)) = self.refundable.take().map(|boxed| *boxed) else {
            return;
        };
        let refund_if = self.limit.layer.0.refund_if(self.limit.listed);
        if status.is_none_or(|status| refund_if.is_some_and(|is_free| is_free(status))) {
            self.decision = charge.after_refund(reservation.settle(0));
        }
    }
}
