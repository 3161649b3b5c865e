//! The store as an `Admin` sees it. It makes no table and is no node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::attach::Held;
use super::folder::{self, Folder};
use super::header::{Header, Name, Subject, TABLE_SUFFIX};
use super::mapped::{Found, Mapped};
use super::side::Side;
use super::{log, roster};
use crate::base::clock::{Clock, Micros};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::log::warn;
use crate::base::process::random;
use crate::limit::control::{Action, Control, Effect, Order};
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::local::controls::Controls;
use crate::local::rate_table::RateTable;
use crate::local::tally::{TALLY_ENTRIES, Tally};
use crate::store::inspect::{Inspect, Listing, Node, Reading, Subjects, Tallied, Target};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

pub(crate) struct Inspector {
    folder: Folder,
    timeout: Duration,
}

impl Inspector {
    pub(crate) fn open(url: &str, timeout: Duration) -> Result<Self, Error> {
        let folder = Folder::of(url)?;
        folder.exists()?;
        Ok(Self { folder, timeout })
    }

    /// Visits the tables whose files start so, and why any other cannot be read. It holds the
    /// folder's lock, so that no limiter takes this process for a user of a table.
    fn visit(
        &self,
        prefix: &str,
        access: Access,
        mut visit: impl FnMut(Result<(Held, Mapped), Error>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.folder.exists()? || self.folder.files(prefix, TABLE_SUFFIX)?.is_empty() {
            return Ok(());
        }
        let turn = self.folder.lock(self.timeout)?;
        for path in self.folder.files(prefix, TABLE_SUFFIX)? {
            match Held::open(&path, &turn) {
                Ok(Some(held)) if !held.is_on_manual_clock() => {
                    match (held.map(Clock::new(None)), access) {
                        (Ok(Found::Current(mapped)), _) => visit(Ok((held, mapped)))?,
                        (Ok(Found::Released(header, max_keys, released)), Access::Write) => {
                            visit(Ok(held.migrate((header, max_keys, released), &turn)?))?;
                        }
                        (Ok(Found::Released(header, max_keys, released)), Access::Read) => {
                            // A look leaves it as it is, for the version that may be using it.
                            let copy = Mapped::copy((header, max_keys, &released));
                            visit(copy.map(|mapped| (held, mapped)))?;
                        }
                        (Err(unfit), _) => visit(Err(held.explain(unfit)))?,
                    }
                }
                Ok(_) => {}
                Err(error) => visit(Err(error))?,
            }
        }
        Ok(())
    }

    /// Visits a limiter's tables, each with its place among the listed rates if it has one, and the
    /// targets' fingerprints there.
    fn visit_limiter(
        &self,
        limiter: &Listing,
        (targets, access): (&[Target], Access),
        mut visit: impl FnMut(Option<usize>, &RateTable, Vec<u64>),
    ) -> Result<(), Error> {
        let (name, rates) = (name_of(limiter), &limiter.rates);
        let seed = Side::Controls.seed(&self.folder, &name);
        self.visit(&name.prefix(), access, |table| {
            // Listing has warned of it.
            let Ok((held, mapped)) = table else { return Ok(()) };
            let subject = &mapped.header.subject;
            let counted = (subject.period.length, subject.algorithm);
            let place = rates.iter().position(|(rate, by)| (rate.window, *by) == counted);
            let has_same_seed = seed == Some(mapped.header.seed);
            let fingerprint = |target: &Target| {
                let by_digest = has_same_seed.then_some((target.subject.0 >> 64) as u64);
                target.key.map(|key| mapped.table.fingerprint(key)).or(by_digest)
            };
            match (mapped.audit(&held.path, false), targets.iter().map(fingerprint).collect()) {
                (Ok(()), Some(fingerprints)) => visit(place, &mapped.table, fingerprints),
                _ if place.is_none() => {}
                (Err(unfit), _) => return Err(held.explain(unfit)),
                (Ok(()), None) => {
                    let why = "hashes keys in its own way, so it needs the key and not a digest";
                    return Err(Error::Invalid(format!("{:?} {why}", held.path)));
                }
            }
            Ok(())
        })
    }

    /// Works on a limiter's controls. Unless it writes, their file is not made and may be missing.
    fn with_controls<T>(
        &self,
        limiter: &Listing,
        access: Access,
        work: impl FnOnce(&Controls) -> T,
    ) -> Result<Option<T>, Error> {
        let name = name_of(limiter);
        let seed = (access == Access::Write).then(|| self.seed_of(&name)).transpose()?;
        let turn = self.folder.lock(self.timeout)?;
        let found = match seed {
            Some(seed) => Some(Side::Controls.find_or_make(
                (&self.folder, &name),
                (seed, Clock::new(None)),
                &turn,
            )?),
            None => Side::Controls
                .find(&self.folder, &name.prefix(), &turn)?
                .pop()
                .map(|it| (it.0, it.2)),
        };
        Ok(found.map(|(_held, table)| {
            work(&Controls::shared(table, &name.text, limiter.rates.clone()))
        }))
    }

    /// That of the limiter's controls, or the one that they would get.
    fn seed_of(&self, name: &Name) -> Result<u64, Error> {
        let of_table = |path: &PathBuf| Some(Header::read(&folder::open(path).ok()??).ok()?.seed);
        let of_tables = || {
            self.folder.files(&name.prefix(), TABLE_SUFFIX).ok()?.iter().filter_map(of_table).min()
        };
        Side::Controls.seed(&self.folder, name).or_else(of_tables).map_or_else(random, Ok)
    }
}

fn name_of(limiter: &Listing) -> Name {
    Name { text: limiter.name.clone(), dry_run: limiter.dry_run, manual_clock: false }
}

/// A table of a window that the limiter no longer has would only mislead, so of each limiter's
/// tables those that come last here are listed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Spent,
    HasCounts,
    InUse,
}

/// The rate announced last or, if no live node has that any more, that of one who is still here.
fn rate_in_force(table: &RateTable, nodes: &[Node]) -> Rate {
    let rates = nodes.iter().flat_map(|node| &node.rates);
    let mut rates =
        rates.filter(|(rate, by)| (rate.window, *by) == (table.window(), table.algorithm));
    let heir = rates.clone().next().filter(|_| !rates.any(|(rate, _)| *rate == table.rate()));
    heir.map_or(table.rate(), |(rate, _)| *rate)
}

impl Inspect for Inspector {
    fn now(&self) -> Result<Micros, Error> {
        let clock = Clock::new(None);
        Ok(clock.unix(clock.now()))
    }

    fn list(&self) -> Result<Vec<Listing>, Error> {
        let mut limiters = BTreeMap::<Name, Vec<_>>::new();
        self.visit("", Access::Read, |table| {
            match table {
                Ok((held, mapped)) => {
                    let standing = match held.alone {
                        false => Standing::InUse,
                        true if mapped.table.has_live_keys() => Standing::HasCounts,
                        true => Standing::Spent,
                    };
                    let Subject { name, algorithm, .. } = mapped.header.subject.clone();
                    let rate = rate_in_force(&mapped.table, &roster::nodes(&self.folder, &name)?);
                    let rate = (rate, algorithm);
                    limiters.entry(name).or_default().push((rate, standing));
                }
                Err(error) => warn(&error.to_string()),
            }
            Ok(())
        })?;
        if limiters.is_empty() {
            self.folder.doubt().inspect(|doubt| warn(doubt));
        }
        let listings = limiters.into_iter().map(|(name, mut tables)| {
            let best = tables.iter().map(|(_, standing)| *standing).max();
            tables.retain(|(_, standing)| Some(*standing) == best);
            let mut rates: Vec<_> = tables.into_iter().map(|(rate, _)| rate).collect();
            rates.sort_by_key(|(rate, algorithm)| (rate.window, *algorithm as u8));
            let nodes = roster::nodes(&self.folder, &name)?;
            Ok(Listing { name: name.text, dry_run: name.dry_run, rates, nodes })
        });
        listings.collect()
    }

    fn subjects(&self, limiter: &Listing) -> Result<Subjects, Error> {
        let seed = self.seed_of(&name_of(limiter))?;
        Ok(Box::new(move |key| Digest(u128::from(RateTable::fingerprint_by(seed, key)) << 64)))
    }

    fn shares_subjects(&self) -> bool {
        false
    }

    fn read(&self, limiter: &Listing, targets: &[Target]) -> Result<Vec<Vec<Reading>>, Error> {
        let mut readings: Vec<_> = targets.iter().map(|_| BTreeMap::new()).collect();
        self.visit_limiter(limiter, (targets, Access::Read), |place, table, fingerprints| {
            let Some(place) = place else { return };
            let (rate, algorithm) = limiter.rates[place];
            table.go_by(Quota::of(rate, algorithm).unwrap_or(table.announced()));
            for (by_rate, fingerprint) in readings.iter_mut().zip(fingerprints) {
                let ((own, usage), period) = (table.inspect(fingerprint), table.period.clone());
                by_rate.insert(place, Reading { rate, algorithm, period, usage, own, limit: None });
            }
        })?;
        Ok(readings.into_iter().map(|by_rate| by_rate.into_values().collect()).collect())
    }

    fn reset(&self, limiter: &Listing, targets: &[Target]) -> Result<(), Error> {
        self.visit_limiter(limiter, (targets, Access::Write), |_, table, fingerprints| {
            fingerprints.into_iter().for_each(|fingerprint| table.forget(fingerprint));
        })
    }

    fn carry_out(
        &self,
        limiter: &Listing,
        orders: Vec<Order>,
        now: Micros,
    ) -> Result<Vec<Control>, Error> {
        let adds = orders.iter().any(|order| !matches!(order.action, Action::Look | Action::Lift));
        let access = if adds { Access::Write } else { Access::Read };
        let outcomes = self.with_controls(limiter, access, |controls| {
            let reading = controls.side().clock.now();
            let moved = |it: &Order| it.action.on(it.control.clone().moved(now, reading));
            let (mut outcomes, mut last_change, mut changes) = (Vec::new(), None, 0);
            controls.carry_out(&Vec::from_iter(orders.iter().map(moved)), |_, former| {
                outcomes.push(former.map_err(Error::Store).map(|former| {
                    let stands = controls.get(former.subject, &former.effect);
                    if stands.ends != former.ends && !matches!(stands.effect, Effect::Bans { .. }) {
                        (last_change, changes) = (Some(stands.clone()), changes + 1);
                    }
                    stands.moved(reading, now)
                }));
            });
            if let Some(control) = last_change {
                controls.note_change(&control, changes);
            }
            outcomes.into_iter().collect()
        })?;
        outcomes.unwrap_or_else(|| {
            Ok(orders.into_iter().map(|it| Control { ends: 0, ..it.control }).collect())
        })
    }

    fn controls(&self, limiter: &Listing) -> Result<Vec<Control>, Error> {
        let controls = self.with_controls(limiter, Access::Read, |controls| {
            let (reading, now) = (controls.side().clock.now(), self.now()?);
            Ok(controls.in_force().map(|control| control.moved(reading, now)).collect())
        });
        controls?.unwrap_or(Ok(Vec::new()))
    }

    fn tallies(&self, minutes_before: u64) -> Result<Vec<Tallied>, Error> {
        if !self.folder.exists()? {
            return Ok(Vec::new());
        }
        let found = Side::Refusals.find(&self.folder, "", &self.folder.lock(self.timeout)?)?;
        let tallied = found.into_iter().map(|(_held, name, table)| {
            let now = table.clock.unix(table.clock.now());
            let counts = Tally::for_reading(table).highest(TALLY_ENTRIES, minutes_before);
            Tallied { name: name.text, dry_run: name.dry_run, now, counts }
        });
        Ok(tallied.collect())
    }

    fn log(&self) -> Result<Vec<String>, Error> {
        if self.folder.exists()? { log::read(&self.folder) } else { Ok(Vec::new()) }
    }

    fn append_to_log(&self, line: &str) -> Result<(), Error> {
        log::append(&self.folder, line, &self.folder.lock(self.timeout)?)
    }
}
