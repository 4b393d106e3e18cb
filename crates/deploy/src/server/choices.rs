//! The save folder's record of where the native kernels beat an engine's. The plugins read it, in `choices.py`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tiletune_engines::rival::{Heat, Layer};
use tiletune_job::{Error, Family, Race, Report, geometric_mean};
use tiletune_tunecfg::{Engine, FolderLock, json};

use super::{race, record};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u32,
    choices: Vec<Choice>,
}

/// What a race holds for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub engine: Engine,
    pub release: String,
    pub device: String,
    pub tiletune: String,
}

/// One layer's race.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    pub setting: Setting,
    /// The plugin's names for the layer, and for the engine's kernel.
    pub layer: String,
    pub rival: String,
    /// The tokens at which the native kernel is taken, with both ends included.
    pub spans: Vec<[u32; 2]>,
    /// The native tables that took part, each with the start of its SHA-256.
    pub tables: BTreeMap<PathBuf, String>,
    pub cache_dir: String,
    pub family: Family,
    /// The layer that the engine built, and the flags and variables that it did so under.
    pub built: Layer,
    pub flags: String,
    pub most_decode: u32,
    /// By ascending batch size.
    pub heats: Vec<Heat>,
}

fn wins(heat: &Heat) -> bool {
    heat.rival_us - heat.own_us > heat.spread_us
}

/// A size that was not raced is taken only between two that won. With `all_or_none`, one loss loses all.
pub fn spans(heats: &[Heat], all_or_none: bool) -> Vec<[u32; 2]> {
    let runs = heats.split(|heat| !wins(heat)).filter(|run| !all_or_none || run.len() == heats.len());
    runs.filter_map(|run| Some([run.first()?.batch_size, run.last()?.batch_size])).collect()
}

pub fn table_digest(save_dir: &Path, file: &Path) -> String {
    tiletune_gpu_bench::digest(&race::contents(&save_dir.join(file)))
}

impl Choice {
    /// Whether the tables are still those that took part.
    pub fn is_current(&self, save_dir: &Path) -> bool {
        self.tables.iter().all(|(file, digest)| table_digest(save_dir, file) == *digest)
    }

    /// Whether the engine's own kernel is never run.
    pub fn is_whole(&self) -> bool {
        self.heats.iter().all(wins)
    }

    fn takes(&self, heat: &Heat) -> bool {
        self.spans.iter().any(|&[least, most]| (least..=most).contains(&heat.batch_size))
    }

    /// What is taken, in one line.
    pub fn describe(&self) -> String {
        let spans: Vec<_> = self.spans.iter().map(|[least, most]| format!("{least}-{most}")).collect();
        format!("{} from {}, at {} tokens", self.layer, self.rival, spans.join(", "))
    }
}

pub fn path(save_dir: &Path) -> PathBuf {
    record::folder(save_dir).join("choices.json")
}

pub fn read(save_dir: &Path) -> Result<Vec<Choice>, Error> {
    let path = path(save_dir);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let value = json::read(&path)?.value;
    let unreadable = |why: String| Error::new(format!("cannot read {}: {why}", path.display()));
    if let Some(format) = value["format"].as_u64().filter(|&format| format != u64::from(FORMAT)) {
        return Err(unreadable(format!("it has format {format}, and this release reads {FORMAT}")));
    }
    serde_json::from_value(value).map(|own: Contents| own.choices).map_err(|cause| unreadable(cause.to_string()))
}

/// It replaces an earlier race of the same two kernels.
pub fn add(save_dir: &Path, choice: &Choice) -> Result<(), Error> {
    let lock = FolderLock::new(&record::folder(save_dir))?;
    let mut choices = read(save_dir)?;
    choices.retain(|old| (&old.setting, &old.layer, &old.rival) != (&choice.setting, &choice.layer, &choice.rival));
    choices.push(choice.clone());
    let text = serde_json::to_vec_pretty(&Contents { format: FORMAT, choices });
    Ok(lock.replace(&path(save_dir), &text.map_err(|cause| Error::new(cause.to_string()))?)?)
}

/// Gives a report's native tasks their rivals' times, and adds one race for each family in each setting. A fused
/// layer's times are of more than its task.
pub fn add_to(report: &mut Report, choices: &[Choice]) {
    let mut groups: Vec<Vec<&Choice>> = Vec::new();
    for choice in choices.iter().filter(|choice| !choice.built.is_fused()) {
        match groups.iter_mut().find(|group| (&group[0].setting, group[0].family) == (&choice.setting, choice.family)) {
            Some(group) => group.push(choice),
            None => groups.push(vec![choice]),
        }
    }
    for group in groups {
        let (mut totals, mut first) = (BTreeMap::<u32, [f64; 2]>::new(), None);
        for choice in &group {
            let mut count = None;
            for own in report.tasks.iter_mut().filter(|each| choice.tables.contains_key(&each.task.file)) {
                race::add_heats(&mut own.measurements, &choice.heats);
                own.task.default_kernel.get_or_insert_with(|| choice.rival.clone());
                count = count.or(own.task.count);
                first.get_or_insert_with(|| own.task.clone());
            }
            for heat in &choice.heats {
                let (total, count) = (totals.entry(heat.batch_size).or_default(), f64::from(count.unwrap_or(1)));
                total[0] += count * heat.rival_us;
                total[1] += count * if choice.takes(heat) { heat.own_us } else { heat.rival_us };
            }
        }
        let (Some(mut task), Choice { setting, rival, most_decode, .. }) = (first, group[0]) else { continue };
        let gains = [true, false].map(|decode| {
            let stage = totals.iter().filter(|(size, _)| (*size <= most_decode) == decode);
            geometric_mean(stage.map(|(_, [rival, taken])| rival / taken))
        });
        let heats = || group.iter().flat_map(|choice| &choice.heats);
        let (engine, all) = (setting.engine, heats().count());
        let outcome = match heats().filter(|heat| wins(heat)).count() {
            0 => format!("{engine}'s {rival} stays: the native kernel beats it in none of {all} cases"),
            won => format!(
                "the native kernel beats {engine}'s {rival} in {won} of {all} cases, which gives these layers {}",
                race::in_stages(gains)
            ),
        };
        task.default_kernel = Some(rival.clone());
        report.races.push(Race::new(&task, None, gains, outcome));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sizes_between_two_clear_wins_are_taken() {
        let heat = |(batch_size, own_us)| Heat { batch_size, rival_us: 10.0, own_us, spread_us: 0.5, difference: 0.0 };
        let heats = [(1, 9.0), (16, 8.0), (64, 9.6), (256, 9.0), (1024, 11.0), (4096, 5.0), (8192, 5.0)].map(heat);
        assert_eq!(spans(&heats, false), [[1, 16], [256, 256], [4096, 8192]]);
        assert_eq!((spans(&heats, true), spans(&heats[..2], true)), (vec![], vec![[1, 16]]));
    }

    /// Add newer samples beside this one, and never change it.
    #[test]
    fn the_first_format_still_opens() {
        let choices = read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/choices-v1")).unwrap();
        let families: Vec<_> = choices.iter().map(|choice| choice.family).collect();
        assert_eq!(families, [Family::LoraCsgmv, Family::W8a8Block, Family::FusedMoe]);
        assert!(choices.iter().all(|choice| choice.takes(&choice.heats[0])));
        assert!(matches!(choices[2].built, Layer::Experts { quantised: true, packed: false, bias: false, .. }));
    }
}
