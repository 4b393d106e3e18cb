//! A server with the engines' OpenAI interface, log lines and profiler. With no `--port` it says how it was started.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;
use std::{env, fs, process, thread};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Deed, Scenario, log};
use crate::rig::walk;

const VARIABLES: [&str; 5] =
    ["VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR", "SGLANG_LORA_CONFIG_DIR", "TILETUNE_DIR", "OWN"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Conduct {
    Quick,
    /// Tens of times slower, which no busy machine hides.
    Slow,
    Wrong,
    DiesAtOnce,
    DiesUnderLoad,
    NeverUp,
    Hangs,
    MissesItsFiles,
}

struct Server {
    arguments: Vec<String>,
    conduct: Conduct,
}

pub fn act(scenario: &Scenario) {
    let arguments: Vec<String> = env::var("MOCK_ARGUMENTS").unwrap().lines().map(String::from).collect();
    let variables: Value = VARIABLES.iter().filter_map(|&name| Some((name, env::var(name).ok()?))).collect();
    let is_tuned =
        VARIABLES[..4].iter().any(|name| variables.get(name).is_some()) || arguments.contains(&"triton".into());
    let server = Server { conduct: scenario.servers[usize::from(is_tuned)], arguments };
    let Some(port) = server.flag("--port") else {
        println!("started {}", json!({"pid": process::id(), "arguments": server.arguments, "variables": variables}));
        process::exit(7);
    };
    assert_eq!((server.flag("--host"), env::var("VLLM_NO_USAGE_STATS").as_deref()), (Some("127.0.0.1"), Ok("1")));

    // One helper stays in the server's process group, and one leaves it.
    let helper = |group| process::Command::new("/bin/sleep").arg("600").process_group(group).spawn().unwrap().id();
    let helpers = [rustix::process::getpgrp().as_raw_nonzero().get()].into_iter().chain(scenario.stray.then_some(0));
    helpers.map(helper).chain([process::id()]).for_each(|pid| log(&Deed::Started { pid: pid as i32 }));

    println!("INFO arguments: {:?}", server.arguments);
    for file in VARIABLES.iter().filter_map(|name| variables[name].as_str()).flat_map(|folder| walk(Path::new(folder)))
    {
        match server.conduct {
            Conduct::MissesItsFiles => {
                println!("WARNING Using default MoE config. Config file not found at {}", file.display())
            }
            _ => println!("INFO Using configuration from {} for MoE layer.", file.display()),
        }
    }
    if server.conduct == Conduct::DiesAtOnce {
        eprintln!("KeyError: 'USE_TMA'{}", "\nshutting down".repeat(40));
        process::exit(1);
    }
    let (listener, server) = (TcpListener::bind(format!("127.0.0.1:{port}")).unwrap(), &server);
    thread::scope(|threads| {
        listener.incoming().for_each(|stream| drop(threads.spawn(|| server.respond(&stream.unwrap()))))
    });
}

impl Server {
    fn flag(&self, name: &str) -> Option<&str> {
        self.arguments.windows(2).rfind(|pair| pair[0] == name).map(|pair| pair[1].as_str())
    }

    fn respond(&self, mut stream: &TcpStream) {
        let mut reader = BufReader::new(stream);
        let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header =
            |name: &str| head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.trim().to_owned()));
        let length = header("content-length:").map_or(0, |length| length.parse().unwrap());
        let body = serde_json::from_reader(reader.take(length)).unwrap_or_default();
        let allowed =
            self.flag("--api-key").is_none_or(|key| header("authorization:") == Some(format!("bearer {key}")));
        let (status, text) = match head[0].split(' ').nth(1).unwrap() {
            "/health" => (if self.conduct == Conduct::NeverUp { 503 } else { 200 }, String::new()),
            _ if !allowed => (401, String::new()),
            "/v1/models" => (200, json!({"data": [{"id": "base", "max_model_len": 300}]}).to_string()),
            "/start_profile" => (200, self.profile(&body)),
            "/stop_profile" => (200, String::new()),
            _ => (200, self.complete(&body)),
        };
        write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len()).ok();
    }

    fn profile(&self, body: &Value) -> String {
        let config: Option<Value> = self.flag("--profiler-config").map(|text| serde_json::from_str(text).unwrap());
        let folder = config.map_or(body["output_dir"].clone(), |config| config["torch_profiler_dir"].clone());
        let kernel = |name, ts, dur| json!({"cat": "kernel", "name": name, "ts": ts, "dur": dur});
        let experts_us = if self.conduct == Conduct::Slow { 4000 } else { 2000 };
        let events = [kernel("fused_moe_kernel", 0, experts_us), kernel("deep_gemm::sm90_fp8_gemm", 5000, 6000)];
        fs::write(Path::new(folder.as_str().unwrap()).join("0.trace.json"), json!({"traceEvents": events}).to_string())
            .unwrap();
        String::new()
    }

    fn complete(&self, body: &Value) -> String {
        let (prompt, new) = (body["prompt"].as_array().unwrap(), body["max_tokens"].as_u64().unwrap());
        assert!(prompt.len() as u64 + new <= 300, "the context is too short");
        log(&Deed::Requested { model: body["model"].as_str().unwrap().into() });
        if body["echo"] == true {
            let ids: Vec<u64> = prompt.iter().map(|id| id.as_u64().unwrap()).chain(0..new).collect();
            let shift = if self.conduct == Conduct::Wrong { 3 } else { 0 };
            let values: Vec<_> = ids.iter().map(|id| -1.0 - ((id + shift) % 7) as f64).collect();
            return json!({"choices": [{"logprobs": {"tokens": ids, "token_logprobs": values}}]}).to_string();
        }
        match self.conduct {
            // The loads that warm it up are shorter.
            Conduct::Slow if new > 16 => thread::sleep(Duration::from_millis(250)),
            Conduct::DiesUnderLoad if new > 16 => {
                eprintln!("RuntimeError: CUDA error: an illegal memory access was encountered");
                process::exit(1);
            }
            Conduct::Hangs => thread::sleep(Duration::MAX),
            _ => {}
        }
        let usage = json!({"choices": [], "usage": {"completion_tokens": new}});
        if body["stream"] != true {
            return usage.to_string();
        }
        format!(
            "{}data: {usage}\n\ndata: [DONE]\n\n",
            "data: {\"choices\": [{\"text\": \"a\"}]}\n\n".repeat(new as usize)
        )
    }
}
