//! What a provider's response says of its limits. Times are microseconds, and a value that makes no
//! sense is ignored.

use std::time::SystemTime;

use jiff::fmt::rfc2822::DateTimeParser;
use jiff::{SignedDuration, Timestamp};

use super::config::REQUESTS;
use crate::limit::rate::{DAY, Rate};
use crate::limit::schedule::entry::Allowance;

const SECOND: f64 = 1e6;

/// The pause after a 429 that names no time.
const DEFAULT_PAUSE: f64 = SECOND;

/// How the headers of a named rate are spelled around its name: what remains, and then the reset.
const NAMED: [[(&str, &str); 2]; 2] = [
    [("x-ratelimit-remaining-", ""), ("x-ratelimit-reset-", "")],
    [("anthropic-ratelimit-", "-remaining"), ("anthropic-ratelimit-", "-reset")],
];

/// How the headers of requests start, before `remaining` and `reset`.
const UNNAMED: [&str; 3] = ["x-ratelimit-", "x-rate-limit-", "ratelimit-"];

#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub now: SystemTime,
    /// How long ago the call was admitted.
    pub latency: f64,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Observation {
    pub pause: Option<f64>,
    /// Each with the index of the rate that it is about.
    pub allowances: Vec<(usize, Allowance)>,
}

pub(super) fn read(
    status: u16,
    headers: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
    rates: &[(String, Rate)],
    timing: Timing,
) -> Observation {
    let mut kept = Vec::new();
    for (name, value) in headers {
        let starts = ["x-rate", "anthropic-ratelimit-", "ratelimit", "retry-after", "date", "age"];
        let name = name.as_ref();
        if starts.iter().any(|it| {
            name.get(..it.len()).is_some_and(|start| start.eq_ignore_ascii_case(it.as_bytes()))
        }) {
            let name = String::from_utf8_lossy(name).to_ascii_lowercase().replace('_', "-");
            kept.push((name, String::from_utf8_lossy(value.as_ref()).trim().to_owned()));
        }
    }
    let response = ResponseHeaders::new(&kept, timing);
    // A cache's copy describes an earlier time.
    let is_fresh = response.get("age").and_then(number).is_none_or(|age| age == 0.0);
    let mut observed = Observation::default();
    for (index, (name, _)) in rates.iter().enumerate().filter(|_| is_fresh) {
        let windows = rates[index..].iter().take_while(|(other, _)| other == name);
        if index > 0 && rates[index - 1].0 == *name {
            continue;
        }
        let Some(allowance) = response.allowance(name) else { continue };
        // If the name has several windows, the header is about the shortest that its reset fits in.
        let reset = allowance.reset.unwrap_or(0.0) - allowance.rounding - timing.latency;
        let shorter = windows.clone().take_while(|(_, rate)| (rate.window as f64) < reset).count();
        observed.allowances.push((index + shorter.min(windows.count() - 1), allowance));
    }
    // With a success, `Retry-After` says when to poll for a result.
    if status >= 400 {
        observed.pause = response.retry_after().or((status == 429).then_some(DEFAULT_PAUSE));
    }
    observed
}

struct ResponseHeaders<'a> {
    /// Their names are in lower case.
    headers: &'a [(String, String)],
    /// The provider's Unix time.
    now: f64,
    latency: f64,
}

impl<'a> ResponseHeaders<'a> {
    fn new(headers: &'a [(String, String)], Timing { now, latency }: Timing) -> Self {
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as f64;
        let mut response = Self { headers, now, latency };
        // `Date` has whole seconds, so it is used only where the clocks clearly differ.
        if let Some(date) =
            response.get("date").and_then(date).filter(|it| (it - now).abs() > 2.0 * SECOND)
        {
            response.now = date;
        }
        response
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.get_joined([name, "", ""])
    }

    fn get_joined(&self, [start, middle, end]: [&str; 3]) -> Option<&'a str> {
        let is_match = |name: &str| {
            name.strip_prefix(start).and_then(|it| it.strip_suffix(end)) == Some(middle)
        };
        self.headers.iter().find(|(name, _)| is_match(name)).map(|(_, value)| value.as_str())
    }

    fn retry_after(&self) -> Option<f64> {
        let is_sensible = |pause: &f64| (0.0..=DAY as f64).contains(pause);
        let millis = self.get("retry-after-ms").and_then(number).map(|millis| millis * 1e3);
        millis.filter(is_sensible).or_else(|| {
            let text = self.get("retry-after")?;
            let pause = number(text).map(|it| it * SECOND).or_else(|| Some(date(text)? - self.now));
            pause.filter(is_sensible)
        })
    }

    /// The least that any header says is left of a rate.
    fn allowance(&self, name: &str) -> Option<Allowance> {
        let is_requests = name == REQUESTS;
        let name = name.to_ascii_lowercase().replace('_', "-");
        let named = NAMED.map(|pair| pair.map(|(start, end)| self.get_joined([start, &name, end])));
        let unnamed = UNNAMED
            .iter()
            .filter(|_| is_requests)
            .map(|start| ["remaining", "reset"].map(|end| self.get_joined([start, end, ""])));
        let pairs = named.into_iter().chain(unnamed).chain(self.ietf(&name, is_requests));
        let allowances = pairs.filter_map(|[remaining, reset]| self.parse(remaining?, reset));
        allowances.min_by(|one, other| one.remaining.total_cmp(&other.remaining))
    }

    /// Reads `RateLimit: "policy";r=50;t=30`, and the older form with `remaining=` and `reset=`.
    fn ietf(&self, name: &str, is_requests: bool) -> Vec<[Option<&'a str>; 2]> {
        let find = |text: &'a str, keys: [&str; 2]| {
            keys.map(|key| text.split([';', ',']).find_map(|it| it.trim().strip_prefix(key)))
        };
        let mut found = Vec::new();
        for (_, field) in self.headers.iter().filter(|(header, _)| header == "ratelimit") {
            if is_requests {
                found.push(find(field, ["remaining=", "reset="]));
            }
            for item in field.split(',') {
                let policy = item.split(';').next().unwrap_or_default().trim().trim_matches('"');
                let policy = policy.to_ascii_lowercase().replace('_', "-");
                if policy == name || is_requests && !policy.contains("token") {
                    found.push(find(item, ["r=", "t="]));
                }
            }
        }
        found
    }

    fn parse(&self, remaining: &str, reset: Option<&str>) -> Option<Allowance> {
        let remaining = number(remaining)?;
        let Some((time, is_instant, rounding)) = reset.and_then(time_of) else {
            return Some(Allowance { remaining, reset: None, rounding: 0.0 });
        };
        let left = if is_instant { time - self.now } else { time };
        // A reset that has passed marks stale figures.
        if left < -2.0 * SECOND {
            return None;
        }
        let reset = left + if is_instant { self.latency } else { 0.0 };
        Some(Allowance {
            remaining,
            reset: (left <= DAY as f64).then_some(reset.max(0.0)),
            rounding,
        })
    }
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

/// The Unix time of an HTTP date or one of RFC 3339.
fn date(text: &str) -> Option<f64> {
    let date = DateTimeParser::new().parse_timestamp(text).or_else(|_| text.parse::<Timestamp>());
    Some(date.ok()?.as_microsecond() as f64)
}

/// A reset in any of its forms: the time, whether that is a Unix time, and its precision.
fn time_of(text: &str) -> Option<(f64, bool, f64)> {
    let (time, is_instant) = match number(text) {
        Some(millis @ 1e12..) => (millis * 1e3, true),
        Some(seconds) => (seconds * SECOND, seconds >= 1e9),
        None => match text.parse::<SignedDuration>() {
            Ok(duration) => (duration.as_micros() as f64, false),
            Err(_) => (date(text)?, true),
        },
    };
    let is_whole = time % SECOND == 0.0 && !text.contains('.');
    Some((time, is_instant, if is_whole { SECOND } else { 0.0 }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Fri, 15 Jan 2027 08:00:00 GMT.
    const NOW: u64 = 1_800_000_000;

    fn observed(status: u16, lines: &str) -> Observation {
        let rates =
            [("requests", "60/minute"), ("requests", "1000/day"), ("input_tokens", "9000/minute")];
        let rates = rates.map(|(name, rate)| (name.to_owned(), rate.parse().unwrap()));
        let timing =
            Timing { now: SystemTime::UNIX_EPOCH + Duration::from_secs(NOW), latency: 0.0 };
        read(status, lines.split('|').filter_map(|line| line.split_once(':')), &rates, timing)
    }

    #[test]
    fn each_spelling_of_what_is_left_is_read() {
        for (lines, rate, reset) in [
            ("X-RateLimit-Remaining: 5|X-RateLimit-Reset: 30", 0, Some(30.0)),
            ("X-RateLimit-Remaining: 5|X-RateLimit-Reset: 1800000030", 0, Some(30.0)),
            ("X-Rate-Limit-Remaining: 5.0|X-Rate-Limit-Reset: 1800000030500", 0, Some(30.5)),
            ("RateLimit-Remaining: 5|RateLimit-Reset: 3600", 1, Some(3600.0)),
            ("RateLimit: limit=60, remaining=5, reset=30", 0, Some(30.0)),
            (r#"RateLimit: "day";r=900;t=5000, "minute";r=5;t=30"#, 0, Some(30.0)),
            (r#"RateLimit: "input_tokens"; r=5; t=30"#, 2, Some(30.0)),
            (
                "x-ratelimit-remaining-requests: 5|x-ratelimit-reset-requests: 6m0.5s",
                1,
                Some(360.5),
            ),
            ("x-ratelimit-remaining-requests: 5|x-ratelimit-reset-requests: 20ms", 0, Some(0.02)),
            (
                "anthropic-ratelimit-input-tokens-remaining: 5|anthropic-ratelimit-input-tokens-reset: 2027-01-15T08:00:30Z",
                2,
                Some(30.0),
            ),
            (
                "Date: Fri, 15 Jan 2027 07:00:00 GMT|X-RateLimit-Remaining: 5|X-RateLimit-Reset: 1799996430",
                0,
                Some(30.0),
            ),
            ("X-RateLimit-Remaining: 5", 0, None),
            ("X-RateLimit-Remaining: 5|X-RateLimit-Reset: soon", 0, None),
            ("X-RateLimit-Remaining: 5|X-RateLimit-Reset: 99999999", 0, None),
        ] {
            let found = observed(200, lines).allowances;
            let found: Vec<_> =
                found.iter().map(|(rate, it)| (*rate, it.remaining, it.reset)).collect();
            assert_eq!(found, [(rate, 5.0, reset.map(|it| it * SECOND))], "{lines}");
        }
    }

    #[test]
    fn absurd_and_stale_figures_are_ignored() {
        for lines in [
            "X-RateLimit-Remaining: -1",
            "X-RateLimit-Remaining: NaN",
            "X-RateLimit-Remaining: 1e999",
            "X-RateLimit-Remaining: |X-RateLimit-Reset: 5",
            "X-RateLimit-Remaining: 0|X-RateLimit-Reset: 1700000000",
            "X-RateLimit-Remaining: 0|Age: 30",
            "RateLimit: ;;,=r",
            "x-ratelimit-remaining-images: 0",
            "Retry-After: 30",
        ] {
            assert_eq!(observed(200, lines), Observation::default(), "{lines}");
        }
    }

    #[test]
    fn a_pause_is_read_in_each_form_and_is_at_most_a_day() {
        for (status, lines, seconds) in [
            (429, "Retry-After: 30", Some(30.0)),
            (429, "Retry-After: 0", Some(0.0)),
            (503, "retry-after: Fri, 15 Jan 2027 08:00:30 GMT", Some(30.0)),
            (429, "Retry-After: 2|retry-after-ms: 1500", Some(1.5)),
            (429, "Retry-After: 2|retry-after-ms: -5", Some(2.0)),
            (429, "Retry-After: 86401", Some(1.0)),
            (429, "Retry-After: Fri, 15 Jan 2027 07:00:00 GMT", Some(1.0)),
            (429, "", Some(1.0)),
            (503, "Retry-After: inf", None),
        ] {
            assert_eq!(observed(status, lines).pause, seconds.map(|it| it * SECOND), "{lines}");
        }
    }
}
