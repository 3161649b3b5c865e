//! The store as an [`Admin`](crate::admin::Admin) sees it. It makes no table and is no node.

use std::collections::BTreeMap;
use std::time::Duration;

use super::attach::Held;
use super::folder::Folder;
use super::header::{Header, Name, Subject, TABLE_SUFFIX};
use super::mapped::Mapped;
use super::roster;
use crate::admin::{Inspect, Listing, Status};
use crate::clock::Clock;
use crate::{Error, process};

pub(crate) struct Inspector {
    folder: Folder,
    timeout: Duration,
}

impl Inspector {
    pub(crate) fn open(url: &str, timeout: Duration) -> Result<Self, Error> {
        crate::table::Table::require_lock_free_words()?;
        let folder = Folder::of(url)?;
        folder.exists()?;
        Ok(Self { folder, timeout })
    }

    /// Visits the tables whose files start so, and why any other cannot be read. It holds the
    /// folder's lock, so that no limiter takes this process for a user of a table.
    fn visit(
        &self,
        prefix: &str,
        mut visit: impl FnMut(Result<(&Held, Mapped), Error>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.folder.exists()? || self.folder.files(prefix, TABLE_SUFFIX)?.is_empty() {
            return Ok(());
        }
        let turn = self.folder.lock(self.timeout)?;
        for path in self.folder.files(prefix, TABLE_SUFFIX)? {
            match Held::open(&path, &turn) {
                Ok(Some(held)) if !is_on_manual_clock(&held) => {
                    let mapped = held.map(Clock::new(None)).map_err(|unfit| held.explain(unfit));
                    visit(mapped.map(|mapped| (&held, mapped)))?;
                }
                Ok(_) => {}
                Err(error) => visit(Err(error))?,
            }
        }
        Ok(())
    }

    /// Visits a limiter's tables, each with its place among the listed rates if it has one.
    fn visit_limiter(
        &self,
        limiter: &Listing,
        mut visit: impl FnMut(Option<usize>, &Mapped),
    ) -> Result<(), Error> {
        let Listing { name, dry_run, rates, .. } = limiter;
        let name = Name { text: name.clone(), dry_run: *dry_run, manual_clock: false };
        self.visit(&name.prefix(), |table| {
            // Listing has warned of it.
            let Ok((held, mapped)) = table else { return Ok(()) };
            let subject = &mapped.header.subject;
            let counted = (subject.window, subject.algorithm);
            let place = rates.iter().position(|(rate, by)| (rate.window, *by) == counted);
            match mapped.audit(false) {
                Ok(()) => visit(place, &mapped),
                Err(unfit) if place.is_some() => return Err(held.explain(unfit)),
                Err(_) => {}
            }
            Ok(())
        })
    }
}

/// A table of a window that the limiter no longer has would only mislead, so of each limiter's
/// tables those that come last here are listed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Spent,
    HasCounts,
    InUse,
}

/// Only its own processes know what time it is in such a table.
fn is_on_manual_clock(held: &Held) -> bool {
    Header::read(&held.file).is_ok_and(|header| header.subject.name.manual_clock)
}

impl Inspect for Inspector {
    fn list(&self) -> Result<Vec<Listing>, Error> {
        let mut limiters = BTreeMap::<Name, Vec<_>>::new();
        self.visit("", |table| {
            match table {
                Ok((held, mapped)) => {
                    let standing = match held.alone {
                        false => Standing::InUse,
                        true if mapped.live_keys().next().is_some() => Standing::HasCounts,
                        true => Standing::Spent,
                    };
                    let Subject { name, algorithm, .. } = mapped.header.subject.clone();
                    mapped.restore_rate(&roster::nodes(&self.folder, &name)?);
                    let rate = (mapped.announced(), algorithm);
                    limiters.entry(name).or_default().push((rate, standing));
                }
                Err(error) => process::warn(&error.to_string()),
            }
            Ok(())
        })?;
        if limiters.is_empty() {
            self.folder.doubt().inspect(|doubt| process::warn(doubt));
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

    fn status(&self, limiter: &Listing, key: &[u8]) -> Result<Vec<Status>, Error> {
        let mut statuses = BTreeMap::new();
        self.visit_limiter(limiter, |place, mapped| {
            let Some(place) = place else { return };
            let (rate, algorithm) = limiter.rates[place];
            let entry = mapped.table.find(mapped.table.fingerprint(key));
            let state = entry.map_or(0, |entry| entry.state());
            statuses.insert(place, Status::of(rate, algorithm, &mapped.rule(rate), state));
        })?;
        Ok(statuses.into_values().collect())
    }

    fn reset(&self, limiter: &Listing, key: &[u8]) -> Result<(), Error> {
        self.visit_limiter(limiter, |_, Mapped { table, .. }| {
            if let Some(mut entry) = table.find(table.fingerprint(key)) {
                entry.update(|_| (0, ()));
            }
        })
    }
}
