//! The scan's scratch memory and launches on CUDA. `kernels.cu` says what each kernel does.

use super::segments::{MOST_SEQUENCES_TO_CUT, Segments};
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

const SLOT_LEN: usize = (STATES + 1) * BLOCK;
/// Roughly what a position takes for one state. Measured launches supply the exact factor of each kernel.
const OPERATIONS_FOR_A_STATE: usize = 16;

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

#[derive(Clone, Copy)]
enum Pass {
    Forward,
    Backward,
}

/// How a pass is cut into blocks.
struct Plan<'a> {
    operands: &'a Operands,
    pass: Pass,
    batch: usize,
    positions: usize,
    chunk: usize,
    state_groups: usize,
    /// Groups of states times groups of channels.
    groups: usize,
}

impl<'a> Plan<'a> {
    fn new(operands: &'a Operands, pass: Pass) -> Self {
        let [batch, height, width, channels] = operands.x.nhwc();
        let state_groups = operands.settings.states.div_ceil(STATES);
        let groups = state_groups * channels.div_ceil(BLOCK);
        let chunk = chunk_length(operands.x.dtype());
        Self { operands, pass, batch, positions: height * width, chunk, state_groups, groups }
    }

    fn sequences(&self) -> usize {
        self.batch * DIRECTIONS * self.groups
    }

    fn segments(&self) -> Segments {
        match self.pass {
            Pass::Forward => Segments::of_forward(self.sequences(), self.positions),
            Pass::Backward => Segments::of_backward(self.sequences(), self.positions, self.chunk),
        }
    }

    /// `Geometry` in `walk.cuh`.
    fn geometry(&self) -> [usize; 10] {
        let [batch, height, width, channels] = self.operands.x.nhwc();
        let ScanSettings { states, rank, .. } = self.operands.settings;
        let Segments { count, length } = self.segments();
        let (multiplier, shift) = divisor(height);
        [batch, height, width, channels, states, rank, count, length, multiplier, shift]
    }

    /// Room for each thread's states and one more number at the end of each chunk.
    fn borders(&self, device: &Device) -> Result<Array> {
        let chunks = self.positions.div_ceil(self.chunk);
        device.empty([self.sequences(), chunks, SLOT_LEN], Precision::F32, Kind::Scratch)
    }

    /// The same at each cut between two segments.
    ///
    /// A larger batch has fewer segments, but must never need less memory. So the room that a smaller batch would have
    /// shrinks no faster than `x` grows.
    fn at_cuts(&self, device: &Device, kind: Kind) -> Result<Array> {
        let slots_of_an_image = self.operands.x.bytes() / self.batch / (SLOT_LEN * size_of::<f32>());
        let left_by = |batch: usize| {
            let smaller = Self { batch, ..*self };
            let slots = smaller.sequences() * smaller.segments().cuts();
            slots.saturating_sub((self.batch - batch) * slots_of_an_image)
        };
        let largest_in_segments = MOST_SEQUENCES_TO_CUT / (DIRECTIONS * self.groups);
        let slots = (1..=self.batch.min(largest_in_segments)).map(left_by).fold(1, usize::max);
        device.empty([slots, SLOT_LEN], Precision::F32, kind)
    }

    /// Runs `segments` segments. They are the grid's slowest side, so that each multiprocessor gets its share of the
    /// first, whose work differs.
    fn run(&self, device: &Device, kernel: FusedKernel, segments: usize, more: &[&dyn Argument]) -> Result<()> {
        let x = &self.operands.x;
        let launch = Launch::grid(kernel.name, x.dtype(), [self.batch * DIRECTIONS, self.groups, segments], BLOCK)
            .dynamic_shared(kernel.floats * size_of::<f32>() + kernel.values * x.dtype().size())
            .aligned(x.channels().is_multiple_of(VECTOR))
            .operations(self.sequences() * segments * self.segments().length * STATES * BLOCK * OPERATIONS_FOR_A_STATE)
            .alone();
        self.launch(device, launch, more)
    }

    fn run_plain(&self, device: &Device, name: &'static str, more: &[&dyn Argument]) -> Result<()> {
        let x = &self.operands.x;
        let grid = [self.batch, DIRECTIONS, x.channels().div_ceil(BLOCK)];
        let operations = DIRECTIONS * x.len() * self.operands.settings.states * OPERATIONS_FOR_A_STATE;
        self.launch(device, Launch::grid(name, x.dtype(), grid, BLOCK).operations(operations), more)
    }

    fn launch(&self, device: &Device, launch: Launch, more: &[&dyn Argument]) -> Result<()> {
        let Operands { x, projected, weights: [dt_proj, dt_bias, a_log, d], .. } = self.operands;
        let inputs: [&dyn Argument; 7] = [&self.geometry(), x, projected, dt_proj, dt_bias, a_log, d];
        launch.run(device, &[&inputs[..], more].concat())
    }
}

/// The output in parts, and the states that backward needs.
pub(super) fn forward(device: &Device, operands: &Operands) -> Result<([Array; DIRECTIONS], Option<Array>)> {
    let (plan, x) = (Plan::new(operands, Pass::Forward), &operands.x);
    if operands.settings.kind == ScanKind::Plain {
        let parts = for_each_direction(device, 1, x, x.dtype())?;
        let states = device.empty([DIRECTIONS, operands.settings.states, x.len()], Precision::F32, Kind::Activation)?;
        plan.run_plain(device, "scan_plain_forward", &[&states, &parts])?;
        return Ok((parts, Some(states)));
    }
    let backward = Plan::new(operands, Pass::Backward);
    let backward_segments = backward.segments();
    // `Cuts` in `kernels.cu`.
    let backward_cuts = [backward_segments.cuts(), backward_segments.length];
    let starts = backward.at_cuts(device, Kind::Activation)?;
    let carries = plan.at_cuts(device, Kind::Scratch)?;
    let parts = for_each_direction(device, plan.state_groups, x, x.dtype())?;
    let arguments: [&dyn Argument; 4] = [&carries, &backward_cuts, &starts, &parts];
    let cuts = plan.segments().cuts();
    if cuts > 0 {
        plan.run(device, FORWARD_FROM_ZERO, cuts, &arguments)?;
    }
    plan.run(device, FORWARD, cuts.max(1), &arguments)?;
    Ok((parts, Some(starts)))
}

pub(super) fn backward(
    device: &Device,
    operands: &Operands,
    kept: Option<&Array>,
    dy: &Array,
    gradients: &[Array; 4],
) -> Result<Parts> {
    let (plan, Operands { x, projected, settings, .. }) = (Plan::new(operands, Pass::Backward), operands);
    let [ddt_proj, ddt_bias, da_log, dd] = gradients;
    if settings.kind == ScanKind::Plain {
        let dx = for_each_direction(device, 1, x, Precision::F32)?;
        let dprojected = device.zeros([1, projected.len()], Precision::F32, Kind::Scratch)?;
        let carried =
            device.zeros([DIRECTIONS * plan.batch, settings.states, x.channels()], Precision::F32, Kind::Scratch)?;
        plan.run_plain(
            device,
            "scan_plain_backward",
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
    let returns = plan.at_cuts(device, Kind::Scratch)?;
    let segments = plan.segments().count;
    plan.run(device, AHEAD, segments, &[dy, &kept, &returns, &borders, &dx, &dprojected, da_log])?;
    plan.run(device, BEHIND, segments, &[dy, &returns, &borders, &dx, &dprojected, ddt_proj, ddt_bias, da_log, dd])?;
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
