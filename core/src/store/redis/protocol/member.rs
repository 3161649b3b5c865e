//! A node's limiters, called its members, with their errors and log lines.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::leases::Leases;
use super::ledger::{Ledger, Totals};
use super::messages::{CounterSpec, LedgerId, MemberId, NodeCount, RateListing};
use crate::base::clock::{Micros, SECOND};
use crate::local::rate_set::RateSet;
use crate::local::signals::Signals;
use crate::store::redis::client::{Fault, FaultKind};
use crate::store::stats::Stats;

/// How often the operator is told of a trouble that goes on.
pub(super) const REMIND_EVERY: Micros = 60 * SECOND;
/// The most limiters that log a line about one event.
const MAX_LINES_PER_EVENT: usize = 16;

/// A line for the log of one limiter.
#[derive(Debug)]
pub(crate) struct LogLine {
    pub member: MemberId,
    pub text: String,
}

pub(super) struct Member {
    name: Arc<str>,
    rate_set: RateSet,
    /// The number of its syncer. A participant in a host's limiter has no syncer and no ledgers.
    syncer: u32,
    ledgers: Vec<Ledger>,
    /// How many of them the fleet is told the rates of.
    listed: usize,
    leases: Vec<Arc<Leases>>,
    /// The nodes with its name, once the store has counted them.
    node_count: Option<NodeCount>,
    last_error: Option<Arc<str>>,
    /// The first error that waiting will not mend, such as a wrong password.
    rejection: Option<Arc<str>>,
    /// Whether a call has failed.
    has_failed: bool,
    error_logged_at: Option<Micros>,
    /// How many of its losses a flush has already reported.
    losses_reported: u64,
}

impl Member {
    pub(super) fn new(
        name: Arc<str>,
        rate_set: &RateSet,
        syncer: u32,
        ledgers: Vec<Ledger>,
        listed: usize,
        leases: Vec<Arc<Leases>>,
    ) -> Self {
        let (node_count, last_error, rejection, error_logged_at) = (None, None, None, None);
        Self {
            name,
            rate_set: rate_set.clone(),
            syncer,
            ledgers,
            listed,
            leases,
            node_count,
            last_error,
            rejection,
            error_logged_at,
            has_failed: false,
            losses_reported: 0,
        }
    }

    pub(super) fn participant(name: Arc<str>, rate_set: &RateSet) -> Self {
        let mut participant = Self::new(name, rate_set, 0, Vec::new(), 0, Vec::new());
        participant.note_losses_reported();
        participant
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

    pub(super) fn listing(&self) -> RateListing {
        let spec =
            self.ledgers[..self.listed].iter().map(|it| CounterSpec::of(it.table())).collect();
        RateListing { name: self.name.clone(), spec }
    }

    pub(super) fn is_counted(&self) -> bool {
        self.node_count.is_some()
    }

    /// Returns whether this is its first count.
    pub(super) fn count(&mut self, node_count: NodeCount) -> bool {
        self.signals().set_nodes(node_count.nodes);
        self.node_count.replace(node_count).is_none()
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

    pub(super) fn losses_reported(&self) -> u64 {
        self.losses_reported
    }

    pub(super) fn note_losses_reported(&mut self) {
        self.losses_reported = self.losses();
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
            self.node_count.map_or(0, |it| it.nodes.saturating_sub(it.agreeing)).into();
        stats.last_error = self.last_error().map(String::from);
    }
}

#[derive(Default)]
pub(super) struct Members {
    by_id: BTreeMap<MemberId, Member>,
    lines: Vec<LogLine>,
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

    /// A limiter's ledgers, or none if it has closed.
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
    pub(super) fn record_error(
        &mut self,
        ids: impl IntoIterator<Item = MemberId>,
        message: &str,
        now: Micros,
    ) {
        let message = Arc::<str>::from(message);
        self.log_each(ids, |member| {
            member.last_error = Some(message.clone());
            if member.error_logged_at.is_some_and(|last| now - last < REMIND_EVERY) {
                return None;
            }
            member.error_logged_at = Some(now);
            Some(message.to_string())
        });
    }

    /// Logs the line that `say` gives for each limiter. Past [`MAX_LINES_PER_EVENT`], the last line
    /// says how many more there were.
    pub(super) fn log_each(
        &mut self,
        ids: impl IntoIterator<Item = MemberId>,
        mut say: impl FnMut(&mut Member) -> Option<String>,
    ) {
        let line = |member| Some(LogLine { member, text: say(self.by_id.get_mut(&member)?)? });
        let mut lines = ids.into_iter().filter_map(line);
        self.lines.extend(lines.by_ref().take(MAX_LINES_PER_EVENT));
        if let (more @ 1.., Some(last)) = (lines.count(), self.lines.last_mut()) {
            last.text += &format!(" (and likewise {more} more limiters)");
        }
    }

    pub(super) fn take_lines(&mut self) -> Vec<LogLine> {
        std::mem::take(&mut self.lines)
    }
}
