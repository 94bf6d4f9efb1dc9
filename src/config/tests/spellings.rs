use serde_json::json;

use super::*;

#[test]
fn a_setting_is_read_under_its_other_names() {
    for (text, key, expected) in [
        ("MODEL: {STEM_CHANNELS: 8}", "model.stem_channels", json!(8)),
        ("network: {stemChannels: 8.0}", "model.stem_channels", json!(8)),
        ("model.stem-channels: 1_024", "model.stem_channels", json!(1024)),
        ("model: {class_path: nets.XNet2d, init_args: {d_state: 8}}", "model.ssm_d_state", json!(8)),
        ("model: {_target_: my.Module, net: {_target_: my.XNet2d, stem_channels: 8}}", "model.stem_channels", json!(8)),
        ("presets: {s: {stem_channels: 8}}\nmodel: ${presets.s}", "model.stem_channels", json!(8)),
        ("model: {encoder_depths: '1, 2, 3, 4'}", "model.encoder_depths", json!([1, 2, 3, 4])),
        ("model: {guide_mode: None}", "model.guide_mode", json!("none")),
        ("model: {optimizer: {_target_: torch.optim.SGD}}", "optimizer.name", json!("sgd")),
        ("optimizer: {SGD: {momentum: 0.8}}", "optimizer.momentum", json!(0.8)),
        ("optimizer: !!python/name:torch.optim.adam.Adam ''", "optimizer.name", json!("adam")),
        ("optimizer: {beta2: 0.95}", "optimizer.betas", json!([0.9, 0.95])),
        ("SOLVER: {BASE_LR: 0.5, AMP: {ENABLED: True}}", "train.precision", json!("f16")),
        ("optim_wrapper: {type: AmpOptimWrapper, dtype: bfloat16}", "train.precision", json!("bf16")),
        ("amp: {enabled: false, dtype: bf16}", "train.precision", json!("f32")),
        ("amp: true\nmixed_precision: bf16", "train.precision", json!("bf16")),
        ("fp16: false\nbf16: true", "train.precision", json!("bf16")),
        ("use_amp: 1\ndtype: torch.bfloat16", "train.precision", json!("bf16")),
        ("runtime: {amp: true}", "train.amp", json!(true)),
        ("train:\n  - amp: true", "train.amp", json!(true)),
        ("gradient_checkpointing: yes", "train.checkpointing", json!(true)),
        ("ema: {decay: 0.999}", "train.ema", json!(true)),
        ("ema_decay: 0.999", "train.ema", json!(true)),
        ("model_ema: false\nema_decay: 0.999", "train.ema", json!(false)),
        ("loss: BCE + Dice", "loss.name", json!("dice_ce")),
        ("loss: [{type: DiceLoss}, {type: CrossEntropyLoss}]", "loss.name", json!("dice_ce")),
        ("'#amp': true\n_ema: true\n// precision: bf16", "train.amp", json!(false)),
        ("type: seg\nbeta: 0.5\nlearning_rate_g: 1\nd_model: ~\ndim_size: 1", "optimizer.lr", json!(0.001)),
        ("dtype: float32\nprecision: bf16-mixed", "train.precision", json!("bf16")),
        ("resize: true\nclasses: [cat, dog]", "dataset.image_size", json!([64, 64])),
        ("loss: [focal]", "loss.name", json!("focal")),
        ("mode: train\ndate: today\nlogs: out\nmodel2: x\nmin_channels: 4\nmap: 1", "model.stem_channels", json!(24)),
    ] {
        let resolved = load_after_base(text).unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(resolved.value(key), expected, "{text}");
        assert_eq!(resolved.warnings, [""; 0], "{text}");
    }
}

#[test]
fn an_image_size_is_read_in_each_spelling() {
    for text in [
        "image_size: 96 × 128",
        "image_size: 96X128",
        "resize: true\ncrop_size: 96x128",
        "image_size: 96, 128",
        "image_size: '[96, 128]'",
        "image_size: {width: 128, height: 96}",
        "data: {img_width: 128, img_height: 96}",
        "data: {train: {crop_size: [96, 128]}}",
        "data: {h: 96, sides: [128], img_size: ['${..h}', '${data.sides[0]}']}",
        "image_size: ${oc.select:nowhere,'96x128'}",
    ] {
        let resolved = load(&format!("num_classes: 1\n{text}"), Request::default());
        assert_eq!(resolved.map(|resolved| resolved.config.segmentation().image_size), Ok([96, 128]), "{text}");
    }
}

#[test]
fn a_doubtful_image_size_is_refused() {
    for size in ["1,280", "1.000", "0256", "256x", "256.5", "[3, 256, 256]", "[]", "true", "{height: 4}"] {
        assert_refused(load(&format!("num_classes: 1\nimage_size: {size}"), Request::default()), "yaml:2: image_size");
    }
}

/// tests/module/python/test_build.py holds the hook's test for a misspelt argument to the same cases.
#[test]
fn a_typo_is_told_from_another_key() {
    let cases: Vec<(&str, &str, bool)> = serde_json::from_str(include_str!("../../../tests/cases/typos.json")).unwrap();
    for (name, known, is_typo) in cases {
        assert_eq!(crate::config::typos::intended([known].into_iter(), name).is_some(), is_typo, "{name}");
    }
}

#[test]
fn a_constructor_asks_for_the_data_under_a_keys_usual_names_but_not_its_fallbacks() {
    let [(_, channels), (_, classes), (_, size)] = crate::config::aliases::argument_names();
    assert!(channels.starts_with(&["in_channels", "in_chans"]) && channels.ends_with(&["input_nc", "n_channels"]));
    assert!(classes.starts_with(&["num_classes"]) && classes.contains(&"out_channels") && !classes.contains(&"nc"));
    assert_eq!(size, ["image_size", "img_size", "im_size", "imgsz", "spatial_size", "roi_size", "crop_size"]);
}

#[test]
fn an_error_names_the_line_the_key_and_the_remedy() {
    for (text, message) in [
        (
            "model:\n  encoder_chanels: [1]",
            "train.yaml:3: unknown key model.encoder_chanels; did you mean encoder_channels?",
        ),
        ("trian: {amp: true}", "train.yaml:2: unknown key trian; did you mean train?"),
        ("train: {apm: true}", "train.yaml:2: unknown key train.apm; did you mean amp?"),
        ("optimizer: {momentun: 0.9}", "did you mean momentum?"),
        ("train:\n  amp:true", "train.yaml:2: amp:true is text to YAML; write `amp: VALUE`"),
        ("train: {amp:true}", "amp:true is text to YAML"),
        ("train: {amp: maybe}", "train.yaml:2: train.amp must be true or false, not maybe"),
        ("amp: false\nprecision: bf16", "train.yaml:2: amp is false, but precision is bf16 (train.yaml:3)"),
        ("fp16: true\nbf16: true", "fp16 is true, but bf16 is true"),
        ("precision: bf16-true", "precision is bf16-true; sweep has f32, f16, bf16"),
        ("amp: true\namp_dtype: float32", "amp is true, but amp_dtype is float32"),
        ("train: {\n  // faster\n  \"amp\": true}", "comments start with #"),
        ("train: {\"a\": 1, /* faster */ \"amp\": true}", "comments start with #"),
        ("```", "remove the Markdown fence"),
        ("precision: 64", "precision is 64; sweep has"),
        ("optimizer: {amsgrad: true}", "train.yaml:2: optimizer.amsgrad keeps 4 more bytes"),
        ("optimizer: {lr: -1}", "optimizer.lr must be 0 or more, not -1"),
        ("optimizer: {lr: .nan}", "optimizer.lr must be a number"),
        ("optimizer:\n  lr: 0,001", "optimizer.lr must be a number"),
        ("optimizer: {betas: [0.9, 1]}", "optimizer.betas has an entry that must be at least 0 and below 1"),
        ("optimizer: {name: sgd, nesterov: true}", "optimizer.nesterov needs optimizer.momentum above 0"),
        ("model:\n\n  low_freq_radius_h: 2", "train.yaml:4: model.low_freq_radius_h must lie between 0 and 1"),
        ("model: {encoder_channels: [8, 8]}", "train.yaml: model.encoder_depths, left at its default, has 4 entries"),
        ("model:\n  stem_channels: ???", "model.stem_channels is ???"),
        ("model:\n  stem_channels: ${eval:2*8}", "needs the resolver eval"),
        ("model: {name: \"\\e[2J\"}", "model.name is \\u{1b}[2J;"),
    ] {
        assert_refused(load_after_base(text), message);
    }
}

#[test]
fn a_setting_that_changes_memory_is_not_dropped_silently() {
    for (text, warning) in [
        ("speed: {amp: true}", "train.yaml:2: speed.amp is ignored; if it means train.amp"),
        ("checkpointing: true", "checkpointing is ignored; if it means train.checkpointing"),
        ("train: {checkpointing: {every: 5}}", "taken to be about saving weights"),
        ("train: {deep_supervision: true}", "train.deep_supervision changes memory in your trainer"),
        ("train: ${nowhere}", "so no key under it is read"),
        ("crop_size: 32", "crop_size is 32, but dataset.image_size is used: 64"),
        ("momentum: 0.9", "momentum is ignored, because the optimizer is adamw"),
        ("amp_dtype: bf16", "is taken to mean AMP in bf16"),
    ] {
        let warnings = load_after_base(text).unwrap().warnings;
        assert!(matches!(warnings.as_slice(), [only] if only.contains(warning)), "{text}: {warnings:?}");
    }
    assert!(load("num_classes: 1", Request::default()).unwrap().warnings[0].contains("256x256 is used"));
}

#[test]
fn ignored_values_are_never_repeated() {
    let resolved =
        load_after_base("wandb: {key: hunter2}\nmodel: {name: xnet2d, token: hunter2}\nx: {amp: hunter2}").unwrap();
    assert_eq!(resolved.warnings.len(), 2);
    assert!(!format!("{resolved:?}").contains("hunter2"));
}
