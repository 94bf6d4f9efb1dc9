//! Moves the user's folders, so that each comes back as the same folder, with its owner and its access control list.
//!
//! A folder that the trial removes is set aside among the originals. One that it has renamed is emptied and set aside
//! too, or else renamed back as it is: it may be a colleague's, or another job may have saved a file in it meanwhile.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::journal::{Before, Journal, has_real_parent, make_folder_for};
use crate::script::protection::folders::{exists, moved, set_mode};

/// Moves an empty folder of the user's to its saved place. Returns false if it is none, or cannot be moved.
pub(super) fn set_aside(journal: &Journal, folder: &Path) -> bool {
    let Ok(status) = folder.symlink_metadata() else { return false };
    let Some(saved) = journal.saved_folders.get(&status.ino()).filter(|saved| !exists(saved)) else { return false };
    if !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none()) {
        return false;
    }
    // Moving a folder takes the right to write in it. The rollback restores its mode.
    let _ = set_mode(folder, status.mode() | 0o200);
    make_folder_for(saved).and_then(|()| fs::rename(folder, saved)).is_ok()
}

/// Clears an empty folder away, whoever made it. Returns whether it is gone.
pub(super) fn remove_or_set_aside(journal: &Journal, folder: &Path) -> bool {
    set_aside(journal, folder) || fs::remove_dir(folder).is_ok()
}

/// If a folder of the user's is missing, moves it back from its saved place, or else makes it anew.
pub(super) fn put_back(journal: &Journal, folder: &Path) {
    let Some(Before::Folder { inode, .. }) = journal.paths.get(folder) else { return };
    let saved = inode.and_then(|inode| journal.saved_folders.get(&inode));
    if has_real_parent(folder) && !exists(folder) && saved.is_none_or(|saved| fs::rename(saved, folder).is_err()) {
        let _ = fs::create_dir(folder);
    }
}

/// Renames back the folders that the rollback could not empty. Returns whether it has moved any.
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
            home.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev().for_each(|above| put_back(journal, above));
            has_moved |= has_real_parent(home) && rename(&place, home, &mut places);
        }
        for emptied in place.ancestors().skip(1).take_while(|folder| folder.starts_with(&aside)) {
            remove_or_set_aside(journal, emptied);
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
