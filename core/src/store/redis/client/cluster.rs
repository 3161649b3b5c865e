//! What Redis Cluster says about slots.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use redis::Value;

use super::fault::{Fault, FaultKind};
use super::pool::Pool;
use super::reactor::Reactor;
use super::server::Server;

pub(super) const SLOTS: u16 = 16_384;

/// The slot of keys with this hash tag, given without its braces.
pub(crate) fn hash_slot(tag: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag) % SLOTS
}

pub(super) struct ClusterShard {
    pub slots: RangeInclusive<usize>,
    pub primary: Server,
    pub replicas: Vec<Server>,
}

/// Asks one node for the slot map.
pub(super) fn ask(
    reactor: &Arc<Reactor>,
    node: &Arc<Pool>,
    deadline: Instant,
) -> Result<Vec<ClusterShard>, Fault> {
    let reply = reactor.query(node, redis::cmd("CLUSTER").arg("SLOTS"), deadline)?;
    let entries = reply.as_sequence().unwrap_or_default();
    let shards: Vec<_> =
        entries.iter().filter_map(|entry| parse_shard(entry, &node.server)).collect();
    if shards.is_empty() {
        return Err(Fault::new(
            FaultKind::NotApplied,
            &node.server,
            "the cluster has no slots assigned",
        ));
    }
    Ok(shards)
}

fn parse_shard(entry: &Value, sender: &Server) -> Option<ClusterShard> {
    let [Value::Int(first), Value::Int(last), primary, replicas @ ..] = entry.as_sequence()? else {
        return None;
    };
    let slot = |number: i64| usize::try_from(number).ok().filter(|&slot| slot < SLOTS.into());
    Some(ClusterShard {
        slots: slot(*first)?..=slot(*last)?,
        primary: parse_node(primary, sender)?,
        replicas: replicas.iter().filter_map(|replica| parse_node(replica, sender)).collect(),
    })
}

fn parse_node(node: &Value, sender: &Server) -> Option<Server> {
    let (host, port) = match node.as_sequence()? {
        [Value::BulkString(host), Value::Int(port), ..] => (str::from_utf8(host).ok()?, port),
        [Value::Nil, Value::Int(port), ..] => ("", port),
        _ => return None,
    };
    sender.announced(host, u16::try_from(*port).ok()?)
}
