//! Keeping a client from hiding a bucket's use in the cost that waits.
//!
//! Waiting cost lapses as it drains, so the store never charges it. A client could take its whole
//! rate through one node, where the store sees it, and a little more through each of the others.
//!
//! So each node keeps a *shadow* of each key: a bucket that gets all of the key's cost there, sent
//! or not, and drains at 1/N of the refill. Over any time, the fleet admits at most the refill and
//! what the shadows then hold. A key *outruns* a node when its shadow holds more than may wait. The
//! node then has the fleet *watch* the key until the shadow has drained, and no node lets a watched
//! key's cost wait. A shadow stops at two bursts: while that much drains, the store's bucket wastes
//! more refill than a client could gain by starting again.
//!
//! A watch is the level of a bucket under a name of its own. So it travels, lapses and reaches new
//! nodes as any count does. One more such bucket says that some node has cost waiting. Without that
//! there is nothing to hide, and nobody announces watches.

use super::state::{Ledger, MAX_UPDATES, allowance};
use crate::base::digest::{Digest, TAGS};
use crate::limit::quota::Quota;
use crate::limit::rule::Rule;
use crate::limit::state::{Merge, Usage};
use crate::local::exchange::Visited;
use crate::store::redis::protocol::messages::{BatchEntry, Change, News, Notice};
use crate::store::redis::protocol::outbox::Rank;
use crate::store::redis::protocol::traffic::Context;

/// In use while some node has cost waiting, and for this many bursts' time after at least.
const COST_WAITS: Digest = watch_of(Digest(0));
const BURSTS_AFTER: u64 = 32;

/// Twice this is well within what a bucket can hold.
const HIGHEST_LEVEL: u64 = 1 << 33;

/// It has the key's tag.
const fn watch_of(digest: Digest) -> Digest {
    Digest(digest.0 ^ !(TAGS as u128 - 1))
}

impl Ledger {
    fn has_shadows(&self) -> bool {
        self.table.is_bucket() && self.table.signals().nodes() > 1 && !self.config.checks_wait
    }

    /// Adds cost to a key's shadow. Returns what the whole refill comes to in the time for which
    /// the key will outrun this node.
    pub(super) fn add_to_shadow(&mut self, slot: usize, rule: &Rule, cost: u64) -> u64 {
        let nodes = self.table.signals().nodes();
        if !self.has_shadows() || allowance(rule, nodes) == 0 {
            return 0;
        }
        let refill_time = rule.length() as f64 / rule.limit().max(1) as f64;
        let time_for =
            |cost: u64| ((cost as f64 * f64::from(nodes) * refill_time) as u64).min(1 << 56);
        let (shadows, now) = (&mut self.shadows, self.table.clock.coarse());
        shadows.resize(shadows.len().max(slot + 1), 0);
        let held = shadows[slot].saturating_sub(now) + time_for(cost);
        let held = held.min(time_for(2 * rule.capacity()));
        shadows[slot] = now + held;
        (held.saturating_sub(time_for(allowance(rule, nodes))) as f64 / refill_time).ceil() as u64
    }

    /// Adds fresh cost to the key's shadow, and has the fleet watch it if it outruns this node.
    pub(super) fn outruns(&mut self, visited: &Visited, fresh: u64, cx: &mut Context) -> bool {
        let Visited { key, rule, .. } = visited;
        let needed = self.add_to_shadow(key.slot(), rule, fresh);
        if needed > 0 && self.cost_waits_somewhere {
            let watch = watch_of(self.table.digest(key.slot()));
            self.keep_level(watch, key.own(), rule, needed, cx);
        }
        needed > 0
    }

    pub(super) fn is_watched(&self, slot: usize) -> bool {
        self.has_shadows() && self.table.remote_use(watch_of(self.table.digest(slot))) > 0
    }

    pub(super) fn look_for_waiting_cost_elsewhere(&mut self) {
        self.cost_waits_somewhere = self.has_shadows() && self.table.remote_use(COST_WAITS) > 0;
    }

    pub(super) fn announce_waiting_cost(&mut self, cx: &mut Context) {
        if self.has_shadows() && self.keys.has_waiting() {
            let table = self.table.clone();
            let rule = table.rule(None, table.clock.coarse());
            self.keep_level(COST_WAITS, None, &rule, BURSTS_AFTER * rule.capacity(), cx);
        }
    }

    /// Has every node know a bucket to hold at least this much. It is raised well past that, so
    /// that few notices keep it there.
    fn keep_level(
        &mut self,
        digest: Digest,
        own: Option<Quota>,
        rule: &Rule,
        least: u64,
        cx: &mut Context,
    ) {
        let least = least.min(HIGHEST_LEVEL);
        if self.table.remote_use(digest) >= least {
            return;
        }
        let per_round = u128::from(self.config.interval) * u128::from(rule.limit());
        let per_round = (per_round / u128::from(rule.length())).min(HIGHEST_LEVEL.into()) as u64;
        let at = self.table.clock.unix(self.table.clock.now());
        let usage = Usage { at, count: 2 * (least + per_round), extra: 0 };
        self.table.note_remote_usage(digest, usage, own, Merge::Raise, true);
        // The store records only what is past a fifth, and a shorter watch needs no record. In a
        // long outage, watches must not take the room that refunds need.
        if usage.count * 5 > rule.capacity() && self.updates < MAX_UPDATES / 2 {
            self.adjust(cx.backlog, BatchEntry { digest, at, own, change: Change::Restore(usage) });
        } else {
            let notice = Notice { news: News::Raised, counter: self.counter, digest, usage, own };
            cx.traffic.outbox.push(notice, Rank::Nearing(u8::MAX));
        }
    }
}
