//! The `tidegate` program, as a function that its executable and the Python package both call.

mod control;
mod demo;
mod input;
mod list;
mod log;
mod output;
mod pasted;
mod reach;
mod replay;
mod reset;
mod rules;
mod simulate;
mod status;
mod target;
mod top;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process;

use clap::Parser;

/// The error is a message for the user.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Makes a command that starts another copy of the program, with no arguments yet.
pub type Launcher<'a> = &'a dyn Fn() -> io::Result<process::Command>;

/// A rate limiter for fleets of servers.
#[derive(Parser)]
#[command(name = "tidegate", version)]
enum Command {
    /// Watch a limit at work, in one process or in several
    Demo(demo::Options),
    /// Show whom a limit would have hit, from a web server's access log
    Replay(replay::Options),
    /// Compare stores, modes and intervals for a fleet, in simulated time
    Simulate(simulate::Options),
    /// Show which keys or networks are refused or admitted most
    Top(top::Options),
    /// Show what a key has used, and any block or override
    Status(status::Options),
    /// Forget what a key has used and lift its block, on every node
    Reset(reset::Options),
    /// Refuse keys or networks on every node, for a time
    Block(control::Access),
    /// Admit keys or networks whatever they have used, for a time
    Exempt(control::Access),
    /// Give a key another rate, for a time
    Override(control::Override),
    /// Change or cap a limiter's rate, or change its dry run, for a time
    Set(control::Set),
    /// Lift the blocks, exemptions and overrides of keys or networks, or with no key, what `set` changed
    Unset(control::Unset),
    /// Show a store's limiters, their live nodes and the controls in force
    List(list::Options),
    /// Show what operators have changed, when and why
    Log(log::Options),
    #[command(hide = true)]
    DemoNode(demo::node::Options),
}

/// Runs the program with the arguments that follow its name, and returns its exit status. It may
/// instead end the process, as it does for `--help`.
pub fn run(arguments: impl IntoIterator<Item = OsString>, launcher: Launcher) -> u8 {
    let out = &mut io::stdout().lock();
    let outcome = match Command::parse_from(["tidegate".into()].into_iter().chain(arguments)) {
        Command::Demo(options) => demo::run(&options, launcher, out),
        Command::Replay(options) => replay::run(&options, out),
        Command::Simulate(options) => simulate::run(&options, out),
        Command::Top(options) => top::run(&options, out),
        Command::Block(options) => options.run(false, out),
        Command::Exempt(options) => options.run(true, out),
        Command::Override(options) => options.run(out),
        Command::Set(options) => options.run(out),
        Command::Unset(options) => options.run(out),
        Command::Status(options) => status::run(&options, out),
        Command::Reset(options) => reset::run(&options, out),
        Command::List(options) => list::run(&options, out),
        Command::Log(options) => log::run(&options, out),
        Command::DemoNode(options) => demo::node::run(&options, out),
    };
    let Err(error) = outcome.and_then(|()| Ok(out.flush()?)) else { return 0 };
    // The reader has what it wanted, as after `| head`.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        return 0;
    }
    let _ = writeln!(io::stderr(), "tidegate: {error}");
    1
}
