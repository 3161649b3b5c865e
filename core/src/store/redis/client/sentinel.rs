//! What a sentinel says about the primary.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::fault::{Fault, FaultKind};
use super::pool::Pool;
use super::reactor::Reactor;
use super::server::Server;

pub(super) struct PrimaryReport {
    pub primary: Server,
    /// Rises with each failover, so it tells which of two sentinels is behind.
    pub epoch: u64,
}

pub(super) fn ask(
    reactor: &Arc<Reactor>,
    sentinel: &Arc<Pool>,
    service: &str,
    deadline: Instant,
) -> Result<PrimaryReport, Fault> {
    let query = |question: &str| {
        reactor.query(sentinel, redis::cmd("SENTINEL").arg(question).arg(service), deadline)
    };
    let unknown = || {
        let cause = format!("this sentinel monitors no service named `{service}`");
        Fault::new(FaultKind::Credentials, &sentinel.server, cause)
    };
    // The epoch is read first, so that an old address never comes with a new epoch. The address
    // in this reply will not do: it changes only when the failover has ended.
    let state = match query("MASTER") {
        Err(fault) if fault.message.contains("No such master") => return Err(unknown()),
        state => state?,
    };
    let state: HashMap<String, String> = redis::from_redis_value(state).unwrap_or_default();
    let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0);
    let (host, port) =
        redis::from_redis_value(query("GET-MASTER-ADDR-BY-NAME")?).map_err(|_| unknown())?;
    Ok(PrimaryReport { primary: Server::Tcp { host, port }, epoch })
}
