//! A config that names no model, and may be for another network than XNet2d.

use serde_json::json;

use super::{BASE, Request, assert_refused, load, load_after_base, load_files, sets};

const OTHER_NETWORKS: &[(&str, &str)] = &[
    ("backbone: alexnet", "backbone describes a model"),
    ("TRAIN: {arch: psa}", "TRAIN.arch describes"),
    ("MODEL: {arch_encoder: wide}", "MODEL.arch_encoder describes"),
    ("stages: [{decodeHead: {type: Light}}]", "stages.0.decodeHead.type describes"),
    ("kind: big\nencoder_name: ${kind}", "encoder_name describes"),
    ("model_name_or_path: some/model", "model_name_or_path describes"),
    ("module: {class_path: nets.SwinUNETR}", "module.class_path describes"),
    ("exp_name: u-net baseline", "exp_name describes"),
    ("segformer: {reduction: 4}", "segformer.reduction describes"),
    ("embed_dim: 96", "embed_dim describes"),
    ("model_path: nets/mine.py", "model_path describes"),
    ("encoder_channels: [8, 8, 8, 8]\nencoder_depths: [1, 1, 1, 1]\nbackbone: mine", "backbone describes"),
    ("channels: [16, 32, 64]", "channels describes"),
    ("model: {growth: 12, out_channels: 2, dropout: 0.1}", "model.growth describes"),
    ("model: {init_features: 32}", "model.init_features describes"),
    ("model: {output_stride: 16}", "model.output_stride describes"),
    ("small: {bilinear: true}\nmodel: ${small}", "model.bilinear describes"),
    ("model: {decoder_channels: [64, 32, 16], encoder_name: mine}", "model.encoder_name describes"),
    ("model: {encoder_depths: [2, 2, 6, 2], num_heads: 8}", "model.num_heads describes"),
    ("stem_channels: 32\nd_state: 16\nbackbone: {type: Mine}", "backbone.type describes"),
    ("wavelet_type: null\nlayers: 4", "layers describes"),
    ("spatial_dims: 3", "3D volumes"),
    ("loaders: {train: {slices: {patch_shape: [80, 170, 170]}}}", "3D volumes"),
    ("input_shape: 1x96x96x96", "3D volumes"),
    ("roi_z: 96", "3D volumes"),
];

#[test]
fn another_network_is_refused_with_the_command_to_try_unless_the_user_insists() {
    for &(text, words) in OTHER_NETWORKS {
        assert_refused(load_after_base(text), words);
        assert_refused(load_after_base(text), "`sweep --config train.yaml --model MODULE:CALLABLE`");
        let insisted = load(&format!("{BASE}{text}"), sets(&["model.name=xnet2d"]));
        assert_eq!(insisted.unwrap().value("model.name"), "xnet2d", "{text}");
    }
}

#[test]
fn a_config_that_sets_a_key_of_xnet2d_or_describes_no_model_is_read() {
    for text in [
        "backbone: null\nencoder: false",
        "model_dir: runs\nsave_model: best\ncompile_model: true\nencoder_lr: 0.1\nfreeze_encoder: true",
        "loss: {name: dice, perceptual: {net: vgg}}\naugment: {kernel: 5}\nchannels: 3",
        "model: {encoder_channels: [8, 8, 8, 8], encoder_depths: [1, 1, 1, 1], kernel_size: 3, attention: true}",
        "model: {stem_channels: 16, head_dropout: 0.1}\nmodel_summary: {max_depth: 2}",
        "name: imagenet_start\ntrain: {arch: XNet}",
        "model.stem_channels: 16\nmodel.encoder_depths: [1, 1, 1, 1]",
        "model: {_target_: tasks.Segmentation, net: {in_channels: 1}}",
        "model: {global_ratio: 1.5, kernel_size: 3}\nteacher: {backbone: resnet50}",
        "data_root: nnUNet_raw/Task01\nsave_dir: runs/unet\nnotes: worse than resnet50",
        "wandb: {name: unet-comparison, model: all}",
        "exp_name: xnet_against_unet",
        "teacher: {model: runs/best.pt}",
        "data: {name: nnunet_acdc, format: {type: samples}}",
        "model: {pretrained: last.pt, dropout: 0.1}",
        "model: {stem_channels: 16, activation: silu}",
        "model: {name: xnet2d}\nteacher: {backbone: resnet50}",
        "input_shape: [3, 64, 64]\nspatial_dims: 2\nscales: [256, 384, 512]",
        "test: {patch_size: [96, 96, 96]}",
        "'#backbone': resnet50",
    ] {
        assert_eq!(load_after_base(text).map(|resolved| resolved.value("model.name")), Ok(json!("xnet2d")), "{text}");
    }
}

#[test]
fn setting_a_key_on_the_command_line_does_not_make_the_file_one_for_xnet2d() {
    assert_refused(load(&format!("{BASE}model: {{growth: 12}}"), sets(&["model.growth=24"])), "model.growth describes");
    assert_refused(load(&format!("{BASE}layers: 24"), sets(&["model.global_ratio=1.5"])), "layers describes a model");
}

#[test]
fn the_command_to_try_has_the_configs_class_and_is_quoted_for_a_shell() {
    let refused = load_files(&[("my run.yaml", "model: {_target_: nets.UNet}")], Request::default());
    assert_refused(refused, "my run.yaml' --model nets.UNet`");
}

#[test]
fn the_last_crop_or_resize_of_the_training_data_gives_a_missing_image_size() {
    let size =
        |text: &str| load(&format!("num_classes: 2\n{text}"), Request::default()).unwrap().value("dataset.image_size");
    let steps = "[{type: Resize, size: 600}, {type: RandomCrop, size: [320, 480]}, {type: Flip}]";
    assert_eq!(
        size(&format!("train_pipeline: {steps}\nval_pipeline: [{{type: Resize, size: 99}}]")),
        json!([320, 480])
    );
    assert_eq!(size(&format!("crop_size: 128\ntransforms: {steps}")), json!([128, 128]));
    assert_eq!(size("aug: {train: [{RandomCrop: {height: 96, width: 64}}]}"), json!([96, 64]));
    assert_eq!(size("INPUT: {CROP: {ENABLED: true, SIZE: '(512, 640)'}}"), json!([512, 640]));
    assert_eq!(size("INPUT: {CROP: {ENABLED: false, SIZE: 512}}"), json!([256, 256]));
}
