//! What the emulator had to guess, and the ends at which a trial can hold a guess.
//!
//! hook/sweep_hook/emulation/ends.py is the other half.

use serde::{Deserialize, Serialize};

/// A value that the emulator made up and that the script read, or a size that the emulator could not know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Guess {
    /// The user's innermost line, or a library's if the user has none there.
    pub file: String,
    pub line: u32,
    pub library_file: Option<String>,
    pub library_line: Option<u32>,
    pub what: String,
    /// `None` for a guess that has no other end.
    #[serde(default)]
    pub kind: Option<GuessKind>,
    /// How much of the peak lies between its ends. `None` if that is not known.
    #[serde(default)]
    pub bytes: Option<u64>,
    /// Whether it first came after the trial's first steps.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_late: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum GuessKind {
    /// Unless it is held at its low end, it selects all that it can.
    Mask,
    Condition,
    /// Its ends are that all rows choose the first indices, and that all choose the last.
    Choice,
    Number,
    Integer,
}

/// An end is named for the guessed value. The script may take more memory at either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum GuessEnd {
    Low,
    High,
    /// Each in turn, so that one trial shows whether either matters.
    Alternating,
}

/// What the hook knows a guess by. The line is the innermost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GuessKey {
    kind: Option<GuessKind>,
    file: String,
    line: u32,
}

impl Guess {
    pub fn key(&self) -> GuessKey {
        let (file, line) = self.library_file.clone().zip(self.library_line).unwrap_or((self.file.clone(), self.line));
        GuessKey { kind: self.kind, file, line }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.key() == other.key() && self.what == other.what
    }

    /// Such as `train.py:12 (in timm/loss.py:40)`.
    pub fn place(&self) -> String {
        let library = self.library_file.as_ref().zip(self.library_line).filter(|(file, _)| **file != self.file);
        let library = library.map(|(file, line)| format!(" (in {file}:{line})"));
        format!("{}:{}{}", self.file, self.line, library.unwrap_or_default())
    }
}
