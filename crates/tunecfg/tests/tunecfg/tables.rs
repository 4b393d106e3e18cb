use std::collections::BTreeMap;

use proptest::prelude::*;
use tiletune_tunecfg::{ConfigFile, Format, Table};

use crate::{seeded, tile};

/// Small keys make ties and repeats common; the large ones test for overflow.
fn key() -> impl Strategy<Value = u32> {
    prop_oneof![9 => 0..40u32, 1 => u32::MAX - 4..=u32::MAX]
}

fn rows() -> impl Strategy<Value = Vec<(u32, u32)>> {
    prop::collection::vec((key(), any::<u32>()), 0..12)
}

/// The engines' `configs[min(configs, key=lambda x: abs(x - m))]`.
fn engine_lookup(rows: &[(u32, u32)], m: u32) -> Option<(u32, u32)> {
    let key = rows.iter().map(|row| row.0).min_by_key(|key| key.abs_diff(m))?;
    rows.iter().copied().rfind(|row| row.0 == key)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn lookup_in_a_file_agrees_with_the_engines(rows in rows()) {
        let members: Vec<_> = rows.iter().map(|&(key, size)| format!("\"{key}\": {}", tile(size))).collect();
        let file = ConfigFile::parse(format!("{{{}}}", members.join(","))).unwrap();
        let table = file.table(None).unwrap();
        let typed = table.to_typed::<BTreeMap<String, u32>>().unwrap();
        let collected: Table<u32> = rows.iter().copied().collect();
        for m in (0..45).chain(u32::MAX - 6..=u32::MAX) {
            let expected = engine_lookup(&rows, m);
            prop_assert_eq!(table.lookup(m).cloned(), expected.map(|row| tile(row.1)));
            prop_assert_eq!(typed.nearest(m).map(|(key, config)| (key, config["BLOCK_SIZE_M"])), expected);
            prop_assert_eq!(collected.lookup(m).copied(), expected.map(|row| row.1));
        }
    }

    #[test]
    fn merge_prefers_entries_then_the_old_then_fillers(old in rows(), entries in rows(), fillers in rows()) {
        let mut table: Table<u32> = old.iter().copied().collect();
        table.merge(entries.clone(), fillers.clone());
        let expected: BTreeMap<_, _> = fillers.into_iter().rev().chain(old).chain(entries).collect();
        prop_assert!(table.is_ascending());
        prop_assert!(table.iter().map(|(key, &size)| (key, size)).eq(expected));
    }

    #[test]
    fn a_merged_file_reads_back_the_same(rows in rows(), native: bool) {
        let mut file = ConfigFile::new(if native { Format::Native } else { Format::Flat });
        file.table_mut(None).unwrap().merge(rows.into_iter().map(|(key, size)| (key, tile(size))), []);
        prop_assert_eq!(ConfigFile::parse(file.to_string()).unwrap(), file);
    }
}
