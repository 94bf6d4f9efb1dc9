//! The names of the sections and keys that mean the same for every workload.

use super::ENABLED;
use super::Meaning::{self, Height, Key, NotModelled, Subsection, Switch, Width, Wrapper};
use super::Section::{self, Data, InSwitch, Loss, Model, OptimWrapper, Optimizer, Root, Train};
use crate::config::names::CLASS_KEYS;

/// Where the shape of the data is read.
const SHAPE: &[Section] = &[Root, Data, Model, Train];
/// Where the settings of a training run are read.
const RUN: &[Section] = &[Root, Model, Train];
/// Where the settings of the model are read.
const MODEL: &[Section] = &[Root, Model];
/// Where most settings of the optimizer are read.
const OPTIMIZER: &[Section] = &[Root, Train, Optimizer];
/// Where the settings are read that trainers put either with the run or with the optimizer.
const RUN_OR_OPTIM: &[Section] = &[Root, Model, Train, Optimizer];

/// Each row is a meaning, the sections in which it is read, and its names. Names after `|` are fallbacks: they count
/// only if the config uses none of the other names. If two rows have one name in one section, the first row wins.
#[rustfmt::skip]
pub(super) const ROWS: &[(Meaning, &[Section], &str)] = &[
    (Subsection(Data), &[Root, Train, Data], "dataset data datamodule data_config dataset_config | dataloader input"),
    (Subsection(Data), &[Data], "| train training"),
    (Subsection(Data), &[Root], "| train_dataset"),
    (Subsection(Model), MODEL, "model network net arch architecture model_config model_cfg model_args model_params"),
    (Subsection(Train), &[Root], "train training trainer solver train_config training_config train_cfg training_args"),
    (Subsection(Optimizer), &[Root, Model, Train, Optimizer, OptimWrapper], "optimizer optimiser"),
    (Subsection(Optimizer), &[Root, Model, Train, Optimizer, OptimWrapper], "optim opt optimizer_config"),
    (Subsection(Optimizer), RUN, "optimizer_name optimizer_type optimizer_params optimizer_args optimizer_kwargs"),
    (Subsection(OptimWrapper), &[Root], "optim_wrapper"),
    (Subsection(Loss), RUN, "loss criterion loss_fn loss_func loss_function loss_name loss_type | losses"),
    (Wrapper, &[Data, Model, Train, Optimizer, Loss], "params args kwargs init_args parameters config cfg options"),
    (Wrapper, &[Root], "| params args config cfg hparams hyperparameters hyper_parameters settings experiment"),
    (Wrapper, &[Root], "| runtime system hardware general common misc fit fabric optimization"),

    (Key("dataset.image_size"), SHAPE, "image_size img_size im_size imgsz | input_size crop_size resolution resize"),
    (Key("dataset.image_size"), SHAPE, "| in_size image_shape img_shape input_shape target_size roi_size spatial_size"),
    (Key("dataset.image_size"), &[Data], "| patch_size"),
    (Height, SHAPE, "| height image_height img_height input_height img_h img_rows train_h"),
    (Width, SHAPE, "| width image_width img_width input_width img_w img_cols train_w"),
    (Key("dataset.in_channels"), SHAPE, "in_channels in_chans in_channel in_ch input_channels input_channel"),
    (Key("dataset.in_channels"), SHAPE, "num_input_channels image_channels img_channels | n_channels"),
    (Key("dataset.in_channels"), &[Data], "| num_channels channels"),
    (Key("dataset.num_classes"), SHAPE, "num_classes n_classes num_class n_class nb_classes | num_labels classes nc"),

    (Key("model.name"), &[Model], CLASS_KEYS),
    (Key("model.name"), MODEL, "model_name model_type"),

    (Switch("train.amp"), RUN_OR_OPTIM, "amp use_amp enable_amp"),
    (Switch("train.amp"), RUN_OR_OPTIM, "amp_enabled mixed_precision use_mixed_precision autocast"),
    (Key("train.amp"), &[OptimWrapper], "type"),
    (Key("train.precision"), RUN, "precision"),
    (Key("train.amp_dtype"), RUN, "amp_dtype autocast_dtype mixed_precision_dtype"),
    (Key("train.amp_dtype"), &[Root, Train, OptimWrapper, InSwitch], "dtype"),
    (Key("train.amp_dtype"), &[InSwitch], "precision"),
    (Switch("train.fp16"), RUN, "fp16 use_fp16"),
    (Switch("train.bf16"), RUN, "bf16 use_bf16"),
    // At the top level, a bare `checkpointing` is as likely to be about saving weights.
    (Key("train.checkpointing"), &[Train, Model], "checkpointing | use_checkpoint with_cp"),
    (Switch("train.checkpointing"), RUN, "gradient_checkpointing activation_checkpointing grad_checkpointing"),
    (Switch("train.checkpointing"), RUN, "use_gradient_checkpointing use_activation_checkpointing"),
    (Switch("train.ema"), RUN_OR_OPTIM, "ema use_ema model_ema ema_enabled | ema_decay"),
    (Key(ENABLED), &[InSwitch], "enabled enable use active"),

    (Key("optimizer.name"), &[Optimizer], CLASS_KEYS),
    (Key("optimizer.lr"), RUN_OR_OPTIM, "lr learning_rate | base_lr init_lr initial_lr lr0"),
    (Key("optimizer.weight_decay"), RUN_OR_OPTIM, "weight_decay | wd"),
    (Key("optimizer.betas"), OPTIMIZER, "betas adam_betas opt_betas"),
    (Key("optimizer.beta1"), OPTIMIZER, "beta1 adam_beta1"),
    (Key("optimizer.beta2"), OPTIMIZER, "beta2 adam_beta2"),
    (Key("optimizer.eps"), &[Optimizer], "eps epsilon"),
    (Key("optimizer.eps"), OPTIMIZER, "adam_eps adam_epsilon opt_eps"),
    (Key("optimizer.momentum"), OPTIMIZER, "momentum"),
    (Key("optimizer.nesterov"), OPTIMIZER, "nesterov"),
    (Key("optimizer.amsgrad"), OPTIMIZER, "amsgrad"),

    (Key("loss.name"), &[Loss], CLASS_KEYS),

    (NotModelled, RUN, "deepspeed fsdp deep_supervision freeze freeze_encoder freeze_backbone swa use_swa"),
    (NotModelled, RUN, "compile torch_compile multi_scale opt_level amp_opt_level amp_level"),
];

/// A constructor asks for a fact about the data under one of the key's usual names in [`ROWS`], or else under one of
/// these. The key's fallbacks do not count: to an LSTM, `input_size` is no image size.
pub(super) const MORE_ARGUMENT_NAMES: [(&str, &str); 3] = [
    ("dataset.in_channels", "in_chns img_ch input_nc n_channels"),
    ("dataset.num_classes", "classes class_num num_labels out_channels out_chans out_ch output_channels output_nc"),
    ("dataset.image_size", "spatial_size roi_size crop_size"),
];
