//! The keys that are being refused. The store is asked about them now and then, in case a reset was
//! missed, and in an outage they keep to a share.
//!
//! A refusal gives a key its share for a window, whether or not there is an outage yet. In an
//! outage a refusal only prolongs an existing share, and a key with no share gets one if it turns
//! out to be a flood.

use super::keys::{OWED, REFUSED, REWEIGHED};
use super::state::{Ledger, Offered};
use crate::base::clock::{Micros, SECOND};
use crate::limit::options::OnOutage;
use crate::local::exchange::{KnownKey, Visited};
use crate::store::redis::protocol::traffic::Context;

const REREAD_EVERY: Micros = SECOND;
/// The most reads in a round: for keys that keep being refused, and for the rest. Notices tell a
/// node nearly all that a read would, and a wide attack is refused only once or twice for each of
/// many keys.
const REREADS: [usize; 2] = [256, 16];

impl Ledger {
    /// Refusals are noticed only once in a round, which may be longer than a window.
    fn share_lasts(&self) -> Micros {
        self.table.window().max(self.config.patience())
    }

    pub(super) fn note_refusal(&mut self, slot: usize, cx: &mut Context) {
        self.note_arrival(slot);
        let table = self.table.clone();
        let Some(key) = table.at(slot) else { return };
        let (signals, ends) = (table.signals(), table.clock.now() + self.share_lasts());
        let since_last = table.share_ends(slot).map(|last| ends.saturating_sub(last));
        let part = if signals.is_down(table.digest(slot)) {
            self.reweigh(key, self.keys[slot].seen());
            table.share(slot).map(|share| share.part as f32 / share.whole as f32)
        } else {
            self.keys[slot].served.part().or(Some(1.0 / signals.nodes() as f32))
        };
        table.set_share(slot, part.map(|part| (part, ends)));
        self.reread(key, since_last.filter(|time| *time <= self.share_lasts()), cx);
    }

    /// Has a refused key read from the store, if that is due. `since_last` is the time since its
    /// last refusal, if that was within a window.
    fn reread(&mut self, key: KnownKey, since_last: Option<Micros>, cx: &mut Context) {
        let state = &mut self.keys[key.slot()];
        let has_other_rate = !state.was_told(key.own());
        let is_stale = !state.has(OWED) && state.age(cx.now) >= REREAD_EVERY;
        let is_insistent = has_other_rate || since_last.is_some_and(|it| it < 2 * REREAD_EVERY);
        let (class, is_due) =
            (usize::from(!is_insistent), has_other_rate || since_last.is_none() || is_stale);
        if is_due && self.rereads[class] < REREADS[class] && state.set(REFUSED) {
            self.rereads[class] += 1;
            self.owe(key.slot(), cx);
        }
    }

    /// Applies a key's share to the cost that it had unsent when the outage was noticed, once.
    fn reweigh(&mut self, mut key: KnownKey, cost: u64) {
        let has_share = self.table.signals().on_outage == OnOutage::Local
            && self.table.share(key.slot()).is_some();
        if has_share && self.table.is_bucket() && self.keys[key.slot()].set(REWEIGHED) {
            key.reweigh(cost);
        }
    }

    /// Gives an equal share to a key that this node alone has been offered at over twice its limit.
    /// It had `seen` unsent at the last look, and has admitted `fresh` since.
    pub(super) fn follow_outage(
        &mut self,
        Visited { key, rule, .. }: &Visited,
        seen: u64,
        fresh: u64,
        cx: &mut Context,
    ) {
        let (table, slot) = (self.table.clone(), key.slot());
        let refusals = u64::from(table.take_refusals(slot));
        if !table.signals().is_down(table.digest(slot)) {
            if refusals > 0 {
                self.note_refusal(slot, cx);
            }
            return;
        } else if refusals > 0 {
            self.reread(*key, None, cx);
        }
        self.reweigh(*key, seen);
        let (now, lasts) = (table.clock.now(), self.share_lasts());
        let offered = match self.offered.get_mut(&slot) {
            // Counted at once, cost that came over a long time could pass for a flood.
            Some(offered) if now <= offered.since + rule.length() + self.config.patience() => {
                offered.cost += fresh + refusals;
                offered
            }
            _ if refusals > 0 => {
                self.offered.remove(&slot);
                self.offered.entry(slot).or_insert(Offered { since: now, cost: refusals })
            }
            _ => return,
        };
        if offered.cost > 2 * rule.limit() {
            self.offered.remove(&slot);
            table.set_share(slot, Some((1.0 / table.signals().nodes() as f32, now + lasts)));
            self.reweigh(*key, u64::MAX);
        } else if now >= offered.since + rule.length() {
            *offered = Offered { since: now, cost: 0 };
        }
    }
}
