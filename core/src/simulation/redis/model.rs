//! A model of one Redis primary and the scripts. A test holds it to the Lua on a real server.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::controls::ControlRecords;
use super::counters::Counters;
use super::membership::Membership;
use crate::base::clock::{MILLISECOND, Micros};
use crate::store::redis::protocol::{
    AskAttempt, AskReply, BULK_PARTS, Batch, Call, FENCE_MEMORY, Label, Notice, POSTS_PER_READ,
    Post, PostId, Reply, SEQUENCE_MEMORY,
};

const STREAM_LENGTH: usize = 2048;
const LONGEST_WAIT_FOR_A_TURN: Micros = 60_000 * MILLISECOND;

#[derive(Default)]
pub(crate) struct Model {
    /// The server's clock, which expires keys.
    pub now: Micros,
    /// Whether callers keep a time of their own, as under a manual clock.
    pub ignores_clock: bool,
    /// A number that differs after each loss of data.
    epoch: u64,
    by_limiter: BTreeMap<Arc<str>, Counters>,
    /// By series and shard: the last number, whether the series is fenced, and when that expires.
    sequences: BTreeMap<(u64, Option<usize>), (u64, bool, Micros)>,
    membership: Membership,
    /// Until when nodes have booked time for bulk work.
    booked_until: Micros,
    controls: BTreeMap<Arc<str>, ControlRecords>,
    /// The posts, each with its sender.
    stream: VecDeque<(u64, Post)>,
}

impl Model {
    pub(crate) fn counters(&mut self, limiter: &Arc<str>) -> &mut Counters {
        let counters = self.by_limiter.entry(limiter.clone()).or_default();
        (counters.now, counters.ignores_clock) = (self.now, self.ignores_clock);
        counters
    }

    #[cfg(test)]
    pub(super) fn lose_data(&mut self) {
        let by_limiter = std::mem::take(&mut self.by_limiter).into_iter();
        let by_limiter = by_limiter.map(|(name, counters)| (name, counters.emptied())).collect();
        *self = Self { epoch: self.epoch + 1, by_limiter, ..Self::default() };
    }

    /// A read that finds no post answers at once, so it is the caller's to hold.
    pub(crate) fn call(&mut self, node: u64, call: &Call) -> Reply {
        match call {
            Call::Time { .. } => Reply::Time(self.now),
            Call::Beat(beat) => Reply::Beat(self.membership.beat(node, beat, self.last_post())),
            Call::Batch(batch) => self.batch(batch),
            Call::Fence(label) => {
                let (last, _) = self.last_of(*label);
                self.keep_last(Label { sequence: last, ..*label }, true);
                Reply::Fenced(last)
            }
            Call::Post(notices) => self.post(node, notices),
            Call::Read { after } => {
                let first = self.stream.partition_point(|(_, post)| post.id <= *after);
                let read = |(sender, post): &(u64, Post)| match *sender == node {
                    true => Post { notices: Vec::new(), ..*post },
                    false => post.clone(),
                };
                Reply::Posts(self.stream.range(first..).take(POSTS_PER_READ).map(read).collect())
            }
            Call::Records { name, spec, pages } => {
                let (notices, rest) = self.counters(name).records(spec, spec.counter(name), pages);
                Reply::Records { notices, rest }
            }
            Call::Turn { used } => {
                let wait = self.booked_until.saturating_sub(self.now) + used * BULK_PARTS;
                self.booked_until = self.now + wait.min(LONGEST_WAIT_FOR_A_TURN);
                Reply::Turn(self.booked_until - self.now)
            }
            Call::Controls(call) => {
                let (report, has_changed) =
                    self.controls.entry(call.name.clone()).or_default().call(call);
                if has_changed {
                    self.post(node, &[call.notice()]);
                }
                Reply::Controls(report)
            }
        }
    }

    pub(crate) fn ask(&mut self, node: u64, limiter: &Arc<str>, attempt: AskAttempt) -> AskReply {
        self.counters(limiter).ask(node, attempt)
    }

    fn last_of(&self, Label { series, shard, .. }: Label) -> (u64, bool) {
        let last = self.sequences.get(&(series, shard)).filter(|(.., expires)| *expires > self.now);
        last.map_or((0, false), |(last, is_fenced, _)| (*last, *is_fenced))
    }

    fn keep_last(&mut self, Label { series, shard, sequence }: Label, is_fenced: bool) {
        let memory = if is_fenced { FENCE_MEMORY } else { SEQUENCE_MEMORY };
        self.sequences.insert((series, shard), (sequence, is_fenced, self.now + memory));
    }

    fn batch(&mut self, batch: &Batch) -> Reply {
        let mut entries = batch.sections.iter().flat_map(|section| &section.entries);
        let writes = entries.any(|entry| entry.change.changes_count());
        let (last, is_fenced) = self.last_of(batch.label);
        let is_repeat = writes && batch.label.sequence <= last;
        if writes && !is_repeat && is_fenced {
            return Reply::Fenced(last);
        } else if writes && !is_repeat {
            self.keep_last(batch.label, false);
        }
        let sections = batch.sections.iter();
        let reports = sections.flat_map(|it| self.counters(&it.name).apply(it, is_repeat)).map(Ok);
        Reply::Batch { reports: reports.collect(), epoch: self.epoch }
    }

    pub(super) fn last_post(&self) -> PostId {
        self.stream.back().map(|(_, post)| post.id).unwrap_or_default()
    }

    fn post(&mut self, sender: u64, notices: &[Notice]) -> Reply {
        let follows = self.last_post();
        let by_clock = PostId { millisecond: self.now / MILLISECOND, number: 0 };
        let id = by_clock.max(PostId { number: follows.number + 1, ..follows });
        self.stream.push_back((sender, Post { id, follows, notices: notices.into() }));
        self.stream.drain(..self.stream.len().saturating_sub(STREAM_LENGTH));
        Reply::Posted
    }
}
