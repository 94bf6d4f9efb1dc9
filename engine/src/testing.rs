//! What the ops' tests share. One body runs on each device, and reports every case that fails.

mod op;
pub(crate) mod twin;

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use half::{bf16, f16};
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

pub(crate) use op::Operand;

use crate::array::{Array, Shape};
use crate::device::Device;
use crate::ledger::Kind;
use crate::params::{Scope, Spec, Store};
use crate::tape::Grad;
use crate::{Hardware, Precision, Result, Tensor};

/// Makes the tests `NAME::cpu` and `NAME::cuda` of each `fn NAME(&Checks)`.
macro_rules! on_each_device {
    ($($body:ident),+) => {$(
        mod $body {
            #[test]
            fn cpu() {
                crate::testing::Checks::run(crate::Hardware::cpu(), super::$body);
            }

            #[cfg(feature = "gpu")]
            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                crate::testing::Checks::run_on_cuda(super::$body);
            }
        }
    )+};
}
pub(crate) use on_each_device;

pub(crate) const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::F16, Precision::Bf16];

/// Batches of images with sides of one pixel, odd sides, channels that do and do not fill a vector, and more rows
/// and channels than a block or a tile holds.
pub(crate) const SHAPES: [[usize; 4]; 8] = [
    [7, 1, 1, 3],
    [2, 1, 9, 20],
    [2, 11, 1, 8],
    [3, 5, 7, 1],
    [2, 6, 10, 12],
    [2, 13, 18, 72],
    [1, 9, 7, 300],
    [2, 37, 35, 16],
];

/// How far each value may be off, as a share of its own size plus its tensor's typical size. In half precision
/// that is sixteen roundings.
fn limit(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 1e-4,
        Precision::F16 => 16.0 / 2048.0,
        Precision::Bf16 => 16.0 / 256.0,
    }
}

/// The root mean square or, for values that are zero in theory, that of a test's inputs.
fn typical_size(values: &[f64]) -> f64 {
    let size = (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt();
    if size < 1e-9 { 1.0 } else { size }
}

/// Seeded numbers that every precision holds exactly, so that one run of a twin serves them all.
pub(crate) struct Numbers(Pcg64Mcg);

impl Numbers {
    pub fn new(seed: u64) -> Self {
        Self(Pcg64Mcg::seed_from_u64(seed))
    }

    pub fn normal(&mut self, len: usize, mean: f64, spread: f64) -> Vec<f64> {
        (0..len).map(|_| portable(mean + spread * self.0.sample::<f64, _>(StandardNormal))).collect()
    }

    /// A parameter near its first values, whose ones, zeros and repeated rows would hide mistakes.
    fn weight(&mut self, spec: &Spec) -> Vec<f64> {
        let reach = 0.25 / ((spec.len() / spec.shape[0]) as f64).sqrt();
        let draw = |index| f64::from((spec.init)(index, self.0.random())) + self.0.random_range(-reach..reach);
        (0..spec.len()).map(draw).map(portable).collect()
    }
}

fn portable(value: f64) -> f64 {
    f16::from_f64(bf16::from_f64(value).to_f64()).to_f64()
}

/// A GPU has one current pool, so a test holds this while it uses the GPU.
#[cfg(feature = "gpu")]
pub(crate) fn turn_on_the_gpu() -> std::sync::MutexGuard<'static, ()> {
    static GPU: std::sync::Mutex<()> = std::sync::Mutex::new(());
    GPU.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

pub(crate) struct Checks {
    hardware: Hardware,
    faults: RefCell<Vec<String>>,
}

impl Checks {
    pub fn run(hardware: Hardware, body: impl FnOnce(&Self)) {
        let checks = Self { hardware, faults: RefCell::default() };
        body(&checks);
        let faults = checks.faults.take();
        assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
    }

    #[cfg(feature = "gpu")]
    pub fn run_on_cuda(body: fn(&Self)) {
        let _turn = turn_on_the_gpu();
        // Every launch is held to the shared memory of the GPU that has least.
        let mut hardware = Hardware::cuda(0).unwrap();
        hardware.architecture = Some(crate::gpu_limits::OLDEST_ARCHITECTURE);
        Self::run(hardware, |checks| {
            checks.hardware.open_meter(None).unwrap();
            body(checks);
            if !checks.hardware.close_meter() {
                checks.faults.borrow_mut().push("the GPU has failed, or memory was not given back".into());
            }
        });
    }

    /// Runs `body` on a fresh device with the layer that `build` makes. An error or a panic is one more fault.
    /// A GPU without bf16 leaves that precision out.
    pub fn case<Layer>(
        &self,
        name: &str,
        precision: Precision,
        build: impl FnOnce(&Scope) -> Layer,
        body: impl FnOnce(&Case<'_>, Layer) -> Result<()>,
    ) {
        if let Err(crate::Error::Unavailable(_)) = self.hardware.check_precision(precision) {
            return println!("{name}: this GPU has no {precision}");
        }
        let (device, store) = (Device::new(&self.hardware, precision), Rc::default());
        let layer = build(&Scope::root(&store));
        let weights = first_weights(&store);
        let case = Case { checks: self, name: format!("{name} in {precision}"), device, store, weights };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            case.store.place(&case.device, |spec| Ok(narrowed(&case.weights[&spec.name])))?;
            body(&case, layer)
        }));
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(error)) => case.fault(error),
            Err(_) => case.fault("it panicked"),
        }
    }
}

/// By name, in the order of a file.
fn first_weights(store: &Store) -> HashMap<String, Vec<f64>> {
    let mut numbers = Numbers::new(0);
    store.entries().iter().map(|entry| (entry.spec.name.clone(), numbers.weight(&entry.spec))).collect()
}

fn narrowed(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

fn widened(values: Vec<f32>) -> Vec<f64> {
    values.into_iter().map(f64::from).collect()
}

/// One layer's parameters on one device, in one precision.
pub(crate) struct Case<'a> {
    checks: &'a Checks,
    name: String,
    pub device: Device,
    pub store: Rc<Store>,
    /// The values that the parameters started with.
    pub weights: HashMap<String, Vec<f64>>,
}

impl Case<'_> {
    pub fn fault(&self, what: impl std::fmt::Display) {
        self.checks.faults.borrow_mut().push(format!("{}: {what}", self.name));
    }

    pub fn write(&self, values: &[f64], to: &Array) -> Result<()> {
        self.device.upload(&narrowed(values), to)
    }

    pub fn read(&self, array: &Array) -> Result<Vec<f64>> {
        self.device.download(array).map(widened)
    }

    pub fn array(&self, values: &[f64], shape: impl Into<Shape>, dtype: Precision) -> Result<Array> {
        let array = self.device.empty(shape, dtype, Kind::Activation)?;
        self.write(values, &array).map(|()| array)
    }

    pub fn tensor(&self, values: &[f64], shape: [usize; 4]) -> Result<Tensor> {
        Ok(Tensor::new(&self.device, self.array(values, shape, self.device.precision())?, Grad::wanted()))
    }

    /// Holds `found` to the limit of `precision`.
    pub fn expect_close(&self, what: &str, found: &[f64], expected: &[f64], precision: Precision) {
        if found.len() != expected.len() {
            return self.fault(format_args!("{what} has {} values, not {}", found.len(), expected.len()));
        }
        let (size, limit) = (typical_size(expected), limit(precision));
        let error = |index: usize| (found[index] - expected[index]).abs() / (size + expected[index].abs());
        let wrong: Vec<_> = (0..found.len()).filter(|&index| error(index).is_nan() || error(index) > limit).collect();
        if let Some(&worst) = wrong.iter().max_by(|&&a, &&b| error(a).total_cmp(&error(b))) {
            self.fault(format_args!(
                "{what} is off by {:.1e} (limit {limit:.1e}): [{worst}] is {:.6e}, not {:.6e}; {} of {} are wrong, from [{}]",
                error(worst),
                found[worst],
                expected[worst],
                wrong.len(),
                found.len(),
                wrong[0],
            ));
        }
    }

    pub fn expect_same(&self, what: &str, found: &[f64], expected: &[f64]) {
        if let Some(index) = (0..found.len().max(expected.len())).find(|&at| found.get(at) != expected.get(at)) {
            self.fault(format_args!("{what}: [{index}] is {:?}, not {:?}", found.get(index), expected.get(index)));
        }
    }
}

#[test]
fn one_wrong_value_is_a_fault() {
    let faults_with = |wrong: f64| {
        let checks = Checks { hardware: Hardware::cpu(), faults: RefCell::default() };
        let compare = |case: &Case<'_>, ()| {
            let mut found = vec![1.0; 10_000];
            found[77] = wrong;
            case.expect_close("ones", &found, &vec![1.0; 10_000], Precision::F16);
            Ok(())
        };
        checks.case("the comparison", Precision::F16, |_| (), compare);
        checks.faults.take().len()
    };
    assert_eq!([1.001, 1.02, f64::NAN, f64::INFINITY].map(faults_with), [0, 1, 1, 1]);
}
