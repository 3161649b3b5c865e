//! The one error type of the crate.

use std::fmt;

/// Why a call failed. The message names the cause and never holds a password.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an argument is wrong, or the store does not offer the operation.
    Invalid(String),
    /// The store could not be reached, or refused.
    Store(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Invalid(message) | Self::Store(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Error {}
