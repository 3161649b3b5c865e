//! The verbs that look after one key: its usage, its block, and its reset.

use super::ask::strict_ask;
use super::control_sync::ControlPosition;
use super::messages::{BatchEntry, Change};
use super::node::Node;
use super::verbs::{Driver, Verbs};
use super::waiters::Topic;
use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::limit::control::{Action, Cause, EVERY_KEY, Effect, Order};
use crate::limit::state::{Receipt, Usage};
use crate::local::rate_set::Request;
use crate::store::inspect::Status;

const BLOCK: Effect = Effect::Block(Cause::Application);

impl<D: Driver> Verbs<D> {
    /// Reads a key's usage from the store. That includes all that this node has admitted, and
    /// leaves out the credit that it holds.
    pub(crate) async fn usage(
        &self,
        request: &Request<'_>,
        deadline: Micros,
    ) -> Result<Vec<Status>, Error> {
        let (rate_set, digest) = (self.rate_set(), Digest::of(request.key));
        let unread = |_| self.failure("the usage could not be read");
        if !self.0.handle().config.checks_wait && !self.is_down(|| digest) {
            self.send_all_of(request.key);
        }
        self.prepare(request, digest, deadline).await.map_err(unread)?;
        let answer =
            self.ask(0, &strict_ask(rate_set, request, digest), deadline).await.map_err(unread)?;
        let statuses = rate_set.tables.iter().zip(answer.usages).enumerate().map(
            |(number, (table, usage))| {
                let (own, count) =
                    (request.own(number), usage.count.saturating_sub(table.credit_of(request.key)));
                let extra = if count == 0 && table.is_bucket() { 0 } else { usage.extra };
                let (rule, state) = table.view_of(Usage { count, extra, ..usage }, own);
                Status::of(table.rate_under(own), table.algorithm, &rule, state)
            },
        );
        Ok(statuses.collect())
    }

    pub(crate) fn charge_previous(
        &self,
        number: usize,
        key: &[u8],
        cost: u64,
        receipt: Receipt,
    ) -> Result<(), Error> {
        self.require_room()?;
        let (table, digest) = (&self.rate_set().tables[number], Digest::of(key));
        let (own, change) =
            (table.own_of_key(key), Change::Add { cost, age: 0, undrained: Usage::default() });
        self.0.input(|node, _| {
            table.charge_previous(key, cost, receipt);
            self.adjust(
                node,
                number,
                key,
                BatchEntry { digest, at: table.refund_time(own, Some(receipt)), own, change },
            );
        });
        Ok(())
    }

    /// Queues an order, and waits for no answer.
    pub(crate) fn share_control(&self, order: Order) {
        self.0.input(|node, _| node.controls.order(self.0.handle().id, order));
    }

    fn order(
        &self,
        action: Action,
        digest: Digest,
        ends: Micros,
    ) -> Result<ControlPosition, Error> {
        let (id, order) = (self.0.handle().id, action.of(digest, BLOCK, ends));
        let position = self.0.input(|node, _| node.controls.order(id, order));
        position.ok_or_else(|| self.failure("the sync thread failed"))?.map_err(Error::Store)
    }

    /// `what` is the order, for a message.
    async fn confirm(
        &self,
        position: ControlPosition,
        what: &str,
        deadline: Micros,
    ) -> Result<(), Error> {
        let id = self.0.handle().id;
        // Controls are stored under the tag of `EVERY_KEY`.
        let is_over = |node: &mut Node| match node.controls.has_reached(id, position) {
            None if self.is_down(|| EVERY_KEY) => Some(None),
            outcome => outcome.map(Some),
        };
        match self.wait_for(Topic::Progress, deadline, is_over).await.flatten() {
            Some(true) => Ok(()),
            Some(false) => Err(self.failure(&format!("{what} holds only in this process"))),
            None => Err(self.failure(&format!(
                "the store did not confirm {what} in time; it holds here, and is still being sent"
            ))),
        }
    }

    pub(crate) async fn block(
        &self,
        key: &[u8],
        length: Micros,
        deadline: Micros,
    ) -> Result<(), Error> {
        let position =
            self.order(Action::Extend, Digest::of(key), self.rate_set().clock().now() + length)?;
        self.confirm(position, "the block", deadline).await
    }

    pub(crate) async fn reset(&self, key: &[u8], deadline: Micros) -> Result<(), Error> {
        let digest = Digest::of(key);
        let blocked_until = || self.rate_set().controls.get(digest, &BLOCK).ends;
        // A key that is not known to be blocked can be freed in the same round trip.
        let is_early =
            blocked_until() == 0 && !self.is_down(|| digest) && !self.is_down(|| EVERY_KEY);
        let early = is_early.then(|| self.order(Action::Lift, digest, 0)).transpose()?;
        self.reset_counts(key, deadline).await?;
        // Otherwise the counts go first, or a node that had yet to hear of them would ban it again.
        let position = match (early, blocked_until()) {
            (Some(position), _) => position,
            // There is no telling when the store could hear of it, and no block is known.
            (None, 0) if self.is_down(|| EVERY_KEY) => return Ok(()),
            (None, ends) => self.order(Action::Lift, digest, ends)?,
        };
        self.confirm(position, "the lifting of any block", deadline).await
    }
}
