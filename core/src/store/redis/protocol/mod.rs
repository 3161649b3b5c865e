//! Reconciling a process's counts with Redis.
//!
//! Nothing here touches a socket or a thread, and the only clock that it reads is the tables'. A
//! [`Node`] is given its inputs and returns what to do, and [`Verbs`] are a limiter's calls over
//! it, so the same code runs against Redis and in the simulation.
//!
//! | part of the node | does |
//! |---|---|
//! | `member`, `ledger` | keep one limiter, and one of its tables |
//! | `syncer` | sends counts in batches, for all the limiters with the same timing |
//! | `backlog`, `shard` | queue a syncer's updates by priority, and carry them |
//! | `traffic` | holds the node's share of the store, for updates, notices and bulk work |
//! | `store_clock`, `membership` | follow the store's time, and count the fleet |
//! | `outbox`, `listener` | post and read notices of the keys that are near their limit |
//! | `catch_up` | reads the store's records of those keys, for a limiter that missed notices |
//! | `leading`, `host_state`, `posting` | sync a host's limiter for all its processes, and carry what they tell each other |
//! | `control_sync` | reads and writes blocks and other controls, and reports the most refused keys |

mod ask;
mod backlog;
mod budget;
mod catch_up;
mod channel;
mod config;
mod control_sync;
mod health;
mod host_state;
mod leading;
mod leases;
mod ledger;
mod listener;
mod member;
mod membership;
mod messages;
mod node;
mod outbox;
mod pace;
pub(crate) mod permits;
mod posting;
mod quota_verbs;
mod shard;
mod store_clock;
mod syncer;
mod traffic;
mod verbs;
mod waiters;

#[cfg(any(test, feature = "simulation"))]
pub(crate) use ask::Caller;
#[cfg(all(test, not(tidegate_loom)))]
pub(crate) use ask::LeaseAsk;
pub(crate) use ask::{Ask, AskAttempt, AskReply};
pub(crate) use config::Config;
pub(crate) use host_state::HostState;
pub(crate) use leading::LedTables;
pub(crate) use leases::CREDIT_RETURNS;
#[cfg(all(test, tidegate_loom))]
pub(crate) use leases::{LeaseStep, Leases};

pub(crate) use messages::*;
pub(crate) use node::{Handle, Node, Output};
pub(crate) use verbs::{Driver, Verbs};
