//! Tidegate beside its peers. Each benchmark prints Markdown tables.

mod accuracy;
mod check;
mod controls;
mod fleet;
mod fleet_targets;
mod footprint;
mod incidents;
mod instructions;
mod keys;
mod modes;
mod outage;
mod peers;
mod permits;
mod space;
mod targets;
mod timing;
mod usage;
mod worker;

const BENCHMARKS: [(&str, fn()); 15] = [
    ("targets", || targets::run(&[])),
    ("instructions", || instructions::run(&[])),
    ("fleet", || fleet_targets::run(&[])),
    ("check", check::against_governor),
    ("stores", check::stores),
    ("others", check::others),
    ("controls", controls::run),
    ("incidents", incidents::run),
    ("fill", footprint::fill),
    ("memory", footprint::memory),
    ("modes", modes::run),
    ("accuracy", accuracy::excess),
    ("load", accuracy::load),
    ("outage", outage::run),
    ("permits", permits::run),
];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--node", url] => fleet::serve(url),
        ["--job", url] => fleet_targets::serve(url),
        ["--space", url, keys] => space::print(url, keys.parse().unwrap()),
        ["targets", options @ ..] => targets::run(options),
        ["--calls", row] => instructions::make_calls(row),
        ["instructions", rows @ ..] => instructions::run(rows),
        ["fleet", options @ ..] => fleet_targets::run(options),
        [] => BENCHMARKS.iter().for_each(|(_, run)| run()),
        names => {
            for name in names {
                let Some((_, run)) = BENCHMARKS.iter().find(|(known, _)| known == name) else {
                    eprintln!(
                        "no benchmark `{name}`; there are {:?}",
                        BENCHMARKS.map(|(name, _)| name)
                    );
                    std::process::exit(2);
                };
                run();
            }
        }
    }
}
