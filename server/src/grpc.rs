//! The gRPC services: rate limits, health and reflection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::{
    RateLimitService, RateLimitServiceServer,
};
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use tidegate::Error;
use tonic::metadata::MetadataMap;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::HealthService;

use crate::health::Health;
use crate::schema;
use crate::service::{MAX_MESSAGE, Service};

#[tonic::async_trait]
impl RateLimitService for Service {
    async fn should_rate_limit(
        &self,
        request: Request<RateLimitRequest>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        let timing = self.response_times.as_ref().map(|times| (times, Instant::now()));
        // The other half is for the way here and back.
        let patience = time_allowed(request.metadata()).map_or(Duration::MAX, |time| time / 2);
        let answer = self.answer(request.get_ref(), patience).await;
        if let Some((times, started)) = timing {
            times.count(started.elapsed());
        }
        answer.map(Response::new).map_err(|error| match error {
            Error::Invalid(problem) => Status::invalid_argument(problem),
            failure => Status::unavailable(failure.to_string()),
        })
    }
}

fn time_allowed(metadata: &MetadataMap) -> Option<Duration> {
    let text = metadata.get("grpc-timeout")?.to_str().ok()?;
    let (number, unit) = text.split_at(text.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * number.parse::<u32>().ok()?)
}

pub fn routes(service: Arc<Service>, health: &Health) -> Router {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_file_descriptor_set(schema::file_set())
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Routes::new(RateLimitServiceServer::from_arc(service).max_decoding_message_size(MAX_MESSAGE))
        .add_service(HealthServer::new(HealthService::from_health_reporter(
            health.reporter.clone(),
        )))
        .add_service(reflection().build_v1().expect("the schema is valid"))
        .add_service(reflection().build_v1alpha().expect("the schema is valid"))
        .prepare()
        .into_axum_router()
}
