//! XNet2d's config keys, its starter config, and its lines in a report.

use sweep_engine::description::{
    Choices, ConfigDescription, Description, IfMissing, Key, ReportDescription, ValueKind,
};

use super::Segmentation;

const STARTER_CONFIG: &str = include_str!("../../../configs/segmentation/train_sup_us_template.yaml");

// These bounds are set well above real use. The manual lists them.
const MAX_CLASSES: usize = 65_536;
const MAX_CHANNELS: usize = 16_384;
const MAX_STAGES: usize = 12;
const MAX_BLOCKS_IN_A_STAGE: usize = 64;
const MAX_WAVELET_LEVEL: usize = 8;
const MAX_D_STATE: usize = 256;

const WAVELETS: Choices = &[&["haar", "db1"], &["db2"], &["db3"], &["db4"]];
const GUIDE_MODES: Choices = &[&["affine"], &["gate"], &["none", "off", "false"]];
const LOSS: ValueKind = ValueKind::Loss {
    choices: &[
        &["dice_ce", "ce_dice", "dice_and_ce", "ce_and_dice", "dc_and_ce"],
        &["dice", "soft_dice", "binary_dice"],
        &["ce"],
        &["focal", "sigmoid_focal", "binary_focal"],
    ],
    abbreviations: &[
        ("binarycrossentropy", "ce"),
        ("categoricalcrossentropy", "ce"),
        ("crossentropy", "ce"),
        ("bce", "ce"),
        ("cewithlogits", "ce"),
    ],
};

pub(super) fn describe(segmentation: &Segmentation) -> Description {
    let config = ConfigDescription {
        keys: keys(),
        starter_config: STARTER_CONFIG.into(),
        set_example: "model.global_ratio=1.5".into(),
    };
    let model = &segmentation.model;
    let report = ReportDescription {
        title: "XNet2d",
        image_size: Some(segmentation.image_size),
        header_lines: vec![
            ("Encoder channels", format!("{:?}", model.encoder_channels)),
            ("Encoder depths", format!("{:?}", model.encoder_depths)),
            ("Global ratio", format!("{:?}", model.global_ratio)),
        ],
        scope: "These figures hold for sweep's engine and its own XNet2d, not for a PyTorch run.",
    };
    Description { config, report }
}

fn keys() -> Vec<Key> {
    use ValueKind::{Boolean, Choice, ImageSize, Number, WholeNumber, WholeNumberPerStage, Word};

    let one_to = |max| WholeNumber { min: 1, max };
    let channels = one_to(MAX_CHANNELS);
    let channels_per_stage = WholeNumberPerStage { min: 1, max: MAX_CHANNELS, max_stages: MAX_STAGES };
    let blocks = WholeNumber { min: 0, max: MAX_BLOCKS_IN_A_STAGE };
    let blocks_per_stage = WholeNumberPerStage { min: 0, max: MAX_BLOCKS_IN_A_STAGE, max_stages: MAX_STAGES };

    let [height, width] = Segmentation::default().image_size;
    let no_image_size = format!("no dataset.image_size, so {height}x{width} is used; give yours with --image-size");
    let no_classes =
        "dataset.num_classes is missing; add it, or pass --set dataset.num_classes=N (1 for a binary mask)";

    vec![
        Key { if_missing: IfMissing::Warn(no_image_size), ..Key::new("dataset.image_size", "/image_size", ImageSize) },
        model_field("dataset.in_channels", channels),
        Key {
            if_missing: IfMissing::Refuse(no_classes.into()),
            ..model_field("dataset.num_classes", one_to(MAX_CLASSES))
        },
        model_field("model.encoder_channels", channels_per_stage),
        model_field("model.encoder_depths", blocks_per_stage),
        model_field("model.decoder_channels", channels_per_stage),
        model_field("model.stem_channels", channels),
        model_field("model.bottleneck_depth", blocks),
        model_field("model.global_ratio", Number),
        Key { fallback_aliases: &["wavelet"], ..model_field("model.wavelet_type", Choice(WAVELETS)) },
        Key { aliases: &["wavelet_levels"], ..model_field("model.wavelet_level", one_to(MAX_WAVELET_LEVEL)) },
        model_field("model.use_wavelet_branch", Boolean),
        model_field("model.use_global_branch_stage1", Boolean),
        Key { aliases: &["d_state"], ..model_field("model.ssm_d_state", one_to(MAX_D_STATE)) },
        Key { aliases: &["forward_type"], ..model_field("model.ssm_forward_type", Word) },
        model_field("model.ssm_backend", Word),
        model_field("model.use_frequency_refine", Boolean),
        model_field("model.low_freq_radius_h", Number),
        model_field("model.low_freq_radius_w", Number),
        model_field("model.learnable_low_freq_radius", Boolean),
        model_field("model.guide_mode", Choice(GUIDE_MODES)),
        // At the top level of a config, `out_channels` usually means the number of classes.
        Key { at_top_level: false, ..model_field("model.out_channels", channels) },
        Key::new("loss.name", "/loss", LOSS),
    ]
}

/// The key `SECTION.FIELD`, which sets that field of [`XNet2dConfig`](crate::XNet2dConfig).
fn model_field(name: &'static str, kind: ValueKind) -> Key {
    let (_section, field) = name.split_once('.').expect("a key has a section");
    Key::new(name, format!("/model/{field}"), kind)
}
