//! Chooses which batch sizes to try, and turns the trials into an answer. It works with any runner.

mod bisection;
mod cluster;
mod confirm;
mod driver;
mod emulated_job;
mod find_max;
mod judging;
mod maximize;
mod proposal;
mod recommend;
mod script;
mod script_warnings;
mod sizes;
mod strategy;
mod survey;

pub(crate) use bisection::{Bisection, Window};
pub(crate) use cluster::Cluster;
pub(crate) use driver::{Batches, Driver, Estimator, SweepOutcome};
pub(crate) use emulated_job::EmulatedJob;
pub(crate) use maximize::maximize;
pub(crate) use recommend::{Answer, HostBound, Margin, Policy, Recommendation};
pub(crate) use script::FIRST_BATCH;
pub(crate) use sizes::Sizes;
pub(crate) use strategy::Strategy;
pub(crate) use survey::Survey;

pub(crate) use crate::config::LARGEST_BATCH;
