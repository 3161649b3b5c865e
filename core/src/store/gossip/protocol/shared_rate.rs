//! One rate of one limiter name, shared with the peers that have a limiter of that name.
//!
//! A node pushes its new counts to each of them once, and repeats only its latest version until
//! they confirm it. A peer that finds a gap pulls what it lacks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::pace::Backoff;
use super::pulls::{PullReason, Pulls};
use super::spans::{VersionRange, VersionSet};
use super::sync::LedgerSync;
use super::transport::Transport;
use super::wire::{Exchange, Message, NodeId, Origin, RateId};
use crate::base::clock::Micros;

/// The most packets sent to one peer at once. It pulls the rest.
const BURST: usize = 16;
const MAX_UNCONFIRMED: usize = 256;

pub(super) struct SharedRate {
    pub name: u64,
    pub sync: LedgerSync,
    rate_id: RateId,
    pulls: Pulls,
    /// The peers, each with the version of this node's counts that it has confirmed.
    acks: BTreeMap<NodeId, u64>,
    pushed: u64,
    reminder: Backoff,
    /// For each push, its last version and the value of [`LedgerSync::taken`] at that time.
    unconfirmed: VecDeque<(u64, u64)>,
    confirmed_cost: u64,
    /// Whether this node knows all its peers, so that an empty `acks` means there are none.
    knows_everyone: bool,
}

impl SharedRate {
    pub fn new(name: u64, rate_id: RateId, sync: LedgerSync) -> Self {
        Self {
            name,
            sync,
            rate_id,
            pulls: Pulls::default(),
            acks: BTreeMap::new(),
            pushed: 0,
            reminder: Backoff::starting(0, 0),
            unconfirmed: VecDeque::new(),
            confirmed_cost: 0,
            knows_everyone: false,
        }
    }

    pub fn set_peers(
        &mut self,
        peers: &BTreeSet<NodeId>,
        knows_everyone: bool,
        transport: &mut Transport,
    ) {
        for gone in self.acks.keys().filter(|peer| !peers.contains(peer)) {
            self.pulls.forget(*gone);
        }
        self.acks.retain(|peer, _| peers.contains(peer));
        for &peer in peers {
            self.acks.entry(peer).or_insert_with(|| {
                self.pulls.want(peer, PullReason::CatchUp);
                self.reminder.hurry(transport.now);
                0
            });
        }
        self.knows_everyone = knows_everyone;
        self.confirm();
        self.pull(transport);
    }

    pub fn peers(&self) -> usize {
        self.acks.len()
    }

    pub fn audit(&mut self, rng: &mut fastrand::Rng) {
        if let Some(peer) = rng.choice(self.acks.keys()) {
            self.pulls.want(*peer, PullReason::Audit);
        }
    }

    pub fn handle(&mut self, peer: NodeId, exchange: Exchange, transport: &mut Transport) {
        match exchange {
            Exchange::Counts { origin, span, counts, head } => {
                if self.sync.merge(origin, span, &counts) {
                    self.pulls.handle_news(peer);
                }
                if head.is_some_and(|head| self.acknowledge(peer, origin, transport) < head) {
                    self.pulls.want(peer, PullReason::Gap(origin));
                }
            }
            Exchange::Ack { origin, through } => {
                if let Some(ack) =
                    self.acks.get_mut(&peer).filter(|_| origin == self.sync.ledger.own)
                {
                    *ack = through.min(self.sync.ledger.head).max(*ack);
                    self.confirm();
                }
            }
            Exchange::Pull { asked_at, first, last, held } if transport.may_repair() => {
                let more = self.answer(peer, first, last, &held.into_iter().collect(), transport);
                self.send(peer, Exchange::Done { asked_at, more }, transport);
            }
            Exchange::Pull { .. } => {}
            Exchange::Done { asked_at, more } => {
                let ended = self.pulls.handle_done(transport.now, peer, asked_at, more);
                if let Some(PullReason::Gap(origin)) = ended {
                    self.acknowledge(peer, origin, transport);
                }
            }
        }
        self.pull(transport);
    }

    /// The answer of a node that does not count this rate, and so lacks nothing.
    pub fn decline(exchange: &Exchange) -> Option<Exchange> {
        match *exchange {
            Exchange::Counts { origin, head, .. } => Some(Exchange::Ack { origin, through: head? }),
            Exchange::Pull { asked_at, .. } => Some(Exchange::Done { asked_at, more: false }),
            _ => None,
        }
    }

    fn acknowledge(&self, peer: NodeId, origin: Origin, transport: &mut Transport) -> u64 {
        let through = self.sync.ledger.last_contiguous(origin);
        self.send(peer, Exchange::Ack { origin, through }, transport);
        through
    }

    /// Returns whether there is more than was sent.
    fn answer(
        &self,
        peer: NodeId,
        first: Origin,
        last: Origin,
        held: &BTreeMap<Origin, VersionSet>,
        transport: &mut Transport,
    ) -> bool {
        let (ledger, nothing) = (&self.sync.ledger, VersionSet::default());
        // Passing on an origin that has no counts left would keep it from ever being forgotten.
        let matters = |origin| origin == ledger.own || ledger.has_counts(origin);
        let origins = ledger.seen(first..=last).filter(|(origin, _)| matters(*origin));
        let mut pages = origins.flat_map(|(origin, seen)| {
            let lacking = seen.without(held.get(&origin).unwrap_or(&nothing));
            lacking.into_iter().flat_map(move |span| self.pages(origin, span))
        });
        for page in pages.by_ref().take(BURST) {
            transport.send_counts(peer, &Message::SharedRate(self.rate_id, page));
        }
        pages.next().is_some()
    }

    fn pages(&self, origin: Origin, mut rest: VersionRange) -> impl Iterator<Item = Exchange> {
        std::iter::from_fn(move || {
            if rest.after >= rest.through {
                return None;
            }
            let (span, counts) = self.sync.ledger.page(origin, rest);
            rest.after = span.through;
            Some(Exchange::Counts { origin, span, counts, head: None })
        })
    }

    pub fn handle_timeout(&mut self, transport: &mut Transport) {
        if self.reminder.fires(transport.now) {
            let (origin, head) = (self.sync.ledger.own, Some(self.pushed));
            for peer in self.behind(self.pushed) {
                let span = VersionRange::default();
                self.send(
                    peer,
                    Exchange::Counts { origin, span, counts: Vec::new(), head },
                    transport,
                );
            }
        }
        self.pull(transport);
    }

    /// Sends what the ledger has gained since the last push.
    pub fn push(&mut self, transport: &mut Transport, rng: &mut fastrand::Rng) {
        let span = VersionRange { after: self.pushed, through: self.sync.ledger.head };
        let mut pages: Vec<_> = self.pages(self.sync.ledger.own, span).take(BURST).collect();
        let Some(Exchange::Counts { head, .. }) = pages.last_mut() else { return };
        *head = Some(span.through);
        let pages: Vec<_> =
            pages.into_iter().map(|p| Message::SharedRate(self.rate_id, p)).collect();
        // Peers that the budget leaves out get a reminder, and then pull.
        let mut peers: Vec<_> = self.acks.keys().copied().collect();
        rng.shuffle(&mut peers);
        for peer in peers {
            if transport.may_push() {
                pages.iter().for_each(|page| transport.send_counts(peer, page));
            } else {
                self.reminder.hurry(transport.now);
            }
        }
        if transport.may_push() {
            self.reminder = Backoff::starting(transport.now, self.pulls.reply_timeout());
        }
        self.pushed = span.through;
        self.unconfirmed.truncate(MAX_UNCONFIRMED - 1);
        self.unconfirmed.push_back((self.pushed, self.sync.taken));
        self.confirm();
    }

    pub fn remind_soon(&mut self, now: Micros) {
        self.reminder.hurry(now);
    }

    fn confirm(&mut self) {
        let by_all = self.acks.values().copied().min();
        let Some(version) = by_all.or(self.knows_everyone.then_some(self.pushed)) else { return };
        while let Some(&(pushed, cost)) = self.unconfirmed.front().filter(|push| push.0 <= version)
        {
            (self.sync.ledger.confirmed, self.confirmed_cost) = (pushed, cost);
            self.unconfirmed.pop_front();
        }
    }

    fn pull(&mut self, transport: &mut Transport) {
        if let Some((peer, request)) = self.pulls.poll_request(transport.now, &self.sync.ledger) {
            self.send(peer, request, transport);
        }
    }

    fn send(&self, peer: NodeId, exchange: Exchange, transport: &mut Transport) {
        transport.send(peer, &Message::SharedRate(self.rate_id, exchange));
    }

    /// The peers that have not confirmed this version.
    pub fn behind(&self, version: u64) -> impl Iterator<Item = NodeId> {
        self.acks.iter().filter(move |(_, ack)| **ack < version).map(|(peer, _)| *peer)
    }

    pub fn unconfirmed_cost(&self) -> u64 {
        self.sync.taken.wrapping_sub(self.confirmed_cost)
    }

    pub fn is_catching_up(&self) -> bool {
        self.pulls.is_catching_up()
    }

    pub fn poll_timeout(&self, now: Micros) -> Micros {
        let reminder = self.behind(self.pushed).next().map(|_| self.reminder.due);
        let work = self.sync.idle_for().map(|idle| now + idle);
        reminder.into_iter().chain(work).fold(self.pulls.poll_timeout(), Micros::min)
    }
}
