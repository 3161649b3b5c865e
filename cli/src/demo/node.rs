//! One process of the fleet demo. It talks to its parent in lines:
//!
//! 1. It joins the store and says `ready` and the algorithm of each rate, or `failed` and why.
//! 2. The parent sends the Unix time of the start, in microseconds.
//! 3. It checks its share of the requests, then gives each one's time and answer, and says `done`
//!    and any trouble that it had with the store.

use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant, SystemTime};

use tidegate::{Limiter, NodeScope, Stats};

use super::{Plan, sleep_until};
use crate::Result;

/// In the environment, where other users cannot see a password.
pub const STORE_VARIABLE: &str = "TIDEGATE_STORE";

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const GATHER_WITHIN: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    plan: Plan,
    #[arg(long)]
    nodes: usize,
    #[arg(long)]
    number: usize,
    #[arg(long)]
    key: String,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result {
    let limiter = match join(options) {
        Ok(limiter) => limiter,
        Err(error) => return Ok(writeln!(out, "failed {error}")?),
    };
    let algorithms: Vec<_> = limiter.rates().iter().map(|(_, by)| by.as_str()).collect();
    let known_trouble = limiter.stats().last_error;
    writeln!(out, "ready {}", algorithms.join(" "))?;

    let Some(start) = io::stdin().lines().next() else { return Ok(()) };
    let start_unix = Duration::from_micros(start?.parse()?);
    let (now, now_unix) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?);
    let closing = limiter.clone();
    std::thread::spawn(move || {
        // The parent has every node's answers, or has died.
        let _ = io::stdin().lines().next();
        let _ = closing.close();
        std::process::exit(0);
    });

    let Options { plan, nodes, number, key } = options;
    let mut answers = Vec::new();
    for due in plan.schedule(plan.rps).skip(*number).step_by(*nodes) {
        sleep_until(now + (start_unix + due).saturating_sub(now_unix));
        answers.push((now_unix + now.elapsed(), limiter.allow(key)));
    }
    let trouble = limiter.stats().last_error.filter(|new| Some(new) != known_trouble.as_ref());
    let mut out = BufWriter::new(out);
    for (time, admitted) in answers {
        writeln!(out, "{} {admitted}", time.as_micros())?;
    }
    writeln!(out, "done {}", trouble.unwrap_or_default())?;
    out.flush()?;
    // Leaving now would shrink the fleet under nodes that are still at work.
    loop {
        std::thread::park();
    }
}

fn join(options: &Options) -> Result<Limiter> {
    let store = std::env::var(STORE_VARIABLE)?;
    // Each process stands for a host.
    let builder = options.plan.builder().node(NodeScope::Process);
    let limiter = builder.name("tidegate-demo").store(store).max_keys(1000).build()?;
    let alone = !limiter.is_shared();
    let (started, mut has_connected) = (Instant::now(), false);
    loop {
        let Stats { connected, nodes, last_error, .. } = limiter.stats();
        has_connected |= connected;
        if alone || (connected && nodes >= options.nodes as u64) {
            return Ok(limiter);
        }
        if !has_connected && started.elapsed() > CONNECT_WITHIN {
            let cause = last_error.unwrap_or_else(|| "it does not answer".into());
            return Err(format!("cannot reach the store: {cause}").into());
        }
        if started.elapsed() > GATHER_WITHIN {
            return Err(format!("only {nodes} of the processes found each other").into());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
