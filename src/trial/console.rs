//! Progress and warnings on stderr: a bar on a terminal, plain lines in a log.

use std::cell::RefCell;
use std::io::{IsTerminal, Write, stderr};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::host::size::show;
use crate::host::threads;
use crate::trial::warning::Warning;
use crate::trial::{Source, Trial};

pub(crate) struct Console {
    quiet: bool,
    bar: ProgressBar,
    warnings: RefCell<Vec<Warning>>,
    /// Which of several GPUs is being swept.
    gpu: RefCell<Option<String>>,
}

impl Console {
    /// `trials` is how many will run, where that is known.
    pub fn new(quiet: bool, trials: Option<usize>) -> Self {
        let bar = if quiet || !stderr().is_terminal() { ProgressBar::hidden() } else { progress_bar(trials) };
        Self { quiet, bar, warnings: RefCell::default(), gpu: RefCell::default() }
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
        self.bar.set_message(printable(&self.after_gpu(&activity)));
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
    pub fn finished(&self, name: &str, trial: &Trial) {
        self.bar.inc(1);
        let is_instant = trial.source == Source::Estimated && trial.script.is_none();
        if self.bar.is_hidden() && !is_instant {
            let parts = [
                Some(trial.status.label().to_owned()),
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

fn progress_bar(trials: Option<usize>) -> ProgressBar {
    let (bar, template) = match trials {
        Some(count) => (ProgressBar::new(count as u64), "{spinner} [{bar:24}] {pos}/{len} {elapsed} {wide_msg}"),
        None => (ProgressBar::no_length(), "{spinner} {pos} done {elapsed} {wide_msg}"),
    };
    bar.set_style(ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> "));
    // indicatif's own ticker panics if its thread is refused. Without this thread, the bar moves only with the trials.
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
