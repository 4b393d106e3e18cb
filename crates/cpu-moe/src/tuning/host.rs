//! How much memory and cache this machine has, where Linux says so.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// Assumed where the system does not say: that of a large server processor.
const UNKNOWN_CACHE_BYTES: u64 = 128 << 20;

/// All the third-level caches together.
pub(super) fn last_cache_bytes() -> u64 {
    let cache_of = |cpu: fs::DirEntry| {
        let read = |name| fs::read_to_string(cpu.path().join("cache/index3").join(name)).ok();
        Some((read("shared_cpu_list")?, read("size")?.trim().strip_suffix('K')?.parse::<u64>().ok()? << 10))
    };
    let cpus = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    let caches: BTreeMap<_, _> = cpus.filter_map(cache_of).collect();
    Some(caches.values().sum()).filter(|&bytes| bytes > 0).unwrap_or(UNKNOWN_CACHE_BYTES)
}

/// The least of what the machine, the process's cgroup and that cgroup's ancestors have left.
pub(super) fn available_memory() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let machine = number(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let left = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, limit, used, droppable) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "),
            "memory" => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file ")
            }
            _ => return None,
        };
        let left_in = |group: &Path| {
            let read = |name, key| number(&root.join(mount).join(group).join(name), key);
            let held = read(used, "").unwrap_or(0).saturating_sub(read("memory.stat", droppable).unwrap_or(0));
            Some(read(limit, "")?.saturating_sub(held))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(left_in).min()
    });
    left.chain(machine).min()
}

/// The number after `key` on the first line that starts with it.
fn number(file: &Path, key: &str) -> Option<u64> {
    fs::read_to_string(file)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(key))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_tightest_limit_counts() {
        let machine = ("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 8 kB\n");
        assert_eq!(available(&[]), None);
        assert_eq!(available(&[machine]), Some(8192));
        let second_version = [
            machine,
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "3000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 1000\n"),
        ];
        assert_eq!(available(&second_version), Some(3000));
        let first_version = [
            machine,
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"),
        ];
        assert_eq!(available(&first_version), Some(700));
    }
}
