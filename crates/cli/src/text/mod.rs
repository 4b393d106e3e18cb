//! The output for people.

pub mod doctor;
pub mod files;
pub mod run;
pub mod server;

use anstyle::{AnsiColor, Style};
use tiletune::{Engine, Entry, Family, Task};

/// Styles are dropped on the way out, unless that is a terminal and `NO_COLOR` is unset.
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
const HEADING: Style = Style::new().bold();

pub fn paint(style: Style, text: &str) -> String {
    format!("{style}{text}{style:#}")
}

/// Rows under a header. All columns but the last `text` are set to the right.
fn table(header: &[&str], rows: Vec<Vec<String>>, text: usize) -> String {
    let lines: Vec<Vec<String>> =
        [header.iter().map(|&name| name.to_owned()).collect()].into_iter().chain(rows).collect();
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let cell = |(column, cell): (usize, &String)| match column + text < header.len() {
        true => format!("  {cell:>0$}", width(column)),
        false => format!("  {cell:<0$}", width(column)),
    };
    lines
        .iter()
        .map(|line| line.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n")
        .collect()
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..100.0 => format!("{:.0} s", seconds.max(1.0)),
        ..6000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

pub fn list<T: ToString>(items: impl IntoIterator<Item = T>, between: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(between)
}

pub fn config(entry: &Entry) -> String {
    let short = |key: &str| key.replace("BLOCK_SIZE_", "").replace("GROUP_SIZE_M", "group").replace("num_", "");
    list(entry.iter().map(|(key, value)| format!("{}={}", short(key), value.to_string().trim_matches('"'))), " ")
}

/// Microseconds, to about four figures.
pub fn time(us: f64) -> String {
    let decimals = usize::from(us < 100.0) + usize::from(us < 10000.0);
    format!("{us:.decimals$}")
}

/// A gain, if it is known.
pub fn ratio(gain: Option<f64>) -> String {
    gain.map_or("-".into(), |gain| format!("{gain:.2}x"))
}

/// Whether a gain is too small to tell from a change in the device's clock or load.
pub fn is_level(gain: f64) -> bool {
    (0.97..1.03).contains(&gain)
}

/// What the keys of a family's tables count.
pub fn key(family: Family, engine: Engine) -> &'static str {
    if tiletune::definition(family).counts_chunks(engine) { "chunk" } else { "tokens" }
}

pub fn heading(task: &Task) -> String {
    let layers = if task.layers.is_empty() { String::new() } else { format!(" for {}", task.layers.join(", ")) };
    format!("{task} on {}{layers}", task.engine)
}
