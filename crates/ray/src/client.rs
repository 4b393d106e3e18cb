//! The few requests of Ray's REST API that a run needs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde_json::{Value, json};
use tiletune_job::Error;
use ureq::Agent;
use ureq::http::{Method, Request};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// The shell sees nothing else. Even the program's name reaches it as data.
const ENTRYPOINT: &str = r#"exec "$TILETUNE_EXECUTABLE" ray-job"#;
const LONGEST_ANSWER_BYTES: u64 = 1 << 30;

/// The fields of `tiletune::Ray`, which says what each means.
pub struct Cluster<'a> {
    pub address: &'a str,
    pub token: Option<&'a str>,
    pub shards: Option<u32>,
    pub cpus: Option<u32>,
    pub executable: &'a str,
    pub stop: &'a AtomicBool,
}

pub struct Client<'a> {
    ray: &'a Cluster<'a>,
    base: String,
    agent: Agent,
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// It may work in a moment.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::new(fault.to_string())
    }
}

/// What a node has, or a job reserves.
#[derive(Clone, Copy)]
pub struct Resources {
    pub cpus: u32,
    pub gpus: u32,
}

pub enum Status {
    Pending,
    Running,
    /// Ray gave up waiting for room to start it, as it does after 15 minutes.
    Unplaced,
    /// With Ray's word on why.
    Ended(String),
}

impl<'a> Client<'a> {
    pub fn new(ray: &'a Cluster<'a>) -> Result<Self, Error> {
        let address = ray.address.trim_end_matches('/');
        let base = match address.split_once("://") {
            Some(("http" | "https", _)) => address.to_owned(),
            None if !address.is_empty() && address != "auto" => format!("http://{address}"),
            _ => {
                let hint = "--ray takes the dashboard's address, such as http://head:8265";
                return Err(Error::usage(format!("{hint}, not {address:?}")));
            }
        };
        let system = rustls_native_certs::load_native_certs().certs;
        let roots = RootCerts::from(system.iter().map(|der| Certificate::from_der(der).to_owned()));
        #[allow(deprecated, reason = "the post-quantum provider is a large C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(provider).build())
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_global(Some(Duration::from_secs(120)));
        Ok(Self { ray, base, agent: config.build().into() })
    }

    /// The answer as JSON, or null if it is not JSON.
    fn call(&self, method: Method, path: &str, body: &[u8]) -> Result<Value, Fault> {
        let base = &self.base;
        let mut request = Request::builder().method(&method).uri(format!("{base}/api/{path}"));
        if let Some(token) = &self.ray.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = match method {
            Method::GET => request.body(()).map(|request| self.agent.run(request)),
            _ => request.body(body).map(|request| self.agent.run(request)),
        };
        let response = response.map_err(|cause| Fault::Refused(format!("cannot ask Ray at {base}: {cause}")))?;
        let unreachable =
            |cause| Fault::Unreachable(format!("cannot reach Ray at {base}: {cause}; --ray takes its dashboard"));
        let mut response = response.map_err(unreachable)?;
        let bytes = response.body_mut().with_config().limit(LONGEST_ANSWER_BYTES).read_to_vec().map_err(unreachable)?;
        let status = response.status();
        let answered = || format!("Ray at {base} answered {status}: {}", last_line(&String::from_utf8_lossy(&bytes)));
        match status.as_u16() {
            200..300 => Ok(serde_json::from_slice(&bytes).unwrap_or_default()),
            401 | 403 => Err(Fault::Refused(format!(
                "Ray at {base} {}; set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's",
                if self.ray.token.is_some() { "refused the token" } else { "wants a token" }
            ))),
            429 | 500.. => Err(Fault::Unreachable(answered())),
            _ => Err(Fault::Refused(answered())),
        }
    }

    /// Fails unless a Ray is there and takes the token.
    pub fn greet(&self) -> Result<(), Fault> {
        match self.call(Method::GET, "version", &[])?.get("ray_version") {
            Some(_) => Ok(()),
            None => Err(Fault::Refused(format!("{} is not a Ray dashboard", self.base))),
        }
    }

    /// The nodes that are alive.
    pub fn nodes(&self) -> Result<Vec<Resources>, Fault> {
        let answer = self.call(Method::GET, "v0/nodes?limit=10000", &[])?;
        let nodes = answer["data"]["result"]["result"].as_array().into_iter().flatten();
        let resources = |node: &Value| {
            let [cpus, gpus] = ["CPU", "GPU"].map(|kind| node["resources_total"][kind].as_f64().unwrap_or(0.0) as u32);
            Resources { cpus, gpus }
        };
        Ok(nodes.filter(|node| node["state"] == "ALIVE").map(resources).collect())
    }

    /// Starts a job in a folder that holds the contents of the zip file `parcel`.
    pub fn submit(&self, id: &str, parcel: &[u8], reserved: Resources) -> Result<(), Fault> {
        let package = format!("_ray_pkg_{}.zip", tiletune_gpu_bench::digest(id.as_bytes()));
        self.call(Method::PUT, &format!("packages/gcs/{package}"), parcel)?;
        let job = json!({
            "submission_id": id,
            "entrypoint": ENTRYPOINT,
            "entrypoint_num_cpus": reserved.cpus,
            "entrypoint_num_gpus": reserved.gpus,
            "runtime_env": {
                "working_dir": format!("gcs://{package}"),
                "env_vars": {"TILETUNE_EXECUTABLE": self.ray.executable},
            },
        });
        self.call(Method::POST, "jobs/", job.to_string().as_bytes()).map(drop)
    }

    pub fn status(&self, id: &str) -> Result<Status, Fault> {
        let job = self.call(Method::GET, &format!("jobs/{id}"), &[])?;
        let message = job["message"].as_str().and_then(|message| message.lines().next()).unwrap_or_default();
        // The message goes on to quote the log, which the caller has.
        let message = message.split(", last available logs").next().unwrap_or_default();
        Ok(match job["status"].as_str() {
            Some("RUNNING") => Status::Running,
            // Older releases give no type.
            Some("FAILED")
                if job["error_type"] == "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"
                    || message.starts_with("Job supervisor actor failed to start within") =>
            {
                Status::Unplaced
            }
            Some(word @ ("SUCCEEDED" | "FAILED" | "STOPPED")) => {
                Status::Ended(format!("{word} {}", last_line(message)).trim_end().to_owned())
            }
            _ => Status::Pending,
        })
    }

    /// All that a job has printed.
    pub fn log(&self, id: &str) -> Result<String, Fault> {
        Ok(match self.call(Method::GET, &format!("jobs/{id}/logs"), &[])?.get_mut("logs").map(Value::take) {
            Some(Value::String(log)) => log,
            _ => String::new(),
        })
    }

    pub fn stop(&self, id: &str) -> Result<(), Fault> {
        self.call(Method::POST, &format!("jobs/{id}/stop"), &[]).map(drop)
    }
}

/// The end of some foreign text, fit for a message of one line.
pub fn last_line(text: &str) -> String {
    let line = text.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
    line.trim().chars().filter(|c| !c.is_control()).take(300).collect()
}
