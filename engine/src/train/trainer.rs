//! A model on a device with its batch and its optimizer, and the train step.

use std::path::Path;
use std::rc::Rc;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::files::{Named, TensorFile};
use super::optimizer::Updater;
use super::{TrialPlan, batch};
use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::hardware::Hardware;
use crate::ledger::Kind;
use crate::params::{Role, Scope, Spec, Store, transpose};
use crate::tape::Pass;
use crate::tensor::Tensor;
use crate::workload::{Model, Prediction, Workload};

/// Builds the model without giving it memory.
pub(super) fn declare(workload: &dyn Workload) -> Result<(Rc<Store>, Box<dyn Model>)> {
    workload.check().map_err(|invalid| Error::Failed(format!("{} {}", invalid.field, invalid.problem)))?;
    let store = Rc::default();
    let model = workload.build(&Scope::root(&store))?;
    Ok((store, model))
}

/// As PyTorch counts them: frozen ones too, but no running statistics. It touches no device.
pub fn parameter_count(workload: &dyn Workload) -> Result<u64> {
    let (store, _) = declare(workload)?;
    let entries = store.entries();
    Ok(entries
        .iter()
        .filter(|entry| entry.spec.role != Role::Statistic)
        .fold(0u64, |count, entry| count.saturating_add(entry.spec.len() as u64)))
}

/// Weights and each input draw from streams of their own, so that none depends on the size of another.
fn generator(seed: u64, stream: usize) -> Pcg64Mcg {
    let mut seeds = Pcg64Mcg::seed_from_u64(seed);
    seeds.advance(1024 * stream as u128);
    Pcg64Mcg::from_rng(&mut seeds)
}

/// A run of shapes reads no file.
fn open<'a>(device: &Device, path: Option<&'a Path>) -> Result<Option<TensorFile<'a>>> {
    path.filter(|_| device.has_data()).map(TensorFile::open).transpose()
}

/// A batch of each input: the samples of the plan's file, or else synthetic ones from `seed`.
fn draw(device: &Device, workload: &dyn Workload, plan: &TrialPlan, seed: u64) -> Result<Vec<Tensor>> {
    let samples = open(device, plan.inputs.as_deref())?;
    let mut inputs = Vec::new();
    for (index, input) in workload.inputs().iter().enumerate() {
        inputs.push(if let Some(file) = &samples {
            let mut samples = file.samples(input, plan.batch)?;
            batch::fill(device, input, plan.batch, samples.len(), |index| Ok(std::mem::take(&mut samples[index])))
        } else {
            let mut rng = generator(seed, 1 + index);
            batch::fill(device, input, plan.batch, batch::SYNTHETIC_SAMPLES, |index| {
                Ok(batch::synthetic_sample(input, index, &mut rng))
            })
        }?);
    }
    Ok(inputs)
}

pub(crate) struct Trainer {
    pub device: Device,
    pub store: Rc<Store>,
    model: Box<dyn Model>,
    pub inputs: Vec<Tensor>,
    /// Each input's name, and whether it is an image.
    input_names: Vec<(&'static str, bool)>,
    pub updater: Updater,
    /// Where data-parallel training would gather gradients to send them.
    buckets: Option<Array>,
    /// The samples of a full batch.
    batch: usize,
}

impl Trainer {
    /// Each buffer of such a trainer is an allocation of its own. `PlannedTrainer` is the one for trials.
    pub fn new(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Result<Self> {
        hardware.check_precision(plan.precision)?;
        Self::on(Device::new(hardware, plan.precision), workload, plan)
    }

    /// The same on a new device of the caller's, who can then watch it from its first buffer on.
    pub fn on(device: Device, workload: &dyn Workload, plan: &TrialPlan) -> Result<Self> {
        if plan.batch == 0 {
            return Err(Error::TooSmall("a batch holds at least one sample".into()));
        }
        let (store, model) = declare(workload)?;
        device.tape().checkpointing.set(plan.checkpointing);
        let weights = open(&device, plan.weights.as_deref())?;
        let inputs = draw(&device, workload, plan, plan.seed)?;

        let mut rng = generator(plan.seed, 0);
        device.charge(&"the model".into());
        store.place(&device, |spec: &Spec| match &weights {
            Some(file) if file.must_give(spec) => file.weight(spec),
            _ => Ok((0..spec.len()).map(|index| (spec.init)(index, rng.random())).collect()),
        })?;
        device.charge(&"the optimizer".into());
        let updater = Updater::new(&device, plan.optimizer, plan.ema, store.flat())?;
        device.charge(&"the gradient buckets".into());
        let buckets =
            plan.gradient_buckets.then(|| device.empty_like(&store.flat().gradients, Kind::Gradient)).transpose()?;
        device.charge(&"the workspace".into());
        device.begin_step()?;
        let input_names = workload.inputs().iter().map(|input| (input.name, input.is_image)).collect();
        Ok(Self { device, store, model, inputs, input_names, updater, buckets, batch: plan.batch })
    }

    /// The model's parameters, without memory.
    pub fn layout(workload: &dyn Workload) -> Result<Rc<Store>> {
        Ok(declare(workload)?.0)
    }

    /// Drops the batch and makes a new one, as a data loader does.
    pub fn redraw(&mut self, workload: &dyn Workload, plan: &TrialPlan, seed: u64) -> Result<()> {
        self.inputs.clear();
        self.inputs = draw(&self.device, workload, plan, seed)?;
        Ok(())
    }

    /// Launches one train step, and returns where its loss will be: unscaled, from before the update.
    pub fn launch_step(&self) -> Result<Array> {
        let loss = self.forward()?.loss;
        self.backward(&loss)?;
        self.update().map(|()| loss.array)
    }

    /// Begins a step.
    pub fn forward(&self) -> Result<Prediction> {
        self.forward_on(self.batch)
    }

    /// The same on the first samples of the batch.
    fn forward_on(&self, samples: usize) -> Result<Prediction> {
        self.device.charge(&"the workspace".into());
        self.drop_leftovers();
        self.device.begin_step()?;
        self.device.charge(&"the model".into());
        let first = |full: &Tensor| Tensor::new(&full.device, full.array.narrow(0..samples), full.grad.clone());
        let inputs: Vec<_> = self.inputs.iter().map(first).collect();
        self.model.forward(&inputs)?.checked()
    }

    /// Drops what a step left on the tape or in its inputs' gradients.
    pub fn drop_leftovers(&self) {
        self.device.tape().clear();
        self.inputs.iter().for_each(|input| drop(input.grad.take()));
    }

    /// Replaces the gradients with those of `loss`, times the loss scale.
    pub fn backward(&self, loss: &Tensor) -> Result<()> {
        let (device, weights) = (&self.device, self.store.flat());
        device.fill_bytes(&weights.gradients, 0)?;
        loss.grad.add(device, self.updater.scale())?;
        device.rewind(0)?;
        self.buckets.iter().try_for_each(|buckets| device.copy(&weights.gradients, buckets))
    }

    pub fn update(&self) -> Result<()> {
        self.device.charge(&"the optimizer".into());
        self.updater.step(&self.device, self.store.flat())
    }

    /// A forward pass on running statistics, with nothing saved.
    pub fn validate(&self) -> Result<()> {
        self.device.charge(&"the model".into());
        self.device.tape().during(Pass::Evaluate, || self.model.forward(&self.inputs))?;
        self.device.synchronize()
    }

    /// Adds the gradients of the batch's first samples to those that are there, and returns where their loss will be.
    pub fn accumulate(&self, samples: usize) -> Result<Array> {
        let loss = self.forward_on(samples)?.loss;
        loss.grad.add(&self.device, self.loss_factor(samples)?)?;
        self.device.rewind(0)?;
        Ok(loss.array)
    }

    /// How many full batches this many samples make.
    pub fn in_batches(&self, samples: usize) -> f32 {
        (samples as f64 / self.batch as f64) as f32
    }

    /// The loss scale, times a short batch's share of a full one.
    fn loss_factor(&self, samples: usize) -> Result<Array> {
        let (device, scale) = (&self.device, self.updater.scale());
        if samples == self.batch {
            return Ok(scale);
        }
        let factor = device.empty([1], Precision::F32, Kind::Gradient)?;
        if device.has_data() {
            let scale = device.download(&scale)?[0];
            device.upload(&[self.in_batches(samples) * scale], &factor)?;
        }
        Ok(factor)
    }

    /// The model's `output` for the batch's first samples, in evaluation mode.
    pub fn predict(&self, samples: usize, output: &str) -> Result<Array> {
        self.device.tape().during(Pass::Evaluate, || {
            let outputs = self.forward_on(samples)?.outputs;
            let Some((_, found)) = outputs.iter().find(|(name, _)| *name == output) else {
                let names: Vec<_> = outputs.iter().map(|(name, _)| name).collect();
                return Err(Error::Failed(format!("the model has no output {output:?}; it has {names:?}")));
            };
            Ok(found.clone().contiguous()?.array)
        })
    }

    /// Takes one train step, and copies its outputs and its inputs' gradients to the host.
    pub fn read_step(&self) -> Result<ReadStep> {
        let device = &self.device;
        let Prediction { loss, outputs } = self.forward()?;
        let read = |(name, output): (&str, Tensor)| in_file_order(device, name.into(), &output.contiguous()?.array);
        let outputs = outputs.into_iter().map(read).collect::<Result<_>>()?;
        self.backward(&loss)?;
        self.update()?;
        let mut input_gradients = Vec::new();
        for (&(name, is_image), input) in self.input_names.iter().zip(&self.inputs) {
            match input.grad.take() {
                Some(grad) if is_image => input_gradients.push(in_file_order(device, name.into(), &grad)?),
                Some(grad) => input_gradients.push((name.into(), grad.sides().into(), device.download(&grad)?)),
                None => {}
            }
        }
        Ok(ReadStep { loss: loss.array, outputs, input_gradients })
    }
}

/// The values are in PyTorch's layouts, and the gradients are still times the loss scale.
pub(crate) struct ReadStep {
    pub loss: Array,
    pub outputs: Vec<Named>,
    pub input_gradients: Vec<Named>,
}

/// An array with four sides is a batch of images, whose channels come first in a file.
pub(super) fn in_file_order(device: &Device, name: String, array: &Array) -> Result<Named> {
    let values = device.download(array)?;
    Ok(match *array.shape() {
        [batch, height, width, channels] => {
            (name, vec![batch, channels, height, width], transpose(&values, height * width, channels))
        }
        _ => (name, array.shape().to_vec(), values),
    })
}
