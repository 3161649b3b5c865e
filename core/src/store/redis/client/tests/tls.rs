use tidegate_testkit::{Certificates, Port, Redis, wait_until};

use super::FaultKind::{Credentials, NotApplied};
use super::*;

#[test]
fn both_sides_check_certificates() {
    let redis = Redis::start_tls();
    let (ours, theirs) = (redis.certificates(), Certificates::generate());
    let at = |host: &str, options: String| {
        client(&format!("rediss://{host}:{}?{options}", redis.tls_port()))
    };
    let trust = format!("ca_file={}", ours.path("ca.crt"));
    let stranger = format!(
        "{trust}&cert_file={}&key_file={}",
        theirs.path("client.crt"),
        theirs.path("client.key")
    );

    assert_eq!(add(&client(&redis.url()), "k").unwrap(), 1);
    assert_fault(add(&at("127.0.0.1", theirs.url_options()), "k"), Credentials, "not trusted");
    assert_fault(add(&at("127.0.0.1", String::new()), "k"), Credentials, "not trusted");
    assert_fault(add(&at("localhost", ours.url_options()), "k"), Credentials, "not trusted");
    assert_fault(add(&at("127.0.0.1", trust), "k"), Credentials, "cert_file");
    assert_fault(add(&at("127.0.0.1", stranger), "k"), Credentials, "cert_file");
    let plain = client(&format!("redis://127.0.0.1:{}", redis.tls_port()));
    assert_fault(add(&plain, "k"), NotApplied, "rediss://");
}

#[test]
fn large_messages_restarts_and_freezes() {
    let redis = Redis::start_tls();
    let client = client(&redis.url());
    let large = vec![7; 1 << 20];
    let echo = client.command(0, redis::cmd("ECHO").arg(&large), Instant::now() + PATIENCE);
    assert!(echo.unwrap() == Value::BulkString(large));
    redis.restart_empty();
    redis.freeze();
    assert_times_out_unsent(&client, "k");
    redis.thaw();
    assert_eq!(add(&client, "k").unwrap(), 1);
}

#[test]
fn bad_files_are_named_when_the_url_is_read() {
    let files = Certificates::generate();
    let [certificate, key, other_key] =
        ["client.crt", "client.key", "server.key"].map(|file| files.path(file));
    for (options, cause) in [
        (format!("ca_file={}", files.path("absent.crt")), "absent.crt: No such file"),
        (format!("ca_file={key}"), "holds no certificate"),
        (format!("cert_file={certificate}"), "together"),
        (format!("ca_file={certificate}&ssl_ca_certs={certificate}"), "twice"),
        (format!("ssl_ca_path={}", files.path("absent")), "holds no valid certificate"),
        ("ssl_ca_data=x".into(), "holds no valid certificate"),
        ("ssl_cert_reqs=nome".into(), "required or none"),
        ("ssl_check_hostname=off".into(), "true or false"),
        ("ssl_validate_ocsp=true".into(), "not supported"),
        (format!("cert_file={certificate}&key_file={certificate}"), "private key"),
        (format!("cert_file={certificate}&key_file={other_key}"), "not a usable pair"),
    ] {
        let error = Address::parse(&format!("rediss://host?{options}")).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn sentinel_over_tls() {
    let (primary, port) = (Redis::start_tls(), Port::reserve());
    let files = primary.certificates();
    let [ca, certificate, key] =
        ["ca.crt", "server.crt", "server.key"].map(|file| files.path(file));
    let (port, primary_port) = (port.number(), primary.tls_port());
    let _sentinel = Redis::start_sentinel(&format!(
        "tls-port {port}\ntls-replication yes\ntls-ca-cert-file {ca}\ntls-cert-file {certificate}\n\
         tls-key-file {key}\nsentinel monitor main 127.0.0.1 {primary_port} 2\n"
    ));
    let client =
        client(&format!("rediss+sentinel://127.0.0.1:{port}/main?{}", files.url_options()));
    assert_eq!(add(&client, "k").unwrap(), 1);
}

#[test]
fn cluster_over_tls() {
    let node = Redis::start_tls_with(&["--cluster-enabled", "yes", "--tls-cluster", "yes"]);
    let client = client(&node.url().replace("rediss", "rediss+cluster"));
    assert_fault(add(&client, "k"), NotApplied, "no slots assigned");
    node.take_every_slot();
    wait_until("the cluster serves", || add(&client, "k").is_ok());
    assert_eq!(node.query::<i64>(&["GET", "k"]), 1);
}
