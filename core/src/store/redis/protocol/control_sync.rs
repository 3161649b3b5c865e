//! Keeping each limiter's controls the same as the store's, and reporting its tally for `top`.
//!
//! The store numbers a limiter's records as they change, and posts a notice. A node reads on from
//! the last number that it saw, so one mechanism serves a node that is new, has missed notices or
//! is up to date. A limiter has one call out at a time, which carries its orders too. A record is
//! not applied while an order about it is waiting, since that order's outcome will be newer.
//!
//! A verb waits for its order, so the verbs' orders go ahead of bans and restorations.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::channel::{Channel, PagedCalls};
use super::member::Members;
use super::messages::{Call, ControlCall, ControlReport, CounterId, Cursor, MemberId, name_id};
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::control::{Action, Control, Order};
use crate::local::controls::describe_change;
use crate::local::rate_set::RateSet;
use crate::local::tally::MINUTE;

const ORDERS_PER_CALL: usize = 256;
const MAX_WAITING: usize = 65_536;

/// In a storm of bans, a limiter's calls come this far apart.
const PAUSE: Micros = 20 * MILLISECOND;

/// While the store has records, a node looks this often whether they have been evicted.
const LOOK_EVERY: Micros = 10 * SECOND;

/// The counts of each series in a report, and the limiters that report in one period.
const REPORTED_KEYS: usize = 32;
const REPORTERS: usize = 64;

/// Orders that the store has yet to answer, oldest first, each with when it was queued. Times are
/// on the limiter's clock.
#[derive(Default)]
struct Queue {
    orders: VecDeque<(Order, Micros)>,
    /// How many orders the store has answered, and the number of the last that it rejected.
    answered: u64,
    rejected: u64,
}

/// The queue of the verbs' orders, and that of bans and restorations.
const VERBS: usize = 0;
const BACKGROUND: usize = 1;

/// The sync state of one limiter's controls.
struct LimiterControls {
    name: Arc<str>,
    rate_set: RateSet,
    /// A participant in a host's limiter sends only its own verbs' orders. The leader does all
    /// else.
    is_participant: bool,
    cursor: Cursor,
    /// Whether the next call reads from the start.
    rereads: bool,
    has_read: bool,
    queues: [Queue; 2],
    /// How many queued orders there are for each subject and kind.
    waiting: BTreeMap<(Digest, u8), usize>,
    /// The Unix minute of the last report that was stored.
    reported_minute: u64,
    /// The reports asked for, and those stored.
    reports: [u64; 2],
    is_out: bool,
    due_at: Option<Micros>,
    sent_at: Micros,
}

/// What a call that is out carries.
struct SentCall {
    member: MemberId,
    /// From each queue.
    orders: [usize; 2],
    report: u64,
    /// The minute of the report, if it has one.
    minute: Option<u64>,
}

/// A position in a limiter's orders and reports, which a caller can wait for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ControlPosition {
    orders: [u64; 2],
    report: u64,
}

#[derive(Default)]
pub(super) struct ControlSync {
    limiters: BTreeMap<MemberId, LimiterControls>,
    by_name: BTreeMap<CounterId, MemberId>,
    /// When to call for each limiter that has no call in flight.
    due: BTreeSet<(Micros, MemberId)>,
    calls: PagedCalls<SentCall>,
    next_reporter: MemberId,
}

fn topic(control: &Control) -> (Digest, u8) {
    (control.subject, control.effect.kind())
}

impl LimiterControls {
    fn push(&mut self, queue: usize, order: Order) {
        *self.waiting.entry(topic(&order.control)).or_default() += 1;
        self.queues[queue].orders.push_back((order, self.rate_set.clock().now()));
    }

    /// Queues a verb's order. Any earlier one of its topic must reach the store first, so it moves
    /// up.
    fn push_first(&mut self, order: Order) {
        let (own, now) = (topic(&order.control), self.rate_set.clock().now());
        if self.waiting.contains_key(&own) {
            let earlier = self.queues[BACKGROUND].orders.iter_mut();
            let earlier =
                earlier.filter(|(it, _)| topic(&it.control) == own && it.action != Action::Look);
            let move_up = |(order, queued): &mut (Order, Micros)| {
                let action = std::mem::replace(&mut order.action, Action::Look);
                Order { action, age: order.age + now - *queued, control: order.control.clone() }
            };
            for order in earlier.map(move_up).collect::<Vec<_>>() {
                self.push(VERBS, order);
            }
        }
        self.push(VERBS, order);
    }

    fn pop(&mut self, queue: usize, is_taken: bool) {
        let queue = &mut self.queues[queue];
        let Some((order, _)) = queue.orders.pop_front() else { return };
        let topic = topic(&order.control);
        let left = self.waiting.remove(&topic).filter(|count| *count > 1);
        if let Some(count) = left {
            self.waiting.insert(topic, count - 1);
        }
        queue.answered += 1;
        if !is_taken {
            queue.rejected = queue.answered;
        }
    }

    fn unanswered(&self) -> usize {
        self.queues.iter().map(|queue| queue.orders.len()).sum()
    }

    /// Queues new bans. While the queue is full they stay flagged in the table.
    fn collect_bans(&mut self) {
        if self.is_participant {
            return;
        }
        let controls = self.rate_set.controls.clone();
        if self.queues[BACKGROUND].orders.len() < MAX_WAITING {
            controls.notify.arm();
            controls.drain_bans(|order| self.push(BACKGROUND, order));
        }
    }

    fn position(&self) -> ControlPosition {
        let orders = self.queues.each_ref().map(|queue| queue.answered + queue.orders.len() as u64);
        ControlPosition { orders, report: self.reports[0] }
    }

    fn ask_for_report(&mut self) -> bool {
        let tally = self.rate_set.refusals.tally.as_ref().filter(|_| !self.is_participant);
        let has_news = tally.is_some_and(|it| it.take_news());
        self.reports[0] += u64::from(has_news);
        has_news
    }

    /// Builds the next call, and returns how many orders it took from each queue.
    fn call(&mut self) -> (ControlCall, [usize; 2]) {
        self.collect_bans();
        let now = self.rate_set.clock().now();
        let unix = self.rate_set.clock().unix(now);
        let orders = self.queues.iter().flat_map(|it| &it.orders).take(ORDERS_PER_CALL).cloned();
        let as_of_now = |(Order { action, control, age }, queued): (Order, Micros)| Order {
            action,
            control: control.moved(now, unix),
            age: age + now - queued,
        };
        let orders: Vec<_> = orders.map(as_of_now).collect();
        let of_verbs = orders.len().min(self.queues[VERBS].orders.len());
        let taken = [of_verbs, orders.len() - of_verbs];
        let tally =
            self.rate_set.refusals.tally.as_ref().filter(|_| self.reports[0] > self.reports[1]);
        if std::mem::take(&mut self.rereads) {
            self.cursor.number = 0;
        }
        // The minute before has its last counts in this one's first report.
        let minutes_before = u64::from(self.reported_minute != unix / MINUTE);
        let tallied = tally.map(|it| (it.id(), it.highest(REPORTED_KEYS, minutes_before)));
        let (name, after) = (self.name.clone(), (!self.is_participant).then_some(self.cursor));
        (ControlCall { name, now: unix, orders, after, tallied }, taken)
    }

    /// Returns a line about what operators have changed, and one about any trouble.
    fn receive(&mut self, report: ControlReport, sent: &SentCall) -> [Option<String>; 2] {
        let (controls, now) = (self.rate_set.controls.clone(), self.rate_set.clock().now());
        let (unix, mut trouble) = (self.rate_set.clock().unix(now), None);
        self.collect_bans();
        let queues =
            [VERBS, BACKGROUND].into_iter().flat_map(|it| std::iter::repeat_n(it, sent.orders[it]));
        for (queue, outcome) in queues.zip(&report.outcomes) {
            self.pop(queue, outcome.is_ok());
        }
        self.reported_minute = sent.minute.unwrap_or(self.reported_minute);
        self.reports[1] = sent.report;
        let records = report.outcomes.into_iter().chain(report.changes);
        let records =
            records.filter_map(|record| record.map_err(|cause| trouble = Some(cause)).ok());
        let records = records.filter(|control| !self.waiting.contains_key(&topic(control)));
        let orders: Vec<_> = records.map(|it| Action::Replace.on(it.moved(unix, now))).collect();
        let (mut last, mut changes) = (None, 0);
        controls.carry_out(&orders, |Order { control, .. }, former| match former {
            Ok(former) if control.is_operators() && differs(control, &former, now) => {
                (last, changes) = (Some(control.clone()), changes + 1);
            }
            Ok(_) => {}
            Err(cause) => trouble = Some(format!("a control in the store is ignored: {cause}")),
        });
        if self.is_participant {
            return [None, trouble];
        } else if self.cursor.era != 0 && self.cursor.era != report.cursor.era {
            let mut lost: Vec<_> = controls.in_force().collect();
            lost.sort_by_key(|control| !control.is_operators());
            lost.into_iter().for_each(|control| self.push(BACKGROUND, Action::Restore.on(control)));
        }
        (self.cursor, self.has_read) = (report.cursor, self.has_read || !report.has_more);
        [last.map(|control| describe_change(&control.moved(now, unix), changes - 1)), trouble]
    }
}

/// Whether a control has changed. End times shift a little as the node follows the store's clock,
/// so a small difference is ignored.
fn differs(control: &Control, former: &Control, now: Micros) -> bool {
    control.ends.max(now).abs_diff(former.ends.max(now)) > SECOND / 2
        || control.ends != 0 && control.effect != former.effect
}

impl ControlSync {
    pub(super) fn backoff(&mut self) -> &mut Channel {
        &mut self.calls.backoff
    }

    pub(super) fn add(
        &mut self,
        id: MemberId,
        name: &Arc<str>,
        rate_set: &RateSet,
        is_participant: bool,
    ) {
        let limiter = LimiterControls {
            name: name.clone(),
            rate_set: rate_set.clone(),
            is_participant,
            cursor: Cursor::default(),
            rereads: false,
            has_read: false,
            queues: Default::default(),
            waiting: BTreeMap::new(),
            reported_minute: 0,
            reports: [0; 2],
            is_out: false,
            due_at: None,
            sent_at: 0,
        };
        self.limiters.insert(id, limiter);
        if !is_participant {
            self.by_name.insert(name_id(name), id);
            self.call_by(id, |_| 0);
        }
    }

    pub(super) fn remove(&mut self, id: MemberId) {
        if let Some(limiter) = self.limiters.remove(&id) {
            if !limiter.is_participant {
                self.by_name.remove(&name_id(&limiter.name));
            }
            // The host's next leader sends them.
            let orders = limiter.queues.iter().flat_map(|queue| &queue.orders);
            for (order, _) in orders.filter(|(order, _)| order.action == Action::Ban) {
                limiter.rate_set.controls.put_back_ban(&order.control);
            }
            if let Some(at) = limiter.due_at {
                self.due.remove(&(at, id));
            }
        }
    }

    fn call_by(&mut self, id: MemberId, time: impl FnOnce(&LimiterControls) -> Micros) {
        let Some(limiter) = self.limiters.get_mut(&id) else { return };
        let at = time(limiter).min(limiter.due_at.unwrap_or(Micros::MAX));
        if let Some(former) = limiter.due_at.replace(at) {
            self.due.remove(&(former, id));
        }
        if !limiter.is_out {
            self.due.insert((at, id));
        }
    }

    /// Schedules a call if a check of this limiter has started a ban.
    pub(super) fn handle_wakeup(&mut self, id: MemberId) {
        if self
            .limiters
            .get(&id)
            .is_some_and(|limiter| limiter.rate_set.controls.notify.has_woken())
        {
            self.call_by(id, |limiter| limiter.sent_at + PAUSE);
        }
    }

    pub(super) fn note_change(&mut self, name: CounterId) {
        if let Some(&id) = self.by_name.get(&name) {
            self.call_by(id, |limiter| limiter.sent_at + PAUSE);
        }
    }

    /// Has every limiter read on from its cursor, because notices may have been missed.
    pub(super) fn read_on(&mut self) {
        for id in self.by_name.values().copied().collect::<Vec<_>>() {
            self.call_by(id, |limiter| limiter.sent_at + PAUSE);
        }
    }

    /// Has every limiter read from the start, because the store may have lost writes and reused
    /// their numbers.
    pub(super) fn read_afresh(&mut self) {
        self.limiters.values_mut().for_each(|limiter| limiter.rereads = true);
        self.read_on();
    }

    /// Schedules the reports for `top`, once in each heartbeat period. Limiters take turns if there
    /// are many.
    pub(super) fn report_refusals(&mut self) {
        let mut reporters = Vec::new();
        for range in [self.next_reporter..MemberId::MAX, 0..self.next_reporter] {
            let limiters = self.limiters.range_mut(range);
            let with_news =
                limiters.filter_map(|(id, limiter)| limiter.ask_for_report().then_some(*id));
            reporters.extend(with_news.take(REPORTERS - reporters.len()));
        }
        for id in reporters {
            self.call_by(id, |_| 0);
            self.next_reporter = id + 1;
        }
    }

    /// Carries out an order here, and queues it for the store.
    pub(super) fn order(&mut self, id: MemberId, order: Order) -> Result<ControlPosition, String> {
        let limiter = self.limiters.get_mut(&id).ok_or("the limiter was closed")?;
        // A ban that came first must reach the store first.
        limiter.collect_bans();
        let forgetting = limiter.rate_set.controls.forgetting_of_bans(&order);
        let orders: Vec<_> = forgetting.into_iter().chain([order]).collect();
        orders.iter().try_for_each(|order| limiter.rate_set.controls.apply(order))?;
        if limiter.queues[VERBS].orders.len() >= MAX_WAITING {
            return Err("too many blocks are waiting for the store, so this holds only here".into());
        }
        orders.into_iter().for_each(|order| limiter.push_first(order));
        let position = ControlPosition { orders: [limiter.position().orders[VERBS], 0], report: 0 };
        self.call_by(id, |_| 0);
        Ok(position)
    }

    /// Makes the limiter's bans and refusals so far due.
    pub(super) fn begin_flush(&mut self, id: MemberId) -> ControlPosition {
        let Some(limiter) = self.limiters.get_mut(&id) else { return ControlPosition::default() };
        limiter.collect_bans();
        limiter.ask_for_report();
        let position = limiter.position();
        if self.has_reached(id, position).is_none() {
            self.call_by(id, |_| 0);
        }
        position
    }

    /// `None` until the store has answered everything up to this position. Then, whether it
    /// accepted the verb's order.
    pub(super) fn has_reached(&self, id: MemberId, position: ControlPosition) -> Option<bool> {
        let Some(limiter) = self.limiters.get(&id) else { return Some(false) };
        let is_answered =
            limiter.queues.iter().zip(position.orders).all(|(it, last)| it.answered >= last);
        (is_answered && limiter.reports[1] >= position.report)
            .then_some(limiter.queues[VERBS].rejected < position.orders[VERBS])
    }

    pub(super) fn has_read(&self, id: MemberId) -> bool {
        self.limiters.get(&id).is_some_and(|limiter| limiter.has_read)
    }

    /// The next call to make. Its attempt number must come back to [`Self::settle`].
    pub(super) fn poll(&mut self, now: Micros) -> Option<(u64, Call)> {
        let &(_, member) =
            self.due.first().filter(|_| self.wake_at().is_some_and(|at| at <= now))?;
        self.due.pop_first();
        let limiter = self.limiters.get_mut(&member)?;
        (limiter.is_out, limiter.due_at, limiter.sent_at) = (true, None, now);
        let (call, orders) = limiter.call();
        let minute = call.tallied.as_ref().map(|_| call.now / MINUTE);
        let sent = SentCall { member, orders, report: limiter.reports[0], minute };
        Some((self.calls.send(sent), Call::Controls(call)))
    }

    /// Takes in a call's report, if it got one. Returns the limiter that made it.
    pub(super) fn settle(
        &mut self,
        attempt: u64,
        report: Option<ControlReport>,
        members: &mut Members,
        now: Micros,
    ) -> Option<MemberId> {
        let sent = self.calls.out.remove(&attempt)?;
        let (id, limiter) = (sent.member, self.limiters.get_mut(&sent.member)?);
        let goes_on = report.as_ref().is_none_or(|report| report.has_more);
        let [news, trouble] = report.map_or([None, None], |report| limiter.receive(report, &sent));
        members.log_each([id], |_| news.clone());
        if let Some(trouble) = trouble {
            members.record_error([id], &trouble, now);
        }
        limiter.is_out = false;
        // A node does not hear its own notices.
        let led_here =
            self.by_name.get(&name_id(&limiter.name)).copied().filter(|_| limiter.is_participant);
        let is_behind = goes_on || limiter.unanswered() >= ORDERS_PER_CALL;
        let for_orders = (limiter.unanswered() > 0).then_some(limiter.sent_at + PAUSE);
        let to_look = (limiter.cursor.era != 0).then_some(now + LOOK_EVERY);
        let due_at = [is_behind.then_some(now), for_orders, to_look, limiter.due_at]
            .into_iter()
            .flatten()
            .min();
        if let Some(at) = due_at {
            self.call_by(id, |_| at);
        }
        if let Some(led) = led_here {
            self.call_by(led, |limiter| limiter.sent_at + PAUSE);
        }
        Some(id)
    }

    pub(super) fn abandon(&mut self) {
        self.calls.out.clear();
        for id in self.limiters.keys().copied().collect::<Vec<_>>() {
            self.limiters.entry(id).and_modify(|limiter| limiter.is_out = false);
            self.call_by(id, |_| 0);
        }
        self.read_afresh();
    }

    pub(super) fn wake_at(&self) -> Option<Micros> {
        Some(self.calls.next_ready()?.max(self.due.first()?.0))
    }
}
