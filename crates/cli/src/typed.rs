//! Flags and values as people type them.

use std::ffi::OsString;
use std::time::Duration;

/// One word of a list, which may hold several items.
#[derive(Clone)]
pub struct Several<T>(Vec<T>);

pub fn all<T>(words: Vec<Several<T>>) -> Vec<T> {
    words.into_iter().flat_map(|word| word.0).collect()
}

/// Gives the engines' and the scripts' spellings of a flag, which are neither short flags nor long ones, our own.
pub fn respell(arguments: &[OsString]) -> Vec<OsString> {
    let is_number = |word: &OsString| word.to_str().is_some_and(|word| word.parse::<i64>().is_ok());
    let respelt = |(at, argument): (usize, &OsString)| {
        let text = argument.to_str().unwrap_or_default();
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        let flag = match flag {
            "-tp" => "--tp-size",
            "-dp" => "--dp-size",
            // vLLM's is a switch, and SGLang's takes a size.
            "-ep" | "--ep" if value.is_empty() && !arguments.get(at + 1).is_some_and(is_number) => {
                "--enable-expert-parallel"
            }
            "-ep" => "--ep-size",
            _ => return argument.clone(),
        };
        format!("{flag}{value}").into()
    };
    arguments.iter().enumerate().map(respelt).collect()
}

/// The items of a list, with or without brackets.
fn items(text: &str) -> Vec<&str> {
    let inside = text.trim().trim_start_matches(['[', '(']).trim_end_matches([']', ')']);
    inside.split([',', ' ', '\t', '\n']).filter(|item| !item.is_empty()).collect()
}

/// Refuses a comma that may group digits: one before a zero, as in `1,024`, or in a power of two, as in `8,192`.
fn ungrouped(text: &str) -> Result<(), String> {
    let is_group = |group: &str| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit());
    for word in text.split_whitespace().map(|word| word.trim_matches(['[', '(', ')', ']', ','])) {
        let parts: Vec<_> = word.split(',').collect();
        let is_round = |pair: &[&str]| parts.len() == 2 && pair.concat().parse().is_ok_and(u32::is_power_of_two);
        if let Some(pair) =
            parts.windows(2).find(|pair| is_group(pair[1]) && (pair[1].starts_with('0') || is_round(pair)))
        {
            let (whole, first, second) = (pair.concat(), pair[0], pair[1].parse::<u32>().unwrap_or_default());
            return Err(format!(
                "{} is ambiguous; write {whole} for one size, or {first} {second} for two",
                pair.join(",")
            ));
        }
    }
    Ok(())
}

pub fn sizes(text: &str) -> Result<Several<u32>, String> {
    ungrouped(text)?;
    let sizes: Option<Vec<u32>> = items(text).into_iter().map(|item| item.parse().ok()).collect();
    let sizes = sizes.filter(|sizes| !sizes.is_empty()).map(Several);
    sizes.ok_or_else(|| "it takes whole numbers from 1 to 1048576, such as 1,16,256".into())
}

const SHAPE: &str = "a shape is the output width by the input width, such as 4608x7168";

pub fn shapes(text: &str) -> Result<Several<[u32; 2]>, String> {
    let text = text.split(['x', 'X', '×', '*']).map(str::trim).collect::<Vec<_>>().join("x");
    let pair = |n: &str, k: &str| Some([n.parse().ok()?, k.parse().ok()?]);
    let shapes = match items(&text)[..] {
        [] => None,
        [n, k] if !text.contains('x') => pair(n, k).filter(|_| ungrouped(&text).is_ok()).map(|shape| vec![shape]),
        ref all => all.iter().map(|item| item.split_once('x').and_then(|(n, k)| pair(n, k))).collect(),
    };
    shapes.map(Several).ok_or_else(|| SHAPE.into())
}

pub fn shape(text: &str) -> Result<[u32; 2], String> {
    match shapes(text)?.0[..] {
        [shape] => Ok(shape),
        _ => Err("it takes one shape".into()),
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    const YEAR: f64 = 365.0 * 86400.0;
    let seconds = text.trim_end_matches('s').parse().ok().filter(|&seconds: &f64| seconds > 0.0 && seconds < YEAR);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "it takes a number of seconds above 0, and under a year's".into())
}
