//! Where the processes of a pacer meet. A store puts their entries in one order, and knows nothing
//! of what the entries mean.

mod files;
mod redis;
pub(crate) mod turn;

use std::sync::Arc;
use std::time::Instant;

use self::redis::Log;
use super::settings::Settings;
use crate::base::error::Error;
use crate::base::url::StoreKind;
use crate::limit::schedule::entry::Grant;
use files::Files;
use turn::{Replica, Turn};

pub(crate) enum PacerStore {
    Files(Files),
    Redis(Arc<Log>),
}

impl PacerStore {
    /// `None` for `memory://`. Rejected credentials are an error, and a store that is down is not.
    pub fn open(kind: StoreKind, settings: &Settings) -> Result<Option<Self>, Error> {
        match kind {
            StoreKind::Memory => Ok(None),
            StoreKind::SharedMemory => Ok(Some(Self::Files(Files::open(settings)?))),
            StoreKind::Redis => Ok(Some(Self::Redis(Log::open(settings)?))),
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

    /// In an outage, whether a turn is worth waiting for.
    pub fn may_be_back(&self, since: Instant) -> bool {
        if let Self::Redis(log) = self { log.has_answered(since) } else { true }
    }

    /// Applies the fleet's entries to the replica, and then this one. An error is the cause.
    pub async fn take_turn(
        &self,
        replica: &mut Replica,
        turn: Turn<'_>,
    ) -> Result<Vec<(u64, Grant)>, String> {
        match self {
            Self::Files(files) => files.take_turn(replica, turn).await,
            Self::Redis(log) => log.take_turn(replica, turn).await,
        }
    }
}
