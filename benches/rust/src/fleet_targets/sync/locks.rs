//! How long `stats` and `refund` take, with few keys unsent and with many.

use std::time::{Duration, Instant};

use tidegate_testkit::Redis;

use super::node;
use crate::fleet_targets::Figure;
use crate::timing::quantile;

/// In µs: the median and the 99th percentile of each verb, while the node works through its keys.
fn times(keys: u64) -> [[f64; 2]; 2] {
    let redis = Redis::start();
    let limiter = node(&redis.url(), "1000/hour").build().unwrap();
    (0..keys).for_each(|key| assert!(limiter.allow(key)));
    let time = |verb: &dyn Fn()| {
        std::thread::sleep(Duration::from_millis(1));
        let began = Instant::now();
        verb();
        began.elapsed().as_secs_f64() * 1e6
    };
    let both = |key| [time(&|| _ = limiter.stats()), time(&|| limiter.refund(key, 1).unwrap())];
    let samples: Vec<_> = (0..500_u64).map(both).collect();
    redis.kill();
    let of = |verb: usize, part| quantile(samples.iter().map(|it| it[verb]).collect(), part);
    [0, 1].map(|verb| [of(verb, 0.5), of(verb, 0.99)])
}

pub fn measure() -> Vec<Figure> {
    let [few, many] = [50_000, 1_000_000].map(times);
    let figure = |(number, verb): (usize, &str)| {
        let ([median, tail], [its_median, its_tail]) = (many[number], few[number]);
        Figure::new(
            format!("`{verb}` with a million keys: median and p99, µs"),
            format!("{median:.0}, {tail:.0}"),
            format!("p99 under 5000; with 50,000 keys {its_median:.0}, {its_tail:.0}"),
            tail < 5000.0,
        )
    };
    ["stats", "refund"].into_iter().enumerate().map(figure).collect()
}
