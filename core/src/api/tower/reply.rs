//! Decisions as `http` responses.

use http::header::{CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER};
use http::request::Parts;
use http::{Response, StatusCode};

use super::{LayerConfig, Route};
use crate::api::http::{Header, Value, is_tighter_than_shown, message_for, retry_after, status};
use crate::api::limiter::Limiter;
use crate::limit::decision::Decision;

const fn name(header: Header) -> HeaderName {
    HeaderName::from_static(header.lowercase_name())
}

static NAMES: [HeaderName; Header::ALL.len()] = [
    name(Header::Limit),
    name(Header::Remaining),
    name(Header::Reset),
    name(Header::RateLimit),
    name(Header::Policy),
    RETRY_AFTER,
];

/// `000`, `001` and so on to `999`, so that the usual figures need no allocation.
static SMALL_NUMBERS: &str = {
    const DIGITS: [u8; 3000] = {
        let (mut digits, mut at) = ([0; 3000], 0);
        while at < digits.len() {
            digits[at] = b'0' + (at / 3 / [100, 10, 1][at % 3] % 10) as u8;
            at += 1;
        }
        digits
    };
    match str::from_utf8(&DIGITS) {
        Ok(text) => text,
        Err(_) => panic!("digits are text"),
    }
};

#[inline]
fn value_of(number: u64) -> HeaderValue {
    let digits = match number {
        0..10 => 1,
        10..100 => 2,
        100..1000 => 3,
        _ => return number.into(),
    };
    let end = 3 * number as usize + 3;
    HeaderValue::from_static(&SMALL_NUMBERS[end - digits..end])
}

/// Leaves the response alone if an inner layer has shown a tighter limit.
pub(super) fn add_headers<B>(
    config: &LayerConfig,
    route: &Route,
    limiter: &Limiter,
    decision: &Decision,
    response: &mut Response<B>,
) {
    let (style, status) = (config.style, response.status().as_u16());
    let headers = response.headers_mut();
    // Comparing a response's few names is cheaper than hashing this one.
    if decision.allowed
        && let Some(remaining) = style.remaining_header().map(|header| &NAMES[header as usize])
        && let Some((_, shown)) = headers.iter().find(|(name, _)| *name == remaining)
        && !is_tighter_than_shown(decision, status, shown.as_bytes())
    {
        return;
    }
    style.write_values(limiter, decision, |header, value| {
        let value = match value {
            Value::Number(number) if number == route.limit.0 => route.limit.1.clone(),
            Value::Number(number) => value_of(number),
            Value::Text(text) => {
                let Ok(value) = HeaderValue::from_str(text) else { return };
                value
            }
        };
        headers.insert(NAMES[header as usize].clone(), value);
    });
}

pub(super) fn refusal(
    config: &LayerConfig,
    route: &Route,
    limiter: &Limiter,
    request: &Parts,
    decision: Decision,
) -> Response<String> {
    #[cfg(feature = "metrics")]
    if let Some(reason) = decision.reason {
        crate::api::metrics::count_refusal(limiter, reason);
    }
    let mut response = refusal_with(config, request, &decision, || message_for(limiter, &decision));
    add_headers(config, route, limiter, &decision, &mut response);
    response
}

pub(super) fn permit_refusal(
    config: &LayerConfig,
    request: &Parts,
    decision: &Decision,
    text: &str,
) -> Response<String> {
    let mut response = refusal_with(config, request, decision, || text.into());
    if let Some(seconds) = retry_after(decision) {
        response.headers_mut().insert(RETRY_AFTER, value_of(seconds));
    }
    response
}

fn refusal_with(
    config: &LayerConfig,
    request: &Parts,
    decision: &Decision,
    text: impl FnOnce() -> String,
) -> Response<String> {
    let mut response = match &config.refusal {
        Some(custom) => custom(request, decision),
        None => plain_text(&text()),
    };
    if response.status() == StatusCode::OK {
        *response.status_mut() =
            StatusCode::from_u16(status(decision)).unwrap_or(StatusCode::TOO_MANY_REQUESTS);
    }
    response
}

/// The answer when the server is set up so that no limit could be right.
#[cold]
pub(super) fn misconfigured(problem: &str) -> Response<String> {
    let mut response = plain_text(&format!("tidegate: {problem}"));
    *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
    response
}

fn plain_text(text: &str) -> Response<String> {
    let mut response = Response::new(format!("{text}\n"));
    let content_type = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

#[test]
fn a_value_is_its_text_on_both_sides_of_the_table() {
    for number in 0..1100 {
        assert_eq!(value_of(number), number.to_string());
    }
}
