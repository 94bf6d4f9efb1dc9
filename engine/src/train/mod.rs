//! Training: optimizers, data, the step, and the trial that measures it.

mod batch;
mod files;
mod first_step;
mod optimizer;
mod planned;
mod planner;
mod replay;
mod samples;
pub(crate) mod session;
mod timing;
mod trainer;
mod trial;

pub use files::check_weights;
pub(crate) use first_step::FirstStep;
pub use optimizer::Optimizer;
pub(crate) use planned::PlannedMemory;
pub(crate) use planner::Routine;
pub use samples::check_inputs;
pub use timing::{KernelTime, copy_bandwidth, launches_of_step, time_kernels};
pub(crate) use trainer::Trainer;
pub use trainer::parameter_count;
pub(crate) use trial::under_meter;
pub use trial::{TrialOutcome, TrialPlan, run_trial};
