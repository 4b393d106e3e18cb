//! From what both sides did to the verdict.

use std::collections::BTreeMap;
use std::path::PathBuf;

use tiletune_engines::{Sighting, sighting};

use crate::answers::{self, Answer};
use crate::loads::{self, Burst, Sample};
use crate::{FileUse, GpuTime, Load, Proof, Verdict, profile};

/// What one side did.
#[derive(Default)]
pub struct Results {
    pub bursts: Vec<Burst>,
    /// By load, then by round.
    pub samples: Vec<Vec<Sample>>,
    pub answers: Vec<Answer>,
    pub profiles: Vec<Result<BTreeMap<String, f64>, String>>,
    pub log: String,
}

/// Fills in a proof from what both sides did. The tuned one was to load `files`.
pub fn judge(before: &Results, after: &Results, files: &[PathBuf], took_turns: bool, mut proof: Proof) -> Proof {
    for (burst, samples) in before.bursts.iter().zip(before.samples.iter().zip(&after.samples)) {
        proof.loads.push(loads::compare(burst, [samples.0, samples.1], took_turns));
    }
    for (burst, profiles) in
        profile::bursts(&before.bursts).into_iter().zip(before.profiles.iter().zip(&after.profiles))
    {
        match (profiles.0.clone(), profiles.1.clone()) {
            (Ok(before), Ok(after)) => proof.gpu_time.push(GpuTime { name: burst.name, before, after }),
            (Err(why), _) | (_, Err(why)) => proof.notes.push(format!("{} has no profile: {why}", burst.name)),
        }
    }
    for file in files {
        let (loaded, line) = match sighting(&after.log, file) {
            Some(Sighting::Loaded(line)) => (true, Some(line)),
            Some(Sighting::Missed(line)) => (false, Some(line)),
            None => (false, None),
        };
        let line = line.map(|line| line.chars().filter(|c| !c.is_control()).collect());
        proof.files.push(FileUse { file: file.clone(), loaded, line });
    }
    let unseen = proof.files.iter().filter(|file| file.line.is_none()).count();
    proof.notes.extend((unseen > 0).then(|| {
        format!("the log does not name {unseen} of the files: no layer asked for them, or it is set to say less")
    }));
    let agreement = *proof.log_probabilities.insert(answers::compare(&before.answers, &after.answers));

    let those = |verdict| {
        let loads = proof.loads.iter().filter(|load| load.verdict == verdict);
        loads.map(|load| format!("{:.2}x in {}", load.ratio, load.name)).collect::<Vec<_>>().join(", ")
    };
    let (missed, off) =
        (proof.files.iter().find(|file| !file.loaded && file.line.is_some()), agreement.prefill.max(agreement.decode));
    let doubtful = proof.loads.iter().find(|load| loads::may_lose(load)).map(|Load { name, ratio, spread, .. }| {
        format!(
            "{name} is at {ratio:.2}x with a spread of {:.0}%, too noisy to tell; try more --rounds",
            100.0 * spread
        )
    });
    (proof.verdict, proof.reason) = match (missed, those(Verdict::Slower), those(Verdict::Faster)) {
        (Some(FileUse { file, .. }), ..) => {
            (Verdict::Failed, format!("the tuned server did not load {}", file.display()))
        }
        _ if off > agreement.limit => (
            Verdict::Wrong,
            format!("log-probabilities differ by {off:.3} on average, over the limit of {:.3}", agreement.limit),
        ),
        _ if proof.applied.is_empty() => {
            (Verdict::Same, "nothing won that could be applied, so both sides are the untouched server".into())
        }
        (_, slower, _) if !slower.is_empty() => (Verdict::Slower, format!("the tuned server has {slower}")),
        _ if doubtful.is_some() => (Verdict::Same, doubtful.unwrap_or_default()),
        (.., faster) if !faster.is_empty() => {
            (Verdict::Faster, format!("the tuned server has {faster}, and loses nowhere"))
        }
        _ => (Verdict::Same, "no load differs by more than the noise".into()),
    };
    proof
}
