//! The permits that one node holds under one name, and what it tells the store of them.
//!
//! For each key the store has one entry for each node: how many permits that node has, until when.
//! Every call is a numbered [`Statement`] of what the node knows, so calls may be lost, late or out
//! of order. From the newest the store takes the releases since the last, and keeps the entry
//! between what the node holds and that plus its unanswered asks. So an entry is never less than
//! the truth, and it is exact once no ask is out. An ask that the node has given up on is refused
//! if it comes late, and taken back by the next statement if it was granted.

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
    /// If true, a refusal gives the node this ask's place in the queue of waiting nodes, and
    /// anything else leaves it no place.
    pub sets_place: bool,
}

/// The store's answer to an ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PermitReply {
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

/// What a caller that wants a permit must do next.
pub(crate) enum PermitStep {
    Decided(PermitResult),
    Send(PermitAsk),
}

/// What the node knows of its store just now.
#[derive(Clone, Copy)]
pub(crate) struct StoreView {
    pub is_down: bool,
    pub nodes: u32,
    pub now: Micros,
}

/// This node's permits and asks for one key.
#[derive(Default)]
struct KeyPermits {
    /// The store may still count an ask that was given up, until it gets a statement with no ask in
    /// flight.
    has_abandoned: bool,
    first: u64,
    held: u32,
    released: i64,
    /// The asks in flight by number, each with whether it is a waiter's first.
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
struct TagUpdates {
    due: BTreeMap<Digest, Due>,
    out: Vec<(Digest, Due)>,
    sent_at: Micros,
    failures: u32,
    ready_at: Micros,
}

pub(crate) struct Permits {
    on_outage: OnOutage,
    /// Only keys with a permit or an ask out.
    keys: BTreeMap<Digest, KeyPermits>,
    by_tag: [TagUpdates; TAGS],
    numbered: u64,
    review_at: Micros,
}

impl Permits {
    pub(crate) fn new(on_outage: OnOutage) -> Self {
        let by_tag = std::array::from_fn(|_| TagUpdates::default());
        Self { on_outage, keys: BTreeMap::new(), by_tag, numbered: 0, review_at: 0 }
    }

    /// Whether no permit is held and no ask is out.
    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Decides if the store is not needed, or is out. Otherwise it changes nothing.
    pub(crate) fn try_take(
        &mut self,
        digest: Digest,
        claim: Claim,
        at: StoreView,
    ) -> Option<PermitResult> {
        if at.is_down {
            return Some(self.take_alone(digest, claim, at));
        }
        let own = self.keys.get(&digest).map_or(0, |key| key.held + key.pending.len() as u32);
        (own >= self.room(digest, claim)).then_some(Err(Reason::OverLimit.into()))
    }

    /// The limit, less a permit for each waiter ahead that the store will not count by itself.
    fn room(&self, digest: Digest, claim: Claim) -> u32 {
        let asking =
            |key: &KeyPermits| key.pending.values().filter(|is_new| **is_new).count() as u32;
        let asking = self.keys.get(&digest).filter(|_| claim.ahead > 0).map_or(0, asking);
        claim.limit.saturating_sub(claim.ahead.saturating_sub(asking))
    }

    fn take_alone(&mut self, digest: Digest, claim: Claim, at: StoreView) -> PermitResult {
        let limit = match self.on_outage {
            OnOutage::Local => claim.limit,
            OnOutage::Divide => claim.limit.div_ceil(at.nodes.max(1)),
            OnOutage::Deny => return Err(Reason::StoreUnreachable.into()),
        };
        if self.keys.get(&digest).map_or(0, |key| key.held) >= limit.saturating_sub(claim.ahead) {
            return Err(Reason::OverLimit.into());
        }
        self.schedule_update(digest, false, at.now);
        let key = self.open(digest);
        key.released -= 1;
        key.held += 1;
        Ok(grant(digest, key.held))
    }

    fn open(&mut self, digest: Digest) -> &mut KeyPermits {
        let first = self.numbered + 1;
        self.keys.entry(digest).or_insert_with(|| KeyPermits { first, ..KeyPermits::default() })
    }

    fn close_if_empty(&mut self, digest: Digest) {
        if self.keys.get(&digest).is_some_and(|key| key.held == 0 && key.pending.is_empty()) {
            self.keys.remove(&digest);
        }
    }

    fn state(&mut self, digest: Digest) -> Statement {
        self.numbered += 1;
        let (number, key) = (self.numbered, self.keys.get(&digest));
        Statement {
            digest,
            number,
            first: key.map_or(number, |key| key.first),
            floor: key.and_then(|key| key.pending.keys().next().copied()).unwrap_or(number),
            released: key.map_or(0, |key| key.released),
            held: key.map_or(0, |key| key.held),
            pending: key.map_or(0, |key| key.pending.len() as u32),
            limit: 0,
            waited: None,
            sets_place: false,
        }
    }

    pub(crate) fn begin(&mut self, digest: Digest, claim: Claim, at: StoreView) -> PermitStep {
        if let Some(verdict) = self.try_take(digest, claim, at) {
            return PermitStep::Decided(verdict);
        }
        self.open(digest);
        let statement = Statement {
            limit: self.room(digest, claim),
            waited: claim.waited.map(micros),
            sets_place: claim.waited.is_some() && claim.ahead == 0,
            ..self.state(digest)
        };
        self.open(digest).pending.insert(statement.number, statement.waited == Some(0));
        PermitStep::Send(PermitAsk { statement, sent_at: at.now, is_retry: false })
    }

    /// `ruling` is `None` after a fault. One retry is made if there is time for it.
    pub(crate) fn settle(
        &mut self,
        ask: PermitAsk,
        claim: Claim,
        ruling: Option<PermitReply>,
        at: StoreView,
        deadline: Micros,
    ) -> PermitStep {
        let digest = ask.statement.digest;
        // A process that was paused may hold a grant that has lapsed.
        let is_good = |it: &PermitReply| {
            matches!(it, PermitReply::Refused { .. }) || at.now < ask.sent_at + LIFE / 2
        };
        let Some(ruling) = ruling.filter(is_good) else {
            self.abandon(ask, at.now);
            let is_down = at.is_down || ask.is_retry || at.now >= deadline;
            return match self.begin(digest, claim, StoreView { is_down, ..at }) {
                PermitStep::Send(ask) => PermitStep::Send(PermitAsk { is_retry: true, ..ask }),
                decided => decided,
            };
        };
        let key = self.open(digest);
        key.pending.remove(&ask.statement.number);
        key.stated_at = key.stated_at.max(ask.sent_at);
        if key.has_abandoned && key.pending.is_empty() {
            self.schedule_update(digest, false, at.now);
        }
        PermitStep::Decided(match ruling {
            PermitReply::Granted { held } => {
                self.open(digest).held += 1;
                Ok(grant(digest, held))
            }
            PermitReply::Refused { nodes_ahead } => {
                self.close_if_empty(digest);
                Err(PermitRefusal { reason: Reason::OverLimit, nodes_ahead })
            }
        })
    }

    /// Gives up on an ask, whatever the store made or will make of it.
    pub(crate) fn abandon(&mut self, PermitAsk { statement, .. }: PermitAsk, now: Micros) {
        let key = self.open(statement.digest);
        key.pending.remove(&statement.number);
        key.has_abandoned = true;
        self.schedule_update(statement.digest, false, now);
        self.close_if_empty(statement.digest);
    }

    pub(crate) fn release(&mut self, digest: Digest, now: Micros) {
        let key = self.open(digest);
        key.held = key.held.saturating_sub(1);
        key.released += 1;
        self.schedule_update(digest, false, now);
        self.close_if_empty(digest);
    }

    /// Gives up the node's place among those that wait.
    pub(crate) fn withdraw(&mut self, digest: Digest, now: Micros) {
        self.schedule_update(digest, true, now);
    }

    fn schedule_update(&mut self, digest: Digest, withdraws: bool, now: Micros) {
        let due = &mut self.by_tag[digest.tag()].due;
        due.entry(digest).or_insert(Due { since: now, withdraws }).withdraws |= withdraws;
    }

    /// A tag's next update, which must be confirmed. Call it after any change to one of its keys.
    pub(crate) fn update(&mut self, tag: usize, now: Micros) -> Option<Vec<Statement>> {
        let updates = &mut self.by_tag[tag];
        if !updates.out.is_empty() || updates.due.is_empty() || now < updates.ready_at {
            return None;
        }
        let mut out: Vec<_> = updates.due.iter().map(|(digest, due)| (*digest, *due)).collect();
        if out.len() > KEYS_PER_UPDATE {
            out.select_nth_unstable_by_key(KEYS_PER_UPDATE, |(_, due)| due.since);
            out.truncate(KEYS_PER_UPDATE);
        }
        for (digest, _) in &out {
            updates.due.remove(digest);
        }
        updates.sent_at = now;
        let state = |(digest, due): &(Digest, Due)| Statement {
            sets_place: due.withdraws,
            ..self.state(*digest)
        };
        let statements = out.iter().map(state).collect();
        self.by_tag[tag].out = out;
        Some(statements)
    }

    pub(crate) fn confirm(&mut self, tag: usize, is_applied: bool, now: Micros) {
        let updates = &mut self.by_tag[tag];
        updates.failures = if is_applied { 0 } else { updates.failures + 1 };
        // One failure is usually a stale connection.
        let pause =
            if updates.failures > 1 { (10 * MILLISECOND) << updates.failures.min(5) } else { 0 };
        updates.ready_at = now + pause;
        for (digest, due) in updates.out.drain(..) {
            if !is_applied {
                updates.due.entry(digest).or_insert(due).since = due.since;
            } else if let Some(key) = self.keys.get_mut(&digest) {
                key.stated_at = key.stated_at.max(updates.sent_at);
            }
        }
    }

    /// The updates of every tag, with the renewals that are due. Call it at [`Self::wake_at`].
    pub(crate) fn poll(&mut self, now: Micros) -> Vec<(usize, Vec<Statement>)> {
        if now >= self.review_at {
            self.review_at = now + SECOND;
            for updates in &mut self.by_tag {
                // So that a long outage takes no more memory than the permits that are held.
                updates.due.retain(|_, due| now < due.since + 2 * LIFE);
            }
            let aging = self.keys.iter().filter(|(_, key)| now >= key.stated_at + RENEW_AFTER);
            let aging: Vec<_> = aging.map(|(digest, _)| *digest).collect();
            aging.into_iter().for_each(|digest| self.schedule_update(digest, false, now));
        }
        (0..TAGS).filter_map(|tag| Some((tag, self.update(tag, now)?))).collect()
    }

    pub(crate) fn wake_at(&self) -> Micros {
        let waiting =
            self.by_tag.iter().filter(|updates| updates.out.is_empty() && !updates.due.is_empty());
        waiting.map(|updates| updates.ready_at).fold(self.review_at, Micros::min)
    }

    /// Whether the store has confirmed every change made by then.
    pub(crate) fn is_confirmed_until(&self, time: Micros) -> bool {
        let is_told = |updates: &TagUpdates| {
            updates
                .due
                .values()
                .chain(updates.out.iter().map(|(_, due)| due))
                .all(|due| due.since > time)
        };
        self.by_tag.iter().all(is_told)
    }
}

fn grant(digest: Digest, held: u32) -> PermitGrant {
    PermitGrant { token: [digest.0 as u64, (digest.0 >> 64) as u64], held }
}

/// The key of a permit that this protocol granted.
pub(crate) fn digest_of([low, high]: Token) -> Digest {
    Digest(u128::from(low) | u128::from(high) << 64)
}
