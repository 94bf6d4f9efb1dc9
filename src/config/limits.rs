//! Bounds on a config, set well above real use. `docs/config.md` lists them.

/// Bytes of a config and all that it includes.
pub(super) const BYTES: usize = 4 << 20;
/// Values in all files once aliases are expanded.
pub(super) const VALUES: usize = 1_000_000;
pub(super) const NESTING: usize = 64;
pub(super) const INCLUDE_DEPTH: usize = 16;
pub(super) const FILES: usize = 256;
/// Keys in the sections that sweep reads.
pub(super) const KEYS: usize = 10_000;
/// Bytes of a key, of one `--set` entry, or of a value that sweep uses.
pub(super) const TEXT: usize = 4096;
pub(super) const INTERPOLATION_STEPS: usize = 10_000;

pub(super) const IMAGE_SIDE: usize = 65_536;
pub(super) const CLASSES: usize = 65_536;
pub(super) const CHANNELS: usize = 16_384;
pub(super) const STAGES: usize = 12;
/// Blocks in one stage.
pub(super) const DEPTH: usize = 64;
pub(super) const WAVELET_LEVEL: usize = 8;
pub(super) const D_STATE: usize = 256;
/// Any whole number of a workload other than XNet2d, which may set a lower limit of its own.
pub(super) const FIELD: usize = 1 << 40;
/// Warnings that are shown. The rest are counted.
pub(super) const WARNINGS: usize = 100;
