//! Seeded random trials, and the check that their estimate equals their measurement.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{Run, assert_reserves_little_more, column, command};

/// Trials are checked side by side, since much of each is the start of a process.
const THREADS: usize = 4;

/// `widest` bounds the channels of a stage and `longest` the sides of the image.
pub fn assert_estimates_equal_measurements(device: &str, cases: usize, widest: usize, longest: usize) {
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(7), ..Config::default() });
    let strategy = arguments(widest, longest);
    let cases: Vec<_> = (0..cases).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect();
    std::thread::scope(|scope| {
        for share in cases.chunks(cases.len().div_ceil(THREADS)) {
            scope
                .spawn(move || share.iter().for_each(|case| check(&format!("--device {device} --format json {case}"))));
        }
    });
}

fn check(arguments: &str) {
    let run = |more: &str| {
        let run = Run::of(&mut command(&format!("{arguments} --check {more}")));
        assert_eq!(run.status, Some(0), "sweep {arguments} {more}\n{}", run.stderr);
        run.json()
    };
    // With a cap the estimate opens no device.
    let (measured, estimated) = (run(""), run("--estimate --memory 1TiB"));
    assert_eq!(column(&measured, "source")[0], "measured");
    assert_eq!(column(&estimated, "source")[0], "estimated");
    assert!(column(&measured, "allocated_bytes")[0].as_u64() > Some(0));
    for figure in ["allocated_bytes", "reserved_bytes"] {
        assert_eq!(column(&estimated, figure), column(&measured, figure), "{figure} of sweep {arguments}");
    }
    measured["trials"].as_array().unwrap().iter().for_each(assert_reserves_little_more);
}

fn arguments(widest: usize, longest: usize) -> impl Strategy<Value = String> {
    let choice = |key: &'static str, values: &'static [&'static str]| {
        select(values).prop_map(move |value| format!("--set {key}={value}")).boxed()
    };
    let either = |key| choice(key, &["true", "false"]);
    let flag = |text: &'static str| any::<bool>().prop_map(move |on| if on { text } else { "" }.to_owned()).boxed();
    let stages = prop::collection::vec((4..=widest, 0..=2usize, 2..=widest), 1..=3).prop_map(|stages| {
        let list = |values: Vec<usize>| format!("{values:?}").replace(' ', "");
        format!(
            "--set model.encoder_channels={} model.encoder_depths={} model.decoder_channels={}",
            list(stages.iter().map(|stage| stage.0).collect()),
            list(stages.iter().map(|stage| stage.1).collect()),
            list(stages[1..].iter().map(|stage| stage.2).collect()),
        )
    });
    let sizes = (17..=longest, 17..=longest, 2..=5usize, 2..=5usize).prop_map(|(height, width, first, second)| {
        format!("--image-size {height} {width} --batch-sizes {first} {second}")
    });
    let parts = vec![
        stages.boxed(),
        sizes.boxed(),
        select(&["f32", "f16", "bf16"][..]).prop_map(|precision| format!("--precision {precision}")).boxed(),
        choice("dataset.in_channels", &["1", "3"]),
        choice("dataset.num_classes", &["1", "2", "5"]),
        choice("model.stem_channels", &["3", "8"]),
        choice("model.bottleneck_depth", &["0", "1", "2"]),
        choice("model.global_ratio", &["0.5", "1.5", "2.0"]),
        choice("model.wavelet_type", &["haar", "db2", "db3", "db4"]),
        choice("model.wavelet_level", &["1", "2", "3"]),
        choice("model.ssm_d_state", &["1", "5", "16"]),
        choice("model.ssm_forward_type", &["v3", "v2", "v05_noz"]),
        choice("model.ssm_backend", &["auto", "fused", "plain"]),
        choice("model.guide_mode", &["affine", "gate", "none"]),
        choice("model.out_channels", &["null", "6"]),
        either("model.use_wavelet_branch"),
        either("model.use_global_branch_stage1"),
        either("model.use_frequency_refine"),
        either("model.learnable_low_freq_radius"),
        choice("optimizer.name", &["adamw", "adam", "sgd", "sgd optimizer.momentum=0.9"]),
        choice("loss.name", &["dice_ce", "dice", "ce", "focal"]),
        either("train.checkpointing"),
        either("train.ema"),
        flag("--validate"),
        flag("--warmup"),
        flag("--gpus 2"),
    ];
    parts.prop_map(|parts| parts.join(" "))
}
