//! What a fleet on Redis costs and knows, against the figures it must reach.

mod figure;
mod flood;
mod job;
mod limiters;
mod many_keys;
mod new_node;
mod strict;
mod sync;
mod waiters;

use std::path::PathBuf;

use clap::Parser;
use tidegate::Algorithm;

use crate::timing::table;
use figure::Figure;
pub use job::serve;
use sync::traffic::Spread;

/// Measures what a fleet on Redis costs and knows.
#[derive(Parser)]
#[command(name = "benches/rust/run fleet", no_binary_name = true)]
struct Options {
    /// Run only the rows whose names contain one of these
    filters: Vec<String>,
    /// This program built against release 0.1.0, as the peer of `strict/loopback`
    #[arg(long, value_name = "PROGRAM")]
    released: Option<PathBuf>,
    /// The algorithms of `many-keys`, `new-node`, `outage-flood`, `sync/update` and
    /// `sync/distant/throughput` [default: all]
    #[arg(long, value_delimiter = ',')]
    algorithms: Vec<Algorithm>,
    /// Print the rows' names and run nothing
    #[arg(long)]
    list: bool,
}

type Measure = fn(&Options) -> Vec<Figure>;

const ROWS: [(&str, Measure); 22] = [
    ("limiters/idle", |_| limiters::idle()),
    ("limiters/build/thousand", |_| limiters::build(1_000, 1.0)),
    ("limiters/build/ten-thousand", |_| limiters::build(10_000, 10.0)),
    ("strict/distant", |_| strict::distant()),
    ("strict/loopback", |options| strict::loopback(options.released.as_deref())),
    ("many-keys", |options| many_keys::measure(&options.algorithms)),
    ("new-node", |options| options.algorithms.iter().copied().map(new_node::measure).collect()),
    ("outage-flood", |options| flood::measure(&options.algorithms)),
    ("waiters/queue", |_| waiters::queue()),
    ("waiters/four-processes", |_| waiters::four_processes()),
    ("sync/update", |options| {
        options.algorithms.iter().copied().flat_map(sync::update::measure).collect()
    }),
    ("sync/memory", |_| sync::update::memory()),
    ("sync/load/buckets", |_| sync::traffic::load(Algorithm::TokenBucket, Spread::Even)),
    ("sync/load/zipf", |_| sync::traffic::load(Algorithm::TokenBucket, Spread::Zipf)),
    ("sync/load/windows", |_| sync::traffic::load(Algorithm::FixedWindow, Spread::Even)),
    ("sync/flooder", |_| sync::traffic::flooder()),
    ("sync/distant/throughput", |options| {
        options.algorithms.iter().copied().map(sync::distant::throughput).collect()
    }),
    ("sync/distant/small-limits", |_| sync::distant::small_limits()),
    ("sync/distant/short-windows", |_| sync::distant::short_windows()),
    ("sync/distant/usage-and-close", |_| sync::distant::usage_and_close()),
    ("sync/deploy", |_| sync::deploy::measure()),
    ("sync/locks", |_| sync::locks::measure()),
];

pub fn run(arguments: &[&str]) {
    let mut options = Options::parse_from(arguments);
    if options.algorithms.is_empty() {
        options.algorithms = Algorithm::ALL.into();
    }
    let filters = &options.filters;
    let is_chosen =
        |name: &str| filters.is_empty() || filters.iter().any(|part| name.contains(part));
    let rows: Vec<_> = ROWS.into_iter().filter(|(name, _)| is_chosen(name)).collect();
    if rows.is_empty() {
        eprintln!("no row's name contains any of {filters:?}; --list shows them");
        std::process::exit(2);
    }
    if options.list {
        return rows.iter().for_each(|(name, _)| println!("{name}"));
    }

    table(&["row", "figure", "measured", "target", "met"]);
    let (mut judged, mut missed) = (0, 0);
    for (name, measure) in rows {
        for figure in measure(&options) {
            println!("| {name} | {figure} |");
            judged += usize::from(figure.is_met.is_some());
            missed += usize::from(figure.is_met == Some(false));
        }
    }
    println!("\nFigures that miss their target: {missed} of {judged}.");
}
