//! One row for each trial, for a spreadsheet. Each row repeats the device and the scope, as it may be pasted alone.

use serde_json::{Value, json};

use super::{Grid, Report, Sweep};
use crate::trial::Trial;
use crate::trial::console::printable;

const FORMULA_SIGNS: [char; 4] = ['=', '+', '-', '@'];

type Column = (&'static str, fn(&Report, &Sweep, &Trial) -> Value);

const COLUMNS: &[Column] = &[
    ("batch", |_, _, trial| json!(trial.batch)),
    ("status", |_, _, trial| json!(trial.status)),
    ("source", |_, _, trial| json!(trial.source)),
    ("allocated_bytes", |_, _, trial| json!(trial.allocated_bytes)),
    ("reserved_bytes", |_, _, trial| json!(trial.reserved_bytes)),
    ("context_bytes", |_, _, trial| json!(trial.context_bytes)),
    ("step_seconds", |_, _, trial| json!(trial.step_seconds)),
    ("first_step_seconds", |_, _, trial| json!(trial.first_step_seconds)),
    ("images_per_second", |_, _, trial| json!(trial.images_per_second())),
    ("loss", |_, _, trial| json!(trial.last_loss())),
    ("message", |_, _, trial| json!(trial.cause())),
    ("max_batch", |_, sweep, _| json!(sweep.max_batch())),
    ("recommended_batch", |_, sweep, _| json!(sweep.recommended_batch())),
    ("accumulation_steps", |_, sweep, _| json!(sweep.accumulation_steps())),
    ("device", |report, _, _| json!(report.placement.device.name)),
    ("cap_bytes", |report, _, _| json!(report.placement.cap_bytes())),
    ("framework", |_, sweep, _| json!(sweep.run_info.framework)),
    ("precision", |_, sweep, _| json!(sweep.run_info.precision)),
    ("image_height", |_, sweep, _| json!(sweep.run_info.image_size.map(|[height, _]| height))),
    ("image_width", |_, sweep, _| json!(sweep.run_info.image_size.map(|[_, width]| width))),
    ("parameters", |_, sweep, _| json!(sweep.run_info.parameters)),
    ("scope", |_, sweep, _| json!(sweep.run_info.scope)),
];

const SCRIPT_COLUMNS: &[Column] = &[
    ("steps", |_, _, trial| json!(trial.script().steps)),
    ("ranks", |_, _, trial| json!(trial.script().ranks)),
    ("log", |_, _, trial| json!(trial.script().log)),
    ("host_bytes", |_, _, trial| json!(trial.host_bytes)),
    ("delivered_batch", |_, _, trial| json!(trial.script().delivered_batch)),
];

const MAXIMIZE_COLUMNS: &[Column] = &[
    ("max_value", |_, sweep, _| json!(sweep.largest_size())),
    ("recommended_value", |_, sweep, _| json!(sweep.recommended_size())),
];

/// These come after all others, so that no column of an earlier release moves.
const LAST_COLUMNS: &[Column] = &[("needed_bytes", |_, _, trial| json!(trial.needed_bytes))];

pub(super) fn of_sweep(report: &Report) -> Grid {
    let script_columns = if report.run_info().command.is_some() { SCRIPT_COLUMNS } else { &[] };
    let maximize_columns = if report.is_maximized() { MAXIMIZE_COLUMNS } else { &[] };
    let columns = [COLUMNS, script_columns, maximize_columns, LAST_COLUMNS].concat();
    let keys = [report.varied_keys(), Vec::from_iter(report.sweeps[0].maximized_key.clone())].concat();
    let header: Vec<_> = keys.iter().map(String::as_str).chain(columns.iter().map(|(name, _)| *name)).collect();
    let rows = report.rows().map(|(sweep, trial)| {
        let values = columns.iter().map(|(_, value)| value(report, sweep, trial));
        sweep.variant_of(trial).values().map(Value::String).chain(values).collect()
    });
    Grid::of_values(&header, rows)
}

pub(super) fn render(grid: &Grid) -> String {
    let line = |row: &Vec<String>| row.iter().map(|cell| field(cell)).collect::<Vec<_>>().join(",") + "\n";
    [&grid.header].into_iter().chain(&grid.rows).map(line).collect()
}

/// Quotes a cell as RFC 4180 asks, and keeps a spreadsheet from running it as a formula.
fn field(cell: &str) -> String {
    let mut text = printable(cell);
    let is_number = text.parse().is_ok_and(f64::is_finite);
    if text.trim_start().starts_with(FORMULA_SIGNS) && !is_number && text != "-" {
        text.insert(0, '\'');
    }
    // Where the decimal mark is a comma, a spreadsheet starts a cell at each of these, even within quotes.
    for (separator, sign) in [';', '\n'].into_iter().flat_map(|separator| FORMULA_SIGNS.map(|sign| (separator, sign))) {
        if text.contains(separator) {
            text = text.replace(&format!("{separator}{sign}"), &format!("{separator}'{sign}"));
        }
    }
    if text.contains([',', '"', '\n']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        let row = ["=1+1", "@cmd", "-0.5", "a,\"b\""].map(String::from).into();
        let text = render(&Grid::new(&["a", "b", "c", "d"], [row].into_iter()));
        assert_eq!(text, "a,b,c,d\n'=1+1,'@cmd,-0.5,\"a,\"\"b\"\"\"\n");
    }

    #[test]
    fn a_formula_cannot_hide_and_a_signed_number_is_none() {
        let cells = ["\t=1", "\r=1", "\n=1", "-inf", "+1+1", "a;=1", "a\t=1", "+0.06", "-1e3", "-"];
        let fields = ["' =1", "' =1", "\"'\n'=1\"", "'-inf", "'+1+1", "a;'=1", "a =1", "+0.06", "-1e3", "-"];
        assert_eq!(cells.map(field), fields);
    }
}
