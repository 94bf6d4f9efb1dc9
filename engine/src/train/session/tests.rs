use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::Session;
use crate::Precision::{self, Bf16, F16, F32};
use crate::ops::{BatchNormSilu, Conv3x3, Linear, Loss};
use crate::testing::{Numbers, PRECISIONS};
use crate::train::files::TensorFile;
use crate::{Error, Hardware, Input, Model, Optimizer, Prediction, Result, Scope, Target, Tensor};
use crate::{TrialPlan, Values, Workload};

const SIZE: [usize; 2] = [5, 6];
const PIXELS: usize = SIZE[0] * SIZE[1];
const CLASSES: usize = 3;

/// Without a norm, no sample depends on the others in its batch.
struct Small {
    with_norm: bool,
}

struct Layers(Conv3x3, Conv3x3, Option<BatchNormSilu>, Linear);

impl Workload for Small {
    fn inputs(&self) -> Vec<Input> {
        vec![Input::image("image", 2, SIZE, Values::Real), Input::image("mask", 1, SIZE, Values::Class(CLASSES))]
    }

    fn build(&self, scope: &Scope) -> Result<Box<dyn Model>> {
        Ok(Box::new(Layers(
            Conv3x3::new(&scope.sub("stem"), 2, 8, 1),
            Conv3x3::new(&scope.sub("conv"), 8, 8, 1),
            self.with_norm.then(|| BatchNormSilu::new(&scope.sub("norm"), 8)),
            Linear::biased_conv1x1(&scope.sub("classify"), 8, CLASSES),
        )))
    }
}

impl Model for Layers {
    fn forward(&self, inputs: &[Tensor]) -> Result<Prediction> {
        let mut x = self.1.forward(&self.0.forward(&inputs[0])?)?;
        if let Some(norm) = &self.2 {
            x = norm.forward(x, None)?;
        }
        let logits = self.3.forward(&x, None)?;
        Ok(Prediction::new(Loss::DiceCe.of(&logits, &inputs[1])?).with_output("logits", logits))
    }
}

fn samples(count: usize) -> Vec<[Vec<f32>; 2]> {
    let mut numbers = Numbers::new(3);
    let sample = |index: usize| {
        let image = numbers.normal(2 * PIXELS, 0.5, 1.0).into_iter().map(|value| value as f32).collect();
        [image, (0..PIXELS).map(|pixel| (pixel / (index + 2) % CLASSES) as f32).collect()]
    };
    (0..count).map(sample).collect()
}

/// Each step moves the weights by the gradient itself.
fn plan(batch: usize, precision: Precision) -> TrialPlan {
    TrialPlan::new(batch, precision, Optimizer::Sgd { lr: 1.0, momentum: 0.0, nesterov: false, weight_decay: 0.0 })
}

fn read(path: &Path) -> BTreeMap<String, Vec<f32>> {
    let file = TensorFile::open(path).unwrap();
    file.names().map(|name| (name.into(), file.values(name).unwrap().to_vec1().unwrap())).collect()
}

fn weights(session: &Session<'_>) -> Result<Vec<f32>> {
    session.trainer.device.download(&session.trainer.store.flat().all)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(words), "{words:?} is missing from: {message}");
}

/// The limits are those of the ops' tests: in half precision, sixteen roundings.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], precision: Precision) {
    let limit = match precision {
        F32 => 1e-4,
        F16 => 16.0 / 2048.0,
        Bf16 => 16.0 / 256.0,
    };
    let size = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!(
            (found - expected).abs() <= limit * (size + expected.abs()),
            "{found} is not {expected} in {precision}"
        );
    }
}

fn accumulated_batches_step_as_one(hardware: &mut Hardware, precision: Precision) -> Result<()> {
    let samples = samples(10);
    let mut moves = |batch: usize| -> Result<Vec<f32>> {
        let mut session = Session::open(hardware, &Small { with_norm: false }, &plan(batch, precision))?;
        let (before, mut steps) = (weights(&session)?, 0);
        // The second step shows that the first one's gradients have gone.
        while steps < 2 {
            samples.chunks(batch).try_for_each(|batch| session.accumulate(batch).map(drop))?;
            steps += usize::from(session.step()?);
        }
        Ok(weights(&session)?.iter().zip(before).map(|(after, before)| after - before).collect())
    };
    let whole = moves(10)?;
    assert!(whole.iter().any(|moved| moved.abs() > 0.01));
    for batch in [1, 3, 5, 16] {
        assert_close(&moves(batch)?, &whole, precision);
    }
    Ok(())
}

fn a_saved_model_predicts_the_same(hardware: &mut Hardware, precision: Precision) -> Result<()> {
    let (samples, folder) = (samples(4), tempfile::tempdir().unwrap());
    let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
    let (workload, mut plan) = (Small { with_norm: true }, plan(4, precision));
    let mut session = Session::open(hardware, &workload, &plan)?;
    let untrained = session.predict(&samples, "logits")?;
    for _ in 0..8 {
        session.accumulate(&samples)?;
        session.step()?;
    }
    let trained = session.predict(&samples, "logits")?;
    assert!(trained != untrained && trained.iter().map(Vec::len).eq([CLASSES * PIXELS; 4]));
    // In evaluation mode, a sample's output does not depend on the rest of its batch.
    assert_close(&session.predict(&samples[2..3], "logits")?[0], &trained[2], precision);
    session.save(&first)?;
    drop(session);

    (plan.weights, plan.seed) = (Some(first.clone()), 1);
    let mut session = Session::open(hardware, &workload, &plan)?;
    assert_eq!(session.predict(&samples, "logits")?, trained);
    session.save(&second)?;
    assert!(fs::read(&first).unwrap() == fs::read(&second).unwrap());
    assert_eq!(read(&second)["norm.num_batches_tracked"], [8.0]);
    Ok(())
}

/// `on_each_device!` will not do: it holds buffers in a pool of its own, which a session would replace.
fn accumulate_and_save(mut hardware: Hardware) -> Result<()> {
    for precision in PRECISIONS {
        if hardware.check_precision(precision).is_ok() {
            accumulated_batches_step_as_one(&mut hardware, precision)?;
            a_saved_model_predicts_the_same(&mut hardware, precision)?;
        }
    }
    Ok(())
}

#[test]
fn the_cpu_accumulates_and_saves() -> Result<()> {
    accumulate_and_save(Hardware::cpu())
}

#[cfg(feature = "gpu")]
#[test]
#[ignore = "needs a GPU"]
fn cuda_accumulates_and_saves() -> Result<()> {
    let _turn = crate::testing::turn_on_the_gpu();
    accumulate_and_save(Hardware::cuda(0)?)
}

#[test]
fn an_overflow_skips_the_whole_step() -> Result<()> {
    let (mut hardware, mut samples) = (Hardware::cpu(), samples(2));
    samples[0][0].iter_mut().for_each(|value| *value *= 1000.0);
    let mut session = Session::open(&mut hardware, &Small { with_norm: false }, &plan(1, F16))?;
    session.trainer.device.upload(&[1e9], &session.trainer.updater.scale())?;
    let before = weights(&session)?;
    for skipped in 0..40 {
        samples.iter().try_for_each(|sample| session.accumulate([sample]).map(drop))?;
        if session.step()? {
            assert!(skipped > 0 && weights(&session)? != before);
            return Ok(());
        }
        assert_eq!(weights(&session)?, before);
    }
    panic!("every step was skipped");
}

#[test]
fn the_moving_average_is_saved_with_the_models_statistics() -> Result<()> {
    let (mut hardware, folder) = (Hardware::cpu(), tempfile::tempdir().unwrap());
    let [start, end, average] = ["start", "end", "average"].map(|name| folder.path().join(name));
    let workload = Small { with_norm: true };
    assert_refused(Session::open(&mut hardware, &workload, &plan(2, F32))?.save_ema(&average), "no moving average");
    let mut session = Session::open(&mut hardware, &workload, &TrialPlan { ema: true, ..plan(2, F32) })?;
    session.save(&start)?;
    session.accumulate(samples(2))?;
    session.step()?;
    session.save(&end)?;
    session.save_ema(&average)?;

    let [start, end, average] = [start, end, average].map(|path| read(&path));
    assert!(average.keys().eq(end.keys()) && start["norm.running_var"] != end["norm.running_var"]);
    assert_eq!(average["norm.running_var"], end["norm.running_var"]);
    let name = "classify.weight";
    assert_ne!(average[name], start[name]);
    for ((start, end), average) in start[name].iter().zip(&end[name]).zip(&average[name]) {
        assert!((0.999 * start + 0.001 * end - average).abs() < 1e-7);
    }
    Ok(())
}

#[test]
fn a_save_that_fails_leaves_the_old_file_alone() -> Result<()> {
    let (mut hardware, folder) = (Hardware::cpu(), tempfile::tempdir().unwrap());
    let mut session = Session::open(&mut hardware, &Small { with_norm: true }, &plan(2, F32))?;
    assert_refused(session.save(&folder.path().join("absent/model")), "absent/model");
    let path = folder.path().join("model");
    session.save(&path)?;
    let saved = fs::read(&path).unwrap();

    session.trainer.device.upload(&[f32::NAN], &session.trainer.store.flat().all.part(0, [1]))?;
    assert!(matches!(session.accumulate(samples(2)), Err(Error::NonFinite(_))));
    assert_refused(session.step(), "no gradients");
    assert_refused(session.save(&path), "stem.weight holds NaN");
    assert!(fs::read(&path).unwrap() == saved);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    Ok(())
}

#[test]
fn a_bad_batch_is_refused_and_changes_nothing() -> Result<()> {
    let (workload, good) = (Small { with_norm: true }, samples(2));
    assert_refused(Session::open(&mut Hardware::shapes_only(Target::Cpu), &workload, &plan(2, F32)), "shapes alone");
    let train = |meanwhile: &dyn Fn(&mut Session<'_>)| {
        let mut hardware = Hardware::cpu();
        let mut session = Session::open(&mut hardware, &workload, &plan(2, F32))?;
        session.accumulate(&good)?;
        meanwhile(&mut session);
        session.step().and_then(|_| weights(&session))
    };
    let spoilt = |part: usize, spoil: fn(&mut Vec<f32>)| {
        let mut batch = good.clone();
        spoil(&mut batch[1][part]);
        batch
    };
    let disturbed = train(&|session| {
        for (batch, words) in [
            (Vec::new(), "at least one sample"),
            (samples(3), "at most the plan's 2 samples"),
            (
                spoilt(0, |image| image.truncate(59)),
                "sample 1 of the batch: image has 59 values, but its sides [2, 5, 6]",
            ),
            (spoilt(0, |image| image[7] = f32::INFINITY), "image holds inf"),
            (spoilt(1, |mask| mask[7] = 3.0), "mask holds 3, but its classes are the whole numbers from 0 to 2"),
            (spoilt(1, |mask| mask[7] = 0.5), "mask holds 0.5"),
        ] {
            assert_refused(session.accumulate(&batch), words);
            assert_refused(session.predict(&batch, "logits"), words);
        }
        assert_refused(session.accumulate([&good[0][..1]]), r#"1 part(s), but the model takes ["image", "mask"]"#);
        assert_refused(session.predict(&good, "masks"), r#"no output "masks"; it has ["logits"]"#);
    })?;
    assert_eq!(disturbed, train(&|_| ())?);
    Ok(())
}
