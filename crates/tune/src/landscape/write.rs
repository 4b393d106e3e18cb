//! Writing a landscape's CSV.

use super::{BUILD_COLUMNS, Landscape, Row};

impl Landscape {
    /// The landscape as a CSV file, which [`parse`](Self::parse) reads.
    pub fn to_csv(&self) -> String {
        let mut header = self.columns.clone();
        header.extend(["status"].into_iter().chain(BUILD_COLUMNS).chain(["default_for"]).map(str::to_owned));
        for prefix in ["quick", "final"] {
            header.extend(self.batch_sizes.iter().map(|batch_size| format!("{prefix}_{batch_size}")));
        }
        let mut writer = csv::Writer::from_writer(Vec::new());
        for record in [header].into_iter().chain(self.rows.iter().map(cells)) {
            writer.write_record(record).expect("the rows are as wide as the header");
        }
        String::from_utf8_lossy(&writer.into_inner().expect("a vector accepts any write")).into_owned()
    }
}

fn cells(row: &Row) -> Vec<String> {
    let mut cells: Vec<String> = row.config.iter().map(u32::to_string).collect();
    cells.push(row.status.clone());
    cells.extend(row.build.map_or_else(Default::default, |build| {
        let [shared, registers, local] =
            [build.shared_bytes, build.registers, build.local_bytes].map(|n| n.to_string());
        [format!("{:.2}", build.compile_s), shared, registers, local]
    }));
    cells.push(row.default_for.iter().map(u32::to_string).collect::<Vec<_>>().join(" "));
    cells.extend(row.quick_us.iter().chain(&row.final_us).map(|us| us.map(|us| us.to_string()).unwrap_or_default()));
    cells
}
