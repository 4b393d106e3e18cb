//! A real Ray. It probes outside addresses when it starts, so it gets a network of nothing but loopback.

use std::process::Command;
use std::{env, fs, thread, time::Duration};

use rustix::process::{Pid, Signal, geteuid, kill_process};

use crate::rig::{CPU, Ran, Rig, Running, TILETUNE, column, is_alive, items, processes, variable, wait_until};

const THIS_TEST: &str = "ray::real::a_real_cluster_survives_a_killed_job_and_stops_on_ctrl_c";
const INSIDE: &str = "TILETUNE_TEST_IN_NAMESPACE";
const TOKEN: [(&str, &str); 2] = [("RAY_AUTH_MODE", "token"), ("RAY_AUTH_TOKEN", "a-test-token")];

#[test]
#[ignore = "needs Ray, unshare and ip"]
fn a_real_cluster_survives_a_killed_job_and_stops_on_ctrl_c() {
    if env::var_os(INSIDE).is_some() {
        return inside();
    }
    // The test runs again as the namespace's first process, and when that ends so does all of Ray.
    let mut unshare = Command::new("unshare");
    unshare.args(["-n", "-p", "-f", "--mount-proc", "--kill-child"]).args((!geteuid().is_root()).then_some("-r"));
    unshare.arg(env::current_exe().unwrap()).args(["--ignored", "--nocapture", "--exact", THIS_TEST]);
    let scratch = tempfile::tempdir().unwrap();
    let ran = Ran::of(unshare.env(INSIDE, scratch.path())).succeeded();
    assert!(ran.out.contains("1 passed"), "{ran:?}");
}

/// The processes that are Ray jobs of ours.
fn jobs() -> Vec<i32> {
    let command = format!("{TILETUNE}\0ray-job\0");
    processes()
        .filter(|pid| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == command.as_bytes()))
        .collect()
}

fn inside() {
    let devices = fs::read_to_string("/proc/self/net/dev").unwrap();
    let interfaces: Vec<_> = devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim())).collect();
    assert_eq!((interfaces, std::process::id()), (vec!["lo"], 1), "Ray is started only in a namespace of its own");
    Ran::of(Command::new("ip").args(["link", "set", "lo", "up"])).succeeded();

    let (rig, alone, scratch) = (Rig::new(), Rig::new(), variable(INSIDE));
    let mut ray = Command::new(variable("TILETUNE_TEST_RAY"));
    ray.args("start --head --block --node-ip-address 127.0.0.1 --disable-usage-stats".split(' '));
    ray.args(["--num-cpus", "2", "--object-store-memory", "100000000", "--temp-dir"]).arg(&scratch);
    let ray = Running::start(ray.env_clear().env("PATH", variable("PATH")).env("HOME", &scratch).envs(TOKEN));

    let tune = |flags: &str| {
        let mut tune = rig.command(&format!("tune {CPU} --set_all {flags} --json --ray 127.0.0.1:8265 --ray-cpus 1"));
        tune.args(["--ray-executable", TILETUNE]).envs(TOKEN);
        tune
    };
    wait_until("Ray asks for a token", || {
        thread::sleep(Duration::from_millis(500));
        ray.has_ended() || Ran::of(tune("").env_clear()).err.contains("wants a token")
    });
    assert!(!ray.has_ended(), "{:?}", ray.wait());

    let job = "--qlen 1 256 --budget 8 --warm_up_iter 3000"; // Long enough to be caught running.
    let run = Running::start(tune(job).args(["--ray-shards", "2"]));
    let mut victim = None;
    wait_until("a job is killed", || {
        victim = jobs().into_iter().find(|&pid| kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).is_ok());
        victim.is_some() || run.has_ended()
    });
    let ran = run.wait().succeeded();
    assert!(ran.err.contains("failed and is tried again"), "{}", ran.err);
    let single = alone.json(&format!("tune {CPU} --set_all {job}"));
    assert_eq!(
        (column(&ran.json()["results"], "file"), rig.keys("tuned")),
        (column(&single["results"], "file"), alone.keys("tuned"))
    );
    let resumed = Ran::of(&mut tune(job)).succeeded().json();
    assert!(
        resumed["results"] == ran.json()["results"] && items(&resumed["tasks"]).iter().all(|task| task["configs"] == 0)
    );

    let endless = Running::start(&mut tune("--qlen 512 --warm_up_iter 1000000"));
    wait_until("a job runs", || !jobs().is_empty() || endless.has_ended());
    let running = jobs();
    endless.signal(Signal::INT).failed(1, "interrupted");
    wait_until("the jobs have stopped", || !running.iter().any(|&pid| is_alive(pid)));
}
