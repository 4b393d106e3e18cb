//! What was found in files, and what was done to them.

use std::path::Path;

use tiletune::{Action, Change, Checked, Confirmed, Engine, Installed, Level, Lookup, Merged};

use super::{BAD, DOUBTFUL, GOOD, HEADING, count, heading, list, paint, table};

pub fn checked(files: &[Checked]) -> String {
    let lines = files.iter().flat_map(|file| {
        file.problems.iter().map(|problem| {
            let level = if problem.level == Level::Error { paint(BAD, "error") } else { paint(DOUBTFUL, "warning") };
            format!("{}: {level}: {}\n", file.path.display(), problem.message)
        })
    });
    let bad = files.iter().filter(|file| file.has_errors()).count();
    lines.chain([format!("checked {}: {bad} with errors\n", count(files.len(), "file"))]).collect()
}

fn taken(path: Option<&Path>) -> String {
    path.map_or("no file, so its default".into(), |path| path.display().to_string())
}

pub fn lookups(lookups: &[Lookup]) -> String {
    let describe = |Lookup { task, taken: file, passed_over, .. }: &Lookup| {
        let passed_over = passed_over.iter().map(|own| format!("  not {}, until `tiletune install`\n", own.display()));
        let (title, passed_over) = (paint(HEADING, &heading(task)), passed_over.collect::<String>());
        format!("{title}\n  looks for: {}\n  takes: {}\n{passed_over}", task.file.display(), taken(file.as_deref()))
    };
    lookups.iter().map(describe).collect()
}

fn change(Change { path, action, backup, made, .. }: &Change) -> String {
    let [done, to_do] = match action {
        Action::Add => ["added", "add"],
        Action::Mirror => ["mirrored", "mirror"],
        Action::Remove => ["removed", "remove"],
        Action::Restore => ["restored", "restore"],
        Action::Leave => ["left the since changed", "leave the since changed"],
        _ => ["updated", "update"],
    };
    let verb = if *made { done.to_owned() } else { format!("would {to_do}") };
    let backup = backup.iter().map(|backup| format!("  original: {}\n", backup.display()));
    format!("{verb} {}\n{}", path.display(), backup.collect::<String>())
}

pub fn installed(Installed { engine, changes, variables, flags, files, .. }: &Installed) -> String {
    // There are hundreds of mirrors.
    let (mirrors, others): (Vec<_>, Vec<_>) = changes.iter().partition(|change| change.action == Action::Mirror);
    let mut text: String = others.into_iter().map(change).collect();
    if let Some(first) = mirrors.first() {
        let (verb, files) = (if first.made { "mirrored" } else { "would mirror" }, count(mirrors.len(), "file"));
        text += &format!("{verb} {files} of {engine}'s own, which its variables would hide\n");
    }
    if changes.is_empty() {
        text += "nothing needed to change\n";
    }
    if !variables.is_empty() || !flags.is_empty() {
        text += &format!("\n{}\n", paint(HEADING, &format!("start {engine} with")));
        for (variable, folder) in variables {
            text +=
                &format!("  export {variable}={}\n", shlex::try_quote(&folder.to_string_lossy()).unwrap_or_default());
        }
        text.extend((!flags.is_empty()).then(|| format!("  {}\n", list(flags, " "))));
    }
    if !files.is_empty() {
        let reader = match engine {
            Engine::Native => "a `Catalog` on that folder now takes".to_owned(),
            _ => format!("{engine}'s lookup now takes"),
        };
        text += &format!("\n{}\n", paint(HEADING, &reader));
    }
    let confirm = |Confirmed { file, taken: path, tuned, .. }: &Confirmed| match tuned {
        true => format!("  {} {}\n", paint(GOOD, "tuned:"), taken(path.as_deref())),
        false => {
            format!("  {} {}\n    for {}\n", paint(DOUBTFUL, "not tuned:"), taken(path.as_deref()), file.display())
        }
    };
    text + &files.iter().map(confirm).collect::<String>()
}

pub fn merged(files: &[Merged]) -> String {
    let row = |file: &Merged| vec![file.measured.to_string(), file.file.display().to_string()];
    table(&["measured", "file"], files.iter().map(row).collect(), 1)
}
