//! The time of a step, from its ops and from measurements of single ops.
//!
//! An [`Op`] is turned into [`work`](work::Work), which a calibration's most similar samples put a price on. The data
//! sheets carry that price to another GPU, and the step is played on the clocks of the host and the GPU.

mod launches;
mod op;
mod prices;
mod rates;
mod record;
mod work;

pub(crate) use prices::Prices;
pub(crate) use record::{Bound, Feed, OpRecord, Time};
