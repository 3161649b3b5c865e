//! A verdict as a `RateLimitResponse`.

use std::cmp::Reverse;

use envoy_types::pb::envoy::config::core::v3::HeaderValue;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::{
    Code, DescriptorStatus, RateLimit,
};
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{self, ListValue, Struct};
use serde_json::{Map, Value, json};
use tidegate::Decision;

use crate::charging::Check;
use crate::judge::Verdict;
use crate::units::{self, Unit};

/// The optional parts of a response. Headers are named in the order limit, remaining, reset.
#[derive(Clone, Default)]
pub struct Extras {
    pub response_headers: Option<[String; 3]>,
    pub request_headers: Option<[String; 3]>,
    pub metadata: bool,
}

pub fn respond(
    request: &RateLimitRequest,
    verdict: &Verdict,
    is_over: bool,
    extras: &Extras,
) -> RateLimitResponse {
    let no_limit = DescriptorStatus { code: code(false), ..DescriptorStatus::default() };
    let mut statuses = vec![no_limit; request.descriptors.len()];
    for check in &verdict.checks {
        statuses[check.position] = status(check);
    }
    RateLimitResponse {
        overall_code: code(is_over),
        statuses,
        response_headers_to_add: headers(&extras.response_headers, verdict),
        request_headers_to_add: headers(&extras.request_headers, verdict),
        dynamic_metadata: extras.metadata.then(|| to_struct(metadata(request, verdict))),
        ..RateLimitResponse::default()
    }
}

fn code(is_over: bool) -> i32 {
    if is_over { Code::OverLimit } else { Code::Ok }.into()
}

/// An exempt key is described as one that no rule limits.
fn described_by(check: &Check) -> Option<Decision> {
    check.decision().filter(|decision| !decision.is_unlimited())
}

fn status(check: &Check) -> DescriptorStatus {
    let narrow = |number: u64| number.try_into().unwrap_or(u32::MAX);
    DescriptorStatus {
        code: code(check.is_over()),
        current_limit: described_by(check).map(|decision| RateLimit {
            name: check.rule.map(|rule| rule.name.to_string()).unwrap_or_default(),
            requests_per_unit: narrow(decision.limit),
            unit: units::of_window(decision.window).into(),
        }),
        limit_remaining: described_by(check)
            .map_or(u32::MAX, |decision| narrow(decision.remaining)),
        duration_until_reset: described_by(check).map(|decision| protobuf::Duration {
            seconds: reset_seconds(&decision) as i64,
            nanos: 0,
        }),
        quota: None,
    }
}

/// Rounded up, since Envoy reads only the seconds and a client that waits them must get through.
fn reset_seconds(decision: &Decision) -> u64 {
    let time = if decision.reason.is_some() { decision.retry_after } else { decision.reset_after };
    time.as_secs() + u64::from(time.subsec_nanos() > 0)
}

/// They describe the refusal with the longest wait, or else the limit with the least left.
fn headers(names: &Option<[String; 3]>, verdict: &Verdict) -> Vec<HeaderValue> {
    let Some(names) = names else { return Vec::new() };
    let relevant = verdict.checks.iter().filter(|check| check.is_over() != verdict.is_admitted);
    let tightest = relevant.filter_map(described_by).max_by_key(|decision| {
        (decision.retry_after, Reverse(decision.remaining), decision.reset_after)
    });
    let figures = tightest.iter().flat_map(|it| [it.limit, it.remaining, reset_seconds(it)]);
    let header = |(key, figure): (&String, u64)| HeaderValue {
        key: key.clone(),
        value: figure.to_string(),
        raw_value: Vec::new(),
    };
    names.iter().zip(figures).map(header).collect()
}

fn metadata(request: &RateLimitRequest, verdict: &Verdict) -> Map<String, Value> {
    let mut of_rules = Map::new();
    let passed = verdict.checks.iter().filter(|check| check.has_passed(&verdict.checks));
    for metadata in passed.filter_map(|check| check.rule?.metadata.as_ref()) {
        merge(&mut of_rules, metadata);
    }
    let fields = [
        ("domain", Some(json!(request.domain))),
        ("descriptors", Some(request.descriptors.iter().map(described).collect())),
        ("hitsAddend", (request.hits_addend > 0).then(|| json!(request.hits_addend))),
        ("metadata", (!of_rules.is_empty()).then_some(Value::Object(of_rules))),
    ];
    fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}

fn described(descriptor: &RateLimitDescriptor) -> Value {
    let entries = descriptor.entries.iter().map(|entry| format!("{}={}", entry.key, entry.value));
    let mut fields = json!({"entries": entries.collect::<Value>()});
    if let Some(limit) = descriptor.limit {
        let unit = Unit::try_from(limit.unit).unwrap_or_default().as_str_name();
        fields["limit"] =
            json!(format!("requests_per_unit:{} unit:{unit}", limit.requests_per_unit));
    }
    if let Some(hits) = descriptor.hits_addend {
        fields["hitsAddend"] = json!(hits.value);
    }
    fields
}

/// Mappings are joined, and otherwise the first value stays.
fn merge(into: &mut Map<String, Value>, from: &Map<String, Value>) {
    for (name, value) in from {
        match (into.get_mut(name), value) {
            (None, _) => _ = into.insert(name.clone(), value.clone()),
            (Some(Value::Object(into)), Value::Object(from)) => merge(into, from),
            _ => {}
        }
    }
}

fn to_struct(fields: Map<String, Value>) -> Struct {
    Struct { fields: fields.into_iter().map(|(name, value)| (name, to_value(value))).collect() }
}

fn to_value(value: Value) -> protobuf::Value {
    let kind = match value {
        Value::Null => Kind::NullValue(0),
        Value::Bool(it) => Kind::BoolValue(it),
        Value::Number(it) => Kind::NumberValue(it.as_f64().unwrap_or_default()),
        Value::String(it) => Kind::StringValue(it),
        Value::Array(it) => {
            Kind::ListValue(ListValue { values: it.into_iter().map(to_value).collect() })
        }
        Value::Object(it) => Kind::StructValue(to_struct(it)),
    };
    protobuf::Value { kind: Some(kind) }
}
