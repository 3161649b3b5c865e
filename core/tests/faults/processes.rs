//! Copies of this program, and forks, as real nodes.

use std::io::{BufRead, BufReader, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{ChildStdout, Command, Stdio};
use std::sync::atomic::AtomicI64;
use std::time::SystemTime;

use super::*;

const ARGUMENTS: &str = "FAULTS_CHILD_ARGUMENTS";

pub fn is_child() -> bool {
    std::env::var_os(ARGUMENTS).is_some()
}

/// A copy of this program that runs one function of the test that started it.
pub struct Child {
    process: std::process::Child,
    output: BufReader<ChildStdout>,
}

/// Starts the copies.
pub struct Program(&'static str);

/// Call it first in a test. In a copy, it runs `main` with the arguments and exits normally.
pub fn program<F: FnOnce(&[&str])>(main: F) -> Program {
    if let Ok(arguments) = std::env::var(ARGUMENTS) {
        die_if_left_behind();
        main(&arguments.split('\n').collect::<Vec<_>>());
        std::process::exit(0);
    }
    let closure = std::any::type_name::<F>().strip_prefix("faults::").unwrap();
    Program(closure.strip_suffix("::{{closure}}").unwrap())
}

impl Program {
    pub fn start(&self, arguments: &[&str]) -> Child {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", self.0, "--nocapture"]).env(ARGUMENTS, arguments.join("\n"));
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = piped.spawn().unwrap();
        let mut child = Child { output: BufReader::new(process.stdout.take().unwrap()), process };
        assert_eq!(child.says(), "ready");
        child
    }
}

/// Runs a test in a process that has no other test's threads.
pub fn alone<F: FnOnce()>(test: F) {
    let name = std::any::type_name::<F>().strip_prefix("faults::").unwrap();
    if is_child() {
        die_if_left_behind();
        say("ready");
        return test();
    }
    Program(name.strip_suffix("::{{closure}}").unwrap()).start(&[]).finish();
}

impl Child {
    pub fn says(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        let said = lines.find_map(|line| line.strip_prefix("says ").map(String::from));
        said.unwrap_or_else(|| panic!("the child ended: {}", self.finish()))
    }

    pub fn go(&mut self) {
        writeln!(self.process.stdin.as_mut().unwrap()).unwrap();
    }

    /// Waits for it to succeed, and returns its stderr.
    #[track_caller]
    pub fn finish(&mut self) -> String {
        let errors = std::io::read_to_string(self.process.stderr.as_mut().unwrap()).unwrap();
        let status = self.process.wait().unwrap();
        assert!(status.success(), "{status}: {errors}");
        errors
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

pub fn say(text: impl std::fmt::Display) {
    println!("\nsays {text}");
}

/// Says that the copy is ready, and waits for [`Child::go`].
pub fn ready() {
    say("ready");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

/// Also turns a hang into a failure.
fn die_if_left_behind() {
    // SAFETY: `alarm` takes no pointers.
    unsafe { libc::alarm(5 * PATIENCE.as_secs() as u32) };
}

#[must_use]
pub struct Fork(libc::pid_t);

/// Runs `work` in a forked child, which then exits normally and drops nothing.
pub fn fork(work: impl FnOnce()) -> Fork {
    // SAFETY: `fork` takes no pointers.
    fork_by(|| unsafe { libc::fork() }, work)
}

/// `copy` makes the child, and returns as `fork` does.
pub fn fork_by(copy: impl FnOnce() -> libc::pid_t, work: impl FnOnce()) -> Fork {
    // SAFETY: the child runs only `work`, which is what is under test, and never returns.
    unsafe {
        match copy() {
            0 => {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::alarm(2 * PATIENCE.as_secs() as u32);
                libc::exit(catch_unwind(AssertUnwindSafe(work)).is_err().into())
            }
            pid => Fork(Some(pid).filter(|pid| *pid > 0).expect("a new process")),
        }
    }
}

impl Fork {
    fn signal(&self, signal: i32) {
        // SAFETY: it takes no pointers, and the id is that of our own child.
        assert_eq!(unsafe { libc::kill(self.0, signal) }, 0);
    }

    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    /// It must not have ended by itself.
    #[track_caller]
    pub fn kill(self) {
        self.signal(libc::SIGKILL);
        let mut status = 0;
        // SAFETY: as in `finish`.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        assert_eq!(status, libc::SIGKILL, "the forked child failed");
    }

    #[track_caller]
    pub fn finish(self) {
        let mut status = 0;
        // SAFETY: `status` outlives the call, and the id is that of our own child.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        assert_eq!(status, 0, "the forked child failed or hung");
    }
}

pub fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

pub static SKEW_SECONDS: AtomicI64 = AtomicI64::new(0);

/// # Safety
/// `time` must be valid for writes, as for the function that this replaces.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    // SAFETY: the caller vouches for `time`, and the kernel has filled it if it reports success.
    unsafe {
        let status = libc::syscall(libc::SYS_clock_gettime, clock, time);
        if status == 0 && clock == libc::CLOCK_REALTIME {
            (*time).tv_sec += SKEW_SECONDS.load(SeqCst);
        }
        status as i32
    }
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

#[test]
fn nodes_whose_wall_clocks_differ_share_one_limit() {
    let node = program(|arguments| {
        let [url, rate, skew] = arguments else { panic!() };
        let truth = unix_seconds();
        SKEW_SECONDS.store(skew.parse().unwrap(), SeqCst);
        assert!(*skew == "0" || unix_seconds().abs_diff(truth) > 10, "the skew has no effect");
        ready();
        for algorithm in Algorithm::ALL {
            let limiter = joined(patient(url, rate).algorithm(algorithm));
            let strict = joined(patient(url, rate).algorithm(algorithm).mode(Mode::Strict));
            let first = admitted(&limiter, "k", 2);
            flush(&limiter);
            say(first + admitted(&strict, "k", 2));
        }
    });
    let (redis, now) = (Redis::start(), unix_seconds());
    // A window that has only just begun, so that the slow clock is still in the one before.
    let window = (3600..1_000_000).rfind(|window| now % window < 10).unwrap();
    let rate = format!("10/{window} seconds");
    for (skew, expected) in [("-30", "4"), ("0", "4"), ("30", "2")] {
        let mut child = node.start(&[&redis.url(), &rate, skew]);
        child.go();
        assert_eq!([(); 3].map(|()| child.says()), [expected; 3], "{skew}");
    }
    assert_eq!((counters(&redis, "api").len(), stored(&redis)), (1, 10));
}
