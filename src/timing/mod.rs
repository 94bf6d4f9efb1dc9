//! The time of an emulated step, from its ops and from measurements of single ops.
//!
//! An [`Op`] is turned into [`work`](work::Work), which a calibration's most similar samples put a price on. The data
//! sheets carry that price to another GPU, and the step is played on the clocks of the host and the GPU.

mod op;
mod prices;
mod rates;
mod step;
mod work;

pub(crate) use prices::Prices;
pub(crate) use step::{Bound, Feed, StepRecord};
