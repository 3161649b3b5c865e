//! The stores that a pacer's processes share. A store only puts their entries in one order. What
//! the entries mean is up to `limit::schedule`.

mod files;
mod redis;
pub(crate) mod turn;

use std::sync::Arc;
use std::time::Instant;

use self::redis::RedisLog;
use super::settings::Settings;
use crate::base::error::Error;
use crate::base::url::StoreKind;
use crate::limit::schedule::entry::Admission;
use files::PacerFiles;
use turn::{Replica, Turn};

pub(crate) enum PacerStore {
    Files(PacerFiles),
    Redis(Arc<RedisLog>),
}

impl PacerStore {
    /// `None` for `memory://`. Rejected credentials are an error, and a store that is down is not.
    pub fn open(kind: StoreKind, settings: &Settings) -> Result<Option<Self>, Error> {
        match kind {
            StoreKind::Memory => Ok(None),
            StoreKind::SharedMemory => Ok(Some(Self::Files(PacerFiles::open(settings)?))),
            StoreKind::Redis => Ok(Some(Self::Redis(RedisLog::open(settings)?))),
            StoreKind::Gossip => Err(Error::Invalid(
                "gossip:// cannot pace, because it has no order of events; use Redis, or shm:// on \
                 one host"
                    .into(),
            )),
        }
    }

    /// Makes this process count among the pacer's, if it does not yet.
    pub fn join(&self) {
        if let Self::Redis(log) = self {
            log.join();
        }
    }

    /// How many processes have the pacer, where the store counts them.
    pub fn processes(&self) -> u64 {
        if let Self::Redis(log) = self { log.processes() } else { 1 }
    }

    /// During an outage, whether the store may have recovered, so that a turn is worth trying.
    pub fn may_be_back(&self, since: Instant) -> bool {
        if let Self::Redis(log) = self { log.has_answered(since) } else { true }
    }

    /// Applies the fleet's entries to the replica, and then this one. An error is the cause.
    pub async fn take_turn(
        &self,
        replica: &mut Replica,
        turn: Turn<'_>,
    ) -> Result<Vec<(u64, Admission)>, String> {
        match self {
            Self::Files(files) => files.take_turn(replica, turn).await,
            Self::Redis(log) => log.take_turn(replica, turn).await,
        }
    }
}
