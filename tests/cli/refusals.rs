//! Bad flags and files end with status 2 and a message that names them, before anything runs.

use std::fs;

use candle_core::{DType, Device};
use tempfile::TempDir;

use crate::support::{Run, column};
use crate::{assert_has, command};

#[test]
fn each_is_named_and_nothing_runs_or_is_lost() {
    let folder = TempDir::new().unwrap();
    let files = [("train.yaml", "dataset: {num_classes: 1, image_size: [32, 32]}\n"), ("cut.safetensors", "cut short")];
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let cases: &[(&str, &[&str])] = &[
        ("--batch-size 4", &["--batch-sizes"]),
        ("--batch-sizes 0", &["--batch-sizes", "from 1"]),
        ("--batch-sizes 4 -6", &["--batch-sizes", "-6"]),
        ("--batch-sizes 99999999999999999999", &["--batch-sizes", "16777216"]),
        ("--image-size 256", &["--image-size"]),
        ("--image-size 0 8", &["--image-size"]),
        ("--precision f64", &["--precision", "bf16"]),
        ("--device tpu", &["--device", "cuda:N"]),
        ("--steps 0", &["--steps"]),
        ("--timeout nan", &["--timeout"]),
        ("--memory 24", &["--memory", "24GiB"]),
        ("--memory 0G", &["--memory"]),
        ("--estimate --device cuda --memory 8MiB", &["--memory", "32 MiB"]),
        ("--headroom 100", &["--headroom"]),
        ("--gpu t4 --reserve 20GiB", &["--reserve"]),
        ("--config missing.yaml", &["missing.yaml"]),
        ("--set model.encoder_chanels=[8]", &["encoder_chanels", "encoder_channels"]),
        ("--vary train.precision=f32,f64", &["f64"]),
        ("--vary train.precision=f32,f16 --quiet", &["--vary", "--quiet"]),
        ("--weights missing.safetensors", &["--weights", "missing.safetensors"]),
        ("--weights cut.safetensors", &["--weights", "cut.safetensors"]),
        ("--inputs cut.safetensors", &["--inputs", "cut.safetensors"]),
        ("--dump out.safetensors", &["--dump", "one batch size"]),
        ("--batch-sizes 2 --dump missing/out.safetensors", &["--dump", "missing/out.safetensors"]),
        ("--batch-sizes 2 --gpu t4 --dump out.safetensors", &["--dump", "real run"]),
        ("--batch-sizes 2 --weights cut.safetensors --dump ./cut.safetensors", &["--dump", "--weights"]),
        ("--output missing/report.json", &["--output", "missing/report.json"]),
        ("--output .", &["--output", "folder"]),
        ("--config train.yaml --output train.yaml", &["--output", "--config"]),
        ("--config train.yaml --output train.yaml --print-config", &["--output", "--config"]),
        ("--find-max", &["no GPU", "--gpu", "--memory", "--launcher", "--device cpu"]),
        ("--find-max --estimate", &["no GPU"]),
        ("--quiet", &["no GPU", "--quiet"]),
        ("--find-max --estimate --device cuda", &["--gpu", "--memory"]),
        ("--find-max --batch-sizes 4", &["--find-max", "--batch-sizes"]),
        ("--check --estimate --device cuda", &["--check", "--gpu", "--memory"]),
        ("--check --gpu t4 --effective-batch 64", &["--check", "--batch-sizes"]),
        ("--max-batch 64", &["--find-max"]),
        ("--gpu a100", &["a100-40gb", "a100-80gb"]),
        ("--gpu voodoo2", &["voodoo2", "sweep gpus"]),
        ("--gpu 256MiB", &["--gpu", "no room"]),
        ("--gpu t4 --precision bf16", &["t4", "bf16"]),
        ("--gpu t4 --gpus 3 --effective-batch 256", &["255 or 258"]),
        ("--launcher ''", &["--launcher"]),
    ];
    for (arguments, words) in cases {
        let run = Run::of(command(arguments).current_dir(&folder));
        assert_eq!((run.status, run.stdout.as_str()), (Some(2), ""), "{arguments}: {}", run.stderr);
        assert_has(&run.stderr, words);
        assert!(!run.stderr.contains("(measured)"), "{arguments}: {}", run.stderr);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), files.len());
    for (name, text) in files {
        assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), text);
    }
}

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/one-stage");

fn with_file(flag: &str, bytes: &[u8]) -> Run {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let arguments = format!("--config config.yaml --batch-sizes 2 --steps 2 --format json {flag}");
    Run::of(command(&arguments).arg(file.path()).current_dir(FIXTURE))
}

/// One of the fixture's files, with each name and type changed.
fn changed(file: &str, change: impl Fn(String) -> (String, DType)) -> Vec<u8> {
    let tensors = candle_core::safetensors::load(format!("{FIXTURE}/{file}.safetensors"), &Device::Cpu).unwrap();
    let tensors = tensors.into_iter().map(|(name, tensor)| {
        let (name, dtype) = change(name);
        (name, tensor.to_dtype(dtype).unwrap())
    });
    let folder = TempDir::new().unwrap();
    candle_core::safetensors::save(&tensors.collect(), folder.path().join(file)).unwrap();
    fs::read(folder.path().join(file)).unwrap()
}

#[test]
fn a_cut_or_mismatched_file_names_the_tensor() {
    let inputs = changed("inputs", |name| (name, DType::F32));
    let cases = [
        ("--inputs", inputs[..inputs.len() / 2].to_vec(), "tensor image is cut short"),
        ("--inputs", inputs[..inputs.len() - 1].to_vec(), "tensor mask is cut short"),
        ("--weights", inputs, "tensor stem.conv.weight is missing"),
        ("--weights", changed("weights", |name| (name, DType::U8)), ".weight has type U8"),
        ("--weights", changed("weights", |name| (format!("module.{name}"), DType::F32)), "is missing, but module."),
    ];
    for (flag, bytes, words) in cases {
        assert_has(&with_file(flag, &bytes).exits(2).stderr, &[flag, words]);
    }
}

#[test]
fn a_mask_of_booleans_is_not_refused() {
    let bytes = changed("inputs", |name| (name.clone(), if name == "mask" { DType::U8 } else { DType::F32 }));
    let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header = str::from_utf8(&bytes[8..end]).unwrap().replace("U8", "BOOL");
    let booleans = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &bytes[end..]].concat();
    let losses = |bytes| column(&with_file("--inputs", bytes).exits(0).json(), "losses");
    assert_eq!(losses(&booleans), losses(&bytes));
}
