//! Reconciling a node's counts with Redis.
//!
//! Nothing here touches a socket, a thread or the system's clock. [`Node`] and [`Leases`] are
//! given the time and their inputs and return the calls to make, so the same code runs against
//! Redis and in the simulation.

mod ask;
mod asking;
mod backlog;
mod batches;
mod budget;
mod channel;
mod credit;
mod directory;
mod inbound;
mod leases;
mod ledger;
mod node;
mod notices;
mod outage;
mod protocol;

#[cfg(all(test, not(tidegate_loom)))]
pub(crate) use ask::LeaseAsk;
pub(crate) use ask::{Answer, Ask};
pub(crate) use asking::{Checks, Driver, at_once};
#[cfg(feature = "gossip")]
pub(crate) use directory::Directory;
#[cfg(all(test, tidegate_loom))]
pub(crate) use leases::Begin;
pub(crate) use leases::Leases;
pub(crate) use node::{Config, Node};
pub(crate) use notices::listening_pause;
pub(crate) use protocol::*;
