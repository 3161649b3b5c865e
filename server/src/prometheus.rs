//! The metrics of envoyproxy/ratelimit under its own names, for the dashboards that use them.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use metrics::{Label, counter};
use percent_encoding::percent_decode_str;

use crate::config::tree::Node;
use crate::metrics::{Answer, Outcome, Totals};
use crate::rules::Rules;

const METHOD: &str = "ShouldRateLimit";

/// Each metric of a rule, and the outcomes that it adds up.
const SUMS: [(&str, &[Outcome]); 5] = {
    use Outcome::{NearLimit, Ok, OverLimit, Shadow, Uncharged};
    [
        ("ratelimit_service_rate_limit_total_hits", &[Ok, NearLimit, Uncharged, OverLimit, Shadow]),
        ("ratelimit_service_rate_limit_within_limit", &[Ok, NearLimit, Uncharged]),
        ("ratelimit_service_rate_limit_near_limit", &[NearLimit]),
        ("ratelimit_service_rate_limit_over_limit", &[OverLimit, Shadow]),
        ("ratelimit_service_rate_limit_shadow_mode", &[Shadow]),
    ]
};

/// Gives the current recorder all but the response times.
pub fn record(totals: &Totals, rules: &Rules) {
    for (domain, node) in &rules.config.domains {
        record_below(node, domain, &mut Vec::new(), rules);
    }
    let requests = Answer::ALL.into_iter().map(|answer| totals.requests(answer)).sum();
    counter!("ratelimit_service_total_requests", "grpc_method" => METHOD).absolute(requests);
    counter!("ratelimit_service_should_rate_limit_error", "err_type" => "service_error")
        .absolute(totals.requests(Answer::Error));
    let loads = totals.reloads.load(Relaxed) + u64::from(rules.is_loaded);
    counter!("ratelimit_service_config_load_success").absolute(loads);
    counter!("ratelimit_service_config_load_error").absolute(totals.failed_loads.load(Relaxed));
}

fn record_below<'n>(node: &'n Node, domain: &str, path: &mut Vec<&'n Node>, rules: &Rules) {
    for child in &node.children {
        path.push(child);
        if let Some(number) = child.rule {
            record_rule(number, domain, path, rules);
        }
        record_below(child, domain, path, rules);
        path.pop();
    }
}

/// The labels have only the first two levels, so deeper rules add to the same series.
fn record_rule(number: usize, domain: &str, path: &[&Node], rules: &Rules) {
    let (rule, counter) = (&rules.config.rules[number], &rules.counters[number]);
    if rule.limit.is_none() || !counter.is_active() {
        return;
    }
    for (shown, counts) in counter.hits().series() {
        let mut values: Vec<_> = path.iter().map(|node| node.value.to_string()).collect();
        for (level, entry) in rule.in_metrics.iter().zip(shown.iter().flat_map(|it| it.split(',')))
        {
            let value = entry.split_once('=').map_or("", |(_, value)| value);
            values[*level] = percent_decode_str(value).decode_utf8_lossy().into();
        }
        let mut labels = vec![Label::new("domain", domain.to_owned())];
        for (label, (node, value)) in ["key1", "key2"].into_iter().zip(path.iter().zip(values)) {
            let joint = if value.is_empty() { "" } else { "_" };
            labels.push(Label::new(label, format!("{}{joint}{value}", node.key)));
        }
        for (name, outcomes) in SUMS {
            let hits = outcomes.iter().map(|outcome| counts[*outcome as usize]).sum();
            counter!(name, labels.iter()).increment(hits);
        }
    }
}

/// In seconds: Prometheus's usual ones, and three for answers that wait for no store.
const BOUNDS: [f64; 14] =
    [0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// A histogram. The `metrics` crate's would keep every sample until the next scrape.
#[derive(Default)]
pub struct ResponseTimes {
    counts: [AtomicU64; BOUNDS.len() + 1],
    nanoseconds: AtomicU64,
}

impl ResponseTimes {
    pub fn count(&self, time: Duration) {
        let bucket = BOUNDS.iter().take_while(|bound| **bound < time.as_secs_f64()).count();
        self.counts[bucket].fetch_add(1, Relaxed);
        self.nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub fn render(&self, out: &mut String) {
        let (name, label) =
            ("ratelimit_service_response_time_seconds", format!("grpc_method=\"{METHOD}\""));
        let _ = writeln!(out, "# TYPE {name} histogram");
        let (bounds, mut total) = (BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]), 0);
        for (bound, count) in bounds.zip(&self.counts) {
            total += count.load(Relaxed);
            let _ = writeln!(out, "{name}_bucket{{{label},le=\"{bound}\"}} {total}");
        }
        let sum = self.nanoseconds.load(Relaxed) as f64 / 1e9;
        let _ = writeln!(out, "{name}_sum{{{label}}} {sum}\n{name}_count{{{label}}} {total}");
    }
}
