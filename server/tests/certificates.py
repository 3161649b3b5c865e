"""A certificate authority, made with openssl."""

import subprocess

import grpc


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        self.certificate, self._key = self._make("authority")

    def _make(self, name, *options):
        certificate, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = ["openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}", "-newkey", "ec"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-out", certificate, "-keyout", key]
        subprocess.run([*command, *options], check=True, capture_output=True)
        return certificate, key

    def issue(self, name, address="IP:127.0.0.1"):
        signed = (
            "-CA",
            self.certificate,
            "-CAkey",
            self._key,
            "-addext",
            "basicConstraints=CA:FALSE",
        )
        return self._make(name, *signed, "-addext", f"subjectAltName=DNS:{name},{address}")

    def trusted_by(self, client=()):
        chain_and_key = [path.read_bytes() for path in reversed(client)]
        return grpc.ssl_channel_credentials(self.certificate.read_bytes(), *chain_and_key)

    def serving(self, name):
        """For a server that demands a client certificate from this authority."""
        certificate, key = self.issue(name)
        pairs = [(key.read_bytes(), certificate.read_bytes())]
        return grpc.ssl_server_credentials(pairs, self.certificate.read_bytes(), True)
