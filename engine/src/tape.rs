//! The tape: each op's backward pass, in the order in which the ops ran.
//!
//! A backward pass is a closure, and what it captures is all that the op saves. It is dropped as soon as it has run.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::Precision;
use crate::array::{Array, Shape};
use crate::device::Device;
use crate::error::Result;
use crate::ledger::{Kind, Owner};
use crate::ops::sum;
use crate::tensor::Tensor;

/// Why the model is being run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Pass {
    #[default]
    Train,
    /// A checkpoint's first run: it trains, but saves nothing.
    Forget,
    /// A checkpoint's second run, inside backward: it saves, but leaves running statistics alone.
    Replay,
    Evaluate,
}

type Backward = Box<dyn FnOnce(&Device, Array) -> Result<()>>;

struct Node {
    owner: Owner,
    output: Grad,
    backward: Backward,
}

#[derive(Default)]
pub(crate) struct Tape {
    nodes: RefCell<Vec<Node>>,
    pass: Cell<Pass>,
    pub checkpointing: Cell<bool>,
}

impl Tape {
    pub fn pass(&self) -> Pass {
        self.pass.get()
    }

    pub fn is_recording(&self) -> bool {
        matches!(self.pass(), Pass::Train | Pass::Replay)
    }

    pub fn during<T>(&self, pass: Pass, run: impl FnOnce() -> T) -> T {
        let before = self.pass.replace(pass);
        let result = run();
        self.pass.set(before);
        result
    }

    /// Drops every backward pass without running it.
    pub fn clear(&self) {
        self.nodes.take();
    }

    pub fn len(&self) -> usize {
        self.nodes.borrow().len()
    }
}

impl Device {
    /// Makes `output` the result of an op. `backward` gets its gradient, if it has one when its turn comes.
    pub fn record(&self, output: Array, backward: impl FnOnce(&Device, Array) -> Result<()> + 'static) -> Tensor {
        if !self.tape().is_recording() {
            return Tensor::new(self, output, Grad::unwanted());
        }
        let grad = Grad::wanted();
        let node = Node { owner: self.owner(), output: grad.clone(), backward: Box::new(backward) };
        self.tape().nodes.borrow_mut().push(node);
        Tensor::new(self, output, grad)
    }

    /// Runs the backward passes, latest first, until the tape is `len` ops long.
    pub fn rewind(&self, len: usize) -> Result<()> {
        while self.tape().len() > len {
            let node = self.tape().nodes.borrow_mut().pop().expect("the tape is not empty");
            self.set_owner(node.owner);
            if let Some(gradient) = node.output.take() {
                (node.backward)(self, gradient)?;
            }
        }
        Ok(())
    }
}

/// Where a tensor's gradient gathers.
#[derive(Clone)]
pub(crate) struct Grad(Option<Rc<Cell<Option<Array>>>>);

impl Grad {
    pub fn wanted() -> Self {
        Self(Some(Rc::default()))
    }

    pub fn unwanted() -> Self {
        Self(None)
    }

    pub fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    /// This, or if it is unwanted a place that nobody reads. It is for a kernel that must run either way, because it
    /// also finds the gradients of parameters.
    pub fn or_discarded(&self) -> Self {
        if self.is_wanted() { self.clone() } else { Self::wanted() }
    }

    pub fn take(&self) -> Option<Array> {
        self.0.as_ref()?.take()
    }

    /// Adds a finished gradient. The first one is kept as it is, without a copy.
    pub fn add(&self, device: &Device, gradient: Array) -> Result<()> {
        let Some(slot) = &self.0 else { return Ok(()) };
        if let Some(so_far) = slot.take() {
            let total = device.overwriting(Some(&so_far), so_far.shape(), so_far.dtype(), Kind::Gradient)?;
            sum::add_up(device, &gradient, Some(&so_far), &total)?;
            slot.set(Some(total));
        } else {
            slot.set(Some(gradient));
        }
        Ok(())
    }

    /// Lets a kernel add its part as it writes: `kernel(so_far, total)`, where the two may be the same array.
    /// The kernel is not called if the gradient is not wanted.
    pub fn accumulate(
        &self,
        device: &Device,
        shape: Shape,
        dtype: Precision,
        kernel: impl FnOnce(Option<&Array>, &Array) -> Result<()>,
    ) -> Result<()> {
        let Some(slot) = &self.0 else { return Ok(()) };
        let so_far = slot.take();
        let total = device.overwriting(so_far.as_ref(), shape, dtype, Kind::Gradient)?;
        kernel(so_far.as_ref(), &total)?;
        slot.set(Some(total));
        Ok(())
    }
}
