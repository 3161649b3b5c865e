//! A limiter's two files beside its counts: its controls, and the tally of its refusals. They are
//! made, locked and trusted as a rate's file is.

use std::fs;
use std::path::{Path, PathBuf};

use super::attach::Held;
use super::folder::{self, Folder, Turn, failed};
use super::header::{Format, Header, Name, Subject, hash_mark};
use super::mapped::{Unfit, no_space};
use super::timebase::Timebase;
use crate::base::clock::{Clock, MILLISECOND};
use crate::base::error::Error;
use crate::base::log::warn;
use crate::limit::options::Algorithm;
use crate::limit::period::Period;
use crate::local::controls::{CONTROL_ENTRIES, Controls};
use crate::local::side_table::SideTable;
use crate::local::tally::{MINUTES_KEPT, TALLY_ENTRIES, Tally};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Controls,
    Refusals,
}

impl Side {
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::Controls => "tidegate-controls",
            Self::Refusals => "tidegate-refusals",
        }
    }

    pub(super) fn path(self, folder: &Folder, name: &Name) -> PathBuf {
        folder.path().join(name.prefix() + self.suffix())
    }

    /// The seed of the file, if there is one. With the same seed, a check hashes its key once.
    pub(super) fn seed(self, folder: &Folder, name: &Name) -> Option<u64> {
        Some(Header::read(&folder::open(&self.path(folder, name)).ok()??).ok()?.seed)
    }

    /// `seed` is for a file that has to be made.
    pub(super) fn find_or_make(
        self,
        (folder, name): (&Folder, &Name),
        (seed, clock): (u64, Clock),
        turn: &Turn,
    ) -> Result<(Held, SideTable), Error> {
        let path = self.path(folder, name);
        if let Some(held) = Held::open(&path, turn)? {
            match map(&held, clock.clone()) {
                Ok((_, table)) => return Ok((held, table)),
                Err(Unfit::Contents(why)) if held.alone => {
                    if self == Self::Controls && !name.manual_clock {
                        warn(&format!("{path:?} {why}; its blocks and overrides are gone"));
                    }
                    fs::remove_file(&path).map_err(|cause| failed("remove", &path, cause))?;
                }
                Err(unfit) => return Err(held.explain(unfit)),
            }
        }
        // A header has a rate's fields, which mean nothing here.
        let algorithm = Algorithm::FixedWindow;
        let period = Period::new(MILLISECOND, algorithm, None);
        let subject = Subject { name: name.clone(), algorithm, period };
        let (format, hash, timebase) = (Format::current(), hash_mark(seed), Timebase::of(&clock));
        let entries = if self == Self::Controls { CONTROL_ENTRIES } else { TALLY_ENTRIES };
        Held::publish(&path, turn, |file| {
            let table = SideTable::in_file((file.clone(), &path), (seed, clock), Some(entries));
            let header = Header { format, subject, seed, hash, timebase };
            table
                .and_then(|table| header.write(file).map(|()| table))
                .map_err(|cause| no_space(&path, cause))
        })
    }

    /// The files of this kind whose names start so and that are on the system's clock, each with its
    /// limiter's name.
    pub(super) fn find(
        self,
        folder: &Folder,
        prefix: &str,
        turn: &Turn,
    ) -> Result<Vec<(Held, Name, SideTable)>, Error> {
        let mut found = Vec::new();
        for path in folder.files(prefix, self.suffix())? {
            let Some(held) = Held::open(&path, turn)?.filter(|it| !it.is_on_manual_clock()) else {
                continue;
            };
            match map(&held, Clock::new(None)) {
                Ok((name, table)) => found.push((held, name, table)),
                Err(unfit) => warn(&held.explain(unfit).to_string()),
            }
        }
        Ok(found)
    }
}

fn map(held: &Held, clock: Clock) -> Result<(Name, SideTable), Unfit> {
    let header = Header::read(&held.file).map_err(Unfit::Contents)?;
    let prefix = header.subject.name.prefix();
    if !held.path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(prefix.as_bytes()))
    {
        return Err("belongs to another limiter".into());
    }
    header.require_usable(&clock, held.alone)?;
    if header.format != Format::current() {
        return Err("was laid out by a different build".into());
    }
    let unmapped = |cause| Unfit::System(failed("map", &held.path, cause));
    let table = SideTable::in_file((held.file.clone(), &held.path), (header.seed, clock), None);
    let table = table.map_err(unmapped)?;
    table.audit(held.alone).map_err(unmapped)??;
    Ok((header.subject.name, table))
}

/// Frees the space of the files that no process has, and that have no control in force and nothing
/// for `top`.
pub(super) fn remove_spent(folder: &Folder, turn: &Turn) -> Result<(), Error> {
    let is_spent = |side, path: &Path| {
        let Ok(Some(held @ Held { alone: true, .. })) = Held::open(path, turn) else {
            return false;
        };
        let is_idle = |(_, table)| match side {
            Side::Controls => Controls::shared(table, "", Vec::new()).in_force().next().is_none(),
            Side::Refusals => Tally::for_reading(table).highest(1, MINUTES_KEPT).is_empty(),
        };
        held.is_on_manual_clock()
            || map(&held, Clock::new(None)).map_or(side == Side::Refusals, is_idle)
    };
    for side in [Side::Controls, Side::Refusals] {
        for path in folder.files("", side.suffix())?.iter().filter(|path| is_spent(side, path)) {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
