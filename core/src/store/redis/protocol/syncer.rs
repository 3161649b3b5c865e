//! Write-behind for the limiters that share a [`Config`]. A batch carries keys of any of them, and
//! they are in an outage together.
//!
//! A round collects the marks of the limiters that are active, and makes them due. An idle limiter
//! is never visited: its next check wakes the node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use super::backlog::{Backlog, Priority, Round};
use super::board::Board;
use super::channel::Channel;
use super::config::Config;
use super::health::Health;
use super::ledger::{InDoubt, Ledger, Release};
use super::member::Members;
use super::messages::{Call, Label, MemberId, Report};
use super::pace::Pace;
use super::shard::Shard;
use super::traffic::{Context, PAUSE, Traffic};
use crate::base::clock::Micros;
use crate::base::digest::{Digest, TAGS};
use crate::local::signals::ALL_TAGS;

/// A busy node visits a limiter for this many calm rounds, which costs less than to be woken by it.
const CALM_ROUNDS: u8 = 6;

pub(super) struct Syncer {
    number: u32,
    config: Config,
    members: BTreeSet<MemberId>,
    /// Those that the next round visits, and how many more rounds may find nothing there.
    active: BTreeMap<MemberId, u8>,
    /// Those whose checks will not wake the node for an urgent key, so that each poll must look.
    unarmed: BTreeSet<MemberId>,
    last_urgent: Micros,
    /// Those with a pass under way, and whether that is a round's.
    collecting: BTreeSet<MemberId>,
    is_in_round: bool,
    /// Those that are sending their waiting cost in turns.
    closing: BTreeSet<MemberId>,
    /// The round when the chores were last done. What was due then should have gone by now.
    round_at_chores: Round,
    backlog: Backlog,
    shards: Vec<Shard>,
    pace: Pace,
    health: Health,
    last_synced: Option<Micros>,
    next_round_at: Option<Micros>,
    /// Whether a check has woken the node since the last round.
    is_woken: bool,
    probes_made: usize,
    dice: fastrand::Rng,
}

impl Syncer {
    pub(super) fn new(
        number: u32,
        config: Config,
        is_sharded: bool,
        down: u64,
        dice: fastrand::Rng,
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
            round_at_chores: 0,
            backlog: Backlog::new(),
            shards,
            pace: Pace::default(),
            health: Health::new(config, down),
            last_synced: None,
            next_round_at: None,
            is_woken: false,
            probes_made: 0,
            dice,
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

    /// Whether it knows the store's epoch.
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
        members.announce([id], |member| {
            member.signals().set_down(self.health.down());
            member.signals().activity.arm();
            self.health.opening_line(member, is_failing || self.failures() > 0)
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

    /// A check of this limiter has marked a key.
    pub(super) fn activate(&mut self, id: MemberId) {
        self.active.insert(id, CALM_ROUNDS);
        self.is_woken = true;
    }

    /// That key is urgent.
    pub(super) fn note_urgent(&mut self, id: MemberId) {
        self.unarmed.insert(id);
    }

    /// About once a second.
    pub(super) fn do_chores(&mut self, members: &mut Members, now: Micros) {
        self.probe_next();
        let round = std::mem::replace(&mut self.round_at_chores, self.backlog.round());
        let mut is_behind = self.backlog.oldest_round(!self.down()) < round && self.has_joined();
        for &id in &self.members {
            members
                .ledgers(id)
                .iter_mut()
                .for_each(|it| is_behind |= it.take_has_lapsed_in_queue());
        }
        if let Some(line) = self.health.set_behind(is_behind, self.backlog.len(ALL_TAGS), now) {
            members.announce(self.members(), |_| Some(line.clone()));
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

    /// Has the passes that a limiter's ledgers want made, and what they find sent.
    pub(super) fn collect_from(&mut self, id: MemberId) {
        self.collecting.insert(id);
        self.active.insert(id, CALM_ROUNDS);
    }

    pub(super) fn is_active(&self, id: MemberId) -> bool {
        self.active.contains_key(&id)
    }

    /// Takes on the batches that other processes sent and did not see the end of.
    pub(super) fn inherit(&mut self, in_doubt: Vec<InDoubt>, members: &Members, now: Micros) {
        let mut batches = BTreeMap::<Label, (Vec<_>, Micros)>::new();
        for InDoubt { update, label, age } in in_doubt {
            let (updates, youngest) = batches.entry(label).or_insert((Vec::new(), age));
            updates.push(update);
            *youngest = age.min(*youngest);
        }
        for (label, (updates, age)) in batches {
            let shard = label.shard.unwrap_or(0) % self.shards.len();
            self.shards[shard].inherit((updates, label), members, [age, now]);
        }
    }

    /// A limiter that another process has led must be restored if the store has lost its data since.
    pub(super) fn expect_epochs(&mut self, id: MemberId, board: &Board, members: &mut Members) {
        let ledgers: Vec<_> = members.ledgers(id).iter().map(Ledger::id).collect();
        for (shard, theirs) in self.shards.iter_mut().zip(&board.epochs.0) {
            match (shard.epoch(), theirs.load(Relaxed)) {
                (_, 0) => {}
                (None, theirs) => _ = shard.note_epoch(theirs),
                (Some(own), theirs) if own != theirs => shard.begin_restoring(&ledgers),
                _ => {}
            }
        }
    }

    pub(super) fn publish_epochs(&self, board: &Board) {
        // Until all is restored, whoever takes over must find the store's epoch changed.
        for (shard, word) in self.shards.iter().zip(&board.epochs.0) {
            if let Some(epoch) = shard.epoch().filter(|_| !shard.is_restoring()) {
                word.store(epoch, Relaxed);
            }
        }
    }

    pub(super) fn note_fence(
        &mut self,
        [shard, lane]: [usize; 2],
        last: u64,
        members: &mut Members,
    ) {
        self.shards[shard].note_fence((lane, last), &mut self.backlog, members);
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

    /// Adds the attempts to make, each with its shard and lane, and returns when to poll again. There
    /// are `nodes` on the store. With `first_contact` its time is not known, so nothing can be sent.
    pub(super) fn poll(
        &mut self,
        (members, traffic): (&mut Members, &mut Traffic),
        (nodes, first_contact): (u32, Option<&Channel>),
        now: Micros,
        mut send: impl FnMut([usize; 2], u64, Call),
    ) -> Option<Micros> {
        self.pace.earn(now, nodes, self.config.interval);
        let share = f64::from(self.config.fleet_updates) / f64::from(nodes);
        traffic.share.earn(now, share, share);
        let (is_paced, mut has_more) =
            self.look_for_urgent_keys((members, traffic), first_contact.is_none(), now);
        let is_round_due = self.next_round_at.is_some_and(|at| now >= at);
        let is_prompt = self.is_woken && self.config.flushes_early && self.pace.is_quiet();
        if !self.is_in_round {
            self.is_woken = false;
            if is_prompt || is_round_due {
                self.begin_round(members, now);
            }
        }
        self.collect(members, traffic, now);
        let verdict_at = self.judge_health((members, traffic), first_contact, now);
        let mut has_sent = false;
        if first_contact.is_none() {
            has_more |= self.build(members, traffic, now);
            for (number, shard) in self.shards.iter_mut().enumerate() {
                shard.poll(now, |lane, attempt, batch| {
                    send([number, lane], attempt, batch);
                    has_sent = true;
                });
            }
        }
        if self.active.is_empty() && !self.backlog.awaits_round() {
            self.next_round_at = None;
        } else if self.next_round_at.is_none() {
            // Nodes that get busy together must not flush together.
            self.next_round_at = Some(now + self.dice.u64(1..=self.config.interval));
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
        let mut build =
            |shard: &mut Shard| shard.build(members, (&mut self.pace, &mut self.dice), cx);
        while self.shards.iter_mut().fold(false, |again, shard| again | build(shard)) {}
        let (outrun, mut in_doubt) = (std::mem::take(&mut cx.outrun), Vec::new());
        for id in &outrun {
            in_doubt.extend(members.ledger(*id).map(|it| it.inherit(cx)).unwrap_or_default());
        }
        let has_more = cx.slots_left == 0 || !outrun.is_empty();
        self.inherit(in_doubt, members, now);
        has_more
    }

    /// Has checks wake the node for urgent keys, if that could be acted on. While the budget is low
    /// or a shard is out they would do so in vain, so it looks at a fixed pace until they are
    /// quiet. Returns whether it is in that state, and whether it left urgent keys for the next poll.
    fn look_for_urgent_keys(
        &mut self,
        (members, traffic): (&mut Members, &mut Traffic),
        knows_the_time: bool,
        now: Micros,
    ) -> (bool, bool) {
        let can_send = || self.shards.iter().any(|shard| shard.free_tags() != 0);
        if !(self.config.flushes_early && knows_the_time && can_send()) {
            return (false, false);
        }
        let is_paced = self.pace.is_low() || self.health.down() != 0;
        let arms = !is_paced || self.next_look(now).is_none();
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

    /// When to look for urgent keys again, unless there have been none for a while.
    fn next_look(&self, now: Micros) -> Option<Micros> {
        let pace = self.pace.between_looks();
        let hurried =
            self.backlog.tags_with(Priority::NearLimit) | self.backlog.tags_with(Priority::Urgent);
        let is_hurrying = || self.shards.iter().any(|shard| shard.free_tags() & hurried != 0);
        let is_busy = now < self.last_urgent + pace || hurried != 0 && is_hurrying();
        (is_busy && self.config.flushes_early).then_some(now + pace)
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
        let is_quiet = self.pace.is_quiet();
        self.active.retain(|id, rounds_left| {
            let has_work = *rounds_left == CALM_ROUNDS;
            // A limiter goes idle only after a further round, in case a check missed the arming.
            if !has_work && (is_quiet || !is_busy) {
                *rounds_left = 1.min(*rounds_left);
            }
            let sends_at_once = has_work && is_quiet && self.config.flushes_early;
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
        (members, traffic): (&mut Members, &mut Traffic),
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
        for member in self.members().take_while(|_| down != was_down).flat_map(|id| members.get(id))
        {
            member.signals().set_down(down);
        }
        let is_failing =
            down != 0 && (self.failures() > 0 || first_contact.is_some_and(|it| it.failures() > 0));
        self.health.tell(members, self.members.iter().copied(), is_failing, now);
        verdict_at
    }

    pub(super) fn shard(&mut self, number: usize) -> &mut Shard {
        &mut self.shards[number]
    }

    /// Takes in the reply to a batch. Returns whether the store has lost its data.
    pub(super) fn confirm(
        &mut self,
        ([shard, lane], epoch, reports): ([usize; 2], u64, Vec<Result<Report, String>>),
        (members, traffic): (&mut Members, &mut Traffic),
        (sent_at, now): (Micros, Micros),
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
            members.announce(self.members(), |_| Some(line.into()));
        }
        let cx = &mut Context::new(&mut self.backlog, traffic, now);
        self.shards[shard].confirm((lane, reports), members, cx);
        has_lost_data
    }

    /// The store keeps slots apart and has refused this lane's batch, so from now on each tag is a
    /// shard. False if each was already.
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
        ledger.want_pass(Release::AsRoomAllows);
    }
}
