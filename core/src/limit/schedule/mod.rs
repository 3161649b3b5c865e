//! Decides when each of a pacer's calls goes, for one key. Times are microseconds.
//!
//! It is a pure function of the [entries](Entry) that it is given and of their times. So processes
//! that apply the same entries in the same order agree, and a store only has to order them.
//!
//! A call goes in two steps. As time passes, the schedule *reserves* cost for the best call that
//! any process has offered, whether or not that process is there to hear it. The process *fetches*
//! the call with its next entry. So a slow or dead process holds nobody up, and the window's log
//! has the time at which each call really went.

pub(crate) mod entry;
mod meter;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::limit::rate::MAX_RATES;
use entry::{Costs, Entry, Grant, Lane, Report, Terms, Want};
use meter::Meter;

/// A process that has made no entry for this long loses its calls and its places in flight.
pub(crate) const LAPSE: f64 = 3_000_000.0;

/// Past this many lanes, those that are least ahead of their share are forgotten.
const MAX_LANES: usize = 2048;

#[derive(Clone, Serialize, Deserialize)]
struct Queued {
    process: u64,
    want: Want,
    /// Once it is reserved, what its lane was charged.
    reserved: Option<f64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Process {
    seen_at: f64,
    in_flight: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Schedule {
    /// Its own clock, which starts at zero and never goes back.
    now: f64,
    /// The store's clock at `now`.
    reading: Option<f64>,
    meters: Vec<Meter>,
    paused_until: f64,
    max_in_flight: Option<u64>,
    processes: BTreeMap<u64, Process>,
    /// In the order in which they were offered.
    queue: Vec<Queued>,
    /// How much of the scarcest rate each lane has had, in parts of its limit. The lowest goes next.
    served: BTreeMap<Lane, f64>,
    /// For each priority, the `served` that a lane starts from: idleness earns nothing.
    baselines: BTreeMap<u8, f64>,
}

impl Schedule {
    /// Applies an entry that was made when the store's clock read `reading`. Returns the calls of
    /// its process that may go, by their ids.
    pub fn apply(&mut self, entry: &Entry, reading: f64) -> Vec<(u64, Grant)> {
        let time = self.time_of(reading);
        self.forget(|process| process.seen_at + LAPSE < time);
        while self.reserve_next(time).is_some() {}
        self.pass(time);

        self.adopt(&entry.rates);
        self.max_in_flight = entry.max_in_flight;
        self.processes.insert(entry.process, Process { seen_at: time, in_flight: entry.in_flight });
        self.replace_wants(entry);
        entry.reports.iter().for_each(|report| self.hear(report));
        self.forget_credit_if_idle();
        while self.reserve_next(time).is_some() {}
        self.forget_lanes();

        let is_ready = |it: &mut Queued| it.process == entry.process && it.reserved.is_some();
        let ready: Vec<_> = self.queue.extract_if(.., is_ready).collect();
        self.processes.entry(entry.process).and_modify(|it| it.in_flight += ready.len() as u64);
        ready.iter().map(|Queued { want, .. }| (want.id, self.fetch(&want.costs))).collect()
    }

    /// Admits a call with no entry, if it fits now. For a schedule that has no other process, and
    /// no call that waits.
    #[inline]
    pub fn admit(&mut self, costs: &Costs, reading: f64) -> Option<Grant> {
        let now = self.time_of(reading);
        self.pass(now);
        if self.ready_at(costs) > now {
            return None;
        }
        for (meter, cost) in self.meters.iter_mut().zip(costs) {
            meter.forget_credit(now);
            meter.reserve(*cost as f64, now);
        }
        Some(self.fetch(costs))
    }

    /// Takes reports with no entry, where [`admit`](Self::admit) may be used.
    pub fn report(&mut self, reports: &[Report], reading: f64) {
        let now = self.time_of(reading);
        self.pass(now);
        reports.iter().for_each(|report| self.hear(report));
    }

    /// How long until a call of this process has its turn, if nothing else happens. `None` if that
    /// depends on another process.
    pub fn wait_of(&self, process: u64) -> Option<f64> {
        let mut future = self.clone();
        while future.reserve_next(f64::MAX)? != process {}
        Some(future.now - self.now)
    }

    /// What a lane has had. Of two in one priority, the one with less goes first.
    pub fn served(&self, lane: Lane) -> f64 {
        self.served.get(&lane).copied().unwrap_or_else(|| self.baseline(lane.priority))
    }

    /// What a call adds to its lane's [`served`](Self::served).
    pub fn share_of(&self, amounts: impl IntoIterator<Item = f64>) -> f64 {
        let each = self.meters.iter().zip(amounts);
        let scarcest = each.max_by(|(one, _), (other, _)| one.load().total_cmp(&other.load()));
        scarcest.map_or(0.0, |(meter, amount)| amount / meter.terms.limit)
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
        self.pass(now);
        self.paused_until <= now && self.meters.iter().all(Meter::is_idle)
    }

    /// A copy for one process to go on with in an outage, on a clock that now reads `reading`.
    pub fn fork(&self, reading: f64) -> Self {
        let mut copy = Self { reading: Some(reading), ..self.clone() };
        copy.forget(|_| true);
        copy
    }

    /// What the fleet must learn of a fork that began at `start`, and had its costs multiplied by
    /// `weight`.
    pub fn reports_since(&self, start: f64, weight: f64, reading: f64) -> Vec<Report> {
        let elapsed = self.reading.map_or(0.0, |last| reading - last);
        let now = self.now + elapsed;
        let length = self.paused_until - now;
        let mut reports = Vec::from_iter((length > 0.0).then_some(Report::Paused { length }));
        for (rate, meter) in self.meters.iter().enumerate() {
            for (age, amount) in meter.spent_since(start, now) {
                reports.push(Report::Spent { rate, age, amount: (amount / weight).ceil() });
            }
        }
        reports
    }

    #[inline]
    fn time_of(&mut self, reading: f64) -> f64 {
        self.now + self.reading.replace(reading).map_or(0.0, |last| (reading - last).max(0.0))
    }

    #[inline]
    fn pass(&mut self, later: f64) {
        self.meters.iter_mut().for_each(|meter| meter.pass(self.now, later));
        self.now = later;
    }

    #[inline]
    fn ready_at(&self, costs: &Costs) -> f64 {
        let each = self.meters.iter().zip(costs).map(|(meter, cost)| meter.ready_at(*cost as f64));
        each.fold(self.paused_until.max(self.now), f64::max)
    }

    #[inline]
    fn fetch(&mut self, costs: &Costs) -> Grant {
        let mut grant = Grant { at: self.now, marks: Default::default() };
        for ((meter, cost), mark) in self.meters.iter_mut().zip(costs).zip(&mut grant.marks) {
            *mark = meter.fetch(*cost as f64, self.now);
        }
        grant
    }

    fn baseline(&self, priority: u8) -> f64 {
        self.baselines.get(&priority).copied().unwrap_or(0.0)
    }

    /// Moves on to the best call's turn, if that comes by `until`. Returns its process. No other
    /// call passes the best one, so a large cost is never starved.
    fn reserve_next(&mut self, until: f64) -> Option<u64> {
        if let Some(most) = self.max_in_flight {
            let reserved = self.queue.iter().filter(|it| it.reserved.is_some()).count() as u64;
            let in_flight = self.processes.values().map(|process| process.in_flight);
            if in_flight.fold(reserved, u64::saturating_add) >= most {
                return None;
            }
        }
        let mut best: Option<(usize, Lane, f64)> = None;
        for (place, Queued { want: Want { lane, .. }, reserved, .. }) in
            self.queue.iter().enumerate()
        {
            let may_beat = |(_, it, _): (_, Lane, _)| it != *lane && it.priority >= lane.priority;
            if reserved.is_none() && best.is_none_or(may_beat) {
                let served = self.served(*lane);
                if best.is_none_or(|(_, it, least)| (lane.priority, served) < (it.priority, least))
                {
                    best = Some((place, *lane, served));
                }
            }
        }
        let (place, lane, served) = best?;
        let costs = self.queue[place].want.costs;
        let turn = self.ready_at(&costs);
        if turn > until {
            return None;
        }
        self.pass(turn);
        let costs = costs.map(|cost| cost as f64);
        self.meters.iter_mut().zip(costs).for_each(|(meter, cost)| meter.reserve(cost, turn));
        let share = self.share_of(costs);
        self.baselines.insert(lane.priority, served.max(self.baseline(lane.priority)));
        self.served.insert(lane, served + share);
        self.queue[place].reserved = Some(share);
        Some(self.queue[place].process)
    }

    fn unreserve(&mut self, mut is_chosen: impl FnMut(&Queued) -> bool) {
        for queued in self.queue.iter_mut().filter(|queued| is_chosen(queued)) {
            let Some(share) = queued.reserved.take() else { continue };
            self.served.entry(queued.want.lane).and_modify(|served| *served -= share);
            for (meter, cost) in self.meters.iter_mut().zip(queued.want.costs) {
                meter.unreserve(cost as f64, self.now);
            }
        }
    }

    fn remove(&mut self, is_chosen: impl Fn(&Queued) -> bool) {
        self.unreserve(&is_chosen);
        self.queue.retain(|queued| !is_chosen(queued));
    }

    fn forget(&mut self, is_gone: impl Fn(&Process) -> bool) {
        let gone = self.processes.iter().filter(|(_, process)| is_gone(process));
        for id in gone.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.processes.remove(&id);
            self.remove(|queued| queued.process == id);
        }
        self.forget_credit_if_idle();
    }

    /// Credit is for calls that wait. Kept for later ones, it would be a burst.
    fn forget_credit_if_idle(&mut self) {
        if self.queue.is_empty() {
            self.meters.iter_mut().for_each(|meter| meter.forget_credit(self.now));
        }
    }

    fn replace_wants(&mut self, Entry { process, wants, .. }: &Entry) {
        let waiting: BTreeSet<_> = self.queue.iter().map(|queued| queued.want.lane).collect();
        let mut new: BTreeSet<_> = wants.iter().map(|want| want.id).collect();
        self.remove(|queued| queued.process == *process && !new.contains(&queued.want.id));
        for queued in self.queue.iter().filter(|queued| queued.process == *process) {
            new.remove(&queued.want.id);
        }
        for want in wants.iter().filter(|want| new.contains(&want.id)) {
            let served = self.served(want.lane);
            let floor = if waiting.contains(&want.lane) {
                served
            } else {
                self.baseline(want.lane.priority)
            };
            self.served.insert(want.lane, served.max(floor));
            self.queue.push(Queued { process: *process, want: *want, reserved: None });
        }
    }

    fn forget_lanes(&mut self) {
        if self.served.len() > MAX_LANES {
            let lead =
                |(lane, served): (&Lane, &f64)| (served - self.baseline(lane.priority), *lane);
            let mut leads: Vec<_> = self.served.iter().map(lead).collect();
            leads.sort_by(|(one, _), (other, _)| one.total_cmp(other));
            for (_, lane) in &leads[..MAX_LANES / 2] {
                self.served.remove(lane);
            }
        }
    }

    fn hear(&mut self, report: &Report) {
        let now = self.now;
        match *report {
            Report::Settled { at, lane, changes } => {
                let changes = changes.map(|change| change as f64);
                let share = self.share_of(changes).min(1.0);
                self.served.entry(lane).and_modify(|served| *served += share);
                for (meter, change) in self.meters.iter_mut().zip(changes) {
                    meter.settle(change, at, now);
                }
            }
            Report::Heard { rate, at, mark, allowance } => {
                if let Some(meter) = self.meters.get_mut(rate) {
                    meter.hear(allowance, at, mark, now);
                }
            }
            Report::Delayed { at, until, costs } => {
                for (meter, cost) in self.meters.iter_mut().zip(costs) {
                    let moved = meter.unrecord(cost as f64, at, now);
                    meter.record_late(moved, until);
                }
            }
            Report::Paused { length } => {
                self.paused_until = self.paused_until.max(now + length);
                self.unreserve(|_| true);
                self.meters.iter_mut().for_each(|meter| meter.forget_credit(now));
            }
            Report::Spent { rate, age, amount } => {
                if let Some(meter) = self.meters.get_mut(rate) {
                    meter.record_late(amount, now - age);
                }
            }
        }
    }

    /// Takes these limits, and puts the meters in their order. During a deploy processes differ, so
    /// a meter that they leave out is kept behind theirs.
    pub fn adopt(&mut self, rates: &[Terms]) {
        for (place, terms) in rates.iter().enumerate().take(MAX_RATES) {
            let is_same =
                |it: &Meter| (it.terms.name, it.terms.window) == (terms.name, terms.window);
            let found = self.meters[place..].iter().position(is_same).map(|found| place + found);
            let found = found.unwrap_or_else(|| {
                self.meters.truncate(MAX_RATES - 1);
                self.unreserve(|_| true);
                self.meters.push(Meter::new(*terms));
                self.meters.len() - 1
            });
            if found != place {
                self.meters.swap(found, place);
                self.queue.iter_mut().for_each(|queued| queued.want.costs.swap(found, place));
            }
            self.meters[place].terms = *terms;
        }
    }
}
