//! Write-behind for the limiters that share a [`Config`]. A batch carries keys of any of them, and
//! they are in an outage together.
//!
//! A *round* collects the dirty slots of the active limiters, and makes their cost due. An idle
//! limiter is never visited: its next check wakes the node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use super::backlog::{Backlog, Priority, Round};
use super::channel::Channel;
use super::config::Config;
use super::health::Health;
use super::host_state::HostState;
use super::ledger::{FlushScope, InDoubt, Ledger};
use super::member::Members;
use super::messages::{Call, Label, MemberId, Report};
use super::pace::Pace;
use super::shard::Shard;
use super::traffic::{Context, PAUSE, Traffic};
use crate::base::clock::Micros;
use crate::base::digest::{Digest, TAGS};
use crate::local::signals::ALL_TAGS;

/// Above light load, a node visits a limiter for this many rounds with no work. That costs less
/// than being woken by its checks.
const CALM_ROUNDS: u8 = 6;

/// The store's reply to the batch that one lane of one shard sent.
pub(super) struct BatchReply {
    pub shard: usize,
    pub lane: usize,
    pub epoch: u64,
    pub reports: Vec<Result<Report, String>>,
    pub sent_at: Micros,
}

pub(super) struct Syncer {
    number: u32,
    config: Config,
    members: BTreeSet<MemberId>,
    /// The limiters that the next round visits, each with how many more rounds may find no work
    /// there.
    active: BTreeMap<MemberId, u8>,
    /// The limiters whose checks will not wake the node for an urgent key, so that each poll must
    /// look.
    unarmed: BTreeSet<MemberId>,
    last_urgent: Micros,
    /// The limiters with a pass under way, and whether those passes are a round's.
    collecting: BTreeSet<MemberId>,
    is_in_round: bool,
    /// The closing limiters that are sending their waiting cost in turns.
    closing: BTreeSet<MemberId>,
    /// The round at the last maintenance. What was due then should have been sent by now.
    round_at_maintenance: Round,
    backlog: Backlog,
    shards: Vec<Shard>,
    pace: Pace,
    health: Health,
    last_synced: Option<Micros>,
    next_round_at: Option<Micros>,
    /// Whether a check has woken the node since the last round.
    is_woken: bool,
    probes_made: usize,
    rng: fastrand::Rng,
}

impl Syncer {
    pub(super) fn new(
        number: u32,
        config: Config,
        is_sharded: bool,
        down: u64,
        rng: fastrand::Rng,
    ) -> Self {
        let shards = match is_sharded {
            true => (0..TAGS).map(|tag| Shard::new(number, 1 << tag, config)).collect(),
            false => vec![Shard::new(number, ALL_TAGS, config)],
        };
        let mut this = Self {
            number,
            config,
            members: BTreeSet::new(),
            active: BTreeMap::new(),
            unarmed: BTreeSet::new(),
            last_urgent: 0,
            collecting: BTreeSet::new(),
            is_in_round: false,
            closing: BTreeSet::new(),
            round_at_maintenance: 0,
            backlog: Backlog::new(),
            shards,
            pace: Pace::default(),
            health: Health::new(config, down),
            last_synced: None,
            next_round_at: None,
            is_woken: false,
            probes_made: 0,
            rng,
        };
        this.probe_next();
        this
    }

    pub(super) fn config(&self) -> Config {
        self.config
    }

    pub(super) fn members(&self) -> impl Iterator<Item = MemberId> {
        self.members.iter().copied()
    }

    pub(super) fn backlog(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    pub(super) fn down(&self) -> u64 {
        self.health.down()
    }

    pub(super) fn is_behind(&self) -> bool {
        self.health.is_behind()
    }

    pub(super) fn last_synced(&self) -> Option<Micros> {
        self.last_synced
    }

    /// Whether the syncer knows the store's epoch.
    pub(super) fn has_joined(&self) -> bool {
        self.shards[0].has_answered()
    }

    /// The longest run of failures among its shards.
    pub(super) fn failures(&self) -> u32 {
        self.shards.iter().map(Shard::failures).max().unwrap_or(0)
    }

    pub(super) fn channels(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.shards.iter_mut().flat_map(Shard::channels_mut)
    }

    pub(super) fn add(&mut self, id: MemberId, members: &mut Members, is_failing: bool) {
        self.members.insert(id);
        self.unarmed.insert(id);
        members.log_each([id], |member| {
            member.signals().set_down(self.health.down());
            member.signals().activity.arm();
            self.health.outage_line(member, is_failing || self.failures() > 0)
        });
    }

    /// Returns whether it has limiters left.
    pub(super) fn remove(&mut self, id: MemberId) -> bool {
        self.active.remove(&id);
        self.unarmed.remove(&id);
        self.collecting.remove(&id);
        self.closing.remove(&id);
        if self.members.remove(&id) {
            self.backlog.forget(|ledger| ledger.member == id);
        }
        !self.members.is_empty()
    }

    /// A check of this limiter has made a slot dirty.
    pub(super) fn activate(&mut self, id: MemberId) {
        self.active.insert(id, CALM_ROUNDS);
        self.is_woken = true;
    }

    /// A check of this limiter has found an urgent key.
    pub(super) fn note_urgent(&mut self, id: MemberId) {
        self.unarmed.insert(id);
    }

    /// Probes the store, and logs if the node is behind. It runs about once a second.
    pub(super) fn run_maintenance(&mut self, members: &mut Members, now: Micros) {
        self.probe_next();
        let round = std::mem::replace(&mut self.round_at_maintenance, self.backlog.round());
        let mut is_behind = self.backlog.oldest_round(!self.down()) < round && self.has_joined();
        for &id in &self.members {
            for ledger in members.ledgers(id) {
                is_behind |= ledger.take_has_lapsed_in_queue();
            }
        }
        if let Some(line) = self.health.set_behind(is_behind, self.backlog.len(ALL_TAGS), now) {
            members.log_each(self.members(), |_| Some(line.clone()));
        }
    }

    fn probe_next(&mut self) {
        let count = self.shards.len();
        self.shards[self.probes_made * 27 % count].probe();
        self.probes_made += 1;
    }

    pub(super) fn probe(&mut self, digest: Digest) {
        let count = self.shards.len();
        self.shards[digest.tag() % count].probe();
    }

    /// Runs the passes that a limiter's ledgers want, and sends what they find.
    pub(super) fn collect_from(&mut self, id: MemberId) {
        self.collecting.insert(id);
        self.active.insert(id, CALM_ROUNDS);
    }

    pub(super) fn is_active(&self, id: MemberId) -> bool {
        self.active.contains_key(&id)
    }

    /// Takes over the batches that other processes sent and got no answer to.
    pub(super) fn inherit(&mut self, in_doubt: Vec<InDoubt>, members: &Members, now: Micros) {
        let mut batches = BTreeMap::<Label, (Vec<_>, Micros)>::new();
        for InDoubt { update, label, age } in in_doubt {
            let (updates, youngest) = batches.entry(label).or_insert((Vec::new(), age));
            updates.push(update);
            *youngest = age.min(*youngest);
        }
        for (label, (updates, age)) in batches {
            let shard = label.shard.unwrap_or(0) % self.shards.len();
            self.shards[shard].inherit(updates, label, members, age, now);
        }
    }

    /// A limiter that another process has led must be restored if the store has lost its data
    /// since.
    pub(super) fn expect_epochs(
        &mut self,
        id: MemberId,
        host_state: &HostState,
        members: &mut Members,
    ) {
        let ledgers: Vec<_> = members.ledgers(id).iter().map(Ledger::id).collect();
        for (shard, theirs) in self.shards.iter_mut().zip(&host_state.epochs.0) {
            match (shard.epoch(), theirs.load(Relaxed)) {
                (_, 0) => {}
                (None, theirs) => _ = shard.note_epoch(theirs),
                (Some(own), theirs) if own != theirs => shard.begin_restoring(&ledgers),
                _ => {}
            }
        }
    }

    pub(super) fn publish_epochs(&self, host_state: &HostState) {
        // Until all is restored, whoever takes over must find the store's epoch changed.
        for (shard, word) in self.shards.iter().zip(&host_state.epochs.0) {
            if let Some(epoch) = shard.epoch().filter(|_| !shard.is_restoring()) {
                word.store(epoch, Relaxed);
            }
        }
    }

    pub(super) fn note_fence(
        &mut self,
        shard: usize,
        lane: usize,
        last: u64,
        members: &mut Members,
    ) {
        self.shards[shard].note_fence(lane, last, &mut self.backlog, members);
    }

    pub(super) fn begin_closing(&mut self, id: MemberId) {
        self.closing.insert(id);
    }

    pub(super) fn round(&self) -> Round {
        self.backlog.round()
    }

    /// Whether the store has all that was queued before this round.
    pub(super) fn has_flushed(&self, round: Round) -> bool {
        self.shards.iter().all(|shard| shard.has_flushed(&self.backlog, round))
    }

    pub(super) fn notice_pause(&mut self, due: Micros, now: Micros) {
        self.health.notice_pause(due, now);
    }

    /// Adds the attempts to make, each with its shard and lane, and returns when to poll again.
    /// There are `nodes` on the store. With `first_contact` its time is not known, so nothing can
    /// be sent.
    pub(super) fn poll(
        &mut self,
        members: &mut Members,
        traffic: &mut Traffic,
        nodes: u32,
        first_contact: Option<&Channel>,
        now: Micros,
        mut send: impl FnMut(usize, usize, u64, Call),
    ) -> Option<Micros> {
        self.pace.earn(now, nodes, self.config.interval);
        let share = f64::from(self.config.fleet_updates) / f64::from(nodes);
        traffic.share.earn(now, share, share);
        let (is_paced, mut has_more) =
            self.look_for_urgent_keys(members, traffic, first_contact.is_none(), now);
        let is_round_due = self.next_round_at.is_some_and(|at| now >= at);
        let is_prompt = self.is_woken && self.config.sends_early && self.pace.has_light_load();
        if !self.is_in_round {
            self.is_woken = false;
            if is_prompt || is_round_due {
                self.begin_round(members, now);
            }
        }
        self.collect(members, traffic, now);
        let verdict_at = self.judge_health(members, traffic, first_contact, now);
        let mut has_sent = false;
        if first_contact.is_none() {
            has_more |= self.build(members, traffic, now);
            for (number, shard) in self.shards.iter_mut().enumerate() {
                shard.poll(now, |lane, attempt, batch| {
                    send(number, lane, attempt, batch);
                    has_sent = true;
                });
            }
        }
        if self.active.is_empty() && !self.backlog.awaits_round() {
            self.next_round_at = None;
        } else if self.next_round_at.is_none() {
            // Nodes that get busy together must not flush together.
            self.next_round_at = Some(now + self.rng.u64(1..=self.config.interval));
        }
        let retries = self.shards.iter().flat_map(Shard::channels).filter_map(Channel::next_ready);
        [
            // One round can outlast the interval, and a time that has passed would wake nobody.
            self.next_round_at.map(|at| if at > now { at } else { now + PAUSE }),
            verdict_at,
            retries.filter(|ready| *ready > now).min(),
            // An urgent key that was left may have used up the budget.
            (is_paced || self.pace.is_low()).then(|| self.next_look(now)).flatten(),
            (has_more || !self.collecting.is_empty()).then_some(now + PAUSE),
            // A call sent just now may be the one that goes unanswered.
            has_sent.then_some(now + self.config.patience()),
        ]
        .into_iter()
        .flatten()
        .filter(|at| *at > now)
        .min()
    }

    /// Queues some bulk work, and starts batches. Returns whether it stopped only for want of time.
    fn build(&mut self, members: &mut Members, traffic: &mut Traffic, now: Micros) -> bool {
        let cx = &mut Context::new(&mut self.backlog, traffic, now);
        self.shards.iter_mut().for_each(|shard| shard.restore_some(members, cx));
        for id in &self.closing {
            members.ledgers(*id).iter_mut().for_each(|ledger| ledger.release_in_turn(cx));
        }
        let mut build = |shard: &mut Shard| shard.build(members, &mut self.pace, &mut self.rng, cx);
        while self.shards.iter_mut().fold(false, |again, shard| again | build(shard)) {}
        let (must_inherit, mut in_doubt) = (std::mem::take(&mut cx.must_inherit), Vec::new());
        for id in &must_inherit {
            in_doubt.extend(members.ledger(*id).map(|it| it.inherit(cx)).unwrap_or_default());
        }
        let has_more = cx.slots_left == 0 || !must_inherit.is_empty();
        self.inherit(in_doubt, members, now);
        has_more
    }

    /// Collects urgent keys, and has checks wake the node for more. While the budget is low or a
    /// shard is down such wake-ups would be in vain, so the node looks at a fixed pace until the
    /// urgent keys stop. Returns whether it is looking at that pace, and whether it left urgent
    /// keys for the next poll.
    fn look_for_urgent_keys(
        &mut self,
        members: &mut Members,
        traffic: &mut Traffic,
        knows_the_time: bool,
        now: Micros,
    ) -> (bool, bool) {
        let can_send = || self.shards.iter().any(|shard| shard.free_tags() != 0);
        if !(self.config.sends_early && knows_the_time && can_send()) {
            return (false, false);
        }
        let is_paced = self.pace.is_low() || self.health.down() != 0;
        let arms = !is_paced || !self.has_recent_urgent_key(now);
        let cx = &mut Context::new(&mut self.backlog, traffic, now);
        self.unarmed.retain(|id| {
            if let Some(member) = members.get(*id).filter(|_| arms) {
                member.signals().notify.arm();
            }
            for ledger in members.ledgers(*id) {
                if ledger.collect_urgent(cx) {
                    self.last_urgent = now;
                }
            }
            !arms || cx.slots_left == 0
        });
        (is_paced, cx.slots_left == 0)
    }

    fn has_recent_urgent_key(&self, now: Micros) -> bool {
        now < self.last_urgent + self.pace.between_looks()
    }

    /// When to look for urgent keys again, or to send those that wait for the budget.
    fn next_look(&self, now: Micros) -> Option<Micros> {
        if !self.config.sends_early {
            return None;
        }
        if self.has_recent_urgent_key(now) {
            return Some(now + self.pace.between_looks());
        }
        let early =
            self.backlog.tags_with(Priority::NearLimit) | self.backlog.tags_with(Priority::Urgent);
        let sendable = self.shards.iter().fold(0, |tags, shard| tags | shard.free_tags() & early);
        (sendable != 0)
            .then(|| now + self.pace.until_early_send(self.backlog.has_hot_key(sendable)))
    }

    fn begin_round(&mut self, members: &mut Members, now: Micros) {
        for &id in self.active.keys() {
            want_pass(members.ledgers(id));
            self.collecting.insert(id);
        }
        self.is_in_round = true;
        let due = self.next_round_at.filter(|at| *at <= now).unwrap_or(now);
        self.next_round_at = Some((due + self.config.interval).max(now + 1));
    }

    /// Goes on with the passes that are under way. What they find is due at once.
    fn collect(&mut self, members: &mut Members, traffic: &mut Traffic, now: Micros) {
        while self.is_in_round || !self.collecting.is_empty() {
            let cx = &mut Context::new(&mut self.backlog, traffic, now);
            self.collecting.retain(|id| {
                if cx.slots_left == 0 {
                    return true;
                }
                let ledgers = members.ledgers(*id).iter_mut();
                !ledgers.fold(true, |is_done, ledger| is_done & ledger.collect(cx))
            });
            self.backlog.end_round();
            if !self.collecting.is_empty() {
                return;
            } else if std::mem::take(&mut self.is_in_round) {
                self.end_round(members);
            }
        }
    }

    fn end_round(&mut self, members: &mut Members) {
        let mut is_busy = false;
        for (id, rounds_left) in &mut self.active {
            let ledgers = members.ledgers(*id).iter_mut();
            let has_work = ledgers.fold(false, |found, ledger| found | ledger.take_has_work());
            *rounds_left = if has_work { CALM_ROUNDS } else { *rounds_left - 1 };
            is_busy |= has_work;
        }
        if is_busy {
            self.pace.spend_round();
        }
        let has_light_load = self.pace.has_light_load();
        self.active.retain(|id, rounds_left| {
            let has_work = *rounds_left == CALM_ROUNDS;
            // A limiter goes idle only after a further round, in case a check missed the arming.
            if !has_work && (has_light_load || !is_busy) {
                *rounds_left = 1.min(*rounds_left);
            }
            let sends_at_once = has_work && has_light_load && self.config.sends_early;
            if let Some(member) = members.get(*id).filter(|_| *rounds_left == 1 || sends_at_once) {
                member.signals().activity.arm();
            }
            if sends_at_once {
                want_pass(members.ledgers(*id));
                self.collecting.insert(*id);
            }
            *rounds_left > 0
        });
    }

    fn judge_health(
        &mut self,
        members: &mut Members,
        traffic: &mut Traffic,
        first_contact: Option<&Channel>,
        now: Micros,
    ) -> Option<Micros> {
        let was_down = self.health.down();
        let verdict_at = self.health.judge(&mut self.shards, first_contact, now);
        let down = self.health.down();
        if down & !was_down != 0 {
            // The keys that have just been refused get their shares first.
            for &id in &self.members {
                want_pass(members.ledgers(id));
                self.collecting.insert(id);
            }
            self.collect(members, traffic, now);
        }
        if down != was_down {
            for member in self.members().filter_map(|id| members.get(id)) {
                member.signals().set_down(down);
            }
        }
        let is_failing =
            down != 0 && (self.failures() > 0 || first_contact.is_some_and(|it| it.failures() > 0));
        self.health.log_outage(members, self.members.iter().copied(), is_failing, now);
        verdict_at
    }

    pub(super) fn shard(&mut self, number: usize) -> &mut Shard {
        &mut self.shards[number]
    }

    /// Takes in the reply to a batch. Returns whether the store has lost its data.
    pub(super) fn confirm(
        &mut self,
        BatchReply { shard, lane, epoch, reports, sent_at }: BatchReply,
        members: &mut Members,
        traffic: &mut Traffic,
        now: Micros,
    ) -> bool {
        self.channels().for_each(|channel| channel.move_up(sent_at, now));
        self.last_synced = Some(now);
        self.shards[shard].note_round_trip(now - sent_at, &self.backlog);
        let has_lost_data = self.shards[shard].note_epoch(epoch);
        if has_lost_data {
            let ledgers =
                self.members().filter_map(|id| members.get(id)).flat_map(|it| it.ledgers());
            let ledgers: Vec<_> = ledgers.map(Ledger::id).collect();
            self.shards[shard].begin_restoring(&ledgers);
            // Its primary held other shards too.
            self.shards.iter_mut().filter(|it| it.has_answered()).for_each(Shard::probe);
            let line = "the store has lost its data; restoring the keys near their limit";
            members.log_each(self.members(), |_| Some(line.into()));
        }
        let cx = &mut Context::new(&mut self.backlog, traffic, now);
        self.shards[shard].confirm(lane, reports, members, cx);
        has_lost_data
    }

    /// The store is sharded and has refused this lane's batch, so from now on each tag is a shard.
    /// False if that was so already.
    pub(super) fn split(&mut self, lane: usize, members: &mut Members) -> bool {
        let is_whole = self.shards.len() == 1;
        if is_whole {
            self.shards[0].narrow(lane, &mut self.backlog, members);
            self.shards.extend((1..TAGS).map(|tag| Shard::new(self.number, 1 << tag, self.config)));
        }
        is_whole
    }
}

fn want_pass(ledgers: &mut [Ledger]) {
    for ledger in ledgers {
        ledger.want_pass(FlushScope::AsRoomAllows);
    }
}
