//! Keys, and the bytes that each kind is counted by.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::fingerprint::Hasher;
use super::spelling;

/// Whom a check is counted against: any bytes. A string is its UTF-8, and an integer or an
/// address is its usual text, so `7` and `"7"` are one key.
pub trait Key {
    /// Calls `with` on the key's bytes.
    fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R;

    /// The fingerprint of those bytes, which some keys can give without spelling them.
    #[doc(hidden)]
    #[inline]
    fn fingerprint(&self, hasher: &Hasher) -> u64 {
        self.with_bytes(|bytes| hasher.fingerprint(bytes))
    }
}

/// A key of any type. Most checks need only its fingerprint, and so never ask for its bytes.
pub(crate) trait AnyKey {
    fn visit_bytes(&self, visit: &mut dyn FnMut(&[u8]));
}

impl<K: Key> AnyKey for K {
    fn visit_bytes(&self, visit: &mut dyn FnMut(&[u8])) {
        self.with_bytes(visit);
    }
}

impl dyn AnyKey + '_ {
    #[inline]
    pub(crate) fn with_bytes<R>(&self, mut with: impl FnMut(&[u8]) -> R) -> R {
        let mut output = None;
        self.visit_bytes(&mut |bytes| output = Some(with(bytes)));
        output.expect("a key has bytes")
    }
}

impl<K: Key + ?Sized> Key for &K {
    #[inline]
    fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R {
        (**self).with_bytes(with)
    }

    #[inline]
    fn fingerprint(&self, hasher: &Hasher) -> u64 {
        (**self).fingerprint(hasher)
    }
}

impl<const N: usize> Key for [u8; N] {
    #[inline]
    fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R {
        with(self)
    }
}

macro_rules! keys {
    ($($type:ty),+ => |$key:ident, $with:ident| $body:expr) => {$(
        impl Key for $type {
            #[inline]
            fn with_bytes<R>(&self, $with: impl FnOnce(&[u8]) -> R) -> R {
                let $key = self;
                $body
            }
        }
    )+};
}

keys!([u8], Vec<u8> => |key, with| with(key));
keys!(str, String, Box<str>, Cow<'_, str> => |key, with| with(key.as_bytes()));
keys!(Ipv6Addr => |key, with| with(spelling::ipv6(*key, &mut [0; spelling::IPV6_ROOM])));

macro_rules! numbers {
    ($($type:ty),+) => {$(
        impl Key for $type {
            #[inline]
            fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R {
                with(itoa::Buffer::new().format(*self).as_bytes())
            }

            #[inline]
            fn fingerprint(&self, hasher: &Hasher) -> u64 {
                let as_number = u64::try_from(*self).ok().and_then(|value| hasher.of_number(value));
                as_number.unwrap_or_else(|| self.with_bytes(|bytes| hasher.of_any(bytes)))
            }
        }
    )+};
}

numbers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

impl Key for Ipv4Addr {
    #[inline]
    fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R {
        let (text, len) = spelling::dotted(*self);
        with(&text.to_le_bytes()[..len])
    }

    #[inline]
    fn fingerprint(&self, hasher: &Hasher) -> u64 {
        let (text, len) = spelling::dotted(*self);
        match len {
            0..8 => hasher.of_any(&text.to_le_bytes()[..len]),
            _ => hasher.of_words(len.min(16), |at| (text >> (8 * at)) as u64),
        }
    }
}

impl Key for IpAddr {
    #[inline]
    fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R {
        match self {
            Self::V4(address) => address.with_bytes(with),
            Self::V6(address) => address.with_bytes(with),
        }
    }

    #[inline]
    fn fingerprint(&self, hasher: &Hasher) -> u64 {
        match self {
            Self::V4(address) => address.fingerprint(hasher),
            Self::V6(address) => address.fingerprint(hasher),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_is_its_text(key: impl Key + ToString) {
        let text = key.to_string();
        key.with_bytes(|bytes| assert_eq!(bytes, text.as_bytes(), "{text}"));
        for hasher in [Hasher::new(7), Hasher::with_numbers(7)] {
            assert_eq!(key.fingerprint(&hasher), hasher.fingerprint(text.as_bytes()), "{text}");
        }
    }

    #[test]
    fn a_number_is_its_usual_text() {
        let mut dice = fastrand::Rng::with_seed(1);
        let powers = (0..20).map(|power| 10_u64.pow(power)).flat_map(|it| [it - 1, it, it + 1]);
        (0..100_000).chain(powers).chain([u64::MAX]).for_each(assert_is_its_text);
        (0..10_000).for_each(|upper| assert_is_its_text(upper * 10_000 + 9_999));
        for _ in 0..200_000 {
            assert_is_its_text(dice.u64(..) >> dice.u32(..64));
            assert_is_its_text(dice.i128(..) >> dice.u32(..128));
        }
    }

    #[test]
    fn other_spellings_of_a_number_are_other_keys() {
        let hasher = Hasher::with_numbers(7);
        let past_the_largest = "18446744073709551616";
        let texts = ["0", "00", "7", "07", "+7", "-7", "7 ", "7:", "/7", "", past_the_largest];
        let long = ["12345678", "012345678", "1234567:", "12345678/", "1234567890123456:"];
        let bytes = [7_u64.to_le_bytes(), 7_u64.to_be_bytes()];
        let keys = texts.iter().chain(&long).map(|text| text.as_bytes());
        let keys: Vec<_> = keys.chain(bytes.iter().map(|bytes| &bytes[..])).collect();
        let prints =
            std::collections::BTreeSet::from_iter(keys.iter().map(|it| hasher.fingerprint(it)));
        assert_eq!(prints.len(), keys.len());
        for key in keys.into_iter().filter(|key| !matches!(*key, b"0" | b"7" | b"12345678")) {
            assert_eq!(hasher.fingerprint(key), Hasher::new(7).fingerprint(key), "{key:?}");
        }
    }

    #[test]
    fn an_address_is_its_usual_text() {
        let mut dice = fastrand::Rng::with_seed(1);
        for zeros in (0..=u8::MAX).cycle().take(100_000) {
            let v4 = Ipv4Addr::from([(); 4].map(|()| dice.u8(..) >> dice.u32(..8)));
            let group =
                |place| (dice.u16(..) >> dice.u32(..16)).max(1) * u16::from(zeros >> place & 1);
            let v6 = Ipv6Addr::from(std::array::from_fn::<u16, 8, _>(group));
            let addresses = [IpAddr::V4(v4), v6.into(), v4.to_ipv6_mapped().into()];
            addresses.into_iter().for_each(assert_is_its_text);
        }
    }
}
