//! What is read from the config for a module. No Python runs.

use serde_json::{Value, json};

use crate::support::assert_has;
use crate::support::scripts::Scratch;
use crate::sweep;

fn printed(config: &str, flags: &str) -> Value {
    let project = Scratch::new().with("train.yaml", config);
    let arguments = format!("--config train.yaml --print-config --format json {flags}");
    sweep(&project, &arguments).exits(0).json()["config"].take()
}

#[test]
fn arguments_keep_their_types_and_see_overrides_through_references() {
    let config = "width: 8\nmodel: {width: '${width}', version: '2', rate: 1e-3, bias: no, norm: {kind: group}}";
    let model = &printed(config, "--model a:B --set width=16 model.norm.groups=4")["model"];
    let norm = json!({"groups": 4, "kind": "group"});
    assert_eq!(*model, json!({"width": 16, "version": "2", "rate": 0.001, "bias": false, "norm": norm}));
}

#[test]
fn lightnings_init_args_are_the_arguments_and_can_be_set_without_naming_them() {
    let config = "fit:\n  model: {class_path: a.B, init_args: {depth: 2, width: 4}}";
    let model = &printed(config, "--model --set model.depth=3")["model"];
    assert_eq!(*model, json!({"class_path": "a.B", "depth": 3, "width": 4}));
}

#[test]
fn a_network_inside_a_training_module_gets_its_own_section() {
    let config = "model: {_target_: a.Task, compile: true, net: {_target_: a.nets.UNet, depth: 2}}";
    assert_eq!(printed(config, "--model a.nets:UNet")["model"], json!({"_target_": "a.nets.UNet", "depth": 2}));
    assert_eq!(printed(config, "--model")["model"]["net"]["depth"], 2);
}

#[test]
fn without_a_section_for_the_model_the_keys_of_the_run_are_offered_too() {
    let config = "width: 8\nTRAIN: {layers: 101, width: 2}\nTEST: {scale: 2}";
    assert_eq!(printed(config, "--model a:B")["model"], json!({"width": 8, "layers": 101, "TEST": {"scale": 2}}));
}

#[test]
fn a_volume_and_a_sequence_are_read_under_their_usual_names() {
    for size in [
        "loaders: {train: {slice_builder: {patch_shape: [32, 64, 48]}}}",
        "data: {patch_size: [32, 64, 48]}",
        "train: {patch_size: [32, 64, 48]}",
        "roi_size: 32x64x48",
    ] {
        assert_eq!(printed(size, "--model a:B")["dataset"]["image_size"], json!([32, 64, 48]), "{size}");
    }
    let limit = "model: {n_positions: 1024, patch_size: [4, 4]}";
    assert_eq!(printed(limit, "--model a:B")["dataset"], json!({"sequence_length": 1024}));
    let length = format!("{limit}\ndata: {{max_seq_len: 128}}");
    assert_eq!(printed(&length, "--model a:B")["dataset"]["sequence_length"], 128);
    assert_eq!(printed(&length, "--model a:B --set dataset.sequence_length=64")["dataset"]["sequence_length"], 64);
}

#[test]
fn without_a_config_only_xnet2d_gets_the_starter_configs_keys() {
    let model_of = |target: &str| {
        let run = sweep(&Scratch::new(), &format!("--model {target} --print-config --format json")).exits(0);
        run.json()["config"]["model"].take()
    };
    assert_eq!(model_of("lib:XNet2d")["stem_channels"], 24);
    assert_eq!(model_of("lib:UNet"), Value::Null);
}

#[test]
fn flags_that_cannot_work_are_refused_before_python_starts() {
    let project = Scratch::new().with("train.yaml", "model: {depth: 2}");
    for (flags, words) in [
        ("--model", "no _target_ or class_path in train.yaml"),
        ("--model unet", "MODULE:CALLABLE"),
        ("--model net.py", "MODULE:CALLABLE"),
        ("--input 3x8x8", "--model"),
        ("--model a:B --input 3x0", "SHAPE"),
        ("--model a:B --input x=3 --input x=4", "names x twice"),
        ("--model a:B --input 3x8x8 --image-size 4 4", "no effect beside --input"),
        ("--model a:B --set trian.amp=true", "unknown key trian.amp"),
        ("--model a:B --edit train.yaml:model.depth", "--edit"),
        ("--model a:B --dump step.safetensors", "--dump"),
        ("--model a:B --device cpu --python no-such-python", "cannot run no-such-python"),
    ] {
        assert_has(&sweep(&project, &format!("--config train.yaml {flags}")).exits(2).stderr, &[words]);
    }
}
