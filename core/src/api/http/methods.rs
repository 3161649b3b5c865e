//! Sets of request methods.

use std::str::FromStr;

use crate::base::error::Error;
use crate::base::text::{quoted, trim};

/// Only these can be named, since a misspelled one would leave its requests unlimited.
const NAMES: [&str; 20] = [
    "GET",
    "POST",
    "HEAD",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "QUERY",
    "CONNECT",
    "TRACE",
    "PURGE",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
];

/// Request methods, in any letter case. `GET` covers `HEAD`, for which frameworks run the same
/// handler. The default is every method.
///
/// ```
/// let methods: tidegate::http::Methods = "GET, POST".parse()?;
/// assert!(methods.contains(b"HEAD") && !methods.contains(b"PUT"));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Methods(u32);

impl Methods {
    /// Every method, with those that cannot be named.
    pub const ALL: Self = Self(u32::MAX);
    const GET: Self = Self(1);
    const HEAD: Self = Self(1 << 2);

    /// An entry may hold several, parted by commas, bars or white space. There must be one.
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let mut methods = Self(0);
        for entry in entries {
            for word in trim(entry.as_ref()).split([',', '|']).flat_map(str::split_whitespace) {
                methods.0 |= Self::named(word.as_bytes()).ok_or_else(|| unknown(word))?.0;
            }
        }
        match methods.0 {
            0 => Err(Error::Invalid("no method is named, so nothing would be limited".into())),
            _ => Ok(methods),
        }
    }

    /// Whether a request of this method is covered.
    #[inline]
    pub fn contains(self, method: &[u8]) -> bool {
        self == Self::ALL || self.overlaps(Self::covering(method))
    }

    #[inline]
    pub(super) fn named(method: &[u8]) -> Option<Self> {
        let position = NAMES.iter().position(|name| method.eq_ignore_ascii_case(name.as_bytes()));
        position.map(|position| Self(1 << position))
    }

    /// The named methods that cover a request of this method: `HEAD` is covered by `GET` too.
    #[inline]
    pub(super) fn covering(method: &[u8]) -> Self {
        match Self::named(method) {
            Some(Self::HEAD) => Self(Self::HEAD.0 | Self::GET.0),
            Some(named) => named,
            None => Self(1 << NAMES.len()),
        }
    }

    #[inline]
    pub(super) fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Each named method as a set of its own. `ALL` stays whole.
    pub(super) fn each(self) -> Vec<Self> {
        let single = (0..NAMES.len()).map(|position| Self(1 << position));
        if self == Self::ALL { vec![self] } else { single.filter(|it| it.overlaps(self)).collect() }
    }

    /// Ranks a set from [`each`](Self::each): the fewer requests it covers, the lower.
    pub(super) fn breadth(self) -> u8 {
        match self {
            Self::ALL => 2,
            Self::GET => 1,
            _ => 0,
        }
    }
}

fn unknown(word: &str) -> Error {
    let usual = NAMES[..7].join(", ");
    Error::Invalid(format!("unknown method {}; the usual ones are {usual}", quoted(word)))
}

impl Default for Methods {
    fn default() -> Self {
        Self::ALL
    }
}

impl FromStr for Methods {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        Self::new([list])
    }
}
