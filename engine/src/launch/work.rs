//! What a launch asks of the GPU. A run of shapes lists these, and sweep puts a price on them.

use serde::{Deserialize, Serialize};

use crate::Precision;
use crate::array::Array;

/// A launch of one of our kernels or a call of a library, by all that decides its time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LaunchWork {
    pub name: String,
    pub precision: Precision,
    /// Whether its rows can be moved by wide loads.
    pub is_aligned: bool,
    /// The size of its operands, each counted once for every role that it has.
    pub bytes: usize,
    /// Those that tensor cores can do, or a scan's. It is 0 for a kernel that only passes over its operands.
    pub operations: usize,
    /// The sides that decide how well it fills the GPU. Launches of one name have the same kinds, in the same order.
    pub sizes: Vec<usize>,
}

impl LaunchWork {
    pub(crate) fn on<'a>(name: &str, precision: Precision, operands: impl IntoIterator<Item = &'a Array>) -> Self {
        // A strided array may repeat its values, or leave some out.
        let bytes = operands.into_iter().map(|array| array.bytes().min(array.span().bytes())).sum();
        Self { name: name.into(), precision, is_aligned: true, bytes, operations: 0, sizes: Vec::new() }
    }
}
