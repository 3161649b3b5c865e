//! Seeded runs of a fleet on Redis, each checked against the promises.
//!
//! `TIDEGATE_SEEDS=17` replays one seed and prints its scenario, and `TIDEGATE_SEEDS=0..100000`
//! runs many.

mod blocks;
mod clocks;
mod credit;
mod history;
mod named;
mod need;
mod news;
mod permits;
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
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "TIDEGATE_SEEDS names no seed");
    seeds
}

#[test]
fn every_seed_keeps_the_promises() {
    const USUAL: u64 = 1000;
    let (runs, mut judged) = (seeds(USUAL).count(), Vec::new());
    let fails = |seed: &u64| {
        let scenario = Scenario::new(*seed);
        if runs == 1 {
            println!("{scenario:#?}");
        }
        let run = std::panic::catch_unwind(|| promises::check(&scenario, &History::of(&scenario)));
        let run = run.map(|promises| judged.extend(promises));
        run.inspect_err(|_| println!("TIDEGATE_SEEDS={seed} fails: {scenario}")).is_err()
    };
    let failed: Vec<_> = seeds(USUAL).filter(fails).take(20).collect();
    assert!(failed.is_empty(), "replay one of {failed:?} with TIDEGATE_SEEDS");

    let count = |promise| judged.iter().filter(|it| **it == promise).count();
    for (promise, _) in promises::QUOTAS {
        println!("{promise}: judged in {} of {runs} runs", count(promise));
    }
    // A replay of a few seeds is no sample.
    for (promise, quota) in promises::QUOTAS.into_iter().filter(|_| runs >= USUAL as usize) {
        assert!(100 * count(promise) >= quota * runs, "too few runs judged `{promise}`");
    }
}

/// In these runs a key that had cost waiting is used heavily just before its window ends.
#[test]
fn cost_that_may_not_wait_is_stored_after_its_window() {
    for seed in [31143, 37713, 70815, 82524, 85143, 88995] {
        let scenario = Scenario::new(seed);
        promises::check(&scenario, &History::of(&scenario));
    }
}

/// In these runs early sends to a cluster wait long for their budget.
#[test]
fn a_node_sleeps_while_it_waits_for_its_budget() {
    for seed in [5205, 5691, 63381] {
        let scenario = Scenario::new(seed);
        promises::check(&scenario, &History::of(&scenario));
    }
}

#[test]
fn a_seed_always_runs_the_same_way() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| History::of(&Scenario::new(seed)).checks);
        assert!(first == second, "seed {seed}");
    }
}
