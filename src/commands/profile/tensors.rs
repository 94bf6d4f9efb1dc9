//! The tensors that make up a total, and their sums by kind, by module and by line.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use sweep_engine::history::{Block, Kind, PADDING, Site};

/// A whole block, or one parameter's share of a flat array. A field is `None` if a script did not report it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Tensor {
    pub bytes: u64,
    pub kind: Kind,
    /// The module's full name, such as `encoder.0.1.fuse.conv`.
    pub module: Option<String>,
    /// For a share of a flat array, the parameter's name within its module, such as `weight`.
    pub parameter: Option<String>,
    /// The source line that allocated it.
    #[serde(rename = "line", serialize_with = "serialize_site")]
    pub site: Option<Site>,
    /// The line in a library that the source line had called, as `file:number`.
    pub library_line: Option<String>,
    pub shape: Option<Vec<usize>>,
    pub dtype: Option<String>,
}

/// Writes a site as the text `file:line`.
pub(super) fn serialize_site<S: serde::Serializer>(site: &Option<Site>, serializer: S) -> Result<S::Ok, S::Error> {
    site.as_ref().map(Site::to_string).serialize(serializer)
}

/// The user's line and the library's, or whichever is known: `train.py:7 > transformers/activations.py:66`.
pub(super) fn describe_lines(site: &Option<Site>, library_line: &Option<String>) -> Option<String> {
    let known: Vec<_> = [site.as_ref().map(Site::to_string), library_line.clone()].into_iter().flatten().collect();
    (!known.is_empty()).then(|| known.join(" > "))
}

impl Tensor {
    pub fn from_block(block: &Block) -> Self {
        Self {
            bytes: block.bytes,
            kind: block.kind,
            module: block.module.clone(),
            parameter: None,
            site: block.site.clone(),
            library_line: None,
            shape: block.shape.clone(),
            dtype: block.dtype.clone(),
        }
    }

    /// Splits a flat array into a tensor for each parameter and one for its padding, which together sum to the block.
    /// A block stays whole if it has no shares, or if they add up to more than its size.
    pub fn split_by_parameter(block: &Block) -> Vec<Self> {
        let whole = Self::from_block(block);
        let parameter_bytes = block.shares.iter().try_fold(0u64, |sum, share| sum.checked_add(share.bytes));
        let padding_bytes = match parameter_bytes {
            Some(bytes) if 0 < bytes && bytes <= block.bytes => block.bytes - bytes,
            _ => return vec![whole],
        };

        let mut tensors = Vec::new();
        for share in &block.shares {
            let (module, parameter) = share.name.rsplit_once('.').unwrap_or(("the model", &share.name));
            tensors.push(Self {
                bytes: share.bytes,
                module: Some(module.into()),
                parameter: Some(parameter.into()),
                site: share.site.clone().or_else(|| whole.site.clone()),
                shape: Some(share.shape.clone()),
                ..whole.clone()
            });
        }
        if padding_bytes > 0 {
            tensors.push(Self { bytes: padding_bytes, module: Some(PADDING.into()), shape: None, ..whole });
        }
        tensors
    }

    /// For example `[4, 128, 128, 32] f16`, or as much of that as is known.
    pub fn shape_and_dtype(&self) -> Option<String> {
        let shape = self.shape.as_ref().map(|shape| format!("{shape:?}"));
        let known: Vec<_> = [shape, self.dtype.clone()].into_iter().flatten().collect();
        (!known.is_empty()).then(|| known.join(" "))
    }

    pub fn made_at(&self) -> Option<String> {
        describe_lines(&self.site, &self.library_line)
    }

    /// The module's name, followed by the parameter's if this is a share of a flat array.
    pub fn name(&self) -> Option<String> {
        let known: Vec<_> = [self.module.as_deref(), self.parameter.as_deref()].into_iter().flatten().collect();
        (!known.is_empty()).then(|| known.join("."))
    }
}

/// A script may report any size, so sums must not overflow.
pub(super) fn saturating_sum(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

/// The name of a kind in a table or a legend.
pub(super) fn kind_label(kind: Kind) -> &'static str {
    match kind {
        Kind::Parameter => "parameters",
        Kind::Gradient => "gradients",
        Kind::OptimizerState => "optimizer state",
        Kind::Activation => "activations",
        Kind::Scratch => "scratch",
        Kind::Other => "other",
    }
}

/// The sum of the tensors that have the same key.
pub(super) struct Group<'a, Key> {
    pub key: Key,
    pub bytes: u64,
    pub count: usize,
    pub largest: &'a Tensor,
}

/// The groups are returned largest first.
pub(super) fn group_by<'a, Key: Ord + Clone>(
    tensors: &'a [Tensor],
    key_of: impl Fn(&'a Tensor) -> Key,
) -> Vec<Group<'a, Key>> {
    let mut groups = BTreeMap::new();
    for tensor in tensors {
        let key = key_of(tensor);
        let group = groups.entry(key.clone()).or_insert(Group { key, bytes: 0, count: 0, largest: tensor });
        group.bytes = group.bytes.saturating_add(tensor.bytes);
        group.count += 1;
        if tensor.bytes > group.largest.bytes {
            group.largest = tensor;
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.bytes));
    groups
}

/// A tensor's module, cut to its first `depth` names. At depth 2, `encoder.0.1.fuse` becomes `encoder.0`.
pub(super) fn module_at_depth(tensor: &Tensor, depth: Option<usize>) -> Option<&str> {
    let module = tensor.module.as_deref()?;
    let dot_to_cut_at = depth.and_then(|depth| module.match_indices('.').nth(depth - 1));
    Some(dot_to_cut_at.map_or(module, |(index, _)| &module[..index]))
}
