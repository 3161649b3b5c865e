//! Where one server listens.

use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Server {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

impl Server {
    /// A server that this one has named in a reply. An empty host means this server's own, and `?`
    /// means unknown.
    pub fn announced(&self, host: &str, port: u16) -> Option<Self> {
        let host = match (host, self) {
            ("", Self::Tcp { host, .. }) => host,
            ("" | "?", _) => return None,
            _ => host,
        };
        Some(Self::Tcp { host: host.to_ascii_lowercase(), port })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}
