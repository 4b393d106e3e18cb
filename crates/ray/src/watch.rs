//! Submits the shards, follows their logs, and tries again those that fail.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{mem, thread};

use tiletune_family::Families;
use tiletune_job::{Error, Event, Job, Plan, Report, Task, TaskReport, Timeline};
use tiletune_runner::store;

use crate::client::{Client, Cluster, Fault, Resources, Status, last_line};
use crate::parcel::{self, MARK, Message, Order, VERSION};

const ATTEMPTS: u32 = 3;
/// Looks start this far apart, and slow down as the run goes on.
const QUICKEST_LOOK: Duration = Duration::from_millis(50);
const SLOWEST_LOOK: Duration = Duration::from_secs(2);
/// A dashboard that is silent for this long is taken to be gone.
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);
/// A wait for the first job that is worth a word.
const LONG_QUEUE: Duration = Duration::from_secs(30);
/// One GPU keeps no more compilers busy.
const MOST_CPUS_FOR_A_GPU: u32 = 24;

/// One shard, and its current attempt.
#[derive(Default)]
struct ShardState {
    index: u32,
    attempts: u32,
    /// The jobs that never got room to start, which are no attempts.
    unplaced: u32,
    /// The Ray job, while there may be one running.
    id: Option<String>,
    /// How much of its log has been dealt with.
    read_bytes: usize,
    ended: bool,
    failure: Option<String>,
    done: bool,
}

struct Watch<'a> {
    client: Client<'a>,
    job: &'a Job,
    arguments: &'a [String],
    events: &'a (dyn Fn(Event) + Sync),
    name: String,
    count: u32,
    reserved: Resources,
    /// As the first shard to start had it.
    plan: Option<Plan>,
    reports: Vec<TaskReport>,
    timeline: Timeline,
}

pub fn tune(
    families: Families,
    ray: &Cluster,
    job: &Job,
    arguments: &[String],
    events: &(dyn Fn(Event) + Sync),
) -> Result<Report, Error> {
    job.validate()?;
    if job.shard.is_some() || job.search.record.is_some() {
        return Err(Error::usage("--ray makes its own shards and records no landscape; drop --shard and --record"));
    }
    for (flag, count) in [("--ray-shards", ray.shards), ("--ray-cpus", ray.cpus)] {
        if let Some(count) = count.filter(|count| !(1..=1024).contains(count)) {
            return Err(Error::usage(format!("{flag} has {count}, but takes a number from 1 to 1024")));
        }
    }
    let (start, client) = (Instant::now(), Client::new(ray)?);
    client.greet()?;
    let gpus = u32::from(!job.family.is_some_and(|family| families.get(family).on_processor()));
    let (count, reserved) = share_out(ray, gpus, &client, events)?;
    store::create(&job.save_dir)?;
    store::usable(&job.save_dir)?.1.into_iter().for_each(|warning| events(Event::Warning(warning)));
    let (name, (plan, reports, timeline)) = (format!("tiletune-{:08x}", fastrand::u32(..)), Default::default());
    let mut watch = Watch { client, job, arguments, events, name, count, reserved, plan, reports, timeline };
    let mut parts: Vec<ShardState> = (0..count).map(|index| ShardState { index, ..ShardState::default() }).collect();

    let followed = watch.follow(ray, &mut parts, start);
    let mut left = parts.iter().filter_map(|part| part.id.as_deref());
    while let Some(id) = left.next() {
        if let Err(Fault::Unreachable(why)) = watch.client.stop(id) {
            let ids = [id].into_iter().chain(left.by_ref()).collect::<Vec<_>>().join(", ");
            events(Event::Warning(format!("could not stop {ids}, so use `ray job stop`: {why}")));
        }
    }
    followed?;
    watch.timeline.elapsed_s = start.elapsed().as_secs_f64();
    watch.report(&parts)
}

/// The number of shards, and what each reserves if it needs so many `gpus`.
fn share_out(ray: &Cluster, gpus: u32, client: &Client, events: &dyn Fn(Event)) -> Result<(u32, Resources), Error> {
    if let (Some(shards), Some(cpus)) = (ray.shards, ray.cpus) {
        return Ok((shards, Resources { cpus, gpus }));
    }
    let mut nodes = client.nodes()?;
    nodes.retain(|node| node.cpus > 0 && node.gpus >= gpus);
    if nodes.is_empty() {
        let kind = if gpus > 0 { "GPU" } else { "CPU" };
        events(Event::Warning(format!("the cluster has no {kind} now, so the jobs wait for it to scale up")));
    }
    let places = |node: &Resources| if gpus > 0 { node.gpus } else { 1 };
    let cpus = nodes.iter().map(|node| node.cpus / places(node)).min().unwrap_or(1).max(1);
    let cpus = if gpus > 0 { cpus.min(MOST_CPUS_FOR_A_GPU) } else { cpus };
    let shards = nodes.iter().map(places).fold(0, u32::saturating_add).clamp(1, 1024);
    Ok((ray.shards.unwrap_or(shards), Resources { cpus: ray.cpus.unwrap_or(cpus), gpus }))
}

impl Watch<'_> {
    fn follow(&mut self, ray: &Cluster, parts: &mut [ShardState], start: Instant) -> Result<(), Error> {
        let (mut last_heard, mut said_queued) = (start, false);
        while parts.iter().any(|part| !part.done) {
            for part in parts.iter_mut().filter(|part| !part.done) {
                if ray.stop.load(Ordering::Relaxed) {
                    return Err(Error::new("interrupted; finished tasks are saved, and the same command resumes"));
                }
                match self.look(part)? {
                    Ok(()) => last_heard = Instant::now(),
                    Err(fault @ Fault::Refused(_)) => self.end_attempt(part, Some(fault.to_string())),
                    Err(fault) if last_heard.elapsed() > LONGEST_OUTAGE => return Err(fault.into()),
                    Err(_) => {}
                }
            }
            if self.plan.is_none() && start.elapsed() > LONG_QUEUE && !mem::replace(&mut said_queued, true) {
                let Resources { cpus, gpus } = self.reserved;
                (self.events)(Event::Warning(format!("no job has started yet; each needs {gpus} GPU and {cpus} CPUs")));
            }
            thread::sleep((start.elapsed() / 20).clamp(QUICKEST_LOOK, SLOWEST_LOOK));
        }
        Ok(())
    }

    /// Takes a shard one step on. The outer error ends the run.
    fn look(&mut self, part: &mut ShardState) -> Result<Result<(), Fault>, Error> {
        let Some(id) = part.id.clone() else { return self.submit(part) };
        // The log is read after the status, so that an ended job's is whole.
        let seen = self.client.status(&id).and_then(|status| match status {
            Status::Pending | Status::Unplaced => Ok((status, String::new())),
            _ => Ok((status, self.client.log(&id)?)),
        });
        let (status, log) = match seen {
            Ok(seen) => seen,
            Err(fault) => return Ok(Err(fault)),
        };
        if let Status::Unplaced = status {
            (part.id, part.attempts, part.unplaced) = (None, part.attempts - 1, part.unplaced + 1);
            let (Resources { cpus, gpus }, shard) = (self.reserved, format!("shard {}/{}", part.index, self.count));
            (self.events)(Event::Warning(format!(
                "{shard} still waits for {gpus} GPU and {cpus} CPUs, and is queued again"
            )));
            return Ok(Ok(()));
        }
        let unread = log.get(part.read_bytes..).unwrap_or_default();
        for line in unread.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            part.read_bytes += line.len();
            if let Some(message) = line.split_once(MARK).and_then(|(_, json)| serde_json::from_str(json).ok()) {
                self.take(part, message)?;
            }
        }
        if let Status::Ended(word) = status {
            let words = log.lines().last().filter(|line| !line.contains(MARK)).map(last_line);
            let why = words.map_or(word.clone(), |words| format!("{word} ({words})"));
            part.id = None;
            self.end_attempt(part, (!part.ended).then_some(why));
        }
        Ok(Ok(()))
    }

    fn submit(&mut self, part: &mut ShardState) -> Result<Result<(), Fault>, Error> {
        let order = Order {
            version: VERSION.into(),
            arguments: self.arguments.into(),
            shard: [part.index, self.count],
            cpus: self.reserved.cpus,
            vae_tokens: self.job.vae_tokens,
            model: None,
        };
        let parcel = parcel::pack(self.job, order)?;
        *part = ShardState {
            index: part.index,
            attempts: part.attempts + 1,
            unplaced: part.unplaced,
            ..ShardState::default()
        };
        // The name is known beforehand, so a job whose answer is lost can still be found or stopped.
        let id = part.id.insert(format!("{}-{}-{}", self.name, part.index, part.attempts + part.unplaced));
        Ok(self.client.submit(id, &parcel, self.reserved))
    }

    fn end_attempt(&self, part: &mut ShardState, failure: Option<String>) {
        if let Some(id) = part.id.take() {
            self.client.stop(&id).ok(); // Ray has most likely never heard of it.
        }
        part.failure = part.failure.take().or(failure);
        part.done = part.failure.is_none() || part.attempts >= ATTEMPTS;
        if let Some(failure) = part.failure.as_ref().filter(|_| !part.done) {
            let shard = format!("shard {}/{}", part.index, self.count);
            (self.events)(Event::Warning(format!("{shard} failed and is tried again: {failure}")));
        }
    }

    fn take(&mut self, part: &mut ShardState, message: Message) -> Result<(), Error> {
        let events = self.events;
        match message {
            Message::Started { plan, expected_s } => match &self.plan {
                None => events(Event::started(self.plan.insert(plan), expected_s)),
                Some(first) => {
                    if let Some((first, own)) = first.tasks.iter().zip(&plan.tasks).find(|(a, b)| a.file != b.file) {
                        let [first, own] = [first, own].map(|task| task.file.display());
                        let what = format!("one would write {first} and another {own}");
                        return Err(Error::new(format!("the nodes differ: {what}; tune on nodes of one kind")));
                    }
                }
            },
            Message::Progress { task, phase, done } if !self.is_finished(&task) => {
                events(Event::progress(&task, phase, done));
            }
            Message::Progress { .. } => {}
            Message::Warning(warning) => events(Event::Warning(format!("shard {}: {warning}", part.index))),
            Message::Finished { report, .. } if self.is_finished(&report.task) => {}
            Message::Finished { report, saved } => {
                saved.iter().try_for_each(|saved| parcel::deliver(&self.job.save_dir, &report.task.file, saved))?;
                let failure = report.failures.first().map(|failure| format!("{}: {failure}", report.task));
                if failure.is_none() || part.attempts >= ATTEMPTS {
                    events(Event::Finished(&report));
                }
                part.failure = part.failure.take().or(failure);
                self.reports.retain(|earlier| earlier.task != report.task);
                self.reports.push(report);
            }
            Message::Ended(theirs) => {
                self.timeline.include(&theirs);
                part.ended = true;
            }
            Message::Refused { reason, usage: true } => return Err(Error::usage(reason)),
            Message::Refused { reason, .. } => part.failure = Some(reason),
        }
        Ok(())
    }

    fn is_finished(&self, task: &Task) -> bool {
        self.reports.iter().any(|report| report.task == *task && report.failures.is_empty())
    }

    fn report(mut self, parts: &[ShardState]) -> Result<Report, Error> {
        let failed = parts.iter().find_map(|part| Some((part.index, part.failure.as_ref()?)));
        let why = failed.map_or("no shard reported it".into(), |(index, failure)| {
            format!("shard {index}/{} failed {ATTEMPTS} times on Ray: {failure}", self.count)
        });
        let plan = self.plan.ok_or_else(|| Error::new(&why))?;
        let report = |task: &Task| match self.reports.iter().position(|report| report.task == *task) {
            Some(place) => self.reports.swap_remove(place),
            None => {
                let mut lost = TaskReport::new(task);
                lost.failures.push(why.clone());
                lost
            }
        };
        let tasks = plan.tasks.iter().map(report).collect();
        Ok(Report::new(plan, tasks, self.timeline))
    }
}
