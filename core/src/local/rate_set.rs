//! A limiter's rates together: one table for each, charged all or not at all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::check::Check;
use super::controls::{CONTROL_ENTRIES, Controls};
use super::outcome::{Intent, Verdict};
use super::rate_table::{RateTable, Remote, Spec};
use super::refusals::Refusals;
use super::side_table::SideTable;
use super::tally::{TALLY_ENTRIES, Tally};
use super::together::all_or_nothing;
use crate::base::clock::{Clock, Micros};
use crate::base::error::Error;
use crate::base::region::Region;
use crate::limit::decision::Decision;
use crate::limit::quota::Quota;
use crate::limit::rate::MAX_RATES;
use crate::limit::state::Receipt;

/// Where each table's charge landed.
pub(crate) type Receipts = [Receipt; MAX_RATES];

/// The quotas of a limiter from `with_rate`, by table. One that it leaves out is the table's.
#[derive(Debug)]
pub(crate) struct OwnRates([AtomicU64; MAX_RATES]);

impl OwnRates {
    pub(crate) fn new(quotas: [Option<Quota>; MAX_RATES]) -> Self {
        Self(quotas.map(|quota| quota.unwrap_or(Quota::NONE).0.into()))
    }

    #[inline(always)]
    pub(crate) fn get(&self, table: usize) -> Option<Quota> {
        Some(Quota(self.0[table].load(Relaxed))).filter(|quota| *quota != Quota::NONE)
    }

    pub(crate) fn set(&self, table: usize, quota: Quota) {
        self.0[table].store(quota.0, Relaxed);
    }
}

/// One check on its way through a store.
#[derive(Clone, Copy)]
pub(crate) struct Request<'k> {
    pub key: &'k [u8],
    pub cost: u64,
    pub intent: Intent,
    /// For each table, the quota from `with_rate` or from a control, or [`Quota::NONE`].
    pub quotas: [Quota; MAX_RATES],
    /// The time left of the key's block, and its end.
    pub blocked_for: Micros,
    pub blocked_until: Micros,
    pub is_dry_run: bool,
    /// The caller has agreed to wait. The check then asks the store in any mode, if the store can
    /// be asked, and a refusal is neither counted nor starts a ban.
    pub is_waiting: bool,
    /// Whether a refusal for being over the limit starts a ban. A store clears it if the key may be
    /// within its limit after all.
    pub bans: bool,
    /// A bit for each table that the check must not charge.
    pub spared: u8,
    /// Only a block refuses an exempt request, and its cost is still counted.
    pub is_exempt: bool,
    /// A bit for each bucket whose rate is `unlimited`.
    pub unlimited_buckets: u8,
    /// Whether an admission is to be offered to the tally.
    pub is_sampled: bool,
    /// Filled in by an admission.
    pub receipts: Receipts,
}

impl<'k> Request<'k> {
    #[inline]
    pub(crate) fn new(key: &'k [u8], cost: u64, intent: Intent) -> Self {
        Self {
            key,
            cost,
            intent,
            quotas: [Quota::NONE; MAX_RATES],
            blocked_for: 0,
            blocked_until: 0,
            is_dry_run: false,
            is_waiting: false,
            bans: false,
            spared: 0,
            is_exempt: false,
            unlimited_buckets: 0,
            is_sampled: false,
            receipts: Receipts::default(),
        }
    }

    /// Whether a block refuses it.
    #[inline]
    pub(crate) fn is_blocked(&self) -> bool {
        self.blocked_for > 0 && self.intent != Intent::Charge
    }

    pub(crate) fn with_intent(&self, intent: Intent) -> Self {
        Self { intent, ..*self }
    }

    /// Its check of the table with this number.
    pub(crate) fn check(&self, number: usize, table: &'k RateTable) -> Check<'k> {
        table.check(table.fingerprint(self.key), self.own(number), self.cost)
    }

    pub(crate) fn keep_receipt(
        &mut self,
        table: usize,
        (decision, receipt): (Decision, Receipt),
    ) -> Decision {
        self.receipts[table] = receipt;
        decision
    }

    /// The quota that it brings for this table, if it brings one.
    #[inline]
    pub(crate) fn own(&self, table: usize) -> Option<Quota> {
        Some(self.quotas[table]).filter(|quota| *quota != Quota::NONE)
    }
}

#[derive(Clone)]
pub(crate) struct RateSet {
    /// Shortest window first; never empty.
    pub(crate) tables: Arc<[Arc<RateTable>]>,
    pub(crate) controls: Arc<Controls>,
    pub(crate) refusals: Arc<Refusals>,
}

impl RateSet {
    /// With tables for this process alone.
    pub(crate) fn private(
        specs: Vec<Spec>,
        max_keys: usize,
        remote: Option<Remote>,
    ) -> Result<Self, Error> {
        let table = |spec| RateTable::private(spec, max_keys, remote.clone()).map(Arc::new);
        Self::over(specs.into_iter().map(table).collect::<Result<_, _>>()?, None)
    }

    /// With controls in a region, or else for this process alone.
    pub(crate) fn over(
        tables: Arc<[Arc<RateTable>]>,
        region: Option<&Arc<Region>>,
    ) -> Result<Self, Error> {
        let rates = tables.iter().map(|table| (table.rate(), table.algorithm)).collect();
        let side = SideTable::private(&tables[0], CONTROL_ENTRIES, region)?;
        let mut controls = Controls::private(side, rates, tables[0].is_synced());
        if let Some(region) = region {
            let no_room = || Error::Invalid("cannot map memory for a limiter's controls".into());
            controls = controls.within(region).ok_or_else(no_room)?;
        }
        Ok(Self { tables, controls: controls.into(), refusals: Refusals::new(None).into() })
    }

    /// Adds a tally of the most refused keys, for a store that can show them.
    pub(crate) fn tallied(
        self,
        reveals_keys: bool,
        region: Option<&Arc<Region>>,
    ) -> Result<Self, Error> {
        let side = SideTable::private(&self.tables[0], TALLY_ENTRIES, region)?;
        let tally = Tally::new(side, self.controls.clone(), reveals_keys);
        Ok(Self { refusals: Refusals::new(Some(tally)).into(), ..self })
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.tables[0].clock
    }

    /// The tables that a refund goes to, by number: all of them, or those that have a receipt.
    pub(crate) fn to_refund(
        &self,
        receipts: Option<&[Receipt]>,
    ) -> impl Iterator<Item = (usize, &RateTable, Option<Receipt>)> {
        let tables = self.tables.iter().enumerate().take(receipts.map_or(MAX_RATES, <[_]>::len));
        tables.map(move |(number, table)| (number, &**table, receipts.map(|all| all[number])))
    }

    /// Decides from what this node knows.
    pub(crate) fn decide(&self, request: &mut Request, unreachable: bool) -> Decision {
        self.decide_undoing(request, unreachable, &mut |_, _, _| {})
    }

    /// `unsend` gets the table, cost and receipt of any undone charge that was already taken to be
    /// sent to the store.
    pub(crate) fn decide_undoing(
        &self,
        request: &mut Request,
        unreachable: bool,
        unsend: &mut dyn FnMut(usize, u64, Receipt),
    ) -> Decision {
        let decide = |request: &mut Request, table: usize, intent| {
            let check = request.check(table, &self.tables[table]);
            let intent = if request.spared >> table & 1 == 1 { Intent::Peek } else { intent };
            let decided = match request.is_exempt || request.unlimited_buckets >> table & 1 == 1 {
                true => {
                    self.tables[table].count(request.key, request.own(table), request.cost, intent)
                }
                false => check.decide(request.key, intent, unreachable),
            };
            request.keep_receipt(table, decided)
        };
        all_or_nothing! {
            limits: self.tables.len(), intent: request.intent, probes: true,
            decide: |table, intent| decide(request, table, intent),
            undo: |charged| for (table, receipt) in (0..charged).zip(request.receipts) {
                let sent = self.tables[table].refund(request.key, request.cost, Some(receipt));
                unsend(table, sent, receipt);
            },
        }
    }
}
