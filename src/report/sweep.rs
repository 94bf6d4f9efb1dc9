//! A sweep as a document: its answer, and a table of its trials.

use super::{Document, Grid, Part, Report, activities, guesses_in_words, header, html, sentences};
use crate::cli::Format;
use crate::host::size::mib;

const BAR_WIDTH: usize = 16;

pub(super) fn document(report: &Report, format: Format, is_terminal: bool) -> Document {
    let mut parts = vec![Part::Answer(sentences::conclusion(report))];
    parts.extend(report.sweeps.iter().flat_map(activities::parts));
    parts.extend(guesses_in_words(&report.guesses()).map(Part::Lines));
    if format == Format::Html {
        for (sweep, shortfall) in report.sweeps.iter().flat_map(|it| it.shortfalls.iter().map(move |own| (it, own))) {
            let title = sweep.run_info.variant.qualify(format!("Remedies for batch {}", shortfall.batch.unwrap_or(1)));
            parts.extend(html::remedies::figure(shortfall, report.limit_bytes(), &title).map(Part::Figure));
        }
        parts.extend(html::batches::figures(report).into_iter().map(Part::Figure));
    }
    parts.push(Part::Grid(trials_table(report, format, is_terminal)));
    parts.extend(sentences::logs(report, ""));
    let header = [header::device_lines(&report.placement, report.source), header::header_without_device(report)];
    let (warnings, scope) = (report.warnings.clone(), report.run_info().scope);
    Document { parts, warnings, scope, ..Document::new("Batch sizes", header.concat()) }
}

fn trials_table(report: &Report, format: Format, is_terminal: bool) -> Grid {
    let shows_needs = report.needs_differ_from_reserved();
    let bar_limit = report.limit_bytes().filter(|_| format == Format::Table);
    // A script's loss is not known.
    let last_heading = if report.run_info().command.is_some() { "error" } else { "loss or error" };
    Grid::of_labelled_cells(report.rows().map(|(sweep, trial)| {
        let rate = trial.images_per_second().map(|rate| format!("{rate:.*}", if rate < 10.0 { 2 } else { 1 }));
        let share = trial.needed_bytes.zip(bar_limit).map(|(needed, limit)| bar(needed, limit, is_terminal));
        let loss = trial.last_loss().map(|loss| format!("{loss:.4}"));
        // The advice or the activities above the table say that such a figure is an estimate.
        let marked =
            |field, bytes| format!("{}{}", if trial.sources.contains_key(field) { "~" } else { "" }, mib(bytes));
        let doubt = if trial.fails_by_guess(report.limit_bytes()) { "?" } else { "" };
        let cells = [
            ("batch", Some(trial.batch.to_string())),
            ("status", Some(format!("{}{doubt}", trial.status.label()))),
            ("allocated MiB", trial.allocated_bytes.map(|bytes| marked("allocated_bytes", bytes))),
            ("at low end", trial.allocated_bytes_low.map(mib)),
            ("reserved MiB", trial.reserved_bytes.map(|bytes| marked("reserved_bytes", bytes))),
            ("needs MiB", trial.needed_bytes.filter(|_| shows_needs).map(|bytes| marked("needed_bytes", bytes))),
            ("s/step", trial.step_seconds.map(|seconds| format!("{seconds:.4}"))),
            (report.rate_unit(), rate),
            ("steps", trial.script().steps.map(|steps| steps.to_string())),
            ("share of memory", Some(share.unwrap_or_default())),
            (last_heading, trial.short_cause().map(String::from).or(loss)),
        ];
        let variant = sweep.variant_of(trial);
        variant
            .keys()
            .zip(variant.values().map(Some))
            .chain(cells.map(|(heading, cell)| (heading.into(), cell)))
            .collect()
    }))
}

/// A bar that shows the memory that a trial needs as a share of the limit.
fn bar(needed_bytes: u64, limit_bytes: u64, is_terminal: bool) -> String {
    let share = needed_bytes as f64 / limit_bytes as f64;
    let filled = ((share * BAR_WIDTH as f64).round() as usize).min(BAR_WIDTH);
    let (full, empty) = if is_terminal { ("█", "░") } else { ("#", ".") };
    // Rounded up, so that what does not fit never reads as 100%.
    let percent = (u128::from(needed_bytes) * 100).div_ceil(limit_bytes.max(1).into());
    format!("{}{} {percent:3}%", full.repeat(filled), empty.repeat(BAR_WIDTH - filled))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{RunInfo, Sweep};
    use crate::runner::placement::Placement;
    use crate::search::{Batches, Cluster};
    use crate::trial::{Source, Status, Trial};

    #[test]
    fn a_script_takes_samples_and_its_need_is_compared_with_the_limit() {
        let trial = Trial { step_seconds: Some(2.0), ..Trial::new(8, Status::Ok, Source::Estimated) };
        let trials = vec![Trial { reserved_bytes: Some(90 << 20), needed_bytes: Some(50 << 20), ..trial }];
        let (run_info, shortfalls) = (RunInfo { command: Some(Vec::new()), ..RunInfo::default() }, Vec::new());
        let sweep =
            Sweep { run_info, own_batch: None, maximized_key: None, trials, answer: None, shortfalls, job: None };
        let device = (&crate::host::gpus::all()[0]).into();
        let report = Report {
            placement: Placement {
                device,
                planned_gpu: None,
                cap: None,
                limit_bytes: Some(100 << 20),
                gpu_room: None,
                own_fraction: None,
                communication_bytes: None,
                shared: false,
                emulation: None,
            },
            source: Source::Estimated,
            batches: Batches::Searched,
            cluster: Cluster { gpus: 1, effective_batch: None },
            sweeps: vec![sweep],
            warnings: Vec::new(),
            interrupted: None,
        };
        let table = trials_table(&report, Format::Table, false).without_empty_columns().unwrap();
        assert_eq!(
            table.header,
            ["batch", "status", "reserved MiB", "needs MiB", "s/step", "samples/s", "share of memory"]
        );
        assert_eq!(table.rows, [["8", "ok", "90", "50", "2.0000", "4.00", "########........  50%"]]);
        let page = html::render(&document(&report, Format::Html, false));
        assert!(page.contains("batch 8, needed: 50 MiB") && page.contains("batch 8, reserved: 90 MiB"));
        assert!(page.contains("samples/s, estimated") && !page.contains("images/s"));
    }

    #[test]
    fn the_bar_shows_the_share_and_stops_at_full() {
        assert_eq!(bar(25, 100, true), "████░░░░░░░░░░░░  25%");
        assert_eq!(bar(250, 100, false), "################ 250%");
        assert_eq!(bar(1001, 1000, false), "################ 101%");
    }
}
