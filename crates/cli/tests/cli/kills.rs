//! Runs that are cut short at any moment.

use std::fs;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::mock::{Fault, Scenario, Victims};
use crate::rig::{CPU, Ran, Rig, Running, TILETUNE, W8A8, W8A8_FILE, is_alive, measured, stat, variable};
use crate::rig::{processes, wait_for_mocks_to_end, wait_until, walk};

/// The least for each test.
const KILLS: usize = 30;
/// A run is killed before its journals have grown by this much, which is about eight trials.
const STRIDE_BYTES: u64 = 2000;

/// The whole lines of every journal, without what a compile happened to cost.
fn records(rig: &Rig) -> Vec<Value> {
    let journals = rig.files("tuned", "jsonl");
    let lines = journals.values().flat_map(|text| text.split_inclusive('\n')).filter(|line| line.ends_with('\n'));
    let mut records: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    for trials in records.iter_mut().filter_map(|record| record.get_mut("trials")?.as_object_mut()) {
        trials.remove("build");
    }
    records
}

/// Kills a command again and again, each time a little further on, until it ends by itself. Gives the number of kills
/// and of requests to the mock GPU.
fn kill_until_done(rig: &Rig, command: &str, seed: u64) -> (usize, usize) {
    let journal_bytes =
        || walk(&rig.path("tuned/journal")).iter().map(|path| fs::metadata(path).unwrap().len()).sum::<u64>();
    let (mut random, mut requests) = (fastrand::Rng::with_seed(seed), 0);
    for kills in 0.. {
        let (goal, files) = (journal_bytes() + random.u64(..STRIDE_BYTES), rig.keys("tuned").len());
        let run = Running::start(&mut rig.command(command));
        // Some kills are aimed at start-up, and some at the moment when a file is being written.
        let aim = random.u8(..4);
        let saving = || aim == 1 && rig.path("tuned/.tiletune.lock").exists() && journal_bytes() > goal / 2;
        wait_until("the run has gone on", || aim == 0 || journal_bytes() > goal || saving() || run.has_ended());
        std::thread::sleep(Duration::from_micros(random.u64(..if aim == 0 { 30_000 } else { 300 })));
        let ran = run.signal(if random.bool() { Signal::INT } else { Signal::KILL });

        let deeds = rig.take_deeds();
        wait_for_mocks_to_end(&deeds);
        requests += measured(&deeds).len();
        let whole = rig.keys("tuned");
        assert!(whole.len() >= files && whole.values().all(|keys| keys.len() >= 18), "{whole:?}");
        if ran.code.is_some() {
            ran.succeeded();
            return (kills, requests);
        }
    }
    unreachable!()
}

/// Kills runs of a command from an empty folder to the end, until there have been enough kills. `check` gets each
/// finished rig with its kills and requests.
fn kill_many_times(scenario: &Scenario, command: &str, check: impl Fn(&Rig, usize, usize)) {
    let mut total = 0;
    for seed in 0..100 {
        let rig = Rig::with(scenario.clone());
        let (kills, requests) = kill_until_done(&rig, command, seed);
        check(&rig, kills, requests);
        total += kills;
        if total >= KILLS {
            return;
        }
    }
    panic!("only {total} runs were killed before they ended");
}

fn ends_as_if_left_alone(command: &str) {
    let scenario = Scenario {
        run_faults: vec![(Victims::OneIn(7), Fault::Wrong)],
        compile_faults: vec![(Victims::OneIn(9), Fault::Error)],
        ..Scenario::default()
    };
    let alone = Rig::with(scenario.clone());
    alone.json(command);
    let needed = measured(&alone.take_deeds()).len();
    kill_many_times(&scenario, command, |killed, kills, requests| {
        assert_eq!(killed.files("tuned", "json"), alone.files("tuned", "json"));
        assert!(records(killed) == records(&alone), "the journals differ");
        assert!(requests <= needed + kills, "only the trial in hand at a kill is made twice");
    });
}

#[test]
fn a_run_of_several_shapes_ends_as_if_left_alone() {
    ends_as_if_left_alone("tune w8a8-block --shape 512x1024,256x512,1024x256 --batch-size 1,100,512 --budget 12");
}

#[test]
fn a_run_of_paired_files_ends_as_if_left_alone() {
    ends_as_if_left_alone("tune fused-moe --engine sglang --engine-path vllm --batch-size 1,8 --budget 8");
}

/// Real times differ from run to run, and so do the winners.
#[test]
fn a_run_on_the_processor_ends_with_the_same_keys_and_repeats_nothing() {
    let (alone, command) = (Rig::new(), format!("tune {CPU} --set_all --qlen 1 8 --budget 5 --warm_up_iter 100"));
    alone.json(&command);
    kill_many_times(&Scenario::default(), &command, |killed, _, _| {
        assert_eq!(killed.keys("tuned"), alone.keys("tuned"));
        let (records, asked) = (records(killed), ["context", "batch_size", "effort", "points", "repeat"]);
        let trials = records.iter().filter_map(|record| record.get("trials"));
        let questions: Vec<_> = trials.map(|trials| asked.map(|key| &trials[key])).collect();
        assert!(!questions.is_empty() && (0..questions.len()).all(|at| !questions[..at].contains(&questions[at])));
        assert_eq!(records.iter().filter(|record| record.get("note").is_some()).count(), 2 * 2);
    });
}

#[test]
fn a_kill_during_a_hang_leaves_no_child() {
    let hang = vec![(Victims::All, Fault::Hang)];
    let on_gpu = Scenario { run_faults: hang.clone(), ..Scenario::default() };
    for (scenario, deed) in
        [(on_gpu, "Measured"), (Scenario { compile_faults: hang, ..Scenario::default() }, "Compiled")]
    {
        let rig = Rig::with(scenario);
        let run = Running::start(&mut rig.command(&format!("tune {W8A8}")));
        wait_until("it hangs", || fs::read_to_string(rig.path("deeds.jsonl")).is_ok_and(|log| log.contains(deed)));
        assert_eq!(run.signal(Signal::KILL).code, None);
        wait_for_mocks_to_end(&rig.take_deeds());
    }
}

/// With a limit on the size of files, a write fails part of the way through, as on a full disk.
pub fn with_room_for(rig: &Rig, blocks: u32, arguments: &str) -> Ran {
    let script = format!(r#"trap "" XFSZ; ulimit -f {blocks}; exec "$0" "$@""#);
    Ran::of(rig.program("/bin/sh").args(["-c", &script, TILETUNE]).args(arguments.split_whitespace()))
}

#[test]
fn a_full_disk_loses_nothing() {
    let (alone, rig, tune) = (Rig::new(), Rig::new(), format!("tune {W8A8} --engine vllm"));
    alone.json(&tune);
    with_room_for(&rig, 0, &tune).refused(1, "File too large");
    rig.json(&format!("{tune} --save-dir warms-the-cache"));
    let stopped = |&blocks: &u32| {
        let ran = with_room_for(&rig, blocks, &tune);
        ran.code != Some(0) && ran.failed(1, "File too large").code.is_some()
    };
    assert!((1..100).step_by(2).take_while(stopped).count() >= 3);
    assert_eq!((rig.files("tuned", "json"), records(&rig)), (alone.files("tuned", "json"), records(&alone)));

    let path = format!("tuned/{W8A8_FILE}");
    rig.write(&path, "{}");
    with_room_for(&rig, 1, &tune).failed(1, W8A8_FILE);
    assert_eq!(fs::read_to_string(rig.path(&path)).unwrap(), "{}");
    rig.json(&tune);
    assert_eq!(rig.files("tuned", "json"), alone.files("tuned", "json"));
}

#[test]
fn a_torn_last_line_costs_only_what_it_held() {
    let (rig, tune) = (Rig::new(), format!("tune {W8A8}"));
    rig.json(&tune);
    let (files, whole, (name, journal)) =
        (rig.files("tuned", "json"), records(&rig), rig.files("tuned", "jsonl").pop_first().unwrap());
    let last_trial_ends = journal.trim_end().rfind('\n').unwrap();
    rig.write(&format!("tuned/{name}"), &journal[..last_trial_ends - 20]);
    fs::remove_file(rig.path("tuned").join(W8A8_FILE)).unwrap();
    rig.take_deeds();
    rig.json(&tune);
    assert_eq!((rig.files("tuned", "json"), records(&rig), measured(&rig.take_deeds()).len()), (files, whole, 1));
}

fn descendants(pid: i32) -> Vec<i32> {
    let children: Vec<i32> =
        processes().filter(|&other| stat(other).is_some_and(|fields| fields[1] == pid.to_string())).collect();
    children.into_iter().flat_map(|child| descendants(child).into_iter().chain([child])).collect()
}

/// A tuning with the real Triton, whose ptxas is a script. Triton first asks that for its version.
fn tune_with_ptxas(rig: &Rig, script: &str) -> Command {
    rig.write("ptxas", format!("#!/bin/sh\n[ \"$1\" = --version ] && echo release 12.8 && exit\n{script}\n"));
    fs::set_permissions(rig.path("ptxas"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    fs::create_dir_all(rig.path("scratch")).unwrap();

    let mut tune = rig.command("tune w8a8-block --shape 512x1024 --batch-size 16 --budget 1 --engine vllm --jobs 1");
    tune.arg("--engine-path").arg(variable("TILETUNE_TEST_ENGINES").join("vllm-0.35.0"));
    tune.arg("--python").arg(variable("TILETUNE_TEST_PYTHON")).env("PATH", variable("PATH"));
    tune.env("TRITON_PTXAS_PATH", rig.path("ptxas")).env("TMPDIR", rig.path("scratch"));
    tune
}

#[test]
#[ignore = "needs the engines' wheels and Triton"]
fn a_ptxas_that_was_killed_is_not_cached_and_one_that_refused_is() {
    let refusal = "echo 'ptxas fatal: too many registers' >&2; exit 255";
    for (script, reason, is_cached) in [("kill -9 $$", "error code -9", false), (refusal, "too many registers", true)] {
        let rig = Rig::new();
        Ran::of(&mut tune_with_ptxas(&rig, script)).failed(1, reason);
        let again = Ran::of(tune_with_ptxas(&rig, &format!("touch {:?}; {script}", rig.path("called"))).arg("--fresh"));
        assert_eq!(rig.path("called").exists(), !is_cached, "{again:?}");
    }
}

#[test]
#[ignore = "needs the engines' wheels and Triton"]
fn the_real_compiler_and_its_ptxas_do_not_outlive_a_kill() {
    let rig = Rig::new();
    // It never ends, so that only being killed can remove it.
    let script = format!("echo $$ > {:?}; exec sleep 600", rig.path("ptxas.pid"));
    let run = Running::start(&mut tune_with_ptxas(&rig, &script));
    let ptxas_pid = || fs::read_to_string(rig.path("ptxas.pid")).ok()?.trim().parse::<i32>().ok();
    wait_until("ptxas runs", || ptxas_pid().is_some() || run.has_ended());
    let family = descendants(run.pid().as_raw_nonzero().get());
    let ran = run.signal(Signal::KILL);
    assert!(ptxas_pid().is_some_and(|pid| family.contains(&pid)), "{ran:?}");
    wait_until("no child is left", || !family.iter().any(|&pid| is_alive(pid)));
    assert_eq!(fs::read_dir(rig.path("scratch")).unwrap().count(), 0);
}
