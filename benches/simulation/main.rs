//! The simulation beside real processes on loopback, under the same flood.

use std::net::UdpSocket;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use tidegate::simulation::{Partition, Plan};
use tidegate::{Algorithm, Builder, Limiter};
use tidegate_testkit::{Proxy, Redis};

const NODES: usize = 10;
const FLOOD_RATE: f64 = 100.0;
const DURATION: Duration = Duration::from_secs(120);
const PARTITION_FROM: Duration = Duration::from_secs(30);
const TIME_TO_GATHER: u64 = 15;
const SEEDS: u64 = 20;

struct Row {
    label: &'static str,
    /// Each node's store.
    urls: Vec<String>,
    interval: Duration,
    partition: Option<Partition>,
}

fn limiter(url: &str, interval: Duration) -> Builder {
    let limiter = Limiter::builder("100/minute").algorithm(Algorithm::SlidingWindow);
    limiter.name("flood").store(url).sync_interval(interval).max_keys(100)
}

fn unix_now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

fn sleep_until(unix: Duration) {
    std::thread::sleep(unix.saturating_sub(unix_now()));
}

/// One node: it is sent its part of the flood at random moments, and prints how many it admitted.
fn serve(url: &str, interval: Duration, start: Duration) {
    // As in the simulation, the nodes' rounds are not in step.
    std::thread::sleep(interval.mul_f64(fastrand::f64()));
    let limiter = limiter(url, interval).build().unwrap();
    sleep_until(start);
    assert_eq!(limiter.stats().nodes, NODES as u64, "the nodes did not find each other");
    let pause =
        || Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() * NODES as f64 / FLOOD_RATE);
    let moments = std::iter::successors(Some(start + pause()), |last| Some(*last + pause()));
    let admits = |moment: &Duration| {
        sleep_until(*moment);
        limiter.allow("flooder")
    };
    println!("{}", moments.take_while(|moment| *moment < start + DURATION).filter(admits).count());
    sleep_until(start + DURATION);
}

impl Row {
    fn start(&self, start: Duration) -> Vec<Child> {
        let times = [self.interval, start].map(|time| time.as_millis().to_string());
        let node = |url| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.arg(url).args(&times).stdout(Stdio::piped()).stderr(Stdio::piped());
            command.spawn().unwrap()
        };
        self.urls.iter().map(node).collect()
    }

    /// The least and the most admitted, over several seeds.
    fn simulate(&self) -> (u64, u64) {
        let mut plan = Plan::new(limiter(&self.urls[0], self.interval));
        (plan.nodes, plan.flood_rate, plan.polite_clients) = (NODES, FLOOD_RATE, 0);
        (plan.duration, plan.partition) = (DURATION, self.partition);
        plan.early_sends = !self.urls[0].contains("early_sends=false");
        let run = |seed| {
            plan.seed = seed;
            plan.run().unwrap().flood.admitted
        };
        (1..=SEEDS).map(run).fold((u64::MAX, 0), |(least, most), it| (least.min(it), most.max(it)))
    }
}

fn gossip(label: &'static str, seconds: u64, early_sends: bool, ports: &[u16]) -> Row {
    let secret = format!("{:032x}", fastrand::u128(..));
    let url = |port| {
        let seed = ports[0];
        format!(
            "gossip://127.0.0.1:{port}?peers=127.0.0.1:{seed}&secret={secret}&early_sends={early_sends}"
        )
    };
    let (urls, interval) = (ports.iter().map(url).collect(), Duration::from_secs(seconds));
    Row { label, urls, interval, partition: None }
}

fn admitted(node: Child) -> u64 {
    let output = node.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

fn main() {
    if let [url, interval, start] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        let [interval, start] =
            [interval, start].map(|time| Duration::from_millis(time.parse().unwrap()));
        return serve(url, interval, start);
    }
    let (whole, split) = (Redis::start(), Redis::start());
    let proxy = Proxy::start(&split);
    let sockets = [(); 2 * NODES].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let ports = sockets.map(|socket| socket.local_addr().unwrap().port());
    let interval = Duration::from_millis(100);
    let rows = [
        Row { label: "Redis", urls: vec![whole.url(); NODES], interval, partition: None },
        Row {
            label: "Redis, with the partition",
            urls: (0..NODES)
                .map(|node| if node < NODES / 2 { proxy.url() } else { split.url() })
                .collect(),
            interval,
            partition: Some(Partition { nodes: NODES / 2, from: PARTITION_FROM, until: DURATION }),
        },
        gossip("gossip every 5 s", 5, true, &ports[..NODES]),
        gossip("gossip every 5 s, no early sends", 5, false, &ports[NODES..]),
    ];
    let start = Duration::from_secs((unix_now().as_secs() + TIME_TO_GATHER).next_multiple_of(60));
    let fleets = rows.each_ref().map(|row| row.start(start));
    sleep_until(start + PARTITION_FROM);
    proxy.black_hole();
    let real = fleets.map(|nodes| nodes.into_iter().map(admitted).sum::<u64>());

    println!("| admitted, of an exact 200 | simulated, {SEEDS} seeds | real processes |");
    println!("|---|---|---|");
    for (row, real) in rows.iter().zip(real) {
        let (least, most) = row.simulate();
        println!("| {} | {least} to {most} | {real} |", row.label);
    }
}
