//! `--baseline`: compares the rows of a sweep with those of an earlier JSON report.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{SCHEMA, plain};
use crate::config::decode_text;
use crate::host::size::{MIB, show};
use crate::trial::{Kind, Status};

/// Reading stops here, so that a wrong file cannot fill the memory. No report is nearly as large.
const MAX_FILE_BYTES: u64 = 256 * MIB;

pub(crate) struct Baseline {
    file: String,
    tolerance_percent: f64,
    /// Whether the present sweep is a search, whose largest batch always only just fits.
    is_search: bool,
    report: SavedReport,
}

/// The fields of a JSON report that a comparison needs. Both the earlier report and the present one are read as this.
#[derive(Deserialize)]
struct SavedReport {
    schema: u32,
    #[serde(rename = "card")]
    gpu: Option<Gpu>,
    limit_bytes: Option<u64>,
    trials: Vec<Row>,
}

#[derive(Clone, Deserialize)]
struct Gpu {
    name: String,
}

#[derive(Deserialize)]
struct Row {
    batch: usize,
    status: Status,
    source: Option<String>,
    allocated_bytes: Option<u64>,
    reserved_bytes: Option<u64>,
    /// A report of an earlier release lacks this.
    needed_bytes: Option<u64>,
    /// A report of an earlier release lacks these too, as does one whose run was not rehearsed.
    #[serde(default)]
    activities: Vec<SavedActivity>,
    variant: Option<Map<String, Value>>,
    /// A row has these two only in a report on several GPUs.
    #[serde(rename = "card")]
    gpu: Option<Gpu>,
    limit_bytes: Option<u64>,
}

#[derive(Deserialize)]
struct SavedActivity {
    name: String,
    allocated_bytes: u64,
}

pub(crate) struct Comparison<'a> {
    baseline: &'a Baseline,
    rows: Vec<ComparedRow>,
}

#[derive(Serialize)]
struct ComparedRow {
    batch: usize,
    variant: Map<String, Value>,
    #[serde(rename = "card")]
    gpu: Option<String>,
    status: Status,
    baseline_bytes: Option<u64>,
    /// `None` if the row failed before its peak.
    bytes: Option<u64>,
    /// Whether the row fails the check: it has grown by more than the tolerance, or has failed and has no figure.
    has_grown: bool,
}

impl Baseline {
    pub fn read(path: &Path, tolerance_percent: f64, is_search: bool) -> Result<Self, String> {
        let file = path.display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|opened| opened.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
            .map_err(|error| format!("--baseline: cannot read {file}: {error}"))?;
        let not_a_report = |problem: String| {
            format!("--baseline: {file} is not a sweep's JSON report ({problem}); write one with --output FILE.json")
        };
        let text = decode_text(&bytes).map_err(|_| not_a_report("it is not text".into()))?;
        let report: SavedReport = serde_json::from_str(&text).map_err(|error| not_a_report(error.to_string()))?;
        if report.schema != SCHEMA {
            return Err(not_a_report(format!("its schema is {}, not {SCHEMA}", report.schema)));
        }
        Ok(Self { file, tolerance_percent, is_search, report })
    }

    /// Refuses a list of batch sizes of which none can match, so that no trial is run in vain.
    pub fn check_has_any(&self, batches: &[usize]) -> Result<(), String> {
        if self.passes().any(|row| batches.contains(&row.batch)) { Ok(()) } else { Err(self.no_match()) }
    }

    /// `json` is the present sweep's report.
    pub fn compare(&self, json: &Value) -> Comparison<'_> {
        let present = SavedReport::deserialize(json).expect("sweep's own report has these fields");
        let has_several_gpus = present.trials.iter().chain(&self.report.trials).any(|row| row.gpu.is_some());
        let mut unmatched: Vec<_> = self.passes().collect();
        let mut rows = Vec::new();
        for row in &present.trials {
            let gpu = present.gpu_of(row).filter(|_| has_several_gpus);
            let is_match = |earlier: &&Row| {
                let is_same_gpu = !has_several_gpus || self.report.gpu_of(earlier) == gpu;
                earlier.batch == row.batch && earlier.variant() == row.variant() && is_same_gpu
            };
            // `--confirm` runs a batch twice. The first run matches the first, and the second the second.
            let Some(index) = unmatched.iter().position(is_match) else { continue };
            let limit_bytes = row.limit_bytes.or(present.limit_bytes);
            let compared = self.compare_rows(unmatched.remove(index), row, limit_bytes);
            rows.extend(compared.map(|compared| ComparedRow { gpu: gpu.map(Into::into), ..compared }));
        }
        Comparison { baseline: self, rows }
    }

    /// `None` if nothing shows whether the row has got worse.
    fn compare_rows(&self, earlier: &Row, row: &Row, limit_bytes: Option<u64>) -> Option<ComparedRow> {
        let exceeds = |earlier_bytes: u64, bytes: u64| {
            (bytes as f64 - earlier_bytes as f64) * 100.0 > earlier_bytes as f64 * self.tolerance_percent
        };
        // A command that is watched from outside has only resident memory.
        let (baseline_bytes, bytes) = match (earlier.allocated_bytes, row.allocated_bytes) {
            (None, None) => (earlier.reserved_bytes, row.reserved_bytes),
            allocated => allocated,
        };
        let is_estimated_oom = row.status == Status::Oom && row.source.as_deref() == Some("estimated");
        let bytes = bytes.filter(|_| row.status == Status::Ok || is_estimated_oom);
        // A row without activities has seen only the first steps.
        let training = row.activities.iter().find(|it| it.name == Kind::Training.to_string());
        let training_bytes = training.filter(|_| earlier.activities.is_empty() && row.allocated_bytes.is_some());
        let bytes = training_bytes.map(|activity| activity.allocated_bytes).or(bytes);
        // A row that had only just fitted can run out of memory without growing by more than the tolerance. A search
        // always has such a row, and its smaller ones show the growth.
        let had_only_just_fitted = earlier
            .needed_bytes
            .or(earlier.reserved_bytes)
            .zip(limit_bytes)
            .is_some_and(|(bytes, limit)| !exceeds(bytes, limit));
        let has_grown = match (bytes, row.status) {
            (Some(bytes), _) => exceeds(baseline_bytes?, bytes),
            (None, Status::Ok) => return None,
            (None, Status::Oom) if self.is_search && had_only_just_fitted => return None,
            (None, _) => true,
        };
        let Row { batch, status, .. } = *row;
        Some(ComparedRow { batch, variant: row.variant(), gpu: None, status, baseline_bytes, bytes, has_grown })
    }

    fn passes(&self) -> impl Iterator<Item = &Row> {
        self.report.trials.iter().filter(|row| row.status == Status::Ok)
    }

    fn no_match(&self) -> String {
        let advice = match self.passes().next() {
            Some(row) => {
                format!("repeat the flags that made it, and name a size of it, as in --batch-sizes {}", row.batch)
            }
            None => "it has no row that passed".into(),
        };
        format!("--baseline: no row has the batch, the variant and the GPU of a row in {}; {advice}", self.file)
    }
}

impl SavedReport {
    fn gpu_of<'a>(&'a self, row: &'a Row) -> Option<&'a str> {
        row.gpu.as_ref().or(self.gpu.as_ref()).map(|gpu| gpu.name.as_str())
    }
}

impl Row {
    fn variant(&self) -> Map<String, Value> {
        self.variant.clone().unwrap_or_default()
    }
}

impl Comparison<'_> {
    pub fn has_grown(&self) -> bool {
        self.rows.iter().any(|row| row.has_grown)
    }

    /// Fails if no row could be compared.
    pub fn check_any_matched(&self) -> Result<(), String> {
        if self.rows.is_empty() { Err(self.baseline.no_match()) } else { Ok(()) }
    }

    pub fn json(&self) -> Value {
        json!({"file": self.baseline.file, "tolerance_percent": self.baseline.tolerance_percent, "rows": self.rows})
    }

    /// The verdict, and then a line for each row that has grown. There is none if no row could be compared.
    pub fn sentences(&self) -> Vec<String> {
        let Baseline { file, tolerance_percent, .. } = self.baseline;
        let grown: Vec<_> = self.rows.iter().filter(|row| row.has_grown).map(ComparedRow::sentence).collect();
        let compared = format!("{} row{}", self.rows.len(), if self.rows.len() == 1 { "" } else { "s" });
        let verdict = match grown.len() {
            _ if self.rows.is_empty() => return Vec::new(),
            0 => format!("Memory is at most {tolerance_percent}% above {file}, in {compared} compared."),
            count if self.rows.iter().any(|row| row.bytes.is_none()) => {
                format!("The result is worse than in {file}, in {count} of {compared}:")
            }
            count => format!("Memory is more than {tolerance_percent}% above {file}, in {count} of {compared}:"),
        };
        [verdict].into_iter().chain(grown).collect()
    }
}

impl ComparedRow {
    fn sentence(&self) -> String {
        let assignments = self.variant.iter().map(|(key, value)| format!("{key}={}", plain(value)));
        let name: Vec<_> =
            self.gpu.iter().cloned().chain(assignments).chain([format!("batch {}", self.batch)]).collect();
        let change = match self.baseline_bytes.zip(self.bytes) {
            Some((before, now)) => {
                let percent = 100.0 * (now - before) as f64 / before.max(1) as f64;
                format!("grew from {} to {} (+{percent:.1}%)", show(before), show(now))
            }
            None if self.status == Status::Oom => "passed then, and now runs out of memory".into(),
            None => format!("passed then, and now gives {}", self.status.label()),
        };
        format!("{} {change}.", name.join(" "))
    }
}
