//! What the store's reports, and other nodes' notices, do to a table.

use super::keys::{OWED, REREAD};
use super::state::{Ledger, allowance};
use crate::base::clock::{Micros, SECOND};
use crate::limit::state::{Merge, Usage};
use crate::local::exchange::KnownKey;
use crate::local::journal::Journal;
use crate::store::redis::protocol::backlog::{Origin, Update};
use crate::store::redis::protocol::messages::{BatchEntry, Change, News, Notice, Report};
use crate::store::redis::protocol::outbox::{Outbox, Rank};
use crate::store::redis::protocol::traffic::Context;

impl Ledger {
    /// Merges a report into a key's state, and returns whether the key is now due an early send.
    fn learn(&mut self, key: &mut KnownKey, usage: Usage, merge: Merge, now: Micros) -> bool {
        let (slot, state) = (key.slot(), &self.keys[key.slot()]);
        let is_held_up = self.keys.is_waiting(slot)
            || state.has(OWED) && state.age(now) > self.config.patience();
        // Once the bucket holds other nodes' cost too, it no longer shows how much of its own
        // drained.
        if self.table.is_bucket() && is_held_up {
            let ((rule, state), digest) =
                (key.view(self.table.clock.now()), self.table.digest(slot));
            let earlier = self.drained.get(&slot).filter(|(of, _)| *of == digest);
            let drained = rule.unsent(state).saturating_sub(rule.used(state));
            let drained = drained.max(earlier.map_or(0, |(_, drained)| *drained));
            if drained > 0 {
                self.drained.insert(slot, (digest, drained));
            }
        }
        // On a host, another process may have refunded since the report was weighed, or taken over.
        let is_current = |journal: &Journal| journal.posts() == self.posts && !self.is_deposed();
        key.learn_if(usage, merge, || self.journal().is_none_or(is_current))
    }

    /// Takes in the store's answer to an update that has been unwrapped. Unless `is_trusted`, the
    /// store may know less than this node.
    pub(crate) fn confirm(
        &mut self,
        update: &Update,
        report: &Report,
        is_trusted: bool,
        cx: &mut Context,
    ) {
        self.adopt_posts(cx.backlog);
        let (table, entry) = (self.table.clone(), &update.entry);
        let key = match update.origin {
            Origin::Slot(slot) => table.still_at(slot as usize, entry.digest),
            _ => self.directory.find(&table, entry.digest),
        };
        let is_reset = entry.change == Change::Reset;
        let merge = if is_trusted || is_reset { Merge::Replace } else { Merge::Raise };
        if is_reset {
            self.void_credit(key);
        }
        // Cost that the store admits directly is in no batch, so in those modes a node's outage
        // share is an equal one.
        if let Some(key) = key.filter(|_| !self.config.checks_wait) {
            self.keys[key.slot()].served.add(&table, entry, report);
        }
        if let Some(usage) = self.adjustments.after(entry.digest, report.usage, table.is_bucket()) {
            if let Some(mut key) = key {
                if self.learn(&mut key, usage, merge, cx.now) {
                    self.queue_early(key.slot(), cx);
                } else if self.keys.is_waiting(key.slot()) {
                    self.visit(key.slot(), false, cx);
                }
            }
            if entry.change.cost() == 0 {
                table.note_remote_usage(entry.digest, usage, entry.own, merge, false);
            }
        }
        if update.origin != Origin::Relayed {
            self.spread(&mut cx.traffic.outbox, entry, report.usage, report.is_news, cx.now);
        }
        let may_be_held = table.signals().nodes() > 1
            && allowance(&table.rule(entry.own, 0), table.signals().nodes()) > 0;
        if report.is_short && may_be_held {
            let (counter, BatchEntry { digest, own, .. }) = (self.counter, *entry);
            let notice = Notice { news: News::Unpaid, counter, digest, usage: report.usage, own };
            cx.traffic.outbox.push(notice, Rank::Distant(0));
        }
    }

    /// Accounts for a change that led to `usage`, and tells the fleet of it if it is news.
    pub(crate) fn spread(
        &mut self,
        outbox: &mut Outbox,
        entry: &BatchEntry,
        usage: Usage,
        is_news: bool,
        now: Micros,
    ) {
        let BatchEntry { digest, own, change, .. } = *entry;
        // Most updates leave their key far from its limit.
        let is_far = || {
            usage.count + usage.extra * u64::from(!self.table.is_bucket())
                <= self.table.rate_under(own).burst()
        };
        if !is_news && change.cost() > 0 && is_far() {
            return;
        }
        let (rule, state) = self.table.view_of(usage, own);
        let (used, capacity) = (rule.used(state), rule.capacity());
        self.totals.overshoot += used.saturating_sub(capacity).min(change.cost());
        let (news, before) = match change {
            Change::Reset => (News::Reset, used),
            Change::Refund(cost) | Change::Undo { cost, .. } | Change::Offset(cost) => {
                (News::Lowered, used + cost)
            }
            _ => (News::Raised, used.saturating_sub(change.cost())),
        };
        let rank = Rank::of(news, before, used, capacity);
        // A node may be refusing for want of what went back.
        let frees = news == News::Lowered && rank == Rank::Decisive;
        if (is_news || frees) && (self.config.sends_early || news != News::Raised) {
            let notice = Notice { news, counter: self.counter, digest, usage, own };
            outbox.push_change(notice, rank, now);
        }
    }

    /// Takes in another node's notice, or a record. [`Self::prepare_for_notices`] comes first.
    pub(crate) fn receive(&mut self, notice: &Notice, cx: &mut Context) {
        // A key that the directory lacks has no waiting cost, so an unpaid refund means nothing to
        // it.
        if notice.news == News::Unpaid {
            return self.apply(notice, cx);
        }
        let notice = self.merge_with_kept(*notice);
        if let Some(pass) = self.awaited_pass
            && self.directory.find(&self.table, notice.digest).is_none()
        {
            self.kept_notices.insert((pass, notice.digest), notice);
        }
        self.apply(&notice, cx);
    }

    /// A notice that was kept for a key must not undo a later one, so the later replaces it.
    fn merge_with_kept(&mut self, mut notice: Notice) -> Notice {
        let first = self.kept_notices.first_key_value().map_or(u64::MAX, |((pass, _), _)| *pass);
        let last = self.kept_notices.last_key_value().map_or(0, |((pass, _), _)| *pass);
        for pass in first..=last {
            if let Some(kept) = self.kept_notices.remove(&(pass, notice.digest)) {
                notice.news = notice.news.max(kept.news);
            }
        }
        notice
    }

    /// Applies again the kept notices whose pass has ended. False if there was no time for all.
    pub(super) fn apply_kept_notices(&mut self, cx: &mut Context) -> bool {
        while let Some((&(pass, digest), &notice)) = self.kept_notices.first_key_value()
            && self.has_finished(pass)
        {
            if cx.slots_left == 0 {
                return false;
            }
            cx.slots_left -= 1;
            self.kept_notices.pop_first();
            if self.directory.find(&self.table, digest).is_some() {
                self.apply(&notice, cx);
            }
        }
        true
    }

    fn apply(&mut self, notice: &Notice, cx: &mut Context) {
        if self.is_deposed() {
            return;
        }
        self.adopt_posts(cx.backlog);
        let (table, Notice { news, digest, usage, own, .. }) = (self.table.clone(), *notice);
        let key = self.directory.find(&table, digest);
        if let Some(key) = key.filter(|key| self.keys.is_waiting(key.slot())) {
            self.give_up_waiting_cost(key, notice, cx);
        }
        match news {
            News::Unpaid => return,
            News::Reset => self.void_credit(key),
            _ => {}
        }
        let merge = if news == News::Raised { Merge::Raise } else { Merge::Replace };
        let is_usable = match merge {
            // From before the store's clock stepped back, there is no telling a bucket's age.
            Merge::Raise if table.is_bucket() && self.config.follows_store => {
                usage.at <= table.clock.unix(cx.now) + SECOND
            }
            Merge::Raise => true,
            // It may already include this node's refunds, which leaves only a lower bound.
            Merge::Replace => !self.adjustments.has_any(digest),
        };
        if merge == Merge::Replace {
            self.adjustments.note_landed(digest);
        }
        let usage = self.adjustments.after(digest, usage, table.is_bucket()).filter(|_| is_usable);
        let Some(usage) = usage else { return };
        table.note_remote_usage(digest, usage, own, merge, key.is_none());
        let Some(mut key) = key.and_then(|key| table.still_at(key.slot(), digest)) else { return };
        // The notice may be older than what this node knew, so the store has the last word.
        if merge == Merge::Replace {
            self.keys[key.slot()].set(REREAD);
            self.owe(key.slot(), cx);
        }
        if self.learn(&mut key, usage, merge, cx.now) || merge == Merge::Replace {
            self.queue_early(key.slot(), cx);
        }
    }

    /// Any news of a key ends the wait of its cost.
    fn give_up_waiting_cost(&mut self, mut key: KnownKey, notice: &Notice, cx: &mut Context) {
        let (slot, clock) = (key.slot(), &self.table.clock);
        let news_age = clock.unix(clock.now()).saturating_sub(notice.usage.at);
        // What was found after the news was made may have been admitted after it too.
        let later = self.newly_waiting.iter().rev().take_while(|(at, ..)| at + news_age > cx.now);
        let later = later.filter(|(_, of, _)| *of == slot).map(|(.., cost)| cost);
        let is_older = notice.news != News::Raised && self.keys[slot].age(cx.now) >= news_age;
        let seen = self.keys[slot].seen();
        let held = if is_older { seen.saturating_sub(later.sum()) } else { 0 };
        match notice.news {
            News::Reset if held > 0 => {
                key.discard_unsent(held);
                self.keys.see(slot, seen - held);
            }
            News::Unpaid if held > 0 => {
                let (at, own) = (self.table.refund_time(key.own(), None), key.own());
                self.send_now(cx.backlog, slot, 0);
                let change = Change::Offset(held);
                self.adjust(cx.backlog, BatchEntry { digest: notice.digest, at, own, change });
            }
            _ => {}
        }
        self.queue_early(slot, cx);
    }

    /// Whether another node's notice says all that this one's would.
    pub(crate) fn is_covered_by(&self, own: &Notice, heard: &Notice) -> bool {
        let (mine, theirs) = (own.usage, heard.usage);
        let window = |usage: Usage| self.table.span(own.own, usage.at).start;
        let is_as_full = match self.table.is_bucket() {
            true => theirs.count > mine.count,
            false => {
                window(theirs) == window(mine)
                    && theirs.count >= mine.count
                    && theirs.extra >= mine.extra
            }
        };
        // An earlier one may be from before a reset.
        let is_as_new = theirs.at >= mine.at && own.own == heard.own;
        [own.news, heard.news] == [News::Raised; 2] && is_as_new && is_as_full
    }

    fn void_credit(&self, key: Option<KnownKey>) {
        if let (Some(leases), Some(key)) = (&self.leases, key) {
            leases.recall(key.slot());
        }
    }
}
