//! A ledger is all that a node keeps and does to sync one table with the store.
//!
//! | part | does |
//! |---|---|
//! | `state` | holds all that the others work on |
//! | `keys` | remembers where each key stands, by slot |
//! | `collecting`, `passes` | find the keys that checks have changed, and decide which may wait |
//! | `outrunning` | keeps a client from hiding a bucket's use in the cost that waits |
//! | `refusals` | reads refused keys again, and gives them their shares for an outage |
//! | `sending` | turns unsent cost into updates |
//! | `receiving` | takes in the store's reports and other nodes' notices |
//! | `journaling` | keeps a host's updates where another process can take them over |
//! | `adjustments` | keeps an old report from undoing a refund or a reset |

mod adjustments;
mod collecting;
mod journaling;
mod keys;
mod outrunning;
mod passes;
mod receiving;
mod refusals;
mod sending;
mod state;

pub(super) use journaling::InDoubt;
pub(crate) use passes::FlushScope;
pub(super) use sending::{Delay, RestoreSource};
pub(super) use state::{Ledger, Totals};
