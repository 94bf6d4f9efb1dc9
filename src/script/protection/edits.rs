//! The edited copies that a trial sees in place of the files that `--edit` names.
//!
//! Under the overlay each copy is mounted on its original. Without it, hook/sweep_hook/guard/edits.py opens the copy
//! whenever Python opens the original.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::undo::encode_path;
use crate::config::edit::edited_files;
use crate::script::Plan;

pub(super) struct EditedCopy {
    pub original: PathBuf,
    pub copy: PathBuf,
}

/// Writes the copies for one trial, in place of those of the trial before.
pub(super) fn write_copies(plan: &Plan, sweep_folder: &Path) -> io::Result<Vec<EditedCopy>> {
    let folder = sweep_folder.join("edited");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir(&folder)?;

    let edits: Vec<_> = plan.protection.edits.iter().map(|edit| edit.filled(|text| plan.fill(text))).collect();
    let mut copies = Vec::new();
    for (index, file) in edited_files(&edits).map_err(io::Error::other)?.into_iter().enumerate() {
        let copy = folder.canonicalize()?.join(index.to_string());
        fs::write(&copy, file.content)?;
        copies.push(EditedCopy { original: file.path, copy });
    }
    Ok(copies)
}

impl EditedCopy {
    pub fn warning_unless_among(&self, opened_copies: &BTreeSet<String>) -> Option<String> {
        let warning = format!(
            "--edit had no effect on {}: no Python code opened it, and without the overlay other programs see the original",
            self.original.display()
        );
        (!opened_copies.contains(&encode_path(&self.copy))).then_some(warning)
    }
}
