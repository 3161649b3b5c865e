//! One limiter's counters in the model, and what the batch and ask scripts do to them.

use std::collections::BTreeMap;

use super::bucket::{Bucket, Lease, MAX_USED, parts_of};
use super::clock::Reading;
use super::marks::{passes_mark, step_of};
use super::month::Month;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::options::Algorithm::{SlidingWindow, TokenBucket};
use crate::limit::quota::Quota;
use crate::limit::state::Usage;
use crate::store::redis::protocol::{
    Ask, AskAttempt, AskReply, BatchEntry, CREDIT_RETURNS, Caller, Change, CounterId, CounterSpec,
    News, Notice, Pages, Report, SEQUENCE_MEMORY, Section,
};

/// A key's counters for one rate are told apart by the rate's window.
type Name = (Digest, Micros);

/// A rate's window, a tag, and whether its keys are used up.
type Page = (Micros, usize, bool);
type Records = BTreeMap<(Digest, bool), (Usage, Option<Quota>)>;

const UNPAID_LASTS: Micros = 5 * SECOND;

/// A value, and when it expires on the server's clock.
type Expiring<T> = (T, Micros);

#[derive(Default)]
pub(crate) struct Counters {
    /// The server's clock, which expires keys.
    pub now: Micros,
    /// Whether callers keep a time of their own, as under a manual clock.
    pub ignores_clock: bool,
    /// All cost and credit charged, less all given back. Unlike a counter, it never drains or
    /// expires.
    pub charged: BTreeMap<Name, i64>,
    buckets: BTreeMap<Name, Expiring<Bucket>>,
    months: BTreeMap<Name, Expiring<Month>>,
    /// By window number.
    windows: BTreeMap<(Name, u64), Expiring<u64>>,
    /// For each window, what each node was granted since the last reset and has not given back.
    credits: BTreeMap<(Name, u64), Expiring<BTreeMap<u64, u64>>>,
    /// By window and node, the credit that it had in hand after its last ask.
    in_hand: BTreeMap<(Name, u64), BTreeMap<u64, u64>>,
    /// The counters that were reset lately.
    resets: BTreeMap<Name, Expiring<()>>,
    /// What counters have lacked of recent refunds.
    unpaid: BTreeMap<Name, Expiring<u64>>,
    /// The keys that passed a mark, by page, and then by whether their window is an odd one.
    records: BTreeMap<Page, Records>,
    /// The last ask of each node's caller on each tag.
    callers: BTreeMap<(u64, u64, usize), Expiring<(u64, AskReply)>>,
}

fn live<K: Ord, T: Clone>(keys: &BTreeMap<K, Expiring<T>>, key: &K, now: Micros) -> Option<T> {
    keys.get(key).filter(|(_, expires)| *expires > now).map(|(value, _)| value.clone())
}

impl Counters {
    /// The counters after a loss of data, which keep only `charged`.
    #[cfg(test)]
    pub(super) fn emptied(self) -> Self {
        Self { charged: self.charged, ..Self::default() }
    }

    /// The records include lapsed ones, as in Redis until it sweeps.
    pub(super) fn records(
        &self,
        spec: &CounterSpec,
        counter: CounterId,
        pages: &Pages,
    ) -> (Vec<Notice>, Pages) {
        let (mut notices, mut rest) = (Vec::new(), pages.clone());
        for (tag, is_used_up) in pages.iter() {
            let page = self.records.get(&(spec.rate.window, tag, is_used_up));
            // The cursor is the top of the next digest, so a key's two records are read together.
            let top = |digest: Digest| (digest.0 >> 64) as u64;
            let first = (Digest(u128::from(rest.cursor) << 64), false);
            for (&(digest, _), &(usage, own)) in page.into_iter().flat_map(|it| it.range(first..)) {
                if notices.len() >= pages.records_per_call() && top(digest) > rest.cursor {
                    return (notices, Pages { cursor: top(digest), ..rest });
                }
                notices.push(Notice { news: News::Raised, counter, digest, usage, own });
                rest.cursor = top(digest);
            }
            (rest.read, rest.cursor) = (rest.read + 1, 0);
        }
        (notices, rest)
    }

    fn page(&mut self, (digest, window): Name, is_used_up: bool) -> &mut Records {
        self.records.entry((window, digest.tag(), is_used_up)).or_default()
    }

    fn drop_records(&mut self, name: Name) {
        for (is_used_up, is_odd) in [(false, false), (false, true), (true, false), (true, true)] {
            self.page(name, is_used_up).remove(&(name.0, is_odd));
        }
    }

    /// What a key has left at this time.
    #[cfg(test)]
    pub(crate) fn left(&self, spec: &CounterSpec, digest: Digest, at: Micros) -> u64 {
        self.read(spec, digest, at, 0).free(spec, None).max(0) as u64
    }

    /// The time that a key's counter with this number has left to live, if it exists.
    #[cfg(test)]
    pub(crate) fn time_to_live(
        &self,
        spec: &CounterSpec,
        digest: Digest,
        number: u64,
    ) -> Option<Micros> {
        let name = (digest, spec.rate.window);
        let expires = match spec.algorithm {
            TokenBucket => self.buckets.get(&name)?.1,
            _ if spec.is_month() => self.months.get(&name)?.1,
            _ => self.windows.get(&(name, number))?.1,
        };
        expires.checked_sub(self.now)
    }

    fn slack(&self, spec: &CounterSpec) -> Micros {
        spec.slack(if self.ignores_clock { 60 * SECOND } else { SECOND })
    }

    fn read_clock(&self, spec: &CounterSpec, caller: Micros, stepped_back: Micros) -> Reading {
        match !self.ignores_clock && (spec.algorithm == TokenBucket || spec.is_month()) {
            true => Reading::new(self.now, caller, stepped_back),
            false => Reading::UNREAD,
        }
    }

    fn rewind(&mut self, spec: &CounterSpec, digest: Digest, clock: Reading) {
        if let Some((bucket, _)) = self.buckets.get_mut(&(digest, spec.rate.window)) {
            bucket.rewind(clock);
        }
    }

    fn load_bucket(&self, spec: &CounterSpec, digest: Digest, at: Micros) -> Bucket {
        let mut bucket =
            live(&self.buckets, &(digest, spec.rate.window), self.now).unwrap_or_default();
        bucket.end_leases(at, spec.rate);
        bucket
    }

    fn save_bucket(&mut self, spec: &CounterSpec, digest: Digest, mut bucket: Bucket, now: Micros) {
        let (name, life) =
            ((digest, spec.rate.window), bucket.close(now, spec.rate, self.slack(spec)));
        let charged = |bucket: &Bucket| bucket.total + bucket.held() as i64;
        let before = live(&self.buckets, &name, self.now).as_ref().map_or(0, charged);
        *self.charged.entry(name).or_default() += charged(&bucket) - before;
        let expires = life.map_or_else(|| self.buckets[&name].1, |life| self.now + life);
        self.buckets.insert(name, (bucket, expires));
    }

    fn month(&self, spec: &CounterSpec, digest: Digest, at: Micros, now: Micros) -> Month {
        let stored = live(&self.months, &(digest, spec.rate.window), self.now);
        stored.unwrap_or_default().as_of(at, now)
    }

    /// The counts of the window at `at` and, for a sliding window, of the one before. Here and
    /// below, `now` is the sender's time.
    fn counts(&self, spec: &CounterSpec, digest: Digest, at: Micros, now: Micros) -> Usage {
        if spec.is_month() {
            return Usage { at, count: self.month(spec, digest, at, now).count, extra: 0 };
        }
        let (name, number) = ((digest, spec.rate.window), spec.span(None, at).number);
        let count = |number| live(&self.windows, &(name, number), self.now).unwrap_or(0);
        let extra = if spec.algorithm == SlidingWindow { count(number - 1) } else { 0 };
        Usage { at, count: count(number), extra }
    }

    /// Sets the count of the entry's window, and if its change is a check's, applies its rate.
    fn set_count(&mut self, spec: &CounterSpec, entry: BatchEntry, count: u64, now: Micros) {
        let BatchEntry { digest, at, own, change } = entry;
        let (name, span) = ((digest, spec.rate.window), spec.span(own, at));
        let before = self.counts(spec, digest, at, now).count;
        let life = (span.end + self.slack(spec)).saturating_sub(now).max(MILLISECOND);
        if count != before {
            *self.charged.entry(name).or_default() += count as i64 - before as i64;
        }
        if spec.is_month() {
            let switches = matches!(change, Change::Add { .. } | Change::Switch);
            let old = self.month(spec, digest, at, now);
            if let Some(new) = old.with(count, switches, at, span.end) {
                let expires =
                    if new.ends == old.ends { self.months[&name].1 } else { self.now + life };
                self.months.insert(name, (new, expires));
            }
        } else if count != before {
            let key = (name, span.number);
            let expires = if before == 0 { self.now + life } else { self.windows[&key].1 };
            self.windows.insert(key, (count, expires));
        }
    }

    pub(super) fn apply(&mut self, section: &Section, is_repeat: bool) -> Vec<Report> {
        let (Section { spec, now, .. }, mut follows_late) = (section, false);
        let clock = self.read_clock(spec, *now, section.stepped_back);
        let reports = section.entries.iter().map(|entry| {
            let (BatchEntry { digest, at, own, change: wanted }, window) =
                (*entry, spec.rate.window);
            let (name, ends) = ((digest, window), spec.span(own, at).end);
            let unpaid = live(&self.unpaid, &name, self.now).unwrap_or(0);
            let change = match wanted {
                _ if is_repeat => Change::Read,
                Change::Offset(_) if unpaid == 0 => Change::Read,
                Change::Offset(cost) => Change::Refund(cost.min(unpaid)),
                Change::Restore(_) if live(&self.resets, &name, self.now).is_some() => Change::Read,
                change => change,
            };
            if change == Change::Reset {
                self.resets.insert(name, ((), self.now + SEQUENCE_MEMORY));
                self.drop_records(name);
            }
            let is_ahead = self.month(spec, digest, at, *now).is_over(at, ends, clock);
            let Changed { usage, totals, has_moved, unrefunded } = match spec.algorithm {
                TokenBucket => {
                    self.rewind(spec, digest, clock);
                    let at = at.saturating_sub(clock.lead).min(clock.latest);
                    let mut changed = self.change_bucket(
                        spec,
                        BatchEntry { digest, at, own, change },
                        now - clock.lead,
                    );
                    changed.usage.at += clock.lead;
                    changed
                }
                _ => self.change_window(spec, BatchEntry { change, ..*entry }, *now, clock),
            };
            match (wanted, change) {
                (Change::Offset(_), Change::Refund(cost)) => {
                    self.unpaid
                        .entry(name)
                        .and_modify(|(left, _)| *left -= cost - unrefunded.unwrap_or(cost));
                }
                (Change::Refund(_), _) if unrefunded > Some(0) => {
                    let unpaid = unpaid + unrefunded.unwrap_or(0);
                    self.unpaid.insert(name, (unpaid, self.now + UNPAID_LASTS));
                }
                _ => {}
            }
            let is_short = matches!(wanted, Change::Refund(_))
                && (unrefunded > Some(0) || is_repeat && usage.count == 0);
            let capacity = spec.rate_under(own).burst();
            let used = capacity as i64 - Counter::Window(usage).free(spec, own);
            let (is_near, is_late) = (step_of(used, capacity) > 0, ends <= *now);
            let is_news = match wanted {
                Change::Reset => true,
                _ if is_late => false,
                Change::Refund(_) | Change::Undo { .. } | Change::Offset(_) if is_repeat => true,
                _ if is_repeat => is_near && (wanted != Change::Read || follows_late),
                _ => is_near && (has_moved || follows_late) || passes_mark(used, totals, capacity),
            };
            if is_news && !is_repeat && wanted != Change::Reset {
                let is_odd =
                    spec.algorithm != TokenBucket && !spec.is_month() && ends / window % 2 == 1;
                let is_used_up = used >= capacity as i64;
                self.page(name, is_used_up).insert((digest, is_odd), (usage, own));
                self.page(name, !is_used_up).remove(&(digest, is_odd));
            } else if change == Change::Switch && !is_near && !is_late && !is_ahead {
                self.drop_records(name);
            }
            follows_late = is_late
                && spec.algorithm == SlidingWindow
                && !matches!(wanted, Change::Read | Change::Reset);
            Report { usage, total: totals[1].max(0) as u64, is_news, is_short }
        });
        reports.collect()
    }

    fn change_bucket(&mut self, spec: &CounterSpec, entry: BatchEntry, now: Micros) -> Changed {
        let (BatchEntry { digest, at, own, change }, rate) = (entry, spec.rate);
        let (mut bucket, judging) = (self.load_bucket(spec, digest, at), spec.rate_under(own));
        let parts = |cost: u64| u128::from(cost) * u128::from(rate.window);
        let is_plain = bucket.limit(rate) == judging.limit;
        if let (Change::Add { cost, age, .. }, true) = (change, is_plain) {
            bucket.drain(at.saturating_sub(age), rate);
            bucket.add(cost, rate);
        }
        bucket.drain(at, rate);
        let has_switched = match change {
            Change::Add { .. } | Change::AddLate { .. } | Change::Switch => bucket.switch(own),
            Change::Restore(_) if bucket.parts() == 0 => bucket.switch(own),
            _ => false,
        };
        let drained = u128::from(bucket.usage(rate).at - at) * u128::from(bucket.limit(rate));
        let left_of = |usage| parts_of(usage, rate).saturating_sub(drained);
        let unrefunded = lacking(change, bucket.used(rate));
        match change {
            Change::Read | Change::Switch | Change::Offset(_) => {}
            Change::Add { undrained, .. } if is_plain => bucket.raise(parts_of(undrained, rate)),
            Change::Restore(usage) => bucket.raise(parts_of(usage, rate)),
            Change::Add { cost, undrained, .. } | Change::AddLate { cost, undrained } => {
                let is_late = matches!(change, Change::AddLate { .. });
                let most = parts(if is_late { 2 * judging.burst() } else { MAX_USED });
                bucket.raise(most.min(bucket.parts() + left_of(undrained)));
                bucket.total += cost as i64;
            }
            Change::Refund(cost) => bucket.take(parts(cost), rate),
            Change::Undo { cost, level } => bucket.take(parts(cost).min(left_of(level)), rate),
            Change::Reset => {
                bucket.take(bucket.parts(), rate);
                bucket.leases.clear();
            }
        }
        let before = live(&self.buckets, &(digest, rate.window), self.now).map_or(0, |it| it.total);
        let has_moved = has_switched || matches!(change, Change::Restore(_));
        // Unless it is saved, leases that have ended are not yet in the total.
        let mut changed =
            Changed { usage: bucket.usage(rate), totals: [before; 2], has_moved, unrefunded };
        if (change.changes_count() || has_switched)
            && (bucket.expires > 0 || bucket.parts() > 0 || bucket.total > 0)
        {
            changed.totals[1] = bucket.total;
            self.save_bucket(spec, digest, bucket, now);
        }
        changed
    }

    fn change_window(
        &mut self,
        spec: &CounterSpec,
        entry: BatchEntry,
        now: Micros,
        clock: Reading,
    ) -> Changed {
        let BatchEntry { digest, at, own, change } = entry;
        let (span, month) = (spec.span(own, at), self.month(spec, digest, at, now));
        if month.is_over(at, span.end, clock) && change != Change::Reset {
            let usage = Usage { at: month.at, count: month.count, extra: 0 };
            return Changed {
                usage,
                totals: [month.count as i64; 2],
                has_moved: false,
                unrefunded: None,
            };
        }
        let Usage { count, extra: previous, .. } = self.counts(spec, digest, at, now);
        let before = count;
        let (count, previous) = match change {
            Change::Add { cost, .. } => (count + cost, previous),
            Change::Refund(cost) => (count.saturating_sub(cost), previous),
            Change::Reset => {
                self.credits.remove(&credit_name(spec, digest, at));
                self.in_hand.remove(&credit_name(spec, digest, at));
                (0, 0)
            }
            Change::Restore(usage) => (count.max(usage.count), previous.max(usage.extra)),
            _ => (count, previous),
        };
        if spec.algorithm == SlidingWindow {
            self.set_count(spec, BatchEntry { at: span.start - 1, ..entry }, previous, now);
        }
        self.set_count(spec, entry, count, now);
        let has_moved = self.month(spec, digest, at, now).ends != month.ends
            || matches!(change, Change::Restore(_));
        Changed {
            usage: self.counts(spec, digest, at, now),
            totals: [before as i64, count as i64],
            has_moved,
            unrefunded: lacking(change, before),
        }
    }

    pub(super) fn ask(
        &mut self,
        node: u64,
        AskAttempt { ask, caller, is_retry }: AskAttempt,
    ) -> AskReply {
        let mut lead = 0;
        for (spec, _) in ask.rates.iter().filter(|(spec, _)| spec.algorithm == TokenBucket) {
            let clock = self.read_clock(spec, ask.at, ask.stepped_back);
            self.rewind(spec, ask.digest, clock);
            lead = lead.max(clock.lead);
        }
        let mut answer = self.answer((node, caller), ask, is_retry, lead);
        let each = answer.usages.iter_mut().zip(&ask.rates);
        each.filter(|(_, (spec, _))| spec.algorithm == TokenBucket)
            .for_each(|(it, _)| it.at += lead);
        answer
    }

    /// Buckets go by a time that is `lead` behind the caller's.
    fn answer(
        &mut self,
        (node, caller): (u64, Caller),
        ask: &Ask,
        is_retry: bool,
        lead: Micros,
    ) -> AskReply {
        let Ask { digest, at, .. } = *ask;
        let series = (node, caller.number, digest.tag());
        let last = live(&self.callers, &series, self.now).filter(|last| last.0 >= caller.sequence);
        if let Some((_, answer)) = last {
            let usages =
                ask.rates.iter().map(|(spec, _)| self.read(spec, digest, at, lead).usage(spec));
            return AskReply { usages: usages.collect(), ..answer };
        }
        let mut counters: Vec<_> =
            ask.rates.iter().map(|(spec, _)| self.read(spec, digest, at, lead)).collect();
        let mut answer = AskReply {
            fits: true,
            fits_but_for_credit: false,
            kept: true,
            granted: 0,
            usages: Vec::new(),
        };
        let mut writes = ask.lease.is_some();
        let mut switches = ask.switches;
        let (counter_name, mut returned) = (credit_name(&ask.rates[0].0, digest, at), 0);
        let mut credits = live(&self.credits, &counter_name, self.now).unwrap_or_default();
        let credit = credits.get(&node).copied().unwrap_or(0);
        match (ask.lease, &mut counters[0]) {
            (None, _) => {}
            (Some(new), Counter::Window(usage)) => {
                answer.kept = u64::from(new.keep) + u64::from(new.give_back) <= credit;
                returned = if answer.kept { new.give_back.into() } else { 0 };
                usage.count = usage.count.saturating_sub(returned);
            }
            (Some(new), Counter::Bucket(bucket)) => {
                let old = bucket.leases.get(&node).copied().unwrap_or_default();
                if old.number >= new.number {
                    (answer.fits, answer.kept, writes, switches) = (false, false, false, false);
                } else {
                    answer.kept = new.keep <= old.amount;
                    let amount = if answer.kept { new.keep } else { 0 };
                    let spent = (old.amount - amount).saturating_sub(new.give_back);
                    bucket.add(spent.into(), ask.rates[0].0.rate);
                    bucket.leases.insert(
                        node,
                        Lease { amount, ends: new.expires - lead, number: new.number },
                    );
                }
            }
        }
        let each = counters.iter().zip(&ask.rates);
        let free = each.map(|(counter, (spec, own))| counter.free(spec, *own)).min().unwrap_or(0);
        let spare = free - ask.cost as i64;
        answer.fits &= spare >= 0;
        answer.fits_but_for_credit =
            writes && spare < 0 && -spare as u64 <= self.unspent(node, ask, &counters[0]);
        let charged = if answer.fits && ask.charges { ask.cost } else { 0 };
        if let Some(lease) = ask.lease.filter(|_| answer.fits && ask.charges) {
            answer.granted = i64::from(lease.want).min(spare / i64::from(lease.steps)) as u32;
        }
        writes |= charged > 0;
        for (mut counter, &(ref spec, own)) in counters.into_iter().zip(&ask.rates) {
            match &mut counter {
                Counter::Bucket(bucket) => {
                    let has_switched = switches && bucket.switch(own);
                    bucket.add(charged, spec.rate);
                    bucket.leases.entry(node).and_modify(|own| own.amount += answer.granted);
                    if writes || has_switched && bucket.expires > 0 {
                        self.save_bucket(spec, digest, bucket.clone(), at - lead);
                    }
                }
                Counter::Window(usage) => {
                    usage.count += charged + u64::from(answer.granted);
                    let change = if switches { Change::Switch } else { Change::Read };
                    self.set_count(spec, BatchEntry { digest, at, own, change }, usage.count, at);
                    if let Some(lease) = ask.lease {
                        let kept = if answer.kept { lease.keep } else { 0 };
                        let held = u64::from(answer.granted) + u64::from(kept);
                        self.in_hand.entry(counter_name).or_default().insert(node, held);
                    }
                    if u64::from(answer.granted) != returned {
                        credits.insert(node, credit + u64::from(answer.granted) - returned);
                        let expires = self.now + spec.span(own, at).end - at + self.slack(spec);
                        self.credits.insert(counter_name, (credits.clone(), expires));
                    }
                }
            }
            answer.usages.push(counter.usage(spec));
        }
        if writes || is_retry {
            self.callers
                .insert(series, ((caller.sequence, answer.clone()), self.now + 60 * SECOND));
        }
        answer
    }

    /// The credit that other nodes may not have spent.
    fn unspent(&self, node: u64, ask: &Ask, counter: &Counter) -> u64 {
        let (spec, own) = &ask.rates[0];
        if let Counter::Bucket(bucket) = counter {
            return bucket.leases.values().map(|lease| u64::from(lease.amount)).sum();
        }
        let in_hand =
            |at| self.in_hand.get(&credit_name(spec, ask.digest, at)).into_iter().flatten();
        let start = spec.span(*own, ask.at).start;
        let is_returning = spec.algorithm == SlidingWindow && ask.at < start + CREDIT_RETURNS;
        let earlier = in_hand(start.saturating_sub(1)).filter(|_| is_returning);
        in_hand(ask.at).filter(|(holder, _)| **holder != node).chain(earlier).map(|it| it.1).sum()
    }

    fn read(&self, spec: &CounterSpec, digest: Digest, at: Micros, lead: Micros) -> Counter {
        if spec.algorithm != TokenBucket {
            return Counter::Window(self.counts(spec, digest, at, at));
        }
        let mut bucket = self.load_bucket(spec, digest, at - lead);
        bucket.drain(at - lead, spec.rate);
        Counter::Bucket(bucket)
    }
}

/// What an entry did to its counter.
struct Changed {
    usage: Usage,
    /// The running total before and after.
    totals: [i64; 2],
    /// Whether it was restored, or now drains or ends otherwise.
    has_moved: bool,
    /// For a refund that was applied, what the counter lacked of it.
    unrefunded: Option<u64>,
}

fn lacking(change: Change, used: u64) -> Option<u64> {
    if let Change::Refund(cost) = change { Some(cost.saturating_sub(used)) } else { None }
}

fn credit_name(spec: &CounterSpec, digest: Digest, at: Micros) -> (Name, u64) {
    ((digest, spec.rate.window), if spec.is_month() { 0 } else { spec.span(None, at).number })
}

enum Counter {
    Bucket(Bucket),
    Window(Usage),
}

impl Counter {
    fn usage(&self, spec: &CounterSpec) -> Usage {
        match self {
            Self::Bucket(bucket) => bucket.usage(spec.rate),
            Self::Window(usage) => *usage,
        }
    }

    /// Negative for a counter that is over its limit.
    fn free(&self, spec: &CounterSpec, own: Option<Quota>) -> i64 {
        let Usage { at, count, extra } = self.usage(spec);
        let span = spec.span(own, at);
        let previous = if spec.algorithm == SlidingWindow { extra.min(u32::MAX.into()) } else { 0 };
        let weight =
            u128::from(previous) * u128::from(span.end - at) / u128::from(span.end - span.start);
        spec.rate_under(own).burst() as i64 - count as i64 - weight as i64
    }
}
