//! What becomes of a message between a node and a primary.

use std::ops::Range;

use crate::base::clock::Micros;

#[derive(Clone, Debug, Default)]
pub(crate) struct Network {
    /// One way. Each message takes up to a fifth longer.
    pub latency: Micros,
    pub weather: Weather,
    pub cuts: Vec<Cut>,
}

/// The chances of each mishap, in a thousand messages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weather {
    /// Lost in silence.
    pub loss: u32,
    /// The connection breaks, so the sender knows at once. The message may still arrive.
    pub resets: u32,
    /// It arrives twice.
    pub repeats: u32,
    /// It is held up for as long as `longest_delay`, so later ones overtake it.
    pub delays: u32,
    pub longest_delay: Micros,
}

#[derive(Clone, Debug)]
pub(crate) struct Cut {
    pub nodes: Range<usize>,
    pub primaries: Range<usize>,
    pub during: Range<Micros>,
    pub kind: CutKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(test), expect(dead_code, reason = "a plan's partition is always silent"))]
pub(crate) enum CutKind {
    Silent,
    /// Connections are refused.
    Refusing,
    /// Messages wait, and all arrive at the end.
    Frozen,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fate {
    pub arrives: Option<Micros>,
    pub arrives_again: Option<Micros>,
    /// When the node is told that the connection failed.
    pub breaks: Option<Micros>,
    pub is_refused: bool,
}

impl Network {
    pub(super) fn fate(
        &self,
        node: usize,
        primary: usize,
        now: Micros,
        rng: &mut fastrand::Rng,
    ) -> Fate {
        let usual = now + self.latency + rng.u64(..=self.latency / 5);
        let cut = self.cuts.iter().find(|cut| {
            cut.during.contains(&now)
                && cut.nodes.contains(&node)
                && cut.primaries.contains(&primary)
        });
        let nothing = Fate::default();
        match cut.map(|cut| (cut.kind, cut.during.end)) {
            Some((CutKind::Silent, _)) => nothing,
            Some((CutKind::Refusing, _)) => {
                Fate { breaks: Some(usual), is_refused: true, ..nothing }
            }
            Some((CutKind::Frozen, end)) => Fate { arrives: Some(usual - now + end), ..nothing },
            None => {
                let Weather { loss, resets, repeats, delays, longest_delay } = self.weather;
                let [is_lost, is_reset, is_repeated, is_delayed] = [loss, resets, repeats, delays]
                    .map(|chance| chance > 0 && rng.u32(..1000) < chance);
                let mut late = || usual + rng.u64(..=longest_delay);
                Fate {
                    arrives: (!is_lost)
                        .then(|| if is_delayed || is_reset { late() } else { usual }),
                    arrives_again: is_repeated.then(late),
                    breaks: is_reset.then_some(usual),
                    is_refused: false,
                }
            }
        }
    }
}
