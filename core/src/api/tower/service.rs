//! The service that the layer makes, and its future.

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{Request, Response, StatusCode};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::counted::Counted;
use super::reply::{add_headers, misconfigured, refusal};
use super::request::is_preflight;
use super::{Policy, RateLimitLayer, Route};
use crate::api::http::{Bill, Charge, RequestKey, Routed, require_store};
use crate::api::limiter::Limiter;
use crate::api::reservation::Reservation;
use crate::base::future::Pending;
use crate::limit::decision::Decision;

const NO_PEER: &str = "the request has no peer address. With axum, enable tidegate's `axum` \
    feature and serve `into_make_service_with_connect_info::<SocketAddr>()`; with another server, \
    put the SocketAddr in the request's extensions; on a Unix socket, trust the proxy `unix`";

/// A service behind a [`RateLimitLayer`].
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) layer: RateLimitLayer,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    Out: From<String>,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        ResponseFuture { stage: self.check(request) }
    }
}

impl<S: Clone> RateLimit<S> {
    #[inline]
    fn check<In>(&mut self, request: Request<In>) -> Stage<S, In>
    where
        S: Service<Request<In>>,
    {
        let policy = &*self.layer.0;
        let (mut head, body) = request.into_parts();
        let routed = match &policy.peer {
            Some(peer) if policy.only_passes_peer => {
                head.extensions.insert(SocketAddr::new(peer.address, 0));
                Routed::Exempt
            }
            _ => policy.route_of(&head),
        };
        let (listed, others) = match routed {
            Routed::Listed(place) => (Some(*place), None),
            Routed::Unlisted => (None, None),
            Routed::Exempt => return Stage::serve(&mut self.inner, (head, body), None),
            Routed::Several(places) => {
                let mut to_check = Vec::from_iter(places.iter().rev().map(|it| it.copied()));
                (to_check.pop().flatten(), Some(Box::new(Others { to_check, admitted: None })))
            }
        };
        Stage::check(&self.layer, listed, others, &mut self.inner, (head, body))
    }
}

/// The other limits on a request whose path can be read in several ways.
struct Others {
    /// Places among the layer's routes, the next one last.
    to_check: Vec<Option<usize>>,
    admitted: Option<Admitted>,
}

/// The key of a request, in its extensions, for the inner service that takes its permit.
#[derive(Clone)]
pub(super) struct Holder(pub(super) RequestKey);

/// In the extensions of that service's own answers, which cost no rate.
#[derive(Clone)]
pub(super) struct NotServed;

/// The limit that applies to a request.
struct Limit {
    layer: RateLimitLayer,
    listed: Option<usize>,
    chosen: Option<Limiter>,
    others: Option<Box<Others>>,
}

impl Limit {
    #[inline]
    fn options(&self) -> (&Policy, &Route) {
        (&self.layer.0, self.layer.0.route(self.listed))
    }

    #[inline]
    fn limiter(&self) -> &Limiter {
        let own = || self.options().1.limiter.as_ref();
        self.chosen.as_ref().or_else(own).expect("a request that is checked has a limiter")
    }
}

/// What it takes to finish the response to an admitted request.
struct Admitted {
    limit: Limit,
    decision: Decision,
    refundable: Option<Box<(Reservation, Charge)>>,
}

impl Admitted {
    #[inline]
    fn finish<B>(&mut self, mut response: Option<&mut Response<B>>) {
        let not_served = response.as_deref_mut().filter(|_| self.refundable.is_some());
        let is_served =
            not_served.and_then(|it| it.extensions_mut().remove::<NotServed>()).is_none();
        let mut next = Some(self);
        while let Some(admitted) = next {
            admitted.conclude(response.as_deref_mut(), is_served);
            next = admitted.limit.others.as_mut().and_then(|others| others.admitted.as_mut());
        }
    }

    #[inline]
    fn conclude<B>(&mut self, response: Option<&mut Response<B>>, is_served: bool) {
        if let Some((reservation, charge)) = self.refundable.take().map(|boxed| *boxed) {
            let status =
                response.as_ref().map_or(StatusCode::INTERNAL_SERVER_ERROR, |it| it.status());
            let refund_if = self.limit.layer.0.refund_if(self.limit.listed);
            if !is_served || refund_if.is_some_and(|is_free| is_free(status)) {
                self.decision = charge.after_refund(reservation.settle(0));
            }
        }
        if let Some(response) = response.filter(|_| is_served) {
            add_headers(self.limit.options(), self.limit.limiter(), &self.decision, response);
        }
    }
}

/// A cost that may be given back is reserved, so that it goes back to the window that was charged.
enum Question {
    Check(Pending<Decision>),
    Reserve(Box<Pending<Reservation>>),
}

type Answer = (Decision, Option<Box<Reservation>>);

impl Question {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Answer> {
        match self {
            Self::Check(pending) => Pin::new(pending).poll(context).map(|it| (it, None)),
            Self::Reserve(pending) => {
                Pin::new(&mut **pending).poll(context).map(|it| (it.decision, Some(Box::new(it))))
            }
        }
    }
}

/// A request that is waiting for the store.
struct Held<S, In> {
    limit: Limit,
    key: RequestKey,
    bill: Bill,
    inner: S,
    request: (Parts, In),
}

pin_project! {
    /// The response of a [`RateLimit`] service.
    pub struct ResponseFuture<S, In> where S: Service<Request<In>> {
        #[pin]
        stage: Stage<S, In>,
    }
}

pin_project! {
    #[project = Projected]
    enum Stage<S, In> where S: Service<Request<In>> {
        Checking { question: Question, held: Option<Box<Held<S, In>>> },
        Serving { #[pin] future: S::Future, admitted: Option<Admitted> },
        Answered { response: Option<Box<Response<String>>> },
    }
}

impl<S: Service<Request<In>> + Clone, In> Stage<S, In> {
    fn answered(response: Response<String>) -> Self {
        Self::Answered { response: Some(Box::new(response)) }
    }

    #[inline]
    fn serve(inner: &mut S, (head, body): (Parts, In), admitted: Option<Admitted>) -> Self {
        Self::Serving { future: inner.call(Request::from_parts(head, body)), admitted }
    }

    /// Checks the request against the route at this place, or else the layer's own limit.
    #[inline]
    fn check(
        layer: &RateLimitLayer,
        listed: Option<usize>,
        others: Option<Box<Others>>,
        inner: &mut S,
        (mut head, body): (Parts, In),
    ) -> Self {
        let policy = &*layer.0;
        let (route, own) = (policy.route(listed), &policy.own);
        let chosen = route.limiter_for.as_ref().and_then(|choose| choose(&head));
        if let Some(Err(error)) = chosen.as_ref().map(require_store) {
            return Self::answered(misconfigured(&error.to_string()));
        }
        let limiter = chosen.as_ref().or(route.limiter.as_ref());
        if limiter.is_none() && !policy.names_holders {
            return Self::serve(inner, (head, body), others.and_then(|others| others.admitted));
        }

        let key = route.key.as_ref().or(own.key.as_ref()).and_then(|key| key(&head));
        let Some(mut key) = key.or_else(|| policy.client_key(&head).map(RequestKey::Client)) else {
            return Self::answered(misconfigured(NO_PEER));
        };
        if is_preflight(&head) {
            key = key.for_preflight();
            if let Some(limiter) = limiter {
                key.register_with(limiter);
            }
        }
        // A request takes one permit, under the key of its most specific route.
        if policy.names_holders && others.as_ref().is_none_or(|it| it.admitted.is_none()) {
            head.extensions.insert(Holder(key.clone()));
        }
        // Only the layer's own limit can lack a limiter, and it comes last.
        let Some(limiter) = limiter else {
            return Self::serve(inner, (head, body), others.and_then(|others| others.admitted));
        };
        #[cfg(feature = "axum")]
        if route.is_per_route {
            key = key.for_route(limiter, super::request::matched_route(&head));
        }
        let cost = route.cost.as_ref().or(own.cost.as_ref()).map_or(1, |cost| cost(&head));

        let earlier = Counted::find(&head.extensions, limiter, &key);
        let bill = Bill::new(cost, earlier);
        let may_refund = policy.names_holders || policy.refund_if(listed).is_some();
        let at_once = || if may_refund { None } else { limiter.try_check(&key, bill.due()) };
        if let Some(decision) = bill.standing(limiter, earlier).or_else(at_once) {
            let limit = Limit { layer: layer.clone(), listed, chosen, others };
            return Self::after(limit, key, bill, (decision, None), inner, (head, body));
        }
        let question = match may_refund {
            true => Question::Reserve(Box::new(limiter.reserve_async(&key, bill.due()))),
            false => Question::Check(limiter.check_async(&key, bill.due())),
        };
        // The instance that `poll_ready` readied is the one that must be called.
        let spare = inner.clone();
        let inner = std::mem::replace(inner, spare);
        let limit = Limit { layer: layer.clone(), listed, chosen, others };
        let held = Held { limit, key, bill, inner, request: (head, body) };
        Self::Checking { question, held: Some(Box::new(held)) }
    }

    #[inline]
    fn after(
        limit: Limit,
        key: RequestKey,
        bill: Bill,
        (decision, reservation): Answer,
        inner: &mut S,
        (mut head, body): (Parts, In),
    ) -> Self {
        let charge = bill.settle(limit.limiter(), decision);
        let decision = charge.decision;
        if !decision.allowed {
            return Self::answered(refusal(limit.options(), limit.limiter(), &head, decision));
        }
        let refundable = reservation.map(|reservation| Box::new((*reservation, charge)));
        let has_next = limit.others.as_ref().is_some_and(|others| !others.to_check.is_empty());
        if limit.layer.0.records_charges || has_next {
            Counted { key, charge }.record(&mut head.extensions);
        }
        let admitted = Admitted { limit, decision, refundable };
        match has_next {
            true => Self::check_next(admitted, inner, (head, body)),
            false => Self::serve(inner, (head, body), Some(admitted)),
        }
    }

    #[cold]
    #[inline(never)]
    fn check_next(mut admitted: Admitted, inner: &mut S, request: (Parts, In)) -> Self {
        let (layer, others) = (admitted.limit.layer.clone(), admitted.limit.others.as_mut());
        let mut to_check = others.map(|it| std::mem::take(&mut it.to_check)).unwrap_or_default();
        let listed = to_check.pop().flatten();
        let others = Box::new(Others { to_check, admitted: Some(admitted) });
        Self::check(&layer, listed, Some(others), inner, request)
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    Out: From<String>,
{
    type Output = Result<Response<Out>, S::Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        const FINISHED: &str = "a response future was polled after it finished";
        let mut stage = self.project().stage;
        loop {
            match stage.as_mut().project() {
                Projected::Checking { question, held } => {
                    let answer = ready!(question.poll(context));
                    let Held { limit, key, bill, mut inner, request } =
                        *held.take().expect(FINISHED);
                    stage.set(Stage::after(limit, key, bill, answer, &mut inner, request));
                }
                Projected::Serving { future, admitted } => {
                    let mut polled = future.poll(context);
                    if let (Poll::Ready(result), Some(admitted)) = (&mut polled, admitted) {
                        admitted.finish(result.as_mut().ok());
                    }
                    return polled;
                }
                Projected::Answered { response } => {
                    return Poll::Ready(Ok(response.take().expect(FINISHED).map(Out::from)));
                }
            }
        }
    }
}
