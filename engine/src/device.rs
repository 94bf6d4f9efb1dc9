//! One trial's view of the hardware: where ops get arrays, and where they leave their backward passes.

use std::cell::{Cell, OnceCell, RefCell};
use std::panic::Location;
use std::rc::Rc;

use crate::Precision;
use crate::arena::{Cursor, Lease};
use crate::array::{Array, Shape};
use crate::buffer::Buffer;
use crate::cpu::{self, View};
use crate::cuda::Gpu;
use crate::error::{Error, Result};
use crate::hardware::{Backend, Hardware, Target};
use crate::history::{Block, Event};
use crate::launch::LaunchWork;
use crate::ledger::{Kind, Ledger, Owner};
use crate::tape::Tape;

/// cuBLAS and cuDNN choose among the algorithms that fit in this, so that their memory is known from shapes alone.
const WORKSPACE_BYTES: usize = 32 << 20;

const TOTALS_LEN: usize = 1 << 16;

/// Kernels count pixels in 32 bits, with room to step past the end. Offsets of values have 64.
const MAX_CUDA_PIXELS: usize = 1 << 30;

#[derive(Clone)]
pub(crate) struct Device(Rc<State>);

struct State {
    hardware: Hardware,
    precision: Precision,
    ledger: Rc<Ledger>,
    tape: Tape,
    /// Without a cursor, each new buffer is an allocation of its own.
    cursor: RefCell<Option<Cursor>>,
    workspace: OnceCell<Array>,
    totals: OnceCell<Array>,
    totals_used: Cell<usize>,
    /// `None` unless they are being listed.
    launches: RefCell<Option<Vec<LaunchWork>>>,
}

impl Device {
    pub fn new(hardware: &Hardware, precision: Precision) -> Self {
        Self(Rc::new(State {
            hardware: Hardware { backend: hardware.backend.clone(), ..*hardware },
            precision,
            ledger: Rc::new(Ledger::new(Owner { module: "the trial".into(), line: Location::caller() })),
            tape: Tape::default(),
            cursor: RefCell::default(),
            workspace: OnceCell::new(),
            totals: OnceCell::new(),
            totals_used: Cell::new(0),
            launches: RefCell::default(),
        }))
    }

    pub fn backend(&self) -> &Backend {
        &self.0.hardware.backend
    }

    pub fn architecture(&self) -> Option<u32> {
        self.0.hardware.architecture
    }

    pub fn target(&self) -> Target {
        self.0.hardware.target()
    }

    pub fn has_data(&self) -> bool {
        !matches!(self.0.hardware.backend, Backend::ShapesOnly(_))
    }

    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    pub fn ledger(&self) -> &Rc<Ledger> {
        &self.0.ledger
    }

    pub fn tape(&self) -> &Tape {
        &self.0.tape
    }

    /// Calls `run`, whose buffers take their places from `cursor`. It must make exactly those that were planned.
    pub fn following<T>(&self, cursor: Cursor, run: impl FnOnce() -> Result<T>) -> Result<T> {
        self.0.cursor.replace(Some(cursor));
        let result = run();
        let cursor = self.0.cursor.take().expect("no layout is followed inside another");
        result.and_then(|value| cursor.finish().map(|()| value))
    }

    /// The planned place of a new buffer, if it has one.
    pub fn next_place(&self, bytes: usize, what: impl Fn() -> String) -> Result<Option<Lease>> {
        self.0.cursor.borrow_mut().as_mut().map_or(Ok(None), |cursor| cursor.next_place(bytes, what))
    }

    pub fn owner(&self) -> Owner {
        self.0.ledger.owner.borrow().clone()
    }

    pub fn set_owner(&self, owner: Owner) {
        self.0.ledger.owner.replace(owner);
    }

    /// Attributes what follows to `module`, at the line of the model that called the op.
    #[track_caller]
    pub fn charge(&self, module: &Rc<str>) {
        self.set_owner(Owner { module: module.clone(), line: Location::caller() });
    }

    /// The same for an op without parameters, which counts as part of the module before it.
    #[track_caller]
    pub fn charge_line(&self) {
        self.0.ledger.owner.borrow_mut().line = Location::caller();
    }

    /// An array whose values are unspecified until an op writes them.
    pub fn empty(&self, shape: impl Into<Shape>, dtype: Precision, kind: Kind) -> Result<Array> {
        let shape = shape.into();
        let array = Array::new(Buffer::new(self, shape, dtype, kind)?, shape, dtype);
        if self.target() == Target::Cuda && kind != Kind::Scratch && array.rows() > MAX_CUDA_PIXELS {
            return Err(Error::SizeLimit(format!("{shape:?} in {} has more than 2^30 pixels", self.owner())));
        }
        // All ones is a NaN in each precision, so a value that no kernel wrote fails its test.
        #[cfg(test)]
        self.fill_bytes(&array, 0xff)?;
        Ok(array)
    }

    pub fn empty_like(&self, other: &Array, kind: Kind) -> Result<Array> {
        self.empty(other.shape(), other.dtype(), kind)
    }

    pub fn zeros(&self, shape: impl Into<Shape>, dtype: Precision, kind: Kind) -> Result<Array> {
        let array = self.empty(shape, dtype, kind)?;
        self.fill_bytes(&array, 0)?;
        Ok(array)
    }

    /// Where to write a result that is computed from `input` value by value: over it, if nothing else can see it.
    pub fn overwriting(&self, input: Option<&Array>, shape: Shape, dtype: Precision, kind: Kind) -> Result<Array> {
        match input {
            Some(input) if input.is_unshared() => Ok(input.clone()),
            _ => self.empty(shape, dtype, kind),
        }
    }

    /// The scratch memory of cuBLAS and cuDNN, kept for the whole trial.
    pub fn workspace(&self) -> Result<Array> {
        self.kept(&self.0.workspace, WORKSPACE_BYTES / size_of::<f32>())
    }

    /// Zeros for one kernel to add up its blocks' sums in, and for the next to read. They are good until the next
    /// call, and come from a store that is cleared as a whole, which saves a launch for each.
    pub fn totals(&self, count: usize) -> Result<Array> {
        if count > TOTALS_LEN {
            return self.zeros([count], Precision::F32, Kind::Scratch);
        }
        let used = &self.0.totals_used;
        if used.get() + count > TOTALS_LEN {
            self.clear_totals()?;
        }
        let start = used.replace((used.get() + count).next_multiple_of(32));
        Ok(self.kept(&self.0.totals, TOTALS_LEN)?.part(start, [count]))
    }

    fn clear_totals(&self) -> Result<()> {
        self.0.totals_used.set(0);
        self.fill_bytes(&self.kept(&self.0.totals, TOTALS_LEN)?, 0)
    }

    /// Makes every step start from the same state, so that each has the same peak and any can be replayed.
    pub fn begin_step(&self) -> Result<()> {
        if self.target() == Target::Cuda {
            self.workspace()?;
            self.clear_totals()?;
        }
        Ok(())
    }

    fn kept(&self, cell: &OnceCell<Array>, len: usize) -> Result<Array> {
        if let Some(array) = cell.get() {
            return Ok(array.clone());
        }
        let array = self.zeros([len], Precision::F32, Kind::Scratch)?;
        Ok(cell.get_or_init(|| array).clone())
    }

    /// Runs CPU code, unless only shapes are run.
    pub fn on_cpu(&self, kernel: impl FnOnce()) -> Result<()> {
        if let Backend::Cpu = self.0.hardware.backend {
            kernel();
            cpu::allocator::check_cap().inspect_err(|error| self.note_refusal(error, || None))?;
        }
        Ok(())
    }

    /// Calls the GPU or its libraries, unless only shapes are run.
    pub fn on_gpu(&self, call: impl FnOnce(&Gpu) -> Result<()>) -> Result<()> {
        match &self.0.hardware.backend {
            Backend::Cuda(gpu) => call(gpu).inspect_err(|error| self.note_refusal(error, || None)),
            _ => Ok(()),
        }
    }

    /// Gives the GPU work, unless only shapes are run.
    pub fn launch(&self, work: impl FnOnce() -> LaunchWork, call: impl FnOnce(&Gpu) -> Result<()>) -> Result<()> {
        if let Some(launches) = &mut *self.0.launches.borrow_mut() {
            launches.push(work());
        }
        self.on_gpu(|gpu| gpu.timed(|| call(gpu)))
    }

    /// What `run` launches, in order.
    pub fn launches_of(&self, run: impl FnOnce() -> Result<()>) -> Result<Vec<LaunchWork>> {
        self.0.launches.replace(Some(Vec::new()));
        let result = run();
        let launches = self.0.launches.take().unwrap_or_default();
        result.map(|()| launches)
    }

    /// If memory ran out, marks the moment in the journal, before the error drops what was alive.
    pub fn note_refusal(&self, error: &Error, asked: impl FnOnce() -> Option<Block>) {
        if let Error::OutOfMemory(_) | Error::HostOutOfMemory(_) = error {
            self.ledger().note(|| {
                let meters = self.0.hardware.meters();
                Event::OutOfMemory { asked: asked(), held_bytes: meters.ok().map(|meters| meters.allocated) }
            });
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.on_gpu(Gpu::synchronize)
    }

    pub fn fill_bytes(&self, array: &Array, byte: u8) -> Result<()> {
        self.on_cpu(|| array.view().fill_bytes(byte))?;
        self.launch(|| LaunchWork::on("fill", Precision::F32, [array]), |gpu| gpu.fill_bytes(array, byte))
    }

    pub fn copy(&self, from: &Array, to: &Array) -> Result<()> {
        assert_eq!((from.len(), from.dtype()), (to.len(), to.dtype()));
        self.on_cpu(|| to.view().copy_from(from.view()))?;
        self.launch(|| LaunchWork::on("copy", Precision::F32, [from, to]), |gpu| gpu.copy(from, to))
    }

    /// Writes values from the host, rounded to the array's precision.
    pub fn upload(&self, values: &[f32], to: &Array) -> Result<()> {
        assert_eq!(values.len(), to.len());
        self.on_cpu(|| to.view().write(0, values))?;
        self.on_gpu(|gpu| {
            let mut words = vec![0; to.bytes().div_ceil(4)];
            View::over(&mut words, to.dtype()).write(0, values);
            gpu.upload(&words, to)
        })
    }

    /// The array's values, once everything before has run. Empty when only shapes are run.
    pub fn download(&self, from: &Array) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        self.on_cpu(|| values = from.view().read_all())?;
        self.on_gpu(|gpu| {
            let mut words = vec![0; from.bytes().div_ceil(4)];
            gpu.download(from, &mut words)?;
            values = View::over(&mut words, from.dtype()).read(0..from.len());
            Ok(())
        })?;
        Ok(values)
    }
}
