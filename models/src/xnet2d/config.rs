//! What can be set in an XNet2d, and which settings go together.

use serde::{Deserialize, Serialize};
use sweep_engine::InvalidSetting;
use sweep_engine::ops::{GuideMode, MAX_LAYER_NORM_WIDTH, ScanKind, Wavelet};

/// The settings of an XNet2d, under the names of `Config` in `bench/xnet2d.py`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct XNet2dConfig {
    pub num_classes: usize,
    pub in_channels: usize,
    pub encoder_channels: Vec<usize>,
    pub encoder_depths: Vec<usize>,
    pub decoder_channels: Vec<usize>,
    pub stem_channels: usize,
    pub bottleneck_depth: usize,
    /// The width of a state-space branch over that of its block.
    pub global_ratio: f64,
    pub wavelet_type: Wavelet,
    pub wavelet_level: usize,
    pub use_wavelet_branch: bool,
    pub use_global_branch_stage1: bool,
    pub ssm_d_state: usize,
    /// One of [`Self::FORWARD_TYPES`], with `_noz` appended for a branch without a gate.
    pub ssm_forward_type: String,
    /// One of [`Self::BACKENDS`].
    pub ssm_backend: String,
    pub use_frequency_refine: bool,
    /// A fraction of the Nyquist frequency.
    pub low_freq_radius_h: f64,
    /// A fraction of the Nyquist frequency.
    pub low_freq_radius_w: f64,
    pub learnable_low_freq_radius: bool,
    pub guide_mode: GuideMode,
    /// The width of the head; by default that of the last decoder stage.
    pub out_channels: Option<usize>,
}

impl XNet2dConfig {
    pub const FORWARD_TYPES: &[&str] = &["v0", "v01", "v02", "v03", "v04", "v05", "v1", "v2", "v3"];
    pub const BACKENDS: &[&str] = &["auto", "mamba", "oflex", "core", "fused", "torch", "plain"];

    /// The default model for `num_classes` classes.
    pub fn new(num_classes: usize) -> Self {
        Self {
            num_classes,
            in_channels: 3,
            encoder_channels: vec![32, 64, 128, 192],
            encoder_depths: vec![2, 2, 2, 2],
            decoder_channels: vec![128, 64, 32],
            stem_channels: 24,
            bottleneck_depth: 1,
            global_ratio: 2.0,
            wavelet_type: Wavelet::Haar,
            wavelet_level: 1,
            use_wavelet_branch: true,
            use_global_branch_stage1: false,
            ssm_d_state: 16,
            ssm_forward_type: "v3".into(),
            ssm_backend: "auto".into(),
            use_frequency_refine: true,
            low_freq_radius_h: 0.25,
            low_freq_radius_w: 0.25,
            learnable_low_freq_radius: true,
            guide_mode: GuideMode::Affine,
            out_channels: None,
        }
    }

    /// The first setting that no model can be built with, if there is one.
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        let invalid = |field, problem| Err(InvalidSetting { field, problem });
        let counts: [(_, &[usize]); 8] = [
            ("num_classes", &[self.num_classes]),
            ("in_channels", &[self.in_channels]),
            ("encoder_channels", &self.encoder_channels),
            ("decoder_channels", &self.decoder_channels),
            ("stem_channels", &[self.stem_channels]),
            ("wavelet_level", &[self.wavelet_level]),
            ("ssm_d_state", &[self.ssm_d_state]),
            ("out_channels", self.out_channels.as_slice()),
        ];
        if let Some((field, _)) = counts.iter().find(|(_, values)| values.contains(&0)) {
            return invalid(field, "must be at least 1, not 0".into());
        }
        let stages = self.encoder_channels.len();
        if stages == 0 {
            return invalid("encoder_channels", "needs at least one stage".into());
        }
        for (field, found, needed) in [
            ("encoder_depths", self.encoder_depths.len(), stages),
            ("decoder_channels", self.decoder_channels.len(), stages - 1),
        ] {
            if found != needed {
                return invalid(
                    field,
                    format!("has {found} entries, but the {stages} stages of encoder_channels need {needed}"),
                );
            }
        }
        for (field, radius) in
            [("low_freq_radius_h", self.low_freq_radius_h), ("low_freq_radius_w", self.low_freq_radius_w)]
        {
            if !(radius > 0.0 && radius < 1.0) {
                return invalid(field, format!("must lie between 0 and 1, not {radius}"));
            }
        }
        if !Self::FORWARD_TYPES.contains(&self.forward_version()) {
            let known = Self::FORWARD_TYPES.join(", ");
            return invalid(
                "ssm_forward_type",
                format!("is {}; choose one of {known}, with or without _noz", self.ssm_forward_type),
            );
        }
        if !Self::BACKENDS.contains(&self.ssm_backend.as_str()) {
            return invalid(
                "ssm_backend",
                format!("is {}; choose one of {}", self.ssm_backend, Self::BACKENDS.join(", ")),
            );
        }
        self.validate_state_space_widths()
    }

    fn validate_state_space_widths(&self) -> Result<(), InvalidSetting> {
        let invalid = |field, problem| Err(InvalidSetting { field, problem });
        let ratio = self.global_ratio;
        if !(ratio > 0.0 && ratio.is_finite()) {
            return invalid("global_ratio", format!("must be above 0, not {ratio}"));
        }
        for (stage, &channels) in self.encoder_channels.iter().enumerate() {
            let in_stage = self.has_global_branch(stage) && self.encoder_depths[stage] > 0;
            let in_bottleneck = stage + 1 == self.encoder_channels.len() && self.bottleneck_depth > 0;
            if !in_stage && !in_bottleneck {
                continue;
            }
            let limit = MAX_LAYER_NORM_WIDTH;
            if channels > limit {
                return invalid(
                    "encoder_channels",
                    format!("holds {channels}; a stage with a state-space branch has at most {limit}"),
                );
            }
            let inner = self.inner_width(channels);
            if !(1..=limit).contains(&inner) {
                return invalid(
                    "global_ratio",
                    format!(
                        "is {ratio:?}, but {channels} channels times that must make a state-space branch of 1 to {limit}"
                    ),
                );
            }
        }
        Ok(())
    }

    pub(crate) fn has_global_branch(&self, stage: usize) -> bool {
        stage > 0 || self.use_global_branch_stage1
    }

    pub(crate) fn inner_width(&self, channels: usize) -> usize {
        (self.global_ratio * channels as f64) as usize
    }

    pub(crate) fn is_gated(&self) -> bool {
        !self.ssm_forward_type.ends_with("_noz")
    }

    pub(crate) fn scans_in_f32(&self) -> bool {
        !["v04", "v05", "v3"].contains(&self.forward_version())
    }

    pub(crate) fn scan_kind(&self) -> ScanKind {
        match self.ssm_backend.as_str() {
            "torch" | "plain" => ScanKind::Plain,
            _ => ScanKind::Fused,
        }
    }

    fn forward_version(&self) -> &str {
        let name = &self.ssm_forward_type;
        name.strip_suffix("_noz").unwrap_or(name)
    }
}
