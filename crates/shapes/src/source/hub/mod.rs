//! Configs from a Hugging Face hub, through the cache that its Python client and the engines share.

#[cfg(test)]
mod tests;

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, iter, thread};

use hf_hub::{HFClientBuilder, HFError, HFRepositorySync, RepoTypeModel};
use tiletune_tunecfg::json::{self, Document};

use super::{CONFIG, Found, LLM_CONFIG, PARAMS, QUANT_FILES};
use crate::Error;

/// The Python client's default for `HF_HUB_DOWNLOAD_TIMEOUT`.
const DEFAULT_TIMEOUT_S: u32 = 10;

pub(super) struct Hub {
    client: HFClientBuilder,
    is_offline: bool,
    /// For all of a model's files together.
    timeout: Duration,
}

impl Hub {
    /// The client reads the variables for the endpoint, the cache, the token and the proxy. These are the rest.
    pub(super) fn new(client: HFClientBuilder, variable: impl Fn(&str) -> Option<String>) -> Self {
        let is_set =
            |name| variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        Self {
            client: client.user_agent(concat!("tiletune/", env!("CARGO_PKG_VERSION"))),
            is_offline: is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE"),
            timeout: 3 * Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_S).into()),
        }
    }

    /// The config of `source`, which must be a well-formed hub id.
    pub(super) fn find(self, source: &str) -> Result<Found, Error> {
        // The client would wait for ever on a server that accepts a connection and says nothing.
        let ((sender, receiver), timeout, owned) = (mpsc::channel(), self.timeout, source.to_owned());
        thread::spawn(move || sender.send(self.find_patiently(&owned)).is_ok());
        receiver.recv_timeout(timeout).unwrap_or_else(|_| {
            let reason = format!("it did not answer in {} s; {NETWORK_REMEDY}", timeout.as_secs());
            Err(Error::Hub { model: source.to_owned(), reason })
        })
    }

    fn find_patiently(self, source: &str) -> Result<Found, Error> {
        let refuse = |reason: String| Error::Hub { model: source.to_owned(), reason };
        let (id, revision) = source.split_once('@').unwrap_or((source, "main"));
        let (owner, name) = hf_hub::split_id(id);
        let client = self.client.build_sync().map_err(|error| refuse(explain(&error)))?;
        let mut repository =
            Repository { client: client.model(owner, name), revision: revision.into(), snapshot: None };
        let (mut unchecked, mut is_uncached) = (None, false);

        let found = Found::from_files(source, |file| match repository.cached(file) {
            Ok(path) => Ok(Some(json::read(&path)?)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            // An engine that is offline has only the cache to go by, too. Of the quantisation files, only ModelOpt's
            // is still in use and worth a request.
            Err(_) if self.is_offline || QUANT_FILES[1..].contains(&file) => {
                is_uncached |= file == CONFIG;
                Ok(None)
            }
            Err(_) => match repository.fetch(file) {
                Err(reason) if [CONFIG, PARAMS].contains(&file) => Err(refuse(reason)),
                Err(_) => {
                    unchecked = Some(format!("could not check whether {source} has {file}; going by its {CONFIG}"));
                    Ok(None)
                }
                Ok(document) => Ok(document),
            },
        })?;
        let found = found.ok_or_else(|| match is_uncached {
            true => {
                refuse("it is not in the cache, and HF_HUB_OFFLINE is set; unset that, or give a local path".into())
            }
            false => refuse(format!("it has no {CONFIG}, {LLM_CONFIG} or {PARAMS}; check the spelling")),
        })?;
        Ok(Found { notes: Vec::from_iter(unchecked), folder: repository.snapshot, ..found })
    }
}

const NETWORK_REMEDY: &str = "check the network and HF_ENDPOINT, or give a local path";

struct Repository {
    client: HFRepositorySync<RepoTypeModel>,
    revision: String,
    /// The cache's folder for the revision, once a file has been found in it.
    snapshot: Option<PathBuf>,
}

impl Repository {
    fn cached(&mut self, file: &str) -> Result<PathBuf, HFError> {
        let path = self.client.download_file().filename(file).revision(&self.revision).local_files_only(true).send()?;
        self.pin(&path);
        Ok(path)
    }

    /// Keeps to the commit of a cached file. To ask for a branch again would move it in the cache, and an offline engine
    /// would lose the weights beside the old config.
    fn pin(&mut self, cached: &Path) {
        self.snapshot = cached.parent().map(Path::to_owned);
        if let Some(commit) = cached.parent().and_then(Path::file_name).and_then(|commit| commit.to_str()) {
            self.revision = commit.to_owned();
        }
    }

    /// A file from the hub; `None` if the repository has none.
    fn fetch(&mut self, file: &str) -> Result<Option<Document>, String> {
        let store = || self.client.download_file().filename(file).revision(&self.revision).send();
        // The client caches whatever body it is sent, so the file is first read, and judged, without the cache.
        let bytes = match self.client.download_file_to_bytes().filename(file).revision(&self.revision).send() {
            Err(HFError::EntryNotFound { context, .. })
                if context
                    .as_ref()
                    .and_then(|context| context.error_code.as_deref())
                    .is_none_or(|code| code == "EntryNotFound") =>
            {
                // This marks the absence in the cache.
                let _ = store().map(evict);
                return Ok(None);
            }
            bytes => bytes.map_err(|error| explain(&error))?,
        };
        let document = json::decode(&bytes).map_err(|error| format!("its {file} is unreadable: {error}"))?;
        if document.value.as_object().is_none_or(|object| object.is_empty() || object.contains_key("error")) {
            return Err(format!("the reply for its {file} is no config; {NETWORK_REMEDY}"));
        }
        // A cache that is read-only or full costs only another request next time.
        match store() {
            Ok(path) if fs::read(&path).is_ok_and(|stored| stored == bytes) => self.pin(&path),
            stored => drop(stored.map(evict)),
        }
        Ok(Some(document))
    }
}

/// Takes a file out of the cache, with the blob that it links to.
fn evict(path: PathBuf) {
    for path in fs::canonicalize(&path).into_iter().chain([path]) {
        let _ = fs::remove_file(path);
    }
}

/// The cause and the remedy.
fn explain(error: &HFError) -> String {
    let context = match error {
        HFError::Http { context }
        | HFError::AuthRequired { context }
        | HFError::Forbidden { context }
        | HFError::RateLimited { context, .. }
        | HFError::EntryNotFound { context: Some(context), .. } => context,
        _ => {
            let cause = iter::successors(error.source(), |&cause| cause.source()).last().unwrap_or(error);
            return format!("it did not answer ({cause}); {NETWORK_REMEDY}");
        }
    };
    match (context.status.as_u16(), context.error_code.as_deref().unwrap_or_default()) {
        (_, "GatedRepo") => "it is gated; accept its terms on its page, and set HF_TOKEN".into(),
        (_, "RevisionNotFound") => "it has no such revision".into(),
        (401 | 403, _) | (_, "RepoNotFound") => {
            "there is no such model, or it is private or gated; check the spelling, or set HF_TOKEN".into()
        }
        (status, _) => format!("it answered with status {status}; try again later"),
    }
}
