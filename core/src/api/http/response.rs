//! A decision as a status, headers and a line of text.

use std::fmt::{self, Write};
use std::str::FromStr;
use std::time::Duration;

use arrayvec::ArrayString;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::api::limiter::Limiter;
use crate::base::error::Error;
use crate::base::text::quoted;
use crate::limit::decision::{Decision, Reason};

/// 200 for an admission, 503 for a refusal because the store is down, and otherwise 429.
pub fn status(decision: &Decision) -> u16 {
    match decision.reason {
        _ if decision.allowed => 200,
        Some(Reason::StoreUnreachable) => 503,
        _ => 429,
    }
}

/// The cause of a refusal, for its body. It is empty for an admission.
pub fn message(decision: &Decision) -> &'static str {
    match decision.reason {
        _ if decision.allowed => "",
        Some(Reason::StoreUnreachable) => "The rate limit cannot be checked at the moment.",
        Some(Reason::NeverFits) => "This request costs more than the rate limit ever allows.",
        Some(Reason::Blocked) => "Too many requests. This client is blocked for now.",
        _ => "Too many requests.",
    }
}

/// The body of a refusal by `limiter`: [`message`], and then the limit, as in
/// ``Too many requests. The limit `logins` is 5/minute.``
pub fn message_for(limiter: &Limiter, decision: &Decision) -> String {
    let message = message(decision);
    if decision.allowed || !matches!(decision.reason, Some(Reason::OverLimit | Reason::NeverFits)) {
        return message.into();
    }
    // The length of a calendar's window varies.
    let rates = limiter.rates().into_iter().map(|(rate, _)| rate);
    let rate = rates.min_by_key(|rate| rate.window().abs_diff(decision.window));
    let name = name_in_message(limiter.name());
    match rate.filter(|rate| rate.limit() == decision.limit) {
        Some(rate) => format!("{message} The limit{name} is {rate}."),
        None => message.into(),
    }
}

pub(super) fn name_in_message(name: Option<&str>) -> String {
    name.map_or(String::new(), |name| format!(" {}", quoted(name)))
}

/// The value of `Retry-After`, which only a refusal has.
#[inline]
pub fn retry_after(decision: &Decision) -> Option<u64> {
    (!decision.allowed).then(|| seconds(decision.retry_after).max(1))
}

/// A header that a decision can set. Times are whole seconds from now, rounded up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Header {
    /// `X-RateLimit-Limit`: the cost admitted per window.
    Limit,
    /// `X-RateLimit-Remaining`: the cost that could be admitted now.
    Remaining,
    /// `X-RateLimit-Reset`: the time until the whole allowance is back.
    Reset,
    /// `RateLimit`, such as `"api";r=12;t=30`.
    RateLimit,
    /// `RateLimit-Policy`, such as `"api";q=100;w=60`.
    Policy,
    /// `Retry-After`, on every refusal and at least 1.
    RetryAfter,
}

impl Header {
    /// Every header, each at the index of its discriminant.
    pub const ALL: [Self; 6] = [
        Self::Limit,
        Self::Remaining,
        Self::Reset,
        Self::RateLimit,
        Self::Policy,
        Self::RetryAfter,
    ];

    /// The name as HTTP/1 servers usually write it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Limit => "X-RateLimit-Limit",
            Self::Remaining => "X-RateLimit-Remaining",
            Self::Reset => "X-RateLimit-Reset",
            Self::RateLimit => "RateLimit",
            Self::Policy => "RateLimit-Policy",
            Self::RetryAfter => "Retry-After",
        }
    }

    /// The name as HTTP/2 and ASGI require it.
    pub const fn lowercase_name(self) -> &'static str {
        match self {
            Self::Limit => "x-ratelimit-limit",
            Self::Remaining => "x-ratelimit-remaining",
            Self::Reset => "x-ratelimit-reset",
            Self::RateLimit => "ratelimit",
            Self::Policy => "ratelimit-policy",
            Self::RetryAfter => "retry-after",
        }
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Number(u64),
    Text(&'a str),
}

/// Which headers describe the limit. A refusal has `Retry-After` in every style.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HeaderStyle {
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`. Written `x-ratelimit`.
    #[default]
    XRateLimit,
    /// `RateLimit` and `RateLimit-Policy`, from draft 10 of the IETF's RateLimit header fields.
    /// Written `ietf-draft-10`.
    IetfDraft10,
    /// No description. Written `none`.
    None,
}

impl HeaderStyle {
    /// No header value is longer than this many bytes.
    pub const MAX_VALUE_LEN: usize = 3 * crate::store::settings::MAX_NAME + 64;

    /// Calls `emit` with each header for a decision of `limiter`. Values are printable ASCII.
    ///
    /// A dry run has none, so that clients which obey them do not slow down. A 503 has only
    /// `Retry-After`, since the counts are not known.
    #[inline]
    pub fn write(self, limiter: &Limiter, decision: &Decision, mut emit: impl FnMut(Header, &str)) {
        self.write_values(limiter, decision, |header, value| match value {
            Value::Number(number) => emit(header, itoa::Buffer::new().format(number)),
            Value::Text(text) => emit(header, text),
        });
    }

    #[inline]
    pub(crate) fn write_values(
        self,
        limiter: &Limiter,
        decision: &Decision,
        mut emit: impl FnMut(Header, Value),
    ) {
        if is_described(limiter, decision) {
            match self {
                Self::XRateLimit => {
                    emit(Header::Limit, Value::Number(decision.limit));
                    emit(Header::Remaining, Value::Number(decision.remaining));
                    emit(Header::Reset, Value::Number(seconds(decision.reset_after)));
                }
                Self::IetfDraft10 => {
                    write_draft_10(limiter, decision, &mut |header, text| {
                        emit(header, Value::Text(text))
                    });
                }
                Self::None => {}
            }
        }
        if let Some(seconds) = retry_after(decision) {
            emit(Header::RetryAfter, Value::Number(seconds));
        }
    }

    /// The header of this style that says how much is left, for [`is_tighter_than_shown`].
    pub const fn remaining_header(self) -> Option<Header> {
        match self {
            Self::XRateLimit => Some(Header::Remaining),
            Self::IetfDraft10 => Some(Header::RateLimit),
            Self::None => None,
        }
    }
}

impl FromStr for HeaderStyle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match crate::base::text::trim(text).to_lowercase().replace('_', "-").as_str() {
            "x-ratelimit" => Ok(Self::XRateLimit),
            "ietf-draft-10" => Ok(Self::IetfDraft10),
            "none" => Ok(Self::None),
            _ => Err(Error::Invalid(format!(
                "unknown header style {}; the styles are x-ratelimit, ietf-draft-10 and none",
                quoted(text)
            ))),
        }
    }
}

/// For stacked limits: whether an admission's headers should replace those that an inner limit has
/// put on a response. `shown` is the value of its [`HeaderStyle::remaining_header`].
pub fn is_tighter_than_shown(decision: &Decision, status: u16, shown: &[u8]) -> bool {
    let last_parameters = shown.rsplit(|byte| *byte == b'"').next().unwrap_or(shown);
    let mut parameters = last_parameters.split(|byte| *byte == b';');
    let remaining = parameters.find_map(|parameter| parameter.strip_prefix(b"r=")).unwrap_or(shown);
    let remaining = str::from_utf8(remaining).ok().and_then(|text| text.parse::<u64>().ok());
    status != 429 && remaining.is_none_or(|remaining| decision.remaining < remaining)
}

fn is_described(limiter: &Limiter, decision: &Decision) -> bool {
    !limiter.is_dry_run()
        && decision.reason != Some(Reason::StoreUnreachable)
        && !decision.is_unlimited()
}

fn write_draft_10(limiter: &Limiter, decision: &Decision, emit: &mut dyn FnMut(Header, &str)) {
    /// What would end a structured field's string, or be mistaken for an escape.
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b'%');
    let name = utf8_percent_encode(limiter.name().unwrap_or("default"), ESCAPED);
    // A client may obey either `t` or `Retry-After`, so on a refusal they agree.
    let wait = if decision.allowed { decision.reset_after } else { decision.retry_after };

    // `MAX_VALUE_LEN` holds the longest name and numbers, so no write fails.
    let mut value = ArrayString::<{ HeaderStyle::MAX_VALUE_LEN }>::new();
    let _ = write!(value, "\"{name}\"");
    let name_length = value.len();
    let _ = write!(value, ";r={};t={}", decision.remaining, seconds(wait));
    emit(Header::RateLimit, &value);
    value.truncate(name_length);
    let (quota, window) = in_whole_seconds(decision.limit, decision.window);
    let _ = write!(value, ";q={quota};w={window}");
    emit(Header::Policy, &value);
}

/// The same rate over the shortest run of windows that is a whole number of seconds.
fn in_whole_seconds(limit: u64, window: Duration) -> (u64, u64) {
    const SECOND: u32 = 1_000_000;
    /// A parser of structured fields drops the whole header for a longer one.
    const LARGEST_INTEGER: u64 = 999_999_999_999_999;
    let (mut divisor, mut rest) = (SECOND, window.subsec_micros());
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    let windows = SECOND / divisor;
    let quota = limit.saturating_mul(windows.into()).min(LARGEST_INTEGER);
    (quota, seconds(window.saturating_mul(windows)))
}

fn seconds(time: Duration) -> u64 {
    time.as_secs().saturating_add((time.subsec_nanos() > 0).into())
}
