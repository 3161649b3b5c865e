//! The examples, built with `find_package` and run under valgrind.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tidegate_testkit::{PATIENCE, Redis, wait_until};

use crate::running::{Running, command, run, valgrind, valgrind_with};
use crate::stored;
use crate::toolchain::{WARNINGS, prefix, scratch, source};

fn example(name: &str) -> PathBuf {
    static BUILD: LazyLock<PathBuf> = LazyLock::new(|| {
        let build = scratch("examples");
        run(command("cmake")
            .args([Path::new("-S"), &source("examples"), Path::new("-B"), &build])
            .args(["-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_STANDARD=99"])
            .args(["C", "CXX"].map(|tag| format!("-DCMAKE_{tag}_FLAGS={}", WARNINGS.join(" "))))
            .arg(format!("-DCMAKE_PREFIX_PATH={}", prefix().display())));
        run(command("cmake").arg("--build").arg(&build));
        build
    });
    BUILD.join(name)
}

struct Server {
    process: Running,
    address: String,
}

impl Server {
    /// Trusts the test as a proxy, so that it can play any client.
    fn start(mut server: Command, workers: usize, store: &str) -> Self {
        server.args(["0", &workers.to_string(), "5/366 days", store, "127.0.0.1"]);
        let mut process = Running::start(&mut server);
        let address = process.line().strip_prefix("listening on ").unwrap().to_owned();
        (0..workers).for_each(|_| assert!(process.line().ends_with("is ready")));
        Self { process, address }
    }

    fn get(&self, client: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let forwarded = format!("X-Forwarded-For: 198.51.100.1\r\nx-forwarded-for: {client}");
        stream.write_all(format!("GET / HTTP/1.1\r\n{forwarded}\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    fn stop(mut self) {
        self.process.terminate();
        self.process.succeeds();
    }
}

#[test]
fn the_prefork_servers_workers_share_one_limit() {
    let redis = Redis::start();
    let server = Server::start(command(example("prefork_server")), 8, &redis.url());
    for number in 1..=5 {
        let response = server.get("203.0.113.7");
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
        assert!(response.contains("X-RateLimit-Limit: 5\r\n") && !response.contains("Retry-After"));
        wait_until("the count is in Redis", || stored(&redis, "prefork") == number);
    }
    // Workers that start now have heard all there is, with no race against a notice in flight.
    let later = Server::start(command(example("prefork_server")), 8, &redis.url());
    for server in [later, server] {
        for _ in 0..35 {
            let response = server.get("203.0.113.7");
            assert!(response.starts_with("HTTP/1.1 429"), "{response}");
            assert!(response.contains("Retry-After: "), "{response}");
        }
        server.stop();
    }
    assert_eq!(stored(&redis, "prefork"), 5);
}

#[test]
fn the_prefork_server_is_clean_under_valgrind() {
    let (redis, program) = (Redis::start(), example("prefork_server"));
    // What the parent's sync threads held at the fork has no owner in a child, and counts as lost.
    let with_threads = (valgrind_with(&["--leak-check=no"], &program), redis.url());
    let without = (valgrind(&program), format!("shm://{}", scratch("shm-prefork").display()));
    for (valgrind, store) in [with_threads, without] {
        let server = Server::start(valgrind, 2, &store);
        for client in ["192.0.2.1", "192.0.2.2", "192.0.2.3"] {
            assert!(server.get(client).contains(&format!("Hello, {client},")));
        }
        if store == redis.url() {
            wait_until("the counts are in Redis", || stored(&redis, "prefork") == 3);
        }
        server.stop();
    }
}

#[test]
fn the_threaded_example_spends_its_budget_and_is_clean_under_valgrind() {
    let redis = Redis::start();
    // A sync thread that is still ending at exit holds blocks that count as possibly lost.
    let kinds = ["--errors-for-leak-kinds=definite,indirect"];
    let output = run(valgrind_with(&kinds, example("threads")).arg(redis.url()));
    assert_eq!(output, "spent 9960, left 40\n");
    assert_eq!(stored(&redis, "tokens"), 9960);
}
