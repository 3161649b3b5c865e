//! A layer that paces a client's requests.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use crate::api::pacer::{Call, Pacer, Ticket};
use crate::base::key::Key;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type CallHook = Arc<dyn Fn(Call, &Parts) -> Call + Send + Sync>;

/// Makes each request of a client wait for its [`Pacer`], and shows the pacer each response.
///
/// A [`Call`] in a request's extensions gives its priority, tenant, timeout and costs, which can
/// come from [`Pacer::estimate`]. Tokens are settled from the `usage` in a response that is not
/// compressed. A request that gets no ticket fails with an
/// [`AcquireError`](crate::pacer::AcquireError).
#[derive(Clone)]
pub struct PaceLayer {
    pacer: Pacer,
    hooks: Vec<CallHook>,
}

impl PaceLayer {
    /// Each request costs one of `requests`, under one key.
    pub fn new(pacer: Pacer) -> Self {
        Self { pacer, hooks: Vec::new() }
    }

    /// Gives each request its key.
    pub fn key<K: Key>(mut self, key: impl Fn(&Parts) -> K + Send + Sync + 'static) -> Self {
        self.hooks.push(Arc::new(move |call, head| call.key(key(head))));
        self
    }

    /// Gives each request its cost in the rate of this name.
    pub fn cost(
        mut self,
        name: &str,
        cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static,
    ) -> Self {
        let name = name.to_owned();
        self.hooks.push(Arc::new(move |call, head| call.cost(&name, cost(head))));
        self
    }
}

impl<S> Layer<S> for PaceLayer {
    type Service = Paced<S>;

    fn layer(&self, inner: S) -> Paced<S> {
        Paced { inner, layer: self.clone() }
    }
}

/// The service of a [`PaceLayer`].
#[derive(Clone)]
pub struct Paced<S> {
    inner: S,
    layer: PaceLayer,
}

/// Gives the ticket back unless the request is sent.
struct CancelOnDrop(Option<Ticket>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(ticket) = &mut self.0 {
            ticket.cancel();
        }
    }
}

impl<S, In, Out> Service<Request<In>> for Paced<S>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    In: Send + 'static,
{
    type Response = Response<PacedBody<Out>>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    /// The inner service is readied after the wait, so that waiting holds none of its capacity.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let call = head.extensions.remove().unwrap_or_default();
        let call = self.layer.hooks.iter().fold(call, |call, hook| hook(call, &head));
        let (turn, mut inner) = (self.layer.pacer.acquire_async(&call), self.inner.clone());
        Box::pin(async move {
            let mut unsent = CancelOnDrop(Some(turn.await?));
            poll_fn(|context| inner.poll_ready(context)).await.map_err(Into::into)?;
            let mut ticket = unsent.0.take();
            let response = inner.call(Request::from_parts(head, body)).await.map_err(Into::into)?;
            if let Some(ticket) = &mut ticket {
                ticket.observe(response.status().as_u16(), response.headers());
            }
            Ok(response.map(|body| PacedBody { body, ticket }))
        })
    }
}

pin_project! {
    /// A response's body, which holds the call's place in flight until it ends or is dropped.
    pub struct PacedBody<B> {
        #[pin]
        body: B,
        ticket: Option<Ticket>,
    }
}

impl<B: Body<Data: AsRef<[u8]>>> Body for PacedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(context));
        if let (Some(Ok(frame)), Some(ticket)) = (&frame, &mut *this.ticket)
            && let Some(data) = frame.data_ref()
        {
            ticket.read_body(data.as_ref());
        }
        if !matches!(frame, Some(Ok(_))) || this.body.is_end_stream() {
            *this.ticket = None;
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
