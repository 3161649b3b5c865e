//! Why a call failed, whether it ran, and what to try next.

use std::fmt;

use redis::{ServerError, Value};

use super::server::Server;

pub(crate) type Reply = Result<Value, Fault>;

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub kind: FaultKind,
    /// Names the server and the cause, and never a password.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FaultKind {
    /// Never sent, or refused by the server before it ran.
    NotApplied,
    /// Sent and not answered, or a script that failed part of the way through.
    MaybeApplied,
    /// The URL does not fit the server: its password, user, permissions, certificate, database,
    /// service name, scheme or version. Waiting will not help.
    Credentials,
    /// Its keys are in several slots, and the server keeps slots apart. Nothing was applied.
    CrossSlot,
}

impl Fault {
    pub(super) fn new(kind: FaultKind, server: &Server, cause: impl fmt::Display) -> Self {
        Self { kind, message: format!("Redis at {server}: {cause}") }
    }

    pub(super) fn no_thread(error: std::io::Error) -> Self {
        Self { kind: FaultKind::NotApplied, message: format!("cannot start a thread: {error}") }
    }

    /// For a call whose reply went to the parent of a fork, or whose I/O thread is stuck in a
    /// callback.
    pub(super) fn lost() -> Self {
        let message = "the reply from Redis was not delivered to this process in time".into();
        Self { kind: FaultKind::MaybeApplied, message }
    }

    pub(super) fn closed() -> Self {
        Self {
            kind: FaultKind::NotApplied,
            message: "the connection to Redis has been closed".into(),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// A fault on one server, and what routing can do about it.
pub(super) struct ServerFault {
    pub fault: Fault,
    pub remedy: Remedy,
}

pub(super) enum Remedy {
    None,
    /// The server does not have the script.
    SendSource,
    /// The slot belongs to that server now.
    Moved(Server),
    /// The slot is on its way to that server, and the keys are not here.
    Ask(Server),
    /// The keys are split between the two ends of a migration.
    TryAgain,
    /// The server is unreachable or no longer a primary.
    Relocate,
}

impl ServerFault {
    pub fn relocate(fault: Fault) -> Self {
        Self { fault, remedy: Remedy::Relocate }
    }

    pub fn from_reply(server: &Server, error: &ServerError, may_half_apply: bool) -> Self {
        use FaultKind::{Credentials, CrossSlot, MaybeApplied, NotApplied};

        let detail = error.details().unwrap_or_default();
        let redirect =
            |to: fn(Server) -> Remedy| redirect_target(detail, server).map_or(Remedy::Relocate, to);
        let (kind, remedy) = match effective_code(error.code(), detail) {
            "MOVED" => (NotApplied, redirect(Remedy::Moved)),
            "ASK" => (NotApplied, redirect(Remedy::Ask)),
            "NOSCRIPT" => (NotApplied, Remedy::SendSource),
            "CROSSSLOT" => (CrossSlot, Remedy::None),
            // Redis Enterprise's proxy.
            "ERR" if detail.starts_with("CROSSSLOT") => (CrossSlot, Remedy::None),
            "TRYAGAIN" => (NotApplied, Remedy::TryAgain),
            "READONLY" | "MASTERDOWN" | "CLUSTERDOWN" | "UNBLOCKED" | "LOADING" | "BUSY"
            | "NOREPLICAS" => (NotApplied, Remedy::Relocate),
            "NOAUTH" | "WRONGPASS" | "NOPERM" => (Credentials, Remedy::None),
            // Inside a script these stop the first write or none.
            "OOM" | "MISCONF" => (NotApplied, Remedy::None),
            // A script that fails is not rolled back.
            _ if may_half_apply => (MaybeApplied, Remedy::None),
            _ => (NotApplied, Remedy::None),
        };
        Self { fault: Fault::new(kind, server, describe(error)), remedy }
    }
}

impl From<Fault> for ServerFault {
    fn from(fault: Fault) -> Self {
        Self { fault, remedy: Remedy::None }
    }
}

impl From<ServerFault> for Fault {
    fn from(failure: ServerFault) -> Self {
        failure.fault
    }
}

pub(super) fn describe(error: &ServerError) -> String {
    format!("{} {}", error.code(), error.details().unwrap_or_default().trim_end())
}

/// The server in the detail of a MOVED or an ASK: `3999 127.0.0.1:6381`.
fn redirect_target(detail: &str, sender: &Server) -> Option<Server> {
    let (host, port) = detail.split_once(' ')?.1.rsplit_once(':')?;
    sender.announced(host.trim_matches(['[', ']']), port.parse().ok()?)
}

/// Redis wraps some refusals inside a script in a generic error, and 6.2 wraps them all.
fn effective_code<'a>(code: &'a str, detail: &str) -> &'a str {
    const WRAPPED: [(&str, &str); 6] = [
        ("READONLY ", "READONLY"),
        ("OOM command not allowed", "OOM"),
        ("MISCONF ", "MISCONF"),
        ("NOREPLICAS ", "NOREPLICAS"),
        ("The user executing the script", "NOPERM"),
        ("ACL failure in script", "NOPERM"),
    ];
    let wrapped = WRAPPED.iter().find(|(text, _)| code == "ERR" && detail.contains(text));
    wrapped.map_or(code, |(_, code)| code)
}
