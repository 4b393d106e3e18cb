use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use tiletune_tunecfg::{ConfigFile, Error, Format};

use crate::tile;

fn set(path: &Path, batch_sizes: impl IntoIterator<Item = u32>) -> Result<(), Error> {
    ConfigFile::update(path, Format::Flat, |file| {
        file.table_mut(None)?.merge(batch_sizes.into_iter().map(|m| (m, tile(m))), []);
        Ok(())
    })
}

fn batch_sizes(path: &Path) -> Vec<u32> {
    ConfigFile::read(path).unwrap().table(None).unwrap().batch_sizes().to_vec()
}

fn files_in(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// This test binary again, running only `test`, with `job` for it to find in the environment.
fn child(shell_setup: &str, test: &str, path: &Path, job: u32) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{shell_setup} exec \"$0\" --exact update::{test}")]).arg(env::current_exe().unwrap());
    command.env("WRITER_PATH", path).env("WRITER_JOB", job.to_string()).stdout(Stdio::null());
    command
}

fn job() -> Option<(std::path::PathBuf, u32)> {
    Some((env::var_os("WRITER_PATH")?.into(), env::var("WRITER_JOB").ok()?.parse().ok()?))
}

#[test]
#[cfg(unix)]
fn processes_and_threads_keep_each_others_entries() {
    if let Some((path, job)) = job() {
        let write = |first: u32| (first..first + 5).for_each(|m| set(&path, [m]).unwrap());
        return thread::scope(|scope| {
            scope.spawn(|| write(job * 10));
            write(job * 10 + 5);
        });
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/table.json");
    let start = |job| child("", "processes_and_threads_keep_each_others_entries", &path, job).spawn().unwrap();
    for mut writer in [0, 1, 2, 3].map(start) {
        assert!(writer.wait().unwrap().success());
    }
    assert_eq!(batch_sizes(&path), Vec::from_iter(0..40));
    assert_eq!(files_in(path.parent().unwrap()), 1);
}

/// A limit on file size stands in for a full disk when its signal is ignored, and kills the writer mid-write when not.
#[test]
#[cfg(unix)]
fn a_failed_or_killed_write_leaves_the_old_file_whole() {
    const TEST: &str = "a_failed_or_killed_write_leaves_the_old_file_whole";
    if let Some((path, entries)) = job() {
        return assert!(set(&path, 0..entries).unwrap_err().to_string().starts_with("cannot write"));
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.json");
    set(&path, [1]).unwrap();

    assert!(child("trap '' XFSZ; ulimit -f 1;", TEST, &path, 1000).status().unwrap().success());
    assert_eq!((batch_sizes(&path), files_in(folder.path())), (vec![1], 1));

    for _ in 0..2 {
        child("ulimit -c 0; ulimit -f 1;", TEST, &path, 1000).status().unwrap();
        assert_eq!(batch_sizes(&path), [1]);
        assert!(files_in(folder.path()) <= 3);
    }
    set(&path, [2]).unwrap();
    assert_eq!((batch_sizes(&path), files_in(folder.path())), (vec![1, 2], 1));
}

#[test]
fn a_file_that_cannot_be_merged_into_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.json");
    for (text, place) in [("{\n\"1\": {},\n\"2\" {}}", "table.json, line 3"), ("{\"8_8\": {}}", "a MoT file")] {
        fs::write(&path, text).unwrap();
        let error = set(&path, [1]).unwrap_err().to_string();
        assert!(error.contains(place), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn nothing_is_written_for_a_failed_change_or_for_none() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.json");
    set(&path, []).unwrap();
    let failed = ConfigFile::update(&path, Format::Flat, |file| {
        file.table_mut(None)?.merge([(1, tile(1))], []);
        Err::<(), Box<dyn std::error::Error>>("changed my mind".into())
    });
    assert!(failed.is_err());
    assert_eq!(files_in(folder.path()), 0);
}

#[test]
fn saving_mends_a_file_that_an_engine_could_not_load() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.json");
    fs::write(&path, "\u{feff}{\"1\": {\"BLOCK_SIZE_M\": 1}}").unwrap();
    set(&path, [1]).unwrap();
    assert_eq!(ConfigFile::read(&path).unwrap().quirks(), []);
}

#[test]
#[cfg(unix)]
fn permissions_follow_the_umask_then_the_old_file() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let (path, ordinary) = (folder.path().join("table.json"), folder.path().join("ordinary"));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    fs::write(&ordinary, "").unwrap();
    set(&path, [1]).unwrap();
    assert_eq!(mode(&path), mode(&ordinary));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o660)).unwrap();
    set(&path, [2]).unwrap();
    assert_eq!(mode(&path), 0o660);
}
