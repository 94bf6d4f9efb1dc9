//! Small operations on paths and folders that both protections use.

use std::fs::{self, File, FileTimes, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::Access;

pub(super) const NANOSECONDS: i64 = 1_000_000_000;

pub(super) fn can(access: Access, path: &Path) -> bool {
    rustix::fs::access(path, access).is_ok()
}

pub(super) fn is_writable(path: &Path) -> bool {
    can(Access::WRITE_OK, path)
}

pub(super) fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

pub(super) fn group_id() -> u32 {
    rustix::process::getegid().as_raw()
}

pub(super) fn home() -> Option<PathBuf> {
    env::home_dir()?.canonicalize().ok()
}

/// The absolute path without symbolic links, also for a path whose last parts do not exist yet.
pub(super) fn resolve(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let resolve_from = |ancestor: &Path| {
        let mut resolved = ancestor.canonicalize().ok()?;
        resolved.extend(absolute.strip_prefix(ancestor).ok()?);
        Some(resolved)
    };
    absolute.ancestors().find_map(resolve_from).unwrap_or_else(|| absolute.clone())
}

/// Where `path` lies once `from`, which is the path or a folder above it, is at `to`.
pub(super) fn moved(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

/// The paths in a folder, or none if it cannot be read.
pub(super) fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Whether anything is at `path`, even a link that leads nowhere.
pub(super) fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Whether this is a folder, and not a link to one.
pub(super) fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

pub(super) fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// In nanoseconds since 1970.
pub(super) fn modified_ns(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(NANOSECONDS).saturating_add(metadata.mtime_nsec())
}

pub(super) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Gives a private folder the user's primary group, and keeps it from handing another on.
pub(super) fn give_to_own_group(folder: &Path) -> io::Result<()> {
    lchown(folder, None, Some(group_id())).and_then(|()| set_mode(folder, 0o700))
}

/// Removes one of sweep's own folders, even if folders in it are read-only.
pub(super) fn remove_all(folder: &Path) -> io::Result<()> {
    let mut unvisited = vec![folder.to_owned()];
    while let Some(next) = unvisited.pop() {
        // If this fails and it matters, the removal fails too and says why.
        let _ = set_mode(&next, 0o700);
        unvisited.extend(children(&next).filter(|child| is_folder(child)));
    }
    fs::remove_dir_all(folder)
}

/// Whether a copy needs its file's content, which it does not if it is about to be emptied or removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    Copied,
    Dropped,
}

/// Copies a symbolic link, or a file with its mode and its dates. `target` must be free.
pub(super) fn copy_entry(source: &Path, target: &Path, content: Content) -> io::Result<()> {
    let metadata = source.symlink_metadata()?;
    if metadata.is_symlink() {
        return symlink(fs::read_link(source)?, target);
    }
    let mut copy = File::options().write(true).create_new(true).mode(0o600).open(target)?;
    if content == Content::Copied && metadata.is_file() {
        let copied = File::open(source).and_then(|mut source| io::copy(&mut source, &mut copy));
        // On a full disk, the room is needed.
        copied.inspect_err(|_| _ = fs::remove_file(target))?;
    }
    // Not every file system has modes.
    let _ = copy.set_permissions(metadata.permissions());
    copy.set_times(FileTimes::new().set_accessed(metadata.accessed()?).set_modified(metadata.modified()?))
}

/// Like [`copy_entry`], and with the owner and the group as far as the user may set them.
pub(super) fn copy_with_owner(source: &Path, target: &Path, content: Content) -> io::Result<()> {
    let metadata = source.symlink_metadata()?;
    copy_entry(source, target, content)?;
    set_owner(target, Some(metadata.uid()), metadata.gid());
    Ok(())
}

/// Only root can give a file away, and only a member can give it to a group. What is not allowed is left as it is.
pub(super) fn set_owner(path: &Path, owner: Option<u32>, group: u32) {
    let _ = lchown(path, owner, Some(group)).or_else(|_| lchown(path, None, Some(group)));
}

/// Copies a file, a link or a whole folder. In a folder that hands its group on, the copies get that group.
pub(super) fn copy_all(source: &Path, target: &Path) -> io::Result<()> {
    copy_all_but(source, target, &|_| false)
}

pub(super) fn copy_all_but(source: &Path, target: &Path, is_left_out: &dyn Fn(&Path) -> bool) -> io::Result<()> {
    if is_left_out(source) {
        return Ok(());
    }
    let metadata = source.symlink_metadata()?;
    if metadata.is_dir() {
        fs::create_dir(target)?;
        for entry in fs::read_dir(source)? {
            let name = entry?.file_name();
            copy_all_but(&source.join(&name), &target.join(&name), is_left_out)?;
        }
        set_mode(target, metadata.mode() | target.metadata()?.mode() & libc::S_ISGID)?;
    } else if metadata.is_file() || metadata.is_symlink() {
        copy_entry(source, target, Content::Copied)?;
    }
    Ok(())
}
