//! `tidegate demo`: a limit at work, in this process or in several.

mod alone;
mod fleet;
pub mod node;

use std::io::Write;
use std::time::{Duration, Instant};

use clap::value_parser;
use tidegate::{Builder, Mode};

use crate::rules::Rules;
use crate::{Launcher, Result};

const MOST_REQUESTS: f64 = 10_000_000.0;

#[derive(clap::Args)]
pub struct Options {
    /// Start this many processes that share one limit [default with --store: 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=256))]
    nodes: Option<u32>,
    /// The store that they share [default: shm:// in a temporary folder]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The limit [default: 20/second, or 100/minute for several processes]
    #[arg(long)]
    rate: Option<String>,
    /// Requests a second from the abusive client [default: 200, or 1000 for several processes]
    #[arg(long, value_name = "N", value_parser = positive)]
    rps: Option<f64>,
    /// How long the traffic lasts
    #[arg(long, value_name = "N", default_value_t = 2.0, value_parser = positive)]
    seconds: f64,
    #[command(flatten)]
    rules: Rules,
    /// eventual, leased or strict
    #[arg(long, default_value_t = Mode::Eventual)]
    mode: Mode,
}

fn positive(text: &str) -> std::result::Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (0.001..=1e7).contains(number));
    number.ok_or("write a number from 0.001 to 10000000, without separators")
}

pub fn run(options: &Options, launcher: Launcher, out: &mut impl Write) -> Result {
    let nodes = options.nodes.or(options.store.as_ref().map(|_| 4));
    let (rate, rps) = if nodes.is_some() { ("100/minute", 1000.0) } else { ("20/second", 200.0) };
    let plan = Plan {
        rate: options.rate.as_deref().unwrap_or(rate).to_owned(),
        rules: options.rules.clone(),
        mode: options.mode,
        rps: options.rps.unwrap_or(rps),
        seconds: options.seconds,
    };
    if plan.rps * plan.seconds > MOST_REQUESTS {
        return Err("--rps times --seconds is over the demo's maximum, 10,000,000 requests".into());
    }
    match nodes {
        Some(nodes) => fleet::run(&plan, nodes, options.store.as_deref(), launcher, out),
        None => alone::run(&plan, out),
    }
}

/// The limit and the traffic.
#[derive(clap::Args)]
struct Plan {
    #[arg(long)]
    rate: String,
    #[command(flatten)]
    rules: Rules,
    #[arg(long)]
    mode: Mode,
    #[arg(long)]
    rps: f64,
    #[arg(long)]
    seconds: f64,
}

impl Plan {
    fn builder(&self) -> Builder {
        self.rules.builder(&self.rate).store("memory://").mode(self.mode)
    }

    /// When requests are due at this pace, from the start.
    fn schedule(&self, per_second: f64) -> impl Iterator<Item = Duration> {
        let times = (0_u32..).map(move |number| f64::from(number) / per_second);
        times.take_while(|time| *time < self.seconds).map(Duration::from_secs_f64)
    }
}

fn sleep_until(time: Instant) {
    std::thread::sleep(time.saturating_duration_since(Instant::now()));
}
