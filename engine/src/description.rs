//! How a workload appears in a config and in a report, for a workload whose serde fields do not say enough.
//!
//! This is only data. `sweep` reads the keys and writes the reports.

/// What [`Workload::description`](crate::Workload::description) returns.
#[derive(Clone, Debug)]
pub struct Description {
    pub config: ConfigDescription,
    pub report: ReportDescription,
}

/// The part of a config that belongs to one workload. It is the same whatever the workload's settings are.
#[derive(Clone, Debug)]
pub struct ConfigDescription {
    /// In the order in which `--print-config` lists them.
    pub keys: Vec<Key>,
    /// The commented config that `sweep init` writes, and that stands in for a missing `--config`.
    pub starter_config: String,
    /// A `KEY=VALUE` that shows the form of `--set` in an error message.
    pub set_example: String,
}

/// What a report says of a workload with its present settings.
#[derive(Clone, Debug)]
pub struct ReportDescription {
    /// The model's name as people write it.
    pub title: &'static str,
    /// Height and width, if the samples are images. It must be the value of the key `dataset.image_size`.
    pub image_size: Option<[usize; 2]>,
    /// More lines for the header, as labels and values.
    pub header_lines: Vec<(&'static str, String)>,
    /// A sentence on what the figures hold for.
    pub scope: &'static str,
}

/// One config key. Its default is the value that the workload's `Default` has at `pointer`.
#[derive(Clone, Debug)]
pub struct Key {
    /// `model.NAME`, or one of the keys whose spellings `sweep` already knows: `dataset.image_size`,
    /// `dataset.in_channels`, `dataset.num_classes` and `loss.name`.
    pub name: &'static str,
    /// Where the value goes in the serialized workload, as a JSON pointer such as `/model/depth`.
    pub pointer: String,
    pub kind: ValueKind,
    /// Other names for `NAME` in a `model.NAME` key.
    pub aliases: &'static [&'static str],
    /// Like `aliases`, but these count only if the config uses none of the key's other names.
    pub fallback_aliases: &'static [&'static str],
    /// Whether a `model.NAME` key is also read at the top level of a config, outside the model's section.
    pub at_top_level: bool,
    pub if_missing: IfMissing,
}

impl Key {
    /// A key that has no aliases, is also read at the top level, and may be left out.
    pub fn new(name: &'static str, pointer: impl Into<String>, kind: ValueKind) -> Self {
        Self {
            name,
            pointer: pointer.into(),
            kind,
            aliases: &[],
            fallback_aliases: &[],
            at_top_level: true,
            if_missing: IfMissing::UseDefault,
        }
    }
}

/// For each choice, the name that serde gives it, followed by its other spellings.
pub type Choices = &'static [&'static [&'static str]];

/// Which values a key takes.
#[derive(Clone, Copy, Debug)]
pub enum ValueKind {
    /// Any value that has the type of the default and that the workload can be deserialized from.
    SameTypeAsDefault,
    Boolean,
    /// A finite number.
    Number,
    WholeNumber {
        min: usize,
        max: usize,
    },
    /// A list with one whole number for each stage of the model.
    WholeNumberPerStage {
        min: usize,
        max: usize,
        max_stages: usize,
    },
    /// Any word, which is put in lower case. [`Workload::check`](crate::Workload::check) refuses the wrong ones.
    Word,
    Choice(Choices),
    /// Height and width.
    ImageSize,
    /// The name of a loss, or a list of terms whose names are joined. An unknown loss in a file is only a warning.
    Loss {
        /// Without the word "loss".
        choices: Choices,
        /// Pairs of a long name and the short one that replaces it, in this order, before `choices` is searched.
        abbreviations: &'static [(&'static str, &'static str)],
    },
}

/// What happens if a config does not set a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IfMissing {
    UseDefault,
    /// The default is used, with this warning.
    Warn(String),
    /// The config is refused, with this message.
    Refuse(String),
}
