//! Credit in hand: one word for each slot of a lane.
//!
//! Any thread may spend. Everything else is done under the lock of the lease book, so it races
//! only with spending, and each is one compare-and-swap: a unit is either spent or taken back.
//! The word carries part of the key's fingerprint, so a slot's next key cannot spend it.
//!
//! From the top: credit (32 bits), deadline (52), owner (37), renewal mark (7).

use crate::Error;
use crate::clock::Micros;
use crate::primitives::AtomicU128;
use crate::table::Zeroed;

const OWNER: u64 = (1 << 37) - 1;
const LATEST: Micros = (1 << 52) - 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Credit {
    pub amount: u32,
    /// On the lane's clock. Nothing is spent from then on.
    pub deadline: Micros,
    /// More is asked for when the amount falls below two to this power; zero for never.
    pub renew_below: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spent {
    pub left: u32,
    pub deadline: Micros,
    /// True for just one spender of each grant.
    pub wants_more: bool,
}

fn pack(credit: Credit, owner: u64) -> u128 {
    u128::from(credit.amount) << 96
        | u128::from(credit.deadline.min(LATEST)) << 44
        | u128::from(owner & OWNER) << 7
        | u128::from(credit.renew_below)
}

fn unpack(word: u128, owner: u64) -> Credit {
    if (word >> 7) as u64 & OWNER != owner & OWNER {
        return Credit::default();
    }
    Credit {
        amount: (word >> 96) as u32,
        deadline: (word >> 44) as u64 & LATEST,
        renew_below: word as u8 & 0x7f,
    }
}

pub(crate) struct Credits(Zeroed<AtomicU128>);

impl Credits {
    pub(crate) fn new(slots: usize) -> Result<Self, Error> {
        Zeroed::new(slots).map(Self)
    }

    /// `owner` is the key's fingerprint, here and below.
    pub(crate) fn get(&self, index: usize, owner: u64) -> Credit {
        unpack(self.0[index].load(), owner)
    }

    /// `is_before` says whether a deadline is still to come.
    #[inline]
    pub(crate) fn spend(
        &self,
        index: usize,
        owner: u64,
        cost: u32,
        is_before: impl Fn(Micros) -> bool,
    ) -> Option<Spent> {
        let mut word = self.0[index].load();
        loop {
            let credit = unpack(word, owner);
            let left = credit.amount.checked_sub(cost).filter(|_| is_before(credit.deadline))?;
            let wants_more = credit.renew_below != 0 && u64::from(left) < 1 << credit.renew_below;
            let renew_below = if wants_more { 0 } else { credit.renew_below };
            match self.0[index]
                .compare_exchange(word, pack(Credit { amount: left, renew_below, ..credit }, owner))
            {
                Ok(_) => return Some(Spent { left, deadline: credit.deadline, wants_more }),
                Err(newer) => word = newer,
            }
        }
    }

    /// Returns the credit that `change` replaced.
    pub(crate) fn update(
        &self,
        index: usize,
        owner: u64,
        change: impl Fn(Credit) -> Credit,
    ) -> Credit {
        let mut word = self.0[index].load();
        loop {
            let credit = unpack(word, owner);
            match self.0[index].compare_exchange(word, pack(change(credit), owner)) {
                Ok(_) => return credit,
                Err(newer) => word = newer,
            }
        }
    }

    /// Stops all spending, and returns what is unspent.
    pub(crate) fn suspend(&self, index: usize, owner: u64) -> u32 {
        self.update(index, owner, |credit| Credit { deadline: 0, ..credit }).amount
    }
}
