//! Accepting connections, and ending those that say nothing or grow old.

use std::future::pending;
use std::io::ErrorKind;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tower::Service;

use crate::log::log;
use crate::tls::Acceptor;

/// A connection has this long for its first request, and an HTTP request for its body.
pub const SILENCE: Duration = Duration::from_secs(10);

/// The same once there are no descriptors left.
const SILENCE_IN_A_SHORTAGE: Duration = Duration::from_millis(250);

/// For a first request that crosses the notice that its connection is closing.
const SILENT_GRACE: Duration = Duration::from_millis(100);

/// The pause after a failure to accept.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// After this, an idle gRPC connection is pinged and an idle HTTP one is closed.
const IDLE: Duration = Duration::from_secs(120);

/// Calls on one connection. A client queues the rest or opens another.
const MAX_STREAMS: u32 = 1024;

/// Envoy resets each call that times out. After a stall they are all read at once, and HTTP/2's
/// guard against floods of resets must not close the connection for that. This is more than fit
/// in a socket's buffers.
const MAX_UNSEEN_RESETS: usize = 100_000;

/// When a gRPC client is told to reconnect, so that new servers get their share of the calls.
#[derive(Clone, Copy)]
pub struct MaxAge {
    pub age: Duration,
    /// How long its open calls get then.
    pub grace: Duration,
}

/// What the connections of all ports share.
#[derive(Default)]
pub struct Connections {
    /// Each listener and each connection holds a receiver.
    stop: watch::Sender<()>,
    shortage: Arc<Notify>,
}

struct Port {
    protocol: Builder<TokioExecutor>,
    routes: Router,
    tls: Option<Acceptor>,
    max_age: Option<MaxAge>,
    shortage: Arc<Notify>,
}

impl Connections {
    pub fn serve_grpc(
        &self,
        listener: TcpListener,
        routes: Router,
        tls: Option<Acceptor>,
        max_age: MaxAge,
    ) {
        let mut protocol = Builder::new(TokioExecutor::new()).http2_only();
        protocol
            .http2()
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .keep_alive_interval(IDLE)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_UNSEEN_RESETS)
            // This one counts over a connection's whole life.
            .max_local_error_reset_streams(None);
        let shortage = self.shortage.clone();
        let port = Port { protocol, routes, tls, max_age: Some(max_age), shortage };
        tokio::spawn(Arc::new(port).accept(listener, self.stop.subscribe()));
    }

    pub fn serve_http(&self, listener: TcpListener, routes: Router) {
        let mut protocol = Builder::new(TokioExecutor::new()).http1_only();
        protocol.http1().timer(TokioTimer::new()).header_read_timeout(IDLE);
        let shortage = self.shortage.clone();
        let port = Port { protocol, routes, tls: None, max_age: None, shortage };
        tokio::spawn(Arc::new(port).accept(listener, self.stop.subscribe()));
    }

    /// Accepts no more, and returns when the open calls have ended.
    pub async fn close(self) {
        self.stop.send_replace(());
        self.stop.closed().await;
    }
}

impl Port {
    async fn accept(self: Arc<Self>, listener: TcpListener, mut stop: watch::Receiver<()>) {
        let mut logged_at = None::<Instant>;
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = stop.changed() => return,
            };
            match accepted {
                Ok((socket, _)) => _ = tokio::spawn(self.clone().serve(socket, stop.clone())),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
                        log(format!("cannot accept a connection: {error}"));
                        logged_at = Some(Instant::now());
                    }
                    self.shortage.notify_waiters();
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, mut stop: watch::Receiver<()>) {
        let _ = socket.set_nodelay(true);
        let has_asked = Arc::new(AtomicBool::new(false));
        let mut end = pin!(self.end(&has_asked, &mut stop));
        let Some(tls) = &self.tls else { return self.answer(socket, &has_asked, end).await };
        let stream = tokio::select! {
            stream = tls.accept(socket) => stream,
            _ = &mut end => None,
        };
        if let Some(stream) = stream {
            self.answer(stream, &has_asked, end).await;
        }
    }

    /// Waits until a connection should end, and returns how long its open calls get.
    async fn end(&self, has_asked: &AtomicBool, stop: &mut watch::Receiver<()>) -> Duration {
        let by_itself = async {
            let born = Instant::now();
            // Connections that were made together must not all end together.
            let jitter = 0.9 + fastrand::f64() / 5.0;
            let age = self.max_age.map_or(Duration::MAX, |it| it.age.mul_f64(jitter));
            sleep(SILENCE_IN_A_SHORTAGE).await;
            let silence = SILENCE.min(age).saturating_sub(born.elapsed());
            let _ = timeout(silence, self.shortage.notified()).await;
            match (has_asked.load(Relaxed), self.max_age) {
                (false, _) => SILENT_GRACE,
                (true, None) => pending().await,
                (true, Some(MaxAge { grace, .. })) => {
                    sleep(age.saturating_sub(born.elapsed())).await;
                    grace
                }
            }
        };
        tokio::select! {
            grace = by_itself => grace,
            _ = stop.changed() => if has_asked.load(Relaxed) { Duration::MAX } else { SILENT_GRACE },
        }
    }

    async fn answer(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        has_asked: &Arc<AtomicBool>,
        end: Pin<&mut impl Future<Output = Duration>>,
    ) {
        let (routes, has_asked) = (self.routes.clone(), has_asked.clone());
        let service = service_fn(move |request| {
            has_asked.store(true, Relaxed);
            routes.clone().call(request)
        });
        let mut connection = pin!(self.protocol.serve_connection(TokioIo::new(stream), service));
        let grace = tokio::select! {
            _ = &mut connection => return,
            grace = end => grace,
        };
        connection.as_mut().graceful_shutdown();
        let _ = timeout(grace, connection).await;
    }
}
