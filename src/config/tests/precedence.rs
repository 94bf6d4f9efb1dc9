use serde_json::json;
use sweep_engine::{Optimizer, Precision, WorkloadSpec};
use sweep_models::{Loss, Segmentation, XNet2dConfig};

use super::*;
use crate::config::Config;

#[test]
fn the_starter_config_is_the_default_model_with_amp() {
    let resolved = resolve(&Request::default()).unwrap();
    let expected = Config {
        spec: WorkloadSpec {
            name: "xnet2d".into(),
            settings: json!(Segmentation { model: XNet2dConfig::new(1), image_size: [256, 256], loss: Loss::DiceCe }),
        },
        precision: Precision::F16,
        optimizer: Optimizer::AdamW { lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 },
        checkpointing: false,
        ema: false,
    };
    assert_eq!(resolved.config, expected);
    assert_eq!(resolved.warnings, [""; 0]);
}

#[test]
fn every_field_of_the_model_is_a_setting_that_can_be_set() {
    let resolved = resolve(&sets(&["model.out_channels=8"])).unwrap();
    for (field, value) in json!(resolved.config.segmentation().model).as_object().unwrap() {
        let set = resolve(&sets(&[&format!("model.{field}={value}")])).unwrap();
        let setting = set.settings.iter().find(|setting| setting.key.ends_with(&format!(".{field}"))).unwrap();
        assert_eq!((&setting.value, setting.source.as_str()), (value, "--set"), "{field}");
    }
}

#[test]
fn each_optimizer_has_the_defaults_of_pytorch() {
    let optimizer = |entry| resolve(&sets(&[entry])).unwrap().config.optimizer;
    let adam = Optimizer::Adam { lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.0 };
    assert_eq!(optimizer("optimizer.name=adam"), adam);
    assert_eq!(
        optimizer("optimizer=sgd"),
        Optimizer::Sgd { lr: 1e-3, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
    );
}

#[test]
fn vary_beats_flag_beats_set_beats_file() {
    let mut request = Request::default();
    let check = |request: &Request, side: usize, source: &str| {
        let resolved = load(&format!("\n{BASE}"), request.clone()).unwrap();
        assert_eq!(resolved.config.segmentation().image_size, [side; 2]);
        assert_eq!(resolved.setting("dataset.image_size").source, source);
        assert_eq!(resolved.setting("model.stem_channels").source, "default");
    };
    check(&request, 64, "train.yaml:2");
    request.set = vec!["dataset.image_size=8".into(), "img_size=32".into()];
    check(&request, 32, "--set");
    request.image_size = Some([48, 48]);
    check(&request, 48, "--image-size");
    request.vary = vec!["dataset.image_size=96x96".into()];
    check(&request, 96, "--vary");
}

#[test]
fn amp_and_precision_combine_by_rank() {
    use Precision::{Bf16, F16, F32};
    let amp = |on| Request { amp: Some(on), ..Request::default() };
    let vary = |entry: &str| Request { vary: vec![entry.into()], precision: Some(Bf16), ..Request::default() };
    for (text, request, expected) in [
        ("precision: bf16", amp(true), Bf16),
        ("mixed_precision: bf16", amp(true), Bf16),
        ("precision: f32", amp(true), F16),
        ("amp: false\namp_dtype: bf16", amp(true), Bf16),
        ("precision: fp8", amp(false), F32),
        ("amp: false\nprecision: bf16", Request { precision: Some(F16), ..amp(false) }, F16),
        ("amp: true", sets(&["train.precision=f32"]), F32),
        ("amp: false", sets(&["train.precision=bf16"]), Bf16),
        ("amp: true\nprecision: bf16", sets(&["train.precision=null"]), F16),
        ("precision: bf16", sets(&["amp_dtype=float32"]), F32),
        ("bf16: true", sets(&["bf16=false"]), F32),
        ("", vary("train.amp=false"), F32),
        ("", vary("train.amp=true"), Bf16),
        ("", vary("train.precision=f16"), F16),
    ] {
        let resolved = load(&format!("{BASE}{text}"), request.clone());
        assert_eq!(resolved.map(|resolved| resolved.config.precision), Ok(expected), "{text} {request:?}");
    }
}

#[test]
fn an_override_settles_a_conflict_or_a_false_alarm() {
    let text = format!("{BASE}lr: 1\noptimizer: {{lr: 2}}\nmodel: {{step_channels: 3}}");
    assert_refused(load(&text, sets(&["lr=3"])), "step_channels");
    assert_refused(load(&text, sets(&["~model.step_channels"])), "lr is 1, but optimizer.lr is 2");
    assert_eq!(load(&text, sets(&["~model.step_channels", "lr=3"])).unwrap().value("optimizer.lr"), json!(3.0));
}

#[test]
fn a_bad_override_is_refused() {
    for (entry, message) in [
        ("model.nonsense=1", "--set: unknown key model.nonsense"),
        ("nonsense.key=1", "--set: unknown key nonsense.key"),
        ("model.encoder_chan=1", "did you mean encoder_channels?"),
        ("train.global_ratio=1", "did you mean model.global_ratio?"),
        ("val.batch_size=4", "--batch-sizes"),
        ("model.global_ratio", "is not KEY=VALUE"),
        ("model..name=x", "is not KEY=VALUE"),
        ("model.global_ratio=", "has no value"),
        ("model.global_ratio=...", "has no value"),
        ("model.encoder_channels=[1,", "is not valid YAML"),
        ("loss.name=lovasz", "--set: loss.name is lovasz; sweep has dice_ce, dice, ce, focal"),
        ("~train.epochs", "the config has no such key"),
    ] {
        assert_refused(load(BASE, sets(&[entry])), message);
    }
}

#[test]
fn only_a_key_with_an_effect_can_be_varied() {
    let text = "epochs: 3\nside: 8\nnum_classes: 1\nimage_size: ${side}";
    let vary = |entry: &str| load(text, Request { vary: vec![entry.into()], ..Request::default() });
    assert_refused(vary("epochs=5"), "--vary: epochs has no effect");
    assert_eq!(vary("side=96").unwrap().config.segmentation().image_size, [96, 96]);
    assert_eq!(load(text, sets(&["epochs=5"])).unwrap().warnings, ["--set: epochs has no effect on this sweep"]);
}
