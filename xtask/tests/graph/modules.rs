//! Which modules of a crate import which, from the paths in their source.
//!
//! A module counts together with all those inside it, and may use what the modules around it define themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Module = Vec<String>;
/// Each module's code, without comments and tests.
pub type Sources = BTreeMap<Module, String>;

pub fn read(folder: &Path) -> Sources {
    let mut sources = Sources::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if path.is_dir() {
            sources.extend(read(&path).into_iter().map(|(inner, code)| ([vec![name.clone()], inner].concat(), code)));
        } else if path.extension().is_some_and(|end| end == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            let code = lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
            sources.insert(if ["lib", "main", "mod"].contains(&&*name) { vec![] } else { vec![name] }, code);
        }
    }
    sources
}

/// Takes a path or a tree of them, such as `a::{b, c::d}`, off the front of `code`.
fn tree(code: &mut &str) -> Vec<Module> {
    *code = code.trim_start();
    if let Some(inner) = code.strip_prefix('{') {
        let mut paths = Vec::new();
        *code = inner;
        loop {
            paths.extend(tree(code).into_iter().filter(|path| !path.is_empty()));
            let (item, rest) = code.split_at(code.find([',', '}']).unwrap() + 1);
            *code = rest;
            if item.ends_with('}') {
                return paths;
            }
        }
    }
    let (name, rest) = code.split_at(code.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(code.len()));
    *code = rest.strip_prefix("::").unwrap_or(rest);
    let tails = if rest.starts_with("::") { tree(code) } else { vec![vec![]] };
    tails
        .into_iter()
        .map(|tail| (!name.is_empty()).then(|| name.to_owned()).into_iter().chain(tail).collect())
        .collect()
}

/// The paths that follow `start` in a module, from the crate's root.
fn paths(module: &Module, code: &str, start: &str, skip: usize) -> Vec<Module> {
    let found =
        code.match_indices(start).filter(|&(at, _)| !code[..at].ends_with(|c: char| c == ':' || c.is_alphanumeric()));
    let absolute = |path: Module| {
        path.into_iter().fold(module.clone(), |mut whole, part| {
            match &*part {
                "crate" => whole.clear(),
                "super" => drop(whole.pop()),
                "self" => {}
                _ => whole.push(part),
            }
            whole
        })
    };
    found.flat_map(|(at, _)| tree(&mut &code[at + skip..])).map(absolute).collect()
}

/// The module that defines what a path names, through any re-exports.
fn home(sources: &Sources, path: &[String]) -> Module {
    let module = path[..(0..=path.len()).rfind(|&len| sources.contains_key(&path[..len])).unwrap()].to_vec();
    let Some(name) = path.get(module.len()) else { return module };
    let imports = paths(&module, &sources[&module], "use ", "use ".len());
    let import = imports.into_iter().find(|import| import.last() == Some(name) && import[..] != path[..=module.len()]);
    match import.filter(|import| import.len() > 1 && sources.contains_key(&import[..import.len() - 1])) {
        Some(import) => home(sources, &import),
        None => module,
    }
}

/// Neighbouring modules, of which each imports the next and the last is the first.
pub fn circle(sources: &Sources) -> Option<Vec<String>> {
    let mut edges = BTreeSet::new();
    for (module, code) in sources {
        for path in ["crate::", "super::"].into_iter().flat_map(|start| paths(module, code, start, 0)) {
            let home = home(sources, &path);
            if let Some(fork) = module.iter().zip(&home).position(|(own, other)| own != other) {
                edges.insert((module[..=fork].join("::"), home[..=fork].join("::")));
            }
        }
    }
    // What is left once every dead end is gone leads round in circles.
    while let Some(dead) = edges.iter().find(|(_, to)| edges.iter().all(|(from, _)| from != to)).cloned() {
        edges.remove(&dead);
    }
    let mut walk = vec![edges.first()?.0.clone()];
    loop {
        let next = edges.iter().find(|(from, _)| Some(from) == walk.last())?.1.clone();
        let seen = walk.iter().position(|module| *module == next);
        walk.push(next);
        if let Some(start) = seen {
            return Some(walk.split_off(start));
        }
    }
}

#[test]
fn a_circle_is_found_through_re_exports_and_inner_modules() {
    let with = |last: &str| {
        let files = [
            ("", "mod a; mod b; pub use a::{A, inner::I};"),
            ("a", ""),
            ("a inner", "fn f(_: crate::b::B) {}"),
            ("b", last),
        ];
        circle(&files.map(|(module, code)| (module.split_whitespace().map(String::from).collect(), code.into())).into())
    };
    assert_eq!(with("use crate::{Root, std_like::X};"), None);
    for last in ["use crate::{Root, A};", "use super::I as Other;", "fn f() { crate::a::g() }"] {
        assert_eq!(with(last).unwrap(), ["a", "b", "a"], "{last}");
    }
}
