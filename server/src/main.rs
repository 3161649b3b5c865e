//! The `tidegate-server` program: Envoy's rate limit protocol over Tidegate's limiters.

mod charging;
mod config;
#[cfg(test)]
mod fuzz;
mod grpc;
mod http;
mod judge;
mod log;
mod metrics;
mod names;
mod reload;
mod response;
mod rules;
mod schema;
mod serve;
mod service;
mod settings;
mod tls;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::config::{Config, Files};
use crate::log::log;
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
    let files = Files::read(&settings.config)?;
    let config = Config::parse(&files, &settings.loading)?;
    config.warnings.iter().for_each(log);
    if settings.only_check {
        settings.tls.as_ref().map(tls::Files::load).transpose()?;
        // A reader that has gone, as after `| head`, does not make the rules wrong.
        let _ = write!(io::stdout(), "{config}");
        return Ok(());
    }
    serve::run(settings, files, config)
}
