//! Closing a limiter: sending its unsent cost or leaving that to the host's other processes, and
//! taking the limiter off its link.

use std::time::{Duration, Instant};

use super::link::{LinkMember, instant_of};
use super::participant::Participant;
use crate::base::clock::{Micros, micros, monotonic};
use crate::base::error::Error;
use crate::base::future::block_on;
use crate::base::thread::lock;
use crate::local::signals::ALL_TAGS;
use crate::store::lifecycle::{Closing, SHORTEST_WAIT};
use crate::store::redis::protocol::{Driver, Node};
use crate::store::stats::Stats;

/// How long a closing limiter waits for its log lines to be written.
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(100);
/// The same, when one of them is the only report of lost counts.
const LOSS_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// How often a closing participant looks at what the host's other processes have done.
const LOOK_EVERY: Duration = Duration::from_micros(500);

/// The result of sending a limiter's last counts.
pub(super) struct Drained {
    pub outcome: Result<(), Error>,
    pub stats: Stats,
    deadline: Micros,
    has_lost_cost: bool,
}

/// Sends a member's unsent cost. `None` if it led a host's limiter and another process has taken
/// over.
pub(super) fn drain(member: &LinkMember, started: Micros) -> Option<Drained> {
    let (verbs, LinkMember { link, handle, log, group }) = (member.verbs(true), member);
    let is_deposed = |node: &Node| group.is_some() && !node.still_leads(handle.id);
    // Limiters that are dropped one after another wait for a dead store once.
    let (answered_at, _) = verbs.0.inspect(|node| node.progress(handle.id));
    let still_holds = |end| started < end + SHORTEST_WAIT && answered_at <= Some(end);
    let given_up = lock(&link.given_up).clone().filter(|it| still_holds(it.end));
    let closing =
        Closing::new(given_up.map_or(started, |waited| waited.start), handle.config.timeout);
    let deadline = |node: &Node| {
        let (answered_at, keeps_failing) = node.progress(handle.id);
        if is_deposed(node) { 0 } else { closing.deadline(answered_at, keeps_failing) }
    };
    let outcome = block_on(verbs.drain(deadline));
    let mut stats = Stats::default();
    let (deadline, is_whole) = verbs.0.inspect(|node| {
        node.report(handle.id, &mut stats, monotonic());
        let is_whole = !node.is_sharded() || node.down() == ALL_TAGS;
        (!is_deposed(node)).then(|| (deadline(node), is_whole))
    })?;
    // The rest of a Cluster may still take the next limiter's counts.
    let has_given_up = outcome.is_err() && is_whole && monotonic() >= deadline;
    let has_answered = stats.last_sync_age.is_some_and(|age| micros(age) < monotonic() - started);
    if has_given_up || has_answered {
        *lock(&link.given_up) = has_given_up.then(|| closing.started()..monotonic());
    }
    // A drop or an exit cannot return an error, so the loss is logged.
    let cause = outcome.as_ref().map_or_else(Error::to_string, |()| {
        "it was far from any limit, and the store had no time for it".into()
    });
    let has_lost_cost = stats.unsent > 0;
    if has_lost_cost && log.push(format!("closed with a cost of {} unsent: {cause}", stats.unsent))
    {
        log.start_writing();
    }
    if outcome.is_ok() {
        stats.dropped += std::mem::take(&mut stats.unsent);
    }
    Some(Drained { outcome, stats, deadline, has_lost_cost })
}

/// Closes a participant. The host's last one drains the table. Any other gives the leader a while
/// to flush, since the remaining processes may be about to be killed. It is no error if that flush
/// fails, because they still have the cost.
pub(super) fn hand_over(
    participant: &Participant,
    member: &LinkMember,
    started: Micros,
) -> Drained {
    let (verbs, handle) = (member.verbs(true), &member.handle);
    let deadline = Closing::new(started, handle.config.timeout).deadline(None, false);
    let is_down = || handle.rate_set.tables[0].signals().down() != 0;
    let drains = &participant.host.tables.host_state.drains;
    let own_drain = drains.make();
    participant.begin_closing();
    if !is_down() {
        block_on(verbs.flush_controls(deadline));
    }
    let is_flushed = verbs.ask_for_last_flush();
    loop {
        let (wanted, view, is_late) = (drains.open(), participant.view(), monotonic() >= deadline);
        let another_stays = view.has_open_limiter();
        let led = participant.led().filter(|_| !another_stays && !drains.is_met(own_drain));
        if let Some(drained) = led.and_then(|led| drain(&led, started)) {
            if let Some(wanted) = wanted.filter(|_| drained.outcome.is_ok()) {
                drains.meet(wanted);
            }
            return drained;
        }
        // With none open, the first limiter in the group drains the table, and reports any failure.
        // But it may have found this one open and be on its way out, so a flush is not enough.
        let outcome = if drains.is_met(own_drain)
            || another_stays && (is_flushed() || is_late || is_down())
            || is_late && participant.follows_another_in(&view)
        {
            Ok(())
        } else if monotonic() >= deadline + SHORTEST_WAIT {
            Err(verbs.failure("the store did not confirm in time"))
        } else {
            std::thread::sleep(LOOK_EVERY);
            continue;
        };
        let mut stats = Stats::default();
        participant.report(&mut stats);
        let deadline = deadline.max(monotonic() + SHORTEST_WAIT / 4);
        return Drained { outcome, stats, deadline, has_lost_cost: false };
    }
}

/// Takes a member off its link, and closes the link if that was its last member.
pub(super) fn depart(
    member: &LinkMember,
    Drained { stats, deadline, has_lost_cost, .. }: &Drained,
) {
    if member.link.remove(&member.handle) {
        // Redis drops a silent node by itself, so deregistering is worth only a short wait.
        if stats.connected {
            block_on(
                member.verbs(true).deregister((monotonic() + SHORTEST_WAIT / 2).min(*deadline)),
            );
        }
        member.link.close();
    }
    let timeout = if *has_lost_cost { LOSS_REPORT_TIMEOUT } else { LOG_FLUSH_TIMEOUT };
    member.log.wait_until_written(instant_of(*deadline).min(Instant::now()) + timeout);
}
