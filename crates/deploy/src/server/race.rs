//! A family's tuned kernel beside the one that the server runs in its place.
//!
//! A flag that changes the kernel acts on all of a family's layers, so it is judged on their total.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tiletune_engines::Batches;
use tiletune_engines::rival::{Answer, Heat, Request, Table};
use tiletune_family::Definition;
use tiletune_job::{Measurement, Race, Report, Task, TaskReport, geometric_mean};
use tiletune_tunecfg::ConfigFile;

use super::engine_worker::EngineWorker;

/// A flag is worth its risks from this gain, in decode or in prefill.
const LEAST_GAIN: f64 = 1.03;
/// Two right FP8 kernels differ by a few percent, as each rounds the activations its own way.
const MOST_DIFFERENCE: f64 = 0.15;
/// As in a search's final: the launches of a sample fill this long at the floor, and are at most so many.
const SAMPLE_US: f64 = 800.0;
const MOST_TURNS: u32 = 32;

/// A race as the save folder keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RaceRecord {
    pub race: Race,
    /// The files that took part, and the times of their layers.
    pub heats: BTreeMap<PathBuf, Vec<Heat>>,
    /// A hash of those files.
    pub tables: String,
    /// False if it was only at the largest batch size.
    pub complete: bool,
}

/// Nothing, for what is no file or cannot be read.
pub fn contents(path: &Path) -> Vec<u8> {
    tiletune_runner::folder::expect_file(path).and_then(|()| fs::read(path)).unwrap_or_default()
}

/// A hash of these files' names and contents.
pub fn digest<'p>(save_dir: &Path, files: impl IntoIterator<Item = &'p PathBuf>) -> String {
    let each = |file: &PathBuf| [file.as_os_str().as_encoded_bytes(), &contents(&save_dir.join(file))].concat();
    tiletune_gpu_bench::digest(&files.into_iter().flat_map(each).collect::<Vec<_>>())
}

/// A batch size, with the launches of one sample at it.
pub fn turns(measurements: &[Measurement], size: u32) -> (u32, u32) {
    let floor_us = measurements.iter().find(|each| each.batch_size == size).and_then(|each| each.floor_us);
    (size, ((SAMPLE_US / floor_us.unwrap_or(SAMPLE_US)).ceil() as u32).clamp(1, MOST_TURNS))
}

/// Gains in decode and in prefill, in words.
pub fn in_stages([decode, prefill]: [Option<f64>; 2]) -> String {
    let gains =
        [(decode, "decode"), (prefill, "prefill")].map(|(gain, stage)| Some(format!("{:.2}x in {stage}", gain?)));
    gains.into_iter().flatten().collect::<Vec<_>>().join(" and ")
}

/// A measurement keeps the first rival that it is given.
pub fn add_heats(measurements: &mut [Measurement], heats: &[Heat]) {
    for each in measurements.iter_mut().filter(|each| each.rival_us.is_none()) {
        if let Some(heat) = heats.iter().find(|heat| heat.batch_size == each.batch_size) {
            (each.rival_us, each.raced_us) = (Some(heat.rival_us), Some(heat.own_us));
        }
    }
}

/// The tuned sizes that stand for decode and for prefill. Each may cost the default kernel a compile.
pub fn sizes(batches: &Batches, tuned: &[u32]) -> [Vec<u32>; 2] {
    let largest = batches.largest();
    let nearest = |among: &[u32], wanted: &[u32]| {
        let among: Vec<u32> = among.iter().copied().filter(|size| tuned.contains(size)).collect();
        let near = wanted.iter().filter_map(|&size| among.iter().copied().min_by_key(|own| own.abs_diff(size)));
        near.collect::<BTreeSet<_>>().into_iter().collect()
    };
    [nearest(&batches.decode, &[1, 16, 64, 256]), nearest(&batches.prefill, &[largest / 4, largest])]
}

impl RaceRecord {
    /// Races the layers of `reports`, which are those that the flag would move, at these decode and prefill sizes.
    pub fn run(
        rival: &mut EngineWorker,
        family: &dyn Definition,
        save_dir: &Path,
        reports: &[&TaskReport],
        flag: &str,
        stages: &[Vec<u32>; 2],
        complete: bool,
    ) -> Result<Self, String> {
        let table = |task: &Task| -> Result<Table, String> {
            let file = ConfigFile::read(save_dir.join(&task.file)).map_err(|cause| cause.to_string())?;
            Ok(file
                .table(None)
                .iter()
                .flat_map(|table| table.iter())
                .map(|(size, entry)| (size, entry.clone()))
                .collect())
        };
        let (mut heats, mut refusal) = (BTreeMap::new(), None);
        let mut totals: BTreeMap<u32, [f64; 3]> = BTreeMap::new();
        for TaskReport { task, measurements, .. } in reports.iter().filter(|report| !report.task.is_down()) {
            let down = reports.iter().map(|report| &report.task).find(|other| other.is_down_of(task));
            let request = Request::Race {
                layer: family.rival_layer(task).ok_or("the engine has no other kernel for it")?,
                flag: flag.split(' ').map(String::from).collect(),
                table: table(task)?,
                down_table: down.map(table).transpose()?,
                batches: stages.iter().flatten().map(|&size| turns(measurements, size)).collect(),
            };
            let own = match rival.ask(&request)? {
                Answer::Raced(own) => own,
                Answer::Refused(why) => {
                    refusal = Some(format!("the engine does not take the flag for this model: {why}"));
                    Vec::new()
                }
                other => return Err(format!("it answered {other:?}")),
            };
            for heat in &own {
                let (total, count) = (totals.entry(heat.batch_size).or_default(), f64::from(task.count.unwrap_or(1)));
                total
                    .iter_mut()
                    .zip([heat.rival_us, heat.own_us, heat.spread_us])
                    .for_each(|(sum, us)| *sum += count * us);
                if heat.difference > MOST_DIFFERENCE {
                    refusal =
                        Some(format!("the two kernels' outputs differ by {:.2} at {}", heat.difference, task.title));
                }
            }
            heats.extend(down.into_iter().chain([task]).map(|task| (task.file.clone(), own.clone())));
        }

        let gain = |sizes: &Vec<u32>| {
            geometric_mean(sizes.iter().filter_map(|size| totals.get(size)).map(|[rival, own, _]| rival / own))
        };
        let [decode, prefill] = stages.each_ref().map(gain).map(|gain| gain.filter(|_| refusal.is_none()));
        let lost = totals
            .iter()
            .filter(|(_, [rival, own, spread])| own - rival > *spread)
            .map(|(size, [rival, own, _])| (size, rival / own));
        let (first, rival) = (&reports[0].task, reports[0].task.default_kernel.clone().unwrap_or_default());
        let gains = in_stages([decode, prefill]);
        let (won, outcome) = match (refusal, lost.min_by(|a, b| a.1.total_cmp(&b.1))) {
            (Some(why), _) => (false, format!("{rival} stays, since {why}")),
            (_, Some((size, gain))) => {
                (false, format!("{rival} stays: the tuned kernel has {gain:.2}x its speed at {size} tokens"))
            }
            _ if !complete || decode.into_iter().chain(prefill).all(|gain| gain < LEAST_GAIN) => {
                (false, format!("{rival} stays: the tuned kernel has only {gains}"))
            }
            _ => (true, format!("the tuned kernel beats {rival}, at {gains}")),
        };
        let flag = won.then(|| flag.to_owned());
        let race = Race::new(first, flag, [decode, prefill], outcome);
        Ok(Self { race, tables: digest(save_dir, heats.keys()), heats, complete })
    }

    /// Whether the files are still those that took part.
    pub fn is_current(&self, save_dir: &Path) -> bool {
        digest(save_dir, self.heats.keys()) == self.tables
    }

    pub fn add_to(&self, report: &mut Report) {
        for TaskReport { task, measurements, .. } in &mut report.tasks {
            add_heats(measurements, self.heats.get(&task.file).map_or(&[], Vec::as_slice));
        }
        report.races.push(self.race.clone());
    }
}
