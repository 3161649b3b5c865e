//! The program under test, and the CPUs that it and its neighbours run on.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::{mem, thread};

use tempfile::TempDir;

pub struct Server {
    process: Child,
    pub address: String,
    http_address: String,
    folder: TempDir,
}

impl Server {
    pub fn start(config: &str, store: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("rules.yaml"), config).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate-server"));
        command.env_clear().arg("--config").arg(folder.path()).stderr(Stdio::piped());
        // The servers of a comparison stand for different hosts.
        command.env("TIDEGATE_NODE", "process");
        let arguments = ["--store", store, "--grpc", "0", "--http", "0"];
        let mut process = command.args(arguments).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let listening =
            log.by_ref().inspect(|it| eprintln!("{it}")).find(|it| it.contains("gRPC on"));
        let listening = listening.expect("the server starts");
        let [address, http_address] = ["gRPC on ", "HTTP on "].map(|before| {
            listening.split_once(before).unwrap().1.split([' ', ';']).next().unwrap().to_owned()
        });
        thread::spawn(|| log.for_each(|line| eprintln!("{line}")));
        Self { process, address, http_address, folder }
    }

    pub fn is_ready(&self) -> bool {
        let (mut socket, mut answer) =
            (TcpStream::connect(&self.http_address).unwrap(), String::new());
        socket.write_all(b"GET /healthcheck HTTP/1.0\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        answer.ends_with("\r\nOK")
    }

    pub fn replace_rules(&self, config: &str) {
        let draft = self.folder.path().join(".draft");
        fs::write(&draft, config).unwrap();
        fs::rename(draft, self.folder.path().join("rules.yaml")).unwrap();
    }

    /// A field of the kernel's `status`, such as `VmRSS`.
    pub fn megabytes(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let kibibytes = status.split_once(field).unwrap().1.split_whitespace().nth(1).unwrap();
        kibibytes.parse::<f64>().unwrap() * 1024.0 / 1e6
    }

    /// The CPU time of all its threads so far.
    pub fn cpu_microseconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.process.id())).unwrap();
        let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        user_and_system.map(|ticks| ticks.parse::<f64>().unwrap() * 10_000.0).sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The CPUs that this thread may use.
pub fn cpus() -> Vec<usize> {
    // SAFETY: zeros are an empty set, and its size is given.
    unsafe {
        let mut set = mem::zeroed();
        assert_eq!(libc::sched_getaffinity(0, mem::size_of_val(&set), &mut set), 0);
        (0..libc::CPU_SETSIZE as usize).filter(|cpu| libc::CPU_ISSET(*cpu, &set)).collect()
    }
}

/// Confines this thread, and the threads and processes that it starts from now on.
pub fn run_on(cpus: &[usize]) {
    // SAFETY: zeros are an empty set, and its size is given.
    unsafe {
        let mut set = mem::zeroed();
        cpus.iter().for_each(|cpu| libc::CPU_SET(*cpu, &mut set));
        assert_eq!(libc::sched_setaffinity(0, mem::size_of_val(&set), &set), 0);
    }
}
