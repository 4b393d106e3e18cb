//! A job on a node.

use std::fs;
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tiletune_family::Families;
use tiletune_job::{Error, Event, Job, Shard, Timeline};
use tiletune_planner::{Planner, run};
use tiletune_runner::{Mode, store};

use crate::parcel::{LOG, MARK, Message, ORDER, Order, SAVE_DIR, VERSION};

/// The whole log is fetched at each look, so progress must not swell it.
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

pub fn serve(
    families: Families,
    parse: impl FnOnce(&[String]) -> Result<Job, Error>,
    log: &mut (dyn Write + Send),
) -> Result<(), Error> {
    let log = Mutex::new(log);
    let send = |message: Message| {
        let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
        // If the log cannot be written, the client finds no last message in it and tries the shard again.
        writeln!(log, "{MARK}{}", serde_json::json!(message)).and_then(|()| log.flush()).ok();
    };
    let timeline = work(families, parse, &send).inspect_err(|error| {
        send(Message::Refused { reason: error.to_string(), usage: error.is_usage() });
    })?;
    send(Message::Ended(timeline));
    Ok(())
}

fn work(
    families: Families,
    parse: impl FnOnce(&[String]) -> Result<Job, Error>,
    send: &(dyn Fn(Message) + Sync),
) -> Result<Timeline, Error> {
    let order = read_order()?;
    let mut job = parse(&with_own_log(order.arguments))?;
    (job.save_dir, job.vae_tokens, job.model) = (SAVE_DIR.into(), order.vae_tokens, order.model.or(job.model));
    // Ray only counts the CPUs that a job reserves, and leaves it to keep to them.
    job.compile_jobs.get_or_insert(order.cpus as usize);
    job.cpu.threads.get_or_insert(order.cpus as usize);
    let (whole, _) = Planner::new(families, &job).lay_out(&job, true)?;
    job.shard = Some(Shard::new(order.shard[0], order.shard[1])?);

    let last_progress = Mutex::new(None::<Instant>);
    let report = run(families, &job, Mode::Tune, &|event| match event {
        Event::Started { expected_s, .. } => send(Message::Started { plan: whole.clone(), expected_s }),
        Event::Progress { task, phase, done, .. } => {
            let mut last = last_progress.lock().unwrap_or_else(PoisonError::into_inner);
            if last.is_none_or(|last| last.elapsed() > PROGRESS_EVERY) {
                *last = Some(Instant::now());
                send(Message::Progress { task: task.clone(), phase, done });
            }
        }
        Event::Warning(warning) => send(Message::Warning(warning)),
        Event::Finished(report) => {
            let file = &report.task.file;
            let paths = [job.save_dir.join(file), store::journal_path(&job.save_dir, file)];
            let [config, journal] = paths.map(|path| fs::read_to_string(path).ok());
            let saved = config.zip(journal).map(Into::into).filter(|_| !report.measurements.is_empty());
            send(Message::Finished { report: report.clone(), saved });
        }
        _ => {}
    })?;
    Ok(report.timeline)
}

fn read_order() -> Result<Order, Error> {
    let unreadable =
        |cause: String| Error::new(format!("cannot read {ORDER}: {cause}; this is for `tune --ray` to run"));
    let bytes = fs::read(ORDER).map_err(|cause| unreadable(cause.to_string()))?;
    let order: serde_json::Value = serde_json::from_slice(&bytes).map_err(|cause| unreadable(cause.to_string()))?;
    if order["version"] != VERSION {
        let sender = order["version"].as_str().unwrap_or("another");
        return Err(Error::new(format!("the node has tiletune {VERSION}, and needs the sender's, {sender}")));
    }
    serde_json::from_value(order).map_err(|cause| unreadable(cause.to_string()))
}

/// The arguments, with the copy of a server's log that came along in place of the client's path.
fn with_own_log(mut arguments: Vec<String>) -> Vec<String> {
    let own = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    for at in 0..own {
        if arguments[at].starts_with("--log=") {
            arguments[at] = format!("--log={LOG}");
        } else if at > 0 && arguments[at - 1] == "--log" {
            arguments[at] = LOG.into();
        }
    }
    arguments
}
