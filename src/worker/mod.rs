//! Trials run in a worker process, so that a crash, a poisoned CUDA context or the kernel's OOM killer ends one row only.
//!
//! The parent always starts `sweep worker DEVICE`, behind the launcher if there is one. That process, on the machine
//! that has the device, serves the CPU itself or becomes `sweep-cuda`. For `sweep exec` it starts the user's command.

mod cuda;
mod inspection;
mod process;
mod protocol;
mod serve;
mod supervisor;

use std::fmt;
use std::str::FromStr;

pub(crate) use inspection::{AnyInspection, InspectionResult};
pub(crate) use serve::{serve, serve_cuda};
pub(crate) use supervisor::{OrLost, Supervisor};

/// What a worker runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Role {
    Engine,
    Script,
}

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Device {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => {
                let ordinal = other.strip_prefix("cuda:").and_then(|number| number.parse::<u16>().ok());
                ordinal.map(|ordinal| Self::Cuda(ordinal.into())).ok_or("choose auto, cpu, cuda or cuda:N")
            }
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// The command and arguments that go before the worker's command line. They are split as a shell would, but no shell runs them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launcher {
    program: String,
    arguments: Vec<String>,
}

impl FromStr for Launcher {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut words = shlex::split(text).ok_or("a quote is not closed")?.into_iter();
        let program = words.next().ok_or("name a command, such as \"srun -p gpu --gres=gpu:1\"")?;
        Ok(Self { program, arguments: words.collect() })
    }
}
