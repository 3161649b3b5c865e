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
        let listed = match routed {
            Routed::Listed(place) => Some(*place),
            Routed::Unlisted => None,
            Routed::Exempt => return Stage::unchecked(&mut self.inner, head, body),
        };
        let (route, own) = (policy.route(listed), &policy.own);
        let chosen = route.limiter_for.as_ref().and_then(|choose| choose(&head));
        if let Some(Err(error)) = chosen.as_ref().map(require_store) {
            return Stage::answered(misconfigured(&error.to_string()));
        }
        let limiter = chosen.as_ref().or(route.limiter.as_ref());
        if limiter.is_none() && !policy.names_holders {
            return Stage::unchecked(&mut self.inner, head, body);
        }

        let key = route.key.as_ref().or(own.key.as_ref()).and_then(|key| key(&head));
        let Some(mut key) = key.or_else(|| policy.client_key(&head).map(RequestKey::Client)) else {
            return Stage::answered(misconfigured(NO_PEER));
        };
        if is_preflight(&head) {
            key = key.for_preflight();
            if let Some(limiter) = limiter {
                key.register_with(limiter);
            }
        }
        if policy.names_holders {
            head.extensions.insert(Holder(key.clone()));
        }
        let Some(limiter) = limiter else { return Stage::unchecked(&mut self.inner, head, body) };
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
            let limit = Limit { layer: self.layer.clone(), listed, chosen };
            return Stage::after(limit, key, bill, (decision, None), &mut self.inner, (head, body));
        }
        let question = match may_refund {
            true => Question::Reserve(Box::new(limiter.reserve_async(&key, bill.due()))),
            false => Question::Check(limiter.check_async(&key, bill.due())),
        };
        // The instance that `poll_ready` readied is the one that must be called.
        let spare = self.inner.clone();
        let inner = std::mem::replace(&mut self.inner, spare);
        let limit = Limit { layer: self.layer.clone(), listed, chosen };
        let held = Held { limit, key, bill, inner, request: (head, body) };
        Stage::Checking { question, held: Some(Box::new(held)) }
    }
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
        let limiter = self.limit.limiter();
        if let Some((reservation, charge)) = self.refundable.take().map(|boxed| *boxed) {
            let is_not_served = |it: &mut Response<B>| it.extensions_mut().remove::<NotServed>();
            if response.as_deref_mut().and_then(is_not_served).is_some() {
                let _ = charge.after_refund(reservation.settle(0));
                return;
            }
            let status =
                response.as_ref().map_or(StatusCode::INTERNAL_SERVER_ERROR, |it| it.status());
            if self
                .limit
                .layer
                .0
                .refund_if(self.limit.listed)
                .is_some_and(|is_free| is_free(status))
            {
                self.decision = charge.after_refund(reservation.settle(0));
            }
        }
        if let Some(response) = response {
            add_headers(self.limit.options(), limiter, &self.decision, response);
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

impl<S: Service<Request<In>>, In> Stage<S, In> {
    fn answered(response: Response<String>) -> Self {
        Self::Answered { response: Some(Box::new(response)) }
    }

    #[inline]
    fn unchecked(inner: &mut S, head: Parts, body: In) -> Self {
        Self::Serving { future: inner.call(Request::from_parts(head, body)), admitted: None }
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
        if limit.layer.0.records_charges {
            Counted { key, charge }.record(&mut head.extensions);
        }
        Self::Serving {
            future: inner.call(Request::from_parts(head, body)),
            admitted: Some(Admitted { limit, decision, refundable }),
        }
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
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
