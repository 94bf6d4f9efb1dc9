//! A small model with faults to choose from, for `leak` and `compare` to find.
//!
//!     cargo run --release --example faulty -- leak --set model.leak=forward
//!     cargo run --release --example faulty -- compare --vary model.variant=plain,reordered,halved

use std::cell::{Cell, RefCell};
use std::hint::black_box;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};
use sweep::engine::ops::{Linear, checkpoint};
use sweep::engine::{Defaults, Input, Model, Prediction, Result, Scope, Tensor, Values, Workload};

/// A batch of four is 64 KiB.
const SIDE: usize = 64;
const LEAKED_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Faulty {
    leak: Leak,
    variant: Variant,
    /// How many of the models that a process builds are sound. Each stage builds one.
    sound_stages: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Leak {
    #[default]
    None,
    /// Keeps a tensor from each forward pass.
    Forward,
    /// Keeps one from each backward pass, with `train.checkpointing`.
    Backward,
    /// Keeps each batch, which costs nothing while the batch is always the same.
    Batches,
    /// Forgets a vector.
    Heap,
    /// Calls a C library that never frees.
    Library,
    /// No leak: keeps the last three tensors.
    Window,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Variant {
    #[default]
    Plain,
    /// The same result, summed in another order.
    Reordered,
    /// The same result from 256 copies.
    Hungry,
    /// Half the result.
    Halved,
    /// With `train.checkpointing`, backward runs other code than forward did.
    Fickle,
    Nan,
}

impl Workload for Faulty {
    fn inputs(&self) -> Vec<Input> {
        vec![Input::new("x", &[SIDE, SIDE], Values::Real)]
    }

    fn build(&self, scope: &Scope) -> Result<Box<dyn Model>> {
        static BUILT: AtomicUsize = AtomicUsize::new(0);
        let leak = if BUILT.fetch_add(1, Ordering::Relaxed) < self.sound_stages { Leak::None } else { self.leak };
        let layer = Linear::new(&scope.sub("layer"), SIDE, SIDE);
        Ok(Box::new(Net { layer, leak, variant: self.variant, kept: Rc::default() }))
    }

    fn defaults(&self) -> Defaults {
        let mut defaults = Defaults::default();
        defaults.same_result = vec!["model.variant"];
        defaults
    }
}

#[derive(Clone)]
struct Net {
    layer: Linear,
    leak: Leak,
    variant: Variant,
    kept: Rc<RefCell<Vec<Tensor>>>,
}

impl Net {
    fn keep(&self, x: &Tensor) -> Result<()> {
        let copy = x.clone().scale(2.0)?;
        self.kept.borrow_mut().push(copy);
        Ok(())
    }

    fn lose_memory(&self, x: &Tensor) -> Result<()> {
        match self.leak {
            Leak::None | Leak::Backward => {}
            Leak::Forward => self.keep(x)?,
            Leak::Batches => self.kept.borrow_mut().push(x.clone()),
            Leak::Heap => std::mem::forget(black_box(vec![1u8; LEAKED_BYTES])),
            // SAFETY: the block is written only if it was given, and only within its size.
            Leak::Library => unsafe {
                let block = black_box(libc::malloc(LEAKED_BYTES));
                if !block.is_null() {
                    libc::memset(block, 1, LEAKED_BYTES);
                }
            },
            Leak::Window => {
                self.keep(x)?;
                let mut kept = self.kept.borrow_mut();
                if kept.len() > 3 {
                    kept.remove(0);
                }
            }
        }
        Ok(())
    }
}

impl Model for Net {
    fn forward(&self, inputs: &[Tensor]) -> Result<Prediction> {
        self.lose_memory(&inputs[0])?;
        let (net, has_run) = (self.clone(), Cell::new(false));
        let y = checkpoint(inputs[0].clone(), move |x| {
            let in_backward = has_run.replace(true);
            if in_backward && net.leak == Leak::Backward {
                net.keep(&x)?;
            }
            let y = net.layer.forward(&x.into_trial_precision()?, None)?;
            y.into_f32()?.scale(if in_backward && net.variant == Variant::Fickle { 1.1 } else { 1.0 })
        })?;
        let y = y.abs()?;
        let terms = match self.variant {
            Variant::Plain | Variant::Fickle => y,
            Variant::Reordered => y.sum(1)?.scale(1.0 / SIDE as f32)?,
            Variant::Hungry => y.unsqueeze(1)?.expand(&[y.shape()[0], 256, SIDE, SIDE])?.contiguous()?,
            Variant::Halved => y.scale(0.5)?,
            Variant::Nan => y.scale(f32::NAN)?,
        };
        Ok(Prediction::new(terms.mean()?))
    }
}

fn main() -> ExitCode {
    sweep::main(sweep::Workloads::new().with::<Faulty>("faulty"))
}
