//! Detecting outages of the store, and logging them.

use super::channel::Channel;
use super::config::Config;
use super::member::{Member, Members, REMIND_EVERY};
use super::messages::MemberId;
use super::shard::Shard;
use crate::base::clock::{MILLISECOND, Micros, SECOND};

pub(super) struct Health {
    config: Config,
    /// The tags that are in an outage.
    down: u64,
    /// When the outage began, and when the operator was last told of it.
    outage: Option<(Micros, Micros)>,
    /// After this process was paused, replies get until then to be read.
    grace_until: Micros,
    /// Whether updates have been due for long, and when the operator was last told of that.
    is_behind: bool,
    behind_logged_at: Option<Micros>,
}

impl Health {
    /// A forked child inherits its parent's outage.
    pub(super) fn new(config: Config, down: u64) -> Self {
        Self {
            config,
            down,
            outage: None,
            grace_until: 0,
            is_behind: false,
            behind_logged_at: None,
        }
    }

    pub(super) fn down(&self) -> u64 {
        self.down
    }

    pub(super) fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Returns a line for the log, at most once a minute.
    pub(super) fn set_behind(
        &mut self,
        is_behind: bool,
        updates: usize,
        now: Micros,
    ) -> Option<String> {
        self.is_behind = is_behind;
        let is_news =
            is_behind && self.behind_logged_at.is_none_or(|told| now - told >= REMIND_EVERY);
        if !is_news {
            return None;
        }
        self.behind_logged_at = Some(now);
        Some(format!(
            "this node is behind, with {updates} updates that the store has yet to take; keys \
                 near their limit go first"
        ))
    }

    /// Allows for a pause of this process, if the poll that was `due` has come late.
    pub(super) fn notice_pause(&mut self, due: Micros, now: Micros) {
        if now.saturating_sub(due) > self.config.patience() / 2 {
            self.grace_until = now + self.config.patience() / 2;
        }
    }

    /// Starts and ends outages. Returns when silence would next start one.
    pub(super) fn judge(
        &mut self,
        shards: &mut [Shard],
        first_contact: Option<&Channel>,
        now: Micros,
    ) -> Option<Micros> {
        let (was_down, is_whole) = (std::mem::take(&mut self.down), shards.len() == 1);
        // In an outage checks stop asking the store, so a slow reply gets the whole timeout before
        // it starts one.
        let allowance = if self.config.checks_wait { self.config.timeout } else { 0 };
        let mut next_verdict = None::<Micros>;
        for shard in shards {
            let (tags, troubled_since) =
                (shard.tags(), |it: &Channel| it.troubled_since(allowance));
            let since = match first_contact {
                Some(channel) => troubled_since(channel),
                None => shard.channels().filter_map(troubled_since).min(),
            };
            let verdict_at = since.map(|it| (it + self.config.patience()).max(self.grace_until));
            let is_down = match verdict_at {
                // An outage ends only with an answer.
                _ if was_down & tags != 0 => verdict_at.is_some() || !shard.has_answered(),
                None => false,
                // A store that has never answered gets no benefit of the doubt.
                Some(at) => {
                    now >= at || is_whole && first_contact.is_some_and(|it| it.failures() > 0)
                }
            };
            if is_down {
                self.down |= tags;
            } else {
                next_verdict = next_verdict.into_iter().chain(verdict_at).min();
            }
            shard.set_down(is_down, now);
        }
        next_verdict
    }

    /// Logs an outage when it starts, once a minute, and when it ends. `is_failing` is false if
    /// the store is only silent.
    pub(super) fn log_outage(
        &mut self,
        members: &mut Members,
        ids: impl Iterator<Item = MemberId>,
        is_failing: bool,
        now: Micros,
    ) {
        match (self.outage, self.down != 0) {
            (None, false) => {}
            (Some((_, told)), true) if now - told < REMIND_EVERY => {}
            (None, true) => {
                self.outage = Some((now, now));
                members.log_each(ids, |member| self.outage_line(member, is_failing));
            }
            (Some((since, _)), true) => {
                self.outage = Some((since, now));
                members.log_each(ids, |member| {
                    let cause = member.last_error().map_or_else(|| self.silence(), String::from);
                    Some(format!("outage for {} s now: {cause}", (now - since) / SECOND))
                });
            }
            (Some((since, _)), false) => {
                self.outage = None;
                let seconds = (now - since) as f64 / SECOND as f64;
                members.log_each(ids, |_| Some(format!("the outage ended after {seconds:.1} s")));
            }
        }
    }

    /// What a limiter logs of an outage that is new to it, if there is one.
    pub(super) fn outage_line(&self, member: &mut Member, is_failing: bool) -> Option<String> {
        // `build` reports a rejection itself.
        if self.outage.is_none() || member.rejection().is_some() && !member.is_counted() {
            return None;
        }
        if !is_failing {
            member.set_error(self.silence().into());
        }
        let cause = member.last_error().unwrap_or("the store is not answering");
        Some(format!("outage, limiting with on_outage={}: {cause}", member.signals().on_outage))
    }

    fn silence(&self) -> String {
        format!("the store has not answered for {} ms", self.config.patience() / MILLISECOND)
    }
}
