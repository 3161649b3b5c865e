//! The service that the layer makes, and its future.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::RateLimitLayer;
use super::admission::{Admitted, NextStep, PendingCheck};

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

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let stage = match self.layer.first_step(&mut head) {
            NextStep::Serve(admitted) => {
                let future = self.inner.call(Request::from_parts(head, body));
                ResponseStage::Serving { future, admitted }
            }
            NextStep::Answer(response) => ResponseStage::Answered { response: Some(response) },
            NextStep::Wait(pending) => {
                // The instance that `poll_ready` readied is the one that must be called.
                let spare = self.inner.clone();
                let inner = std::mem::replace(&mut self.inner, spare);
                ResponseStage::Checking {
                    pending,
                    held: Some(Box::new(HeldRequest { inner, head, body })),
                }
            }
        };
        ResponseFuture { stage }
    }
}

/// A request that is waiting for the store.
struct HeldRequest<S, In> {
    inner: S,
    head: Parts,
    body: In,
}

pin_project! {
    /// The response of a [`RateLimit`] service.
    pub struct ResponseFuture<S, In> where S: Service<Request<In>> {
        #[pin]
        stage: ResponseStage<S, In>,
    }
}

pin_project! {
    #[project = Projected]
    enum ResponseStage<S, In> where S: Service<Request<In>> {
        Checking { pending: Box<PendingCheck>, held: Option<Box<HeldRequest<S, In>>> },
        Serving { #[pin] future: S::Future, admitted: Option<Admitted> },
        Answered { response: Option<Box<Response<String>>> },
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
                Projected::Checking { pending, held } => {
                    let head = &mut held.as_mut().expect(FINISHED).head;
                    match ready!(pending.poll(context, head)) {
                        NextStep::Serve(admitted) => {
                            let HeldRequest { mut inner, head, body } =
                                *held.take().expect(FINISHED);
                            let future = inner.call(Request::from_parts(head, body));
                            stage.set(ResponseStage::Serving { future, admitted });
                        }
                        NextStep::Answer(response) => {
                            return Poll::Ready(Ok(response.map(Out::from)));
                        }
                        NextStep::Wait(next) => *pending = next,
                    }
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
