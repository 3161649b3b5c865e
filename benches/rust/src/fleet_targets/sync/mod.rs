//! What syncing costs Redis and a node, with many keys and at a distance.
//!
//! The nodes are limiters of this process, each with its own table, threads and connections.

pub mod deploy;
pub mod distant;
pub mod locks;
pub mod traffic;
pub mod update;

use std::time::{Duration, Instant};

use tidegate::{Builder, Limiter, NodeScope};
use tidegate_testkit::{Redis, wait_until};

const ROUND_TRIP: Duration = Duration::from_millis(20);
const HOUR: Duration = Duration::from_secs(3600);

/// Every node starts here.
fn node(url: &str, rate: &str) -> Builder {
    // Otherwise their warnings would go to stderr, among the figures.
    crate::controls::silence_the_log();
    Limiter::builder(rate).name("api").store(url).node(NodeScope::Process)
}

fn four_nodes(builder: &Builder) -> [Limiter; 4] {
    let nodes = [(); 4].map(|()| builder.clone().build().unwrap());
    wait_until("the nodes see each other", || nodes.iter().all(|it| it.stats().nodes == 4));
    nodes
}

/// Calls `request` with each number in turn, so many a second, in a burst each millisecond.
fn offer(per_second: u64, seconds: u64, mut request: impl FnMut(u64)) {
    let began = Instant::now();
    for tick in 0..seconds * 1000 {
        std::thread::sleep(Duration::from_millis(tick).saturating_sub(began.elapsed()));
        (tick * per_second / 1000..(tick + 1) * per_second / 1000).for_each(&mut request);
    }
}

/// How often Redis has run a command, in scripts too.
fn calls(redis: &Redis, command: &str) -> u64 {
    let line = redis.info(&format!("cmdstat_{command}"));
    line.split([',', '=']).nth(1).map_or(0, |calls| calls.parse().unwrap())
}
