//! The run that the sweep promises: trains XNet2d on a folder of PNG images and masks, at the batch that sweep
//! recommends for the same config, and holds its peak memory beside sweep's.
//!
//! This draws a small data set, and trains on the CPU:
//!
//! ```sh
//! cargo run --release --example shapes -- target/shapes
//! cargo run --release --example train -- --config examples/shapes.yaml --data target/shapes \
//!     --output target/shapes-run --device cpu --effective-batch 12
//! ```
//!
//! This trains the default model on a GPU. bench/README.md has what it reached on an H100.
//!
//! ```sh
//! cargo run --release --example shapes -- target/shapes-256 --count 2000 --size 256
//! scripts/with-cuda --run cargo run --release --features gpu --example train -- \
//!     --config configs/segmentation/train_sup_us_template.yaml --data target/shapes-256 \
//!     --output target/shapes-256-run --memory 8GiB --epochs 6
//! ```
//!
//! # The batch
//!
//! By default it is the one that `sweep --find-max --validate` recommends, up to the number of training images. sweep
//! also measures one that `--batch` gives. `--device`, `--memory`, `--set`, `--seed` and `--weights` hold for both the
//! sweep and the run, and `--help` lists the other flags.
//!
//! A large GPU may hold a small data set in one batch, which leaves only a step or two in an epoch. Set
//! `--effective-batch` then. Accumulation weighs each batch by its number of images, so a short last batch counts for
//! less. Batch norm still sees one batch at a time.
//!
//! # Your own images
//!
//! `--data` names a folder with `images/NAME.png` and `masks/NAME.png`. Every file is checked before the sweep and read
//! again for its batch.
//!
//! - An image is grey, RGB, RGBA or palette, of any depth, and is scaled to run from 0 to 1. Grey and colour are
//!   converted to suit `in_channels` 1 or 3. With 4 the file must be RGBA; otherwise alpha is ignored.
//! - In a binary mask, 0 is the background, and 1 or white the object. Any other value is an error.
//! - A mask of several classes has grey values from 0 to `num_classes` − 1.
//! - A mask with a palette gives its indices, unless its colours are distinct labels, such as black and white.
//! - Another size is stretched to `dataset.image_size`: an image bilinearly with antialiasing, a mask to the nearest
//!   pixel.
//!
//! # What it writes
//!
//! - `best.safetensors` and `last.safetensors`: the state dict of the epoch with the highest Dice, and of the latest.
//!   Each is replaced whole or not at all. Dice is the mean over each validation image and each class in it, true or
//!   predicted, without the background.
//! - `best-ema.safetensors` and `last-ema.safetensors`: with `train.ema`, the moving average of the weights at those
//!   epochs. Its decay is always 0.999, and it is not validated.
//! - `predictions/`: the best checkpoint's masks for the validation images, at the config's size.
//! - `config.json`, `sweep.json` and `summary.json`: the resolved config, sweep's report for the batch, and the run's
//!   Dice and peaks.
//!
//! PyTorch can load the checkpoints. `scripts/python bench/predict.py target/shapes-run target/shapes/images` loads the
//! best into bench/xnet2d.py with `strict=True`, and fails if a pixel of a validation image gets another label than in
//! the run, unless its logits are within rounding of a tie. With `--output FOLDER` it writes every image's mask.
//!
//! # Limits
//!
//! - There is no augmentation and no schedule for the learning rate.
//! - A run is slower than sweep's steps, since it reads each batch before it trains on it and replays no CUDA graph.
//! - Reserved memory and the cap do not cover the files being decoded, or anything else outside the engine's tensors.
//!
//! # In your own program
//!
//! `sweep::engine::Session` trains any workload on the tape, with `open`, `accumulate`, `step`, `predict`, `save` and
//! `peaks`. `open` takes the planned memory of a train step at the full batch. Short batches and `predict` run inside
//! it, each from a plan of its own.

#[path = "train/dataset.rs"]
mod dataset;
#[path = "train/decode.rs"]
mod decode;
#[path = "train/dice.rs"]
mod dice;
#[path = "train/encode.rs"]
mod encode;
#[path = "train/flags.rs"]
mod flags;
#[path = "train/output.rs"]
mod output;
#[path = "train/promise.rs"]
mod promise;
#[path = "train/resize.rs"]
mod resize;
#[path = "train/task.rs"]
mod task;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64Mcg;
use serde_json::json;
use sweep::Config;
use sweep::engine::{Session, SessionPeaks};

use dataset::Pair;
use dice::Dice;
use flags::Flags;
use output::Output;
use promise::Promise;
use task::Task;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    if promise::started_as_sweep() {
        return sweep::main(sweep::built_in());
    }
    match run(&Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(flags: &Flags) -> Result<()> {
    let config = Config::load(&flags.config, &flags.set.iter().map(String::as_str).collect::<Vec<_>>())?;
    let (workload, task) = (config.workload()?, Task::of(&config)?);
    Output::check_unused(&flags.output)?;

    let mut rng = Pcg64Mcg::seed_from_u64(flags.seed);
    let mut pairs = dataset::find(&flags.data)?;
    dataset::check(&task, &pairs)?;
    pairs.shuffle(&mut rng);
    let (training, validation) = dataset::split(&mut pairs, flags.validation)?;
    println!("{} images to train on, {} to validate on", training.len(), validation.len());

    let promise = Promise::ask(flags, training.len())?;
    println!("{promise}");
    let mut plan = config.plan(promise.batch);
    (plan.cap_bytes, plan.seed, plan.weights) = (promise.cap_bytes, flags.seed, flags.weights.clone());
    let mut hardware = promise.hardware(flags)?;
    let mut session = Session::open(&mut hardware, &*workload, &plan)?;

    let output = Output::create(&flags.output)?;
    output.write_json("config.json", &promise::resolved_config(flags)?)?;
    output.write_json("sweep.json", &promise.report)?;
    let mut best = (0, f64::NEG_INFINITY);
    for epoch in 1..=flags.epochs.get() {
        let start = Instant::now();
        training.shuffle(&mut rng);
        let (loss, skipped) = train_epoch(&mut session, &task, training, &promise)?;
        let dice = validate(&mut session, &task, validation, promise.batch, None)?;
        output.save(&session, "last", plan.ema)?;
        if dice > best.1 {
            best = (epoch, dice);
            output.save(&session, "best", plan.ema)?;
        }
        let skipped = if skipped > 0 { format!("  {skipped} step(s) skipped for the loss scale") } else { "".into() };
        println!("epoch {epoch:>3}  loss {loss:.4}  Dice {dice:.4}  {:.1} s{skipped}", start.elapsed().as_secs_f64());
    }
    let trained = session.peaks()?;
    drop(session);

    plan.weights = Some(output.checkpoint("best"));
    let mut session = Session::open(&mut hardware, &*workload, &plan)?;
    let dice = validate(&mut session, &task, validation, promise.batch, Some(&output))?;
    println!("{} is from epoch {}, with a validation Dice of {dice:.4}", output.checkpoint("best").display(), best.0);

    let peak = whole_run(trained, session.peaks()?);
    print!("{}", promise.beside(peak));
    let summary = json!({
        "batch": promise.batch,
        "accumulation_steps": promise.accumulation_steps,
        "best_epoch": best.0,
        "dice": dice,
        "allocated_bytes": peak.allocated_bytes,
        "reserved_bytes": peak.reserved_bytes,
    });
    output.write_json("summary.json", &summary)
}

/// Returns the mean loss, and how many steps were skipped.
fn train_epoch(session: &mut Session, task: &Task, pairs: &[Pair], promise: &Promise) -> Result<(f64, usize)> {
    let (mut total_loss, mut skipped) = (0.0, 0);
    for pairs in pairs.chunks(promise.effective_batch()) {
        for batch in pairs.chunks(promise.batch) {
            let loss = session.accumulate(dataset::load(task, batch)?)?;
            total_loss += f64::from(loss) * batch.len() as f64;
        }
        skipped += usize::from(!session.step()?);
    }
    Ok((total_loss / pairs.len() as f64, skipped))
}

/// Returns the Dice score. With an `output`, it also writes each predicted mask.
fn validate(session: &mut Session, task: &Task, pairs: &[Pair], batch: usize, output: Option<&Output>) -> Result<f64> {
    let mut dice = Dice::default();
    for batch in pairs.chunks(batch) {
        let samples = dataset::load(task, batch)?;
        let all_logits = session.predict(&samples, "seg_logits")?;
        for ((pair, [_, mask]), logits) in batch.iter().zip(&samples).zip(&all_logits) {
            let predicted = task.labels_of(logits);
            dice.add(&predicted, mask, task.labels());
            output.iter().try_for_each(|output| output.write_prediction(task, pair, &predicted))?;
        }
    }
    Ok(dice.mean())
}

fn whole_run(mut first: SessionPeaks, second: SessionPeaks) -> SessionPeaks {
    first.allocated_bytes = first.allocated_bytes.max(second.allocated_bytes);
    first.reserved_bytes = first.reserved_bytes.max(second.reserved_bytes);
    first
}
