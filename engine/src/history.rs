//! Allocation events, from the engine's journal or from a script. Every view of memory is derived from them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Stands for the module of the bytes that lie between tensors.
pub const PADDING: &str = "(padding)";

/// What a block of memory is used for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Parameter,
    Gradient,
    OptimizerState,
    Activation,
    Scratch,
    /// A script's block whose use is not known.
    #[default]
    Other,
}

/// Names one block of this kind, for use in a sentence.
impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Parameter => "parameters",
            Self::Gradient => "a gradient",
            Self::OptimizerState => "optimizer state",
            Self::Activation => "an activation",
            Self::Scratch => "scratch memory",
            Self::Other => "memory",
        })
    }
}

/// A line of source code.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Site {
    pub file: String,
    pub line: u32,
}

impl From<&std::panic::Location<'_>> for Site {
    fn from(location: &std::panic::Location<'_>) -> Self {
        Self { file: location.file().into(), line: location.line() }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.line)
    }
}

/// One allocation. A field is `None` if it could not be recorded, which is common for a script.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Block {
    /// The id is unique among the live blocks. It may be used again once this block is freed.
    pub id: u64,
    pub bytes: u64,
    #[serde(default)]
    pub kind: Kind,
    pub module: Option<String>,
    /// The source line that allocated it.
    pub site: Option<Site>,
    pub shape: Option<Vec<usize>>,
    pub dtype: Option<String>,
    /// If the block is a flat array that holds the values of many parameters, this lists each parameter's part.
    /// The rest of the block is padding.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<Share>,
}

/// One parameter's part of a flat array.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// The parameter's name as in a state dict, such as `encoder.0.conv.weight`.
    pub name: String,
    pub bytes: u64,
    /// The source line that built the parameter's layer.
    pub site: Option<Site>,
    pub shape: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Setup,
    Forward,
    Backward,
    Optimizer,
    Validation,
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Setup => "setup",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
            Self::Validation => "validation",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// A phase began, and lasts until the next one begins. Steps count from 1; setup is in step 0.
    Began {
        phase: Phase,
        step: usize,
    },
    Made(Block),
    Freed {
        id: u64,
        /// The source line that was running when the block was freed.
        site: Option<Site>,
    },
    /// An allocation was refused because memory ran out.
    OutOfMemory {
        /// The block that was requested. `None` if the request came from a kernel launch or from inside a library.
        asked: Option<Block>,
        /// What the allocator itself counted as allocated then.
        held_bytes: Option<u64>,
    },
}

/// What the allocator itself counted from one [`Event::Began`] to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// The most that was allocated, counting what was held when the phase began.
    pub peak_bytes: u64,
    /// What was allocated when the phase ended. `None` if the run failed in this phase.
    pub held_bytes: Option<u64>,
    /// The most that was reserved.
    pub reserved_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub events: Vec<Event>,
    /// There is one reading for each [`Event::Began`], in the same order. An estimate measures nothing, and has none.
    pub readings: Vec<Reading>,
}
