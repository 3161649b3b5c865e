//! A limiter's health, reported through the [`metrics`](::metrics) crate.
//!
//! Call [`record`] when a scrape arrives, just before the exporter renders. Checks record nothing.

use metrics::{Label, counter, describe_counter, describe_gauge, gauge};

use crate::api::limiter::Limiter;
use crate::limit::decision::Reason;
use crate::limit::rate::join;

/// Copies the limiter's [`Stats`](crate::Stats) to the installed recorder. It never waits for the
/// store.
///
/// Each series has the labels `limiter`, the name or else the rate, and `dry_run`. A limiter from
/// `with_rate` is reported as the one that it came from.
pub fn record(limiter: &Limiter) {
    let (stats, labels) = (limiter.stats(), labels(limiter));
    for (name, help, total) in [
        ("tidegate_evictions_total", "Live keys forgotten to make room.", stats.evictions),
        ("tidegate_dropped_total", "Admitted cost that will never be stored.", stats.dropped),
        ("tidegate_overshoot_total", "Cost admitted over the limit.", stats.overshoot),
        ("tidegate_would_refuse_total", "Requests a dry run would refuse.", stats.would_refuse),
    ] {
        describe_counter!(name, help);
        counter!(name, labels.iter()).absolute(total);
    }
    for (name, help, level) in [
        ("tidegate_keys", "Keys in the table.", stats.keys),
        ("tidegate_connected", "1 if the store is answering.", stats.connected.into()),
        ("tidegate_unsent", "Admitted cost that the store has not confirmed.", stats.unsent),
        ("tidegate_behind", "1 if the store is answering, but too slowly.", stats.behind.into()),
        ("tidegate_nodes", "Live nodes with this limiter's name.", stats.nodes),
        ("tidegate_processes", "Live processes that share this node.", stats.processes),
        ("tidegate_disagreeing_nodes", "Nodes whose rates differ.", stats.disagreeing_nodes),
    ] {
        describe_gauge!(name, help);
        gauge!(name, labels.iter()).set(level as f64);
    }
    if let Some(age) = stats.last_sync_age {
        let name = "tidegate_last_sync_age_seconds";
        describe_gauge!(name, "The time since the store last answered.");
        gauge!(name, labels.iter()).set(age);
    }
    describe_counter!("tidegate_refused_total", "Requests that were refused, by any verb.");
    for reason in Reason::ALL {
        let labels = [labels[0].clone(), Label::new("reason", reason.as_str())];
        counter!("tidegate_refused_total", labels.iter()).absolute(stats.refused_for(reason));
    }
    describe_counter!(REFUSED, "Requests that a web integration refused.");
}

const REFUSED: &str = "tidegate_http_refused_total";

#[cfg(feature = "tower")]
pub(crate) fn count_refusal(limiter: &Limiter, reason: Reason) {
    counter!(REFUSED, "limiter" => label(limiter), "reason" => reason.as_str()).increment(1);
}

/// The limiter's name, or else its tables' rates. It is never a rate from `with_rate`, since one
/// for each customer would make too many series.
fn label(limiter: &Limiter) -> String {
    let rate = || join(limiter.tables().iter().map(|table| table.rate()));
    limiter.name().map_or_else(rate, str::to_owned)
}

fn labels(limiter: &Limiter) -> [Label; 2] {
    let dry_run = if limiter.shared().settings.dry_run { "true" } else { "false" };
    [Label::new("limiter", label(limiter)), Label::new("dry_run", dry_run)]
}
