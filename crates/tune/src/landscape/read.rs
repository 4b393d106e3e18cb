//! Parsing a landscape's CSV.

use std::collections::{BTreeMap, HashMap, HashSet};

use csv::{ReaderBuilder, StringRecord};

use super::cell::{self, Numbers};
use super::{BUILD_COLUMNS, Landscape, MAX_BYTES, Row, status};
use crate::BuildFacts;

/// Limits far above real use: the largest real file has 48 columns and 20,000 rows.
const MAX_COLUMNS: usize = 1024;
const MAX_ROWS: usize = 1_000_000;
/// Bounds the memory that short rows under a wide header can take.
const MAX_CELLS: usize = 16_000_000;
/// The header may follow a title or a spreadsheet's `sep=` line, within this many lines of text.
const HEADER_WITHIN: usize = 20;
const SEPARATORS: [u8; 4] = *b",;\t|";

/// The line at fault, if one is, and what is wrong.
type Fault = (Option<u64>, String);

pub(super) fn parse(bytes: &[u8]) -> Result<Landscape, Fault> {
    if bytes.len() as u64 > MAX_BYTES {
        return Err((None, format!("the file is larger than {} MiB", MAX_BYTES >> 20)));
    }
    let text = cell::decode(bytes);
    let table = Table::find(&text).ok_or((None, "no header with a `status` column was found".to_owned()))?;
    let mut records = table.records();
    let (line, header) = records.next().ok_or((None, "the header is empty".to_owned()))??;
    let layout = Layout::new(&header).map_err(|message| (Some(line), message))?;

    let mut all = table.records().flatten().take(MAX_ROWS);
    let decimal_comma = all.any(|(_, record)| layout.numeric_cells(&record).any(cell::proves_decimal_comma));
    let numbers = Numbers { decimal_comma };

    let mut rows: Vec<Row> = Vec::new();
    let mut seen: HashMap<Vec<u32>, (u64, usize)> = HashMap::new();
    let mut defaults: HashMap<u32, u64> = HashMap::new();
    for record in records {
        let (line, record) = record?;
        let fault = |message| (Some(line), message);
        if rows.len() >= MAX_ROWS.min(MAX_CELLS / header.len()) {
            return Err(fault(format!("there are more than {} rows", rows.len())));
        }
        if record == header {
            continue;
        }
        let row = layout.row(&record, numbers).map_err(fault)?;
        match seen.get(&row.config) {
            Some(&(_, index)) if rows[index] == row => continue,
            Some((earlier, _)) => {
                return Err(fault(format!("this config is on line {earlier} too, with other results")));
            }
            None => seen.insert(row.config.clone(), (line, rows.len())),
        };
        for &batch_size in &row.default_for {
            if let Some(earlier) = defaults.insert(batch_size, line).filter(|&earlier| earlier != line) {
                return Err(fault(format!("line {earlier} is the default for batch size {batch_size} too")));
            }
        }
        rows.push(row);
    }
    if rows.is_empty() {
        return Err((None, "there are no configs below the header".to_owned()));
    }
    // The order of the rows must not change a replay.
    rows.sort_by(|a, b| a.config.cmp(&b.config));
    let columns = layout.parameters.iter().map(|&index| layout.header[index].to_owned()).collect();
    Ok(Landscape { columns, batch_sizes: layout.quick.into_keys().collect(), rows })
}

/// The text from the header on.
struct Table<'a> {
    text: &'a str,
    lines_above: u64,
    separator: u8,
}

impl<'a> Table<'a> {
    fn find(text: &'a str) -> Option<Self> {
        let starts =
            text.split_inclusive('\n').scan(0, |end, line| Some((std::mem::replace(end, *end + line.len()), line)));
        let candidates = starts.zip(0..).filter(|((_, line), _)| line.contains(char::is_alphanumeric));
        candidates.take(HEADER_WITHIN).find_map(|((start, line), lines_above)| {
            let is_status = |heading: &str| cell::keyword(heading.trim().trim_matches('"')) == "status";
            let separator =
                SEPARATORS.into_iter().find(|&separator| line.split(char::from(separator)).any(is_status))?;
            Some(Self { text: &text[start..], lines_above, separator })
        })
    }

    /// The records that are neither blank nor comments, each with its line.
    fn records(&self) -> impl Iterator<Item = Result<(u64, StringRecord), Fault>> {
        let mut builder = ReaderBuilder::new();
        let reader =
            builder.has_headers(false).flexible(true).delimiter(self.separator).from_reader(self.text.as_bytes());
        reader.into_records().filter_map(|record| {
            let mut record = match record {
                Ok(record) => record,
                Err(cause) => return Some(Err((None, cause.to_string()))),
            };
            // A record's position is where the one before it ended, which is above any empty lines.
            let line = record.position().map_or(0, |position| {
                let empty = self.text.bytes().skip(position.byte() as usize).take_while(|&byte| byte == b'\n');
                self.lines_above + position.line() + empty.count() as u64
            });
            if record.len() > MAX_COLUMNS {
                return Some(Err((Some(line), format!("there are more than {MAX_COLUMNS} columns"))));
            }
            record.trim();
            let skipped = record.iter().all(str::is_empty) || record[0].starts_with("# ");
            (!skipped).then_some(Ok((line, record)))
        })
    }
}

/// Which column holds what.
struct Layout<'a> {
    header: &'a StringRecord,
    parameters: Vec<usize>,
    status: usize,
    build: [Option<usize>; 4],
    default_for: Option<usize>,
    quick: BTreeMap<u32, usize>,
    finals: BTreeMap<u32, usize>,
}

impl<'a> Layout<'a> {
    fn new(header: &'a StringRecord) -> Result<Self, String> {
        let names: Vec<String> = header.iter().map(cell::keyword).collect();
        let mut distinct = HashSet::new();
        if let Some(twice) = names.iter().find(|name| !name.is_empty() && !distinct.insert(*name)) {
            return Err(format!("there are two columns called {twice:?}"));
        }
        let find = |wanted: &str| names.iter().position(|name| name == wanted);
        let times = |prefix: &str| {
            let mut columns = BTreeMap::new();
            for (index, name) in names.iter().enumerate() {
                let Some(suffix) = name.strip_prefix(prefix) else { continue };
                match suffix.parse::<u32>() {
                    Ok(batch_size @ 1..) if columns.insert(batch_size, index).is_none() => {}
                    _ => return Err(format!("column {name:?} does not name a batch size of its own")),
                }
            }
            Ok(columns)
        };
        let status = find("status").ok_or("there is no `status` column")?;
        let (quick, finals) = (times("quick_")?, times("final_")?);
        let (build, default_for) = (BUILD_COLUMNS.map(find), find("default_for"));
        let results: HashSet<usize> = build
            .into_iter()
            .chain([default_for])
            .flatten()
            .chain(quick.values().chain(finals.values()).copied())
            .collect();
        // Unknown columns after `status` are remarks, unless the columns have been reordered. A column with no name is
        // a spreadsheet's margin or a data frame's index.
        let reordered = status == 0 || results.iter().any(|&index| index < status);
        let is_parameter = |index: &usize| *index != status && !names[*index].is_empty() && !results.contains(index);
        let parameters: Vec<usize> = (0..if reordered { names.len() } else { status }).filter(is_parameter).collect();
        if parameters.is_empty() {
            return Err("there are no columns for the config".to_owned());
        }
        if quick.is_empty() {
            return Err("there is no `quick_M` column, such as `quick_16`".to_owned());
        }
        if let Some(batch_size) = finals.keys().find(|batch_size| !quick.contains_key(batch_size)) {
            return Err(format!("there is `final_{batch_size}` but no `quick_{batch_size}`"));
        }
        Ok(Self { header, parameters, status, build, default_for, quick, finals })
    }

    fn numeric_cells<'r>(&self, record: &'r StringRecord) -> impl Iterator<Item = &'r str> {
        let columns = self.quick.values().chain(self.finals.values()).chain(self.build.iter().flatten());
        columns.filter_map(|&index| record.get(index))
    }

    fn row(&self, record: &StringRecord, numbers: Numbers) -> Result<Row, String> {
        if record.iter().skip(self.header.len()).any(|cell| !cell.is_empty()) {
            return Err(format!("the row has {} cells, and the header {}", record.len(), self.header.len()));
        }
        // Some spreadsheets leave off a row's last cells when they are empty.
        let text = |index: usize| record.get(index).unwrap_or_default();
        let bad = |index: usize, expected: &str| {
            let shown: String = text(index).chars().take(40).collect();
            format!("{} is {shown:?}, which is not {expected}", self.header[index].escape_debug())
        };
        let filled = |column: Option<usize>| column.filter(|&index| !cell::is_blank(text(index)));
        let time = |column: Option<&usize>| {
            let parse = |index| {
                numbers.real(text(index)).filter(|&us| us > 0.0).ok_or_else(|| bad(index, "a time such as 1234.5"))
            };
            filled(column.copied()).map(parse).transpose()
        };

        let config = self
            .parameters
            .iter()
            .map(|&index| numbers.parameter(text(index)).ok_or_else(|| bad(index, "a whole number")));
        let config = config.collect::<Result<_, _>>()?;
        let status = cell::keyword(text(self.status));
        if !status::ATTEMPTED.contains(&status.as_str()) && !status.starts_with(status::SKIPPED) {
            return Err(bad(self.status, &format!("one of {} or skipped_...", status::ATTEMPTED.join(", "))));
        }

        let [seconds, counts @ ..] = self.build.map(filled);
        let compile_s =
            seconds.map(|index| numbers.real(text(index)).ok_or_else(|| bad(index, "a number"))).transpose()?;
        let [shared_bytes, registers, local_bytes] = counts.map(|column| {
            column.map_or(Ok(0), |index| numbers.whole(text(index)).ok_or_else(|| bad(index, "a whole number")))
        });
        let (shared_bytes, registers, local_bytes) = (shared_bytes?, registers?, local_bytes?);

        let default_for = filled(self.default_for).map_or(Ok(Vec::new()), |index| {
            let words = text(index).split(|c: char| c.is_whitespace() || c == ';').filter(|word| !word.is_empty());
            words
                .map(|word| numbers.whole(word).ok_or_else(|| bad(index, "a list of batch sizes such as 1 2 4")))
                .collect()
        })?;
        Ok(Row {
            config,
            status,
            build: compile_s.map(|compile_s| BuildFacts { compile_s, shared_bytes, registers, local_bytes }),
            default_for,
            quick_us: self.quick.values().map(|index| time(Some(index))).collect::<Result<_, _>>()?,
            final_us: self
                .quick
                .keys()
                .map(|batch_size| time(self.finals.get(batch_size)))
                .collect::<Result<_, _>>()?,
        })
    }
}
