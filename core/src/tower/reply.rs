//! Decisions as `http` responses.

use arrayvec::ArrayVec;
use http::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Response, StatusCode};

use super::Policy;
use crate::http::{Header, is_tighter_than_shown, message, status};
use crate::{Decision, Limiter};

const fn name(header: Header) -> HeaderName {
    HeaderName::from_static(header.lowercase_name())
}

static NAMES: [HeaderName; Header::ALL.len()] = [
    name(Header::Limit),
    name(Header::Remaining),
    name(Header::Reset),
    name(Header::RateLimit),
    name(Header::Policy),
    http::header::RETRY_AFTER,
];

/// The headers of a decision, held until there is a response to put them on.
pub(super) struct Headers {
    decision: Decision,
    remaining: Option<Header>,
    lines: ArrayVec<(Header, HeaderValue), 4>,
}

impl Headers {
    pub(super) fn of(policy: &Policy, limiter: &Limiter, decision: Decision) -> Self {
        let mut lines = ArrayVec::new();
        policy.style.write(limiter, &decision, |header, value| {
            lines.extend(HeaderValue::from_str(value).ok().map(|value| (header, value)));
        });
        Self { decision, remaining: policy.style.remaining_header(), lines }
    }

    /// Leaves the response alone if an inner layer has shown a tighter limit.
    pub(super) fn add_if_tightest<B>(self, response: &mut Response<B>) {
        let shown =
            self.remaining.and_then(|header| response.headers().get(&NAMES[header as usize]));
        let status = response.status().as_u16();
        if shown.is_none_or(|shown| is_tighter_than_shown(&self.decision, status, shown.as_bytes()))
        {
            self.add(response);
        }
    }

    fn add<B>(self, response: &mut Response<B>) {
        for (header, value) in self.lines {
            response.headers_mut().insert(&NAMES[header as usize], value);
        }
    }
}

pub(super) fn refusal(
    policy: &Policy,
    limiter: &Limiter,
    request: &Parts,
    decision: Decision,
) -> Response<String> {
    #[cfg(feature = "metrics")]
    if let Some(reason) = decision.reason {
        crate::metrics::count_refusal(limiter, reason);
    }
    let mut response = match &policy.refusal {
        Some(custom) => custom(request, &decision),
        None => plain_text(message(&decision)),
    };
    if response.status() == StatusCode::OK {
        *response.status_mut() =
            StatusCode::from_u16(status(&decision)).unwrap_or(StatusCode::TOO_MANY_REQUESTS);
    }
    Headers::of(policy, limiter, decision).add(&mut response);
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
