//! The words of a launch line: variables, a wrapper such as `numactl`, the engine, and its arguments.

use std::path::{Path, PathBuf};
use std::{env, fs, io::Read};

use tiletune_tunecfg::Engine;

use crate::Error;

/// A launch line of thousands of words is a mistake.
const MOST_WORDS: usize = 4096;
const MODULES: [(&str, Engine); 4] = [
    ("sglang.launch_server", Engine::Sglang),
    ("vllm.entrypoints.openai.api_server", Engine::Vllm),
    ("vllm.entrypoints.launchers.api_server.entry", Engine::Vllm),
    ("vllm.entrypoints.cli.main", Engine::Vllm),
];

#[derive(Clone, Debug)]
pub struct Command {
    /// Assignments ahead of the program.
    pub variables: Vec<(String, String)>,
    /// The program, up to and with `serve` or the module's name.
    pub head: Vec<String>,
    pub arguments: Vec<String>,
    pub engine: Engine,
    /// Where in `head` the engine's executable or its Python stands.
    program: usize,
}

fn assignment(word: &str) -> Option<(String, String)> {
    let (name, value) = word.split_once('=')?;
    let is_name = name.chars().all(|c| c == '_' || c.is_ascii_alphanumeric());
    (is_name && name.starts_with(|c: char| !c.is_ascii_digit())).then(|| (name.into(), value.into()))
}

fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// The engine that starts at `words[at]`, where its program stands, and where its arguments begin.
fn engine_at(words: &[String], at: usize) -> Option<(Engine, usize, usize)> {
    let next = words.get(at + 1)?.as_str();
    match (file_name(&words[at]), next) {
        ("vllm", "serve") => Some((Engine::Vllm, at, at + 2)),
        ("vllm-omni", "serve") => Some((Engine::VllmOmni, at, at + 2)),
        ("sglang", "serve") => Some((Engine::Sglang, at, at + 2)),
        ("-m", _) => {
            let engine = MODULES.iter().find(|(module, _)| *module == next)?.1;
            let python = words[..at].iter().rposition(|word| !word.starts_with('-'))?;
            Some((engine, python, at + 2 + usize::from(words.get(at + 2).is_some_and(|word| word == "serve"))))
        }
        _ => None,
    }
}

impl Command {
    pub fn parse(words: &[String]) -> Result<Self, Error> {
        let mut words = match words {
            [line] => shlex::split(line).ok_or_else(|| Error("the server's command has an unclosed quote".into()))?,
            _ => words.to_vec(),
        };
        if words.len() > MOST_WORDS {
            return Err(Error(format!("the server's command has over {MOST_WORDS} words")));
        }
        let mut variables = Vec::new();
        loop {
            match words.first().map(String::as_str) {
                Some("exec") => {}
                Some("env") if words.get(1).is_some_and(|word| !word.starts_with('-')) => {}
                first => match first.and_then(assignment) {
                    Some(variable) => variables.push(variable),
                    None => break,
                },
            }
            words.remove(0);
        }
        let Some((engine, program, start)) = (0..words.len()).find_map(|at| engine_at(&words, at)) else {
            return Err(Error(
                "after -- comes the server's own command: `vllm serve …`, `sglang serve …` or \
                 `python -m sglang.launch_server …`"
                    .into(),
            ));
        };
        if let Some(outer) = words[..program].iter().find(|word| ["docker", "podman", "ssh"].contains(&file_name(word)))
        {
            return Err(Error(format!(
                "{outer} would start the server elsewhere; run tiletune there, beside the engine"
            )));
        }
        let arguments = words.split_off(start);
        let omni = engine == Engine::Vllm && arguments.iter().any(|word| word == "--omni");
        Ok(Self { variables, head: words, arguments, engine: if omni { Engine::VllmOmni } else { engine }, program })
    }

    /// The interpreter that the server would run in: the one that is named, or that on its script's first line.
    pub fn python(&self) -> Option<PathBuf> {
        let program = &self.head[self.program];
        if self.head[self.program..].iter().any(|word| word == "-m") {
            return Some(program.into());
        }
        let on_path = || env::split_paths(&env::var_os("PATH")?).map(|at| at.join(program)).find(|at| at.is_file());
        let script = if program.contains('/') { program.into() } else { on_path()? };
        let mut start = String::new();
        fs::File::open(&script).ok()?.take(512).read_to_string(&mut start).ok();
        let first_line = start.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
        let named = first_line.split_whitespace().find(|word| file_name(word).starts_with("python"));
        // pip starts a script through the shell where the interpreter's path is long or has a space.
        let beside = || Some(script.canonicalize().ok()?.with_file_name("python3")).filter(|at| Path::exists(at));
        named.map(PathBuf::from).or_else(beside)
    }
}
