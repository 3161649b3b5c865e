//! Finding the keys that checks have changed, and deciding which of them are owed to the store.
//!
//! While the node is past its share of the fleet's updates, a key that is far from its limit keeps
//! its cost in the table, and *waits*. Each of N nodes may hold back a tenth of the limit over N,
//! so the store never lacks more than a tenth of it.
//!
//! A *pass* goes over the table's dirty slots, and then over some of the waiting keys. It may take
//! several polls, so that no caller waits for all of it.

use super::keys::{EARLY, HOT, OWED, QUEUED};
use super::passes::{FlushScope, Stage, WaitPolicy};
use super::state::{Ledger, allowance};
use crate::base::bits::ones;
use crate::base::clock::{Micros, SECOND};
use crate::local::exchange::{Dirty, Visited};
use crate::local::paced_rates::is_paced_rate;
use crate::store::redis::protocol::backlog::{Priority, QueuedSlot};
use crate::store::redis::protocol::traffic::{Context, SLOTS_PER_POLL};

/// Cost in a longer window never lapses, and is stored within a minute: it is owed once it has
/// waited this long, and every waiting key is looked at within the longest period.
const LONG_WINDOW: Micros = 3600 * SECOND;
const LONGEST_WAIT: Micros = 30 * SECOND;
const LONGEST_PERIOD: Micros = 10 * SECOND;

/// News of a reset or of an unpaid refund is expected within this.
const NEWS_DELAY: Micros = SECOND / 4;

/// A new key costs far less to note than a slot does to look at.
const ARRIVALS_PER_INPUT: usize = 4 * SLOTS_PER_POLL;

/// How many slots are brought into the cache together.
const PREFETCHED: usize = 64;

/// What an update is taken to cost the store, where that is bulk work.
const STORE_TIME_PER_UPDATE: Micros = 7;

impl Ledger {
    /// Asks for a pass that begins after now, and returns its number.
    pub(crate) fn want_pass(&mut self, scope: FlushScope) -> u64 {
        self.passes.wanted = self.passes.wanted.max(Some(scope));
        self.passes.begun + 1
    }

    /// Has the next pass look at every slot.
    pub(crate) fn want_scan(&mut self) {
        self.passes.scans = true;
        self.want_pass(FlushScope::AsRoomAllows);
    }

    pub(crate) fn has_finished(&self, pass: u64) -> bool {
        self.passes.begun - u64::from(self.passes.current.is_some()) >= pass
    }

    /// Whether a pass has found work since the last call, or the next will.
    pub(crate) fn take_has_work(&mut self) -> bool {
        std::mem::take(&mut self.passes.has_found) | self.keys.has_waiting()
    }

    /// Goes on with the passes that are wanted. False if there is more to do.
    pub(crate) fn collect(&mut self, cx: &mut Context) -> bool {
        self.passes.has_found |= self.adopt_posts(cx.backlog);
        while self.apply_kept_notices(cx)
            && let Some((stage, scope)) = self.passes.current.or_else(|| self.begin_pass(cx.now))
        {
            let next = self.advance(stage, scope, cx);
            self.passes.current = next.map(|stage| (stage, scope));
            if next.is_none() {
                self.announce_waiting_cost(cx);
            } else if cx.slots_left == 0 {
                return false;
            }
        }
        self.kept_notices.is_empty()
    }

    fn begin_pass(&mut self, now: Micros) -> Option<(Stage, FlushScope)> {
        let scope = self.passes.wanted.take()?;
        self.passes.begun += 1;
        self.passes.began_at = [now, self.passes.began_at[0]];
        self.rereads = [0; 2];
        let old = self.newly_waiting.partition_point(|(at, ..)| at + NEWS_DELAY < now);
        self.newly_waiting.drain(..old);
        // A flood of new keys must not keep its memory for good.
        self.newly_waiting.shrink_to(4 * self.newly_waiting.len().max(64));
        if self.table.signals().down() == 0 {
            self.offered.clear();
        }
        self.look_for_waiting_cost_elsewhere();
        let scans = std::mem::take(&mut self.passes.scans);
        Some((if scans { Stage::Scan(0) } else { Stage::Dirty(Dirty::Refused, 0) }, scope))
    }

    /// Returns what comes next, if anything.
    fn advance(&mut self, stage: Stage, scope: FlushScope, cx: &mut Context) -> Option<Stage> {
        let sends_all =
            scope == FlushScope::All || scope == FlushScope::ForClosing && !self.cost_may_lapse();
        match stage {
            Stage::Scan(first) => {
                let end = self.table.slots().min(first + cx.slots_left);
                for slot in first..end {
                    if !self.directory.contains(&self.table, slot) {
                        self.table.dirty_slots(Dirty::Arrived).insert_always(slot);
                    }
                    self.note_arrival(slot);
                    if self.table.is_claimed(slot) {
                        self.claims.push((slot, cx.now));
                    }
                    if self.table.unsent_at(slot) != self.keys[slot].seen() {
                        self.visit(slot, sends_all, cx);
                    }
                }
                cx.slots_left -= end.saturating_sub(first);
                let is_done = end >= self.table.slots();
                Some(if is_done { Stage::Dirty(Dirty::Refused, 0) } else { Stage::Scan(end) })
            }
            Stage::Dirty(kind, first) => {
                Some(match (self.drain(kind, first, sends_all, cx), kind) {
                    (Some(next), _) => Stage::Dirty(kind, next),
                    (None, Dirty::Refused) => Stage::Dirty(Dirty::Changed, 0),
                    (None, Dirty::Changed) => Stage::Dirty(Dirty::Urgent, 0),
                    (None, Dirty::Urgent) => Stage::Dirty(Dirty::Arrived, 0),
                    (None, Dirty::Arrived) => self.plan_review(sends_all),
                })
            }
            Stage::Waiting { mut most, mut least } => {
                while most > 0 && (least > 0 || cx.traffic.share.has_any()) {
                    if !self.keys.has_waiting() {
                        break;
                    } else if cx.slots_left == 0 {
                        return Some(Stage::Waiting { most, least });
                    }
                    for slot in self.next_waiting_keys() {
                        self.visit(slot, sends_all || cx.traffic.share.has_any(), cx);
                        cx.slots_left = cx.slots_left.saturating_sub(1);
                    }
                    (most, least) = (most - 1, least.saturating_sub(1));
                }
                None
            }
        }
    }

    /// Takes some dirty slots of one kind. Returns the slot to go on from, if there are more.
    fn drain(&mut self, kind: Dirty, first: usize, sends: bool, cx: &mut Context) -> Option<usize> {
        let (mut slots, rest) = (Vec::new(), first..self.table.slots());
        let next =
            self.table.dirty_slots(kind).drain_some(rest, cx.slots_left, |slot| slots.push(slot));
        cx.slots_left = cx.slots_left.saturating_sub(slots.len());
        self.passes.has_found |= kind != Dirty::Arrived && !slots.is_empty();
        for group in slots.chunks(PREFETCHED) {
            self.prefetch(group.iter().copied());
            for &slot in group {
                match kind {
                    Dirty::Refused => self.note_refusal(slot, cx),
                    // The rest of the share is kept for cost that may not wait, until all of that
                    // is in.
                    Dirty::Changed => self.visit(slot, sends || cx.traffic.share.has_plenty(), cx),
                    Dirty::Urgent => self.queue_early(slot, cx),
                    Dirty::Arrived => {
                        self.directory.add(&self.table, slot);
                        self.forget_former_key(slot);
                    }
                }
            }
        }
        next
    }

    /// Collects only the urgent keys, and returns whether there were any. Other dirty bits stay set
    /// until their round, since a check pays to set a bit that was cleared.
    pub(crate) fn collect_urgent(&mut self, cx: &mut Context) -> bool {
        let before = cx.slots_left;
        let has_posts = self.adopt_posts(cx.backlog);
        self.drain(Dirty::Urgent, 0, true, cx).is_some() || cx.slots_left < before || has_posts
    }

    /// Adds the table's new keys to the directory, so that notices find them. If there are too many
    /// for one input, it asks for a pass and returns false.
    pub(crate) fn prepare_for_notices(&mut self, cx: &mut Context) -> bool {
        cx.slots_left = ARRIVALS_PER_INPUT;
        let is_prepared = self.drain(Dirty::Arrived, 0, false, cx).is_none();
        self.awaited_pass = (!is_prepared).then(|| self.want_pass(FlushScope::AsRoomAllows));
        is_prepared
    }

    /// Waiting keys are looked at in turn, all of them once in a period: their cost may have
    /// lapsed, or waited long enough. If what may wait has changed, all are looked at now.
    fn plan_review(&mut self, sends_all: bool) -> Stage {
        let (signals, most) = (self.table.signals(), self.keys.waiting_words().len());
        let policy = WaitPolicy {
            nodes: signals.nodes(),
            rate: self.table.rate(),
            is_paced: signals.is_paced(),
        };
        if self.passes.policy.replace(policy) != Some(policy) || sends_all {
            return Stage::Waiting { most, least: most };
        }
        let period = self.table.window().clamp(SECOND, LONGEST_PERIOD);
        let elapsed = (self.passes.began_at[0] - self.passes.began_at[1]).min(period);
        Stage::Waiting { most, least: (most as u64 * elapsed).div_ceil(period) as usize }
    }

    fn next_waiting_keys(&mut self) -> impl Iterator<Item = usize> + use<> {
        let words = self.keys.waiting_words();
        let number = self.passes.next_word % words.len();
        let word = words[number];
        let slots = move || ones(word).map(move |bit| number * 64 + bit);
        self.passes.next_word = number + 1;
        self.prefetch(slots());
        slots()
    }

    /// For a limiter that is closing: makes waiting cost owed for as long as it is the node's turn.
    pub(crate) fn release_in_turn(&mut self, cx: &mut Context) {
        for _ in 0..self.keys.waiting_words().len() {
            if !cx.traffic.turns.may_work(cx.now) || cx.slots_left == 0 {
                break;
            }
            let owed = self.owed;
            for slot in self.next_waiting_keys() {
                if !self.keys[slot].has(OWED) {
                    self.visit(slot, true, cx);
                    cx.slots_left = cx.slots_left.saturating_sub(1);
                }
            }
            cx.traffic.turns.spend((self.owed - owed) as u64 * STORE_TIME_PER_UPDATE);
        }
        cx.backlog.end_round();
    }

    fn cost_may_lapse(&self) -> bool {
        self.table.window() <= LONG_WINDOW
    }

    /// Looks at a key's unsent cost. With `sends` it is then owed, and otherwise only if it must
    /// be.
    pub(super) fn visit(&mut self, slot: usize, sends: bool, cx: &mut Context) {
        self.note_arrival(slot);
        let (table, is_waiting) = (self.table.clone(), self.keys.is_waiting(slot));
        let is_owed = self.keys[slot].has(OWED);
        let visited = table.visit(slot, |rule, state| {
            // A window's cost lapses all at once, so it must all be cost that was free to wait.
            let is_free =
                || !is_owed && rule.unsent(state) <= allowance(rule, table.signals().nodes());
            is_waiting && self.cost_may_lapse() && (table.is_bucket() || is_free())
        });
        let unsent = visited.as_ref().map_or(0, |it| it.rule.unsent(it.state));
        let seen = self.keys.see(slot, unsent);
        if unsent == 0 && !is_owed && self.keys.set_waiting(slot, false) {
            self.drained.remove(&slot);
        }
        let Some(visited) = visited else { return };
        let fresh = visited.found.saturating_sub(seen);
        if table.signals().down() != 0 {
            self.follow_outage(&visited, seen, fresh, cx);
        }
        let outruns = self.outruns(&visited, fresh, cx);
        if unsent == 0 || self.keys[slot].has(OWED) {
            return;
        }
        if sends || outruns || !self.may_wait(&visited, is_waiting, cx.now) {
            return self.owe(slot, cx);
        }
        if fresh > 0 {
            self.newly_waiting.push_back((cx.now, slot, fresh));
        }
        if !is_waiting {
            self.keys.set_waiting(slot, true);
            let since = self.oldest_uncollected(cx.now);
            self.keys[slot].stamp(since);
        }
    }

    fn may_wait(
        &self,
        Visited { key, rule, state, .. }: &Visited,
        waits: bool,
        now: Micros,
    ) -> bool {
        let signals = self.table.signals();
        if self.table.is_bucket() && is_paced_rate(rule.limit(), rule.length()) {
            signals.note_pacing();
        }
        let is_prompt = self.config.checks_wait
            || self.config.interval > LONGEST_PERIOD
            || signals.is_paced()
            || signals.is_catching_up() && !waits;
        let is_overdue =
            waits && !self.cost_may_lapse() && self.keys[key.slot()].age(now) > LONGEST_WAIT;
        // Redis announces a key to the fleet from a fifth of its limit on.
        let is_far = rule.used(*state) * 5 <= rule.capacity();
        !is_prompt
            && !is_overdue
            && is_far
            && rule.unsent(*state) <= allowance(rule, signals.nodes())
            && !self.is_watched(key.slot())
    }

    /// A limiter that was idle is collected within an interval of its first check.
    fn oldest_uncollected(&self, now: Micros) -> Micros {
        let last_pass = self.passes.began_at[usize::from(self.passes.current.is_some())];
        last_pass.max(now.saturating_sub(self.config.interval))
    }

    /// Queues a slot for the next batch that is due.
    pub(super) fn owe(&mut self, slot: usize, cx: &mut Context) {
        let (since, is_waiting) = (self.oldest_uncollected(cx.now), self.keys.is_waiting(slot));
        let key = &mut self.keys[slot];
        if key.set(OWED) {
            if !is_waiting {
                if key.age(cx.now) < SECOND {
                    key.set(HOT);
                }
                key.stamp(since);
            }
            self.owed += 1;
            cx.traffic.share.spend_within_debt(1.0);
        }
        if key.set(QUEUED) {
            let tag = self.table.digest(slot).tag();
            cx.backlog.push(QueuedSlot { ledger: self.id, index: slot as u32 }, tag);
        }
    }

    /// Queues a slot for an early send, before its round ends.
    pub(super) fn queue_early(&mut self, slot: usize, cx: &mut Context) {
        self.visit(slot, true, cx);
        if !self.keys[slot].has(OWED) {
            return;
        }
        let view = self.table.at(slot).map(|key| key.view(self.table.clock.coarse()));
        let is_near = view.is_some_and(|(rule, state)| rule.used(state) * 2 >= rule.capacity());
        let priority = if is_near { Priority::NearLimit } else { Priority::Urgent };
        let (key, tag) = (&mut self.keys[slot], self.table.digest(slot).tag());
        if key.set(EARLY[usize::from(!is_near)]) {
            cx.backlog.queue_early(
                QueuedSlot { ledger: self.id, index: slot as u32 },
                tag,
                priority,
            );
        }
        if key.has(HOT) {
            cx.backlog.note_hot_key(tag);
        }
    }
}
