//! A private certificate authority, made with the `openssl` program.

use std::process::Command;

use tempfile::TempDir;

/// A CA, and a server and a client certificate signed by it. The server's is for 127.0.0.1 alone.
pub struct Certificates {
    directory: TempDir,
}

impl Certificates {
    pub fn generate() -> Self {
        let directory = TempDir::new().expect("a temporary directory");
        let certificates = Self { directory };
        certificates.issue("ca", "");
        let leaf = "-CA ca.crt -CAkey ca.key -addext basicConstraints=critical,CA:FALSE";
        certificates.issue("server", &format!("{leaf} -addext subjectAltName=IP:127.0.0.1"));
        certificates.issue("client", leaf);
        certificates
    }

    /// The path of `ca.crt`, `server.crt`, `server.key`, `client.crt` or `client.key`.
    pub fn path(&self, file: &str) -> String {
        self.directory.path().join(file).display().to_string()
    }

    /// The URL options that trust the CA and present the client certificate.
    pub fn url_options(&self) -> String {
        let [ca, cert, key] = ["ca.crt", "client.crt", "client.key"].map(|file| self.path(file));
        format!("ca_file={ca}&cert_file={cert}&key_file={key}")
    }

    fn issue(&self, name: &str, extra: &str) {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 \
             -subj /CN=tidegate-test-{name} -keyout {name}.key -out {name}.crt {extra}"
        );
        let output = Command::new("openssl")
            .args(arguments.split_whitespace())
            .current_dir(&self.directory)
            .output()
            .expect("cannot run openssl; install it with `sudo apt-get install openssl`");
        assert!(output.status.success(), "openssl: {}", String::from_utf8_lossy(&output.stderr));
    }
}
