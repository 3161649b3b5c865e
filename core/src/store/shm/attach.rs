//! Joining the one table that all processes use for a rate.
//!
//! Whoever maps a table holds a shared `flock` on its file, which forked children inherit and the
//! kernel releases however the process ends. With the folder's lock held, an exclusive `flock`
//! thus proves that nobody has the table and that nobody can come. Only then is a file replaced or
//! removed, so live processes are never split over two tables.
//!
//! A table is made under a draft name and then renamed, so nobody sees half of one.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{self, Folder, Turn, acquired, failed};
use super::header::{Header, Subject, TABLE_SUFFIX};
use super::mapped::{Mapped, Unfit, fits_only_instead_of};
use super::timebase::Timebase;
use crate::clock::{Clock, SECOND};
use crate::lane::Lane;
use crate::rate::Rate;
use crate::settings::Settings;
use crate::{Error, process};

/// A table's file, locked for as long as this lives.
pub(super) struct Held {
    pub file: File,
    pub path: PathBuf,
    /// Whether nobody else has it. That lasts while the folder's lock is held.
    pub alone: bool,
}

impl Held {
    pub(super) fn open(path: &Path, _turn: &Turn) -> Result<Option<Self>, Error> {
        folder::open(path)?.map(|file| Self::lock(file, path)).transpose()
    }

    fn lock(file: File, path: &Path) -> Result<Self, Error> {
        let alone = acquired(file.try_lock(), path)?;
        if alone {
            file.unlock().map_err(|cause| failed("unlock", path, cause))?;
        }
        if !acquired(file.try_lock_shared(), path)? {
            return Err(Error::Store(format!("another program has locked {path:?}")));
        }
        Ok(Self { file, path: path.to_owned(), alone })
    }

    pub(super) fn map(&self, clock: Clock) -> Result<Mapped, Unfit> {
        Mapped::open(&self.file, &self.path, clock, self.alone)
    }

    pub(super) fn explain(&self, unfit: Unfit) -> Error {
        match unfit {
            Unfit::System(error) => error,
            Unfit::Contents(why) => Error::Store(format!(
                "{:?} {why}; it starts clean once no process uses it, or choose another name",
                self.path
            )),
        }
    }

    /// Whether processes that start now will use some other table.
    pub(super) fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() == 0)
    }
}

pub(super) struct Attached {
    pub held: Held,
    pub mapped: Mapped,
    pub lane: Arc<Lane>,
}

/// One rate of a limiter, on its way to a table.
pub(super) struct Joining<'a> {
    pub folder: &'a Folder,
    pub settings: &'a Settings,
    pub subject: Subject,
    pub rate: Rate,
}

impl Joining<'_> {
    /// The table, which is unchanged if it existed. [`Self::start`] applies the rate to it.
    pub(super) fn find_or_make(&self) -> Result<(Held, Mapped), Error> {
        let path = self.folder.path().join(self.subject.file_name());
        let turn = self.folder.lock(self.settings.timeout)?;
        let Some(held) = Held::open(&path, &turn)? else { return self.make(&path, &turn, None) };
        // The audit of a table in use keeps nobody else waiting.
        let turn = held.alone.then_some(turn);
        let audited = held.map(self.clock()).and_then(|old| old.audit(held.alone).map(|()| old));
        match (audited, turn) {
            (Ok(old), None) => Ok((held, old)),
            (Ok(old), Some(turn)) if old.header.max_keys != self.settings.max_keys => {
                self.make(&path, &turn, Some((held, old)))
            }
            (Ok(mut old), Some(_turn)) => {
                self.follow_wall_clock(&held, &mut old)?;
                Ok((held, old))
            }
            (Err(Unfit::Contents(why)), Some(turn)) => {
                if !self.subject.name.manual_clock {
                    process::warn(&format!("{path:?} {why}; its counts start clean"));
                }
                drop(held);
                fs::remove_file(&path).map_err(|cause| failed("remove", &path, cause))?;
                self.make(&path, &turn, None)
            }
            (Err(unfit), _) => Err(held.explain(unfit)),
        }
    }

    pub(super) fn start(&self, held: Held, mapped: Mapped) -> Result<Attached, Error> {
        let lane = Arc::new(self.lane(&mapped)?);
        Ok(Attached { held, mapped, lane })
    }

    fn clock(&self) -> Clock {
        Clock::new(self.settings.clock.clone())
    }

    /// Sets the table's rate.
    fn lane(&self, mapped: &Mapped) -> Result<Lane, Error> {
        let (table, clock) = (mapped.share_table(), mapped.clock.clone());
        let lane = Lane::new(self.rate, self.subject.algorithm, table, clock, None)?;
        mapped.announce(self.rate);
        Ok(lane)
    }

    /// Makes a table, with the live keys of the one that it replaces.
    fn make(
        &self,
        path: &Path,
        turn: &Turn,
        old: Option<(Held, Mapped)>,
    ) -> Result<(Held, Mapped), Error> {
        self.remove_spent_tables(turn)?;
        let (subject, max_keys) = (self.subject.clone(), self.settings.max_keys);
        let (mut seed, mut drain, mut keys) = (process::random()?, 0, Vec::new());
        if let Some((held, old)) = old {
            (seed, drain, keys) = (old.header.seed, old.drain().0, old.live_keys().collect());
            // Otherwise it stays until the rename, so that a kill meanwhile loses nothing.
            if fits_only_instead_of(&held.file, max_keys) {
                fs::remove_file(path).map_err(|cause| failed("remove", path, cause))?;
            }
        }
        let draft = Held::lock(folder::create(&turn.draft)?, path)?;
        let new = Mapped::create(&draft.file, path, subject, max_keys, seed, self.clock())?;
        new.table.shared_word().store(drain);
        let lane = self.lane(&new)?;
        for (fingerprint, state) in keys {
            lane.table.insert(fingerprint, &lane, |_| state);
        }
        fs::rename(&turn.draft, path).map_err(|cause| failed("create", path, cause))?;
        Ok((draft, new))
    }

    /// A table outlives its processes, and the wall clock may have been set since it was made.
    fn follow_wall_clock(&self, held: &Held, mapped: &mut Mapped) -> Result<(), Error> {
        let here = Timebase::of(&self.clock());
        if here.drift(&mapped.header.timebase) > SECOND {
            mapped.header.timebase = here;
            mapped.header.write(&held.file).map_err(|cause| failed("write", &held.path, cause))?;
            mapped.clock.align(0, here.origin);
        }
        Ok(())
    }

    /// Frees the space of tables that no process has and that limit nobody.
    fn remove_spent_tables(&self, turn: &Turn) -> Result<(), Error> {
        for path in self.folder.files("", TABLE_SUFFIX)? {
            let Ok(Some(held @ Held { alone: true, .. })) = Held::open(&path, turn) else {
                continue;
            };
            let spent = match held.map(Clock::new(None)) {
                Ok(mapped) => mapped.live_keys().next().is_none(),
                // Any other may be of use to the build or the namespace that made it.
                Err(_) => {
                    Header::read(&held.file).is_ok_and(|header| header.subject.name.manual_clock)
                }
            };
            if spent {
                let _ = fs::remove_file(&path);
            }
        }
        Ok(())
    }
}
