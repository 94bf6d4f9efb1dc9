//! The one table of section and key names. Case and punctuation do not count: `imgSize` is `img_size`.

use std::collections::{BTreeSet, HashMap};
use std::sync::{LazyLock, Mutex};

use Meaning::{Height, Key, NotModelled, Sub, Switch, Width, Wrapper};
use Section::{Data, Loss, Model, OptimWrapper, Optimizer, Root, Toggle, Train};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Section {
    Root,
    Data,
    Model,
    Train,
    Optimizer,
    /// MMEngine's, which holds the optimizer and says whether AMP is on.
    OptimWrapper,
    Loss,
    /// The inside of a [`Switch`].
    Toggle,
}

impl Section {
    /// The key that a bare value in the section's place sets, as in `optimizer: adam`.
    pub fn name_key(self) -> Option<&'static str> {
        match self {
            Model => Some("model.name"),
            Optimizer => Some("optimizer.name"),
            Loss => Some("loss.name"),
            Root | Data | Train | OptimWrapper | Toggle => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Meaning {
    Key(&'static str),
    /// A key that may also be a section, as in `amp: {enabled: true, dtype: bf16}`.
    Switch(&'static str),
    Sub(Section),
    /// Holds more keys of the section that it is in.
    Wrapper,
    Height,
    Width,
    /// Changes a trainer's memory in a way that sweep does not reproduce.
    NotModelled,
}

/// The key that turns a [`Switch`] on.
pub(super) const ENABLED: &str = "enabled";

const SHAPE: &[Section] = &[Root, Data, Model, Train];
const RUN: &[Section] = &[Root, Model, Train];
const NET: &[Section] = &[Root, Model];
const STEP: &[Section] = &[Root, Train, Optimizer];
const RATE: &[Section] = &[Root, Model, Train, Optimizer];
const NAME: &str = "name type _target_ target class_path class_name class _name_ kind";

/// A meaning, the sections that it is read in, and its names. Names after `|` are fallbacks: they count only where
/// the config has none of the others.
#[rustfmt::skip]
const TABLE: &[(Meaning, &[Section], &str)] = &[
    (Sub(Data), &[Root, Train, Data], "dataset data datamodule data_config dataset_config | dataloader input"),
    (Sub(Data), &[Data], "| train training"),
    (Sub(Model), NET, "model network net arch architecture model_config model_cfg model_args model_params"),
    (Sub(Train), &[Root], "train training trainer solver train_config training_config train_cfg training_args"),
    (Sub(Optimizer), &[Root, Model, Train, Optimizer, OptimWrapper], "optimizer optimiser optim opt optimizer_config"),
    (Sub(Optimizer), RUN, "optimizer_name optimizer_type optimizer_params optimizer_args optimizer_kwargs"),
    (Sub(OptimWrapper), &[Root], "optim_wrapper"),
    (Sub(Loss), RUN, "loss criterion loss_fn loss_func loss_function loss_name loss_type | losses"),
    (Wrapper, &[Data, Model, Train, Optimizer, Loss], "params args kwargs init_args parameters config cfg options"),
    (Wrapper, &[Root], "| params args config cfg hparams hyperparameters hyper_parameters settings experiment"),
    (Wrapper, &[Root], "| runtime system hardware general common misc fit fabric optimization"),

    (Key("dataset.image_size"), SHAPE, "image_size img_size im_size imgsz | input_size crop_size resolution resize"),
    (Key("dataset.image_size"), SHAPE, "| in_size image_shape img_shape input_shape target_size roi_size spatial_size"),
    (Key("dataset.image_size"), &[Data], "| patch_size"),
    (Height, SHAPE, "| height image_height img_height input_height img_h"),
    (Width, SHAPE, "| width image_width img_width input_width img_w"),
    (Key("dataset.in_channels"), SHAPE, "in_channels in_channel input_channels in_chans in_ch image_channels"),
    (Key("dataset.in_channels"), SHAPE, "input_channel img_channels num_input_channels | n_channels"),
    (Key("dataset.in_channels"), &[Data], "| num_channels channels"),
    (Key("dataset.num_classes"), SHAPE, "num_classes num_class n_classes n_class nb_classes | num_labels classes nc"),

    (Key("model.name"), &[Model], NAME),
    (Key("model.name"), NET, "model_name model_type"),
    (Key("model.encoder_channels"), NET, "encoder_channels"),
    (Key("model.encoder_depths"), NET, "encoder_depths"),
    (Key("model.decoder_channels"), NET, "decoder_channels"),
    (Key("model.stem_channels"), NET, "stem_channels"),
    (Key("model.bottleneck_depth"), NET, "bottleneck_depth"),
    (Key("model.global_ratio"), NET, "global_ratio"),
    (Key("model.wavelet_type"), NET, "wavelet_type | wavelet"),
    (Key("model.wavelet_level"), NET, "wavelet_level wavelet_levels"),
    (Key("model.use_wavelet_branch"), NET, "use_wavelet_branch"),
    (Key("model.use_global_branch_stage1"), NET, "use_global_branch_stage1"),
    (Key("model.ssm_d_state"), NET, "ssm_d_state d_state"),
    (Key("model.ssm_forward_type"), NET, "ssm_forward_type forward_type"),
    (Key("model.ssm_backend"), NET, "ssm_backend"),
    (Key("model.use_frequency_refine"), NET, "use_frequency_refine"),
    (Key("model.low_freq_radius_h"), NET, "low_freq_radius_h"),
    (Key("model.low_freq_radius_w"), NET, "low_freq_radius_w"),
    (Key("model.learnable_low_freq_radius"), NET, "learnable_low_freq_radius"),
    (Key("model.guide_mode"), NET, "guide_mode"),
    (Key("model.out_channels"), &[Model], "out_channels"),

    (Switch("train.amp"), RATE, "amp use_amp enable_amp amp_enabled mixed_precision use_mixed_precision autocast"),
    (Key("train.amp"), &[OptimWrapper], "type"),
    (Key("train.precision"), RUN, "precision"),
    (Key("train.amp_dtype"), RUN, "amp_dtype autocast_dtype mixed_precision_dtype"),
    (Key("train.amp_dtype"), &[Root, Train, OptimWrapper, Toggle], "dtype"),
    (Key("train.amp_dtype"), &[Toggle], "precision"),
    (Switch("train.fp16"), RUN, "fp16 use_fp16"),
    (Switch("train.bf16"), RUN, "bf16 use_bf16"),
    // At the top level, a bare `checkpointing` is as likely to be about saving weights.
    (Key("train.checkpointing"), &[Train, Model], "checkpointing | use_checkpoint with_cp"),
    (Switch("train.checkpointing"), RUN, "gradient_checkpointing activation_checkpointing grad_checkpointing"),
    (Switch("train.checkpointing"), RUN, "use_gradient_checkpointing use_activation_checkpointing"),
    (Switch("train.ema"), RATE, "ema use_ema model_ema ema_enabled | ema_decay"),
    (Key(ENABLED), &[Toggle], "enabled enable use active"),

    (Key("optimizer.name"), &[Optimizer], NAME),
    (Key("optimizer.lr"), RATE, "lr learning_rate | base_lr init_lr initial_lr lr0"),
    (Key("optimizer.weight_decay"), RATE, "weight_decay | wd"),
    (Key("optimizer.betas"), STEP, "betas adam_betas opt_betas"),
    (Key("optimizer.beta1"), STEP, "beta1 adam_beta1"),
    (Key("optimizer.beta2"), STEP, "beta2 adam_beta2"),
    (Key("optimizer.eps"), &[Optimizer], "eps epsilon"),
    (Key("optimizer.eps"), STEP, "adam_eps adam_epsilon opt_eps"),
    (Key("optimizer.momentum"), STEP, "momentum"),
    (Key("optimizer.nesterov"), STEP, "nesterov"),
    (Key("optimizer.amsgrad"), STEP, "amsgrad"),

    (Key("loss.name"), &[Loss], NAME),

    (NotModelled, RUN, "deepspeed fsdp deep_supervision freeze freeze_encoder freeze_backbone swa use_swa"),
    (NotModelled, RUN, "compile torch_compile multi_scale opt_level amp_opt_level amp_level"),
];

/// Other names for the fields of workloads besides XNet2d.
const FIELDS: &[(&str, &str)] = &[
    ("width", "n_embd d_model hidden_size embed_dim"),
    ("heads", "n_head n_heads num_heads num_attention_heads"),
    ("length", "block_size seq_len seq_length sequence_length context_length n_positions max_seq_len"),
    ("depth", "n_layer n_layers num_layers num_hidden_layers"),
];

/// Keys that are neither settings nor typos of one, and change no memory.
const HARMLESS: &str = "_partial_ _recursive_ _convert_ _delete_ mode modal map rl beta models datasets optimizers \
    trained foreach fused capturable maximize scheduler lr_scheduler epochs batch_size grad_clip clip_grad";

#[derive(Clone, Copy, Debug)]
pub(super) struct Alias {
    pub meaning: Meaning,
    pub name: &'static str,
    pub fallback: bool,
}

/// The aliases of each section, by normal name.
static SECTIONS: LazyLock<HashMap<Section, HashMap<String, Alias>>> = LazyLock::new(|| {
    let mut sections = HashMap::<_, HashMap<_, _>>::new();
    for &(meaning, homes, names) in TABLE {
        for (part, names) in names.split('|').enumerate() {
            for name in names.split_whitespace() {
                for &home in homes {
                    let alias = Alias { meaning, name, fallback: part > 0 };
                    sections.entry(home).or_default().entry(normal(name)).or_insert(alias);
                }
            }
        }
    }
    sections
});

/// `name` in lower case, with only its letters and digits, and cut well past the length of any name that sweep knows.
pub(super) fn normal(name: &str) -> String {
    name.chars().take(128).filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// JSON has no comments, so people disable a key by renaming it `#amp` or `_amp`.
pub(super) fn is_disabled(name: &str) -> bool {
    name.starts_with(['#', '/', ';']) || name.starts_with('_') && !name.ends_with('_')
}

pub(super) fn look_up(section: Section, name: &str) -> Option<Alias> {
    SECTIONS[&section].get(&normal(name)).copied().filter(|_| !is_disabled(name))
}

/// The field that `name` is another name for.
pub(super) fn usual_field(name: &str) -> Option<&'static str> {
    let is_it = |alias: &str| normal(alias) == normal(name);
    FIELDS.iter().find(|(_, aliases)| aliases.split_whitespace().any(is_it)).map(|&(field, _)| field)
}

/// A workload's key, made to last like those of the table.
pub(super) fn intern(key: String) -> &'static str {
    static KEYS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut keys = KEYS.lock().expect("no holder panics");
    let key = keys.get(&*key).copied().unwrap_or_else(|| key.leak());
    keys.insert(key);
    key
}

/// Every alias of a section with its normal name, in no order.
pub(super) fn all_in(section: Section) -> impl Iterator<Item = (&'static String, &'static Alias)> {
    SECTIONS[&section].iter()
}

pub(super) fn is_harmless(name: &str) -> bool {
    HARMLESS.split_whitespace().any(|harmless| harmless.eq_ignore_ascii_case(name))
}
