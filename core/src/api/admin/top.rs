//! Who is being refused or admitted most, across the fleet.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::naming::Scope;
use super::store::Admin;
use crate::base::clock::{Micros, SECOND, micros};
use crate::base::error::Error;
use crate::base::network::Network;
use crate::limit::control::{Action, EVERY_KEY, Effect, Sample};
use crate::local::tally::{Counted, MINUTE, MINUTES_KEPT};
use crate::store::inspect::{Listing, Tallied};

/// How far back `top` can look, and how long nodes sample what it has asked for.
const HOUR: Micros = MINUTES_KEPT * MINUTE;

/// What [`Admin::top_with`] is to show. The default is the 10 most refused keys of the last minute.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopOptions {
    /// Only the limiter of this name.
    pub name: Option<String>,
    /// How many keys or networks.
    pub count: usize,
    /// Counts admissions in place of refusals.
    pub admitted: bool,
    /// Counts networks in place of keys: IPv4 by this many bits, from 1 to 32, and IPv6 by twice as
    /// many, up to 48.
    pub group: Option<u8>,
    /// Gives each key's address, if it is IPv4, or the /48 of an IPv6 one.
    pub addresses: bool,
    /// How far back to look, up to an hour.
    pub since: Duration,
}

impl Default for TopOptions {
    fn default() -> Self {
        let since = Duration::from_secs(60);
        Self { name: None, count: 10, admitted: false, group: None, addresses: false, since }
    }
}

impl TopOptions {
    fn samples(&self) -> Vec<Sample> {
        let addresses = (self.addresses && self.group.is_none()).then_some(Sample::Addresses);
        let wanted = [
            self.admitted.then_some(Sample::Admissions),
            self.group.map(Sample::Networks),
            addresses,
        ];
        wanted.into_iter().flatten().collect()
    }
}

/// The refusals or the admissions of a span of time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Top {
    /// The limiters that have counted anything, most first.
    pub limiters: Vec<TopLimiter>,
    /// The most counted keys, most first. There are none if they were grouped.
    pub keys: Vec<TopKey>,
    /// The most counted networks, most first, if keys were grouped.
    pub networks: Vec<TopNetwork>,
    /// How long ago the minute with the highest count began.
    pub busiest_minute: Option<Duration>,
    /// If the options need nodes to sample, how long all of them have been doing so. It is zero if
    /// this call asked them to begin.
    pub sampled_for: Option<Duration>,
}

/// One limiter's count. Of `refused` and `admitted`, the one that was not asked for is zero.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopLimiter {
    /// Its name.
    pub name: String,
    /// Whether it was built as a dry run, and so only would have refused.
    pub dry_run: bool,
    /// The refusals of all its keys.
    pub refused: u64,
    /// Their admissions.
    pub admitted: u64,
}

/// One key's count in one limiter. In a flood it is an estimate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopKey {
    /// The limiter's name.
    pub name: String,
    /// Whether that was built as a dry run.
    pub dry_run: bool,
    /// Names the key to the other verbs, as a [`Digest`](super::Digest).
    pub digest: String,
    /// The key, if the limiter has `reveal_keys`. A client may have chosen these bytes.
    pub key: Option<Vec<u8>>,
    /// Its IPv4 address or its IPv6 /48, if addresses were asked for.
    pub address: Option<String>,
    /// How often it was refused.
    pub refused: u64,
    /// How often it was admitted.
    pub admitted: u64,
}

/// One network's count in one limiter. In a flood it is an estimate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopNetwork {
    /// The limiter's name.
    pub name: String,
    /// Whether that was built as a dry run.
    pub dry_run: bool,
    /// Such as `198.51.100.0/24`, which [`Admin::block`] takes.
    pub network: String,
    /// How often its keys were refused.
    pub refused: u64,
    /// How often they were admitted.
    pub admitted: u64,
}

#[derive(Default)]
struct Sum {
    count: u64,
    text: Option<Vec<u8>>,
    address: Option<Network>,
}

impl Admin {
    /// Up to `count` of the most refused keys of the last minute, of one limiter or of all.
    pub fn top(&self, name: Option<&str>, count: usize) -> Result<Top, Error> {
        self.top_with(&TopOptions { name: name.map(String::from), count, ..TopOptions::default() })
    }

    /// Refusals by key are always counted. Admissions, networks and addresses are counted only from
    /// when a call first asks for them, for an hour, so that call finds none yet.
    pub fn top_with(&self, options: &TopOptions) -> Result<Top, Error> {
        let since = micros(options.since);
        if !(SECOND..=HOUR).contains(&since) {
            let given = options.since;
            return Err(Error::Invalid(format!(
                "top looks back from 1 second to 1 hour, not {given:?}"
            )));
        }
        if let Some(bits) = options.group.filter(|bits| !(1..=32).contains(bits)) {
            let why = format!("a group is from 1 to 32 bits of an IPv4 address, not {bits}");
            return Err(Error::Invalid(why + "; 24 groups IPv6 by /48"));
        }
        let name =
            options.name.as_deref().map(|name| self.find(name)).transpose()?.map(|it| it.name);
        let sampled_for = self.start_sampling(name.as_deref(), &options.samples())?;
        let mut reports = self.inspector()?.tallies(since.div_ceil(MINUTE))?;
        reports.retain(|report| name.as_ref().is_none_or(|name| *name == report.name));
        Ok(Top { sampled_for, ..add_up(reports, options) })
    }

    /// Makes nodes start any of these samples that is not running. Returns how long all of them
    /// have been running.
    fn start_sampling(
        &self,
        name: Option<&str>,
        samples: &[Sample],
    ) -> Result<Option<Duration>, Error> {
        if samples.is_empty() {
            return Ok(None);
        }
        let mut limiters = self.list()?;
        limiters.retain(|limiter| name.is_none_or(|name| name == limiter.name));
        let now = self.inspector()?.now()?;
        let latest_start = |limiter: &Listing| {
            let order = |action: Action, effect| action.of(EVERY_KEY, effect, now + HOUR);
            let looks = samples.iter().map(|it| order(Action::Look, Effect::Sample(*it)));
            let found = self.inspector()?.carry_out(limiter, looks.collect(), now)?;
            let (missing, running): (Vec<_>, Vec<_>) =
                found.into_iter().partition(|it| it.ends <= now);
            if missing.is_empty() {
                return Ok(running
                    .iter()
                    .map(|it| it.ends.saturating_sub(HOUR).min(now - 1))
                    .max());
            }
            let orders = missing.into_iter().map(|it| order(Action::Replace, it.effect));
            self.inspector()?.carry_out(limiter, orders.collect(), now).map(|_| Some(now))
        };
        let starts = limiters.iter().map(latest_start).collect::<Result<Vec<_>, _>>()?;
        let start = starts.into_iter().max().flatten();
        if start == Some(now) {
            let samples: Vec<_> = samples.iter().map(Sample::to_string).collect();
            let change = format!("sample {} for an hour", samples.join(" and "));
            self.write_log(name.map_or(Scope::All, Scope::Named), &change)?;
        }
        Ok(start.map(|start| Duration::from_micros(now - start)))
    }
}

fn add_up(reports: Vec<Tallied>, options: &TopOptions) -> Top {
    let wanted = [Counted::Total, options.group.map_or(Counted::Key, Counted::Network)];
    let (mut sums, mut minutes) = (BTreeMap::<_, Sum>::new(), BTreeMap::<_, (u64, Micros)>::new());
    for Tallied { name, dry_run, now, counts } in &reports {
        let since = now.saturating_sub(micros(options.since));
        for count in counts.iter().filter(|it| it.series.is_admitted == options.admitted) {
            let (of, added) = (count.series.of, count.since(since));
            if added == 0 || !wanted.contains(&of) {
                continue;
            }
            let sum = sums.entry((of, name, *dry_run, count.subject)).or_default();
            sum.count += added;
            sum.text = sum.text.take().or_else(|| count.text.clone());
            sum.address = sum.address.or(count.address);
            if of == Counted::Total {
                let age = now.saturating_sub(count.minute * MINUTE);
                minutes.entry(count.minute).or_insert((0, age)).0 += added;
            }
        }
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, sum)| Reverse(sum.count));
    let busiest_minute = minutes.into_values().max().map(|(_, age)| Duration::from_micros(age));
    let mut top = Top { busiest_minute, ..Top::default() };
    for ((of, name, dry_run, subject), Sum { count, text: key, address }) in sums {
        let name = name.clone();
        let (refused, admitted) = if options.admitted { (0, count) } else { (count, 0) };
        match of {
            Counted::Total => top.limiters.push(TopLimiter { name, dry_run, refused, admitted }),
            _ if top.keys.len() + top.networks.len() == options.count => {}
            Counted::Key => {
                let (digest, address) = (subject.short(), address.filter(|_| options.addresses));
                let address = address.map(Network::brief);
                top.keys.push(TopKey { name, dry_run, digest, key, address, refused, admitted });
            }
            Counted::Network(bits) => {
                let network = Network::of_group(subject.0, bits).to_string();
                top.networks.push(TopNetwork { name, dry_run, network, refused, admitted });
            }
        }
    }
    top
}
