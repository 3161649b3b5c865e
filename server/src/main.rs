//! The `tidegate-server` program: Envoy's rate limit protocol over Tidegate's limiters.

mod charging;
mod config;
mod connections;
mod counter;
#[cfg(test)]
mod fuzz;
mod grpc;
mod health;
mod http;
mod judge;
mod log;
mod metrics;
mod names;
mod prometheus;
mod reload;
mod response;
mod rules;
mod schema;
mod serve;
mod service;
mod settings;
mod stand_in;
mod tls;
mod units;
mod xds;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::config::{Config, Files};
use crate::log::log;
use crate::reload::Source;
use crate::settings::Settings;

/// The error is a message for the operator.
type Result<T = ()> = std::result::Result<T, String>;

fn main() -> ExitCode {
    // Exit flushes every limiter that is still open, under one deadline.
    run().map_or_else(
        |problem| {
            log(problem);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result {
    let settings = Settings::read()?;
    settings.warnings.iter().for_each(log);
    if settings.only_check { check(&settings) } else { serve::run(settings) }
}

fn check(settings: &Settings) -> Result {
    let Source::Files(path) = &settings.source else {
        return Err("--check reads files, and CONFIG_TYPE asks for xDS; give --config".into());
    };
    let config = Config::parse(Files::read(path)?.0, &settings.loading)?;
    config.warnings.iter().for_each(log);
    settings.tls.as_ref().map(tls::Files::load).transpose()?;
    // A reader that has gone, as after `| head`, does not make the rules wrong.
    let _ = io::stdout().write_all(config.to_string().as_bytes());
    Ok(())
}
