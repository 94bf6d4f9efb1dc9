//! A folder of images and masks. Only the names are kept: files are read batch by batch.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::Result;
use crate::task::{Sample, Task};

pub struct Pair {
    pub image: PathBuf,
    pub mask: PathBuf,
}

/// Each `images/NAME.png` with its `masks/NAME.png`, in the order of their names.
pub fn find(folder: &Path) -> Result<Vec<Pair>> {
    let (images, mut masks) = (pngs(&folder.join("images"))?, pngs(&folder.join("masks"))?);
    let lacks = |path: &Path, other: &str| {
        let wanted = folder.join(format!("{other}s")).join(path.file_name().unwrap_or_default());
        format!("{} has no {other}; add {} or remove it", path.display(), wanted.display())
    };
    let mut pairs = Vec::with_capacity(images.len());
    for (name, image) in images {
        let mask = masks.remove(&name).ok_or_else(|| lacks(&image, "mask"))?;
        pairs.push(Pair { image, mask });
    }
    masks.values().next().map_or(Ok(pairs), |mask| Err(lacks(mask, "image").into()))
}

/// By name without the extension. Hidden files are left out.
fn pngs(folder: &Path) -> Result<BTreeMap<OsString, PathBuf>> {
    let unreadable = |cause| format!("{}: {cause}; --data takes a folder with images/ and masks/", folder.display());
    let (mut found, mut others) = (BTreeMap::new(), 0);
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        let Some(name) = path.file_stem().filter(|name| !name.as_encoded_bytes().starts_with(b".")) else { continue };
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")) {
            others += 1;
        } else if let Some(twin) = found.insert(name.to_owned(), path.clone()) {
            return Err(format!("{} and {} have one name; rename either", twin.display(), path.display()).into());
        }
    }
    if found.is_empty() {
        return Err(format!("{} holds no .png file", folder.display()).into());
    }
    if others > 0 {
        eprintln!("warning: {}: {others} file(s) or folder(s) are left out, as they are not .png", folder.display());
    }
    Ok(found)
}

/// Reads every file once, so that a bad one ends the run before it has cost anything.
pub fn check(task: &Task, pairs: &[Pair]) -> Result<()> {
    let has_object = |pair| Ok(task.read(pair)?[1].iter().any(|&label| label != 0.0));
    let found: Vec<Result<bool>> = pairs.par_iter().map(has_object).collect();
    let bad = found.iter().filter(|result| result.is_err()).count();
    match found.into_iter().collect::<Result<Vec<_>>>() {
        Err(error) if bad > 1 => Err(format!("{error} ({} more pair(s) are bad too)", bad - 1).into()),
        Err(error) => Err(error),
        Ok(found) if !found.contains(&true) => Err("every mask is all background (alpha is not read)".into()),
        Ok(_) => Ok(()),
    }
}

/// The pairs to train on, and the last `percent` of them to validate on. Each part has at least one.
pub fn split(pairs: &mut [Pair], percent: u8) -> Result<(&mut [Pair], &[Pair])> {
    if pairs.len() < 2 {
        return Err("there is one image only; training needs one, and validation another".into());
    }
    let kept = (pairs.len() * usize::from(percent) / 100).max(1);
    let (training, validation) = pairs.split_at_mut(pairs.len() - kept);
    Ok((training, validation))
}

pub fn load(task: &Task, batch: &[Pair]) -> Result<Vec<Sample>> {
    batch.par_iter().map(|pair| task.read(pair)).collect()
}
