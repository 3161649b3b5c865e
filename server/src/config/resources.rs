//! Reading the resources of an xDS response as the blocks that a file would have had.

use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{Any, Struct};
use envoy_types::pb::ratelimit::config::ratelimit::v3::{
    RateLimitConfig, RateLimitDescriptor, RateLimitPolicy, RateLimitReplace, RateLimitUnit,
};
use prost_reflect::prost::Message;
use serde_json::{Map, Value};

use super::block::{Block, Field, List, Located, Position};
use crate::Result;

pub const RESOURCE_TYPE: &str = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig";

/// What messages call the resource, and its content.
pub fn document(resource: &Any) -> Result<(String, Located<Block>)> {
    if resource.type_url != RESOURCE_TYPE {
        return Err(format!("a resource is a `{}`, not a RateLimitConfig", resource.type_url));
    }
    let RateLimitConfig { name, domain, descriptors } = Message::decode(&*resource.value)
        .map_err(|error| format!("a resource is not a RateLimitConfig: {error}"))?;
    let (domain, descriptors) = (text(domain), list(descriptors, descriptor));
    Ok((format!("resource `{name}`"), located(Block { domain, descriptors, ..Block::default() })))
}

fn descriptor(given: RateLimitDescriptor) -> Block {
    Block {
        key: text(given.key),
        value: text(given.value),
        rate_limit: given.rate_limit.map(rate_limit).and_then(field),
        descriptors: list(given.descriptors, descriptor),
        shadow_mode: flag(given.shadow_mode),
        detailed_metric: flag(given.detailed_metric),
        quota_mode: flag(given.quota_mode),
        metadata: given.metadata.map(mapping).and_then(field),
        ..Block::default()
    }
}

fn rate_limit(given: RateLimitPolicy) -> Block {
    let unit = match RateLimitUnit::try_from(given.unit) {
        Ok(RateLimitUnit::Unknown) => String::new(),
        Ok(unit) => unit.as_str_name().into(),
        Err(_) => given.unit.to_string(),
    };
    let replaced = |it: RateLimitReplace| Block { name: text(it.name), ..Block::default() };
    Block {
        unit: text(unit),
        requests_per_unit: field(given.requests_per_unit),
        unlimited: flag(given.unlimited),
        name: text(given.name),
        replaces: list(given.replaces, replaced),
        ..Block::default()
    }
}

fn mapping(given: Struct) -> Map<String, Value> {
    given.fields.into_iter().map(|(name, it)| (name, value(it.kind))).collect()
}

fn value(kind: Option<Kind>) -> Value {
    match kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(it)) => it.into(),
        Some(Kind::NumberValue(it)) => it.into(),
        Some(Kind::StringValue(it)) => it.into(),
        Some(Kind::ListValue(it)) => it.values.into_iter().map(|it| value(it.kind)).collect(),
        Some(Kind::StructValue(it)) => mapping(it).into(),
    }
}

fn located<T>(value: T) -> Located<T> {
    Located { value, position: Position::NONE }
}

fn field<T>(value: T) -> Field<T> {
    Some(Box::new(located(value)))
}

// Protobuf cannot tell an empty value from one that is left out.

fn text(value: String) -> Field<Box<str>> {
    if value.is_empty() { None } else { field(value.into()) }
}

fn flag(value: bool) -> Field<bool> {
    if value { field(true) } else { None }
}

fn list<T>(items: Vec<T>, block: impl Fn(T) -> Block) -> Field<List> {
    if items.is_empty() { None } else { field(items.into_iter().map(block).map(located).collect()) }
}
