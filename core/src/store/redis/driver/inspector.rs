//! `Admin` on Redis.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::control_packing::unpack_counts;
use super::names::{self, CONTROL, Names, escape, parse_listing, store_key, unescape};
use super::packing::{numbers, own_quota};
use super::wire::{Wire, parse, unexpected};
use crate::base::clock::{MILLISECOND, Micros};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::future::block_on;
use crate::base::log::warn;
use crate::base::process::random;
use crate::limit::control::{Action, Control, Order};
use crate::limit::options::Algorithm;
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::local::journal::Label;
use crate::local::tally::MINUTE;
use crate::store::inspect::{
    Inspect, LOG_ENTRIES, Listing, Node, Reading, Subjects, Tallied, Target,
};
use crate::store::redis::client::{Address, Args, Client, Fault, Request, Script};
use crate::store::redis::protocol::{
    Batch, BatchEntry, Call, Change, ControlCall, ControlReport, CounterSpec, Cursor, News, Notice,
    Reply, Report, Section,
};

const NOTICES_PER_POST: usize = 128;

/// A larger call would block Redis's other clients for too long.
const ORDERS_PER_CALL: usize = 256;

pub(crate) struct Inspector {
    client: Client,
    wire: Wire,
    timeout: Duration,
    /// Each batch is a series of its own, since several threads may send them at once.
    batches: AtomicU64,
}

/// What the store has of one limiter.
#[derive(Default)]
struct StoredLimiter {
    /// Each set of rates, with when it was last announced.
    announced: Vec<(Micros, Vec<CounterSpec>)>,
    nodes: Vec<Node>,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Store(fault.message)
    }
}

fn pairs(spec: &[CounterSpec]) -> Vec<(Rate, Algorithm)> {
    spec.iter().map(|spec| (spec.rate, spec.algorithm)).collect()
}

impl StoredLimiter {
    /// The rates of the live nodes, or the last announced if no node lives. So rates from before a
    /// deployment do not count.
    fn spec(&self) -> Vec<CounterSpec> {
        let mut announced: Vec<_> = self.announced.iter().collect();
        announced.sort_by_key(|(at, _)| *at);
        let last = announced.last().copied();
        announced.retain(|(_, spec)| self.nodes.iter().any(|node| node.rates == pairs(spec)));
        if announced.is_empty() {
            announced.extend(last);
        }
        let by_counter = |it: &CounterSpec| {
            ((it.rate.window, it.algorithm.as_str(), it.period.id()), it.clone())
        };
        let spec = announced.into_iter().flat_map(|(_, spec)| spec).map(by_counter);
        spec.collect::<BTreeMap<_, _>>().into_values().collect()
    }
}

impl Inspector {
    pub(crate) fn open(url: &str, timeout: Duration) -> Result<Self, Error> {
        let client = Client::new(Address::parse(url)?);
        Ok(Self { client, wire: Wire::new()?, timeout, batches: random()?.into() })
    }

    fn call(&self, call: &Call) -> Result<Reply, Fault> {
        let (slot, request) = self.wire.request(call);
        self.wire.reply(call, self.client.call(slot, request, Instant::now() + self.timeout)?)
    }

    fn command<T: redis::FromRedisValue>(
        &self,
        tag: usize,
        command: &redis::Cmd,
    ) -> Result<T, Fault> {
        let (request, deadline) = (Request::command(command), Instant::now() + self.timeout);
        parse(self.client.call(names::slot(tag), request, deadline)?, "a read")
    }

    fn time(&self) -> Result<Micros, Fault> {
        let Reply::Time(now) = self.call(&Call::Time { tag: CONTROL })? else {
            return Err(unexpected("TIME"));
        };
        Ok(now)
    }

    /// Every limiter in the store, by its escaped name.
    fn limiters(&self, now: Micros) -> Result<BTreeMap<String, StoredLimiter>, Fault> {
        let mut listed = redis::cmd("ZRANGEBYSCORE");
        listed.arg(store_key("limiters")).arg(now / MILLISECOND).arg("+inf").arg("WITHSCORES");
        let mut found = BTreeMap::<String, StoredLimiter>::new();
        for (text, expires) in self.command::<Vec<(String, f64)>>(CONTROL, &listed)? {
            if let Some(listing) = parse_listing(&text) {
                let at = (expires as Micros)
                    .saturating_mul(MILLISECOND)
                    .saturating_sub(listing.retention());
                found
                    .entry(listing.name.to_string())
                    .or_default()
                    .announced
                    .push((at, listing.spec));
            }
        }
        let hash = |key| {
            self.command::<BTreeMap<String, String>>(
                CONTROL,
                redis::cmd("HGETALL").arg(store_key(key)),
            )
        };
        let nodes = hash("nodes")?;
        let registration = |(field, registration): (&String, &String)| {
            let words: Vec<_> = nodes.get(field.split_once(':')?.0)?.split(' ').collect();
            let [expires, _, _, _, pid, host] = words[..] else { return None };
            let (listing, expires) =
                (parse_listing(registration.split_once(' ')?.1)?, expires.parse::<u64>().ok()?);
            let node =
                Node { host: host.into(), pid: pid.parse().ok()?, rates: pairs(&listing.spec) };
            Some((listing, expires.saturating_mul(MILLISECOND), node))
        };
        // The registrations of a fleet that died stay until another node removes them.
        for (listing, expires, node) in hash("seats")?.iter().filter_map(registration) {
            if expires.saturating_add(listing.retention()) > now {
                let limiter = found.entry(listing.name.to_string()).or_default();
                limiter.announced.push((if expires > now { 0 } else { expires }, listing.spec));
                if expires > now {
                    limiter.nodes.push(node);
                }
            }
        }
        Ok(found)
    }

    /// Makes one change to each counter of each target. The batches are all in flight together.
    fn change(
        &self,
        name: &str,
        targets: &[Target],
        change: Change,
    ) -> Result<Vec<Vec<(CounterSpec, Report)>>, Error> {
        let now = self.time()?;
        let spec = self.limiters(now)?.get(name).map(StoredLimiter::spec).unwrap_or_default();
        let send = |&Target { subject: digest, .. }: &Target| {
            let section = |spec: &CounterSpec| Section {
                name: name.into(),
                spec: spec.clone(),
                now,
                stepped_back: 0,
                entries: vec![BatchEntry { digest, at: now, own: None, change }],
            };
            let call = Call::Batch(Batch {
                label: Label {
                    series: self.batches.fetch_add(1, Relaxed) % Label::SERIES,
                    shard: Some(digest.tag()),
                    sequence: 1,
                },
                follows_store: true,
                sections: spec.iter().map(section).collect(),
            });
            let (slot, request) = self.wire.request(&call);
            (call, self.client.send(slot, request, Instant::now() + self.timeout))
        };
        let mut changed = Vec::new();
        for (call, reply) in targets.iter().map(send).collect::<Vec<_>>() {
            let Reply::Batch { reports, .. } = self.wire.reply(&call, block_on(reply)?)? else {
                return Err(unexpected("a batch").into());
            };
            let reports: Result<Vec<_>, _> = reports.into_iter().collect();
            changed.push(spec.iter().cloned().zip(reports.map_err(Error::Store)?).collect());
        }
        Ok(changed)
    }

    /// The key's rate from `with_rate`, unless its counter has grown since that was noted.
    fn own(
        &self,
        name: &str,
        spec: &CounterSpec,
        digest: Digest,
        report: &Report,
    ) -> Result<Option<Quota>, Fault> {
        let mut read = redis::cmd("GET");
        read.arg(Names::new(name, spec).rate_note(digest));
        let note = self.command::<Option<Vec<u8>>>(digest.tag(), &read)?.unwrap_or_default();
        let [limit, burst, own, total, ends] = numbers(&note).collect::<Vec<_>>()[..] else {
            return Ok(None);
        };
        let noted = if report.usage.at < ends { total } else { 0 };
        Ok(own_quota(spec, [limit, burst, own]).filter(|_| report.total <= noted))
    }

    /// The limit in the key's record, unless its counter has grown since that was made.
    fn recorded_limit(
        &self,
        name: &str,
        spec: &CounterSpec,
        digest: Digest,
        report: &Report,
    ) -> Result<Option<u64>, Fault> {
        let has_windows = spec.algorithm != Algorithm::TokenBucket && !spec.is_month();
        let number = spec.span(None, report.usage.at).end / spec.rate.window;
        let parity = b'0' + u8::from(has_windows && number % 2 == 1);
        let field = [&digest.0.to_be_bytes()[..], &[parity]].concat();
        for is_used_up in [false, true] {
            let mut read = redis::cmd("HGET");
            read.arg(Names::new(name, spec).page(digest.tag(), is_used_up)).arg(&field);
            let record = self.command::<Option<Vec<u8>>>(digest.tag(), &read)?.unwrap_or_default();
            if let [_, count, _, limit, _, _, lapses] = numbers(&record).collect::<Vec<_>>()[..] {
                return Ok(
                    (report.usage.at < lapses && report.usage.count <= count).then_some(limit)
                );
            }
        }
        Ok(None)
    }

    fn call_about_controls(
        &self,
        limiter: &Listing,
        orders: Vec<Order>,
        after: Option<Cursor>,
        now: Micros,
    ) -> Result<ControlReport, Fault> {
        let name = escape(&limiter.name, limiter.dry_run).into();
        match self.call(&Call::Controls(ControlCall { name, now, orders, after, tallied: None }))? {
            Reply::Controls(report) => Ok(report),
            _ => Err(unexpected("a call about controls")),
        }
    }
}

impl Inspect for Inspector {
    fn now(&self) -> Result<Micros, Error> {
        Ok(self.time()?)
    }

    fn list(&self) -> Result<Vec<Listing>, Error> {
        let listing = |(escaped, mut found): (String, StoredLimiter)| {
            let (name, dry_run) = unescape(&escaped);
            found.nodes.sort_by(|a, b| (&a.host, a.pid).cmp(&(&b.host, b.pid)));
            Listing { name, dry_run, rates: pairs(&found.spec()), nodes: found.nodes }
        };
        Ok(self.limiters(self.time()?)?.into_iter().map(listing).collect())
    }

    fn subjects(&self, _: &Listing) -> Result<Subjects, Error> {
        Ok(Box::new(Digest::of))
    }

    fn shares_subjects(&self) -> bool {
        true
    }

    fn read(&self, limiter: &Listing, targets: &[Target]) -> Result<Vec<Vec<Reading>>, Error> {
        let name = escape(&limiter.name, limiter.dry_run);
        let reading = |digest, (spec, report): (CounterSpec, Report)| {
            let (mut own, mut limit) = (None, None);
            // Most of a client's routes are unused, and are not worth two more round trips.
            if digest == targets[0].subject || report.usage.count | report.usage.extra != 0 {
                own = self.own(&name, &spec, digest, &report)?;
                limit = self.recorded_limit(&name, &spec, digest, &report)?;
            }
            let CounterSpec { rate, algorithm, period } = spec;
            Ok(Reading { rate, algorithm, period, usage: report.usage, own, limit })
        };
        let read = |(target, reports): (&Target, Vec<_>)| {
            reports.into_iter().map(|report| reading(target.subject, report)).collect()
        };
        targets.iter().zip(self.change(&name, targets, Change::Read)?).map(read).collect()
    }

    fn reset(&self, limiter: &Listing, targets: &[Target]) -> Result<(), Error> {
        let (name, mut notices) = (escape(&limiter.name, limiter.dry_run), Vec::new());
        for (target, reports) in targets.iter().zip(self.change(&name, targets, Change::Reset)?) {
            notices.extend(reports.into_iter().map(|(spec, Report { usage, .. })| Notice {
                news: News::Reset,
                counter: spec.counter(&name),
                digest: target.subject,
                usage,
                own: None,
            }));
        }
        for post in notices.chunks(NOTICES_PER_POST) {
            self.call(&Call::Post(post.to_vec()))?;
        }
        Ok(())
    }

    fn carry_out(
        &self,
        limiter: &Listing,
        orders: Vec<Order>,
        now: Micros,
    ) -> Result<Vec<Control>, Error> {
        let mut outcomes = Vec::new();
        for some in orders.chunks(ORDERS_PER_CALL) {
            outcomes.extend(self.call_about_controls(limiter, some.to_vec(), None, now)?.outcomes);
        }
        let outcome = |(order, outcome): (Order, Result<_, String>)| match outcome {
            Err(damage) if order.action == Action::Look => {
                warn(&damage);
                Ok(Control { ends: 0, ..order.control })
            }
            outcome => outcome.map_err(Error::Store),
        };
        orders.into_iter().zip(outcomes).map(outcome).collect()
    }

    fn controls(&self, limiter: &Listing) -> Result<Vec<Control>, Error> {
        let (mut controls, now) = (BTreeMap::new(), self.time()?);
        let mut report = ControlReport { has_more: true, ..ControlReport::default() };
        while report.has_more {
            report = self.call_about_controls(limiter, Vec::new(), Some(report.cursor), now)?;
            let whole = report.changes.drain(..).filter_map(|it| it.map_err(|it| warn(&it)).ok());
            controls.extend(whole.map(|it| ((it.subject, it.effect.kind()), it)));
        }
        Ok(controls.into_values().collect())
    }

    fn tallies(&self, minutes_before: u64) -> Result<Vec<Tallied>, Error> {
        let (mut tallies, now) = (Vec::new(), self.time()?);
        let read = |minute| {
            let request = Request::command(redis::cmd("HGETALL").arg(names::tallies_key(minute)));
            (minute, self.client.send(names::slot(CONTROL), request, Instant::now() + self.timeout))
        };
        let minutes = (now / MINUTE).saturating_sub(minutes_before)..=now / MINUTE;
        for (minute, reply) in minutes.map(read).collect::<Vec<_>>() {
            let reports: Vec<(Vec<u8>, Vec<u8>)> = parse(block_on(reply)?, "a read")?;
            tallies.extend(reports.iter().filter_map(|(field, report)| {
                let (name, dry_run) = unescape(str::from_utf8(field).ok()?.split_once(' ')?.1);
                Some(Tallied { name, dry_run, now, counts: unpack_counts(report, minute) })
            }));
        }
        Ok(tallies)
    }

    fn log(&self) -> Result<Vec<String>, Error> {
        type Entries = Vec<(String, Vec<Vec<u8>>)>;
        let mut read = redis::cmd("XREAD");
        read.arg("STREAMS").arg(store_key("log")).arg("0-0");
        let streams: Option<Vec<redis::Value>> = self.command(CONTROL, &read)?;
        let mut lines = Vec::new();
        for stream in streams.into_iter().flatten() {
            let (_, entries): (String, Vec<redis::Value>) = parse(stream, "the log")?;
            let entries: Entries =
                entries.into_iter().map(|it| parse(it, "the log")).collect::<Result<_, _>>()?;
            let values = entries.iter().filter_map(|(_, fields)| fields.last());
            lines.extend(values.map(|line| String::from_utf8_lossy(line).into_owned()));
        }
        Ok(lines)
    }

    fn append_to_log(&self, line: &str) -> Result<(), Error> {
        let (mut keys, mut args) = (Args::default(), Args::default());
        keys.bytes(store_key("log").as_bytes());
        args.bytes(LOG_ENTRIES.to_string().as_bytes()).bytes(line.as_bytes());
        let request =
            Request::script(&Script::new(include_str!("lua/log.lua").into()), &keys, &args);
        Ok(self
            .client
            .call(names::slot(CONTROL), request, Instant::now() + self.timeout)
            .map(drop)?)
    }
}
