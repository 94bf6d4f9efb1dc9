//! Finds the error that ended a run, in its log.

use super::{Cause, cause_of, exception_name};

/// An error that ended a run lies within this many lines of the log's end, a launcher's summary included.
const LAST_LINES: usize = 400;
/// With these exceptions a launcher says only that its child failed.
const LAUNCHER_EXCEPTIONS: &[&str] = &["ChildFailedError", "CalledProcessError", "ProcessRaisedException"];
/// How programs that are not Python begin an error, in lower case.
const ERROR_OPENINGS: &[&str] = &["error", "fatal", "what():", "memory allocation of", "traceback : signal"];
/// Python prints one of these between an exception and the one that it led to.
const CHAIN_LINKS: [&str; 2] = [
    "The above exception was the direct cause of the following exception:",
    "During handling of the above exception, another exception occurred:",
];
/// The source of the errors in torchrun's summary.
const LAUNCHER: &str = "launcher";

/// The error that ended a run, and what it means.
///
/// That is the last error in the log, or the one that caused it. Under a launcher it is the first of the ranks' last
/// errors that has a known cause, or else the first of them: a rank that only lost its peer must not hide the rank that
/// ran out of memory.
pub(in crate::script) fn last_error(lines: &[String]) -> Option<(Cause, String)> {
    let lines = &lines[lines.len().saturating_sub(LAST_LINES)..];
    let mut reader = LogReader::default();
    for (index, line) in lines.iter().enumerate() {
        reader.read(line, index + 1 == lines.len());
    }

    let errors = &reader.last_errors;
    let has_ranks = reader.has_launcher || errors.iter().any(|error| !error.source.is_empty());
    let error = if has_ranks {
        errors.iter().find(|error| error.cause != Cause::Other).or(errors.first())
    } else {
        errors.last()
    };
    error.map(|error| (error.cause, error.text.to_owned()))
}

struct LoggedError<'a> {
    /// A rank's number, [`LAUNCHER`], or nothing.
    source: &'a str,
    text: &'a str,
    cause: Cause,
    /// Whether its text ends in a colon, and so goes on in the next lines.
    continues: bool,
    /// Whether Python has said that the next exception from this source follows from this one.
    is_chained: bool,
}

#[derive(Default)]
struct LogReader<'a> {
    /// One for each source, in the order in which they were printed.
    last_errors: Vec<LoggedError<'a>>,
    has_launcher: bool,
    is_in_traceback: bool,
    /// NCCL and Rust put an error on the line after the one that announces it.
    is_error_announced: bool,
    /// Python prints ignored exceptions as it shuts down, after the error that ended it.
    is_next_error_ignored: bool,
}

impl<'a> LogReader<'a> {
    fn read(&mut self, line: &'a str, is_last: bool) {
        let (rank, indented) = split_rank(line);
        let text = indented.trim();
        let lower = text.to_lowercase();
        let ends_traceback = self.is_in_traceback && text == indented && exception_name(text).is_some();
        let is_last_word = is_last && !is_remark(text) && cause_of(text) != Cause::Other;
        let is_error = self.is_error_announced || ends_traceback || looks_like_error(text) || is_last_word;

        self.is_error_announced = text == "Last error:" || text.contains(" panicked at ");
        self.is_in_traceback = text.starts_with("Traceback (") || (self.is_in_traceback && !is_error);
        self.is_next_error_ignored |= text.starts_with("Exception ignored");
        if !is_error {
            self.read_after_error(rank, text);
            return;
        }
        if std::mem::take(&mut self.is_next_error_ignored) {
            return;
        }
        let is_launchers = exception_name(text).is_some_and(|name| LAUNCHER_EXCEPTIONS.contains(&name));
        if is_launchers || lower.contains("exited with exit code") {
            self.has_launcher = true;
        } else if !text.contains("(SIGTERM)") {
            self.add_error(if lower.starts_with("traceback :") { LAUNCHER } else { rank }, text);
        }
    }

    fn add_error(&mut self, source: &'a str, text: &'a str) {
        let mut error =
            LoggedError { source, text, cause: cause_of(text), continues: text.ends_with(':'), is_chained: false };
        if let Some(index) = self.last_errors.iter().position(|earlier| earlier.source == source) {
            let earlier = self.last_errors.remove(index);
            // A handler often fails in turn, or raises an error of its own in place of the allocator's.
            if earlier.is_chained && earlier.cause != Cause::Other && error.cause == Cause::Other {
                error = LoggedError { is_chained: false, continues: false, ..earlier };
            }
        }
        self.last_errors.push(error);
    }

    /// Reads a line that is no error itself, but may belong to the last one from its rank.
    fn read_after_error(&mut self, rank: &str, text: &'a str) {
        let Some(error) = self.last_errors.iter_mut().find(|error| error.source == rank) else { return };
        if CHAIN_LINKS.contains(&text) {
            error.is_chained = true;
        }
        if text.starts_with("Traceback (") {
            error.continues = false;
        }
        if error.continues && error.cause == Cause::Other && !is_remark(text) && cause_of(text) != Cause::Other {
            error.text = text;
            error.cause = cause_of(text);
        }
    }
}

fn looks_like_error(text: &str) -> bool {
    let lower = text.to_lowercase();
    let names_exception =
        exception_name(text).is_some_and(|name| name.ends_with("Error") || name.ends_with("Exception"));
    // torchrun's summary has a field `error_file`.
    let has_opening =
        ERROR_OPENINGS.iter().any(|opening| lower.starts_with(opening)) && !lower.starts_with("error_file");
    names_exception || has_opening || lower.contains(": error:")
}

/// Splits off the `[rank1]: ` that PyTorch puts before each line of a traceback.
fn split_rank(line: &str) -> (&str, &str) {
    let split = line.strip_prefix("[rank").and_then(|rest| rest.split_once("]:"));
    split.map_or(("", line), |(rank, text)| (rank, text.strip_prefix(' ').unwrap_or(text)))
}

/// Whether a line is a log message below the level of an error, or an option in a usage text.
fn is_remark(text: &str) -> bool {
    let is_level =
        |word: &str| matches!(&*word.to_lowercase(), "i" | "w" | "info" | "debug" | "warning" | "hint" | "note");
    text.starts_with('-') || text.split(|c: char| !c.is_alphabetic()).any(is_level)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(log: &str) -> Option<(Cause, String)> {
        last_error(&log.lines().map(String::from).collect::<Vec<_>>())
    }

    const OOM: &str =
        "Traceback (most recent call last):\n  File \"a.py\"\ntorch.OutOfMemoryError: CUDA out of memory.";

    #[test]
    fn only_the_last_error_counts() {
        let log = format!("{OOM}\nretrying\nTraceback (most recent call last):\n  File \"a.py\"\nBroken: no labels");
        assert_eq!(verdict(&log), Some((Cause::Other, "Broken: no labels".into())));
        assert_eq!(verdict("KeyError: 'out of memory'").unwrap().0, Cause::Other);
        assert_eq!(verdict("INFO lower this if you get CUDA out of memory"), None);
    }

    #[test]
    fn what_is_printed_at_shutdown_hides_nothing() {
        let ignored = "Exception ignored in: <f>\nTraceback (most recent call last):\n  File \"b.py\"\nOSError: closed";
        assert_eq!(verdict(&format!("{OOM}\n{ignored}\nwandb: done")).unwrap().0, Cause::DeviceMemory);
    }

    #[test]
    fn a_rank_that_lost_its_peer_hides_nothing() {
        let log = "[rank1]: RuntimeError: CUDA error: out of memory\n[rank0]: RuntimeError: Connection closed by peer";
        assert_eq!(verdict(log).unwrap().0, Cause::DeviceMemory);
        let log = "errors.ChildFailedError:\n  error_file: <N/A>\n  traceback : Signal 9 (SIGKILL) received by PID 5";
        assert_eq!(verdict(log), Some((Cause::Other, "traceback : Signal 9 (SIGKILL) received by PID 5".into())));
    }

    #[test]
    fn a_chain_of_exceptions_is_followed_to_its_cause_but_no_further() {
        let own = "Traceback (most recent call last):\n  File \"a.py\"\nValueError: choose a smaller batch";
        for link in CHAIN_LINKS {
            let (cause, text) = verdict(&format!("{OOM}\n{link}\n{own}\n{link}\n{own}")).unwrap();
            assert_eq!((cause, &*text), (Cause::DeviceMemory, "torch.OutOfMemoryError: CUDA out of memory."));
            assert_eq!(verdict(&format!("{OOM}\nretrying\n{own}\n{link}\n{own}")).unwrap().0, Cause::Other);
            let of_rank = format!("{OOM}\n{link}\n{own}").replace('\n', "\n[rank1]: ");
            assert_eq!(verdict(&format!("[rank1]: {of_rank}")).unwrap().0, Cause::DeviceMemory);
        }
    }

    #[test]
    fn the_cause_may_stand_some_lines_below_the_name_of_an_error_that_announces_it() {
        let graph = "errors.ResourceExhaustedError: Graph execution error:\nDetected at node conv\nOOM when allocating";
        assert_eq!(verdict(&format!("{graph}\n [[node conv]]\nmore")).unwrap().0, Cause::DeviceMemory);
        assert_eq!(verdict("ValueError: no labels\nlower it if you run out of memory\nbye").unwrap().0, Cause::Other);
    }

    #[test]
    fn other_programs_last_words_are_read_too() {
        assert_eq!(verdict("step 1\ncudaMalloc failed: out of memory").unwrap().0, Cause::DeviceMemory);
        let panic = "thread 'main' panicked at a.rs:1:1:\nDriverError(CUDA_ERROR_OUT_OF_MEMORY)\nnote: run with";
        assert_eq!(verdict(panic).unwrap().0, Cause::DeviceMemory);
    }
}
