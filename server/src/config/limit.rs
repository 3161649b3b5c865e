//! A `rate_limit` block.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use tidegate::{Algorithm, Builder, Error, Limiter, Mode, OnOutage};

use super::yaml::{Block, Field, Place, flag, text};
use crate::{Result, units};

/// The keys that envoyproxy/ratelimit does not have.
pub const OWN_KEYS: [&str; 5] = ["rate", "algorithm", "mode", "on_outage", "time_zone"];

/// The options of a rule's limiter.
#[derive(Default)]
pub struct Limit {
    pub rate: String,
    algorithm: Option<Algorithm>,
    mode: Option<Mode>,
    on_outage: Option<OnOutage>,
    time_zone: Option<String>,
    windows: Vec<(Duration, Algorithm)>,
}

impl Limit {
    /// `None` is `unlimited`.
    pub fn parse(block: &Block, place: Place, calendar_month: bool) -> Result<Option<Self>> {
        let unit = units::named(text(&block.unit));
        if flag(&block.unlimited) {
            let own = block.keys().map(|(key, _)| key).find(|key| OWN_KEYS.contains(key));
            return unit.map(|_| "unit").or(own).map_or(Ok(None), |key| {
                place.of(&block.unlimited).error(format!("an unlimited rule cannot have `{key}`"))
            });
        }
        let mut limit = Self {
            algorithm: choice(&block.algorithm, place)?,
            mode: choice(&block.mode, place)?,
            on_outage: choice(&block.on_outage, place)?,
            time_zone: block.time_zone.as_ref().map(|zone| zone.value.clone()),
            ..Self::default()
        };
        limit.rate = match (&block.rate, unit) {
            (Some(_), _) if block.unit.is_some() || block.requests_per_unit.is_some() => {
                let problem = "give `rate`, or `unit` and `requests_per_unit`, but not both";
                return place.of(&block.rate).error(problem);
            }
            (Some(rate), _) => rate.value.clone(),
            (None, Some(unit)) => {
                limit.algorithm.get_or_insert(Algorithm::FixedWindow);
                let requests = block.requests_per_unit.as_ref().map_or(0, |it| it.value);
                units::rate(requests, unit, calendar_month)
            }
            (None, None) if block.unit.is_none() => {
                return place.error("`rate_limit` needs a `unit`, a `rate` or `unlimited: true`");
            }
            (None, None) => {
                return place.of(&block.unit).error(format!(
                    "unknown unit `{}`; use second, minute, hour, day, week, month or year",
                    text(&block.unit)
                ));
            }
        };
        // The library is the judge of its own options.
        let trial = limit.builder().store("memory://").max_keys(1).build();
        let trial = trial.or_else(|error| place.of(&block.rate).error(error))?;
        limit.rate = trial.rate();
        limit.windows = trial.rates().iter().map(|(rate, by)| (rate.window(), *by)).collect();
        Ok(Some(limit))
    }

    pub fn builder(&self) -> Builder {
        let mut builder = Limiter::builder(&self.rate);
        builder = self.algorithm.into_iter().fold(builder, Builder::algorithm);
        builder = self.mode.into_iter().fold(builder, Builder::mode);
        builder = self.on_outage.into_iter().fold(builder, Builder::on_outage);
        self.time_zone.iter().fold(builder, Builder::time_zone)
    }

    /// Whether `limiter`, which was built for `old`, becomes this limit by a change of rate alone.
    pub fn can_take_over(&self, old: &Self, limiter: &Limiter) -> bool {
        let syncs_alike = (self.mode, self.on_outage) == (old.mode, old.on_outage);
        (&self.windows, &self.time_zone) == (&old.windows, &old.time_zone)
            && (syncs_alike || !limiter.is_remote())
            && limiter.with_rate(&self.rate).is_ok()
    }
}

fn choice<T: FromStr<Err = Error>>(field: &Field<String>, place: Place) -> Result<Option<T>> {
    let parsed = field.as_ref().map(|it| it.value.parse());
    parsed.transpose().or_else(|error| place.of(field).error(error))
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words: Vec<_> = self.windows.iter().map(|(_, by)| by.as_str()).collect();
        words.dedup();
        words.extend(self.mode.map(Mode::as_str));
        words.extend(self.time_zone.as_deref());
        write!(f, "{} ({})", self.rate, words.join(", "))
    }
}
