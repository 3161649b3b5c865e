//! A group of tags that are up or down together. One server is one shard, and on a Cluster each tag
//! is.
//!
//! A shard's batches go in *lanes*, each with a sequence of its own, so that several can be out at
//! once. A tag is in one batch at a time, which keeps each key's updates in order.

use std::sync::Arc;

use super::backlog::{Backlog, Priority, QueuedSlot, Round, Update};
use super::channel::Channel;
use super::config::Config;
use super::ledger::{Delay, RestoreSource};
use super::member::Members;
use super::messages::{
    Batch, Call, CounterSpec, Label, LedgerId, Report, SEQUENCE_MEMORY, Section,
};
use super::pace::Pace;
use super::traffic::{Context, UPDATES_PER_CALL};
use crate::base::bits::ones;
use crate::base::clock::{MILLISECOND, Micros};
use crate::base::digest::TAGS;
use crate::local::rate_table::RateTable;

/// The store does nothing else while it applies a batch, so they are kept short.
const UPDATES_PER_BATCH: usize = 256;
const MAX_LANES: usize = 16;

/// A batch that the store has not confirmed. It is sent again, under the same number, until it is.
struct PendingBatch {
    /// Those of one table are together.
    updates: Vec<Update>,
    /// The limiter's name and the table, for each of those tables. A limiter may close while the
    /// batch is in flight.
    tables: Vec<(Arc<str>, Arc<RateTable>)>,
    tags: u64,
    label: Label,
    /// Whether another process sent it. The store is then only asked whether it has applied it.
    is_inherited: bool,
    /// A flush that began after this round waits for it.
    oldest: Round,
    built_at: Micros,
    /// When an attempt that may have been applied was first sent.
    in_doubt_since: Option<Micros>,
}

#[derive(Default)]
struct Lane {
    channel: Channel,
    pending: Option<PendingBatch>,
    sequence: u64,
    /// How many of its series have been fenced.
    fenced: u32,
}

pub(super) struct Shard {
    /// Its syncer's number.
    syncer: u32,
    tags: u64,
    config: Config,
    lanes: Vec<Lane>,
    /// How many batches may be out, and the shortest round trip lately.
    window: usize,
    round_trip: Micros,
    /// Send a batch even if it is empty.
    probes: bool,
    epoch: Option<u64>,
    is_down: bool,
    recovered_at: Option<Micros>,
    /// What to look through for counts that the store has lost, and the next slot of the last.
    restoring: (Vec<(LedgerId, RestoreSource)>, usize),
    /// Until this round is confirmed, the store knows less than the node.
    distrusted_until: Round,
}

impl Shard {
    pub(super) fn new(syncer: u32, tags: u64, config: Config) -> Self {
        Self {
            syncer,
            tags,
            config,
            lanes: vec![Lane::default()],
            window: 1,
            round_trip: Micros::MAX,
            probes: false,
            epoch: None,
            is_down: false,
            recovered_at: None,
            restoring: (Vec::new(), 0),
            distrusted_until: 0,
        }
    }

    pub(super) fn tags(&self) -> u64 {
        self.tags
    }

    /// `None` for a lane that it no longer has.
    pub(super) fn channel(&mut self, lane: usize) -> Option<&mut Channel> {
        self.lanes.get_mut(lane).map(|lane| &mut lane.channel)
    }

    pub(super) fn channels(&self) -> impl Iterator<Item = &Channel> {
        self.lanes.iter().map(|lane| &lane.channel)
    }

    pub(super) fn channels_mut(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.lanes.iter_mut().map(|lane| &mut lane.channel)
    }

    pub(super) fn has_answered(&self) -> bool {
        self.channels().any(Channel::has_answered)
    }

    /// The longest run of failures among its lanes.
    pub(super) fn failures(&self) -> u32 {
        self.channels().map(Channel::failures).max().unwrap_or(0)
    }

    fn pending(&self) -> impl Iterator<Item = &PendingBatch> {
        self.lanes.iter().filter_map(|lane| lane.pending.as_ref())
    }

    /// The tags that a new batch could carry now.
    pub(super) fn free_tags(&self) -> u64 {
        let most = if self.is_down || self.failures() > 0 { 1 } else { self.window };
        let free = self.pending().fold(self.tags, |free, batch| free & !batch.tags);
        if self.pending().count() < most { free } else { 0 }
    }

    /// A probe is how an idle node learns of an outage, of its end, and of lost data.
    pub(super) fn probe(&mut self) {
        self.probes = true;
    }

    pub(super) fn set_down(&mut self, is_down: bool, now: Micros) {
        self.probes |= is_down && self.pending().next().is_none();
        if std::mem::replace(&mut self.is_down, is_down) && !is_down {
            self.recovered_at = Some(now);
        }
    }

    /// Whether the store has all that was queued here before this round.
    pub(super) fn has_flushed(&self, backlog: &Backlog, round: Round) -> bool {
        self.pending().all(|batch| batch.oldest >= round)
            && backlog.oldest_round(self.tags) >= round
    }

    fn delay(&self, now: Micros) -> Delay {
        let since_outage = self.recovered_at.map(|at| now - at + self.config.interval);
        let outage_after = if self.is_down { 0 } else { since_outage.unwrap_or(Micros::MAX) };
        let late_after = outage_after.min(2 * self.config.interval + self.config.timeout);
        Delay { late_after, outage_after }
    }

    /// Builds as many batches as are needed and the lanes allow. Returns whether that queued cost
    /// for another shard.
    pub(super) fn build(
        &mut self,
        members: &mut Members,
        pace: &mut Pace,
        rng: &mut fastrand::Rng,
        cx: &mut Context,
    ) -> bool {
        // Sending a batch again after the store has forgotten its number could count it twice.
        let is_forgotten = |since: Micros| cx.now - since > SEQUENCE_MEMORY / 2;
        for number in 0..self.lanes.len() {
            let Lane { channel, pending, .. } = &self.lanes[number];
            let in_doubt_since = pending.as_ref().and_then(|batch| batch.in_doubt_since);
            if channel.is_ready(cx.now) && in_doubt_since.is_some_and(is_forgotten) {
                self.give_up(number, members);
            }
        }
        let mut has_strays = false;
        while let free @ 1.. = self.free_tags()
            && let Some(number) = self.free_lane(cx.now)
        {
            let mut builder = BatchBuilder {
                updates: Vec::with_capacity(cx.backlog.len(free).min(UPDATES_PER_BATCH)),
                free,
                tags: 0,
                oldest: Round::MAX,
                delay: self.delay(cx.now),
            };
            self.fill(&mut builder, members, pace, rng, cx);
            let BatchBuilder { mut updates, oldest, .. } = builder;
            // A slot can have gone to a key of another tag since it was queued.
            let is_stray = |update: &mut Update| free >> update.entry.digest.tag() & 1 == 0;
            let strays: Vec<_> = updates.extract_if(.., is_stray).collect();
            has_strays |= !strays.is_empty();
            for stray in strays {
                cx.backlog.push_update(stray, oldest.min(cx.backlog.round() - 1));
            }
            let label = self.next_label(number, cx.traffic.name);
            let updates = claim(updates, label, members, cx);
            if updates.is_empty() && !(self.probes && self.pending().next().is_none()) {
                break;
            }
            cx.traffic.share.spend_within_debt(UPDATES_PER_CALL);
            let lane = &mut self.lanes[number];
            lane.pending = Some(PendingBatch::new(updates, label, oldest, members, cx.now));
            (lane.sequence, self.probes) = (lane.sequence + 1, false);
        }
        has_strays
    }

    fn next_label(&self, lane: usize, node: u64) -> Label {
        let Lane { sequence, fenced, .. } = self.lanes[lane];
        let parts = [node, self.syncer.into(), lane as u64, fenced.into()].map(u64::to_le_bytes);
        Label {
            series: rapidhash::v3::rapidhash_v3(parts.as_flattened()) % Label::SERIES,
            shard: self.tags.is_power_of_two().then(|| self.tags.ilog2() as usize),
            sequence: sequence + 1,
        }
    }

    /// Takes over a batch that another process sent `age` ago, and got no answer to.
    pub(super) fn inherit(
        &mut self,
        updates: Vec<Update>,
        label: Label,
        members: &Members,
        age: Micros,
        now: Micros,
    ) {
        let in_doubt_since = Some(now.saturating_sub(age));
        let pending = PendingBatch {
            is_inherited: true,
            in_doubt_since,
            ..PendingBatch::new(updates, label, 0, members, now)
        };
        match self.lanes.iter_mut().find(|lane| lane.pending.is_none()) {
            Some(lane) => lane.pending = Some(pending),
            None => self.lanes.push(Lane { pending: Some(pending), ..Lane::default() }),
        }
    }

    /// The series of a lane's batch has been ended, with this as the last number that was applied.
    pub(super) fn note_fence(
        &mut self,
        lane: usize,
        last: u64,
        backlog: &mut Backlog,
        members: &mut Members,
    ) {
        let Some(batch) = self.lanes[lane].pending.take() else { return };
        if !batch.is_inherited {
            self.lanes[lane].fenced += 1;
            self.probes = true;
        }
        if last < batch.label.sequence {
            return batch.put_back(backlog, members);
        }
        for update in &batch.updates {
            if let Some(ledger) = members.ledger(update.ledger) {
                ledger.unwrap(update, Some(batch.label));
            }
        }
    }

    /// A lane that has failed comes first, since only an answer there ends its trouble.
    fn free_lane(&mut self, now: Micros) -> Option<usize> {
        let free = self.lanes.iter().enumerate().filter(|(_, lane)| lane.pending.is_none());
        let Some((number, lane)) = free.min_by_key(|(_, lane)| lane.channel.failures() == 0) else {
            self.lanes.push(Lane::default());
            return Some(self.lanes.len() - 1);
        };
        lane.channel.is_ready(now).then_some(number)
    }

    /// Fills a batch. What is due goes whatever the budget. With nothing due, `pace` says what may
    /// be sent early.
    fn fill(
        &self,
        builder: &mut BatchBuilder,
        members: &mut Members,
        pace: &mut Pace,
        rng: &mut fastrand::Rng,
        cx: &mut Context,
    ) {
        let (is_due, is_hot) = (
            cx.backlog.oldest_round(builder.free) < cx.backlog.round(),
            cx.backlog.has_hot_key(builder.free),
        );
        if is_due {
            builder.take(&[Priority::NearLimit], self.most_tags(cx.backlog), rng, members, cx);
        }
        if builder.updates.is_empty()
            && let Some(early) = pace.allows(cx.backlog, builder.free, self.config.sends_early)
        {
            builder.take(early, self.most_tags(cx.backlog), rng, members, cx);
            if !builder.updates.is_empty() {
                pace.spend_early_batch(builder.updates.len(), is_hot);
            }
        }
    }

    /// Where there is enough for several batches, each leaves tags for the others.
    fn most_tags(&self, backlog: &Backlog) -> usize {
        TAGS / backlog.len(self.tags).div_ceil(UPDATES_PER_BATCH).clamp(1, self.window)
    }

    /// The attempts to make now, each with its lane.
    pub(super) fn poll(&mut self, now: Micros, mut send: impl FnMut(usize, u64, Call)) {
        let late_after = self.delay(now).late_after;
        for (number, lane) in self.lanes.iter_mut().enumerate() {
            let Some(pending) = lane.pending.as_ref().filter(|_| lane.channel.is_ready(now)) else {
                continue;
            };
            let call = match pending.is_inherited || pending.is_overtaken() {
                true => Call::Fence(pending.label),
                false => Call::Batch(Batch {
                    label: pending.label,
                    follows_store: self.config.follows_store,
                    sections: pending.sections(self.is_down || now - pending.built_at > late_after),
                }),
            };
            send(number, lane.channel.send(now), call);
        }
    }

    pub(super) fn note_doubt(&mut self, lane: usize, sent_at: Micros) {
        if let Some(batch) = &mut self.lanes[lane].pending {
            batch.in_doubt_since.get_or_insert(sent_at);
        }
    }

    fn give_up(&mut self, lane: usize, members: &mut Members) {
        let Some(batch) = self.lanes[lane].pending.take() else { return };
        for update in &batch.updates {
            if let Some(ledger) = members.ledger(update.ledger) {
                ledger.lose(update, batch.label);
            }
        }
        self.probes = true;
    }

    /// The store is sharded, and has refused this lane's batch. From now on this shard has only its
    /// first tag. Its batches go back to the backlog, unless one may have been applied before the
    /// store was sharded.
    pub(super) fn narrow(&mut self, refused: usize, backlog: &mut Backlog, members: &mut Members) {
        for number in 0..self.lanes.len() {
            let Some(batch) = self.lanes[number].pending.as_ref().filter(|it| !it.is_inherited)
            else {
                continue;
            };
            if self.epoch.is_some() && (number != refused || batch.in_doubt_since.is_some()) {
                self.give_up(number, members);
            } else if let Some(batch) = self.lanes[number].pending.take() {
                batch.put_back(backlog, members);
            }
            self.lanes[number].channel.abandon();
        }
        (self.tags, self.window, self.probes) = (1, 1, true);
    }

    pub(super) fn epoch(&self) -> Option<u64> {
        self.epoch
    }

    /// Returns whether the store has lost its data.
    pub(super) fn note_epoch(&mut self, epoch: u64) -> bool {
        self.epoch.replace(epoch).is_some_and(|known| known != epoch)
    }

    /// Adjusts how many batches may be in flight: more while that leaves the round trip as it was,
    /// and fewer once they queue in the store.
    pub(super) fn note_round_trip(&mut self, time: Micros, backlog: &Backlog) {
        // With one batch out, a long round trip may mean that the store has moved.
        let drift = if self.window == 1 { self.round_trip / 64 + 1 } else { 0 };
        self.round_trip = self.round_trip.saturating_add(drift).min(time);
        if time > 2 * self.round_trip + 2 * MILLISECOND {
            self.window = (self.window - 1).max(1);
        } else if backlog.len(self.tags) >= UPDATES_PER_BATCH {
            self.window = (self.window + 1).min(MAX_LANES).min(self.tags.count_ones() as usize);
        }
    }

    pub(super) fn confirm(
        &mut self,
        lane: usize,
        reports: Vec<Result<Report, String>>,
        members: &mut Members,
        cx: &mut Context,
    ) {
        let is_trusted =
            self.restoring.0.is_empty() && self.has_flushed(cx.backlog, self.distrusted_until);
        let Some(batch) = self.lanes[lane].pending.take() else { return };
        for updates in batch.updates.chunk_by(|a, b| a.ledger == b.ledger) {
            if let Some(ledger) = members.ledger(updates[0].ledger) {
                ledger.prefetch(updates.iter().filter_map(Update::slot));
            }
        }
        for (update, report) in batch.updates.iter().zip(reports) {
            let Some(ledger) = members.ledger(update.ledger) else { continue };
            match report {
                Ok(report) => {
                    ledger.unwrap(update, Some(batch.label));
                    ledger.confirm(update, &report, is_trusted, cx);
                }
                Err(cause) => {
                    ledger.lose(update, batch.label);
                    let error = format!("the store refused a counter: {cause}");
                    members.record_error([update.ledger.member], &error, cx.now);
                }
            }
        }
    }

    /// The keys that the node has checked go first. The ledgers must be in order.
    pub(super) fn begin_restoring(&mut self, ledgers: &[LedgerId]) {
        let all = [RestoreSource::Heard, RestoreSource::Checked].into_iter();
        self.restoring.0.retain(|(id, _)| ledgers.binary_search(id).is_err());
        self.restoring.0.extend(all.flat_map(|it| ledgers.iter().map(move |id| (*id, it))));
        self.restoring.1 = 0;
    }

    pub(super) fn is_restoring(&self) -> bool {
        !self.restoring.0.is_empty()
    }

    /// Looks through some slots for counts that the store has lost.
    pub(super) fn restore_some(&mut self, members: &mut Members, cx: &mut Context) {
        let (left, first) = &mut self.restoring;
        while let Some(&(id, keys)) = left.last().filter(|_| cx.slots_left > 0 && !self.is_down) {
            if let Some(ledger) = members.ledger(id) {
                let slots = ledger.slots_of(keys);
                let wanted = *first..slots.min(*first + cx.slots_left);
                *first = ledger.restore(keys, wanted.clone(), self.tags, cx);
                cx.slots_left -= *first - wanted.start;
                self.distrusted_until = cx.backlog.round();
                if *first < slots {
                    return;
                }
            }
            left.pop();
            *first = 0;
        }
    }
}

/// Returns the updates that may go in the batch with this label. A take can be two, which go
/// together.
fn claim(
    updates: Vec<Update>,
    label: Label,
    members: &mut Members,
    cx: &mut Context,
) -> Vec<Update> {
    if updates.iter().all(|update| update.cell.is_none()) {
        return updates;
    }
    let mut claimed = Vec::with_capacity(updates.len());
    for alike in updates.chunk_by(|a, b| (a.ledger, a.cell) == (b.ledger, b.cell)) {
        if members.ledger(alike[0].ledger).is_some_and(|ledger| ledger.claim(alike, label, cx)) {
            claimed.extend_from_slice(alike);
        }
    }
    claimed
}

impl PendingBatch {
    fn new(
        mut updates: Vec<Update>,
        label: Label,
        oldest: Round,
        members: &Members,
        now: Micros,
    ) -> Self {
        updates.sort_by_key(|update| update.ledger);
        let table = |updates: &[Update]| {
            let LedgerId { member, table } = updates[0].ledger;
            let member = members.get(member)?;
            Some((member.name().clone(), member.ledgers()[usize::from(table)].table().clone()))
        };
        Self {
            tables: updates.chunk_by(|a, b| a.ledger == b.ledger).filter_map(table).collect(),
            tags: updates.iter().fold(0, |tags, update| tags | 1 << update.entry.digest.tag()),
            oldest: if updates.is_empty() { Round::MAX } else { oldest },
            updates,
            label,
            is_inherited: false,
            built_at: now,
            in_doubt_since: None,
        }
    }

    /// Whether another leader has settled any of this batch's cells. That leader's fence may have
    /// expired since.
    fn is_overtaken(&self) -> bool {
        let by_table = self.updates.chunk_by(|a, b| a.ledger == b.ledger).zip(&self.tables);
        let mut journals = by_table.filter_map(|(updates, (_, it))| Some((updates, it.journal()?)));
        journals.any(|(updates, journal)| {
            updates.iter().filter_map(|it| it.cell).any(|cell| !journal.is_in(cell, self.label))
        })
    }

    /// Returns the updates to the backlog. The store must not have applied the batch, and never
    /// will.
    fn put_back(self, backlog: &mut Backlog, members: &mut Members) {
        for update in &self.updates {
            if let Some(ledger) = members.ledger(update.ledger) {
                ledger.unclaim(update, self.label);
            }
        }
        backlog.put_back(self.updates);
    }

    fn sections(&self, is_late: bool) -> Vec<Section> {
        let section =
            |(updates, (name, table)): (&[Update], &(Arc<str>, Arc<RateTable>))| Section {
                name: name.clone(),
                spec: CounterSpec::of(table),
                now: table.clock.unix(table.clock.now()),
                stepped_back: table.clock.stepped_back(),
                entries: updates
                    .iter()
                    .map(|it| it.entry.late(is_late && table.is_bucket()))
                    .collect(),
            };
        self.updates.chunk_by(|a, b| a.ledger == b.ledger).zip(&self.tables).map(section).collect()
    }
}

/// A batch that is being put together.
struct BatchBuilder {
    updates: Vec<Update>,
    /// The tags that it may take from, and those that it has.
    free: u64,
    tags: u64,
    oldest: Round,
    delay: Delay,
}

impl BatchBuilder {
    /// Takes adjustments, then the early sends of these priorities, then what is due. Each starts
    /// at a random tag, so that no tag starves when the store cannot take everything.
    fn take(
        &mut self,
        early: &[Priority],
        most_tags: usize,
        rng: &mut fastrand::Rng,
        members: &mut Members,
        cx: &mut Context,
    ) {
        let first = rng.usize(..TAGS);
        self.tags = 0;
        for &priority in [Priority::Adjustment].iter().chain(early).chain(&[Priority::Regular]) {
            let most = UPDATES_PER_BATCH / if early.contains(&priority) { 2 } else { 1 };
            let tags = (cx.backlog.tags_with(priority) & self.free).rotate_right(first as u32);
            for tag in ones(tags).map(|place| (place + first) % TAGS) {
                let has_room =
                    self.tags >> tag & 1 == 1 || (self.tags.count_ones() as usize) < most_tags;
                if has_room && self.updates.len() < most {
                    self.take_from(tag, priority, most, members, cx);
                }
            }
        }
    }

    fn take_from(
        &mut self,
        tag: usize,
        priority: Priority,
        most: usize,
        members: &mut Members,
        cx: &mut Context,
    ) {
        let (before, oldest) = (self.updates.len(), cx.backlog.oldest_round(1 << tag));
        if priority == Priority::Regular
            && let Some((id, slots)) = cx.backlog.upcoming(tag)
            && let Some(ledger) = members.ledger(id)
        {
            ledger.prefetch(slots.take(most - before));
        }
        while self.updates.len() < most
            || self.updates.last().is_some_and(|last| {
                priority == Priority::Adjustment && cx.backlog.continues(tag, last)
            })
        {
            if priority == Priority::Adjustment {
                let Some(update) = cx.backlog.pop_adjustment(tag) else { break };
                if members.get(update.ledger.member).is_some() {
                    self.updates.push(update);
                }
                continue;
            }
            let Some(QueuedSlot { ledger, index }) = cx.backlog.pop_slot(tag, priority) else {
                break;
            };
            if let Some(ledger) = members.ledger(ledger) {
                ledger.take(index as usize, priority, self.delay, cx.now, &mut self.updates);
            }
        }
        if self.updates.len() > before {
            (self.tags, self.oldest) = (self.tags | 1 << tag, self.oldest.min(oldest));
        }
    }
}
