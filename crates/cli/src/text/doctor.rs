//! What the machine has, and what follows for each family.

use tiletune::{Diagnosis, Part, Readiness};

use super::{DOUBTFUL, GOOD, HEADING, list, paint, table};

pub fn diagnosis(Diagnosis { parts, families, .. }: &Diagnosis) -> String {
    let found = parts.iter().map(|part| vec![part.name.to_owned(), part.detail.clone()]);
    let verdict = |Readiness { family, engine, lacks, .. }: &Readiness| {
        let verdict = match lacks.is_empty() {
            true => paint(GOOD, "yes"),
            false => format!("{} it needs {}", paint(DOUBTFUL, "no:"), list(lacks.iter().map(|part| part.name), ", ")),
        };
        vec![family.to_string(), engine.to_string(), verdict]
    };
    let mut text = table(&["part", "found"], found.collect(), 2) + "\n";
    text += &table(&["family", "engine", "can be tuned"], families.iter().map(verdict).collect(), 3);

    let mut remedies = Vec::new();
    for Part { name, detail, remedy, .. } in families.iter().flat_map(|each| &each.lacks) {
        let cause = if parts.iter().any(|part| part.name == *name) { String::new() } else { format!("    # {detail}") };
        let line = format!("  {name:<9}  {}{cause}\n", remedy.as_deref().unwrap_or_default());
        remedies.extend(Some(line).filter(|line| !remedies.contains(line)));
    }
    text.extend((!remedies.is_empty()).then(|| format!("\n{}\n{}", paint(HEADING, "to mend"), remedies.concat())));
    text
}
