//! A model of `controls.lua` for one limiter. It forgets no record, and has no limit.

use std::collections::BTreeMap;

use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::control::{Action, Control, Order};
use crate::store::redis::protocol::{ControlCall, ControlReport, Cursor};

#[derive(Default)]
pub(super) struct ControlRecords {
    end: Cursor,
    /// By subject and kind: the record's number, when it was ordered, and the control.
    records: BTreeMap<(Digest, u8), (u64, Micros, Control)>,
}

impl ControlRecords {
    /// Also returns whether anything has changed.
    pub(super) fn call(&mut self, call: &ControlCall) -> (ControlReport, bool) {
        let (before, after) = (self.end, call.after.unwrap_or_default());
        let outcomes =
            call.orders.iter().map(|order| Ok(self.carry_out(order, call.now, after))).collect();
        let is_known = after.era == self.end.era && after.number <= self.end.number;
        let read = if is_known { after.number } else { 0 };
        let mut changes: Vec<_> =
            self.records.values().filter(|it| it.0 > read && call.after.is_some()).collect();
        changes.sort_by_key(|(number, ..)| *number);
        let changes = changes.into_iter().map(|(.., control)| Ok(control.clone())).collect();
        (ControlReport { outcomes, changes, cursor: self.end, has_more: false }, self.end != before)
    }

    fn carry_out(
        &mut self,
        Order { action, control, age }: &Order,
        now: Micros,
        known: Cursor,
    ) -> Control {
        let (id, lifted) =
            ((control.subject, control.effect.kind()), Control { ends: 0, ..control.clone() });
        let (number, ordered, former) =
            self.records.get(&id).cloned().unwrap_or((0, 0, lifted.clone()));
        let is_overtaken = *age > 0 && ordered + age > now + SECOND;
        let is_needless = match *action {
            Action::Look => true,
            Action::Lift => control.ends <= now && former.ends <= now || is_overtaken,
            _ if control.ends <= now => true,
            Action::Replace => false,
            Action::Extend => former.ends >= control.ends || former.ends == 0 && is_overtaken,
            Action::Restore => number > 0,
            Action::Ban => (if former.ends == 0 { ordered } else { former.ends }) + age > now,
        };
        if is_needless {
            return former;
        }
        let era = if self.end.era == 0 { now.max(known.era + 1) } else { self.end.era };
        self.end = Cursor { era, number: self.end.number + 1 };
        let stands = if *action == Action::Lift { lifted } else { control.clone() };
        let ordered = now.saturating_sub(*age).max(ordered).min(now);
        self.records.insert(id, (self.end.number, ordered, stands.clone()));
        stands
    }
}
