//! Training: optimizers, data, the step, and the trial that measures it.

mod batch;
mod files;
mod optimizer;
mod replay;
mod samples;
pub(crate) mod session;
mod timing;
mod trainer;
mod trial;

pub use files::check_weights;
pub use optimizer::Optimizer;
pub use samples::check_inputs;
pub use timing::{copy_bandwidth, time_kernels};
pub(crate) use trainer::Trainer;
pub use trainer::parameter_count;
pub(crate) use trial::with_trainer;
pub use trial::{TrialOutcome, TrialPlan, run_trial};
