//! The scan's scratch memory and launches on CUDA. `kernels.cu` says what each kernel does.

use super::sizes::{
    AHEAD_FLOATS, BACKWARD_VALUES, BEHIND_FLOATS, BLOCK, CHUNK_IN_F32, CHUNK_IN_HALF_PRECISION, FORWARD_FLOATS,
    FORWARD_VALUES, STATES,
};
use super::{DIRECTIONS, Operands, Parts, ScanKind, ScanSettings, for_each_direction};
use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::launch::{Argument, Launch, VECTOR};
use crate::ledger::Kind;

// Sequences are cut for an H100 on every GPU, so that memory does not depend on the GPU.
const MULTIPROCESSORS: usize = 132;
const MOST_BLOCKS: usize = 4 * MULTIPROCESSORS;
const MOST_SEGMENTS: usize = 64;

const SLOT_LEN: usize = (STATES + 1) * BLOCK;

/// A kernel of the fused scan, and what it keeps in shared memory.
struct FusedKernel {
    name: &'static str,
    floats: usize,
    values: usize,
}

const FORWARD: FusedKernel = FusedKernel { name: "scan_forward", floats: FORWARD_FLOATS, values: FORWARD_VALUES };
const FORWARD_FROM_ZERO: FusedKernel = FusedKernel { name: "scan_forward_from_zero", ..FORWARD };
const AHEAD: FusedKernel = FusedKernel { name: "scan_backward_ahead", floats: AHEAD_FLOATS, values: BACKWARD_VALUES };
const BEHIND: FusedKernel = FusedKernel { name: "scan_backward_behind", floats: BEHIND_FLOATS, ..AHEAD };

fn chunk_length(dtype: Precision) -> usize {
    if dtype == Precision::F32 { CHUNK_IN_F32 } else { CHUNK_IN_HALF_PRECISION }
}

/// A multiplier and a shift to the right that together divide any position by `height`, in two instructions on a GPU.
fn divisor(height: usize) -> (usize, usize) {
    // A tensor on CUDA has at most 2³⁰ pixels.
    const POSITION_BITS: u32 = 30;
    let shift = POSITION_BITS + height.next_power_of_two().ilog2();
    ((1u128 << shift).div_ceil(height as u128) as usize, shift as usize)
}

/// How the work is cut into blocks.
struct Plan {
    batch: usize,
    chunks: usize,
    state_groups: usize,
    /// Groups of states times groups of channels.
    groups: usize,
    segments: usize,
    geometry: [usize; 10],
}

impl Plan {
    fn new(Operands { settings, x, .. }: &Operands) -> Self {
        let [batch, height, width, channels] = x.nhwc();
        let (length, state_groups) = (height * width, settings.states.div_ceil(STATES));
        let groups = state_groups * channels.div_ceil(BLOCK);
        let segment_length = segment_length(batch * DIRECTIONS * groups, length, chunk_length(x.dtype()));
        let segments = length.div_ceil(segment_length);
        let (ScanSettings { states, rank, .. }, (multiplier, shift)) = (*settings, divisor(height));
        let geometry = [batch, height, width, channels, states, rank, segments, segment_length, multiplier, shift];
        let chunks = length.div_ceil(chunk_length(x.dtype()));
        Self { batch, chunks, state_groups, groups, segments, geometry }
    }

    /// Room for each thread's states and one more number at the end of each chunk.
    fn borders(&self, device: &Device) -> Result<Array> {
        device.empty([self.groups, DIRECTIONS * self.batch, self.chunks, SLOT_LEN], Precision::F32, Kind::Scratch)
    }

    /// The same at each cut between two segments.
    ///
    /// A larger batch has fewer segments, but must never need less memory. So the room that a smaller batch would have
    /// shrinks no faster than `x` grows.
    fn carries(&self, device: &Device, x: &Array) -> Result<Array> {
        let [_, height, width, _] = x.nhwc();
        let (length, chunk) = (height * width, chunk_length(x.dtype()));
        let slots_of_an_image = x.bytes() / self.batch / (SLOT_LEN * size_of::<f32>());
        let left_by = |batch: usize| {
            let sequences = batch * DIRECTIONS * self.groups;
            let segments = length.div_ceil(segment_length(sequences, length, chunk));
            let slots = sequences * (segments - 1);
            slots.saturating_sub((self.batch - batch) * slots_of_an_image)
        };
        let largest_in_segments = MOST_BLOCKS / (2 * DIRECTIONS * self.groups);
        let slots = (1..=self.batch.min(largest_in_segments)).map(left_by).fold(1, usize::max);
        device.empty([slots, SLOT_LEN], Precision::F32, Kind::Activation)
    }

    /// Runs `segments` segments. They are the grid's slowest side, so that each multiprocessor gets its share of the
    /// first, whose work differs.
    fn run(
        &self,
        device: &Device,
        kernel: FusedKernel,
        segments: usize,
        operands: &Operands,
        more: &[&dyn Argument],
    ) -> Result<()> {
        let (grid, dtype) = ([self.batch * DIRECTIONS, self.groups, segments], operands.x.dtype());
        let launch = Launch::grid(kernel.name, dtype, grid, BLOCK)
            .dynamic_shared(kernel.floats * size_of::<f32>() + kernel.values * dtype.size())
            .aligned(operands.x.channels().is_multiple_of(VECTOR));
        self.launch(device, launch, operands, more)
    }

    fn run_plain(
        &self,
        device: &Device,
        name: &'static str,
        operands: &Operands,
        more: &[&dyn Argument],
    ) -> Result<()> {
        let grid = [self.batch, DIRECTIONS, operands.x.channels().div_ceil(BLOCK)];
        self.launch(device, Launch::grid(name, operands.x.dtype(), grid, BLOCK), operands, more)
    }

    fn launch(&self, device: &Device, launch: Launch, operands: &Operands, more: &[&dyn Argument]) -> Result<()> {
        let Operands { x, projected, weights: [dt_proj, dt_bias, a_log, d], .. } = operands;
        let inputs: [&dyn Argument; 7] = [&self.geometry, x, projected, dt_proj, dt_bias, a_log, d];
        launch.run(device, &[&inputs[..], more].concat())
    }
}

/// A small batch leaves most of a GPU idle unless the sequence is cut too, which adds work to each position.
fn segment_length(blocks: usize, length: usize, chunk: usize) -> usize {
    // In tenths of a block for each multiprocessor. With fewer blocks than this, a multiprocessor only waits more.
    const LEAST_LOAD: usize = 24;
    // What a block spends on one position, as measured on Hopper in tens of cycles.
    const FORWARD_COST: usize = 19;
    const BACKWARD_COST: usize = 66;
    const BACKWARD_COST_IN_SEGMENTS: usize = 71;
    let load = |segments: usize| (10 * (blocks * segments).div_ceil(MULTIPROCESSORS)).max(LEAST_LOAD);
    let cost = |&steps: &usize| match length.div_ceil(steps) {
        1 => steps * load(1) * (FORWARD_COST + BACKWARD_COST),
        segments => steps * (2 * load(segments - 1) * FORWARD_COST + load(segments) * BACKWARD_COST_IN_SEGMENTS),
    };
    let counts = 1..=(MOST_BLOCKS / blocks).clamp(1, MOST_SEGMENTS);
    counts
        .map(|count| length.div_ceil(count).next_multiple_of(chunk))
        .min_by_key(cost)
        .expect("one segment is a choice")
}

/// The output in parts, and the states that backward needs.
pub(super) fn forward(device: &Device, operands: &Operands) -> Result<([Array; DIRECTIONS], Option<Array>)> {
    let (plan, x) = (Plan::new(operands), &operands.x);
    if operands.settings.kind == ScanKind::Plain {
        let parts = for_each_direction(device, 1, x, x.dtype())?;
        let states = device.empty([DIRECTIONS, operands.settings.states, x.len()], Precision::F32, Kind::Activation)?;
        plan.run_plain(device, "scan_plain_forward", operands, &[&states, &parts])?;
        return Ok((parts, Some(states)));
    }
    let carries = plan.carries(device, x)?;
    let parts = for_each_direction(device, plan.state_groups, x, x.dtype())?;
    let cuts = plan.segments - 1;
    if cuts > 0 {
        plan.run(device, FORWARD_FROM_ZERO, cuts, operands, &[&carries, &parts])?;
    }
    plan.run(device, FORWARD, cuts.max(1), operands, &[&carries, &parts])?;
    Ok((parts, Some(carries)))
}

pub(super) fn backward(
    device: &Device,
    operands: &Operands,
    kept: Option<&Array>,
    dy: &Array,
    gradients: &[Array; 4],
) -> Result<Parts> {
    let (plan, Operands { x, projected, settings, .. }) = (Plan::new(operands), operands);
    let [ddt_proj, ddt_bias, da_log, dd] = gradients;
    if settings.kind == ScanKind::Plain {
        let dx = for_each_direction(device, 1, x, Precision::F32)?;
        let dprojected = device.zeros([1, projected.len()], Precision::F32, Kind::Scratch)?;
        let carried =
            device.zeros([DIRECTIONS * plan.batch, settings.states, x.channels()], Precision::F32, Kind::Scratch)?;
        plan.run_plain(
            device,
            "scan_plain_backward",
            operands,
            &[dy, &kept, &carried, &dx, &dprojected, ddt_proj, ddt_bias, da_log, dd],
        )?;
        return Ok(Parts { dx, dprojected });
    }
    let dx = for_each_direction(device, plan.state_groups, x, Precision::F32)?;
    let dprojected = device.empty([plan.groups, projected.len()], projected.dtype(), Kind::Gradient)?;
    if plan.state_groups > 1 {
        // Each group writes its own states' columns only.
        device.fill_bytes(&dprojected, 0)?;
    }
    let borders = plan.borders(device)?;
    let returns = kept.map(|carries| device.empty_like(carries, Kind::Scratch)).transpose()?;
    plan.run(
        device,
        AHEAD,
        plan.segments,
        operands,
        &[dy, &kept, &returns.as_ref(), &borders, &dx, &dprojected, da_log],
    )?;
    plan.run(
        device,
        BEHIND,
        plan.segments,
        operands,
        &[dy, &returns.as_ref(), &borders, &dx, &dprojected, ddt_proj, ddt_bias, da_log, dd],
    )?;
    Ok(Parts { dx, dprojected })
}

/// Whether `backward` leaves x's gradient in half precision inside its parts of f32, so that only `merge` can read it.
pub(super) fn narrows_in_place(operands: &Operands) -> bool {
    operands.settings.kind == ScanKind::Fused && operands.x.dtype() != Precision::F32
}

pub(super) fn merge(device: &Device, parts: [Array; DIRECTIONS], so_far: Option<&Array>, total: &Array) -> Result<()> {
    let count = parts[0].len() / total.len();
    Launch::lanes("scan_merge", total, VECTOR, total.rows())
        .run(device, &[&parts, &count, &total.rows(), &total.channels(), &so_far, total])
}

#[cfg(test)]
mod tests {
    use super::divisor;

    #[test]
    fn a_divisor_is_exact_up_to_the_last_position() {
        const POSITIONS: usize = 1 << 30;
        for height in (1..=4100).chain([65_535, 65_536, 65_537, POSITIONS - 1, POSITIONS]) {
            let (multiplier, shift) = divisor(height);
            assert!(u32::try_from(multiplier).is_ok(), "the multiplier for {height} must fit a register");
            // The error grows with the position, and shows first at the end of a column.
            let end_of_last_whole_column = POSITIONS / height * height - 1;
            for position in [0, height - 1, height % POSITIONS, end_of_last_whole_column, POSITIONS - 1] {
                assert_eq!((position * multiplier) >> shift, position / height, "{position} / {height}");
            }
        }
    }
}
