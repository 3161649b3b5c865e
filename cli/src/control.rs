//! `tidegate block`, `exempt`, `override`, `set` and `unset`: changing a limit while it runs.

use std::io::Write;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use serde_json::{Value, json};
use tidegate::admin::{Control, Scope, Setting};

use crate::output::{self, counted, printable, span, unix_seconds};
use crate::target::{Change, Client, Clients, Limiters, Named, length};
use crate::{Result, reach};

/// More controls than this are counted and not listed.
const LISTED: usize = 20;

#[derive(clap::Args)]
struct Lasting {
    /// How long it lasts, such as 30m, 1h or 7d
    #[arg(long = "for", value_name = "TIME", default_value = "1d", value_parser = length)]
    length: Duration,
    #[command(flatten)]
    change: Change,
}

/// The options of `block` and of `exempt`.
#[derive(clap::Args)]
pub struct Access {
    #[command(flatten)]
    clients: Clients,
    #[command(flatten)]
    limiters: Limiters,
    #[command(flatten)]
    lasting: Lasting,
}

#[derive(clap::Args)]
pub struct Override {
    #[command(flatten)]
    client: Client,
    /// The key's rate, with a window that the limiter has, such as 900/minute
    #[arg(long)]
    rate: String,
    /// The limiter's name; `tidegate list` shows them
    #[arg(long)]
    name: String,
    #[command(flatten)]
    lasting: Lasting,
}

#[derive(clap::Args)]
pub struct Set {
    /// Replaces the rate in the code, with a window that the limiter has, such as 120/minute. Checks
    /// that bring their own rate keep it
    #[arg(long, required_unless_present_any = ["dry_run", "at_most"])]
    rate: Option<String>,
    /// Lowers every rate to this one, also those that checks bring. Only an override or an exemption
    /// passes it
    #[arg(long, value_name = "RATE")]
    at_most: Option<String>,
    /// Whether to admit everything, and only report what would be refused
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    dry_run: Option<bool>,
    #[command(flatten)]
    limiters: Limiters,
    #[command(flatten)]
    lasting: Lasting,
}

#[derive(clap::Args)]
pub struct Unset {
    #[command(flatten)]
    clients: Clients,
    #[command(flatten)]
    limiters: Limiters,
    #[command(flatten)]
    change: Change,
}

impl Access {
    pub fn run(&self, is_exempt: bool, out: &mut impl Write) -> Result {
        let (Lasting { length, change }, scope) = (&self.lasting, self.limiters.scope());
        let (readings, admin) = (self.clients.required()?, change.admin()?);
        let clients: Vec<_> = readings.iter().map(Named::get).collect();
        let controls = match is_exempt {
            true => admin.exempt_many(scope, &clients, *length)?,
            false => admin.block_many(scope, &clients, *length)?,
        };
        let notes = reach::of_access(&admin, scope, &controls)?;
        Report { change, scope, heading: "", controls, notes }.write(out)
    }
}

impl Override {
    pub fn run(&self, out: &mut impl Write) -> Result {
        let (Lasting { length, change }, readings) = (&self.lasting, self.client.readings());
        let admin = change.admin()?;
        let impose = |named: &Named| {
            Ok(admin.override_rate(&self.name, named.get(), &self.rate, *length)?)
        };
        let controls = readings.iter().map(impose).collect::<Result<_>>()?;
        let notes = Vec::from_iter(reach::of_one_key(&readings[0]));
        Report { change, scope: Scope::Named(&self.name), heading: "", controls, notes }.write(out)
    }
}

impl Set {
    pub fn run(&self, out: &mut impl Write) -> Result {
        let (Lasting { length, change }, scope) = (&self.lasting, self.limiters.scope());
        let (admin, mut controls, mut notes) = (change.admin()?, Vec::new(), Vec::new());
        let settings = [
            self.rate.as_deref().map(Setting::Rate),
            self.at_most.as_deref().map(Setting::AtMost),
            self.dry_run.map(Setting::DryRun),
        ];
        let mut outcome = Ok(());
        for setting in settings.into_iter().flatten() {
            match admin.set(scope, setting, *length) {
                Ok(made) => {
                    notes.extend(reach::of_setting(&admin, scope, setting, &made)?);
                    controls.extend(made);
                }
                Err(error) if controls.is_empty() => return Err(error.into()),
                // What has been set by now must still be reported.
                Err(error) => {
                    outcome = Err(error.into());
                    break;
                }
            }
        }
        Report { change, scope, heading: "", controls, notes }.write(out).and(outcome)
    }
}

impl Unset {
    pub fn run(&self, out: &mut impl Write) -> Result {
        let (change, scope) = (&self.change, self.limiters.scope());
        let (readings, admin) = (self.clients.given()?, change.admin()?);
        let controls = match &readings {
            Some(all) => admin.unset_many(scope, &Vec::from_iter(all.iter().map(Named::get)))?,
            None => admin.unset_settings(scope)?,
        };
        let name = match scope {
            Scope::Named(name) => printable(name.as_bytes()),
            _ => "any limiter".into(),
        };
        let mut notes = Vec::from_iter(controls.is_empty().then(|| match readings.as_deref() {
            None => format!("Nothing is set on {name}. To lift a block, an exemption or an override, give its key."),
            Some([only]) => format!("{} in {name} has no block, exemption or override.", only.shown()),
            Some(_) => format!("None of them has a block, an exemption or an override in {name}."),
        }));
        if let (Scope::Named(name), Some([first, ..])) = (scope, readings.as_deref()) {
            notes.extend(reach::of_networks_around(&admin, name, first)?);
        }
        Report { change, scope, heading: "Lifted: ", controls, notes }.write(out)
    }
}

/// What a command has changed, and whom that reaches.
struct Report<'r> {
    change: &'r Change,
    scope: Scope<'r>,
    heading: &'r str,
    controls: Vec<Control>,
    notes: Vec<String>,
}

impl Report<'_> {
    fn write(self, out: &mut impl Write) -> Result {
        let Self { change, scope, heading, controls, notes } = self;
        if change.json {
            let name = if let Scope::Named(name) = scope { Some(name) } else { None };
            let report =
                json!({ "name": name, "controls": controls_json(&controls), "notes": notes });
            return Ok(output::json(out, &report)?);
        }
        let (listed, more) = controls.split_at(controls.len().min(LISTED));
        for control in listed {
            let key = control.key.as_deref().map_or(String::new(), |key| printable(key) + " in ");
            let name = printable(control.name.as_bytes());
            writeln!(out, "{heading}{key}{name}: {control} (in {}).", span(control.left))?;
        }
        if !more.is_empty() {
            writeln!(
                out,
                "{heading}{}, which --json shows.",
                counted(more.len() as u64, "more control")
            )?;
        }
        Ok(notes.iter().try_for_each(|note| writeln!(out, "{note}"))?)
    }
}

/// `Key 5feceb66ffc8 is blocked until 2027-01-02T06:00:00Z (in 1h 0m).`
pub fn sentence(control: &Control) -> String {
    let mut text = control.to_string();
    if control.network.is_none() {
        text[..1].make_ascii_uppercase();
    }
    format!("{text} (in {}).", span(control.left))
}

fn control_json(control: &Control) -> Value {
    json!({
        "name": control.name,
        "kind": control.kind.as_str(),
        "digest": control.digest,
        "key": control.key.as_deref().map(String::from_utf8_lossy),
        "network": control.network,
        "rate": control.rate,
        "dry_run": control.dry_run,
        "until": unix_seconds(control.until),
        "left": control.left.as_secs_f64(),
    })
}

pub fn controls_json(controls: &[Control]) -> Value {
    controls.iter().map(control_json).collect()
}
