//! The node's limiters, and what each has to tell its operator.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::leases::Leases;
use super::ledger::{Ledger, Totals};
use super::messages::{LedgerId, Listing, MemberId, Tally, Terms};
use crate::base::clock::{Micros, SECOND};
use crate::local::rate_set::RateSet;
use crate::local::signals::Signals;
use crate::store::redis::client::{Fault, FaultKind};
use crate::store::stats::Stats;

/// How often the operator is told of a trouble that goes on.
pub(super) const REMIND_EVERY: Micros = 60 * SECOND;
/// The most limiters that each log one event.
const MAX_VOICES: usize = 16;

/// A line for the log of one limiter.
#[derive(Debug)]
pub(crate) struct Line {
    pub member: MemberId,
    pub text: String,
}

pub(super) struct Member {
    name: Arc<str>,
    rate_set: RateSet,
    /// The number of its syncer. A guest has none, and no ledgers.
    syncer: u32,
    ledgers: Vec<Ledger>,
    leases: Vec<Arc<Leases>>,
    /// The nodes with its name, once the store has counted them.
    tally: Option<Tally>,
    last_error: Option<Arc<str>>,
    /// The first refusal that waiting will not mend.
    rejection: Option<Arc<str>>,
    /// Whether a call has failed.
    has_failed: bool,
    last_complaint: Option<Micros>,
    /// Its losses, as far as a flush has told of them.
    losses_told: u64,
}

impl Member {
    pub(super) fn new(
        (name, rate_set): (Arc<str>, &RateSet),
        syncer: u32,
        ledgers: Vec<Ledger>,
        leases: Vec<Arc<Leases>>,
    ) -> Self {
        let (tally, last_error, rejection, last_complaint) = (None, None, None, None);
        Self {
            name,
            rate_set: rate_set.clone(),
            syncer,
            ledgers,
            leases,
            tally,
            last_error,
            rejection,
            last_complaint,
            has_failed: false,
            losses_told: 0,
        }
    }

    pub(super) fn guest(name: Arc<str>, rate_set: &RateSet) -> Self {
        let mut guest = Self::new((name, rate_set), 0, Vec::new(), Vec::new());
        guest.tell_losses();
        guest
    }

    pub(super) fn rate_set(&self) -> &RateSet {
        &self.rate_set
    }

    pub(super) fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub(super) fn syncer(&self) -> u32 {
        self.syncer
    }

    pub(super) fn signals(&self) -> &Signals {
        self.rate_set.tables[0].signals()
    }

    pub(super) fn ledgers(&self) -> &[Ledger] {
        &self.ledgers
    }

    pub(super) fn ledgers_mut(&mut self) -> &mut [Ledger] {
        &mut self.ledgers
    }

    /// One for each table in `leased` mode, and otherwise none.
    pub(super) fn leases(&self) -> &[Arc<Leases>] {
        &self.leases
    }

    pub(super) fn listing(&self) -> Listing {
        let terms = self.ledgers.iter().map(|ledger| Terms::of(ledger.table())).collect();
        Listing { name: self.name.clone(), terms }
    }

    pub(super) fn is_counted(&self) -> bool {
        self.tally.is_some()
    }

    /// Returns whether this is its first count.
    pub(super) fn count(&mut self, tally: Tally) -> bool {
        self.signals().set_nodes(tally.nodes);
        self.tally.replace(tally).is_none()
    }

    pub(super) fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }

    pub(super) fn set_error(&mut self, message: Arc<str>) {
        self.last_error = Some(message);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub(super) fn rejection(&self) -> Option<&str> {
        self.rejection.as_deref()
    }

    /// A number that grows whenever a change is lost for good.
    pub(super) fn losses(&self) -> u64 {
        let on_host = self.rate_set.tables.iter().flat_map(|it| it.journal()).map(|it| it.losses());
        let own = self.ledgers.iter().map(|ledger| ledger.totals().losses);
        own.chain(on_host).fold(0, u64::wrapping_add)
    }

    pub(super) fn losses_told(&self) -> u64 {
        self.losses_told
    }

    pub(super) fn tell_losses(&mut self) {
        self.losses_told = self.losses();
    }

    /// Every table counts the same admissions, so these are the largest and not the sum.
    pub(super) fn own_totals(&self) -> Totals {
        let most = |of: fn(Totals) -> u64| self.ledgers.iter().map(|it| of(it.totals())).max();
        let [dropped, overshoot] = [most(|it| it.dropped), most(|it| it.overshoot)];
        Totals { dropped: dropped.unwrap_or(0), overshoot: overshoot.unwrap_or(0), losses: 0 }
    }

    pub(super) fn report(&self, stats: &mut Stats) {
        for ledger in &self.ledgers {
            stats.unsent = stats.unsent.max(ledger.unsent());
            stats.dropped = stats.dropped.max(ledger.totals().dropped + ledger.table().dropped());
        }
        stats.overshoot = self.own_totals().overshoot;
        stats.nodes = self.signals().nodes().into();
        stats.disagreeing_nodes =
            self.tally.map_or(0, |it| it.nodes.saturating_sub(it.agreeing)).into();
        stats.last_error = self.last_error().map(String::from);
    }
}

#[derive(Default)]
pub(super) struct Members {
    by_id: BTreeMap<MemberId, Member>,
    lines: Vec<Line>,
}

impl Members {
    pub(super) fn insert(&mut self, id: MemberId, member: Member) {
        self.by_id.insert(id, member);
    }

    pub(super) fn remove(&mut self, id: MemberId) -> Option<Member> {
        self.by_id.remove(&id)
    }

    pub(super) fn get(&self, id: MemberId) -> Option<&Member> {
        self.by_id.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: MemberId) -> Option<&mut Member> {
        self.by_id.get_mut(&id)
    }

    pub(super) fn ids(&self) -> Vec<MemberId> {
        self.by_id.keys().copied().collect()
    }

    /// Those of a limiter, or none if it has closed.
    pub(super) fn ledgers(&mut self, id: MemberId) -> &mut [Ledger] {
        self.get_mut(id).map_or(&mut [], Member::ledgers_mut)
    }

    pub(super) fn ledger(&mut self, id: LedgerId) -> Option<&mut Ledger> {
        self.ledgers(id.member).get_mut(usize::from(id.table))
    }

    pub(super) fn note_fault(&mut self, ids: impl IntoIterator<Item = MemberId>, fault: &Fault) {
        let message = Arc::<str>::from(&*fault.message);
        for id in ids {
            let Some(member) = self.get_mut(id) else { continue };
            (member.last_error, member.has_failed) = (Some(message.clone()), true);
            if fault.kind == FaultKind::Credentials {
                member.rejection.get_or_insert_with(|| message.clone());
            }
        }
    }

    /// Records a fault that is no outage, and logs at most one a minute for each limiter.
    pub(super) fn complain(
        &mut self,
        ids: impl IntoIterator<Item = MemberId>,
        message: &str,
        now: Micros,
    ) {
        let message = Arc::<str>::from(message);
        self.announce(ids, |member| {
            member.last_error = Some(message.clone());
            member.last_complaint.take_if(|last| now - *last >= REMIND_EVERY);
            member.last_complaint.is_none().then(|| {
                member.last_complaint = Some(now);
                message.to_string()
            })
        });
    }

    /// Logs what each limiter has to say. Of very many, the last line speaks for the rest.
    pub(super) fn announce(
        &mut self,
        ids: impl IntoIterator<Item = MemberId>,
        mut say: impl FnMut(&mut Member) -> Option<String>,
    ) {
        let line = |member| Some(Line { member, text: say(self.by_id.get_mut(&member)?)? });
        let mut lines = ids.into_iter().filter_map(line);
        self.lines.extend(lines.by_ref().take(MAX_VOICES));
        if let (more @ 1.., Some(last)) = (lines.count(), self.lines.last_mut()) {
            last.text += &format!(" (and likewise {more} more limiters)");
        }
    }

    pub(super) fn take_lines(&mut self) -> Vec<Line> {
        std::mem::take(&mut self.lines)
    }
}
