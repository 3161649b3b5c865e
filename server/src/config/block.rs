//! The configuration as it is written, with the place of each part.

use std::fmt;

use serde::Deserialize;
use serde_json::{Map, Value};
use serde_saphyr::{Location, Spanned};

use crate::Result;

/// Defines [`Block`] and, from the same list, the keys that one has.
macro_rules! block {
    ($($key:ident: $type:ty,)+) => {
        /// A mapping at any depth. envoyproxy/ratelimit knows one set of keys for the whole file and
        /// ignores one that is out of place, so files that work there can have such keys.
        #[derive(Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct Block {
            $(pub $key: Field<$type>,)+
        }

        impl Block {
            pub fn keys(&self) -> impl Iterator<Item = (&'static str, Position)> {
                let keys = [$((stringify!($key), self.$key.as_ref().map(|it| it.position)),)+];
                keys.into_iter().filter_map(|(key, position)| Some((key, position?)))
            }
        }
    };
}

block! {
    domain: Box<str>,
    descriptors: List,
    key: Box<str>,
    value: Box<str>,
    rate_limit: Block,
    shadow_mode: bool,
    quota_mode: bool,
    share_threshold: bool,
    detailed_metric: bool,
    value_to_metric: bool,
    metadata: Map<String, Value>,
    unit: Box<str>,
    requests_per_unit: u32,
    unlimited: bool,
    name: Box<str>,
    replaces: List,
    rate: Box<str>,
    algorithm: Box<str>,
    mode: Box<str>,
    on_outage: Box<str>,
    time_zone: Box<str>,
}

pub type Field<T> = Option<Box<Located<T>>>;
pub type List = Box<[Located<Block>]>;

/// A fraction of the size of the parser's own `Spanned`, which adds up over 100,000 rules.
#[derive(Deserialize)]
#[serde(from = "Spanned<T>")]
pub struct Located<T> {
    pub value: T,
    pub position: Position,
}

impl<T> From<Spanned<T>> for Located<T> {
    fn from(spanned: Spanned<T>) -> Self {
        Self { value: spanned.value, position: spanned.referenced.into() }
    }
}

/// Counted from 1.
#[derive(Clone, Copy, PartialEq)]
pub struct Position {
    line: u32,
    column: u32,
}

impl Position {
    /// For what does not come from a file.
    pub const NONE: Self = Self { line: 0, column: 0 };
}

impl From<Location> for Position {
    fn from(location: Location) -> Self {
        Self { line: location.line() as u32, column: location.column() as u32 }
    }
}

pub fn text(field: &Field<Box<str>>) -> &str {
    field.as_ref().map_or("", |it| &it.value)
}

pub fn flag(field: &Field<bool>) -> bool {
    field.as_ref().is_some_and(|it| it.value)
}

pub fn list(field: &Field<List>) -> &[Located<Block>] {
    field.as_ref().map_or(&[], |it| &it.value)
}

/// A position in a file or an xDS resource. Prints as `file:line:column`.
#[derive(Clone, Copy)]
pub struct Place<'s>(pub &'s str, pub Position);

impl Place<'_> {
    /// The place of a field, if it is there, and otherwise this one.
    pub fn of<T>(self, field: &Field<T>) -> Self {
        Self(self.0, field.as_ref().map_or(self.1, |it| it.position))
    }

    pub fn error<T>(self, problem: impl fmt::Display) -> Result<T> {
        Err(format!("{self}: {problem}"))
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Position::NONE => f.write_str(self.0),
            Position { line, column } => write!(f, "{}:{line}:{column}", self.0),
        }
    }
}
