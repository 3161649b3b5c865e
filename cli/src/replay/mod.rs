//! `tidegate replay`: whom a limit would have hit.
//!
//! Clients do not affect each other. So the log is first read into each client's arrival times,
//! which are then played in order, one client after another. No key is ever evicted, and lines
//! may come in any order.

mod amount;
mod arrivals;
mod client;
mod line;
mod log;
mod peaks;
mod player;
pub mod progress;
mod request;
mod rows;
mod trial;

use std::io::{self, Write};
use std::path::PathBuf;

use jiff::tz::TimeZone;
use serde_json::{Value, json};

use crate::Result;
use crate::output::{self, counted, percent};
use crate::rules::Rules;
use log::Log;
use peaks::Peaks;
use progress::Progress;
use request::{Selection, label};
use trial::{Totals, Trial};

#[derive(clap::Args)]
pub struct Options {
    /// The limit to try for each client, such as 100/minute or "10/s burst 20; 1000/day". Repeat it
    /// to compare limits, or leave it out to see the clients' peak rates
    #[arg(long)]
    rate: Vec<String>,
    #[command(flatten)]
    rules: Rules,
    /// How many of the most affected clients to list
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Access logs in text, JSON lines or CSV, plain or gzip; - is standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result {
    let Options { rate: rates, rules, selection, .. } = options;
    if rates.is_empty() && rules.algorithm.is_some() {
        return Err("--algorithm needs a --rate to apply".into());
    }
    let trials = rates.iter().map(|rate| Trial::new(rules.builder(rate), options.top));
    let mut trials = trials.collect::<Result<Vec<_>>>()?;
    let time_zone = rules.checked_time_zone()?;
    let zone = time_zone.as_deref().map_or(Ok(TimeZone::UTC), TimeZone::get)?;

    let mut progress = Progress::new();
    let mut log = Log::read(&options.files, selection, zone, &mut progress)?;
    let totals = Totals { requests: log.requests, clients: log.clients.len() as u64 };
    let (mut peaks, mut played) = (Peaks::default(), 0);
    let mut step = || {
        played += 1;
        let all = totals.requests * rates.len().max(1) as u64;
        progress.step(|| format!("replaying: {}", percent(played, all)));
    };
    for (client, arrivals) in log.clients.drain() {
        let arrivals = arrivals.sorted();
        for trial in &mut trials {
            trial.add(&client, &arrivals, &mut step)?;
        }
        if trials.is_empty() {
            peaks.add(&arrivals);
            arrivals.iter().for_each(|_| step());
        }
    }
    trials.iter_mut().for_each(Trial::rank);
    drop(progress);

    if options.json {
        if let Some(warning) = log.proxy_warning() {
            let _ = writeln!(io::stderr(), "tidegate: {warning}");
        }
        let figures = match &trials[..] {
            [] => json!({ "peaks": peaks.json() }),
            [trial] => trial.json(),
            _ => json!({ "comparison": trials.iter().map(Trial::json).collect::<Value>() }),
        };
        let Totals { requests, clients } = totals;
        let common = json!({ "requests": requests, "clients": clients, "time_zone": time_zone });
        let parts = [common, figures, log.json()];
        let fields = parts.iter().filter_map(Value::as_object).flatten();
        return Ok(output::json(out, &fields.map(|(name, it)| (name, it.clone())).collect())?);
    }
    let (requests, clients) =
        (counted(totals.requests, "request"), counted(totals.clients, "client"));
    match &trials[..] {
        [] => {
            let cost = selection.cost.as_ref().map(|cost| format!(", in units of {}", label(cost)));
            let cost = cost.unwrap_or_default();
            writeln!(out, "The peak rates of {clients}, from {requests}{cost}:\n")?;
            peaks.write(out)?;
        }
        [trial] => trial.write(totals, out)?,
        _ => {
            writeln!(out, "Of {requests} from {clients}:\n")?;
            trial::compare(&trials, totals, out)?;
        }
    }
    writeln!(out)?;
    Ok(log.write(out)?)
}
