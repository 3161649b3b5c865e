//! The notices that a node has yet to post.
//!
//! Every node reads every notice, so the budget is in bytes read by the whole fleet. What must wait
//! is merged by key, and the keys nearest their limit go first.

use std::collections::{BTreeMap, BTreeSet};

use super::budget::Budget;
use super::channel::Channel;
use super::messages::{Call, CounterId, NOTICE_BYTES, News, Notice};
use crate::base::clock::{MILLISECOND, Micros};
use crate::base::digest::Digest;

const FLEET_BYTES_PER_SECOND: f64 = 48e6;
const BYTES_PER_POST: f64 = 64.0;
const LEAST_BURST: f64 = 2048.0;
const MAX_PER_POST: usize = 128;
/// Past this, the notice that matters least is left to the store's records.
const MAX_WAITING: usize = 1 << 20;
const ECHO_DELAY: Micros = 3 * MILLISECOND;
const DISTANT_EVERY: Micros = 100 * MILLISECOND;

/// Lower ranks go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// It decides whether a key is refused, and so may use the whole budget.
    Decisive,
    /// Of a key that was used up already, or that another node has just told of. As a flood uses a
    /// key up every send passes a mark, and waking the fleet for each would delay the next.
    Echo,
    /// By the sixteenths of the limit that are left.
    Nearing(u8),
    /// Of a key with over an eighth of its limit left, and room for many more such changes. Every
    /// node posts these at the same moments, so that the fleet gets them in few reads.
    Distant(u8),
}

/// What a notice is about. That a refund is unpaid says nothing of the key's use, so it stands
/// apart.
type Subject = (CounterId, Digest, bool);

fn subject_of(notice: &Notice) -> Subject {
    (notice.counter, notice.digest, notice.news == News::Unpaid)
}

#[derive(Default)]
pub(super) struct Outbox {
    channel: Channel,
    budget: Budget,
    /// Each with its place in `order`.
    waiting: BTreeMap<Subject, (Notice, (Rank, u64))>,
    order: BTreeSet<((Rank, u64), Subject)>,
    pushed: u64,
    posting: Vec<(Notice, Rank)>,
    /// When the first waiting notice is due, if its rank is one that is held back.
    due: Option<(Rank, Micros)>,
    /// The key that another node last told of, and when that was heard.
    heard: Option<(Subject, Micros)>,
    has_overflowed: bool,
}

impl Outbox {
    pub(super) fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.posting.is_empty()
    }

    /// Whether a notice has been dropped since the last call.
    pub(super) fn take_overflow(&mut self) -> bool {
        std::mem::take(&mut self.has_overflowed)
    }

    /// Queues a notice. If the key has one waiting, the two are merged into the latest usage and
    /// the strongest news.
    pub(super) fn push(&mut self, mut notice: Notice, rank: Rank) {
        self.pushed += 1;
        let (subject, mut place) = (subject_of(&notice), (rank, self.pushed));
        if let Some((earlier, its_place)) = self.waiting.remove(&subject) {
            self.order.remove(&(its_place, subject));
            (notice.news, place) = (notice.news.max(earlier.news), place.min(its_place));
        }
        self.waiting.insert(subject, (notice, place));
        self.order.insert((place, subject));
        if self.order.len() > MAX_WAITING {
            if let Some((_, least)) = self.order.pop_last() {
                self.waiting.remove(&least);
            }
            self.has_overflowed = true;
        }
    }

    /// [`Self::push`] for a change that this node has just made.
    pub(super) fn push_change(&mut self, notice: Notice, rank: Rank, now: Micros) {
        let is_echo = matches!((notice.news, rank), (News::Raised, Rank::Nearing(_)))
            && self.heard.is_some_and(|(subject, at)| {
                subject == subject_of(&notice) && now < at + ECHO_DELAY
            });
        self.push(notice, if is_echo { Rank::Echo } else { rank });
    }

    /// Drops the key's waiting notice if another node's has made it needless.
    pub(super) fn receive(
        &mut self,
        heard: &Notice,
        now: Micros,
        covers: impl Fn(&Notice) -> bool,
    ) {
        let subject = subject_of(heard);
        self.heard = Some((subject, now));
        if let Some(&(_, place)) = self.waiting.get(&subject).filter(|(own, _)| covers(own)) {
            self.waiting.remove(&subject);
            self.order.remove(&(place, subject));
            self.due.take_if(|_| self.order.is_empty());
        }
    }

    pub(super) fn poll(
        &mut self,
        now: Micros,
        store_now: Micros,
        nodes: u32,
    ) -> Option<(u64, Call)> {
        if !self.channel.is_ready(now) || self.is_empty() {
            return None;
        }
        // A post that was never confirmed is older than whatever waits.
        for (notice, rank) in std::mem::take(&mut self.posting) {
            let later = self.waiting.get(&subject_of(&notice)).map(|(it, _)| *it);
            self.push(Notice { news: notice.news, ..later.unwrap_or(notice) }, rank);
        }
        let per_second = FLEET_BYTES_PER_SECOND / f64::from(nodes.max(2)).powi(2);
        self.budget.earn(now, per_second, (per_second / 2.0).max(LEAST_BURST));
        let ((first, _), _) = *self.order.first()?;
        let (rank, hold) = match first {
            Rank::Echo => (first, ECHO_DELAY),
            Rank::Distant(_) => (Rank::Distant(0), DISTANT_EVERY - store_now % DISTANT_EVERY),
            _ => (first, 0),
        };
        self.due.take_if(|(of, _)| *of != rank);
        if now < self.due.get_or_insert((rank, now + hold)).1 {
            return None;
        }
        while let Some(&((rank, _), subject)) = self.order.first()
            && self.posting.len() < MAX_PER_POST
            && if rank == Rank::Decisive { self.budget.has_any() } else { self.budget.has_plenty() }
        {
            self.order.pop_first();
            self.posting.extend(self.waiting.remove(&subject).map(|(notice, _)| (notice, rank)));
            self.budget.spend(NOTICE_BYTES as f64);
        }
        self.due.take_if(|_| self.order.is_empty());
        let notices: Vec<_> = self.posting.iter().map(|(notice, _)| *notice).collect();
        if notices.is_empty() {
            return None;
        }
        self.budget.spend(BYTES_PER_POST);
        Some((self.channel.send(now), Call::Post(notices)))
    }

    pub(super) fn confirm(&mut self) {
        self.posting.clear();
    }

    /// After [`Self::poll`], when it may next have a post to make.
    pub(super) fn wake_at(&self, now: Micros) -> Option<Micros> {
        let ready_at = self.channel.next_ready().filter(|_| !self.is_empty())?;
        let is_decisive = self.order.first().is_some_and(|((rank, _), _)| *rank == Rank::Decisive);
        let earned_at = now + self.budget.time_until(if is_decisive { 0.0 } else { 0.5 });
        Some(ready_at.max(earned_at).max(self.due.map_or(0, |(_, due)| due)))
    }
}

impl Rank {
    /// For a key that went from `before` to `used` of its capacity.
    pub(super) fn of(news: News, before: u64, used: u64, capacity: u64) -> Self {
        let left = |used: u64| capacity.saturating_sub(used);
        let sixteenths = || (left(used) * 16 / capacity) as u8;
        let is_distant =
            left(used) * 8 > capacity && left(used) >= 8 * before.abs_diff(used).max(1);
        match news {
            News::Raised if left(before) == 0 && before < used => Self::Echo,
            News::Raised if is_distant => Self::Distant(sixteenths()),
            News::Raised if left(used) > 0 => Self::Nearing(sixteenths()),
            News::Lowered if left(before) * 8 > capacity => Self::Nearing(0),
            _ => Self::Decisive,
        }
    }
}
