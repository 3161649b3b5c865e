//! The controls that have an entry each, apart from any head: networks, exemptions, the cap on a
//! limiter's rates, what `top` has asked for, and a key's history of bans.
//!
//! A record's state is its end, its [kind](Effect::kind) and a detail. The kind also names its
//! part, so a scan of the table can read every record back. A set of bits says which kinds are in
//! use, so that a check looks only for networks of the lengths that exist. A writer sets that bit
//! first.

use super::controls::{Controls, pack_part, unpack_part};
use super::side_table::LISTED_PARTS;
use crate::base::clock::{MILLISECOND, Micros};
use crate::base::digest::Digest;
use crate::base::network::Network;
use crate::limit::control::{Action, Control, EVERY_KEY, Effect, Sample};
use crate::limit::state::State;

/// The subject whose parts from 1 have the kinds in use, 64 in each.
const KINDS: Digest = Digest(2);
const KIND_SHIFT: u32 = 56;

fn part_of(kind: u8) -> u64 {
    LISTED_PARTS | u64::from(kind)
}

fn kind_of(state: State) -> u8 {
    (unpack_part(state).1 >> KIND_SHIFT) as u8
}

impl Controls {
    /// Whether a record is a key's history of bans, which may be lost if room is short.
    pub(super) fn is_ban_history(state: State) -> bool {
        kind_of(state) == Effect::NO_BANS.kind()
    }

    /// When a record ends, and its detail.
    #[inline]
    pub(super) fn record(&self, subject: Digest, like: &Effect) -> (Micros, u64) {
        let (ends, value) = unpack_part(self.side().get(subject, part_of(like.kind())));
        (ends, value & ((1 << KIND_SHIFT) - 1))
    }

    /// The control in a record. Its end is zero if it is over.
    pub(super) fn recorded(&self, subject: Digest, like: &Effect, now: Micros) -> Control {
        let (ends, detail) = self.record(subject, like);
        let effect = match *like {
            Effect::Network { bits, .. } => Effect::Network { bits, is_exempt: detail != 0 },
            Effect::Bans { .. } => {
                Effect::Bans { count: detail as u8, length: (detail >> 8) * MILLISECOND }
            }
            Effect::AtMost(_) => Effect::AtMost(self.rates_of(subject, like, now)),
            _ => like.clone(),
        };
        Control { subject, effect, ends: if ends > now { ends } else { 0 } }
    }

    /// The control in this slot, if it holds a record.
    pub(super) fn recorded_at(&self, slot: usize, now: Micros) -> Option<Control> {
        let (subject, state) = self.side().listed_at(slot, |state| part_of(kind_of(state)))?;
        Some(self.recorded(subject, &Effect::of_kind(kind_of(state))?, now))
    }

    pub(super) fn slot_of_record(&self, control: &Control) -> Option<usize> {
        let found =
            self.side().update(control.subject, part_of(control.effect.kind()), self, |it| it);
        found.filter(|(_, state)| *state != 0).map(|(slot, _)| slot)
    }

    /// Returns its slot, or `None` if there is no room.
    pub(super) fn write_record(
        &self,
        action: Action,
        control: &Control,
        ends: Micros,
    ) -> Option<usize> {
        let kind = control.effect.kind();
        let detail = match control.effect {
            Effect::Network { is_exempt, .. } => is_exempt.into(),
            Effect::Bans { count, length } => (length / MILLISECOND) << 8 | u64::from(count),
            _ => 0,
        };
        if ends != 0 && matches!(control.effect, Effect::Network { .. } | Effect::Sample(_)) {
            self.side().update(KINDS, 1 + u64::from(kind / 64), self, |state| {
                let (until, kinds) = unpack_part(state);
                pack_part(until.max(ends), kinds | 1 << (kind % 64))
            })?;
        }
        let change = |state| match action {
            Action::Extend if unpack_part(state).0 >= ends => state,
            _ if state == 0 && ends == 0 => 0,
            _ => pack_part(ends, u64::from(kind) << KIND_SHIFT | detail),
        };
        Some(self.side().update(control.subject, part_of(kind), self, change)?.0)
    }

    /// Those of these kinds that networks or samples may have, highest first.
    fn kinds_in_use(&self, first: u8, last: u8) -> impl Iterator<Item = u8> {
        (first / 64..=last / 64)
            .rev()
            .flat_map(move |word| {
                let mut kinds = unpack_part(self.side().get(KINDS, 1 + u64::from(word))).1;
                let next = move || kinds.checked_ilog2().inspect(|bit| kinds ^= 1 << bit);
                std::iter::from_fn(next).map(move |bit| word * 64 + bit as u8)
            })
            .filter(move |kind| (first..=last).contains(kind))
    }

    /// For each network around a client, the narrowest first: when its control ends, and whether
    /// that is an exemption.
    pub(super) fn networks_around(&self, client: Network) -> impl Iterator<Item = (Micros, bool)> {
        let lengths = client.outer_lengths();
        let [first, last] =
            [lengths.start(), lengths.end()].map(|bits| Effect::FIRST_NETWORK + bits);
        self.kinds_in_use(first, last).map(move |kind| {
            let Network { address, bits } =
                Network::new(client.address, kind - Effect::FIRST_NETWORK);
            let (ends, detail) =
                self.record(Digest(address), &Effect::Network { bits, is_exempt: false });
            (ends, detail != 0)
        })
    }

    /// What `top` is having the limiter sample.
    pub(super) fn samples(&self, now: Micros) -> impl Iterator<Item = Sample> {
        let effects = self.kinds_in_use(0, Effect::FIRST_NETWORK - 1).filter_map(Effect::of_kind);
        effects.filter_map(move |effect| match effect {
            Effect::Sample(sample) if self.record(EVERY_KEY, &effect).0 > now => Some(sample),
            _ => None,
        })
    }
}
