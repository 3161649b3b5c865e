//! A limit on the requests that a key has in flight.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::admission::{NotServed, PermitKey};
use super::reply::{misconfigured, permit_refusal};
use super::route::Hook;
use super::{RateLimit, RateLimitLayer};
use crate::api::http::{refusal_of, require_in_flight_store};
use crate::api::in_flight::handle::InFlight;
use crate::api::in_flight::permit::Permit;
use crate::base::error::Error;
use crate::base::future::Pending;

/// A [`RateLimitLayer`] that also takes a permit for each request that it admits, and holds it until
/// the response's body ends or the client goes. [`RateLimitLayer::in_flight`] makes it.
#[derive(Clone)]
#[must_use]
pub struct InFlightLayer {
    pub(super) rates: RateLimitLayer,
    in_flight: InFlight,
    in_flight_for: Hook<Option<InFlight>>,
}

impl RateLimitLayer {
    /// Also limits how many requests each key has in flight. One that is refused a permit costs no
    /// rate. Set the other options first.
    ///
    /// ```
    /// # use tidegate::{InFlight, Limiter, tower::RateLimitLayer};
    /// let limiter = Limiter::builder("100/minute").store("memory://").build()?;
    /// let streams = InFlight::builder(2).store("memory://").build()?;
    /// let layer = RateLimitLayer::new(limiter)?.in_flight(streams)?;
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn in_flight(self, in_flight: InFlight) -> Result<InFlightLayer, Error> {
        require_in_flight_store(&in_flight)?;
        let rates = self.with(|config| config.takes_permits = true);
        Ok(InFlightLayer { rates, in_flight, in_flight_for: None })
    }
}

impl InFlightLayer {
    /// Chooses another `InFlight` for a request, such as a customer's own from
    /// [`with_limit`](InFlight::with_limit). `None` keeps the layer's.
    pub fn in_flight_for(
        self,
        choose: impl Fn(&Parts) -> Option<InFlight> + Send + Sync + 'static,
    ) -> Self {
        Self { in_flight_for: Some(Arc::new(choose)), ..self }
    }
}

impl<S> tower_layer::Layer<S> for InFlightLayer {
    type Service = RateLimit<Holding<S>>;

    fn layer(&self, inner: S) -> Self::Service {
        self.rates.layer(Holding { inner, layer: Arc::new(self.clone()) })
    }
}

impl fmt::Debug for InFlightLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlightLayer")
            .field("rates", &self.rates)
            .field("in_flight", &self.in_flight)
            .finish_non_exhaustive()
    }
}

/// The part of an [`InFlightLayer`]'s service that takes the permit.
#[derive(Clone, Debug)]
pub struct Holding<S> {
    inner: S,
    layer: Arc<InFlightLayer>,
}

impl<S, In, Out> Service<Request<In>> for Holding<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    Out: From<String>,
{
    type Response = Response<HoldingBody<Out>>;
    type Error = S::Error;
    type Future = HoldingFuture<S, In>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let Some(PermitKey(key)) = request.extensions_mut().remove() else {
            let serving = Some(self.inner.call(request));
            return HoldingFuture { pending: None, serving, permit: None };
        };
        let (head, body) = request.into_parts();
        let chosen = self.layer.in_flight_for.as_ref().and_then(|choose| choose(&head));
        let checked = chosen.as_ref().map_or(Ok(()), require_in_flight_store);
        let in_flight = chosen.unwrap_or_else(|| self.layer.in_flight.clone());
        let permit = checked.map(|()| in_flight.acquire_async(&key, Duration::ZERO));
        // The instance that `poll_ready` readied is the one that must be called.
        let spare = self.clone();
        let service = std::mem::replace(self, spare);
        let pending = Some(Box::new(PendingPermit { permit, in_flight, service, head, body }));
        HoldingFuture { pending, serving: None, permit: None }
    }
}

/// A request that is waiting for its permit.
struct PendingPermit<S, In> {
    permit: Result<Pending<Permit>, Error>,
    in_flight: InFlight,
    service: Holding<S>,
    head: Parts,
    body: In,
}

pin_project! {
    /// The response of a [`Holding`] service.
    pub struct HoldingFuture<S, In> where S: Service<Request<In>> {
        pending: Option<Box<PendingPermit<S, In>>>,
        #[pin]
        serving: Option<S::Future>,
        permit: Option<Permit>,
    }
}

impl<S, In, Out> Future for HoldingFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
    Out: From<String>,
{
    type Output = Result<Response<HoldingBody<Out>>, S::Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        const FINISHED: &str = "a response future was polled after it finished";
        let answer = |mut response: Response<String>| {
            response.extensions_mut().insert(NotServed);
            Poll::Ready(Ok(response.map(HoldingBody::from)))
        };
        let mut this = self.project();
        if let Some(pending) = this.pending {
            let permit = match &mut pending.permit {
                Ok(permit) => ready!(Pin::new(permit).poll(context)),
                Err(error) => return answer(misconfigured(&error.to_string())),
            };
            let PendingPermit { in_flight, mut service, head, body, .. } =
                *this.pending.take().expect(FINISHED);
            if let Some((decision, text)) = refusal_of(&in_flight, &permit) {
                return answer(permit_refusal(&service.layer.rates.0, &head, &decision, &text));
            }
            *this.permit = Some(permit);
            this.serving.set(Some(service.inner.call(Request::from_parts(head, body))));
        }
        let result = ready!(this.serving.as_pin_mut().expect(FINISHED).poll(context));
        let permit = this.permit.take();
        Poll::Ready(result.map(|response| response.map(|body| HoldingBody { body, permit })))
    }
}

pin_project! {
    /// A response's body, which holds the request's permit until it ends or is dropped.
    pub struct HoldingBody<B> {
        #[pin]
        body: B,
        permit: Option<Permit>,
    }
}

impl<B: From<String>> From<String> for HoldingBody<B> {
    fn from(text: String) -> Self {
        Self { body: text.into(), permit: None }
    }
}

impl<B: Body> Body for HoldingBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(context));
        // Before the client has the end, so that its next request finds the permit free.
        if !matches!(frame, Some(Ok(_))) || this.body.is_end_stream() {
            *this.permit = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
