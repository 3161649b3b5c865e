//! The service that the layer makes, and its future.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{HeaderName, Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::reply::{Headers, misconfigured, refusal};
use super::{Policy, RateLimitLayer, peer_of};
use crate::http::require_store;
use crate::{Decision, Limiter, Pending};

static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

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
    fn check<In>(&mut self, request: Request<In>) -> Stage<S, In>
    where
        S: Service<Request<In>>,
    {
        let policy = &*self.layer.0;
        let (head, body) = request.into_parts();
        if policy.exempt.as_ref().is_some_and(|exempt| exempt(&head)) {
            let future = self.inner.call(Request::from_parts(head, body));
            return Stage::Serving { future, headers: None };
        }
        let chosen = policy.limiter_for.as_ref().and_then(|choose| choose(&head));
        if let Some(Err(error)) = chosen.as_ref().map(require_store) {
            return Stage::answered(misconfigured(&error.to_string()));
        }
        let limiter = chosen.as_ref().unwrap_or(&policy.limiter);

        let (own_key, client_key);
        let key = if let Some(key) = policy.key.as_ref().and_then(|key| key(&head)) {
            own_key = key;
            own_key.as_slice()
        } else {
            let peer = peer_of(&head);
            if peer.is_none() && !policy.proxies.trusts(None) {
                return Stage::answered(misconfigured(NO_PEER));
            }
            client_key = policy.proxies.client_key(peer, head.headers.get_all(&FORWARDED_FOR));
            client_key.as_str().as_bytes()
        };
        let cost = policy.cost.as_ref().map_or(1, |cost| cost(&head));

        if let Some(decision) = limiter.try_check(key, cost) {
            return Stage::decided(policy, limiter, decision, &mut self.inner, head, body);
        }
        // The instance that `poll_ready` readied is the one that must be called.
        let spare = self.inner.clone();
        let inner = std::mem::replace(&mut self.inner, spare);
        let held = Held { layer: self.layer.clone(), limiter: limiter.clone(), inner, head, body };
        Stage::Checking { decision: limiter.check_async(key, cost), held: Some(Box::new(held)) }
    }
}

/// A request that is waiting for the store.
struct Held<S, In> {
    layer: RateLimitLayer,
    limiter: Limiter,
    inner: S,
    head: Parts,
    body: In,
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
        Checking { decision: Pending<Decision>, held: Option<Box<Held<S, In>>> },
        Serving { #[pin] future: S::Future, headers: Option<Headers> },
        Answered { response: Option<Response<String>> },
    }
}

impl<S: Service<Request<In>>, In> Stage<S, In> {
    fn answered(response: Response<String>) -> Self {
        Self::Answered { response: Some(response) }
    }

    #[inline]
    fn decided(
        policy: &Policy,
        limiter: &Limiter,
        decision: Decision,
        inner: &mut S,
        head: Parts,
        body: In,
    ) -> Self {
        if !decision.allowed {
            return Self::answered(refusal(policy, limiter, &head, decision));
        }
        let headers = Some(Headers::of(policy, limiter, decision));
        Self::Serving { future: inner.call(Request::from_parts(head, body)), headers }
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
                Projected::Checking { decision, held } => {
                    let decision = ready!(Pin::new(decision).poll(context));
                    let Held { layer, limiter, mut inner, head, body } =
                        *held.take().expect(FINISHED);
                    stage.set(Stage::decided(&layer.0, &limiter, decision, &mut inner, head, body));
                }
                Projected::Serving { future, headers } => {
                    let mut response = ready!(future.poll(context))?;
                    if let Some(headers) = headers.take() {
                        headers.add_if_tightest(&mut response);
                    }
                    return Poll::Ready(Ok(response));
                }
                Projected::Answered { response } => {
                    return Poll::Ready(Ok(response.take().expect(FINISHED).map(Out::from)));
                }
            }
        }
    }
}
