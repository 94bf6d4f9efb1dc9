//! Writes a report where the flags ask, and gives the exit status.

use crate::cli::ReportFlags;
use crate::host::output;
use crate::report::{self, Baseline, Part, Publication, Report};
use crate::trial::console::say;
use crate::trial::exit::{Exit, Stop};

pub(super) fn publish(report: &Report, baseline: Option<&Baseline>, flags: &ReportFlags) -> Result<Exit, Stop> {
    let exit = deliver(report.publication(&flags.output), report.exit(flags.check), baseline, flags)?;
    if flags.quiet { print_number(report, exit) } else { Ok(exit) }
}

/// Adds the comparison with `baseline`, and writes the report. `exit` is the status without that comparison.
pub(super) fn deliver(
    mut publication: Publication,
    exit: Exit,
    baseline: Option<&Baseline>,
    flags: &ReportFlags,
) -> Result<Exit, Stop> {
    let comparison = baseline.map(|baseline| baseline.compare(&publication.json));
    if let Some(comparison) = &comparison {
        publication.json["baseline"] = comparison.json();
        publication.document.parts.push(Part::Answer(comparison.sentences()));
    }
    if flags.output.output.is_some() || !flags.quiet {
        publication.deliver(&flags.output)?;
    }

    let is_complete = matches!(exit, Exit::Success | Exit::DoesNotFit);
    let Some(comparison) = comparison.filter(|_| is_complete) else { return Ok(exit) };
    comparison.check_any_matched()?;
    if !comparison.has_grown() {
        return Ok(exit);
    }
    // The log of a CI job must say why it failed, wherever the report went.
    let is_in_plain_sight = flags.output.is_table_on_stdout() && !flags.quiet;
    if !is_in_plain_sight {
        say(&comparison.sentences().join("\n"));
    }
    Ok(Exit::Grew)
}

/// `--quiet`: the number alone on stdout, and on stderr whatever went wrong.
fn print_number(report: &Report, exit: Exit) -> Result<Exit, Stop> {
    for (sweep, trial) in report.rows().filter(|(_, trial)| trial.status.is_fault()) {
        say(&format!("{}: {}: {}", sweep.name_of(trial), trial.status.label(), trial.message.as_deref().unwrap_or("")));
    }
    if let Some(guesses) = report::guesses_in_words(&report.guesses()) {
        say(&guesses.join("\n"));
    }
    let sweep = &report.sweeps[0];
    if let Some(number) = if sweep.maximized_key.is_some() { sweep.largest_size() } else { sweep.recommended_size() } {
        output::print(&format!("{number}\n"))?;
        // The number is about to go into a job script, which most likely runs PyTorch.
        if sweep.run_info.command.is_none() {
            say(&format!("note: {}", sweep.run_info.scope));
        }
        return Ok(exit);
    }
    say(&report::conclusion(report).join("\n"));
    Ok(if exit == Exit::Success { Exit::DoesNotFit } else { exit })
}
