//! Seeded runs of a fleet on Redis, each checked against the promises.
//!
//! `TIDEGATE_SEEDS=17` replays one seed and prints its scenario, and `TIDEGATE_SEEDS=0..100000`
//! runs many.

mod credit;
mod history;
mod named;
mod promises;
mod reference;
mod scenario;

use std::ops::Range;

use history::History;
use scenario::Scenario;

/// The first `usual` seeds, unless the environment names others.
pub(crate) fn seeds(usual: u64) -> Range<u64> {
    let Ok(text) = std::env::var("TIDEGATE_SEEDS") else { return 0..usual };
    let number = |text: &str| text.parse().expect("TIDEGATE_SEEDS is like 17 or 0..5000");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn every_seed_keeps_the_promises() {
    let is_alone = seeds(1000).count() == 1;
    let fails = |seed: &u64| {
        let scenario = Scenario::new(*seed);
        if is_alone {
            println!("{scenario:#?}");
        }
        let run = std::panic::catch_unwind(|| promises::check(&scenario, &History::of(&scenario)));
        run.inspect_err(|_| println!("TIDEGATE_SEEDS={seed} fails: {scenario}")).is_err()
    };
    let failed: Vec<_> = seeds(1000).filter(fails).take(20).collect();
    assert!(failed.is_empty(), "replay one of {failed:?} with TIDEGATE_SEEDS");
}

#[test]
fn a_seed_always_runs_the_same_way() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| History::of(&Scenario::new(seed)).checks);
        assert!(first == second, "seed {seed}");
    }
}
