//! Decides when each of a pacer's calls goes, for one key. Times are microseconds.
//!
//! It is a pure function of the [entries](ScheduleEntry) that it is given and of their times. So
//! processes that apply the same entries in the same order agree, and a store only has to order
//! them.
//!
//! A call goes in two steps. As time passes, the schedule *reserves* cost for the best call that
//! any process has offered, even if that process is not taking a turn. The process *claims* the
//! call with its next entry. So a slow or dead process holds nobody up, and the window's log has
//! the time at which each call really went.

pub(crate) mod entry;
mod meter;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::limit::rate::MAX_RATES;
use entry::{Admission, CallReport, Costs, Flow, PacedRate, ScheduleEntry, WaitingCall};
use meter::Meter;

/// A process that has made no entry for this long loses its calls and its places in flight.
pub(crate) const PROCESS_TIMEOUT: f64 = 3_000_000.0;

/// Past this many flows, those that are least ahead of their share are forgotten.
const MAX_FLOWS: usize = 2048;

#[derive(Clone, Serialize, Deserialize)]
struct Queued {
    process: u64,
    call: WaitingCall,
    /// Once the call is reserved, the share that its flow was charged.
    reserved: Option<f64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct ProcessState {
    seen_at: f64,
    in_flight: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Schedule {
    /// The schedule's own clock, which starts at zero and never goes back.
    now: f64,
    /// The store's clock at `now`.
    reading: Option<f64>,
    meters: Vec<Meter>,
    paused_until: f64,
    max_in_flight: Option<u64>,
    processes: BTreeMap<u64, ProcessState>,
    /// In the order in which they were offered.
    queue: Vec<Queued>,
    /// How much of the scarcest rate each flow has had, in parts of its limit. The lowest goes next.
    served: BTreeMap<Flow, f64>,
    /// For each priority, the `served` that a flow starts from: idleness earns nothing.
    baselines: BTreeMap<u8, f64>,
}

impl Schedule {
    /// Applies an entry that was made when the store's clock read `reading`. Returns the calls of
    /// its process that may go, by their ids.
    pub fn apply(&mut self, entry: &ScheduleEntry, reading: f64) -> Vec<(u64, Admission)> {
        let time = self.time_of(reading);
        self.forget(|process| process.seen_at + PROCESS_TIMEOUT < time);
        while self.reserve_next(time).is_some() {}
        self.advance(time);

        self.set_rates(&entry.rates);
        self.max_in_flight = entry.max_in_flight;
        self.processes
            .insert(entry.process, ProcessState { seen_at: time, in_flight: entry.in_flight });
        self.replace_calls(entry);
        for report in &entry.reports {
            self.apply_report(report);
        }
        self.forget_credit_if_idle();
        while self.reserve_next(time).is_some() {}
        self.forget_flows();

        let is_ready = |it: &mut Queued| it.process == entry.process && it.reserved.is_some();
        let ready: Vec<_> = self.queue.extract_if(.., is_ready).collect();
        self.processes.entry(entry.process).and_modify(|it| it.in_flight += ready.len() as u64);
        ready.iter().map(|Queued { call, .. }| (call.id, self.claim(&call.costs))).collect()
    }

    /// Admits a call with no entry, if it fits now. For a schedule that has no other process, and
    /// no call that waits.
    #[inline]
    pub fn admit(&mut self, costs: &Costs, reading: f64) -> Option<Admission> {
        let now = self.time_of(reading);
        self.advance(now);
        if self.ready_at(costs) > now {
            return None;
        }
        for (meter, cost) in self.meters.iter_mut().zip(costs) {
            meter.forget_credit(now);
            meter.reserve(*cost as f64, now);
        }
        Some(self.claim(costs))
    }

    /// Applies reports with no entry. It has the same conditions as [`admit`](Self::admit).
    pub fn report(&mut self, reports: &[CallReport], reading: f64) {
        let now = self.time_of(reading);
        self.advance(now);
        for report in reports {
            self.apply_report(report);
        }
    }

    /// How long until a call of this process has its turn, if nothing else happens. `None` if that
    /// depends on another process.
    pub fn wait_of(&self, process: u64) -> Option<f64> {
        let mut future = self.clone();
        while future.reserve_next(f64::MAX)? != process {}
        Some(future.now - self.now)
    }

    /// How much a flow has been served. Within a priority, the flow with the least goes first.
    pub fn served(&self, flow: Flow) -> f64 {
        self.served.get(&flow).copied().unwrap_or_else(|| self.baseline(flow.priority))
    }

    /// What a call adds to its flow's [`served`](Self::served).
    pub fn share_of(&self, amounts: impl IntoIterator<Item = f64>) -> f64 {
        let each = self.meters.iter().zip(amounts);
        let scarcest = each.max_by(|(one, _), (other, _)| one.load().total_cmp(&other.load()));
        scarcest.map_or(0.0, |(meter, amount)| amount / meter.rate.limit)
    }

    pub fn now(&self) -> f64 {
        self.now
    }

    pub fn processes(&self) -> usize {
        self.processes.len()
    }

    /// Whether a new schedule would do the same.
    pub fn is_idle(&mut self, reading: f64) -> bool {
        let now = self.time_of(reading);
        self.advance(now);
        self.paused_until <= now && self.meters.iter().all(Meter::is_idle)
    }

    /// A copy for one process to go on with in an outage, on a clock that now reads `reading`.
    pub fn fork(&self, reading: f64) -> Self {
        let mut copy = Self { reading: Some(reading), ..self.clone() };
        copy.forget(|_| true);
        copy
    }

    /// The reports that tell the fleet what a [`fork`](Self::fork) has spent since `start`. The
    /// fork's costs were multiplied by `weight`.
    pub fn reports_since(&self, start: f64, weight: f64, reading: f64) -> Vec<CallReport> {
        let elapsed = self.reading.map_or(0.0, |last| reading - last);
        let now = self.now + elapsed;
        let length = self.paused_until - now;
        let mut reports = Vec::new();
        if length > 0.0 {
            reports.push(CallReport::Paused { length });
        }
        for (rate, meter) in self.meters.iter().enumerate() {
            for (age, amount) in meter.spent_since(start, now) {
                reports.push(CallReport::Spent { rate, age, amount: (amount / weight).ceil() });
            }
        }
        reports
    }

    #[inline]
    fn time_of(&mut self, reading: f64) -> f64 {
        self.now + self.reading.replace(reading).map_or(0.0, |last| (reading - last).max(0.0))
    }

    #[inline]
    fn advance(&mut self, later: f64) {
        self.meters.iter_mut().for_each(|meter| meter.advance(self.now, later));
        self.now = later;
    }

    #[inline]
    fn ready_at(&self, costs: &Costs) -> f64 {
        let each = self.meters.iter().zip(costs).map(|(meter, cost)| meter.ready_at(*cost as f64));
        each.fold(self.paused_until.max(self.now), f64::max)
    }

    #[inline]
    fn claim(&mut self, costs: &Costs) -> Admission {
        let mut admission = Admission { at: self.now, positions: Default::default() };
        for ((meter, cost), position) in
            self.meters.iter_mut().zip(costs).zip(&mut admission.positions)
        {
            *position = meter.claim(*cost as f64, self.now);
        }
        admission
    }

    fn baseline(&self, priority: u8) -> f64 {
        self.baselines.get(&priority).copied().unwrap_or(0.0)
    }

    /// Advances to when the best call fits, reserves it and returns its process. `None` if that is
    /// after `until`. No other call overtakes the best one, so a large cost is never starved.
    fn reserve_next(&mut self, until: f64) -> Option<u64> {
        if let Some(most) = self.max_in_flight {
            let reserved = self.queue.iter().filter(|it| it.reserved.is_some()).count() as u64;
            let in_flight = self.processes.values().map(|process| process.in_flight);
            if in_flight.fold(reserved, u64::saturating_add) >= most {
                return None;
            }
        }
        let mut best: Option<(usize, Flow, f64)> = None;
        for (index, queued) in self.queue.iter().enumerate() {
            let flow = queued.call.flow;
            let may_beat_best =
                best.is_none_or(|(_, best, _)| best != flow && best.priority >= flow.priority);
            if queued.reserved.is_some() || !may_beat_best {
                continue;
            }
            let served = self.served(flow);
            if best.is_none_or(|(_, best, least)| (flow.priority, served) < (best.priority, least))
            {
                best = Some((index, flow, served));
            }
        }
        let (index, flow, served) = best?;
        let costs = self.queue[index].call.costs;
        let turn = self.ready_at(&costs);
        if turn > until {
            return None;
        }
        self.advance(turn);
        let costs = costs.map(|cost| cost as f64);
        self.meters.iter_mut().zip(costs).for_each(|(meter, cost)| meter.reserve(cost, turn));
        let share = self.share_of(costs);
        self.baselines.insert(flow.priority, served.max(self.baseline(flow.priority)));
        self.served.insert(flow, served + share);
        self.queue[index].reserved = Some(share);
        Some(self.queue[index].process)
    }

    fn unreserve(&mut self, mut is_chosen: impl FnMut(&Queued) -> bool) {
        for queued in self.queue.iter_mut().filter(|queued| is_chosen(queued)) {
            let Some(share) = queued.reserved.take() else { continue };
            self.served.entry(queued.call.flow).and_modify(|served| *served -= share);
            for (meter, cost) in self.meters.iter_mut().zip(queued.call.costs) {
                meter.unreserve(cost as f64, self.now);
            }
        }
    }

    fn remove(&mut self, is_chosen: impl Fn(&Queued) -> bool) {
        self.unreserve(&is_chosen);
        self.queue.retain(|queued| !is_chosen(queued));
    }

    fn forget(&mut self, is_gone: impl Fn(&ProcessState) -> bool) {
        let gone = self.processes.iter().filter(|(_, process)| is_gone(process));
        for id in gone.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.processes.remove(&id);
            self.remove(|queued| queued.process == id);
        }
        self.forget_credit_if_idle();
    }

    /// Credit from refunds is for calls that are waiting. If it were kept, later calls would burst.
    fn forget_credit_if_idle(&mut self) {
        if self.queue.is_empty() {
            self.meters.iter_mut().for_each(|meter| meter.forget_credit(self.now));
        }
    }

    fn replace_calls(&mut self, ScheduleEntry { process, calls, .. }: &ScheduleEntry) {
        let waiting: BTreeSet<_> = self.queue.iter().map(|queued| queued.call.flow).collect();
        let mut new: BTreeSet<_> = calls.iter().map(|call| call.id).collect();
        self.remove(|queued| queued.process == *process && !new.contains(&queued.call.id));
        for queued in self.queue.iter().filter(|queued| queued.process == *process) {
            new.remove(&queued.call.id);
        }
        for call in calls.iter().filter(|call| new.contains(&call.id)) {
            let served = self.served(call.flow);
            let floor = if waiting.contains(&call.flow) {
                served
            } else {
                self.baseline(call.flow.priority)
            };
            self.served.insert(call.flow, served.max(floor));
            self.queue.push(Queued { process: *process, call: *call, reserved: None });
        }
    }

    fn forget_flows(&mut self) {
        if self.served.len() > MAX_FLOWS {
            let lead =
                |(flow, served): (&Flow, &f64)| (served - self.baseline(flow.priority), *flow);
            let mut leads: Vec<_> = self.served.iter().map(lead).collect();
            leads.sort_by(|(one, _), (other, _)| one.total_cmp(other));
            for (_, flow) in &leads[..MAX_FLOWS / 2] {
                self.served.remove(flow);
            }
        }
    }

    fn apply_report(&mut self, report: &CallReport) {
        let now = self.now;
        match *report {
            CallReport::Settled { at, flow, changes } => {
                let changes = changes.map(|change| change as f64);
                let share = self.share_of(changes).min(1.0);
                self.served.entry(flow).and_modify(|served| *served += share);
                for (meter, change) in self.meters.iter_mut().zip(changes) {
                    meter.settle(change, at, now);
                }
            }
            CallReport::Observed { rate, at, position, allowance } => {
                if let Some(meter) = self.meters.get_mut(rate) {
                    meter.observe(allowance, at, position, now);
                }
            }
            CallReport::Delayed { at, until, costs } => {
                for (meter, cost) in self.meters.iter_mut().zip(costs) {
                    let moved = meter.unrecord(cost as f64, at, now);
                    meter.record_late(moved, until);
                }
            }
            CallReport::Paused { length } => {
                self.paused_until = self.paused_until.max(now + length);
                self.unreserve(|_| true);
                self.meters.iter_mut().for_each(|meter| meter.forget_credit(now));
            }
            CallReport::Spent { rate, age, amount } => {
                if let Some(meter) = self.meters.get_mut(rate) {
                    meter.record_late(amount, now - age);
                }
            }
        }
    }

    /// Applies these limits, and puts the meters in the same order. During a deploy, processes can
    /// have different rates, so meters that are not named here are kept at the end.
    pub fn set_rates(&mut self, rates: &[PacedRate]) {
        for (index, rate) in rates.iter().enumerate().take(MAX_RATES) {
            let is_same = |it: &Meter| (it.rate.name, it.rate.window) == (rate.name, rate.window);
            let found = self.meters[index..].iter().position(is_same).map(|found| index + found);
            let found = found.unwrap_or_else(|| {
                self.meters.truncate(MAX_RATES - 1);
                self.unreserve(|_| true);
                self.meters.push(Meter::new(*rate));
                self.meters.len() - 1
            });
            if found != index {
                self.meters.swap(found, index);
                self.queue.iter_mut().for_each(|queued| queued.call.costs.swap(found, index));
            }
            self.meters[index].rate = *rate;
        }
    }
}
