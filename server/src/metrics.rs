//! What the server counts, and the body of `/metrics`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{PoisonError, RwLock};

use ahash::HashMap;
use metrics::{Label, counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;

use crate::prometheus;
use crate::service::Service;

/// Clients choose the values, so a rule shows only so many, of so many bytes.
const MAX_VALUES: usize = 1000;
const MAX_VALUES_LENGTH: usize = 200;

/// What became of a descriptor's hits.
#[derive(Clone, Copy)]
pub enum Outcome {
    Ok,
    OverLimit,
    NearLimit,
    Shadow,
    Uncharged,
    Refunded,
}

const OUTCOMES: [&str; 6] = ["ok", "over_limit", "near_limit", "shadow", "uncharged", "refunded"];

type Counts = [AtomicU64; OUTCOMES.len()];

/// One rule's hits. Each is counted once: under its values, or else with the rest.
#[derive(Default)]
pub struct Hits {
    rest: Counts,
    by_values: RwLock<HashMap<String, Counts>>,
}

impl Hits {
    pub fn count(&self, outcome: Outcome, hits: u64, values: Option<String>) {
        // One absurd cost must not wrap a counter.
        let add = |to: &Counts| _ = to[outcome as usize].fetch_add(hits.min(1 << 32), Relaxed);
        let Some(values) = values.filter(|values| values.len() <= MAX_VALUES_LENGTH) else {
            return add(&self.rest);
        };
        let known = self.by_values.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(counts) =
            known.get(&values).or((known.len() >= MAX_VALUES).then_some(&self.rest))
        {
            return add(counts);
        }
        drop(known);
        let mut known = self.by_values.write().unwrap_or_else(PoisonError::into_inner);
        add(if known.len() < MAX_VALUES { known.entry(values).or_default() } else { &self.rest });
    }

    /// The counts by [`Outcome`] under each set of values, and then those of the rest.
    pub fn series(&self) -> Vec<(Option<String>, [u64; OUTCOMES.len()])> {
        let read = |counts: &Counts| counts.each_ref().map(|count| count.load(Relaxed));
        let known = self.by_values.read().unwrap_or_else(PoisonError::into_inner);
        let mut series: Vec<_> = known.iter().map(|it| (Some(it.0.clone()), read(it.1))).collect();
        drop(known);
        series.push((None, read(&self.rest)));
        series
    }

    fn record(&self, name: &str) {
        for (values, counts) in self.series() {
            for (number, (outcome, count)) in OUTCOMES.into_iter().zip(counts).enumerate() {
                if count > 0 || (values.is_none() && number <= Outcome::OverLimit as usize) {
                    let mut labels = vec![Label::new("limiter", name.to_owned())];
                    labels.push(Label::new("outcome", outcome));
                    labels.extend(values.clone().map(|values| Label::new("values", values)));
                    counter!(HITS, labels).absolute(count);
                }
            }
        }
    }
}

/// What became of a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Ok,
    OverLimit,
    Shadow,
    Error,
}

impl Answer {
    pub const ALL: [Self; 4] = [Self::Ok, Self::OverLimit, Self::Shadow, Self::Error];
}

const ANSWERS: [&str; 4] = ["ok", "over_limit", "shadow", "error"];

#[derive(Default)]
pub struct Totals {
    requests: [AtomicU64; ANSWERS.len()],
    pub unmatched: AtomicU64,
    pub reloads: AtomicU64,
    pub failed_loads: AtomicU64,
    /// Whether the latest rules were refused.
    pub is_stale: AtomicBool,
}

impl Totals {
    pub fn count(&self, answer: Answer) {
        self.requests[answer as usize].fetch_add(1, Relaxed);
    }

    pub fn requests(&self, answer: Answer) -> u64 {
        self.requests[answer as usize].load(Relaxed)
    }

    fn record(&self) {
        describe_counter!(REQUESTS, "Requests, by their answer.");
        for (answer, count) in ANSWERS.into_iter().zip(&self.requests) {
            counter!(REQUESTS, "answer" => answer).absolute(count.load(Relaxed));
        }
        for (name, help, total) in [
            ("tidegate_server_unmatched_total", "Descriptors with no rule.", &self.unmatched),
            ("tidegate_server_reloads_total", "Changes that were put in force.", &self.reloads),
        ] {
            describe_counter!(name, help);
            counter!(name).absolute(total.load(Relaxed));
        }
        describe_gauge!(STALE, "1 if the latest rules were refused and older ones are in force.");
        gauge!(STALE).set(u8::from(self.is_stale.load(Relaxed)));
    }
}

const HITS: &str = "tidegate_server_hits_total";
const REQUESTS: &str = "tidegate_server_requests_total";
const STALE: &str = "tidegate_server_config_stale";

/// Each scrape has a recorder of its own, so a rule that is removed takes its series with it.
pub fn render(service: &Service) -> String {
    let (recorder, rules) = (PrometheusBuilder::new().build_recorder(), service.rules.load_full());
    metrics::with_local_recorder(&recorder, || {
        service.totals.record();
        describe_counter!(HITS, "Hits on a rule, by what became of them.");
        for counter in rules.active() {
            counter.hits().record(&counter.name);
            if let Some(limiter) = counter.limiter() {
                tidegate::metrics::record(limiter);
            }
        }
        if service.response_times.is_some() {
            prometheus::record(&service.totals, &rules);
        }
    });
    let mut text = recorder.handle().render();
    if let Some(times) = &service.response_times {
        times.render(&mut text);
    }
    text
}
