//! Choosing the rows to run, and printing one line for each.

use super::Options;
use crate::timing::table;

/// A target is for this many keys, and any other size must come within a tenth of it.
const USUAL_SIZE: usize = 20_000;

pub struct Report<'o> {
    pub options: &'o Options,
    columns: Vec<String>,
    chosen: usize,
    missed: usize,
}

impl<'o> Report<'o> {
    pub fn new(options: &'o Options) -> Self {
        Self { options, columns: Vec::new(), chosen: 0, missed: 0 }
    }

    /// A row with a cell for each table size. `race` gives Tidegate's time and the peer's.
    pub fn by_size(&mut self, name: &str, target: f64, race: impl Fn(usize) -> [f64; 2]) {
        if self.runs(name) {
            let sizes = &self.options.sizes;
            let times: Vec<_> = sizes.iter().map(|size| race(size.get())).collect();
            let ratios = times.iter().map(|[ours, theirs]| theirs / ours).zip(sizes);
            let is_met = ratios.clone().all(|(ratio, size)| {
                ratio >= if size.get() == USUAL_SIZE { target } else { 0.9 * target }
            });
            let (worst, size) = ratios.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
            let columns =
                sizes.iter().map(|size| format!("{size} keys")).zip(times.iter().map(ratio));
            let mut cells: Vec<_> = columns.collect();
            cells.push(("worst".into(), format!("{worst:.2} at {size}")));
            self.print(RATIOS, name, cells, &target.to_string(), Some(is_met));
        }
    }

    /// A row whose work sets the table's size.
    pub fn once(&mut self, name: &str, target: f64, race: impl FnOnce() -> [f64; 2]) {
        if self.runs(name) {
            let times @ [ours, theirs] = race();
            let cells = vec![("measured".into(), ratio(&times))];
            self.print(RATIOS, name, cells, &target.to_string(), Some(theirs / ours >= target));
        }
    }

    /// A figure that must not pass `most`.
    pub fn at_most(&mut self, name: &str, most: f64, unit: &str, measure: impl FnOnce() -> f64) {
        if self.runs(name) {
            let figure = measure();
            let cells = vec![("measured".into(), format!("{figure:.1} {unit}"))];
            self.print(FIGURES, name, cells, &format!("{most} {unit}"), Some(figure <= most));
        }
    }

    /// A figure whose target is not a number, so the reader judges it.
    pub fn unjudged(&mut self, name: &str, target: &str, measure: impl FnOnce() -> String) {
        if self.runs(name) {
            self.print(FIGURES, name, vec![("measured".into(), measure())], target, None);
        }
    }

    pub fn finish(self) {
        if self.chosen == 0 {
            eprintln!(
                "no row's name contains any of {:?}; --list shows them",
                self.options.filters
            );
            std::process::exit(2);
        }
        if !self.options.list {
            println!("\nRows that miss their target: {} of {}.", self.missed, self.chosen);
        }
    }

    fn runs(&mut self, name: &str) -> bool {
        let Options { filters, list, .. } = self.options;
        let is_chosen = filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
        self.chosen += usize::from(is_chosen);
        if is_chosen && *list {
            println!("{name}");
        }
        is_chosen && !list
    }

    /// `cells` pairs each column's title with its text. A change of titles starts a new table.
    fn print(
        &mut self,
        title: &str,
        name: &str,
        cells: Vec<(String, String)>,
        target: &str,
        is_met: Option<bool>,
    ) {
        let (titles, texts): (Vec<_>, Vec<_>) = cells.into_iter().unzip();
        let columns = [vec![title.into()], titles, vec!["target".into(), "met".into()]].concat();
        if columns != self.columns {
            table(&columns.iter().map(String::as_str).collect::<Vec<_>>());
            self.columns = columns;
        }
        self.missed += usize::from(is_met == Some(false));
        let verdict = is_met.map_or("", |is_met| if is_met { "yes" } else { "NO" });
        println!("| {name:44} | {} | {target} | {verdict} |", texts.join(" | "));
    }
}

const RATIOS: &str = "times as fast (Tidegate / governor, ns)";
const FIGURES: &str = "figure";

fn ratio([ours, theirs]: &[f64; 2]) -> String {
    format!("{:.2} ({ours:.1} / {theirs:.1})", theirs / ours)
}
