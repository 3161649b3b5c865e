//! The permits that one node holds under one name, and what it tells the store of them.
//!
//! For each key the store has one entry for each node: how many permits that node has, until when.
//! Every call is a numbered [`Statement`] of what the node knows, so calls may be lost, late or out
//! of order. From the newest the store takes the releases since the last, and keeps the entry between
//! what the node holds and that plus its unanswered asks. So an entry is never less than the truth,
//! and it is exact once no ask is out. An ask that the node has given up on is refused if it comes
//! late, and taken back by the next statement if it was granted.

use std::collections::BTreeMap;

use crate::base::clock::{MILLISECOND, Micros, SECOND, micros};
use crate::base::digest::{Digest, TAGS};
use crate::limit::decision::Reason;
use crate::limit::options::OnOutage;
use crate::store::permits::{Claim, PermitGrant, PermitRefusal, PermitResult, Token};

/// How long the store keeps a node's permits after its last statement of them.
pub(crate) const LIFE: Micros = 8 * SECOND;
const RENEW_AFTER: Micros = 2 * SECOND;

/// For a call that no caller waits on. It leaves time for several tries within [`LIFE`].
pub(crate) const UPDATE_TIMEOUT: Micros = SECOND;
const KEYS_PER_UPDATE: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Statement {
    pub digest: Digest,
    pub number: u64,
    /// An entry older than this is from before the node last had nothing for the key.
    pub first: u64,
    /// Asks below this have been answered or given up.
    pub floor: u64,
    /// Releases since `first`, less the permits granted without the store.
    pub released: i64,
    pub held: u32,
    /// Other asks that are out.
    pub pending: u32,
    /// Asks for one more, if the key has fewer than this. Zero asks for nothing.
    pub limit: u32,
    /// The age of the ask, by which nodes that wait are served in order.
    pub waited: Option<Micros>,
    /// Whether the node's place among those is this ask's if it is refused, and otherwise none.
    pub sets_place: bool,
}

/// The store's answer to an ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ruling {
    Granted { held: u32 },
    Refused { nodes_ahead: u32 },
}

/// An ask that is out. It must be settled or abandoned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PermitAsk {
    pub statement: Statement,
    sent_at: Micros,
    is_retry: bool,
}

pub(crate) enum Step {
    Decided(PermitResult),
    Send(PermitAsk),
}

/// What the node knows of its store just now.
#[derive(Clone, Copy)]
pub(crate) struct Outlook {
    pub is_down: bool,
    pub nodes: u32,
    pub now: Micros,
}

#[derive(Default)]
struct Book {
    /// The store may count an ask that was given up, until a statement with no ask out.
    has_abandoned: bool,
    first: u64,
    held: u32,
    released: i64,
    /// By number, with whether each is the first look of a waiter.
    pending: BTreeMap<u64, bool>,
    /// When the last statement that the store confirmed was sent.
    stated_at: Micros,
}

/// A key of which the store must be told.
#[derive(Clone, Copy)]
struct Due {
    since: Micros,
    withdraws: bool,
}

/// One tag's updates, which go one call at a time.
#[derive(Default)]
struct Lane {
    due: BTreeMap<Digest, Due>,
    out: Vec<(Digest, Due)>,
    sent_at: Micros,
    failures: u32,
    ready_at: Micros,
}

pub(crate) struct Permits {
    on_outage: OnOutage,
    /// Only keys with a permit or an ask out.
    books: BTreeMap<Digest, Book>,
    lanes: [Lane; TAGS],
    numbered: u64,
    review_at: Micros,
}

impl Permits {
    pub(crate) fn new(on_outage: OnOutage) -> Self {
        let lanes = std::array::from_fn(|_| Lane::default());
        Self { on_outage, books: BTreeMap::new(), lanes, numbered: 0, review_at: 0 }
    }

    /// Whether no permit is held and no ask is out.
    pub(crate) fn is_empty(&self) -> bool {
        self.books.is_empty()
    }

    /// Decides if the store is not needed, or is out. Otherwise it changes nothing.
    pub(crate) fn try_take(
        &mut self,
        digest: Digest,
        claim: Claim,
        at: Outlook,
    ) -> Option<PermitResult> {
        if at.is_down {
            return Some(self.take_alone(digest, claim, at));
        }
        let own = self.books.get(&digest).map_or(0, |book| book.held + book.pending.len() as u32);
        (own >= self.room(digest, claim)).then_some(Err(Reason::OverLimit.into()))
    }

    /// The limit, less a permit for each waiter ahead that the store will not count by itself.
    fn room(&self, digest: Digest, claim: Claim) -> u32 {
        let asking = |book: &Book| book.pending.values().filter(|is_new| **is_new).count() as u32;
        let asking = self.books.get(&digest).filter(|_| claim.ahead > 0).map_or(0, asking);
        claim.limit.saturating_sub(claim.ahead.saturating_sub(asking))
    }

    fn take_alone(&mut self, digest: Digest, claim: Claim, at: Outlook) -> PermitResult {
        let limit = match self.on_outage {
            OnOutage::Local => claim.limit,
            OnOutage::Divide => claim.limit.div_ceil(at.nodes.max(1)),
            OnOutage::Deny => return Err(Reason::StoreUnreachable.into()),
        };
        if self.books.get(&digest).map_or(0, |book| book.held) >= limit.saturating_sub(claim.ahead)
        {
            return Err(Reason::OverLimit.into());
        }
        self.mark(digest, false, at.now);
        let book = self.open(digest);
        book.released -= 1;
        book.held += 1;
        Ok(grant(digest, book.held))
    }

    fn open(&mut self, digest: Digest) -> &mut Book {
        let first = self.numbered + 1;
        self.books.entry(digest).or_insert_with(|| Book { first, ..Book::default() })
    }

    fn close_if_empty(&mut self, digest: Digest) {
        if self.books.get(&digest).is_some_and(|book| book.held == 0 && book.pending.is_empty()) {
            self.books.remove(&digest);
        }
    }

    fn state(&mut self, digest: Digest) -> Statement {
        self.numbered += 1;
        let (number, book) = (self.numbered, self.books.get(&digest));
        Statement {
            digest,
            number,
            first: book.map_or(number, |book| book.first),
            floor: book.and_then(|book| book.pending.keys().next().copied()).unwrap_or(number),
            released: book.map_or(0, |book| book.released),
            held: book.map_or(0, |book| book.held),
            pending: book.map_or(0, |book| book.pending.len() as u32),
            limit: 0,
            waited: None,
            sets_place: false,
        }
    }

    pub(crate) fn begin(&mut self, digest: Digest, claim: Claim, at: Outlook) -> Step {
        if let Some(verdict) = self.try_take(digest, claim, at) {
            return Step::Decided(verdict);
        }
        self.open(digest);
        let statement = Statement {
            limit: self.room(digest, claim),
            waited: claim.waited.map(micros),
            sets_place: claim.waited.is_some() && claim.ahead == 0,
            ..self.state(digest)
        };
        self.open(digest).pending.insert(statement.number, statement.waited == Some(0));
        Step::Send(PermitAsk { statement, sent_at: at.now, is_retry: false })
    }

    /// `ruling` is `None` after a fault. One retry is made if there is time for it.
    pub(crate) fn settle(
        &mut self,
        (ask, claim): (PermitAsk, Claim),
        ruling: Option<Ruling>,
        (at, deadline): (Outlook, Micros),
    ) -> Step {
        let digest = ask.statement.digest;
        // A process that was paused may hold a grant that has lapsed.
        let is_good =
            |it: &Ruling| matches!(it, Ruling::Refused { .. }) || at.now < ask.sent_at + LIFE / 2;
        let Some(ruling) = ruling.filter(is_good) else {
            self.abandon(ask, at.now);
            let is_down = at.is_down || ask.is_retry || at.now >= deadline;
            return match self.begin(digest, claim, Outlook { is_down, ..at }) {
                Step::Send(ask) => Step::Send(PermitAsk { is_retry: true, ..ask }),
                decided => decided,
            };
        };
        let book = self.open(digest);
        book.pending.remove(&ask.statement.number);
        book.stated_at = book.stated_at.max(ask.sent_at);
        if book.has_abandoned && book.pending.is_empty() {
            self.mark(digest, false, at.now);
        }
        Step::Decided(match ruling {
            Ruling::Granted { held } => {
                self.open(digest).held += 1;
                Ok(grant(digest, held))
            }
            Ruling::Refused { nodes_ahead } => {
                self.close_if_empty(digest);
                Err(PermitRefusal { reason: Reason::OverLimit, nodes_ahead })
            }
        })
    }

    /// Gives up on an ask, whatever the store made or will make of it.
    pub(crate) fn abandon(&mut self, PermitAsk { statement, .. }: PermitAsk, now: Micros) {
        let book = self.open(statement.digest);
        book.pending.remove(&statement.number);
        book.has_abandoned = true;
        self.mark(statement.digest, false, now);
        self.close_if_empty(statement.digest);
    }

    pub(crate) fn release(&mut self, digest: Digest, now: Micros) {
        let book = self.open(digest);
        book.held = book.held.saturating_sub(1);
        book.released += 1;
        self.mark(digest, false, now);
        self.close_if_empty(digest);
    }

    /// Gives up the node's place among those that wait.
    pub(crate) fn withdraw(&mut self, digest: Digest, now: Micros) {
        self.mark(digest, true, now);
    }

    fn mark(&mut self, digest: Digest, withdraws: bool, now: Micros) {
        let due = &mut self.lanes[digest.tag()].due;
        due.entry(digest).or_insert(Due { since: now, withdraws }).withdraws |= withdraws;
    }

    /// A tag's next update, which must be confirmed. Call it after any change to one of its keys.
    pub(crate) fn update(&mut self, tag: usize, now: Micros) -> Option<Vec<Statement>> {
        let lane = &mut self.lanes[tag];
        if !lane.out.is_empty() || lane.due.is_empty() || now < lane.ready_at {
            return None;
        }
        let mut out: Vec<_> = lane.due.iter().map(|(digest, due)| (*digest, *due)).collect();
        if out.len() > KEYS_PER_UPDATE {
            out.select_nth_unstable_by_key(KEYS_PER_UPDATE, |(_, due)| due.since);
            out.truncate(KEYS_PER_UPDATE);
        }
        out.iter().for_each(|(digest, _)| _ = lane.due.remove(digest));
        lane.sent_at = now;
        let state = |(digest, due): &(Digest, Due)| Statement {
            sets_place: due.withdraws,
            ..self.state(*digest)
        };
        let statements = out.iter().map(state).collect();
        self.lanes[tag].out = out;
        Some(statements)
    }

    pub(crate) fn confirm(&mut self, tag: usize, is_applied: bool, now: Micros) {
        let lane = &mut self.lanes[tag];
        lane.failures = if is_applied { 0 } else { lane.failures + 1 };
        // One failure is usually a stale connection.
        let pause = if lane.failures > 1 { (10 * MILLISECOND) << lane.failures.min(5) } else { 0 };
        lane.ready_at = now + pause;
        for (digest, due) in lane.out.drain(..) {
            if !is_applied {
                lane.due.entry(digest).or_insert(due).since = due.since;
            } else if let Some(book) = self.books.get_mut(&digest) {
                book.stated_at = book.stated_at.max(lane.sent_at);
            }
        }
    }

    /// The updates of every tag, with the renewals that are due. Call it at [`Self::wake_at`].
    pub(crate) fn poll(&mut self, now: Micros) -> Vec<(usize, Vec<Statement>)> {
        if now >= self.review_at {
            self.review_at = now + SECOND;
            for lane in &mut self.lanes {
                // So that a long outage takes no more memory than the permits that are held.
                lane.due.retain(|_, due| now < due.since + 2 * LIFE);
            }
            let aging = self.books.iter().filter(|(_, book)| now >= book.stated_at + RENEW_AFTER);
            let aging: Vec<_> = aging.map(|(digest, _)| *digest).collect();
            aging.into_iter().for_each(|digest| self.mark(digest, false, now));
        }
        (0..TAGS).filter_map(|tag| Some((tag, self.update(tag, now)?))).collect()
    }

    pub(crate) fn wake_at(&self) -> Micros {
        let waiting = self.lanes.iter().filter(|lane| lane.out.is_empty() && !lane.due.is_empty());
        waiting.map(|lane| lane.ready_at).fold(self.review_at, Micros::min)
    }

    /// Whether the store has confirmed every change made by then.
    pub(crate) fn has_told(&self, time: Micros) -> bool {
        let is_told = |lane: &Lane| {
            lane.due.values().chain(lane.out.iter().map(|(_, due)| due)).all(|due| due.since > time)
        };
        self.lanes.iter().all(is_told)
    }
}

fn grant(digest: Digest, held: u32) -> PermitGrant {
    PermitGrant { token: [digest.0 as u64, (digest.0 >> 64) as u64], held }
}

/// The key of a permit that this protocol granted.
pub(crate) fn digest_of([low, high]: Token) -> Digest {
    Digest(u128::from(low) | u128::from(high) << 64)
}
