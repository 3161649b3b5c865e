//! The log formats, as data. Each field has the name that its product's manual gives it.

/// Where a format keeps what replay needs. Of several fields, the first that a line has counts.
pub struct Format {
    pub name: &'static str,
    /// The columns of a text format, as a [`Layout`](super::layout::Layout).
    pub layout: &'static str,
    pub client: Names,
    pub forwarded_for: Names,
    pub time: Names,
    /// These two may be a whole request line.
    pub method: Names,
    pub path: Names,
    /// Every header is logged, so one that is missing was not sent.
    pub logs_all_headers: bool,
    /// A date and a time of day are in UTC, whatever `--time-zone` says.
    pub is_utc: bool,
    /// A field that tells requests from the product's other messages, and how it then starts.
    pub marker: Option<(&'static str, &'static str)>,
}

pub type Names = &'static [&'static str];

/// Text in no known layout, whose columns the options name by number.
pub const COLUMNS: Format = Format {
    name: "columns",
    layout: "",
    client: &[],
    forwarded_for: &[],
    time: &["first time"],
    method: &["request"],
    path: &["request"],
    logs_all_headers: false,
    is_utc: false,
    marker: None,
};

/// In the order in which they are tried.
pub static TEXT: [Format; 7] = [
    Format {
        name: "HAProxy HTTP",
        layout: r#"client_ip:port [request_date] frontend_name backend_name timers #status_code
            #bytes_read ? captured_request_cookie captured_response_cookie termination_state
            connections queues {captured_request_headers} {captured_response_headers}
            "http_request""#,
        client: &["client_ip"],
        time: &["request_date"],
        method: &["http_request"],
        path: &["http_request"],
        ..COLUMNS
    },
    Format {
        name: "HAProxy TCP",
        layout: "client_ip:port [accept_date] frontend_name backend_name timers #bytes_read
            termination_state",
        client: &["client_ip"],
        time: &["accept_date"],
        ..COLUMNS
    },
    // The last column is that of `main`, the format in nginx's own configuration file.
    Format {
        name: "common or combined",
        layout: r#"... [time_local] ? "request" status body_bytes_sent "http_referer"
            "http_user_agent" "http_x_forwarded_for""#,
        client: &["remote_addr"],
        forwarded_for: &["http_x_forwarded_for"],
        time: &["time_local"],
        ..COLUMNS
    },
    // It does not log its peer.
    Format {
        name: "Envoy",
        layout: r#"[start_time] "request" #response_code response_flags #bytes_received
            #bytes_sent #duration upstream_service_time "x_forwarded_for" ? "user_agent"
            "request_id" "authority" "upstream_host""#,
        client: &["x_forwarded_for"],
        forwarded_for: &["x_forwarded_for"],
        time: &["start_time"],
        ..COLUMNS
    },
    // Envoy does not escape quotes, so only the count of columns shows that no header added some.
    Format {
        name: "Istio",
        layout: r#"[start_time] "request" #response_code response_flags response_code_details
            connection_termination_details "upstream_transport_failure_reason" #bytes_received
            #bytes_sent #duration upstream_service_time "x_forwarded_for" "user_agent"
            "request_id" "authority" "upstream_host" upstream_cluster upstream_local_address
            downstream_local_address downstream_remote_address:port requested_server_name
            route_name $"#,
        client: &["downstream_remote_address"],
        forwarded_for: &["x_forwarded_for"],
        time: &["start_time"],
        ..COLUMNS
    },
    // Its `time` is that of the response.
    Format {
        name: "AWS Application Load Balancer",
        layout: r#"type @time elb client:port target request_processing_time
            target_processing_time response_processing_time elb_status_code target_status_code
            #received_bytes #sent_bytes ? "request" "user_agent" ssl_cipher ssl_protocol
            target_group_arn "trace_id" "domain_name" "chosen_cert_arn" matched_rule_priority
            request_creation_time"#,
        client: &["client"],
        time: &["request_creation_time", "time"],
        ..COLUMNS
    },
    Format {
        name: "AWS Classic Load Balancer",
        layout: r#"@time elb client:port backend request_processing_time backend_processing_time
            response_processing_time elb_status_code backend_status_code #received_bytes
            #sent_bytes ? "request" "user_agent" ssl_cipher ssl_protocol"#,
        client: &["client"],
        time: &["time"],
        ..COLUMNS
    },
];

/// The JSON of one product, which a line is in if it has that product's client and time.
pub static PRODUCTS: [Format; 4] = [
    Format {
        name: "Caddy",
        client: &["request.client_ip", "request.remote_ip", "request.remote_addr"],
        forwarded_for: &["request.headers.X-Forwarded-For"],
        time: &["ts"],
        method: &["request.method"],
        path: &["request.uri"],
        logs_all_headers: true,
        // Its error and debug messages describe the same requests again.
        marker: Some(("logger", "http.log.access")),
        ..COLUMNS
    },
    // `ClientHost` is X-Forwarded-For where the request has that header.
    Format {
        name: "Traefik",
        client: &["ClientAddr", "ClientHost"],
        forwarded_for: &["request_X-Forwarded-For", "ClientHost"],
        time: &["StartUTC", "StartLocal", "time"],
        method: &["RequestMethod"],
        path: &["RequestPath"],
        ..COLUMNS
    },
    Format {
        name: "Cloudflare",
        client: &["ClientIP"],
        time: &["EdgeStartTimestamp", "EdgeEndTimestamp"],
        method: &["ClientRequestMethod"],
        path: &["ClientRequestURI", "ClientRequestPath"],
        ..COLUMNS
    },
    W3C,
];

/// The extended log format of CloudFront and IIS. CloudFront's JSON has the same names.
pub const W3C: Format = Format {
    name: "W3C extended",
    client: &["c-ip"],
    forwarded_for: &["x-forwarded-for", "cs(X-Forwarded-For)"],
    time: &["time", "date", "timestamp"],
    method: &["cs-method"],
    path: &["cs-uri-stem", "cs-uri"],
    is_utc: true,
    ..COLUMNS
};

/// nginx and Envoy leave the names to the operator, who mostly takes those of their variables.
pub const JSON: Format = Format {
    name: "JSON",
    client: &[
        "remote_addr",
        "remote_ip",
        "client_ip",
        "clientip",
        "downstream_remote_address",
        "ip",
        "ip_address",
        "client_address",
        "remote_address",
        "source_ip",
        "http_x_forwarded_for",
        "x_forwarded_for",
    ],
    forwarded_for: &["http_x_forwarded_for", "x_forwarded_for", "x-forwarded-for"],
    time: &[
        "msec",
        "start_time",
        "time_iso8601",
        "time_local",
        "@timestamp",
        "timestamp",
        "time",
        "ts",
        "datetime",
        "date",
    ],
    method: &["request_method", "method", "request"],
    path: &["request_uri", "request", "uri", "path", "url"],
    ..COLUMNS
};

pub const CSV: Format = Format { name: "CSV", ..JSON };

/// Docker's `json-file` driver wraps each line of a container in an object with these fields.
pub const DOCKER_LINE: &str = "log";
pub const DOCKER_STREAM: &str = "stream";

impl Format {
    pub fn fields(&self) -> impl Iterator<Item = &'static str> {
        let lists = [self.client, self.forwarded_for, self.time, self.method, self.path];
        lists.into_iter().flatten().copied().chain(self.marker.map(|(field, _)| field))
    }
}
