//! Configs from a Hugging Face hub, through the cache that its Python client and the engines share.

#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use hf_hub::{Cache, Repo, RepoType};
use tiletune_tunecfg::json::{self, Document};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{CONFIG, Found, QUANT_FILES};
use crate::Error;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The Python client's default for `HF_HUB_DOWNLOAD_TIMEOUT`.
const DEFAULT_TIMEOUT_S: u32 = 10;

pub(super) struct Hub {
    endpoint: String,
    cache: Option<Cache>,
    token: Option<String>,
    is_offline: bool,
    timeout: Duration,
}

/// A file as the hub answers for it.
struct Download {
    /// `None` if the repository has no such file.
    bytes: Option<Vec<u8>>,
    commit: Option<String>,
}

impl Hub {
    /// Settings from the variables that the Python client reads, with its precedence.
    pub(super) fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let first =
            |names: &[&str]| names.iter().filter_map(|name| variable(name)).find(|value| !value.trim().is_empty());
        let path = |names: &[&str]| {
            first(names).map(|path| match (path.strip_prefix("~/"), variable("HOME")) {
                (Some(rest), Some(home)) => Path::new(&home).join(rest),
                _ => PathBuf::from(path),
            })
        };
        let is_set = |names: &[&str]| {
            first(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };

        let user_cache = path(&["XDG_CACHE_HOME"]).or_else(|| Some(path(&["HOME", "USERPROFILE"])?.join(".cache")));
        let home = path(&["HF_HOME"]).or_else(|| Some(user_cache?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let token = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| fs::read_to_string(path(&["HF_TOKEN_PATH"]).or_else(|| in_home("token"))?).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_set(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]));
        let seconds = first(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok());
        Self {
            endpoint: first(&["HF_ENDPOINT"]).as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').to_owned(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| in_home("hub")).map(Cache::new),
            token,
            is_offline: is_set(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            timeout: Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_S).into()),
        }
    }

    /// The config of `source`, which must be a well-formed hub id.
    pub(super) fn find(&self, source: &str) -> Result<Found, Error> {
        let (id, revision) = source.split_once('@').unwrap_or((source, "main"));
        let repo = Repo::with_revision(id.to_owned(), RepoType::Model, revision.to_owned());
        let refuse = |reason: String| Error::Hub { model: source.to_owned(), reason };
        let mut agent = None;
        let mut unchecked = None;

        let read = |file: &str| -> Result<Option<Document>, Error> {
            let (present, absent) = self.cache_paths(&repo, file).unzip();
            if let Some(path) = present.filter(|path| path.exists()) {
                return Ok(Some(json::read(&path)?));
            }
            // Of the quantisation files, only ModelOpt's is still in use and worth a request.
            if absent.is_some_and(|marker| marker.exists()) || QUANT_FILES[1..].contains(&file) {
                return Ok(None);
            }
            let download = match self.is_offline {
                true => {
                    Err("it is not in the cache, and HF_HUB_OFFLINE is set; unset that, or give a local path".into())
                }
                false => self.download(agent.get_or_insert_with(|| self.agent()), id, &repo, file),
            };
            let download = match download {
                Ok(download) => download,
                Err(reason) if file == CONFIG => return Err(refuse(reason)),
                // An engine that is offline has only the cache to go by, too.
                Err(_) if self.is_offline => return Ok(None),
                Err(_) => {
                    unchecked = Some(format!("could not check whether {source} has {file}; going by its {CONFIG}"));
                    return Ok(None);
                }
            };
            let document = download.bytes.as_deref().map(json::decode).transpose();
            let document = document.map_err(|error| refuse(format!("its {file} is unreadable: {error}")))?;
            // A cache that is read-only or full costs only another request next time.
            let _ = self.store(&repo, file, &download);
            Ok(document)
        };
        let found = Found::from_files(source, read)?;
        let missing = || refuse(format!("there is no such model, or it has no {CONFIG}; check the spelling"));
        Ok(Found { notes: Vec::from_iter(unchecked), ..found.ok_or_else(missing)? })
    }

    fn repo_folder(&self, repo: &Repo) -> Option<PathBuf> {
        Some(self.cache.as_ref()?.path().join(repo.folder_name()))
    }

    /// The commit that the cache holds for the revision, which is what an engine on this machine last loaded.
    fn cached_commit(&self, repo: &Repo) -> Option<String> {
        let named = || fs::read_to_string(self.repo_folder(repo)?.join("refs").join(repo.revision())).ok();
        as_commit(repo.revision()).or_else(|| as_commit(&named()?))
    }

    /// Where the cache keeps a file, and where it marks that there is none.
    fn cache_paths(&self, repo: &Repo, file: &str) -> Option<(PathBuf, PathBuf)> {
        let commit = self.cached_commit(repo)?;
        let snapshot = self.cache.as_ref()?.repo(repo.clone()).pointer_path(&commit);
        Some((snapshot.join(file), self.repo_folder(repo)?.join(".no_exist").join(commit).join(file)))
    }

    /// Never moves a revision that the cache already has: the weights beside it would be lost to an offline engine.
    fn store(&self, repo: &Repo, file: &str, download: &Download) -> io::Result<()> {
        let (Some(cache), Some(commit)) = (&self.cache, &download.commit) else { return Ok(()) };
        if self.cached_commit(repo).is_none() {
            cache.repo(repo.clone()).create_ref(commit)?;
        }
        let is_same_commit = self.cached_commit(repo).as_ref() == Some(commit);
        let Some((present, absent)) = self.cache_paths(repo, file).filter(|_| is_same_commit) else { return Ok(()) };
        let path = if download.bytes.is_some() { present } else { absent };
        let folder = path.parent().unwrap_or(&path);
        fs::create_dir_all(folder)?;
        let mut temporary = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        temporary.write_all(download.bytes.as_deref().unwrap_or_default())?;
        temporary.persist(&path)?;
        Ok(())
    }

    fn agent(&self) -> Agent {
        let system = rustls_native_certs::load_native_certs().certs;
        let roots = RootCerts::from(system.iter().map(|der| Certificate::from_der(der).to_owned()));
        #[allow(deprecated, reason = "the post-quantum provider is a large C build, for a few small requests")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(provider).build())
            .user_agent(concat!("tiletune/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_connect(Some(self.timeout))
            .timeout_global(Some(self.timeout * 3))
            .build()
            .into()
    }

    fn download(&self, agent: &Agent, id: &str, repo: &Repo, file: &str) -> Result<Download, String> {
        let revision = self.cached_commit(repo).unwrap_or_else(|| repo.revision().replace('/', "%2F"));
        let url = format!("{}/{id}/resolve/{revision}/{file}", self.endpoint);
        let authorised = |request: RequestBuilder<WithoutBody>| match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        };
        let unreachable = |error: ureq::Error| {
            format!(
                "{} did not answer ({error}); check the network and HF_ENDPOINT, or give a local path",
                self.endpoint
            )
        };
        let mut response = authorised(agent.get(&url)).call().map_err(unreachable)?;
        let commit = commit_of(&response);
        match (response.status().as_u16(), header(&response, "x-error-code")) {
            (200, _) => {
                // Some mirrors name the commit only in answer to HEAD, or only before a redirect.
                let head = || authorised(agent.head(&url)).config().max_redirects(0).build().call().ok();
                let commit = commit.or_else(|| commit_of(&head()?));
                let body = response.body_mut().with_config().limit(json::MAX_BYTES as u64).read_to_vec();
                Ok(Download { bytes: Some(body.map_err(unreachable)?), commit })
            }
            (_, "GatedRepo") => Err("it is gated; accept its terms on its page, and set HF_TOKEN".into()),
            (_, "RevisionNotFound") => Err("it has no such revision".into()),
            (401 | 403, _) | (_, "RepoNotFound") => {
                Err("there is no such model, or it is private or gated; check the spelling, or set HF_TOKEN".into())
            }
            (404, _) => Ok(Download { bytes: None, commit }),
            (status, _) => Err(format!("{} answered with status {status}; try again later", self.endpoint)),
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn commit_of(response: &Response<Body>) -> Option<String> {
    as_commit(header(response, "x-repo-commit"))
}

/// Only a commit's hash may become part of a cache path.
fn as_commit(text: &str) -> Option<String> {
    let text = text.trim();
    (text.len() == 40 && text.bytes().all(|digit| digit.is_ascii_hexdigit())).then(|| text.to_owned())
}
