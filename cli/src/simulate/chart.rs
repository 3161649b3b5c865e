//! Two bar charts side by side, as SVG: what the flooders got, and what polite clients lost.

use tidegate::simulation::Outcome;

use super::Row;
use crate::output::percent;

const MARGIN: f64 = 20.0;
const BAR: f64 = 13.0;
const LINE: f64 = 18.0;
/// About the width of a character, as the font is the viewer's.
const CHARACTER: f64 = 7.0;
/// The longest bars of each panel, and the room after them for a figure.
const PANELS: [f64; 2] = [340.0, 130.0];
const FIGURE: f64 = 70.0;
/// Without and with the partition. They differ in lightness too.
const COLOURS: [&str; 2] = ["#1f5fa8", "#f0a03c"];

/// All text is the program's own wording and numbers. Only `<`, from `<0.1%`, needs escaping.
fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' {style}>{}</text>\n", words.replace('<', "&lt;"))
}

fn bar(x: f64, y: f64, length: f64, colour: &str) -> String {
    format!(
        "<rect x='{x:.1}' y='{y:.1}' width='{length:.1}' height='{}' fill='{colour}'/>\n",
        BAR - 1.0
    )
}

fn rule(x: f64, top: f64, bottom: f64, style: &str) -> String {
    format!("<path d='M{x:.1} {top:.1}V{bottom:.1}' stroke='#555' {style}/>\n")
}

fn ratio(outcome: &Outcome) -> f64 {
    outcome.flood.admitted as f64 / outcome.flood.exact.max(1) as f64
}

fn refused(outcome: &Outcome) -> f64 {
    outcome.wrongful_refusals as f64 / outcome.polite.offered.max(1) as f64
}

pub(super) fn draw(caption: &[String], rows: &[Row]) -> String {
    let most = |measure: fn(&Outcome) -> f64, least| {
        rows.iter()
            .flat_map(Row::outcomes)
            .map(|(_, outcome)| measure(outcome))
            .fold(least, f64::max)
    };
    let scales = [PANELS[0] / most(ratio, 1.0), PANELS[1] / most(refused, 0.1)];
    let longest_label = rows.iter().map(|row| row.label.len()).max().unwrap_or(0);
    let first = MARGIN + CHARACTER * longest_label as f64 + 10.0;
    let second = first + PANELS[0] + FIGURE;

    let (mut body, mut y) = (String::new(), MARGIN);
    for line in caption {
        body += &text(MARGIN, y + 10.0, "fill='#444'", line);
        y += LINE;
    }
    if rows[0].partitioned.is_some() {
        for (x, colour, meaning) in
            [(0.0, COLOURS[0], "no partition"), (120.0, COLOURS[1], "with the partition")]
        {
            body += &bar(MARGIN + x, y + 6.0, BAR, colour);
            body += &text(MARGIN + x + LINE, y + 16.0, "", meaning);
        }
        y += LINE;
    }
    y += 1.5 * LINE;
    body += &text(first, y, "font-weight='bold'", "Flood admitted, as a multiple of the limit");
    body += &text(second, y, "font-weight='bold'", "Polite requests refused");
    y += 8.0;
    let (top, mut figures) = (y, String::new());
    for row in rows {
        y += 5.0;
        let height = BAR * row.outcomes().count() as f64;
        body += &text(first - 8.0, y + height / 2.0 + 4.0, "text-anchor='end'", &row.label);
        for (is_partitioned, outcome) in row.outcomes() {
            let panels = [
                (first, ratio(outcome) * scales[0], format!("{:.2}×", ratio(outcome))),
                (
                    second,
                    refused(outcome) * scales[1],
                    percent(outcome.wrongful_refusals, outcome.polite.offered),
                ),
            ];
            for (x, length, figure) in panels {
                body += &bar(x, y, length, COLOURS[usize::from(is_partitioned)]);
                // Clear of the line that marks the limit.
                let end = if x == first { length.max(scales[0]) } else { length };
                figures += &text(x + end + 5.0, y + 10.0, "font-size='11'", &figure);
            }
            y += BAR;
        }
        y += 5.0;
    }
    body += &(rule(first, top, y, "") + &rule(second, top, y, ""));
    body += &rule(first + scales[0], top, y + 4.0, "stroke-dasharray='3 3'");
    body += &text(first + scales[0], y + LINE, "text-anchor='middle' fill='#444'", "the limit");

    let longest_line = caption.iter().map(String::len).max().unwrap_or(0);
    let width = (second + PANELS[1] + FIGURE).max(2.0 * MARGIN + CHARACTER * longest_line as f64);
    let height = y + LINE + MARGIN;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12' role='img'>\n\
         <title>{}</title>\n<rect width='100%' height='100%' fill='white'/>\n{body}{figures}</svg>\n",
        caption[0]
    )
}
