//! Chooses which sizes to try, and turns the trials into an answer. It works with any runner.
//!
//! A *size* is what changes from trial to trial: the batch, or the value of the key of `--maximize`.

mod cluster;
mod curve;
mod driver;
mod emulated_job;
mod judging;
mod next_size;
mod policy;
mod recommend;
mod script_warnings;
mod sizes;

pub(crate) use cluster::Cluster;
pub(crate) use curve::Curve;
pub(crate) use driver::{Batches, Driver, SweepOutcome};
pub(crate) use emulated_job::EmulatedJob;
pub(crate) use policy::{Margin, Policy};
pub(crate) use recommend::{Answer, HostBound, Recommendation, saturation};
pub(crate) use sizes::Sizes;

pub(crate) use crate::config::LARGEST_BATCH;
