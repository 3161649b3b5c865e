//! The combinations of store, mode and interval to compare.

use std::fmt;
use std::time::Duration;

use tidegate::{Builder, Mode, OnOutage};

use super::Options;
use crate::Result;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Store {
    #[value(alias = "redis://")]
    Redis,
    #[value(name = "redis+cluster", alias = "redis+cluster://")]
    RedisCluster,
    #[value(alias = "gossip://")]
    Gossip,
    #[value(alias = "shm://")]
    Shm,
    #[value(alias = "memory://")]
    Memory,
}

impl Store {
    pub fn name(self) -> &'static str {
        match self {
            Self::Redis => "redis",
            Self::RedisCluster => "redis+cluster",
            Self::Gossip => "gossip",
            Self::Shm => "shm",
            Self::Memory => "memory",
        }
    }

    fn is_redis(self) -> bool {
        matches!(self, Self::Redis | Self::RedisCluster)
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Setup {
    pub store: Store,
    pub mode: Mode,
    /// `None` where it makes no difference.
    pub interval: Option<Duration>,
    pub early_sends: bool,
}

impl Setup {
    pub fn apply(self, limiter: Builder, on_outage: Option<OnOutage>) -> Builder {
        let mut limiter = limiter.store(format!("{}://", self.store.name())).mode(self.mode);
        if let Some(interval) = self.interval {
            limiter = limiter.sync_interval(interval);
        }
        match on_outage.filter(|_| self.store.is_redis()) {
            Some(policy) => limiter.on_outage(policy),
            None => limiter,
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (store, only) = (self.store.name(), if self.early_sends { "" } else { " only" });
        match self.interval.map(humantime::format_duration) {
            Some(interval) => write!(f, "{store} every {interval}{only}"),
            None if self.store.is_redis() => write!(f, "{store} {}", self.mode),
            None if self.store == Store::Memory => write!(f, "{store} (each alone)"),
            None => f.write_str(store),
        }
    }
}

/// Each option varies only for the stores and modes that it affects. There is at least one.
pub fn all(options: &Options) -> Result<Vec<Setup>> {
    let needs_redis =
        options.mode.iter().any(|mode| *mode != Mode::Eventual) || options.on_outage.is_some();
    if needs_redis && !options.store.iter().any(|store| store.is_redis()) {
        return Err("--mode and --on-outage apply to Redis, which --store does not name".into());
    }
    let mut setups = Vec::new();
    for &store in &options.store {
        for &mode in if store.is_redis() { &options.mode[..] } else { &[Mode::Eventual] } {
            if mode != Mode::Eventual || matches!(store, Store::Shm | Store::Memory) {
                setups.push(Setup { store, mode, interval: None, early_sends: true });
                continue;
            }
            for early_sends in options.early_sends.iter().map(|switch| *switch == Switch::On) {
                let every = |interval: &Duration| Setup {
                    store,
                    mode,
                    interval: Some(*interval),
                    early_sends,
                };
                setups.extend(options.interval.iter().map(every));
            }
        }
    }
    Ok(setups)
}
