//! Progress and warnings on stderr: a bar on a terminal, plain lines in a log.

use std::cell::RefCell;
use std::io::{IsTerminal, Write, stderr};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::host::size::show;
use crate::host::threads;
use crate::trial::warning::Warning;
use crate::trial::{Source, Trial};

/// A trial that has run for this long gets a line of its own, and another each time that its age has grown fourfold.
const LONG_TRIAL: Duration = Duration::from_secs(30);

pub(crate) struct Console {
    quiet: bool,
    bar: ProgressBar,
    warnings: RefCell<Vec<Warning>>,
    /// Which of several GPUs is being swept.
    gpu: RefCell<Option<String>>,
    activity: RefCell<String>,
}

impl Console {
    /// `trials` is how many will run, where that is known.
    pub fn new(quiet: bool, trials: Option<usize>) -> Self {
        let bar = if quiet || !stderr().is_terminal() { ProgressBar::hidden() } else { progress_bar(trials) };
        Self { quiet, bar, warnings: RefCell::default(), gpu: RefCell::default(), activity: RefCell::default() }
    }

    /// Puts this name before the progress from now on, and before the warnings that depend on the GPU.
    pub fn set_gpu(&self, name: &str) {
        self.gpu.replace(Some(name.into()));
    }

    fn after_gpu(&self, text: &str) -> String {
        self.gpu.borrow().as_ref().map_or_else(|| text.into(), |gpu| format!("{gpu}: {text}"))
    }

    /// Prints a warning, unless it has been printed before.
    pub fn warn(&self, warning: Warning) {
        let warning = match self.gpu.borrow().clone() {
            Some(gpu) if warning.depends_on_gpu() => Warning::OnGpu(gpu, Box::new(warning)),
            _ => warning,
        };
        let mut warnings = self.warnings.borrow_mut();
        if !warnings.contains(&warning) {
            self.bar.suspend(|| say(&format!("warning: {warning}")));
            warnings.push(warning);
        }
    }

    /// The warnings that belong in a report. Those about the config are left out, since they quote the user's other keys.
    pub fn warnings(&self) -> Vec<Warning> {
        self.warnings.borrow().iter().filter(|warning| !matches!(warning, Warning::Config(_))).cloned().collect()
    }

    pub fn note(&self, line: &str) {
        if !self.quiet {
            self.bar.suspend(|| say(line));
        }
    }

    /// Shows on the progress bar what is running now.
    pub fn begin(&self, activity: String) {
        self.activity.replace(self.after_gpu(&activity));
        self.bar.set_message(printable(&self.activity.borrow()));
    }

    /// Returns a function that shows the phase and the last line of a script's trial that starts now.
    pub fn follow(&self, log: Option<&Path>) -> impl FnMut(&str, Option<&str>) {
        let (start, mut lines) = (Instant::now(), 0);
        let place = log.map_or(String::new(), |path| format!("; its log is {}", path.display()));
        move |phase, last_line| {
            let (status, age) = (format!("{}: {phase}", self.activity.borrow()), start.elapsed());
            // Beside a bar, one line is enough to say where the log is.
            if lines < lines_due_after(age) && (lines == 0 || self.bar.is_hidden()) {
                lines = lines_due_after(age);
                self.note(&format!("{status} after {} s{place}", age.as_secs()));
            }
            self.bar.set_message(printable(&last_line.map_or(status.clone(), |line| format!("{status} | {line}"))));
        }
    }

    /// Advances the bar for a finished inspection. Where there is no bar, it prints `line`.
    pub fn count(&self, line: &str) {
        self.bar.inc(1);
        if self.bar.is_hidden() {
            self.note(line);
        }
    }

    /// Advances the bar for a finished trial. Where there is no bar, a trial that took time is printed, so that a log
    /// keeps its figures even if sweep is killed.
    pub fn finished(&self, name: &str, trial: &Trial, condition: &str) {
        self.bar.inc(1);
        let is_instant = trial.source == Source::Estimated && trial.script.is_none();
        if self.bar.is_hidden() && !is_instant {
            let parts = [
                Some(format!("{}{condition}", trial.status.label())),
                trial.allocated_bytes.map(|bytes| format!("{} allocated", show(bytes))),
                trial.reserved_bytes.map(|bytes| format!("{} reserved", show(bytes))),
                trial.step_seconds.map(|seconds| format!("{seconds:.4} s a step")),
                trial.short_cause().map(str::to_owned),
            ];
            let parts: Vec<_> = parts.into_iter().flatten().collect();
            self.note(&format!("{} ({}): {}", self.after_gpu(name), trial.source.label(), parts.join(", ")));
        }
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn lines_due_after(age: Duration) -> u32 {
    (age.as_secs() / LONG_TRIAL.as_secs()).checked_ilog(4).map_or(0, |power| power + 1)
}

fn progress_bar(trials: Option<usize>) -> ProgressBar {
    let (bar, template) = match trials {
        Some(count) => (ProgressBar::new(count as u64), "{spinner} [{bar:24}] {pos}/{len} {elapsed} {wide_msg}"),
        None => (ProgressBar::no_length(), "{spinner} {pos} done {elapsed} {wide_msg}"),
    };
    bar.set_style(ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> "));
    // indicatif's own ticker panics if its thread cannot start. Without this one, the bar moves only with the trials.
    let weak_bar = bar.downgrade();
    let _ = threads::spawn(move || {
        while weak_bar.upgrade().filter(|bar| !bar.is_finished()).map(|bar| bar.tick()).is_some() {
            thread::sleep(Duration::from_millis(120));
        }
    });
    bar
}

/// Writes to stderr. A log that has been closed is no reason to lose the report, so errors are dropped.
pub(crate) fn say(text: &str) {
    let _ = writeln!(stderr(), "{}", printable(text));
}

/// Replaces the control characters, other than line breaks, with which other programs' text could drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_trial_is_mentioned_after_half_a_minute_and_then_ever_less_often() {
        let due = [29, 30, 119, 120, 480, 3600].map(|seconds| lines_due_after(Duration::from_secs(seconds)));
        assert_eq!(due, [0, 1, 1, 2, 3, 4]);
    }

    #[test]
    fn the_bar_shows_the_phase_and_a_printable_last_line() {
        let console = Console::new(true, None);
        console.begin("batch 8".into());
        console.follow(None)("step 2 of 3", Some("loss\x071.5"));
        assert_eq!(console.bar.message(), "batch 8: step 2 of 3 | loss 1.5");
    }
}
