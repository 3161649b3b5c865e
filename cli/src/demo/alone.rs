//! One process: an abusive and a polite client, and the time that a check takes.

use std::hint::black_box;
use std::io::Write;
use std::time::{Duration, Instant};

use tidegate::Limiter;

use super::{Plan, sleep_until};
use crate::Result;
use crate::output::{described, grouped};

const CLIENTS: [&str; 2] = ["abusive", "polite"];
const ROWS: u32 = 4;

const TIMED_KEYS: u32 = 10_000;
const TIMED_ROUNDS: usize = 51;

#[derive(Clone, Copy, Default)]
struct Tally {
    sent: u64,
    admitted: u64,
}

pub fn run(plan: &Plan, out: &mut impl Write) -> Result {
    let limiter = plan.builder().build()?;
    let rates = limiter.rates();
    let paces = rates.iter().map(|(rate, _)| rate.limit() as f64 / rate.window().as_secs_f64());
    let polite_pace = (paces.fold(f64::INFINITY, f64::min) / 2.0).min(plan.rps);
    writeln!(out, "The limit is {} for each client.", described(&rates))?;
    writeln!(out, "One sends {} requests a second; the other keeps well within it.\n", plan.rps)?;
    writeln!(out, "{:12}{:>24}{:>24}", "", "abusive client", "polite client")?;
    writeln!(out, "{:>12}{1:>14}{2:>10}{1:>14}{2:>10}", "seconds", "admitted", "refused")?;

    let mut schedules = [plan.rps, polite_pace].map(|pace| plan.schedule(pace).peekable());
    let (start, mut totals) = (Instant::now(), [Tally::default(); 2]);
    let edge = |row| Duration::from_secs_f64(plan.seconds * f64::from(row) / f64::from(ROWS));
    for row in 0..ROWS {
        let mut tallies = [Tally::default(); 2];
        while let Some((due, client)) = (0..CLIENTS.len())
            .filter_map(|client| Some((*schedules[client].peek()?, client)))
            .min()
            .filter(|(due, _)| *due < edge(row + 1))
        {
            schedules[client].next();
            sleep_until(start + due);
            let admitted = limiter.allow(CLIENTS[client]);
            for tally in [&mut tallies[client], &mut totals[client]] {
                tally.sent += 1;
                tally.admitted += u64::from(admitted);
            }
        }
        let [from, to] = [row, row + 1].map(|row| edge(row).as_secs_f64());
        write_row(out, &format!("{from:.2}-{to:.2}"), tallies)?;
    }
    write_row(out, "total", totals)?;

    let (admitting, refusing) = time_checks(plan)?;
    let keys = grouped(TIMED_KEYS.into());
    writeln!(out, "\nOne check, on one thread of this machine:")?;
    writeln!(out, "  {admitting:6.1} ns to admit, over {keys} clients")?;
    writeln!(out, "  {refusing:6.1} ns to refuse a flood from one")?;
    if cfg!(debug_assertions) {
        writeln!(out, "This is a debug build; one made with --release is many times faster.")?;
    }
    Ok(writeln!(out, "\nTo share one limit among four processes, add --nodes 4.")?)
}

fn write_row(out: &mut impl Write, label: &str, tallies: [Tally; 2]) -> std::io::Result<()> {
    write!(out, "{label:>12}")?;
    for Tally { sent, admitted } in tallies {
        write!(out, "{:>14}{:>10}", grouped(admitted), grouped(sent - admitted))?;
    }
    writeln!(out)
}

/// Nanoseconds to admit and to refuse, with the demo's algorithm and a limit that ensures each.
fn time_checks(plan: &Plan) -> Result<(f64, f64)> {
    let algorithm = plan.builder().build()?.rates()[0].1;
    let limiter = |rate| Limiter::builder(rate).algorithm(algorithm).build();
    let keys = (0..TIMED_KEYS).map(|client| format!("198.18.{}.{}", client / 256, client % 256));
    let keys: Vec<_> = keys.collect();
    let (generous, strict) = (limiter("1000/hour")?, limiter("1/hour")?);
    let admitting = median_nanoseconds(&keys, |key| generous.allow(key));
    Ok((admitting, median_nanoseconds(&keys, |_| strict.allow(black_box(&keys[0])))))
}

fn median_nanoseconds(keys: &[String], check: impl Fn(&str) -> bool) -> f64 {
    let mut rounds = [(); TIMED_ROUNDS].map(|()| {
        let start = Instant::now();
        black_box(keys.iter().filter(|key| check(key)).count());
        start.elapsed()
    });
    rounds.sort_unstable();
    rounds[TIMED_ROUNDS / 2].as_secs_f64() * 1e9 / keys.len() as f64
}
