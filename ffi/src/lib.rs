//! The C library. The doc comments of the exports become `include/tidegate.h`, and each unsafe
//! export is sound for a caller who keeps to that header.

#![allow(non_camel_case_types)]

#[cfg(panic = "abort")]
compile_error!("libtidegate turns panics into errors, so it needs panic = \"unwind\"");

mod admin;
mod arena;
mod arguments;
mod checks;
mod clock;
mod controls;
mod decision;
mod error;
mod http;
mod in_flight;
mod incidents;
mod limiter;
mod logging;
mod nonblocking;
mod options;
mod pacer;
mod pacing;
mod pending;
mod quota;
mod reports;
