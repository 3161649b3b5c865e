//! Fetching the counts that this node lacks. One request is out at a time, so that answers come no
//! faster than they are merged.

use std::collections::VecDeque;

use super::ledger::CountLedger;
use super::pace::Backoff;
use super::transport::MAX_PEERS;
use super::wire::{Exchange, NodeId, Origin, ROOM, size_of};
use crate::base::clock::{Micros, SECOND};

const TRIES: u32 = 4;
/// A new node's build waits for this pull, so it outlasts a peer's stall of several seconds.
const CATCH_UP_TRIES: u32 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PullReason {
    /// All that a peer holds, on meeting it.
    CatchUp,
    /// A peer's own counts, after a push went missing.
    Gap(Origin),
    /// One page of origins, in turn. It finds what came from nodes that are dead or out of reach.
    Audit,
}

#[derive(Clone, Copy)]
struct PullTarget {
    peer: NodeId,
    purpose: PullReason,
    first: Origin,
    tries: u32,
}

struct PullRequest {
    want: PullTarget,
    last: Origin,
    asked_at: Micros,
    brought_news: bool,
}

#[derive(Default)]
pub(super) struct Pulls {
    queue: VecDeque<PullTarget>,
    out: Option<PullRequest>,
    round_trip: Micros,
    audited_to: Origin,
}

impl Pulls {
    fn wants(&self) -> impl Iterator<Item = &PullTarget> {
        self.queue.iter().chain(self.out.as_ref().map(|request| &request.want))
    }

    pub fn want(&mut self, peer: NodeId, purpose: PullReason) {
        let first = match purpose {
            PullReason::CatchUp => 0,
            PullReason::Gap(origin) => origin,
            PullReason::Audit => self.audited_to,
        };
        let is_known = self.wants().any(|want| (want.peer, want.purpose) == (peer, purpose));
        if !is_known && self.queue.len() < 3 * MAX_PEERS {
            self.queue.push_back(PullTarget { peer, purpose, first, tries: 0 });
        }
    }

    pub fn forget(&mut self, peer: NodeId) {
        self.queue.retain(|want| want.peer != peer);
        self.out.take_if(|request| request.want.peer == peer);
    }

    pub fn is_catching_up(&self) -> bool {
        self.wants().any(|want| want.purpose == PullReason::CatchUp)
    }

    /// How long an answer may take.
    pub fn reply_timeout(&self) -> Micros {
        (3 * self.round_trip).clamp(Backoff::SHORTEST, SECOND)
    }

    pub fn poll_timeout(&self) -> Micros {
        let deadline =
            |out: &PullRequest| out.asked_at + (self.reply_timeout() << out.want.tries).min(SECOND);
        self.out.as_ref().map_or(Micros::MAX, deadline)
    }

    pub fn poll_request(
        &mut self,
        now: Micros,
        ledger: &CountLedger,
    ) -> Option<(NodeId, Exchange)> {
        if self.poll_timeout() <= now
            && let Some(PullRequest { want, brought_news, .. }) = self.out.take()
        {
            let tries = if brought_news { 0 } else { want.tries + 1 };
            let most = if want.purpose == PullReason::CatchUp { CATCH_UP_TRIES } else { TRIES };
            if tries < most {
                self.queue.push_back(PullTarget { tries, ..want });
            }
        }
        if self.out.is_some() {
            return None;
        }
        let want = self.queue.pop_front()?;
        let mut last =
            if let PullReason::Gap(origin) = want.purpose { origin } else { Origin::MAX };
        let (mut held, mut size) = (Vec::new(), 0);
        for (origin, spans) in ledger.seen(want.first..=last) {
            size += size_of(&(origin, spans));
            if size > ROOM {
                last = origin - 1;
                break;
            }
            held.push((origin, spans.clone()));
        }
        self.out = Some(PullRequest { want, last, asked_at: now, brought_news: false });
        Some((want.peer, Exchange::Pull { asked_at: now, first: want.first, last, held }))
    }

    pub fn handle_news(&mut self, peer: NodeId) {
        if let Some(request) = self.out.as_mut().filter(|request| request.want.peer == peer) {
            request.brought_news = true;
        }
    }

    /// Returns the purpose of the request that this ends.
    pub fn handle_done(
        &mut self,
        now: Micros,
        peer: NodeId,
        asked_at: Micros,
        more: bool,
    ) -> Option<PullReason> {
        self.round_trip = now.saturating_sub(asked_at);
        let PullRequest { want, last, brought_news, .. } =
            self.out.take_if(|out| (out.want.peer, out.asked_at) == (peer, asked_at))?;
        let tries = if brought_news { 0 } else { want.tries + 1 };
        if more && tries < TRIES {
            self.queue.push_back(PullTarget { tries, ..want });
        } else if want.purpose == PullReason::Audit {
            self.audited_to = last.wrapping_add(1);
        } else if want.purpose == PullReason::CatchUp && last < Origin::MAX {
            self.queue.push_back(PullTarget { first: last + 1, tries: 0, ..want });
        }
        Some(want.purpose)
    }
}
