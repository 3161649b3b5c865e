//! Getting the rules from a control plane, by state-of-the-world xDS on the aggregated stream.

use std::error::Error;
use std::time::Duration;

use axum::http::{HeaderMap, Uri};
use envoy_types::pb::envoy::config::core::v3::Node;
use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_client::AggregatedDiscoveryServiceClient;
use envoy_types::pb::envoy::service::discovery::v3::{DiscoveryRequest, DiscoveryResponse};
use envoy_types::pb::google::rpc::Status;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::{Code, Extensions, Request};

use crate::config::{Config, RESOURCE_TYPE};
use crate::log::log;
use crate::reload::reload;
use crate::service::Service;
use crate::tls::ClientFiles;

const CONNECTING_TIME: Duration = Duration::from_secs(10);

/// Finds out a control plane that went away without a word. A Go server would close the connection
/// for HTTP/2 pings this frequent.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);

/// As long as Envoy waits for its own first configuration.
const FIRST_RULES_TIME: Duration = Duration::from_secs(15);

/// go-control-plane answers a rejection with the same response at once.
const REJECTING_AGAIN_AFTER: Duration = Duration::from_secs(1);

type Failure = Box<dyn Error>;

#[derive(Clone)]
pub struct Client {
    /// `host:port`.
    pub address: String,
    pub node: Node,
    pub headers: HeaderMap,
    pub tls: Option<ClientFiles>,
    pub max_message: usize,
    pub first_backoff: Duration,
    pub longest_backoff: Duration,
    /// Whether a control plane that stays silent is taken to have no rules.
    pub may_start_without_rules: bool,
}

/// What outlasts a stream.
#[derive(Default)]
struct Progress {
    /// The version of the rules in force.
    version: String,
    /// The failure that was last logged, until the control plane answers again.
    failure: Option<String>,
}

impl Client {
    /// Never returns.
    pub async fn follow(&self, service: &Service) {
        let (mut progress, mut backoff) = (Progress::default(), self.first_backoff);
        loop {
            let failure = match self.stream(service, &mut progress).await {
                Ok(()) => "it ended the stream".into(),
                Err(error) => describe(&*error),
            };
            if progress.failure.is_none() {
                backoff = self.first_backoff;
            }
            if progress.failure.as_ref() != Some(&failure) {
                log(format!("no rules from the control plane at {}: {failure}", self.address));
            }
            progress.failure = Some(failure);
            sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            backoff = backoff.saturating_mul(2).min(self.longest_backoff);
        }
    }

    async fn connect(&self) -> Result<SendRequest<Body>, Failure> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        match &self.tls {
            // The files are read for each connection, since they are renewed in place.
            Some(tls) => handshake(tls.load()?.connect(tls.name.clone(), socket).await?).await,
            None => handshake(socket).await,
        }
    }

    async fn stream(&self, service: &Service, progress: &mut Progress) -> Result<(), Failure> {
        let mut sender = timeout(CONNECTING_TIME, self.connect()).await??;
        let channel = tower::service_fn(move |request| sender.send_request(request));
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let origin: Uri = format!("{scheme}://{}", self.address).parse()?;
        let mut client = AggregatedDiscoveryServiceClient::with_origin(channel, origin)
            .max_decoding_message_size(self.max_message);

        let (requests, outgoing) = mpsc::unbounded_channel();
        // It names no version: a control plane that has restarted may use ours for other rules.
        requests.send(self.request())?;
        let metadata = MetadataMap::from_headers(self.headers.clone());
        let outgoing = UnboundedReceiverStream::new(outgoing);
        let call = Request::from_parts(metadata, Extensions::default(), outgoing);
        let first = async {
            let mut responses = client.stream_aggregated_resources(call).await?.into_inner();
            Ok::<_, Failure>((responses.message().await?, responses))
        };
        let (mut next, mut responses) = tokio::select! {
            first = first => first?,
            () = self.give_up_on_first_rules(service) => unreachable!(),
        };
        let mut rejected = None;
        while let Some(response) = next {
            progress.failure = None;
            if response.type_url == RESOURCE_TYPE {
                requests.send(self.answer(service, response, progress, &mut rejected).await)?;
            }
            next = responses.message().await?;
        }
        Ok(())
    }

    /// Envoy Gateway sends nothing until it has a gateway, and restarts a pod that stays unready.
    async fn give_up_on_first_rules(&self, service: &Service) {
        sleep(FIRST_RULES_TIME).await;
        if self.may_start_without_rules && !service.rules.load().is_loaded {
            log(format!("the control plane at {} has sent no rules", self.address));
            let _ = reload(service, Ok(Config::default()));
        }
        std::future::pending().await
    }

    fn request(&self) -> DiscoveryRequest {
        let node = Some(self.node.clone());
        DiscoveryRequest { node, type_url: RESOURCE_TYPE.into(), ..DiscoveryRequest::default() }
    }

    /// Acknowledges or rejects a response. `rejected` is the last one, if that was rejected.
    async fn answer(
        &self,
        service: &Service,
        response: DiscoveryResponse,
        progress: &mut Progress,
        rejected: &mut Option<(String, String)>,
    ) -> DiscoveryRequest {
        let DiscoveryResponse { version_info: version, resources, nonce, .. } = response;
        let loading = service.rules.load().loading.clone();
        let config = Config::from_resources(resources, &loading)
            .map_err(|problem| format!("xDS version `{version}`: {problem}"));
        if rejected.as_ref().is_some_and(|(before, _)| *before == version) {
            sleep(REJECTING_AGAIN_AFTER).await;
        }
        let problem = match config {
            Err(problem) if rejected.as_ref().is_some_and(|it| it.1 == problem) => Some(problem),
            config => reload(service, config).err(),
        };
        *rejected = problem.clone().map(|problem| (version.clone(), problem));
        if problem.is_none() {
            progress.version = version;
        }
        let code = Code::InvalidArgument.into();
        DiscoveryRequest {
            version_info: progress.version.clone(),
            response_nonce: nonce,
            error_detail: problem.map(|message| Status { code, message, details: Vec::new() }),
            ..self.request()
        }
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<SendRequest<Body>, Failure> {
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

/// The innermost cause says the most, as in a certificate that was refused.
fn describe(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
