//! GPUs with an H100's limits.

use std::{fs, process};

use serde_json::{Value, json};

use super::{DEFAULT_TILE, Deed, Fault, Scenario, hash, log, serve, strike};

const MEMORY_GIB: u64 = 80;

pub fn act(scenario: &Scenario) {
    if let Some(error) = &scenario.loader_error {
        eprintln!("{error}");
        process::exit(127);
    }
    let mut worker = Worker { scenario, gpu: None, task: None };
    serve(|ask| worker.answer(ask));
}

struct Worker<'a> {
    scenario: &'a Scenario,
    /// None before a device is opened, and after a sticky error.
    gpu: Option<u64>,
    /// The width of the output, which tells a test's tasks apart.
    task: Option<String>,
}

impl Worker<'_> {
    fn answer(&mut self, ask: &Value) -> Value {
        let scenario = self.scenario;
        if ask == "Devices" {
            let devices: Vec<_> = scenario.gpus.iter().map(|name| limits(name)).collect();
            let found = json!({"Devices": {"version": env!("CARGO_PKG_VERSION"), "devices": devices}});
            return scenario.driver_error.as_ref().map_or(found, |error| json!({"Failed": error}));
        }
        self.gpu = ask["Open"]["ordinal"].as_u64().or(self.gpu);
        let Some(gpu) = self.gpu else { return json!({"Failed": "no device is open"}) };
        if ask == "Clear" {
            self.task = None;
            return json!({"Cleared": {"free_bytes": (MEMORY_GIB - 1 - scenario.others_gib) << 30}});
        }
        if let Some(reference) = ask.get("Reference") {
            self.task = Some(reference["width"].to_string());
        }
        let Some(entrants) = ask["Measure"]["entrants"].as_array() else { return json!("Done") };
        let Some(task) = self.task.clone() else { return json!({"Failed": "there is no reference to check against"}) };
        log(&Deed::Measured { gpu, task, tiles: entrants.iter().flat_map(tiles).collect() });
        match entrants.iter().map(|entrant| self.reading(entrant)).collect::<Result<Vec<_>, _>>() {
            Ok(readings) => json!({"Measured": readings}),
            Err(error) => {
                self.gpu = None;
                json!({"Failed": error})
            }
        }
    }

    fn reading(&self, entrant: &Value) -> Result<Value, &'static str> {
        let (mut us, problem) = (0.0, format!("{:?} {}", self.task, entrant["checks"][0]["reference"]));
        for tile in tiles(entrant) {
            match strike(&self.scenario.run_faults, &tile) {
                Some(Fault::Wrong) => return Ok(json!({"Wrong": "the output differs from the reference"})),
                Some(Fault::OutOfMemory) => return Err("cuMemAlloc: out of memory"),
                Some(_) => return Err("cuStreamSynchronize: an illegal memory access was encountered"),
                None if tile == DEFAULT_TILE => us += 40.0,
                None => us += 10.0 + (hash(&format!("{problem} {tile}")) % 1_000_000) as f64 / 1e5,
            }
        }
        Ok(json!({"Timed": {"samples_us": [us], "error": 0.002, "registers": 64, "local_bytes": 0}}))
    }
}

/// A cache file's last line is its binary.
fn tiles(entrant: &Value) -> impl Iterator<Item = String> {
    let binaries = entrant["launches"].as_array().unwrap().iter().map(|launch| launch["binary"].as_str().unwrap());
    binaries.map(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).lines().last().unwrap().to_owned())
}

fn limits(name: &str) -> Value {
    let shared_kib = if name.contains("A800") { 163 } else { 227 };
    json!({
        "name": name,
        "compute_capability": [9, 0],
        "sm_count": 132,
        "shared_bytes_per_block": shared_kib << 10,
        "shared_bytes_per_sm": (shared_kib + 1) << 10,
        "registers_per_sm": 64 << 10,
        "threads_per_sm": 2048,
        "l2_bytes": 50 << 20,
        "memory_bytes": MEMORY_GIB << 30,
        "memory_bytes_per_s": 3.35e12,
        "clock_hz": 1.98e9,
    })
}
