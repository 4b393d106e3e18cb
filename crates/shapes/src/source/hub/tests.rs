//! The hub client against a server on the loopback address.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use hf_hub::HFClient;
use tempfile::TempDir;

use super::Hub;
use crate::source::Found;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const OFFLINE: [(&str, &str); 1] = [("HF_HUB_OFFLINE", "1")];

struct Mock {
    endpoint: String,
    cache: TempDir,
    /// The method and path of each request.
    requests: Receiver<String>,
}

/// The status, an extra header and the body; `None` to hang up. `gets` counts the GETs of this path so far.
fn answer(path: &str, has_token: bool, gets: u32) -> Option<(u16, &'static str, &'static str)> {
    const REFUSAL: &str = r#"{"error": "slow down"}"#;
    let parts: Vec<_> = path.split('/').collect();
    Some(match (parts[2], parts[5]) {
        ("down", _) => return None,
        ("gated", _) if !has_token => (401, "X-Error-Code: GatedRepo", ""),
        ("missing", _) => (401, "X-Error-Code: RepoNotFound", ""),
        ("busy", _) => (503, "Retry-After: 1", ""),
        ("limited", _) if gets == 1 => (429, "ETag: d", REFUSAL),
        ("limited", _) if gets == 2 => (502, "ETag: d", ""),
        ("fickle", _) if gets > 1 => (403, "ETag: d", REFUSAL),
        ("portal", _) => (200, "ETag: e", "<html>"),
        ("proxy", _) => (200, "ETag: f", REFUSAL),
        ("renamed", "config.json") => (307, "Location: /org/gated/resolve/main/config.json", ""),
        ("bagel", "config.json") => (200, "ETag: a", r#"{"model_type": "bagel"}"#),
        ("modelopt", "hf_quant_config.json") => (200, "ETag: b", r#"{"quantization": {"quant_algo": "FP8"}}"#),
        ("mistral", "params.json") => (200, "ETag: g", r#"{"dim": 64}"#),
        ("empty" | "mistral", _) | (_, "hf_quant_config.json") => (404, "X-Error-Code: EntryNotFound", ""),
        _ => (200, "ETag: c", r#"{"hidden_size": 64}"#),
    })
}

impl Mock {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (log, requests) = mpsc::channel();
        thread::spawn(move || {
            let mut gets = HashMap::new();
            for mut stream in listener.incoming().flatten() {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
                let (request, _) = head[0].rsplit_once(' ').unwrap();
                let (method, path) = request.split_once(' ').unwrap();
                log.send(request.to_owned()).unwrap();
                let gets = gets.entry(path.to_owned()).or_insert(0);
                *gets += u32::from(method == "GET");
                if let Some((status, header, body)) =
                    answer(path, head.iter().any(|line| line.ends_with("Bearer test-token")), *gets)
                {
                    let headers = format!("{header}\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}", body.len());
                    let body = if method == "GET" { body } else { "" };
                    write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\nConnection: close\r\n\r\n{body}").unwrap();
                }
            }
        });
        Self { endpoint, cache: tempfile::tempdir().unwrap(), requests }
    }

    fn find(&self, id: &str, variables: &[(&str, &str)]) -> Result<Found, String> {
        let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        let client = HFClient::builder().endpoint(&self.endpoint).cache_dir(self.cache.path());
        let client = client.token(variable("HF_TOKEN").unwrap_or("none".into()));
        let hub = Hub::new(client.retry_base_delay(Duration::from_millis(1)), variable);
        hub.find(id).map_err(|error| error.to_string())
    }
}

#[test]
fn a_config_is_fetched_once_and_then_serves_offline() {
    let mock = Mock::start();
    assert!(mock.find("org/plain", &OFFLINE).unwrap_err().contains("HF_HUB_OFFLINE"));
    assert_eq!(mock.find("org/plain", &[]).unwrap().config["hidden_size"], 64);
    let last = mock.requests.try_iter().last().unwrap();
    assert_eq!(last, format!("HEAD /org/plain/resolve/{COMMIT}/hf_quant_config.json"));

    let snapshot = mock.cache.path().join("models--org--plain/snapshots").join(COMMIT);
    for variables in [&[][..], &OFFLINE] {
        let found = mock.find("org/plain", variables).unwrap();
        assert!(found.config["hidden_size"] == 64 && found.notes.is_empty());
        assert_eq!(found.folder.as_ref(), Some(&snapshot));
    }
    assert_eq!(mock.requests.try_iter().count(), 0);
}

#[test]
fn a_busy_hub_is_asked_again() {
    let mock = Mock::start();
    assert_eq!(mock.find("org/limited", &[]).unwrap().config["hidden_size"], 64);
    assert!(mock.find("org/limited", &OFFLINE).is_ok());
}

#[test]
fn a_reply_that_is_no_config_is_never_cached() {
    let mock = Mock::start();
    for (id, is_read) in [("org/portal", false), ("org/proxy", false), ("org/fickle", true)] {
        assert_eq!(mock.find(id, &[]).is_ok(), is_read, "{id}");
        assert!(mock.find(id, &OFFLINE).unwrap_err().contains("not in the cache"), "{id}");
    }
    assert_eq!(mock.cache.path().join("models--org--fickle/blobs").read_dir().unwrap().count(), 0);
}

#[test]
fn a_silent_hub_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mock = Mock { endpoint: format!("http://{}", silent.local_addr().unwrap()), ..Mock::start() };
    assert!(mock.find("org/plain", &[("HF_HUB_DOWNLOAD_TIMEOUT", "0")]).unwrap_err().contains("did not answer in 0 s"));
}

#[test]
fn companion_files_are_fetched_where_they_matter() {
    let mock = Mock::start();
    assert!(mock.find("org/modelopt", &[]).unwrap().config.contains_key("quantization_config"));
    assert_eq!(mock.find("org/bagel", &[]).unwrap().config["llm_config"]["hidden_size"], 64);
    assert_eq!(mock.find("org/mistral", &[]).unwrap().config["dim"], 64);
}

#[test]
fn the_token_follows_a_rename() {
    assert!(Mock::start().find("org/renamed", &[("HF_TOKEN", "test-token")]).is_ok());
}

#[test]
fn each_failure_says_what_to_do() {
    let mock = Mock::start();
    for (id, message) in [
        ("org/gated", "accept its terms"),
        ("org/missing", "check the spelling"),
        ("org/empty", "has no config.json"),
        ("org/busy", "status 503"),
        ("org/portal", "a web page"),
        ("org/down", "check the network"),
    ] {
        let error = mock.find(id, &[]).unwrap_err();
        assert!(error.contains(message) && error.lines().count() == 1, "{error}");
    }
}
