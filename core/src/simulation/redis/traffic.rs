//! Calls on their way to the model and back. As in the real client, they go side by side.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::host::{Asking, fault};
use super::{Address, Event, RedisFleet};
use crate::base::clock::Micros;
use crate::base::digest::TAGS;
use crate::store::redis::client::{Fault, FaultKind};
use crate::store::redis::protocol::{
    AskAttempt, AskReply, Batch, Call, CallId, LONGEST_READ, Reply,
};

pub(super) enum Message {
    Call(CallId, Call),
    Ask(Asking),
}

pub(super) enum Response {
    Reply(Reply),
    AskReply(AskReply),
}

#[derive(Clone)]
pub(super) struct Trip {
    pub from: Address,
    primary: usize,
    message: Rc<Message>,
    /// Present while the sender is still waiting.
    deadline: Option<Micros>,
}

impl RedisFleet {
    pub(in crate::simulation) fn primary_of(&self, tag: usize) -> usize {
        tag * self.primaries.len() / TAGS
    }

    pub(super) fn send(&mut self, from: Address, message: Message, deadline: Micros) {
        let primary = self.primary_of(match &message {
            Message::Ask(asking) => asking.ask.digest.tag(),
            Message::Call(_, Call::Time { tag }) => *tag,
            Message::Call(_, Call::Batch(Batch { label, .. }) | Call::Fence(label)) => {
                label.shard.unwrap_or(0)
            }
            Message::Call(_, Call::Records { pages, .. }) => pages.tags.start,
            Message::Call(..) => 0,
        });
        self.load.messages += 1;
        let trip = Trip { from, primary, message: Rc::new(message), deadline: None };
        let fate = self.network.fate(from.node, primary, self.now(), &mut self.rng);
        let is_awaited = fate.breaks.is_none() && fate.arrives.is_some_and(|time| time < deadline);
        if let Some(time) = fate.arrives {
            let deadline = is_awaited.then_some(deadline);
            self.timeline.add(time, Event::Arrive(Trip { deadline, ..trip.clone() }));
        }
        // TCP repeats nothing by itself, and the second copy of an ask is marked as a retry.
        if let (Some(time), Message::Call(..)) = (fate.arrives_again, &*trip.message) {
            self.timeline.add(time, Event::Arrive(trip.clone()));
        }
        if !is_awaited {
            let kind =
                if fate.is_refused { FaultKind::NotApplied } else { FaultKind::MaybeApplied };
            let time = fate.breaks.map_or(deadline, |time| time.min(deadline));
            self.timeline.add(time, Event::Return(trip, Err(fault(kind))));
        }
    }

    pub(super) fn arrive(&mut self, trip: Trip) {
        let message = trip.message.clone();
        let response = self.serve(&trip);
        match (&*message, response) {
            (_, Ok(Response::Reply(Reply::Posts(posts))))
                if posts.is_empty() && trip.deadline.is_some() =>
            {
                self.blocked += 1;
                self.blocked_reads.insert(self.blocked, trip);
                self.timeline.add(self.now() + LONGEST_READ, Event::Unblock(self.blocked));
            }
            (Message::Call(_, Call::Post(_) | Call::Controls(_)), response) => {
                self.send_back(trip, response);
                let last = self.primaries[0].last_post();
                let has_post = |(_, read): &(u64, Trip)| match &*read.message {
                    Message::Call(_, Call::Read { after }) => *after < last,
                    _ => false,
                };
                let reads: BTreeMap<_, _>;
                (reads, self.blocked_reads) =
                    std::mem::take(&mut self.blocked_reads).into_iter().partition(has_post);
                reads.into_values().for_each(|read| self.arrive(read));
            }
            (_, response) => self.send_back(trip, response),
        }
    }

    pub(super) fn unblock(&mut self, number: u64) {
        if let Some(read) = self.blocked_reads.remove(&number) {
            self.send_back(read, Ok(Response::Reply(Reply::Posts(Vec::new()))));
        }
    }

    fn serve(&mut self, Trip { from, primary, message, .. }: &Trip) -> Result<Response, Fault> {
        let (store_now, is_sharded) = (self.time_on(*primary), self.primaries.len() > 1);
        let model = &mut self.primaries[*primary];
        model.now = store_now;
        match &**message {
            Message::Ask(Asking { limiter, ask, caller, is_retry, .. }) => {
                self.load.counters += ask.rates.len() as u64;
                let attempt = AskAttempt { ask, caller: *caller, is_retry: *is_retry };
                Ok(Response::AskReply(model.ask(from.id, limiter, attempt)))
            }
            Message::Call(_, call) => {
                let (counters, spans_slots) = match call {
                    Call::Batch(batch) => (
                        batch.sections.iter().map(|it| it.entries.len()).sum(),
                        batch.label.shard.is_none(),
                    ),
                    Call::Records { pages, .. } => (0, pages.tags.len() > 1),
                    _ => (0, false),
                };
                if is_sharded && spans_slots {
                    return Err(fault(FaultKind::CrossSlot));
                }
                self.load.counters += counters as u64;
                Ok(Response::Reply(model.call(from.id, call)))
            }
        }
    }

    fn send_back(&mut self, trip: Trip, response: Result<Response, Fault>) {
        let Some(deadline) = trip.deadline else { return };
        let fate = self.network.fate(trip.from.node, trip.primary, self.now(), &mut self.rng);
        let (time, response) = match fate.arrives.filter(|time| *time <= deadline) {
            Some(time) if fate.breaks.is_none() => (time, response),
            _ => {
                (fate.breaks.unwrap_or(deadline).min(deadline), Err(fault(FaultKind::MaybeApplied)))
            }
        };
        self.timeline.add(time, Event::Return(trip, response));
    }

    pub(super) fn end_trip(&mut self, trip: &Trip, response: Result<Response, Fault>) {
        self.enter(trip.from, |process| match (&*trip.message, response) {
            (Message::Call(call_id, _), Ok(Response::Reply(reply))) => {
                process.host.input(|node, now| node.handle_reply(*call_id, Ok(reply), now))
            }
            (Message::Call(call_id, _), Err(fault)) => {
                process.host.input(|node, now| node.handle_reply(*call_id, Err(fault), now))
            }
            (Message::Ask(asking), Ok(Response::AskReply(answer))) => asking.end(Ok(answer)),
            (Message::Ask(asking), Err(fault)) => asking.end(Err(fault)),
            _ => unreachable!("a response is of its message's kind"),
        });
    }
}
