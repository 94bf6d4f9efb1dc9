//! CUDA kernels for the narrow 1×1 products that move most of a model's bytes. They also do the work of a batch norm
//! before or after the product, and find all of its gradients in one pass. Wider products, and f32, go to cuBLAS.
//!
//! This is no op of its own. `Linear` and `BatchNormSilu` launch it, and their tests check it.

mod sizes;

use sizes::{BACKWARD_TILE_VALUES, FORWARD_TILE_VALUES};

use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::launch::{Argument, Launch, THREADS, VECTOR, Words, longs};
use crate::params::Param;

/// Each block ends by adding its sums to the totals of all, which pays only after a few tiles.
const LEAST_TILES_OF_A_BLOCK: usize = 2;

/// The kernels for up to so many inputs and outputs.
struct Kernels {
    widths: [usize; 2],
    forward: &'static str,
    backward: &'static str,
}

macro_rules! kernels {
    ($($inputs:literal to $outputs:literal),+) => {
        &[$(Kernels {
            widths: [$inputs, $outputs],
            forward: concat!("pointwise_forward_", $inputs, "_to_", $outputs),
            backward: concat!("pointwise_backward_", $inputs, "_to_", $outputs),
        }),+]
    };
}

/// The narrowest come first.
const KERNELS: &[Kernels] = kernels!(32 to 32, 32 to 64, 64 to 32, 64 to 64, 64 to 128, 128 to 64);

/// `Norm` in `batchnorm/norm.cuh`. The default is no norm.
#[derive(Default)]
pub(super) struct Norm {
    pub totals: Option<Array>,
    pub pivot: Option<Array>,
    /// The weight, the bias, the running mean, the running variance and the statistics.
    pub by_channel: Option<[Array; 5]>,
    pub epsilon: f32,
    pub momentum: f32,
}

impl Argument for Norm {
    fn words(&self) -> Words {
        let sums = [&self.totals, &self.pivot].map(|array| array.as_ref().map_or(0, Array::address));
        let by_channel = self.by_channel.as_ref().map_or([0; 5], |arrays| arrays.each_ref().map(Array::address));
        [longs(sums), longs(by_channel), [self.epsilon, self.momentum].words()].concat()
    }

    fn arrays(&self) -> Vec<&Array> {
        self.totals.iter().chain(&self.pivot).chain(self.by_channel.iter().flatten()).collect()
    }
}

/// `NormGradient` in `batchnorm/norm.cuh`: the statistics, the totals, and the gradients of the weight and the bias.
pub(super) type NormGradient = [Array; 4];

/// What a backward pass reads and writes, besides the parameters. `dx` may be `so_far`.
pub(super) struct Backward<'a> {
    pub dy: &'a Array,
    /// The product's output, and the norm that it went through. `dy` is then the gradient of that norm's output.
    pub norm_after: Option<(&'a Array, &'a NormGradient)>,
    pub x: &'a Array,
    /// The norm that `x` went through, whose totals are added to. `dx` is then the gradient of that norm's output.
    pub norm_before: Option<&'a NormGradient>,
    pub so_far: Option<&'a Array>,
    pub dx: &'a Array,
}

#[derive(Clone)]
pub(super) struct Pointwise {
    kernels: &'static Kernels,
    weight: Param,
    bias: Option<Param>,
}

impl Pointwise {
    /// `None` if there is no kernel for this device, precision and these widths.
    pub fn new(device: &Device, widths: [usize; 2], weight: &Param, bias: Option<&Param>) -> Option<Self> {
        let is_half_on_cuda = device.target() == Target::Cuda && device.precision() != Precision::F32;
        if !is_half_on_cuda || !widths.iter().all(|width| width.is_multiple_of(VECTOR)) {
            return None;
        }
        let holds = |kernels: &&Kernels| widths[0] <= kernels.widths[0] && widths[1] <= kernels.widths[1];
        Some(Self { kernels: KERNELS.iter().find(holds)?, weight: weight.clone(), bias: bias.cloned() })
    }

    /// `y` may be `addend`. `totals` gets the sums that a norm after it needs.
    pub fn forward(
        &self,
        device: &Device,
        (x, norm_before): (&Array, &Norm),
        addend: Option<&Array>,
        (y, totals): (&Array, Option<&Array>),
    ) -> Result<()> {
        let (sides, bias) = ([x.rows(), x.channels(), y.channels()], self.bias.as_ref().map(Param::rounded));
        self.launch(self.kernels.forward, x, FORWARD_TILE_VALUES)
            .run(device, &[&sides, x, norm_before, &self.weight.rounded(), &bias.as_ref(), &addend, y, &totals])
    }

    pub fn backward(&self, device: &Device, arrays: Backward<'_>) -> Result<()> {
        let Backward { dy, norm_after, x, norm_before, so_far, dx } = arrays;
        let (sides, dbias) = ([x.rows(), x.channels(), dy.channels()], self.bias.as_ref().map(Param::grad));
        let (y, after) = norm_after.unzip();
        let no_norm: [Array; 0] = [];
        let after = after.map_or(&no_norm as &dyn Argument, |after| after);
        let (statistics_before, totals_before) =
            norm_before.map(|[statistics, totals, ..]| (statistics, totals)).unzip();
        self.launch(self.kernels.backward, x, BACKWARD_TILE_VALUES).run(
            device,
            &[
                &sides,
                dy,
                &y,
                after,
                x,
                &statistics_before,
                &totals_before,
                &self.weight.rounded(),
                &so_far,
                dx,
                &self.weight.grad(),
                &dbias.as_ref(),
            ],
        )
    }

    fn launch(&self, name: &'static str, x: &Array, tile_values: usize) -> Launch {
        let [inputs, outputs] = self.kernels.widths;
        let tiles = x.rows().div_ceil(tile_values / inputs.max(outputs));
        Launch {
            strides: true,
            ..Launch::grid(name, x.dtype(), [tiles.div_ceil(LEAST_TILES_OF_A_BLOCK), 1, 1], THREADS)
        }
    }
}
