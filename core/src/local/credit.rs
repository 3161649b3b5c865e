//! Credit in hand: one word for each slot of a table.
//!
//! Any thread may spend. Everything else is done under the lock of the table's leases, so it races
//! only with spending. Each change is one compare-and-swap, so a unit is either spent or taken
//! back. The word carries part of the key's fingerprint, so a slot's next key cannot spend it.
//!
//! From the top: credit (32 bits), deadline (52), owner (37), renewal threshold (7).

use super::signals::Notify;
use crate::base::atomic::AtomicU128;
use crate::base::clock::{Micros, SECOND};
use crate::table::column::Column;
use crate::table::slot_set::SlotSet;

/// A node spends a grant for this long, and renews one in use when half of it has passed.
pub(crate) const LIFETIME: Micros = 2 * SECOND;

const OWNER: u64 = (1 << 37) - 1;
const RENEWAL: u128 = 0x7f;
const LATEST: Micros = (1 << 52) - 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Credit {
    pub amount: u32,
    /// On the table's clock. Nothing is spent from then on.
    pub deadline: Micros,
    /// More is asked for when the amount falls below two to this power; zero for never.
    pub renew_below: u8,
}

fn pack(credit: Credit, owner: u64) -> u128 {
    u128::from(credit.amount) << 96
        | u128::from(credit.deadline.min(LATEST)) << 44
        | u128::from(owner & OWNER) << 7
        | u128::from(credit.renew_below)
}

#[inline(always)]
fn unpack(word: u128, owner: u64) -> Credit {
    if (word >> 7) as u64 & OWNER != owner & OWNER {
        return Credit::default();
    }
    Credit {
        amount: (word >> 96) as u32,
        deadline: (word >> 44) as u64 & LATEST,
        renew_below: (word & RENEWAL) as u8,
    }
}

pub(crate) struct Credits {
    words: Column<AtomicU128>,
    running_low: SlotSet,
    /// Wakes the sync thread when a key wants more credit.
    pub notify: Notify,
}

impl Credits {
    /// For a table of this many slots at most.
    pub(super) fn new(slots: usize) -> Self {
        Self {
            words: Column::flat(slots),
            running_low: SlotSet::default(),
            notify: Notify::default(),
        }
    }

    pub(super) fn reserve(&self, slots: usize) -> bool {
        self.words.map(slots).is_ok() && self.running_low.reserve(slots)
    }

    /// A forked child inherits no credit.
    pub(super) fn clear(&self, slots: usize) {
        self.words.iter(slots).filter(|word| word.load() != 0).for_each(|word| word.store(0));
        self.running_low.drain(slots, |_| {});
    }

    /// `owner` is the key's fingerprint, here and below.
    pub(crate) fn get(&self, slot: usize, owner: u64) -> Credit {
        unpack(self.words.get(slot).map_or(0, AtomicU128::load), owner)
    }

    /// `is_before` says whether a deadline is still to come.
    #[inline(always)]
    pub(super) fn spend(
        &self,
        slot: usize,
        owner: u64,
        cost: u64,
        is_before: impl Fn(Micros) -> bool,
    ) -> Option<Credit> {
        let (cell, cost) = (self.words.get(slot)?, u32::try_from(cost).ok()?);
        // If the halves are torn, the caller's next look finds the credit that this one missed.
        let mut word = cell.load_halves();
        loop {
            let credit = unpack(word, owner);
            // Even a cost of 0 needs some: with none, the key may be over its limit.
            let is_usable = |_: &u32| credit.amount > 0 && is_before(credit.deadline);
            let amount = credit.amount.checked_sub(cost).filter(is_usable)?;
            // True for just one spender of each grant.
            let wants_more = credit.renew_below != 0 && amount >> credit.renew_below == 0;
            let spent = (word & if wants_more { !RENEWAL } else { !0 }) - (u128::from(cost) << 96);
            match cell.compare_exchange(word, spent) {
                Ok(_) if wants_more => self.notify.wake(self.running_low.insert(slot)),
                Ok(_) => {}
                Err(newer) => {
                    word = newer;
                    continue;
                }
            }
            return Some(Credit { amount, ..credit });
        }
    }

    /// Returns the credit that `change` replaced.
    pub(crate) fn update(
        &self,
        slot: usize,
        owner: u64,
        change: impl Fn(Credit) -> Credit,
    ) -> Credit {
        let Some(cell) = self.words.get(slot) else { return Credit::default() };
        let mut word = cell.load();
        loop {
            let credit = unpack(word, owner);
            match cell.compare_exchange(word, pack(change(credit), owner)) {
                Ok(_) => return credit,
                Err(newer) => word = newer,
            }
        }
    }

    /// Stops all spending, and returns what is unspent.
    pub(crate) fn suspend(&self, slot: usize, owner: u64) -> u32 {
        self.update(slot, owner, |credit| Credit { deadline: 0, ..credit }).amount
    }

    /// Visits, among the first `slots`, those whose keys have asked for more since the last call.
    pub(crate) fn drain_running_low(&self, slots: usize, visit: impl FnMut(usize)) {
        self.running_low.drain(slots, visit);
    }
}
