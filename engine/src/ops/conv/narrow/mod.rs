//! Our own CUDA kernels for convolutions with few channels, where cuDNN's reach less than half of the bandwidth.

mod sizes;

use sizes::{BLOCK, SLAB, TILE, WEIGHT_BYTES, WINDOW_BYTES};

use super::{Convolution, Wanted};
use crate::Precision;
use crate::device::Device;
use crate::error::Result;
use crate::launch::{Launch, VECTOR};

/// The weights for more channels than this do not fit in the shared memory of every GPU.
const MOST_CHANNELS: usize = 2 * SLAB;

/// Each block ends by adding its sums to the weight's gradient, which pays only after a few tiles.
const LEAST_TILES_FOR_A_WEIGHT_GRADIENT: usize = 4;

pub(super) fn suits(Convolution { stride, input, output, .. }: Convolution<'_>) -> bool {
    let is_narrow = |channels: usize| channels <= MOST_CHANNELS && channels.is_multiple_of(VECTOR);
    let is_half = input.dtype() != Precision::F32 && input.dtype() == output.dtype();
    stride == 1 && is_half && is_narrow(input.channels()) && is_narrow(output.channels())
}

pub(super) fn run(device: &Device, convolution: Convolution<'_>) -> Result<()> {
    let (Convolution { wanted, input, weight, output, .. }, operations) = (convolution, convolution.operations());
    let ([batch, height, width, inputs], outputs) = (input.nhwc(), output.channels());
    let sides = [batch, height, width, inputs, outputs];
    let tiles = batch * height.div_ceil(TILE) * width.div_ceil(TILE);
    let (input_slabs, output_slabs) = (inputs.div_ceil(SLAB), outputs.div_ceil(SLAB));
    let launch = |name, grid| Launch { strides: true, operations, ..Launch::grid(name, input.dtype(), grid, BLOCK) };
    match wanted {
        Wanted::Output => launch("narrow_conv_forward", [tiles, output_slabs, 1])
            .dynamic_shared(WINDOW_BYTES + input_slabs * WEIGHT_BYTES)
            .run(device, &[&sides, input, weight, output]),
        Wanted::Input => launch("narrow_conv_input_gradient", [tiles, input_slabs, 1])
            .dynamic_shared(WINDOW_BYTES + output_slabs * WEIGHT_BYTES)
            .run(device, &[&sides, output, weight, input]),
        Wanted::Weight => {
            let grid = [tiles.div_ceil(LEAST_TILES_FOR_A_WEIGHT_GRADIENT), input_slabs, output_slabs];
            launch("narrow_conv_weight_gradient", grid).run(device, &[&sides, input, output, weight])
        }
    }
}
