//! Another process of this program, which takes orders and answers them in lines of JSON.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Worker {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Worker {
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_program(&std::env::current_exe().unwrap(), arguments)
    }

    /// `program` is another build of this one.
    pub fn start_program(program: &Path, arguments: &[&str]) -> Self {
        let mut command = Command::new(program);
        // Each stands for a host. As a variable, it also suits a build that has no such option.
        command.env("TIDEGATE_NODE", "process");
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {}: {error}", program.display()));
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn tell(&mut self, order: &impl Serialize) {
        let line = serde_json::to_string(order).unwrap() + "\n";
        self.child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
    }

    pub fn wait_for_answer(&mut self) {
        self.output.fill_buf().unwrap();
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> T {
        let line = (&mut self.output).lines().next().expect("a worker has died");
        serde_json::from_str(&line.unwrap()).unwrap()
    }

    /// Ends its orders, so that it closes its limiters and exits.
    pub fn dismiss(&mut self) {
        self.child.stdin.take();
    }

    pub fn kill(mut self) {
        self.child.kill().unwrap();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.dismiss();
        _ = self.child.wait();
    }
}

/// In the worker: its orders, until it is dismissed.
pub fn orders<T: DeserializeOwned>() -> impl Iterator<Item = T> {
    std::io::stdin().lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap())
}

/// In the worker: the answer to an order.
pub fn reply(answer: &impl Serialize) {
    println!("{}", serde_json::to_string(answer).unwrap());
}
