//! `tidegate status`: what a key has used, in one limiter or in all.

use std::io::Write;
use std::time::Duration;

use serde_json::{Value, json};
use tidegate::admin::{Admin, ControlKind, Listing, Status};

use crate::Result;
use crate::control::{controls_json, sentence};
use crate::output::{self, counted, grouped, if_limited, printable, span};
use crate::target::{Client, Standing, Store};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    client: Client,
    /// Look only in the limiter of this name
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    store: Store,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result {
    let admin = options.store.open()?;
    let Some(name) = &options.name else { return run_over_all(options, &admin, out) };
    let limiter = admin.find(name)?;
    let standing = options.client.standing(&admin, &limiter)?;
    match options.json {
        true => Ok(output::json(out, &standing_json(&limiter, &standing))?),
        false => describe(&limiter, &standing, out),
    }
}

fn run_over_all(options: &Options, admin: &Admin, out: &mut impl Write) -> Result {
    let (limiters, mut found, mut failures) = (admin.list()?, Vec::new(), Vec::new());
    for limiter in &limiters {
        match options.client.standing(admin, limiter) {
            Ok(standing) => found.push((limiter, standing)),
            // A digest can be known to one limiter alone.
            Err(error) if matches!(error.downcast_ref(), Some(tidegate::Error::Invalid(_))) => {
                failures.push(error)
            }
            Err(error) => return Err(error),
        }
    }
    if let Some(failure) = failures.pop().filter(|_| found.is_empty()) {
        return Err(failure);
    }
    let named = options.client.readings().remove(0);
    if options.json {
        let limited = found.iter().any(|(_, standing)| is_limited(standing));
        let each: Value = found.iter().map(|(limiter, it)| standing_json(limiter, it)).collect();
        return Ok(output::json(
            out,
            &json!({ "key": named.json(), "limited": limited, "limiters": each }),
        )?);
    }
    found.retain(|(_, standing)| standing.is_known() || is_limited(standing));
    found.sort_by_key(|(_, standing)| !is_limited(standing));
    for (limiter, standing) in &found {
        describe(limiter, standing, out)?;
        writeln!(out)?;
    }
    let others = (limiters.len() - found.len()) as u64;
    if others == 0 && !found.is_empty() {
        return Ok(());
    }
    let others = counted(others, if found.is_empty() { "limiter" } else { "other limiter" });
    Ok(writeln!(out, "{} has nothing in use in {others}.", named.shown())?)
}

fn is_limited(standing: &Standing) -> bool {
    standing.statuses.iter().any(|status| !status.retry_after.is_zero())
}

/// Controls come in the order in which they win, so a block that does has its time in the statuses.
fn is_exempt(standing: &Standing) -> bool {
    !is_limited(standing) && standing.controls.iter().any(|it| it.kind == ControlKind::Exempt)
}

fn longest(standing: &Standing, time: impl Fn(&Status) -> Duration) -> Duration {
    standing.statuses.iter().map(time).max().unwrap_or_default()
}

fn describe(limiter: &Listing, standing: &Standing, out: &mut impl Write) -> Result {
    let (statuses, blocked_for) = (&standing.statuses, longest(standing, |it| it.blocked_for));
    let used_up = statuses.iter().filter(|it| it.remaining == 0).max_by_key(|it| it.retry_after);
    let verdict = match used_up {
        _ if !blocked_for.is_zero() => format!("is blocked for another {}", span(blocked_for)),
        _ if is_exempt(standing) => "is exempt".into(),
        _ if statuses.iter().any(|it| it.rate.limit() == 0) => "is refused: the limit is 0".into(),
        Some(it) => {
            let wait = span(it.retry_after);
            format!("is limited for another {wait}: it is refused by {}{}", it.rate, on_route(it))
        }
        None if statuses.iter().any(|status| status.used > 0) => "is within its limit".into(),
        None => "has nothing in use".to_owned(),
    };
    writeln!(
        out,
        "{} in {} {verdict}.",
        standing.named.shown(),
        output::limiter(&limiter.name, limiter.dry_run)
    )?;
    for control in &standing.controls {
        writeln!(out, "{}", sentence(control))?;
    }
    writeln!(out)?;
    let rows = statuses.iter().map(|status| {
        [
            output::described(&[(status.rate, status.algorithm)]) + &on_route(status),
            grouped(status.used),
            if_limited(status.rate, status.remaining).map_or("-".into(), grouped),
            span(status.retry_after),
            span(status.reset_after),
        ]
    });
    Ok(output::table(out, ["rate", "used", "remaining", "retry after", "all back in"], rows)?)
}

/// The end of a phrase about a status, which says what route it is for.
pub fn on_route(status: &Status) -> String {
    match status.route {
        None => String::new(),
        Some("") => " on paths with no route".into(),
        Some(route) => format!(" on {}", printable(route.as_bytes())),
    }
}

fn standing_json(limiter: &Listing, standing: &Standing) -> Value {
    json!({
        "name": limiter.name,
        "dry_run": limiter.dry_run,
        "key": standing.named.json(),
        "limited": is_limited(standing),
        "blocked_for": longest(standing, |status| status.blocked_for).as_secs_f64(),
        "remaining": standing.statuses.iter().filter_map(|it| if_limited(it.rate, it.remaining)).min(),
        "retry_after": longest(standing, |status| status.retry_after).as_secs_f64(),
        "rates": standing.statuses.iter().map(status_json).collect::<Value>(),
        "controls": controls_json(&standing.controls),
    })
}

pub fn status_json(status: &Status) -> Value {
    let mut value = output::rate_json(status.rate, status.algorithm);
    value["route"] = status.route.into();
    value["used"] = status.used.into();
    value["remaining"] = if_limited(status.rate, status.remaining).into();
    value["retry_after"] = status.retry_after.as_secs_f64().into();
    value["reset_after"] = status.reset_after.as_secs_f64().into();
    value
}
