//! Where a value was written, and which place overrides which.

use std::fmt;
use std::rc::Rc;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    /// The commented config that `sweep init` writes, which stands in for a missing `--config`.
    StarterConfig,
    File {
        name: Rc<str>,
        line: usize,
    },
    /// The entry of `--set` at this index.
    Set(usize),
    /// A flag that stands for a key, such as `--amp`.
    Flag(&'static str),
    /// `--precision`, which has a rank of its own because it overrides `--amp` and `--no-amp`.
    PrecisionFlag,
    /// The key of `--vary` at this index.
    Vary(usize),
    Maximize,
}

/// A value of a higher rank wins. Values of one rank must agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// In a file, under a fallback alias, which counts only if no other name of the key is used.
    Fallback,
    File,
    Set(usize),
    Flag,
    PrecisionFlag,
    Vary(usize),
    Maximize,
}

impl Origin {
    pub fn rank(&self, is_fallback: bool) -> Rank {
        match *self {
            Self::StarterConfig | Self::File { .. } if is_fallback => Rank::Fallback,
            Self::StarterConfig | Self::File { .. } => Rank::File,
            Self::Set(index) => Rank::Set(index),
            Self::Flag(_) => Rank::Flag,
            Self::PrecisionFlag => Rank::PrecisionFlag,
            Self::Vary(index) => Rank::Vary(index),
            Self::Maximize => Rank::Maximize,
        }
    }

    pub fn is_command_line(&self) -> bool {
        self.rank(false) > Rank::File
    }

    /// Whether the sweep tries several values of the key, which must therefore have an effect.
    pub fn is_swept(&self) -> bool {
        matches!(self, Self::Vary(_) | Self::Maximize)
    }

    /// The same file at another line.
    pub fn at_line(&self, line: usize) -> Self {
        match self {
            Self::File { name, .. } => Self::File { name: name.clone(), line },
            other => other.clone(),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::StarterConfig => f.write_str("starter config"),
            Self::File { name, line } => write!(f, "{name}:{line}"),
            Self::Set(_) => f.write_str("--set"),
            Self::Flag(name) => f.write_str(name),
            Self::PrecisionFlag => f.write_str("--precision"),
            Self::Vary(_) => f.write_str("--vary"),
            Self::Maximize => f.write_str("--maximize"),
        }
    }
}
