//! The nodes as sysfs lists them.

use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The processors of one node that this process may use.
pub(crate) struct Node(CpuSet);

/// Gives a thread its earlier affinity back.
pub(crate) struct Stay(Option<CpuSet>);

impl Node {
    /// Moves the calling thread here. If the system refuses, it only runs further from its memory.
    pub(crate) fn enter(&self) -> Stay {
        Stay(sched_getaffinity(None).ok().filter(|_| sched_setaffinity(None, &self.0).is_ok()))
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        if let Some(before) = &self.0 {
            let _ = sched_setaffinity(None, before);
        }
    }
}

/// At most `most` nodes, or none if there is nothing to spread over.
pub(crate) fn find(most: usize) -> Vec<Node> {
    find_under(Path::new("/sys/devices/system/node"), most)
}

fn find_under(root: &Path, most: usize) -> Vec<Node> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut folders: Vec<_> = root.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    folders.sort();
    let nodes = folders.iter().filter_map(|folder| {
        let mut set = CpuSet::new();
        let usable = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        usable.filter(|cpu| folder.join(format!("cpu{cpu}")).exists()).for_each(|cpu| set.set(cpu));
        (set.count() > 0).then_some(Node(set))
    });
    Some(nodes.take(most).collect::<Vec<_>>()).filter(|nodes| nodes.len() > 1).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::crew::Crew;
    use crate::{Batch, Expert, Layer, Options, Pool, Quant, Shape};

    fn allowed() -> Vec<usize> {
        let set = sched_getaffinity(None).unwrap();
        (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
    }

    /// Two nodes, of the first and of the last processor, and one with memory alone.
    fn pretend() -> (Vec<Node>, [usize; 2]) {
        let (root, cpus) = (tempfile::tempdir().unwrap(), [allowed()[0], *allowed().last().unwrap()]);
        for name in [format!("node0/cpu{}", cpus[0]), format!("node1/cpu{}", cpus[1]), "node2/memory0".into()] {
            std::fs::create_dir_all(root.path().join(name)).unwrap();
        }
        assert!(find_under(root.path(), 1).is_empty() && find_under(&root.path().join("node0"), 8).is_empty());
        (find_under(root.path(), 8), cpus)
    }

    #[test]
    fn each_share_is_first_written_on_its_node_and_the_caller_is_freed() {
        let ((nodes, [first, second]), before, seen) = (pretend(), allowed(), Mutex::new(Vec::new()));
        let mut crew = Crew::new(4, nodes).unwrap();
        crew.run_shares(&|share, shares| seen.lock().unwrap().push((share, shares, allowed())));
        let mut seen = seen.into_inner().unwrap();
        seen.sort();
        assert_eq!(seen, [(0, 4, vec![first]), (1, 4, vec![first]), (2, 4, vec![second]), (3, 4, vec![second])]);
        assert_eq!(allowed(), before);
    }

    #[test]
    fn nodes_change_no_result() {
        for (hidden, intermediate) in [(20, 9), (200, 270)] {
            let shape = Shape::new(3, hidden, intermediate, 2).unwrap();
            let values: Vec<_> = (0..hidden * intermediate + 9).map(|at| (at as f32).sin()).collect();
            let run = |pool: Pool| {
                let mut layer = Layer::new(shape, Quant::INT4, &pool, &Options::default()).unwrap();
                for index in 0..3 {
                    let [gate, up, down] = [0, 1, 2].map(|at| &values[3 * index + at..][..hidden * intermediate]);
                    layer.load_expert(index, &Expert::of(gate, up, down)).unwrap();
                }
                let mut output = vec![f32::NAN; 3 * hidden];
                let batch = Batch::of(&values[..3 * hidden], &[0, 1, 2, 0, 1, 2], &[0.5; 6]);
                layer.forward_into(&batch, &mut output).unwrap();
                output
            };
            let want = run(Pool::new(1).unwrap());
            assert_eq!(run(Pool::of(3, || Crew::new(3, pretend().0)).unwrap()), want);
            assert_eq!(run(Pool::across_nodes(2).unwrap()), want);
        }
    }
}
