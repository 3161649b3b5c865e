//! `tidegate top`: who is refused or admitted most.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tidegate::admin::{Admin, Top, TopKey, TopLimiter, TopNetwork, TopOptions};

use crate::Result;
use crate::output::{self, grouped, printable, span};
use crate::target::{Store, length};

/// As often as nodes report.
const REFRESH: Duration = Duration::from_secs(1);
/// Time for nodes to hear that they are to sample, and to report.
const FIRST_SAMPLES: Duration = Duration::from_secs(3);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const HOME_AND_CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Refused,
    Admitted,
}

#[derive(clap::Args)]
pub struct Options {
    /// Show only the limiter of this name
    #[arg(long)]
    name: Option<String>,
    /// What to count. Nodes sample admissions from when this first asks, for an hour
    #[arg(long, value_enum, default_value = "refused", ignore_case = true)]
    by: By,
    /// Count networks of this many bits: 24 is IPv4 by /24 and IPv6 by /48. Nodes send them from when
    /// this first asks, for an hour
    #[arg(long, value_name = "BITS", value_parser = bits)]
    group: Option<u8>,
    /// Show keys that are IPv4 addresses, and the /48 of IPv6 ones. Nodes send them from when this
    /// first asks, for an hour
    #[arg(long, conflicts_with = "group")]
    addresses: bool,
    /// How far back to look, up to 1h
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = length)]
    since: Duration,
    /// How many keys or networks to show
    #[arg(long, default_value_t = 15, value_name = "N")]
    count: usize,
    #[command(flatten)]
    store: Store,
    /// Print JSON, once
    #[arg(long)]
    json: bool,
}

fn bits(text: &str) -> std::result::Result<u8, std::num::ParseIntError> {
    text.trim().trim_start_matches('/').parse()
}

pub fn run(options: &Options, out: &mut impl Write) -> Result {
    let (admin, mut asked) = (options.store.open()?, TopOptions::default());
    (asked.name, asked.count, asked.since) = (options.name.clone(), options.count, options.since);
    (asked.admitted, asked.group, asked.addresses) =
        (options.by == By::Admitted, options.group, options.addresses);
    let (is_live, mut began) = (io::stdout().is_terminal() && !options.json, Instant::now());
    let mut top = Ok(admin.top_with(&asked)?);
    if !is_live && top.as_ref().is_ok_and(|top| top.sampled_for == Some(Duration::ZERO)) {
        eprintln!("Nodes begin to sample now, for an hour. Waiting for their first reports.");
        std::thread::sleep(FIRST_SAMPLES);
        top = Ok(admin.top_with(&asked)?);
    }
    let mut earlier = (earlier_refusals(&admin, &asked)?, Instant::now());
    loop {
        // One write, so that the screen does not flicker.
        let mut screen = Vec::from(if is_live { HOME_AND_CLEAR } else { "" });
        match &top {
            Ok(top) if options.json => {
                output::json(&mut screen, &top_json(top, &asked, &earlier.0))?
            }
            Ok(top) => describe(top, &asked, &earlier.0, &mut screen)?,
            Err::<_, tidegate::Error>(error) => writeln!(screen, "{error}")?,
        }
        out.write_all(&screen).and_then(|()| out.flush())?;
        if !is_live {
            return Ok(());
        }
        // An hour of a large fleet is much to read, so the store gets time for its other work.
        std::thread::sleep(REFRESH.max(4 * began.elapsed()).min(MINUTE));
        began = Instant::now();
        top = admin.top_with(&asked);
        if earlier.1.elapsed() > MINUTE {
            earlier = (earlier_refusals(&admin, &asked).unwrap_or_default(), Instant::now());
        }
    }
}

/// The refusals of the last hour that a shorter look leaves out.
#[derive(Default)]
struct Earlier {
    refused: u64,
    /// How long ago the hour's busiest minute began.
    peak: Duration,
}

fn earlier_refusals(admin: &Admin, asked: &TopOptions) -> Result<Earlier> {
    if asked.admitted || asked.since == HOUR {
        return Ok(Earlier::default());
    }
    let of = |since| {
        let mut totals = TopOptions::default();
        (totals.name, totals.count, totals.since) = (asked.name.clone(), 0, since);
        admin.top_with(&totals)
    };
    let sum = |top: &Top| top.limiters.iter().map(|it| it.refused).sum::<u64>();
    // In this order, so that refusals which come in between do not pass for earlier ones.
    let (hour, shown) = (of(HOUR)?, of(asked.since)?);
    Ok(Earlier {
        refused: sum(&hour).saturating_sub(sum(&shown)),
        peak: hour.busiest_minute.unwrap_or_default(),
    })
}

fn describe(
    top: &Top,
    asked: &TopOptions,
    earlier: &Earlier,
    out: &mut impl Write,
) -> io::Result<()> {
    let (verb, heading) =
        if asked.admitted { ("admitted", "Admitted") } else { ("refused", "Refused") };
    let last = match asked.since {
        MINUTE => "minute".into(),
        HOUR => "hour".into(),
        other => span(other),
    };
    if top.limiters.is_empty() {
        writeln!(out, "Nothing was {verb} in the last {last}.")?;
    } else {
        writeln!(out, "{heading} in the last {last}:\n")?;
        let row = |it: &TopLimiter| {
            [output::limiter(&it.name, it.dry_run), grouped(it.refused + it.admitted)]
        };
        output::table(out, ["limiter", verb], top.limiters.iter().map(row))?;
        writeln!(out)?;
        describe_clients(top, verb, asked, out)?;
    }
    if let Some(time) = top.sampled_for.filter(|time| *time < asked.since) {
        let what = match (asked.admitted, asked.group) {
            (true, _) => "Admissions",
            (false, Some(_)) => "Networks",
            (false, None) => "Addresses",
        };
        writeln!(
            out,
            "\n{what} are known for the last {} only, since top first asked for them.",
            span(time.max(REFRESH))
        )?;
    }
    if earlier.refused > 0 {
        let (count, peak) = (grouped(earlier.refused), span(earlier.peak));
        writeln!(
            out,
            "\nEarlier in the last hour, {count} were refused. The busiest minute began {peak} ago. See `tidegate top --since 1h`."
        )?;
    }
    Ok(())
}

fn describe_clients(
    top: &Top,
    verb: &str,
    asked: &TopOptions,
    out: &mut impl Write,
) -> io::Result<()> {
    if asked.group.is_none() {
        let row = |it: &TopKey| {
            let key = it.key.as_deref().map(printable).or(it.address.clone()).unwrap_or("-".into());
            [
                output::limiter(&it.name, it.dry_run),
                grouped(it.refused + it.admitted),
                it.digest.clone(),
                key,
            ]
        };
        return output::table(out, ["limiter", verb, "digest", "key"], top.keys.iter().map(row));
    }
    if top.networks.is_empty() {
        return writeln!(
            out,
            "No network has been counted. Only keys that are addresses are grouped."
        );
    }
    let row = |it: &TopNetwork| {
        [
            output::limiter(&it.name, it.dry_run),
            grouped(it.refused + it.admitted),
            it.network.clone(),
        ]
    };
    output::table(out, ["limiter", verb, "network"], top.networks.iter().map(row))
}

fn top_json(top: &Top, asked: &TopOptions, earlier: &Earlier) -> Value {
    let verb = if asked.admitted { "admitted" } else { "refused" };
    let limiter = |it: &TopLimiter| json!({ "name": it.name, "dry_run": it.dry_run, verb: it.refused + it.admitted });
    let key = |it: &TopKey| {
        json!({
            "name": it.name,
            "dry_run": it.dry_run,
            "digest": it.digest,
            "key": it.key.as_deref().map(String::from_utf8_lossy),
            "address": it.address,
            verb: it.refused + it.admitted,
        })
    };
    let network = |it: &TopNetwork| json!({ "name": it.name, "dry_run": it.dry_run, "network": it.network, verb: it.refused + it.admitted });
    json!({
        "limiters": top.limiters.iter().map(limiter).collect::<Value>(),
        "keys": top.keys.iter().map(key).collect::<Value>(),
        "networks": top.networks.iter().map(network).collect::<Value>(),
        "sampled_for": top.sampled_for.map(|time| time.as_secs_f64()),
        "refused_earlier": earlier.refused,
    })
}
