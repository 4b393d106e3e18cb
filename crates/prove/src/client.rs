//! The engines' OpenAI interface, on loopback.

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{Agent, Body};

/// No answer here is near this long.
const MOST_BYTES: u64 = 256 << 20;

pub struct Client {
    agent: Agent,
    base: String,
    bearer: String,
    timeout: Duration,
}

/// When a streamed answer's first and last tokens came.
pub struct Streamed {
    pub first: Instant,
    pub last: Instant,
}

impl Client {
    pub fn new(port: u16, key: Option<&str>, timeout: Duration) -> Self {
        let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.max_idle_connections(0).timeout_global(Some(timeout)).build().into();
        Self {
            agent,
            base: format!("http://127.0.0.1:{port}"),
            bearer: format!("Bearer {}", key.unwrap_or("-")),
            timeout,
        }
    }

    fn explain(&self, path: &str, error: ureq::Error) -> String {
        match error {
            ureq::Error::Timeout(_) => format!("it did not answer {path} within {:?}", self.timeout),
            error => format!("{path} failed: {error}"),
        }
    }

    fn accepted(&self, path: &str, sent: Result<Response<Body>, ureq::Error>) -> Result<impl BufRead + use<>, String> {
        let (head, body) = sent.map_err(|error| self.explain(path, error))?.into_parts();
        let mut body = BufReader::new(body.into_reader().take(MOST_BYTES));
        if head.status.is_success() {
            return Ok(body);
        }
        let mut words = Vec::new();
        body.by_ref().take(400).read_to_end(&mut words).ok();
        let words: Vec<_> = String::from_utf8_lossy(&words).split_whitespace().map(str::to_owned).collect();
        Err(format!("it answered {path} with {}: {}", head.status, words.join(" ")))
    }

    pub fn get(&self, path: &str) -> Result<impl BufRead + use<>, String> {
        self.accepted(path, self.agent.get(format!("{}{path}", self.base)).header("Authorization", &self.bearer).call())
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<impl BufRead + use<>, String> {
        let request = self.agent.post(format!("{}{path}", self.base)).header("Authorization", &self.bearer);
        self.accepted(path, request.content_type("application/json").send(body.to_string()))
    }

    /// The served model's name, and its context in tokens if it is stated.
    pub fn model(&self) -> Result<(String, Option<u32>), String> {
        let models = json_of(self.get("/v1/models")?)?;
        let model = &models["data"][0];
        let name = model["id"].as_str().ok_or("/v1/models lists no model")?;
        Ok((name.into(), model["max_model_len"].as_u64().and_then(|tokens| tokens.try_into().ok())))
    }

    /// Generates exactly `new_tokens`, greedily, in one answer.
    pub fn complete(&self, model: &str, prompt: &[u32], new_tokens: u32) -> Result<(), String> {
        let answer = json_of(self.post(COMPLETIONS, &completion(model, prompt, new_tokens))?)?;
        has_all(answer["usage"]["completion_tokens"].as_u64(), new_tokens)
    }

    /// The same, token by token.
    pub fn stream(&self, model: &str, prompt: &[u32], new_tokens: u32) -> Result<Streamed, String> {
        let mut body = completion(model, prompt, new_tokens);
        (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
        let (mut times, mut counted) = (None::<Streamed>, None);
        for line in self.post(COMPLETIONS, &body)?.lines() {
            let (line, now) = (line.map_err(|error| self.explain(COMPLETIONS, error.into()))?, Instant::now());
            let Some(Ok(event)) = line.strip_prefix("data:").map(serde_json::from_str::<Value>) else { continue };
            if !event["error"].is_null() {
                return Err(format!("it broke off an answer: {}", event["error"]));
            }
            if !event["choices"][0].is_null() {
                times = Some(Streamed { first: times.map_or(now, |times| times.first), last: now });
            }
            counted = event["usage"]["completion_tokens"].as_u64().or(counted);
        }
        has_all(counted, new_tokens).and(times.ok_or_else(|| "its answer has no token".into()))
    }

    /// The prompt's tokens and the new ones, each with its log-probability if that is a number.
    pub fn log_probabilities(&self, model: &str, prompt: &[u32], new_tokens: u32) -> Result<Vec<Token>, String> {
        let mut body = completion(model, prompt, new_tokens);
        (body["echo"], body["logprobs"]) = (true.into(), 1.into());
        let answer = json_of(self.post(COMPLETIONS, &body)?)?;
        let list = |name: &str| answer["choices"][0]["logprobs"][name].as_array().cloned().unwrap_or_default();
        let tokens: Vec<_> = list("tokens").into_iter().zip(list("token_logprobs").iter().map(Value::as_f64)).collect();
        match tokens.len() == prompt.len() + new_tokens as usize {
            true => Ok(tokens),
            false => Err(format!(
                "it gave {} log-probabilities for {} tokens",
                tokens.len(),
                prompt.len() + new_tokens as usize
            )),
        }
    }
}

pub type Token = (Value, Option<f64>);

const COMPLETIONS: &str = "/v1/completions";

fn completion(model: &str, prompt: &[u32], new_tokens: u32) -> Value {
    json!({"model": model, "prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": true})
}

fn has_all(counted: Option<u64>, new_tokens: u32) -> Result<(), String> {
    match counted.unwrap_or(0) {
        counted if counted == u64::from(new_tokens) => Ok(()),
        counted => Err(format!("it gave {counted} of the {new_tokens} tokens that were asked for")),
    }
}

fn json_of(body: impl Read) -> Result<Value, String> {
    serde_json::from_reader(body).map_err(|cause| format!("its answer cannot be read: {cause}"))
}
