//! The hub client against a server on the loopback address.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::{fs, thread};

use tempfile::TempDir;

use super::Hub;
use crate::source::Found;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

struct Mock {
    endpoint: String,
    home: TempDir,
    /// The path of each request.
    requests: Receiver<String>,
}

/// The status, an extra header and the body; `None` to hang up.
fn answer(path: &str, has_token: bool) -> Option<(u16, &'static str, &'static str)> {
    let parts: Vec<_> = path.split('/').collect();
    Some(match (parts[2], parts[5]) {
        ("down", _) => return None,
        ("gated", _) if !has_token => (401, "X-Error-Code: GatedRepo", ""),
        ("missing", _) => (401, "X-Error-Code: RepoNotFound", ""),
        ("busy", _) => (503, "Retry-After: 1", ""),
        ("portal", _) => (200, "Content-Type: text/html", "<html>"),
        ("renamed", "config.json") => (307, "Location: /org/gated/resolve/main/config.json", ""),
        ("bagel", "config.json") => (200, "ETag: a", r#"{"model_type": "bagel"}"#),
        ("modelopt", "hf_quant_config.json") => (200, "ETag: b", r#"{"quantization": {"quant_algo": "FP8"}}"#),
        ("empty", _) | (_, "hf_quant_config.json") => (404, "X-Error-Code: EntryNotFound", ""),
        _ => (200, "ETag: c", r#"{"hidden_size": 64}"#),
    })
}

impl Mock {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (log, requests) = mpsc::channel();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
                let path = head[0].split(' ').nth(1).unwrap();
                log.send(path.to_owned()).unwrap();
                if let Some((status, header, body)) =
                    answer(path, head.iter().any(|line| line.ends_with("Bearer test-token")))
                {
                    let headers = format!("{header}\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}", body.len());
                    write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\nConnection: close\r\n\r\n{body}").unwrap();
                }
            }
        });
        Self { endpoint, home: tempfile::tempdir().unwrap(), requests }
    }

    fn find(&self, id: &str, variables: &[(&str, &str)]) -> Result<Found, String> {
        let base = [("HF_ENDPOINT", &*self.endpoint), ("HF_HOME", self.home.path().to_str().unwrap())];
        let variable =
            |name: &str| variables.iter().chain(&base).find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Hub::new(variable).find(id).map_err(|error| error.to_string())
    }
}

#[test]
fn a_config_is_fetched_once_and_then_serves_offline() {
    let mock = Mock::start();
    let offline = [("HF_HUB_OFFLINE", "1")];
    assert!(mock.find("org/plain", &offline).unwrap_err().contains("HF_HUB_OFFLINE"));
    for variables in [&[][..], &[], &offline] {
        let found = mock.find("org/plain", variables).unwrap();
        assert!(found.config["hidden_size"] == 64 && found.notes.is_empty());
    }
    let expected =
        ["/org/plain/resolve/main/config.json".to_owned(), format!("/org/plain/resolve/{COMMIT}/hf_quant_config.json")];
    assert_eq!(mock.requests.try_iter().collect::<Vec<_>>(), expected);

    let cache = mock.home.path().join("hub");
    assert!(cache.join("models--org--plain/snapshots").join(COMMIT).join("config.json").is_file());
    let moved = [("HF_HOME", "/nonexistent"), ("HF_HUB_CACHE", cache.to_str().unwrap()), offline[0]];
    assert!(mock.find("org/plain", &moved).is_ok());
}

#[test]
fn companion_files_are_fetched_where_they_matter() {
    let mock = Mock::start();
    assert!(mock.find("org/modelopt", &[]).unwrap().config.contains_key("quantization_config"));
    assert_eq!(mock.find("org/bagel", &[]).unwrap().config["llm_config"]["hidden_size"], 64);
}

#[test]
fn the_token_comes_from_the_variable_or_the_file_and_follows_a_rename() {
    let mock = Mock::start();
    assert!(mock.find("org/renamed", &[("HF_TOKEN", "test-token")]).is_ok());
    fs::write(mock.home.path().join("token"), "test-token\n").unwrap();
    assert!(mock.find("org/gated", &[]).is_ok());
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
