# From the root of the repository: docker build --file server/Dockerfile --tag tidegate-server .

FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package tidegate-server

FROM debian:bookworm-slim
# For TLS to a Redis or a control plane that has a public certificate.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /source/target/release/tidegate-server /usr/local/bin/tidegate-server
# Istio's sample and Envoy Gateway run this path.
RUN ln -s /usr/local/bin/tidegate-server /bin/ratelimit
# A number, which Kubernetes needs in order to verify `runAsNonRoot`.
USER 65534:65534
EXPOSE 8080 8081
CMD ["/bin/ratelimit"]
