//! The stages, each of which adds a part of training to the one before, and the result of running one.

use clap::ValueEnum;
use sweep_engine::Precision;
use sweep_engine::inspection::leak::{Leak, Readings};

use crate::config::job::Job;
use crate::script::LeakClues;
use crate::trial::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(super) enum Stage {
    /// The forward pass alone
    Forward,
    /// With the backward pass
    Backward,
    /// With the optimizer
    Optimizer,
    /// With a fresh batch, AMP, EMA and validation in each step
    Pipeline,
    /// With data-parallel gradient buckets, on one rank
    #[value(alias = "ddp")]
    Buckets,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
            Self::Pipeline => "pipeline",
            Self::Buckets => "buckets",
        }
    }

    pub fn inspection(self) -> Leak {
        match self {
            Self::Forward => Leak::Forward,
            Self::Backward => Leak::Backward,
            Self::Optimizer => Leak::Optimizer,
            Self::Pipeline | Self::Buckets => Leak::Pipeline,
        }
    }

    /// Adapts the job to this stage. With `may_add_amp`, the pipeline stages turn AMP on even if the config has it
    /// off, so that loss scaling is checked for leaks too.
    pub fn job(self, job: &Job, may_add_amp: bool) -> Job {
        let mut job = job.clone();
        let plan = &mut job.plan;
        plan.ema = self >= Self::Pipeline;
        plan.gradient_buckets = self == Self::Buckets;
        if self >= Self::Pipeline && may_add_amp && plan.precision == Precision::F32 {
            plan.precision = Precision::F16;
        }
        job
    }
}

/// The readings of one stage, and how it ended. A script counts as a single stage named "script".
pub(super) struct StageResult {
    pub name: &'static str,
    pub precision: Option<Precision>,
    pub readings: Readings,
    /// One for each step of a script. A built-in model has none.
    pub clues: Vec<LeakClues>,
    pub failure: Option<(Status, String)>,
}

impl StageResult {
    pub fn status(&self) -> Status {
        self.failure.as_ref().map_or(Status::Ok, |(status, _)| *status)
    }

    pub fn message(&self) -> Option<&str> {
        self.failure.as_ref().map(|(_, message)| message.as_str())
    }
}
