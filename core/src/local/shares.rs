//! Permits in a table that processes share, any of which may die at any instruction.
//!
//! A key has a *total*, which decides, and a *share* for each process, which says whose they are. A
//! process raises its share before the total and lowers it after, so the shares of the living are
//! never less than what they hold. A refusal adds those up and lowers the total to that, which
//! frees what the dead held. The total's tally counts grants, and those made during the adding are
//! added too.
//!
//! A process that waits says so in its share, whose tally is then when it came and whose stamp is
//! when it last looked. A permit is left for each process that came earlier.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::holders::{Holders, ONE, count, milliseconds, stamp};
use crate::base::clock::Clock;
use crate::table::slot::{Contents, Entry, Swap};

/// The slot is a share, and its extra word is its owner. A total's is its key's fingerprint.
const SHARE: u128 = 0x100;
/// On a share, that its owner waits. On a total, that some process may.
const WAITS: u128 = 0x200;

const TALLY: u128 = (u32::MAX as u128) << 64;
const STAMP: u128 = (u32::MAX as u128) << 32;

/// A waiter that has not looked for this long has lost its place.
const PLACE_LIFE_MS: u32 = 500;

pub(crate) struct Shares(Holders);

/// The processes that were alive when the table had seen this many joins.
#[derive(Default)]
pub(crate) struct LiveProcesses {
    pub joins: u64,
    pub owners: Vec<u64>,
}

/// One process's request for a permit of one key.
#[derive(Clone, Copy)]
pub(crate) struct PermitRequest {
    pub fingerprint: u64,
    pub owner: u64,
    pub limit: u32,
    /// For one that waits, when it came, in the clock's milliseconds.
    pub arrived: Option<u32>,
}

/// The slots of a permit's total and share, and the total with it.
pub(crate) type Held = ([usize; 2], u32);

fn tally(state: u128) -> u32 {
    (state >> 64) as u32
}

fn share_of(fingerprint: u64, owner: u64) -> u64 {
    let product = u128::from(fingerprint ^ owner) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64 ^ owner.rotate_left(32)
}

impl Shares {
    #[cfg(all(test, tidegate_loom))]
    pub(crate) fn private(max_keys: usize, clock: Clock) -> Self {
        Self(Holders::private(max_keys, clock).unwrap())
    }

    /// With `max_keys`, makes a table in a file that has none; without, maps the one that is there,
    /// which must pass [`Self::audit`] before any other use. The first page is the caller's.
    #[cfg(not(tidegate_loom))]
    pub(crate) fn in_file(
        file: std::sync::Arc<std::fs::File>,
        path: &std::path::Path,
        max_keys: Option<usize>,
    ) -> std::io::Result<Self> {
        Ok(Self(Holders::over(super::file::table_in(file, path, max_keys)?, Clock::new(None))))
    }

    /// The error completes the sentence "The file ...".
    #[cfg(not(tidegate_loom))]
    pub(crate) fn audit(&self) -> Result<(), &'static str> {
        self.0.table.audit_extent()?;
        self.0.table.audit(false, |_| true)
    }

    pub(crate) fn now(&self) -> u32 {
        milliseconds(self.0.clock.now())
    }

    /// How many processes have joined. Read it before listing the living.
    pub(crate) fn joins(&self) -> u64 {
        self.0.table.extra().load(Acquire)
    }

    /// A process calls it once it would be listed, and before it takes anything.
    pub(crate) fn note_join(&self) {
        self.0.table.extra().fetch_add(1, AcqRel);
    }

    /// Takes a permit if one is free and no process waits.
    pub(crate) fn take_quickly(&self, want: PermitRequest) -> Option<Held> {
        let total = self.0.table.find_torn(want.fingerprint);
        let is_free =
            |total: Entry| total.flags() & WAITS == 0 && count(total.state()) < want.limit;
        total.is_none_or(is_free).then(|| self.take_within(want, want.limit))?
    }

    /// Frees what the dead held of the key, and takes a permit if that leaves one for each process
    /// that has waited longer. The error is the number of those.
    pub(crate) fn take(&self, want: PermitRequest, living: &LiveProcesses) -> Result<Held, u32> {
        let (limit, ahead) = match self.0.table.find(want.fingerprint) {
            Some(mut total) => {
                self.recount(&mut total, living);
                let ahead = self.waiting_ahead(&mut total, want, living);
                let limit = want.limit.saturating_sub(ahead);
                (Some(limit).filter(|limit| count(total.state()) < *limit), ahead)
            }
            None => (Some(want.limit), 0),
        };
        limit.and_then(|limit| self.take_within(want, limit)).ok_or(ahead)
    }

    fn take_within(&self, want: PermitRequest, limit: u32) -> Option<Held> {
        let raise = |share: &Entry| Some((share.state().wrapping_add(ONE), share.flags()));
        let share = self.change_share(want, raise)?.index();
        let raise = |total: &Entry| {
            let (state, grants) = (total.state(), tally(total.state()).wrapping_add(1));
            let raised = || (state + ONE) & !TALLY | u128::from(grants) << 64;
            (count(state) < limit).then(|| (raised(), total.flags()))
        };
        let fresh = Contents { word: 0, extra: want.fingerprint };
        let total = self.0.change(want.fingerprint, fresh, raise);
        if total.is_none() {
            self.0.give_back(share);
        }
        total.map(|total| ([total.index(), share], count(total.state())))
    }

    fn change_share(
        &self,
        PermitRequest { fingerprint, owner, .. }: PermitRequest,
        change: impl Fn(&Entry) -> Option<(u128, u128)>,
    ) -> Option<Entry<'_>> {
        self.0.change(share_of(fingerprint, owner), Contents { word: SHARE, extra: owner }, change)
    }

    pub(crate) fn give_back(&self, slots: [usize; 2]) {
        slots.into_iter().for_each(|slot| self.0.give_back(slot));
    }

    fn shares<'a>(
        &'a self,
        key: u64,
        living: &'a LiveProcesses,
    ) -> impl Iterator<Item = Entry<'a>> {
        living.owners.iter().filter_map(move |owner| self.0.table.find(share_of(key, *owner)))
    }

    fn recount(&self, total: &mut Entry, living: &LiveProcesses) {
        // Read after the total: whoever is counted in that has joined by now.
        if self.joins() != living.joins {
            return;
        }
        let (grants, shares) = (tally(total.state()), self.shares(total.extra(), living));
        let held = shares.fold(0_u32, |sum, share| sum.saturating_add(count(share.state())));
        loop {
            let most = held.saturating_add(tally(total.state()).wrapping_sub(grants));
            let lost = count(total.state()).saturating_sub(most);
            if lost == 0 || total.swap(total.state() - u128::from(lost) * ONE) != Swap::Changed {
                return;
            }
        }
    }

    fn waiting_ahead(&self, total: &mut Entry, want: PermitRequest, living: &LiveProcesses) -> u32 {
        if total.flags() & WAITS == 0 {
            return 0;
        }
        let (now, mut any, mut ahead) = (self.now(), false, 0);
        for share in self.shares(want.fingerprint, living) {
            let silence = (now.wrapping_sub(stamp(share.state())) as i32).unsigned_abs();
            if share.flags() & WAITS != 0 && silence < PLACE_LIFE_MS {
                let is_earlier =
                    |arrived: u32| arrived.wrapping_sub(tally(share.state())) as i32 > 0;
                any = true;
                ahead +=
                    u32::from(share.extra() != want.owner && want.arrived.is_none_or(is_earlier));
            }
        }
        if !any {
            // A waiter that this misses sets the flag again at its next look.
            total.swap_with_flags(total.state(), total.flags() & !WAITS);
        }
        ahead
    }

    /// Gives the process a place among those that wait, or without `arrived` takes it away.
    pub(crate) fn set_place(&self, want: PermitRequest) {
        let Some(arrived) = want.arrived else {
            let leave =
                |share: &Entry| (share.flags() & WAITS != 0).then(|| (share.state(), SHARE));
            self.change_share(want, leave);
            return;
        };
        let times = u128::from(arrived) << 64 | u128::from(self.now()) << 32;
        self.change_share(want, |it| Some((it.state() & !(TALLY | STAMP) | times, SHARE | WAITS)));
        if let Some(mut total) = self.0.table.find(want.fingerprint) {
            while total.flags() & WAITS == 0
                && total.swap_with_flags(total.state(), WAITS) == Swap::Changed
            {}
        }
    }

    /// Frees what the dead held of every key, so that its slots can be used again.
    pub(crate) fn sweep(&self, living: &LiveProcesses) {
        for mut entry in self.0.table.entries().filter(|entry| count(entry.state()) > 0) {
            if entry.flags() & SHARE == 0 {
                self.recount(&mut entry, living);
            } else if !living.owners.contains(&entry.extra()) && self.joins() == living.joins {
                entry.swap(entry.state() % ONE);
            }
        }
    }
}
