//! The verbs that every store offers over its [`RateSet`].

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::inspect::Status;
use super::stats::Stats;
use crate::base::clock::Micros;
use crate::base::error::Error;
use crate::base::future::block_on;
use crate::limit::control::{Action, Cause, Effect, Order};
use crate::limit::decision::Decision;
use crate::limit::rate::Rate;
use crate::limit::state::Receipt;
use crate::local::rate_set::{RateSet, Request};

/// The future of a verb that waits without blocking a thread. Each ends by its deadline.
pub(crate) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Gives a limiter the store that it must use from now on.
pub(crate) type Replace = Box<dyn Fn(Arc<dyn Store>) + Send + Sync>;

/// The defaults suit a store whose tables are the only copy of the counts.
///
/// In eventual mode, checks go straight to the tables and bypass this trait. They come here only
/// when the tables' signals show an outage or another process, as after a fork. So each verb of a
/// store with a thread must restart that thread in a forked child.
pub(crate) trait Store: Send + Sync {
    fn rate_set(&self) -> &RateSet;

    /// Whether every check must come through the store, and none may go straight to the tables.
    fn judges_every_check(&self) -> bool {
        false
    }

    /// Decides if that needs no waiting. Otherwise it changes nothing.
    fn try_decide(&self, request: &mut Request) -> Option<Decision> {
        Some(self.rate_set().decide(request, false))
    }

    /// Decides by the deadline.
    fn decide(&self, request: &mut Request, _deadline: Instant) -> Decision {
        self.try_decide(request).expect("a store that can wait overrides this")
    }

    fn decide_async<'a>(
        &'a self,
        request: &'a mut Request,
        deadline: Instant,
    ) -> BoxFuture<'a, Decision> {
        Box::pin(async move { self.decide(request, deadline) })
    }

    /// Fails if a change made now would never reach the shared counts, as after `close`.
    fn require_open(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Never waits. To undo a charge, `receipts` are those of the tables that it reached.
    fn refund(&self, key: &[u8], cost: u64, receipts: Option<&[Receipt]>) -> Result<(), Error> {
        for (_, table, receipt) in self.rate_set().to_refund(receipts) {
            table.refund(key, cost, receipt);
        }
        Ok(())
    }

    fn reset(&self, key: &[u8], deadline: Instant) -> Result<(), Error> {
        block_on(self.reset_async(key, deadline))
    }

    fn reset_async<'a>(
        &'a self,
        key: &'a [u8],
        _deadline: Instant,
    ) -> BoxFuture<'a, Result<(), Error>> {
        self.rate_set().tables.iter().for_each(|table| table.reset(key));
        Box::pin(std::future::ready(change_block(self.rate_set(), Action::Lift, key, 0)))
    }

    /// Fails if the store's counts can only grow, as on `gossip://`.
    fn require_lowering(&self, _verb: &str) -> Result<(), Error> {
        Ok(())
    }

    /// Never waits. Adds cost to the receipt's sliding window, which has since become the previous
    /// one.
    fn charge_previous(
        &self,
        table: usize,
        key: &[u8],
        cost: u64,
        receipt: Receipt,
    ) -> Result<(), Error> {
        self.require_lowering("settling in a past window")?;
        self.rate_set().tables[table].charge_previous(key, cost, receipt);
        Ok(())
    }

    fn block<'a>(
        &'a self,
        key: &'a [u8],
        length: Micros,
        _deadline: Instant,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(std::future::ready(change_block(self.rate_set(), Action::Extend, key, length)))
    }

    /// Never waits. Tells the other nodes of an order that has been applied on this one.
    fn share_control(&self, _order: Order) {}

    /// The key's status in each table, under the request's rates.
    fn usage<'a>(
        &'a self,
        request: &'a Request,
        _deadline: Instant,
    ) -> BoxFuture<'a, Result<Vec<Status>, Error>> {
        let statuses = self.rate_set().tables.iter().enumerate().map(|(number, table)| {
            let (rule, state) = table.view(table.fingerprint(request.key), request.own(number));
            Status::of(table.rate_under(request.own(number)), table.algorithm, &rule, state)
        });
        Box::pin(std::future::ready(Ok(statuses.collect())))
    }

    /// Fails if the store cannot count under this rate beside the limiter's own.
    fn require_rate(&self, _built: Rate, _wanted: Rate) -> Result<(), Error> {
        Ok(())
    }

    /// Called after the tables' limits have changed.
    fn rates_changed(&self) {}

    fn flush(&self, timeout: Duration) -> Result<(), Error> {
        block_on(self.flush_async(Instant::now() + timeout))
    }

    fn flush_async(&self, _deadline: Instant) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }

    /// Fills in the statistics that the tables do not have.
    fn report(&self, _stats: &mut Stats) {}

    /// A host's table is one user's, so its store is replaced if the process changes user.
    fn when_replaced(&self, _replace: Replace) {}

    /// Joins the store as a new node if this is a forked child, and waits to catch up.
    fn after_fork(&self) {}

    /// Flushes for a bounded time counted from `started`, and leaves. Later calls do nothing.
    fn close(&self, _started: Instant) -> Result<(), Error> {
        Ok(())
    }
}

fn change_block(
    rate_set: &RateSet,
    action: Action,
    key: &[u8],
    length: Micros,
) -> Result<(), Error> {
    let (controls, ends) = (&rate_set.controls, rate_set.clock().now() + length);
    let order = action.of(controls.side().subject(key), Effect::Block(Cause::Application), ends);
    let mut orders = controls.forgetting_of_bans(&order).into_iter().chain([order]);
    orders.try_for_each(|order| controls.apply(&order)).map_err(Error::Store)
}
