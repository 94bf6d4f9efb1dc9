//! The config's own batch size, `train.batch_size`.
//!
//! No trial depends on it, so a config is never refused for it. That is why its names are not among the aliases, where
//! a similar name would count as a typo.

use super::error::Result;
use super::names::{is_among, is_disabled};
use super::occurrence::KeyOccurrence;
use super::reader::Reader;
use super::tree::{Node, child_path};
use super::{Setting, limits, values};

const KEY: &str = "train.batch_size";

/// The spellings of the key. A name counts only if the config has none from an earlier group: a trainer that has a
/// batch size for each GPU often means the total by `batch_size`.
const NAMES: [&str; 3] = [
    "per_device_train_batch_size per_gpu_train_batch_size train_micro_batch_size_per_gpu micro_batch_size \
     batch_size_per_gpu batch_size_per_device per_gpu_batch_size per_device_batch_size device_train_batch_size \
     samples_per_gpu imgs_per_gpu",
    "batch_size train_batch_size training_batch_size batch_size_train",
    "batch bs train_bs",
];

/// The sections in which the key is looked for, however they are nested. Those of validation and testing are left out.
const SECTIONS: &str = "train training trainer solver train_config training_config train_cfg training_args \
    train_params training_params dataset data datamodule data_config dataset_config data_params train_dataset \
    train_data dataloader dataloaders loader loaders dataloader_args dataloader_params loader_params train_dataloader \
    train_loader model optimizer optim optimization params args kwargs init_args parameters config cfg options hparams \
    hyperparameters hyper_parameters settings experiment runtime general common fit";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct OwnBatch {
    pub size: usize,
    /// A file and line, or a flag.
    pub source: String,
}

impl OwnBatch {
    /// `None` if the config has no batch size that could be read.
    pub fn among(settings: &[Setting]) -> Option<Self> {
        let setting = settings.iter().find(|setting| setting.key == KEY)?;
        Some(Self { size: setting.value.as_u64()? as usize, source: setting.source.clone() })
    }
}

/// The places that set the batch size in `tree`, which is the file or one override.
pub(super) fn occurrences(tree: &Node) -> Vec<KeyOccurrence> {
    let mut groups = NAMES.iter().map(|names| occurrences_under(tree, &[], names));
    groups.find(|found| !found.is_empty()).unwrap_or_default()
}

fn occurrences_under(section: &Node, section_path: &[String], names: &str) -> Vec<KeyOccurrence> {
    let mut found = Vec::new();
    for (name, node) in section.as_map().into_iter().flatten().filter(|(name, _)| !is_disabled(name)) {
        let path = child_path(section_path, name);
        // `train.batch_size: 8` is read as `train: {batch_size: 8}`.
        let mut parts = name.rsplit('.');
        let last_part = parts.next().unwrap_or_default();
        if !parts.all(|part| is_among(part, SECTIONS)) {
            continue;
        }
        if is_among(last_part, names) {
            // Some trainers write `batch_size: {train: 8, val: 1}`.
            let (node, path) = node.child("train").map_or((node, path.clone()), |it| (it, child_path(&path, "train")));
            if !node.is_null() || node.origin.is_command_line() {
                found.push(KeyOccurrence { key: KEY, path, node: node.clone(), rank: node.origin.rank(false) });
            }
        } else if is_among(last_part, SECTIONS) {
            found.extend(occurrences_under(node, &path, names));
        }
        found.truncate(limits::KEYS);
    }
    found
}

/// Lists the batch size among the settings, if the config has one. Only a bad value on the command line is an error.
pub(super) fn read(reader: &mut Reader) -> Result<()> {
    match reader.get(KEY, |node| values::whole_number(node, 1..=limits::BATCH)) {
        Ok(Some(batch)) => reader.record(KEY, &batch.value, Some(&batch.occurrence)),
        Ok(None) => {}
        Err(error) if reader.is_on_command_line(KEY) => return Err(error),
        Err(error) => reader.warn(format!("{error}; the config's own batch size is not tried")),
    }
    Ok(())
}
