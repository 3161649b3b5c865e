//! The stores under test, and fleets of limiters on them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tempfile::TempDir;
use tidegate::{Algorithm, Builder, Limiter, ManualClock, Mode, NodeScope};
use tidegate_testkit::{PATIENCE, Redis, wait_until};

/// Midnight UTC on 2 January 2030.
const MIDNIGHT: Duration = Duration::from_secs(21_916 * 24 * 3600);

pub enum Stage {
    Memory,
    Shm(TempDir),
    Redis(Box<Redis>, Mode),
    #[cfg(feature = "gossip")]
    Gossip,
}

impl Stage {
    pub fn shm() -> Self {
        Self::Shm(TempDir::new().unwrap())
    }

    pub fn redis(mode: &str) -> Self {
        Self::Redis(Box::new(Redis::start()), mode.parse().unwrap())
    }

    fn mode(&self) -> Mode {
        if let Self::Redis(_, mode) = self { *mode } else { Mode::Eventual }
    }

    fn offers(&self, algorithm: Algorithm) -> bool {
        algorithm != Algorithm::TokenBucket
            || matches!(self, Self::Memory | Self::Shm(_) | Self::Redis(..))
    }

    /// Whether each node's every answer takes in all that the others have done.
    pub fn is_exact(&self) -> bool {
        matches!(self, Self::Memory | Self::Shm(_) | Self::Redis(_, Mode::Strict))
    }

    /// A fleet with a name of its own, on a manual clock at midnight, with the default algorithm.
    pub fn fleet(&self, rate: &str) -> Fleet<'_> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Fleet {
            stage: self,
            name: format!("fleet {}", NEXT.fetch_add(1, Relaxed)),
            rate: rate.into(),
            algorithm: None,
            time_zone: None,
            clock: Some(ManualClock::at(MIDNIGHT)),
            #[cfg(feature = "gossip")]
            addresses: (tidegate_testkit::Port::reserve(), AtomicU32::new(2)),
        }
    }

    /// A fleet for each algorithm that the store offers.
    pub fn fleets(&self, rate: &str) -> impl Iterator<Item = Fleet<'_>> {
        let offered = Algorithm::ALL.into_iter().filter(|algorithm| self.offers(*algorithm));
        offered.map(move |algorithm| self.fleet(rate).using(algorithm))
    }
}

pub struct Fleet<'s> {
    stage: &'s Stage,
    pub name: String,
    rate: String,
    pub algorithm: Option<Algorithm>,
    time_zone: Option<&'static str>,
    clock: Option<ManualClock>,
    /// A port reserved on 127.0.0.1, and the next loopback address on which a node binds it.
    #[cfg(feature = "gossip")]
    addresses: (tidegate_testkit::Port, AtomicU32),
}

impl Fleet<'_> {
    pub fn using(self, algorithm: Algorithm) -> Self {
        // Shown only if the test fails.
        println!("with {algorithm}");
        Self { algorithm: Some(algorithm), ..self }
    }

    pub fn in_zone(self, name: &'static str) -> Self {
        Self { time_zone: Some(name), ..self }
    }

    /// Starts its clock this long after midnight UTC on 2 January 2030.
    pub fn later_by(self, time: Duration) -> Self {
        Self { clock: Some(ManualClock::at(MIDNIGHT + time)), ..self }
    }

    pub fn on_real_clock(self) -> Self {
        Self { clock: None, ..self }
    }

    pub fn clock(&self) -> &ManualClock {
        self.clock.as_ref().expect("a manual clock")
    }

    /// The URL for one more node.
    pub fn url(&self) -> String {
        match self.stage {
            Stage::Memory => "memory://".into(),
            Stage::Shm(folder) => format!("shm://{}/store", folder.path().display()),
            Stage::Redis(redis, _) => redis.url(),
            #[cfg(feature = "gossip")]
            Stage::Gossip => {
                let (port, host) =
                    (self.addresses.0.number(), self.addresses.1.fetch_add(1, Relaxed));
                let peers: Vec<_> = (2..host).map(|peer| format!("127.0.0.{peer}")).collect();
                let peers = peers.join(",");
                format!("gossip://127.0.0.{host}:{port}?peers={peers}&secret=only-for-these-tests")
            }
        }
    }

    pub fn builder(&self) -> Builder {
        let builder = Limiter::builder(&self.rate).name(&self.name).store(self.url());
        let builder = builder.node(NodeScope::Process);
        let builder = builder.mode(self.stage.mode()).timeout(PATIENCE).max_keys(1000);
        // Two missed syncs are an outage, and a loaded machine can hold Redis up for a while.
        let is_redis = matches!(self.stage, Stage::Redis(..));
        let builder = if is_redis { builder.sync_interval(crate::SECOND * 2) } else { builder };
        let builder = self.algorithm.into_iter().fold(builder, Builder::algorithm);
        let builder = self.time_zone.into_iter().fold(builder, Builder::time_zone);
        self.clock.iter().fold(builder, Builder::clock)
    }

    pub fn node(&self) -> Limiter {
        self.builder().build().unwrap()
    }

    /// Nodes that all know of each other.
    pub fn nodes<const N: usize>(&self) -> [Limiter; N] {
        let nodes = [(); N].map(|()| self.node());
        let gathered = || nodes.iter().all(|node| node.stats().nodes == N as u64);
        wait_until("the nodes have met", gathered);
        nodes
    }
}
