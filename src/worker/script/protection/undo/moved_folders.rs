//! Renames back the folders that a trial has renamed, and that the rollback could not empty.
//!
//! Such a folder is a colleague's, in which the user may not write, or another job has saved a file in it meanwhile.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::journal::{Before, Journal, has_real_parent};
use crate::worker::script::protection::folders::{exists, moved};

/// Returns whether it has moved any.
pub(super) fn bring_home(journal: &Journal) -> bool {
    let inode_at = |path: &Path| {
        path.symlink_metadata().ok().filter(|it| it.is_dir() && has_real_parent(path)).map(|folder| folder.ino())
    };
    let homes = journal.paths.iter().filter_map(|(path, before)| match before {
        Before::Folder { inode, .. } => Some((path, (*inode)?)),
        _ => None,
    });
    let misplaced: Vec<_> = homes.filter(|(home, inode)| inode_at(home) != Some(*inode)).collect();
    let mut places: BTreeMap<u64, Option<PathBuf>> = misplaced.iter().map(|(_, inode)| (*inode, None)).collect();
    for path in journal.paths.keys().filter(|_| !misplaced.is_empty()) {
        inode_at(path).and_then(|inode| places.get_mut(&inode)).into_iter().for_each(|it| *it = Some(path.clone()));
    }

    let mut has_moved = false;
    // A folder comes before those inside it, which it may bring home with it.
    for (home, inode) in misplaced {
        let Some(is_inside_home) = places[&inode].as_ref().filter(|it| *it != home).map(|it| it.starts_with(home))
        else {
            continue;
        };
        // The folder may have changed places with another, or lie in one that has taken its name.
        let aside = home.with_file_name(format!(".sweep-moving-{inode}"));
        if is_inside_home || inode_at(home).is_some_and(|occupant| places.contains_key(&occupant)) {
            rename(home, &aside, &mut places);
        }
        let Some(place) = places[&inode].clone() else { continue };
        if !exists(home) {
            // The folder above may have been emptied and set aside.
            home.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev().for_each(|above| journal.put_back(above));
            has_moved |= has_real_parent(home) && rename(&place, home, &mut places);
        }
        for emptied in place.ancestors().skip(1).take_while(|folder| folder.starts_with(&aside)) {
            let _ = journal.set_aside(emptied) || fs::remove_dir(emptied).is_ok();
        }
    }
    has_moved
}

fn rename(from: &Path, to: &Path, places: &mut BTreeMap<u64, Option<PathBuf>>) -> bool {
    let is_renamed = fs::rename(from, to).is_ok();
    for place in places.values_mut().flatten().filter(|_| is_renamed) {
        *place = moved(place, from, to).unwrap_or(place.clone());
    }
    is_renamed
}
