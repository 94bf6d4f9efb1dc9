//! The `train` example from outside. The tests that hold it to the PyTorch reference are ignored unless asked for, and
//! need a `PYTHON` with PyTorch, safetensors and Pillow.

mod support;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::process::Command;

use png::{BitDepth, ColorType};
use serde_json::Value;
use support::scripts::{Scratch, python};
use support::{Run, assert_has, example, number};

const SMALL: &str = "examples/shapes.yaml";
const TEMPLATE: &str = "configs/segmentation/train_sup_us_template.yaml";
/// As little training as there can be.
const BRIEFLY: &str = "--device cpu --batch 2 --epochs 1 --set dataset.image_size=[16,16]";

fn run_in(scratch: &Scratch, command: &mut Command, words: &str) -> Run {
    Run::of(command.args(shlex::split(words).unwrap()).current_dir(scratch.path("")))
}

fn in_repository(path: &str) -> PathBuf {
    std::path::absolute(path).unwrap()
}

/// A scratch folder with generated shapes in `data`.
fn shapes(words: &str) -> Scratch {
    let scratch = Scratch::new();
    run_in(&scratch, Command::new(example("shapes")).arg("data"), words).exits(0);
    scratch
}

fn train(scratch: &Scratch, config: &str, words: &str) -> Run {
    let mut command = Command::new(example("train"));
    run_in(scratch, command.args(["--data", "data", "--config"]).arg(in_repository(config)), words)
}

fn predict(scratch: &Scratch, words: &str) -> Run {
    run_in(scratch, Command::new(python()).arg(in_repository("bench/predict.py")), words)
}

fn json(scratch: &Scratch, name: &str) -> Value {
    serde_json::from_str(&scratch.read(name)).unwrap()
}

/// Returns the summary of the run in `run`.
#[track_caller]
fn assert_keeps_the_promise(scratch: &Scratch) -> Value {
    let (summary, report) = (json(scratch, "run/summary.json"), json(scratch, "run/sweep.json"));
    let trial = &report["trials"][0];
    assert_eq!((&trial["batch"], &trial["source"]), (&summary["batch"], &"measured".into()));
    for peak in ["allocated_bytes", "reserved_bytes"] {
        let (run, sweep) = (number(&summary[peak]), number(&trial[peak]));
        assert_eq!(run, sweep, "{peak} of the run and of the sweep");
    }
    let dice = dice_of_the_files(scratch);
    assert!(dice > 0.9 && (summary["dice"].as_f64().unwrap() - dice).abs() < 1e-9, "{dice}, {summary}");
    summary
}

/// For binary masks.
fn dice_of_the_files(scratch: &Scratch) -> f64 {
    let object = |path: PathBuf| {
        let mut reader = png::Decoder::new(Cursor::new(fs::read(path).unwrap())).read_info().unwrap();
        let mut bytes = vec![0; reader.output_buffer_size().unwrap()];
        reader.next_frame(&mut bytes).unwrap();
        (0..bytes.len()).filter(|&pixel| bytes[pixel] == 255).collect::<HashSet<_>>()
    };
    let score = |file: fs::DirEntry| {
        let [predicted, truth] = [file.path(), scratch.path("data/masks").join(file.file_name())].map(object);
        2.0 * predicted.intersection(&truth).count() as f64 / (predicted.len() + truth.len()) as f64
    };
    let scores: Vec<_> = fs::read_dir(scratch.path("run/predictions")).unwrap().flatten().map(score).collect();
    scores.iter().sum::<f64>() / scores.len() as f64
}

/// A file of `side` x `side` pixels, whose values are `value(row, column, channel)`.
fn write_png(path: &Path, side: usize, form: Form<'_>, value: impl Fn(usize, usize, usize) -> u16) {
    let (colour, depth, palette) = form;
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let mut encoder = png::Encoder::new(File::create(path).unwrap(), side as u32, side as u32);
    encoder.set_color(colour);
    encoder.set_depth(depth);
    if !palette.is_empty() {
        encoder.set_palette(palette);
    }
    let (channels, mut bytes) = (colour.samples(), Vec::new());
    for row in 0..side {
        let values = (0..side * channels).map(|at| value(row, at / channels, at % channels));
        let bits: Vec<_> =
            values.flat_map(|value| (0..depth as u8).rev().map(move |bit| (value >> bit) as u8 & 1)).collect();
        bytes.extend(bits.chunks(8).map(|bits| bits.iter().enumerate().map(|(at, bit)| bit << (7 - at)).sum::<u8>()));
    }
    encoder.write_header().unwrap().write_image_data(&bytes).unwrap();
}

type Form<'a> = (ColorType, BitDepth, &'a [u8]);
const GREY: Form<'_> = (ColorType::Grayscale, BitDepth::Eight, &[]);
const RGB: Form<'_> = (ColorType::Rgb, BitDepth::Eight, &[]);

#[test]
#[ignore = "needs PyTorch"]
fn shapes_are_learnt_in_the_promised_memory_and_the_reference_agrees() {
    let scratch = shapes("");
    train(&scratch, SMALL, "--output run --device cpu --memory 16MiB --effective-batch 18 --epochs 7").exits(0);
    let summary = assert_keeps_the_promise(&scratch);
    let [batch, steps] = [&summary["batch"], &summary["accumulation_steps"]].map(number);
    assert!(batch * steps == 18 && steps > 1 && 160 % batch > 0, "it should accumulate, and end on a short batch");
    assert_has(&predict(&scratch, "run data/images").exits(0).stdout, &["40 masks"]);

    let mask = fs::read_dir(scratch.path("run/predictions")).unwrap().next().unwrap().unwrap().path();
    write_png(&mask, 64, GREY, |_, _, _| 0);
    assert_has(&predict(&scratch, "run data/images").exits(1).stderr, &["other masks"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn the_reference_agrees_on_several_classes_of_resized_grey_images() {
    let scratch = shapes("--count 40 --size 37 --by-kind");
    let set = "dataset.num_classes=4 dataset.in_channels=1 dataset.image_size=[24,40] train.ema=true";
    train(&scratch, SMALL, &format!("--output run --device cpu --batch 3 --epochs 4 --set {set}")).exits(0);
    assert!(json(&scratch, "run/summary.json")["dice"].as_f64().unwrap() > 0.05, "empty masks would agree too");
    predict(&scratch, "run data/images").exits(0);
    predict(&scratch, "run data/images --checkpoint last-ema --output masks").exits(0);
    assert_eq!(fs::read_dir(scratch.path("masks")).unwrap().count(), 40);
}

#[test]
#[ignore = "needs a GPU and PyTorch"]
fn cuda_trains_the_default_model_in_the_promised_memory() {
    let scratch = shapes("--count 1000 --size 256");
    let run = train(&scratch, TEMPLATE, "--output run --device cuda --memory 4GiB --accumulate 2 --epochs 8").exits(0);
    assert_keeps_the_promise(&scratch);
    println!("{}{}", run.stdout, predict(&scratch, "run data/images --device cuda").exits(0).stdout);
}

#[test]
fn every_kind_of_png_trains_to_the_same_weights() {
    use {BitDepth::*, ColorType::*};
    let ramp: Vec<u8> = (0..16).rev().flat_map(|shade| [17 * shade; 3]).collect();
    // Each image stores a shade from 0 to 15, and each mask a label, in its own way.
    type Store = fn(u16) -> u16;
    let images: [(Form<'_>, Store); 7] = [
        (GREY, |shade| 17 * shade),
        ((Grayscale, Four, &[]), |shade| shade),
        ((Grayscale, Sixteen, &[]), |shade| 4369 * shade),
        ((GrayscaleAlpha, Eight, &[]), |shade| 17 * shade),
        ((Rgba, Sixteen, &[]), |shade| 4369 * shade),
        ((Indexed, Four, &ramp), |shade| 15 - shade),
        (RGB, |shade| 17 * shade),
    ];
    let masks: [(Form<'_>, [u16; 2]); 7] = [
        ((Grayscale, One, &[]), [0, 1]),
        (GREY, [0, 1]),
        ((Grayscale, Sixteen, &[]), [0, 65535]),
        ((Rgba, Eight, &[]), [0, 255]),
        ((Indexed, Eight, &[0, 0, 0, 128, 0, 0]), [0, 1]),
        ((Indexed, One, &[255, 255, 255, 0, 0, 0]), [1, 0]),
        ((Indexed, Two, &[0; 6]), [0, 1]),
    ];
    let checkpoint = |varied: bool| {
        let scratch = Scratch::new().with("data/images/.hidden.png", "").with("data/images/notes.txt", "");
        for index in 0..images.len() {
            let (image, (mask, stored)) =
                if varied { (images[index], masks[index]) } else { (images[0], (GREY, [0, 255])) };
            let shade = |row: usize, column: usize| ((row * (index + 1) + column * column) % 16) as u16;
            let [image_path, mask_path] = ["images/{}.png", "masks/{}.PNG"]
                .map(|name| scratch.path("data").join(name.replace("{}", &format!("scan.{index}"))));
            write_png(&image_path, 11 + 3 * index, image.0, |row, column, _| image.1(shade(row, column)));
            write_png(&mask_path, 11 + 3 * index, mask, |row, column, _| stored[usize::from(shade(row, column) > 9)]);
        }
        let run = train(&scratch, SMALL, &format!("--output run --validation 1 {BRIEFLY}")).exits(0);
        assert_has(&run.stderr, &["1 file(s) or folder(s) are left out"]);
        (fs::read(scratch.path("run/last.safetensors")).unwrap(), json(&scratch, "run/summary.json")["dice"].take())
    };
    assert!(checkpoint(true) == checkpoint(false));
}

#[test]
fn a_run_starts_from_a_checkpoint_and_leaves_an_old_run_alone() {
    let scratch = shapes("--count 6 --size 16");
    let checkpoint = |run: &str| fs::read(scratch.path(run).join("last.safetensors")).unwrap();
    train(&scratch, SMALL, &format!("--output first {BRIEFLY}")).exits(0);
    let first = checkpoint("first");
    assert_has(&train(&scratch, SMALL, &format!("--output first --seed 1 {BRIEFLY}")).exits(1).stderr, &["not empty"]);
    assert!(checkpoint("first") == first);

    train(&scratch, SMALL, &format!("--output second --weights first/last.safetensors {BRIEFLY}")).exits(0);
    assert!(checkpoint("second") != first);
    let words = format!("--output third --weights first/last.safetensors {BRIEFLY} model.stem_channels=4");
    assert_has(&train(&scratch, SMALL, &words).exits(1).stderr, &["first/last.safetensors", "stem.conv.weight"]);
    assert_has(&run_in(&scratch, &mut Command::new(example("shapes")), "data").exits(1).stderr, &["exists already"]);
}

#[test]
fn a_bad_file_is_named_before_anything_is_written() {
    let cut = |path: &Path| fs::write(path, &fs::read(path).unwrap()[..100]).unwrap();
    let remove = |path: &Path| fs::remove_file(path).unwrap();
    type Spoil = fn(&Path);
    let cases: [(&str, Spoil, &str); 7] = [
        ("masks", remove, "has no mask"),
        ("images", remove, "has no image"),
        ("images", cut, "cannot be read as a PNG"),
        ("masks", |path| fs::write(path, "JFIF").unwrap(), "cannot be read as a PNG"),
        ("masks", |path| write_png(path, 15, GREY, |_, _, _| 0), "is 15 x 15, but"),
        ("masks", |path| write_png(path, 16, GREY, |row, _, _| row as u16), "holds 2, but a binary mask"),
        ("masks", |path| write_png(path, 16, RGB, |_, _, channel| channel as u16), "holds the colour [0, 1, 2]"),
    ];
    for (folder, spoil, words) in cases {
        let (scratch, name) = (shapes("--count 4 --size 16"), format!("data/{folder}/000002.png"));
        spoil(&scratch.path(&name));
        assert_has(&train(&scratch, SMALL, &format!("--output run {BRIEFLY}")).exits(1).stderr, &[&name, words]);
        assert!(!scratch.path("run").exists());
    }
}

#[test]
fn settings_that_cannot_train_are_refused() {
    let scratch = shapes("--count 10 --size 16");
    for (flags, words) in [
        ("--batch 9", "--batch 9 is more than the 8 image(s)"),
        ("--batch 3 --effective-batch 8", "not a multiple of --batch 3"),
        ("--batch 8 --memory 6MiB", "batch 8 did not pass sweep's trial: out of memory"),
        ("--memory 1MiB", "sweep recommends no batch: out of memory"),
        ("--set dataset.num_classes=3", "holds 255, but the config's classes run from 0 to 2"),
        ("--set dataset.in_channels=4", "this file is not RGBA"),
        ("--set dataset.in_channels=5", "1, 3 or 4 channels"),
        ("--set model.stem_chanels=4", "stem_channels"),
    ] {
        assert_has(&train(&scratch, SMALL, &format!("--output run --device cpu {flags}")).exits(1).stderr, &[words]);
        assert!(!scratch.path("run").exists());
    }
}
