//! What to simulate: a limiter, a fleet and its traffic.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::fleet::{Alone, Fleet, Load};
use super::redis::RedisFleet;
use super::score::{Outcome, Score};
use super::timeline::{EPOCH, Timeline};
use crate::api::builder::Builder;
use crate::base::clock::{Micros, SECOND, micros};
use crate::base::error::Error;
use crate::base::url::StoreKind;
use crate::limit::options::Mode;
use crate::store::settings::Settings;

const MOST_NODES: usize = 2_000;
/// Each gossip node talks to every other.
const MOST_GOSSIP_NODES: usize = 200;
const MOST_CLIENTS: usize = 100_000;
const MOST_REQUESTS: f64 = 20e6;
const MOST_SYNCS: f64 = 20e6;
const MOST_MEGABYTES: f64 = 1500.0;
/// The nodes start this long before the traffic, to find each other.
const WARM_UP: Micros = 20 * SECOND;
/// The heartbeats of a large fleet are further apart.
const WARM_UP_FOR_EACH_NODE: Micros = SECOND / 50;
/// The part of the limit that a polite client uses.
const POLITE: f64 = 0.75;

/// A fleet and its traffic. Each request costs 1 and goes to a node at random.
#[derive(Clone)]
#[non_exhaustive]
pub struct Plan {
    /// Each node's limiter. Only the scheme of its store matters, and `memory://` counts alone.
    pub limiter: Builder,
    /// How many processes share the limit.
    pub nodes: usize,
    /// Clients that send at random moments, whatever the answer.
    pub flooding_clients: usize,
    /// The requests a second from each of those.
    pub flood_rate: f64,
    /// Clients that send evenly, at 75% of the limit.
    pub polite_clients: usize,
    /// How long the traffic lasts. It starts as a window does.
    pub duration: Duration,
    /// To Redis and back, or between two gossip nodes and back.
    pub round_trip: Duration,
    /// A time for which some nodes are cut off.
    pub partition: Option<Partition>,
    /// Turn it off to see what syncing only once an interval would admit.
    pub early_sends: bool,
    /// Picks the requests' moments and nodes, and the network's jitter.
    pub seed: u64,
}

/// Some nodes lose Redis or, with gossip, reach only each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    /// How many are cut off.
    pub nodes: usize,
    /// Counted from the start of the traffic.
    pub from: Duration,
    /// Counted from the start of the traffic.
    pub until: Duration,
}

enum Event {
    Request(usize),
    Partition(Partition),
}

fn require<T: PartialOrd + std::fmt::Debug>(
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::Invalid(format!("{what} must be from {least:?} to {most:?}, not {value:?}")))
}

impl Plan {
    /// Ten nodes a millisecond's round trip apart, for a minute. One client floods at 100 requests
    /// a second, and ten are polite.
    pub fn new(limiter: Builder) -> Self {
        Self {
            limiter,
            nodes: 10,
            flooding_clients: 1,
            flood_rate: 100.0,
            polite_clients: 10,
            duration: Duration::from_secs(60),
            round_trip: Duration::from_millis(1),
            partition: None,
            early_sends: true,
            seed: 1,
        }
    }

    /// Fails at once if the plan is invalid or too large.
    pub fn validate(&self) -> Result<(), Error> {
        self.settle().map(drop)
    }

    /// The store, each node's settings, and the pause between a polite client's requests.
    fn settle(&self) -> Result<(StoreKind, Settings, f64), Error> {
        let (kind, mut settings) = self.limiter.clone().name("simulated").check()?;
        let pause = |(rate, _): &(crate::limit::rate::Rate, _)| {
            rate.window as f64 / POLITE / rate.limit as f64
        };
        let polite_pause = settings.rates.iter().map(pause).fold(0.0, f64::max);
        let clients = self.flooding_clients.saturating_add(self.polite_clients);
        require("the number of clients", clients, 1..=MOST_CLIENTS)?;
        settings.max_keys = settings.max_keys.min(2 * clients + 16);
        self.check(kind, &settings, polite_pause)?;
        Ok((kind, settings, polite_pause))
    }

    /// Runs the plan, unless it is invalid or too large.
    pub fn run(&self) -> Result<Outcome, Error> {
        self.run_with_progress(|_| {})
    }

    /// Like [`run`](Self::run), and says before each request how long the traffic has lasted.
    pub fn run_with_progress(&self, mut progress: impl FnMut(Duration)) -> Result<Outcome, Error> {
        let (kind, settings, polite_pause) = self.settle()?;
        let clients = self.flooding_clients + self.polite_clients;
        let fleet = &mut *self.start_fleet(kind, &settings)?;
        let (idle, end) = (fleet.load(), EPOCH + micros(self.duration));
        let mut score = Score::new(&settings, self.flooding_clients)?;
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let pause = |client: usize, rng: &mut fastrand::Rng| match client < self.flooding_clients {
            true => -(1.0 - rng.f64()).ln() * SECOND as f64 / self.flood_rate,
            false => polite_pause,
        };
        // Kept in fractions of a microsecond, so that rounding does not change a fast rate.
        let mut due: Vec<_> =
            (0..clients).map(|client| pause(client, &mut rng) * rng.f64()).collect();
        let mut events = Timeline::new(EPOCH);
        if let Some(partition) = self.partition {
            events.add(EPOCH + micros(partition.from), Event::Partition(partition));
        }
        for (client, due) in due.iter().enumerate() {
            events.add(EPOCH.saturating_add(*due as u64), Event::Request(client));
        }
        while let Some(event) = events.next_until(end - 1) {
            progress(Duration::from_micros(events.now() - EPOCH));
            fleet.run_until(events.now());
            match event {
                Event::Partition(cut) => fleet.partition(cut.nodes, EPOCH + micros(cut.until)),
                Event::Request(client) => {
                    fleet.check(rng.usize(..self.nodes), client, 1);
                    score.offer(client, events.now());
                    due[client] += pause(client, &mut rng);
                    events.add(EPOCH.saturating_add(due[client] as u64), Event::Request(client));
                }
            }
            score.record(fleet.take_verdicts());
        }
        fleet.run_until(end);
        let Load { messages, counters } = fleet.load();
        if settings.mode != Mode::Eventual {
            fleet.run_until(end + micros(settings.timeout));
        }
        score.record(fleet.take_verdicts());
        Ok(score.finish(Load {
            messages: messages - idle.messages,
            counters: counters - idle.counters,
        }))
    }

    fn check(&self, kind: StoreKind, settings: &Settings, polite_pause: f64) -> Result<(), Error> {
        let most_nodes = if kind == StoreKind::Gossip { MOST_GOSSIP_NODES } else { MOST_NODES };
        require("the number of nodes", self.nodes, 1..=most_nodes)?;
        require("the flood's requests a second", self.flood_rate, 0.001..=1e7)?;
        require(
            "the duration",
            self.duration,
            Duration::from_millis(1)..=Duration::from_secs(86_400),
        )?;
        require(
            "the round trip",
            self.round_trip,
            Duration::from_micros(10)..=Duration::from_secs(10),
        )?;
        if let Some(Partition { nodes, from, until }) = self.partition {
            require("the number of nodes cut off", nodes, 1..=self.nodes)?;
            require("the partition's start", from, Duration::ZERO..=self.duration)?;
            require("the partition's end", until, from..=self.duration)?;
        }
        let seconds = self.duration.as_secs_f64();
        let polite = self.polite_clients as f64 * SECOND as f64 / polite_pause;
        let requests = seconds * (self.flooding_clients as f64 * self.flood_rate + polite);
        let rounds =
            (seconds + (WARM_UP / SECOND) as f64) / settings.sync_interval.as_secs_f64().min(1.0);
        let syncs = if matches!(kind, StoreKind::Redis | StoreKind::Gossip) {
            self.nodes as f64 * rounds
        } else {
            0.0
        };
        for (what, count, most) in
            [("requests", requests, MOST_REQUESTS), ("syncs", syncs, MOST_SYNCS)]
        {
            if count > most {
                return Err(Error::Invalid(format!(
                    "the plan has about {count:.0} {what}, and the most is {most:.0}; shorten it"
                )));
            }
        }
        let megabytes = self.bytes_needed(kind, settings, requests) / 1e6;
        if megabytes > MOST_MEGABYTES {
            return Err(Error::Invalid(format!(
                "the plan needs about {megabytes:.0} MB of memory, and the most is \
                 {MOST_MEGABYTES:.0}; give it fewer nodes or clients"
            )));
        }
        Ok(())
    }

    /// One process holds the tables of every node. The sizes are measured ones, rounded up.
    fn bytes_needed(&self, kind: StoreKind, settings: &Settings, requests: f64) -> f64 {
        let nodes = if kind == StoreKind::SharedMemory { 1.0 } else { self.nodes as f64 };
        let pairs = nodes * (self.flooding_clients + self.polite_clients) as f64;
        // The keys that nodes have checked. They may hear of all the others.
        let checked = pairs.min(requests);
        let for_each_rate = match kind {
            StoreKind::Memory | StoreKind::SharedMemory => 100.0 * checked,
            StoreKind::Redis if settings.mode == Mode::Eventual => 200.0 * checked + 100.0 * pairs,
            StoreKind::Redis => 300.0 * checked,
            StoreKind::Gossip => {
                // Every node holds the counts of all, for two windows, up to its bound.
                let bound = (2 * settings.max_keys).max(4096) as f64;
                let counts = requests.min(2.0 * pairs).min(bound);
                200.0 * nodes * counts + 100.0 * pairs + 3000.0 * nodes * nodes
            }
        };
        for_each_rate * settings.rates.len() as f64
    }

    /// Starts the nodes, and runs them until the traffic is due.
    fn start_fleet(&self, kind: StoreKind, settings: &Settings) -> Result<Box<dyn Fleet>, Error> {
        let warm_up = WARM_UP.max(WARM_UP_FOR_EACH_NODE * self.nodes as u64);
        let (start, latency) = (EPOCH - warm_up, micros(self.round_trip) * 5 / 11);
        let mut fleet: Box<dyn Fleet> = match kind {
            StoreKind::Memory => Box::new(Alone::new(settings, self.nodes, start)?),
            StoreKind::SharedMemory => Box::new(Alone::new(settings, 1, start)?),
            StoreKind::Redis => {
                let is_cluster =
                    settings.url.iter().any(|url| url.to_lowercase().contains("+cluster:"));
                let primaries = if is_cluster { 3 } else { 1 };
                let mut fleet = RedisFleet::new(settings, primaries, latency, start, self.seed);
                fleet.config.sends_early = self.early_sends;
                for node in 0..self.nodes {
                    fleet.run_until(start + WARM_UP / 4 * node as u64 / self.nodes as u64);
                    fleet.start(node, 0)?;
                }
                Box::new(fleet)
            }
            #[cfg(feature = "gossip")]
            StoreKind::Gossip => {
                crate::store::gossip::check_supported(settings)?;
                let Self { nodes, early_sends, seed, .. } = *self;
                Box::new(super::gossip::GossipFleet::new(
                    settings,
                    nodes,
                    latency,
                    early_sends,
                    start,
                    seed,
                )?)
            }
            #[cfg(not(feature = "gossip"))]
            StoreKind::Gossip => {
                return Err(Error::Invalid("this build has no gossip:// store".into()));
            }
        };
        fleet.run_until(EPOCH);
        if !fleet.has_converged() {
            return Err(Error::Invalid(format!(
                "the nodes did not find each other; a round trip of {:?} may be too long for them",
                self.round_trip
            )));
        }
        Ok(fleet)
    }
}
