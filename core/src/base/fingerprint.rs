//! A key's keyed 64-bit hash: rapidhash v3 of its text, the same in every build given the seed.

use rapidhash::v3::{RapidSecrets, rapidhash_v3_inline, rapidhash_v3_seeded};

use super::spelling::parse_number;

/// In each of four bytes, a bit that every digit has and a dot lacks.
const DIGIT_BITS: u32 = 0x1010_1010;

/// Turns keys into fingerprints.
#[derive(Clone, Copy)]
pub struct Hasher {
    secrets: RapidSecrets,
    hashes_numbers: bool,
}

#[inline(always)]
fn multiply(a: u64, b: u64) -> (u64, u64) {
    let product = u128::from(a) * u128::from(b);
    (product as u64, (product >> 64) as u64)
}

#[inline(always)]
fn fold(a: u64, b: u64) -> u64 {
    let (low, high) = multiply(a, b);
    low ^ high
}

impl Hasher {
    /// The seed must be secret, since clients choose their keys.
    pub(crate) fn new(seed: u64) -> Self {
        Self { secrets: RapidSecrets::seed(seed), hashes_numbers: false }
    }

    /// A hasher that hashes an integer as a number, and parses text that spells one to match. It is
    /// not for a file, since files hold the hashes of text.
    pub(crate) fn with_numbers(seed: u64) -> Self {
        Self { hashes_numbers: true, ..Self::new(seed) }
    }

    #[inline]
    pub(crate) fn fingerprint(&self, key: &[u8]) -> u64 {
        // The lengths of IPv4 text, whose dot shows within four bytes that it is no number.
        if let (8..=16, Some(start)) = (key.len(), key.first_chunk())
            && !u32::from_le_bytes(*start) & DIGIT_BITS != 0
        {
            return rapidhash_v3_inline::<true, false, false>(key, &self.secrets);
        }
        self.of_any(key)
    }

    /// [`Self::fingerprint`] for any key, out of line.
    #[inline(never)]
    pub(crate) fn of_any(&self, key: &[u8]) -> u64 {
        #[inline(never)]
        fn long(key: &[u8], secrets: &RapidSecrets) -> u64 {
            rapidhash_v3_seeded(key, secrets)
        }
        let word_at =
            |at: usize| u64::from_le_bytes(*key[at..].first_chunk().expect("within the length"));
        // By range, so that each usual length runs straight through.
        match key.len() {
            21..=64 => self.of_words(key.len(), word_at),
            65.. => long(key, &self.secrets),
            _ => match parse_number(key).and_then(|value| self.of_number(value)) {
                Some(fingerprint) => fingerprint,
                None if key.len() > 16 => self.of_words(key.len(), word_at),
                None => rapidhash_v3_inline::<true, false, false>(key, &self.secrets),
            },
        }
    }

    /// `None` if the number's text must be hashed.
    #[inline]
    pub(crate) fn of_number(&self, value: u64) -> Option<u64> {
        // As if of a length that no key has, so that no bytes can be chosen to match.
        const LENGTH: u64 = 1 << 63;
        self.hashes_numbers.then(|| self.finish(value, value ^ self.secrets.seed ^ LENGTH, LENGTH))
    }

    #[inline(always)]
    fn finish(&self, first: u64, last: u64, length: u64) -> u64 {
        let secret = self.secrets.secrets[1];
        let (low, high) = multiply(first ^ secret, last);
        fold(low ^ 0xaaaa_aaaa_aaaa_aaaa, high ^ secret ^ length)
    }

    /// The fingerprint of 8 to 64 bytes, given the eight from any offset. Text that was just
    /// written in pieces would stall the processor if it were read back from memory, and the
    /// library takes nothing but memory.
    #[inline(always)]
    pub(crate) fn of_words(&self, len: usize, word_at: impl Fn(usize) -> u64) -> u64 {
        let (RapidSecrets { mut seed, secrets }, length) = (self.secrets, len as u64);
        let first = if len <= 16 {
            seed ^= length;
            word_at(0)
        } else {
            seed = fold(word_at(0) ^ secrets[2], word_at(8) ^ seed);
            if len > 32 {
                seed = fold(word_at(16) ^ secrets[2], word_at(24) ^ seed);
            }
            if len > 48 {
                seed = fold(word_at(32) ^ secrets[1], word_at(40) ^ seed);
            }
            word_at(len - 16) ^ length
        };
        self.finish(first, word_at(len - 8) ^ seed, length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_hashes_as_the_library_does() {
        let mut dice = fastrand::Rng::with_seed(1);
        for len in (0..300).cycle().take(30_000) {
            let (hasher, key) =
                (Hasher::new(dice.u64(..)), Vec::from_iter((0..len).map(|_| dice.u8(..))));
            assert_eq!(
                hasher.fingerprint(&key),
                rapidhash_v3_seeded(&key, &hasher.secrets),
                "{len}"
            );
        }
    }
}
