//! The store as an `Admin` sees it. It makes no table and is no node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::attach::LockedFile;
use super::folder::{self, Folder};
use super::header::{FileHeader, LimiterName, TABLE_SUFFIX, TableId};
use super::mapped::{MappedTable, Opened};
use super::side::SideFile;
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
enum AccessMode {
    Read,
    Write,
}

pub(crate) struct ShmInspector {
    folder: Folder,
    timeout: Duration,
}

impl ShmInspector {
    pub(crate) fn open(url: &str, timeout: Duration) -> Result<Self, Error> {
        let folder = Folder::of(url)?;
        folder.exists()?;
        Ok(Self { folder, timeout })
    }

    /// Calls `visit` with each table whose file name has this prefix, or with why it cannot be
    /// read. It holds the folder's lock throughout, so that no limiter mistakes this process for a
    /// user of a table.
    fn visit(
        &self,
        prefix: &str,
        access: AccessMode,
        mut visit: impl FnMut(Result<(LockedFile, MappedTable), Error>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.folder.exists()? || self.folder.files(prefix, TABLE_SUFFIX)?.is_empty() {
            return Ok(());
        }
        let folder_lock = self.folder.lock(self.timeout)?;
        for path in self.folder.files(prefix, TABLE_SUFFIX)? {
            match LockedFile::open(&path, &folder_lock) {
                Ok(Some(locked)) if !locked.is_on_manual_clock() => {
                    match (locked.map(Clock::new(None)), access) {
                        (Ok(Opened::Current(mapped)), _) => visit(Ok((locked, mapped)))?,
                        (Ok(Opened::Format1(old)), AccessMode::Write) => {
                            visit(Ok(locked.migrate(old, &folder_lock)?))?;
                        }
                        (Ok(Opened::Format1(old)), AccessMode::Read) => {
                            // Reading does not migrate the file, since an older version may be
                            // using it.
                            let copy = MappedTable::copy(old);
                            visit(copy.map(|mapped| (locked, mapped)))?;
                        }
                        (Err(unusable), _) => visit(Err(locked.explain(unusable)))?,
                    }
                }
                Ok(_) => {}
                Err(error) => visit(Err(error))?,
            }
        }
        Ok(())
    }

    /// Calls `visit` for each of a limiter's tables, with the index of its rate in the listing if
    /// it has one, and the targets' fingerprints in that table.
    fn visit_limiter(
        &self,
        limiter: &Listing,
        targets: &[Target],
        access: AccessMode,
        mut visit: impl FnMut(Option<usize>, &RateTable, Vec<u64>),
    ) -> Result<(), Error> {
        let (name, rates) = (name_of(limiter), &limiter.rates);
        let seed = SideFile::Controls.seed(&self.folder, &name);
        self.visit(&name.prefix(), access, |table| {
            // `list` has already warned of an unreadable table.
            let Ok((locked, mapped)) = table else { return Ok(()) };
            let id = &mapped.header.id;
            let counted = (id.period.length, id.algorithm);
            let index = rates.iter().position(|(rate, by)| (rate.window, *by) == counted);
            let has_same_seed = seed == Some(mapped.header.seed);
            let fingerprint = |target: &Target| {
                let by_digest = has_same_seed.then_some((target.subject.0 >> 64) as u64);
                target.key.map(|key| mapped.table.fingerprint(key)).or(by_digest)
            };
            match (mapped.audit(&locked.path, false), targets.iter().map(fingerprint).collect()) {
                (Ok(()), Some(fingerprints)) => visit(index, &mapped.table, fingerprints),
                _ if index.is_none() => {}
                (Err(unusable), _) => return Err(locked.explain(unusable)),
                (Ok(()), None) => {
                    let why = "hashes keys in its own way, so it needs the key and not a digest";
                    return Err(Error::Invalid(format!("{:?} {why}", locked.path)));
                }
            }
            Ok(())
        })
    }

    /// Works on a limiter's controls. Unless it writes, their file is not made and may be missing.
    fn with_controls<T>(
        &self,
        limiter: &Listing,
        access: AccessMode,
        work: impl FnOnce(&Controls) -> T,
    ) -> Result<Option<T>, Error> {
        let name = name_of(limiter);
        let seed = if access == AccessMode::Write { Some(self.seed_of(&name)?) } else { None };
        let folder_lock = self.folder.lock(self.timeout)?;
        let found = match seed {
            Some(seed) => Some(SideFile::Controls.find_or_make(
                &self.folder,
                &name,
                seed,
                Clock::new(None),
                &folder_lock,
            )?),
            None => SideFile::Controls
                .find(&self.folder, &name.prefix(), &folder_lock)?
                .pop()
                .map(|it| (it.0, it.2)),
        };
        Ok(found.map(|(_locked, table)| {
            work(&Controls::shared(table, &name.text, limiter.rates.clone()))
        }))
    }

    /// The hash seed of the limiter's controls file, or the seed that a new one would get.
    fn seed_of(&self, name: &LimiterName) -> Result<u64, Error> {
        let of_table =
            |path: &PathBuf| Some(FileHeader::read(&folder::open(path).ok()??).ok()?.seed);
        let of_tables = || {
            self.folder.files(&name.prefix(), TABLE_SUFFIX).ok()?.iter().filter_map(of_table).min()
        };
        SideFile::Controls.seed(&self.folder, name).or_else(of_tables).map_or_else(random, Ok)
    }
}

fn name_of(limiter: &Listing) -> LimiterName {
    LimiterName { text: limiter.name.clone(), dry_run: limiter.dry_run, manual_clock: false }
}

/// Of a limiter's tables, only the most active are listed. The others are for windows that the
/// limiter no longer has, and would mislead.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TableActivity {
    Empty,
    HasCounts,
    InUse,
}

/// The rate that was announced last or, if no live node still has it, a live node's rate.
fn rate_in_force(table: &RateTable, nodes: &[Node]) -> Rate {
    let rates = nodes.iter().flat_map(|node| &node.rates);
    let mut rates =
        rates.filter(|(rate, by)| (rate.window, *by) == (table.window(), table.algorithm));
    let live_rate = rates.clone().next().filter(|_| !rates.any(|(rate, _)| *rate == table.rate()));
    live_rate.map_or(table.rate(), |(rate, _)| *rate)
}

impl Inspect for ShmInspector {
    fn now(&self) -> Result<Micros, Error> {
        let clock = Clock::new(None);
        Ok(clock.unix(clock.now()))
    }

    fn list(&self) -> Result<Vec<Listing>, Error> {
        let mut limiters = BTreeMap::<LimiterName, Vec<_>>::new();
        self.visit("", AccessMode::Read, |table| {
            match table {
                Ok((locked, mapped)) => {
                    let activity = match locked.is_sole_user {
                        false => TableActivity::InUse,
                        true if mapped.table.has_live_keys() => TableActivity::HasCounts,
                        true => TableActivity::Empty,
                    };
                    let TableId { name, algorithm, .. } = mapped.header.id.clone();
                    let rate = rate_in_force(&mapped.table, &roster::nodes(&self.folder, &name)?);
                    let rate = (rate, algorithm);
                    limiters.entry(name).or_default().push((rate, activity));
                }
                Err(error) => warn(&error.to_string()),
            }
            Ok(())
        })?;
        if limiters.is_empty()
            && let Some(hint) = self.folder.wrong_folder_hint()
        {
            warn(&hint);
        }
        let listings = limiters.into_iter().map(|(name, mut tables)| {
            let best = tables.iter().map(|(_, activity)| *activity).max();
            tables.retain(|(_, activity)| Some(*activity) == best);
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
        self.visit_limiter(limiter, targets, AccessMode::Read, |index, table, fingerprints| {
            let Some(index) = index else { return };
            let (rate, algorithm) = limiter.rates[index];
            table.go_by(Quota::of(rate, algorithm).unwrap_or(table.announced()));
            for (by_rate, fingerprint) in readings.iter_mut().zip(fingerprints) {
                let ((own, usage), period) = (table.inspect(fingerprint), table.period.clone());
                by_rate.insert(index, Reading { rate, algorithm, period, usage, own, limit: None });
            }
        })?;
        Ok(readings.into_iter().map(|by_rate| by_rate.into_values().collect()).collect())
    }

    fn reset(&self, limiter: &Listing, targets: &[Target]) -> Result<(), Error> {
        self.visit_limiter(limiter, targets, AccessMode::Write, |_, table, fingerprints| {
            for fingerprint in fingerprints {
                table.forget(fingerprint);
            }
        })
    }

    fn carry_out(
        &self,
        limiter: &Listing,
        orders: Vec<Order>,
        now: Micros,
    ) -> Result<Vec<Control>, Error> {
        let adds = orders.iter().any(|order| !matches!(order.action, Action::Look | Action::Lift));
        let access = if adds { AccessMode::Write } else { AccessMode::Read };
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
        let controls = self.with_controls(limiter, AccessMode::Read, |controls| {
            let (reading, now) = (controls.side().clock.now(), self.now()?);
            Ok(controls.in_force().map(|control| control.moved(reading, now)).collect())
        });
        controls?.unwrap_or(Ok(Vec::new()))
    }

    fn tallies(&self, minutes_before: u64) -> Result<Vec<Tallied>, Error> {
        if !self.folder.exists()? {
            return Ok(Vec::new());
        }
        let found = SideFile::Refusals.find(&self.folder, "", &self.folder.lock(self.timeout)?)?;
        let tallied = found.into_iter().map(|(_locked, name, table)| {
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
