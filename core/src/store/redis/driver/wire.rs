//! The protocol's calls as Redis commands, and Redis's replies as the protocol's.

use redis::Value;

use super::control_packing::{pack_counts, pack_order, unpack_report};
use super::identity::{Identity, text};
use super::names::{self, CONTROL, Names, describe, kind, shard_key, store_key};
use super::packing::{
    judged_by, numbers, pack_notices, push_entry, push_numbers, unpack_notices, unpack_records,
    unpack_reports, usage,
};
use crate::base::bits::ones;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::error::Error;
use crate::limit::options::Algorithm;
use crate::local::tally::MINUTE;
use crate::store::redis::client::{Args, Fault, FaultKind, Request, Script};
use crate::store::redis::protocol::{
    Ask, AskAttempt, AskReply, BULK_PARTS, Batch, BatchEntry, Beat, CREDIT_RETURNS, Call, Change,
    ControlCall, CounterSpec, FENCE_MEMORY, LONGEST_READ, Label, MembershipReport, NodeCount,
    POSTS_PER_READ, Pages, Post, PostId, RateListing, Reply, SEQUENCE_MEMORY, Section,
};

pub(super) struct Wire {
    pub identity: Identity,
    batch: Script,
    ask: Script,
    beat: Script,
    post: Script,
    records: Script,
    turn: Script,
    fence: Script,
    controls: Script,
}

impl Wire {
    pub(super) fn new() -> Result<Self, Error> {
        const WRITES: &str = include_str!("lua/writes.lua");
        const FIELDS: &str = include_str!("lua/fields.lua");
        const ARITHMETIC: &str = include_str!("lua/arithmetic.lua");
        const CLOCK: &str = include_str!("lua/clock.lua");
        const COUNTERS: &str =
            concat!(include_str!("lua/counters.lua"), include_str!("lua/month.lua"));
        const POST: &str = include_str!("lua/post.lua");
        let post = [POST, "return post(KEYS[1], KEYS[2], ARGV[1], ARGV[2])"];
        let controls = [WRITES, FIELDS, POST, include_str!("lua/controls.lua")];
        let batch = [
            ARITHMETIC,
            WRITES,
            CLOCK,
            include_str!("lua/marks.lua"),
            include_str!("lua/batch.lua"),
            COUNTERS,
            include_str!("lua/changes.lua"),
        ];
        let ask = [
            ARITHMETIC,
            include_str!("lua/ask_quickly.lua"),
            WRITES,
            CLOCK,
            COUNTERS,
            FIELDS,
            include_str!("lua/ask.lua"),
        ];
        Ok(Self {
            identity: Identity::new()?,
            batch: Script::new(batch.concat()).failing_fast(),
            ask: Script::new(ask.concat()).atomic(),
            beat: Script::new([WRITES, FIELDS, include_str!("lua/beat.lua")].concat())
                .failing_fast(),
            post: Script::new(post.concat()).failing_fast(),
            controls: Script::new(controls.concat()).failing_fast(),
            fence: Script::new(include_str!("lua/fence.lua").into()).failing_fast(),
            turn: Script::new(include_str!("lua/turn.lua").into()).failing_fast(),
            records: Script::new(include_str!("lua/records.lua").into()).failing_fast(),
        })
    }

    fn id(&self) -> String {
        text(self.identity.current())
    }

    /// The request, and the hash slot that it goes to.
    pub(super) fn request(&self, call: &Call) -> (u16, Request) {
        let (mut keys, mut args) = (Args::default(), Args::default());
        let (tag, script) = match call {
            Call::Time { tag } => {
                return (names::slot(*tag), Request::command(&redis::cmd("TIME")));
            }
            Call::Read { after } => {
                let mut read = redis::cmd("XREAD");
                read.arg("COUNT").arg(POSTS_PER_READ).arg("BLOCK").arg(LONGEST_READ / MILLISECOND);
                read.arg("STREAMS")
                    .arg(store_key("news"))
                    .arg(format!("{}-{}", after.millisecond, after.number));
                return (names::slot(CONTROL), Request::command(&read));
            }
            Call::Beat(beat) => {
                self.write_beat(beat, &mut keys, &mut args);
                (CONTROL, &self.beat)
            }
            Call::Batch(batch) => {
                self.write_batch(batch, &mut keys, &mut args);
                (batch.label.shard.unwrap_or(CONTROL), &self.batch)
            }
            Call::Fence(label) => {
                keys.bytes(sequence_key(*label).as_bytes());
                args.int((FENCE_MEMORY / MILLISECOND) as i64);
                (label.shard.unwrap_or(CONTROL), &self.fence)
            }
            Call::Post(notices) => {
                keys.bytes(store_key("news").as_bytes()).bytes(store_key("last-post").as_bytes());
                args.bytes(self.id().as_bytes()).bytes(&pack_notices(notices));
                (CONTROL, &self.post)
            }
            Call::Records { name, spec, pages } => {
                let mut names = Names::new(name, spec);
                for (tag, is_used_up) in pages.iter() {
                    keys.bytes(names.page(tag, is_used_up));
                }
                args.bytes(pages.cursor.to_string().as_bytes())
                    .int(pages.records_per_call() as i64);
                (pages.tags.start, &self.records)
            }
            Call::Turn { used } => {
                keys.bytes(store_key("turns").as_bytes());
                args.int((used * BULK_PARTS).div_ceil(MILLISECOND) as i64);
                (CONTROL, &self.turn)
            }
            Call::Controls(call) => {
                self.write_controls(call, &mut keys, &mut args);
                (CONTROL, &self.controls)
            }
        };
        (names::slot(tag), Request::script(script, &keys, &args))
    }

    fn write_controls(&self, call: &ControlCall, keys: &mut Args, args: &mut Args) {
        let minutes = [call.now / MINUTE, (call.now / MINUTE).saturating_sub(1)];
        let keys_of_all =
            [names::controls_key(&call.name), store_key("news"), store_key("last-post")];
        for key in keys_of_all.into_iter().chain(minutes.map(names::tallies_key)) {
            keys.bytes(key.as_bytes());
        }
        let (mut header, after) = (Vec::new(), call.after.unwrap_or_default());
        push_numbers(
            &mut header,
            &[call.now, call.after.is_some().into(), after.era, after.number],
        );
        args.bytes(&header).bytes(self.id().as_bytes()).bytes(&pack_notices(&[call.notice()]));
        let (id, counts) = call.tallied.as_ref().map_or((0, &[][..]), |(id, counts)| (*id, counts));
        args.bytes(format!("{id:016x} {}", call.name).as_bytes());
        for minute in minutes {
            args.bytes(&pack_counts(counts.iter().filter(|count| count.minute == minute)));
        }
        for order in &call.orders {
            args.bytes(&pack_order(order));
        }
    }

    fn write_beat(&self, beat: &Beat, keys: &mut Args, args: &mut Args) {
        for key in ["nodes", "seats", "limiters", "last-post"] {
            keys.bytes(store_key(key).as_bytes());
        }
        let [now, lifetime, retention] =
            [beat.now, beat.lifetime, beat.retention].map(|it| it / MILLISECOND);
        let mut header = Vec::new();
        push_numbers(
            &mut header,
            &[
                beat.number,
                now,
                lifetime,
                retention,
                beat.leaving.into(),
                beat.registrations.len() as u64,
            ],
        );
        beat.dead_nodes.iter().for_each(|node| header.extend(text(*node).as_bytes()));
        let host = rustix::system::uname().nodename().to_string_lossy().replace(' ', "_");
        args.bytes(&header)
            .bytes(self.id().as_bytes())
            .bytes(format!("{} {host}", std::process::id()).as_bytes());
        let registration = |listing: &RateListing| {
            format!("{} {}", listing.retention() / MILLISECOND, describe(listing))
        };
        for (number, listing) in &beat.registrations {
            args.int(*number as i64)
                .bytes(listing.as_ref().map(registration).unwrap_or_default().as_bytes());
        }
        for listing in &beat.counts {
            args.bytes(describe(listing).as_bytes());
        }
    }

    fn write_batch(&self, batch: &Batch, keys: &mut Args, args: &mut Args) {
        let Label { series, shard, sequence } = batch.label;
        let tag = shard.unwrap_or(CONTROL);
        keys.bytes(sequence_key(batch.label).as_bytes());
        keys.bytes(shard_key(tag, "epoch").as_bytes());
        // The script never touches this key. It makes a sharded store refuse even an empty batch
        // that is meant for a single server.
        keys.bytes(shard_key(shard.unwrap_or(CONTROL + 1), "unused").as_bytes());
        let mut entries = batch.sections.iter().flat_map(|section| &section.entries);
        let writes = entries.any(|entry| entry.change.changes_count());
        let count: usize = batch.sections.iter().map(|section| section.entries.len()).sum();
        keys.reserve(count * 100);
        let mut packed = Vec::with_capacity(count * 100);
        push_numbers(
            &mut packed,
            &[sequence, writes.into(), SEQUENCE_MEMORY / MILLISECOND, batch.follows_store.into()],
        );
        args.bytes(&packed).bytes(format!("{series:x}-{sequence}").as_bytes());
        for Section { name, spec, now, stepped_back, entries } in &batch.sections {
            let mut names = Names::new(name, spec);
            let tags = entries.iter().fold(0_u64, |tags, entry| tags | 1 << entry.digest.tag());
            packed.clear();
            push_numbers(&mut packed, &[*now, *stepped_back]);
            push_numbers(&mut packed, &numbers_of(spec, batch.follows_store));
            let section_rate @ [_, burst, _, ends, _] = judged_by(spec, None, *now);
            push_numbers(&mut packed, &[burst, ends, tags.count_ones().into()]);
            for tag in ones(tags) {
                keys.bytes(names.page(tag, false)).bytes(names.page(tag, true));
            }
            for entry @ BatchEntry { digest, at, own, change } in entries {
                names.push_counters(keys, *digest, *at);
                if *change == Change::Reset {
                    names.push_credit(keys, *digest, *at);
                }
                match change {
                    Change::Reset | Change::Restore(_) => {
                        _ = keys.bytes(names.reset_tombstone(*digest))
                    }
                    Change::Refund(_) | Change::Offset(_) => _ = keys.bytes(names.unpaid(*digest)),
                    _ => {}
                }
                if own.is_some() {
                    keys.bytes(names.rate_note(*digest));
                }
                let earlier_tags = (tags & !(u64::MAX << digest.tag())).count_ones();
                push_entry(&mut packed, spec, section_rate, entry, earlier_tags as u8);
            }
            args.bytes(&packed);
        }
    }

    pub(super) fn reply(&self, call: &Call, reply: Value) -> Result<Reply, Fault> {
        Ok(match call {
            Call::Time { .. } => {
                let (seconds, micros): (u64, u64) = parse(reply, "TIME")?;
                Reply::Time(seconds.saturating_mul(SECOND).saturating_add(micros))
            }
            Call::Beat(_) => {
                let (since, before, after, nodes, last_post, node_counts): (
                    _,
                    _,
                    _,
                    _,
                    String,
                    Vec<u32>,
                ) = parse(reply, "a heartbeat")?;
                let node_counts = node_counts
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&[nodes, agreeing]| NodeCount { nodes, agreeing })
                    .collect();
                Reply::Beat(MembershipReport {
                    since,
                    versions: [before, after],
                    nodes,
                    last_post: id_of(last_post.as_bytes()),
                    node_counts,
                })
            }
            Call::Fence(_) => Reply::Fenced(parse(reply, "a fence")?),
            Call::Batch(_) if matches!(reply, Value::Int(_)) => {
                Reply::Fenced(parse(reply, "a batch")?)
            }
            Call::Batch(batch) => {
                let entries = batch.sections.iter().flat_map(|section| &section.entries);
                let Some([Value::BulkString(epoch), packed, causes @ ..]) = reply.as_sequence()
                else {
                    return Err(unexpected("a batch"));
                };
                let causes = causes.iter().map(|it| String::from_utf8_lossy(bytes(it)).into());
                let reports = unpack_reports(bytes(packed), entries, causes)
                    .ok_or_else(|| unexpected("a batch"))?;
                Reply::Batch { epoch: rapidhash::v3::rapidhash_v3(epoch), reports }
            }
            Call::Turn { .. } => {
                Reply::Turn(parse::<u32>(reply, "a booking of time")? as Micros * MILLISECOND)
            }
            Call::Post(_) => Reply::Posted,
            Call::Controls(call) => Reply::Controls(
                unpack_report(call, &reply).ok_or_else(|| unexpected("a call about controls"))?,
            ),
            Call::Read { .. } => Reply::Posts(self.posts(reply)?),
            Call::Records { name, spec, pages } => {
                let (records, read, cursor): (Vec<u8>, u8, _) = parse(reply, "a read of records")?;
                let notices = unpack_records(&records, spec.counter(name), spec).collect();
                let rest = Pages { read: pages.read + usize::from(read), cursor, ..pages.clone() };
                Reply::Records { notices, rest }
            }
        })
    }

    fn posts(&self, reply: Value) -> Result<Vec<Post>, Fault> {
        let own_id = self.id();
        let post = |post: &Value| {
            let [id, fields] = post.as_sequence()? else { return None };
            let (follows, notices) = match fields.as_sequence()? {
                [sender, _, _, follows] if bytes(sender) == own_id.as_bytes() => {
                    (bytes(follows), &[][..])
                }
                [_, notices, _, follows, ..] => (bytes(follows), bytes(notices)),
                _ => Default::default(),
            };
            Some(Post {
                id: id_of(bytes(id)),
                follows: id_of(follows),
                notices: unpack_notices(notices).collect(),
            })
        };
        let posts = || match reply.as_sequence()? {
            [] => Some(Vec::new()),
            [stream, ..] => stream.as_sequence()?.get(1)?.as_sequence()?.iter().map(post).collect(),
        };
        posts().ok_or_else(|| unexpected("XREAD"))
    }

    /// The request, and the hash slot that it goes to. `name` is the limiter's.
    pub(super) fn ask_request(
        &self,
        name: &str,
        follows_store: bool,
        AskAttempt { ask, caller, is_retry }: AskAttempt,
    ) -> (u16, Request) {
        let (mut keys, mut args, mut packed) =
            (Args::default(), Args::default(), Vec::with_capacity(256));
        let id = text(self.identity.of_ask(caller.number, caller.sequence));
        push_numbers(
            &mut packed,
            &[caller.sequence, is_retry.into(), ask.at, ask.cost, ask.charges.into()],
        );
        push_numbers(&mut packed, &[ask.switches.into(), follows_store.into(), ask.stepped_back]);
        for (number, (spec, own)) in ask.rates.iter().enumerate() {
            let mut names = Names::new(name, spec);
            if number == 0 {
                keys.bytes(names.caller(ask.digest.tag(), &id, caller.number));
            }
            names.push_counters(&mut keys, ask.digest, ask.at);
            if own.is_some() {
                keys.bytes(names.rate_note(ask.digest));
            }
            if ask.lease.is_some() {
                // Credit from the window before can still be on its way back.
                let start = spec.span(*own, ask.at).start;
                if spec.algorithm == Algorithm::SlidingWindow && ask.at < start + CREDIT_RETURNS {
                    names.push_credit(&mut keys, ask.digest, start.saturating_sub(1));
                }
                names.push_credit(&mut keys, ask.digest, ask.at);
            }
            push_numbers(&mut packed, &numbers_of(spec, follows_store));
            push_numbers(&mut packed, &judged_by(spec, *own, ask.at));
        }
        args.bytes(&packed);
        if let Some(lease) = ask.lease {
            packed.clear();
            let [keep, give_back, want, steps] =
                [lease.keep, lease.give_back, lease.want, lease.steps].map(u64::from);
            push_numbers(&mut packed, &[lease.number, keep, give_back, want, steps, lease.expires]);
            args.bytes(&packed).bytes(id.as_bytes());
        }
        (names::slot(ask.digest.tag()), Request::script(&self.ask, &keys, &args))
    }

    pub(super) fn answer(ask: &Ask, reply: Value) -> Result<AskReply, Fault> {
        let mut numbers = numbers(bytes(&reply));
        let mut answer = || {
            let verdict = numbers.next()?;
            Some(AskReply {
                fits: verdict == 1,
                fits_but_for_credit: verdict == 2,
                kept: numbers.next()? == 1,
                granted: numbers.next()? as u32,
                usages: ask.rates.iter().map(|_| usage(&mut numbers)).collect::<Option<_>>()?,
            })
        };
        answer().ok_or_else(|| unexpected("a check"))
    }
}

fn sequence_key(Label { series, shard, .. }: Label) -> String {
    shard_key(shard.unwrap_or(CONTROL), &format!("sequence:{series:014x}"))
}

/// Under a manual clock, real time says nothing of when a counter lapses, so it is kept longer.
fn numbers_of(spec: &CounterSpec, follows_store: bool) -> [u64; 4] {
    let least_slack: Micros = if follows_store { SECOND } else { 60 * SECOND };
    [
        kind(spec) as u64,
        spec.rate.as_stored(spec.algorithm).limit(),
        spec.rate.window,
        spec.slack(least_slack),
    ]
}

/// Empty for anything but a string.
fn bytes(value: &Value) -> &[u8] {
    if let Value::BulkString(bytes) = value { bytes } else { &[] }
}

fn id_of(text: &[u8]) -> PostId {
    let mut parts = str::from_utf8(text).unwrap_or_default().split('-');
    let [millisecond, number] =
        [(); 2].map(|()| parts.next().and_then(|it| it.parse().ok()).unwrap_or(0));
    PostId { millisecond, number }
}

pub(super) fn parse<T: redis::FromRedisValue>(reply: Value, request: &str) -> Result<T, Fault> {
    redis::from_redis_value(reply).map_err(|_| unexpected(request))
}

pub(super) fn unexpected(request: &str) -> Fault {
    let message = format!("Redis gave an unexpected reply to {request}");
    Fault { kind: FaultKind::MaybeApplied, message }
}
