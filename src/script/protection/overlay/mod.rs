//! Runs a trial in a mount namespace in which overlays cover the file system.
//!
//! The user's folders are only ever the lower, read-only side of an overlay. So no crash can harm them, and ending a
//! trial is no more than deleting the upper folders.

mod foreign;
mod layout;
mod new_kept;
mod places;
mod store;
mod support;

use std::cell::LazyCell;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use sweep_engine::Hardware;

use self::layout::{Layer, Layout};
use self::new_kept::NewKept;
use self::store::{Scratch, free_bytes};
pub(super) use self::support::OverlaySupport;
use super::edits::EditedCopy;
use super::folders::{self, Content, exists, is_writable, moved};
use super::kept::Kept;
use super::listener::{Change, Effect, Location, Namespaces};
use super::open_files::TrialOpenFiles;
use super::steps::{self, Action, Step, c_path};
use crate::host::size::show;

/// A store with less free space than this counts as full.
const LEAST_FREE_BYTES: u64 = 1 << 20;

/// What a trial can reach beside the overlay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// The network, sockets and /dev/shm, all of which the listener watches.
    Watched,
    /// There is no listener. So /dev/shm is covered too, and the network is cut off unless all of it is allowed.
    Unwatched { has_network: bool },
}

/// The overlays of one trial. They exist only in the command's namespace.
pub(super) struct Overlay {
    /// The listener gets them when the command starts. They come first, so that the overlays go before their folders.
    pub namespaces: Option<Namespaces>,
    scratch: Scratch,
    pub has_user_namespace: bool,
    layers: Vec<Layer>,
    /// The kept paths that the seal covers again, in the order of their views in the scratch folder.
    sealable: Vec<PathBuf>,
    new_kept: Vec<NewKept>,
    kept: Kept,
    /// The trial must run again, in an overlay that has a copy of this foreign file or folder.
    pub missing_copy: Option<PathBuf>,
    /// The trial is ended, with this message, if the store's free space falls below `least_free_bytes`.
    no_room_message: String,
    least_free_bytes: u64,
}

impl Overlay {
    /// Returns the overlay, and the steps by which a command enters it.
    pub fn prepare(support: &OverlaySupport, kept: &Kept, edited: &[EditedCopy]) -> io::Result<(Self, Vec<Step>)> {
        let explain = |error: io::Error| io::Error::other(support.no_room(&format!("cannot be written ({error})")));
        let scratch = Scratch::for_overlay(&support.store).map_err(explain)?;
        let Layout { steps, layers, sealable, mounted_kept, .. } =
            Layout::build(support, &scratch.0, kept, edited).map_err(explain)?;
        let is_mounted = |path: &&PathBuf| mounted_kept.iter().any(|mounted| path.starts_with(mounted));
        let new = |path: &PathBuf| Some(NewKept::new(path.clone(), in_upper(&layers, path)?));
        let new_kept = kept.paths().filter(|path| !is_mounted(path)).filter_map(new).collect();

        let mut least_free_bytes = LEAST_FREE_BYTES;
        let mut no_room_message = support.no_room("is full");
        if support.store_is_in_memory
            && let Ok(Some(host)) = Hardware::cpu().info()
        {
            // Files in memory count against the job's limit, and the kernel would kill the script for them.
            let allowed_bytes = host.free_bytes / 4;
            let free_when_used_up = free_bytes(&scratch.0)?.saturating_sub(allowed_bytes);
            if free_when_used_up > least_free_bytes {
                least_free_bytes = free_when_used_up;
                no_room_message = support.no_room(&format!("is in memory and may take {}", show(allowed_bytes)));
            }
        }
        let overlay = Self {
            namespaces: None,
            scratch,
            has_user_namespace: support.needs_user_namespace,
            layers,
            sealable,
            new_kept,
            kept: kept.clone(),
            missing_copy: None,
            no_room_message,
            least_free_bytes,
        };
        Ok((overlay, steps))
    }

    /// A file that exists only in a trial's view.
    pub fn marker(&self) -> PathBuf {
        self.scratch.0.join(layout::MARKER)
    }

    /// Whether this path of the worker's is one of those that hold the trial's writes.
    pub fn stores(&self, path: &Path) -> bool {
        path.starts_with(&self.scratch.0)
    }

    /// An error is the reason for which the trial cannot go on.
    pub fn check(&self) -> Result<(), String> {
        if let Some(path) = &self.missing_copy {
            return Err(format!("the overlay cannot copy {}, which has another owner or group", path.display()));
        }
        let is_full = free_bytes(&self.scratch.0).is_ok_and(|free| free < self.least_free_bytes);
        if is_full { Err(self.no_room_message.clone()) } else { Ok(()) }
    }

    /// Makes the copies that the kernel would not make for this change.
    pub fn before_change(&mut self, change: &Change) -> io::Result<()> {
        if !self.has_user_namespace {
            return Ok(());
        }
        let content = match change.effect {
            Effect::Create | Effect::Remove => None,
            Effect::Write { emptied: true, .. } => Some(Content::Dropped),
            // The kernel renames no folder that was there before.
            Effect::Rename { .. } if change.location.status.is_dir() => return Ok(()),
            _ => Some(Content::Copied),
        };
        change.destination.iter().try_for_each(|destination| self.copy_foreign(destination, Effect::Create, None))?;
        self.copy_foreign(&change.location, change.effect, content)
    }

    /// Without a `content`, only the location's folder changes.
    fn copy_foreign(&mut self, location: &Location, effect: Effect, content: Option<Content>) -> io::Result<()> {
        let Some(in_view) = self.in_view(&location.path).filter(|path| location.is_at(path)) else { return Ok(()) };
        let content = content.filter(|_| location.exists);
        let is_permitted = match (effect, content) {
            (Effect::Write { .. }, Some(_)) => is_writable(&in_view),
            (Effect::SetAttributes { .. }, _) => location.status.uid() == folders::user_id() || is_writable(&in_view),
            _ => in_view.parent().is_some_and(is_writable),
        };
        if !is_permitted || !location.is_in_overlay() {
            return Ok(());
        }

        let is_foreign = |path: &&Path| path.symlink_metadata().is_ok_and(|file| foreign::is_foreign(&file));
        let is_uncopied = |path: &&Path| in_upper(&self.layers, path).is_some_and(|upper| !exists(&upper));
        let is_irreplaceable = content.is_some() && (location.status.is_dir() || location.is_descriptor);
        let on_the_way = location.path.ancestors().skip(usize::from(!is_irreplaceable));
        if let Some(path) = on_the_way.take_while(is_uncopied).find(is_foreign) {
            self.missing_copy.get_or_insert(path.into());
            return Err(Errno::OVERFLOW.into());
        }
        match content {
            Some(content) if foreign::is_foreign(&location.status) && is_uncopied(&&*location.path) => {
                foreign::replace_by_copy(&in_view, content)
            }
            _ => Ok(()),
        }
    }

    /// The path by which the worker sees what the trial sees.
    fn in_view(&self, path: &Path) -> Option<PathBuf> {
        let root = format!("/proc/self/fd/{}", self.namespaces.as_ref()?.root.as_raw_fd());
        moved(path, Path::new("/"), Path::new(&root))
    }

    /// From now on the overlay takes the writes to the caches and to the paths of `--keep` too.
    pub fn cover_kept_paths(&mut self, open_files: &LazyCell<TrialOpenFiles>) {
        let Some(Namespaces { user, mount, root }) = &self.namespaces else { return };
        let actions = self.has_user_namespace.then(|| Action::JoinNamespace(user.clone())).into_iter().chain([
            Action::JoinNamespace(mount.clone()),
            Action::EnterRoot(root.clone()),
            Action::ChangeFolder(c_path(&self.scratch.0)),
        ]);
        let mut steps: Vec<_> = actions.map(|action| Step::required(action, "enter the trial's view")).collect();
        for (index, path) in self.sealable.iter().enumerate() {
            let view = PathBuf::from(index.to_string());
            let mount = self.in_view(&self.scratch.0.join(&view)).and_then(|view| rustix::fs::statvfs(view).ok());
            // A file system that takes no overlay has a read-only view.
            if mount.is_some_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::RDONLY)) {
                steps
                    .push(Step { action: Action::Bind { source: c_path(&view), target: c_path(path) }, purpose: None });
            }
        }
        // What is not covered is still journaled, and rolled back.
        let _ = steps::run_in_child(&steps);

        for (index, new) in
            self.new_kept.iter_mut().enumerate().filter(|(_, new)| !self.kept.is_never_sealed(&new.path))
        {
            new.seal(self.scratch.0.join(format!("sealed-{index}")), open_files, &self.kept);
        }
    }

    /// Returns the kept files that were dropped because they were unfinished at the seal.
    pub fn end(mut self, warnings: &mut Vec<String>) -> Vec<PathBuf> {
        self.namespaces = None;
        let mut unfinished = Vec::new();
        for new in self.new_kept.drain(..).filter(|_| self.missing_copy.is_none()) {
            let path = new.path.display().to_string();
            match new.move_out(&self.kept) {
                Ok(files) => unfinished.extend(files),
                Err(error) => warnings.push(format!("cannot keep what a trial wrote to {path}: {error}")),
            }
        }
        unfinished
    }
}

/// Where the overlay stores what is written to `path`.
fn in_upper(layers: &[Layer], path: &Path) -> Option<PathBuf> {
    layers.iter().rev().find_map(|layer| moved(path, &layer.lower, &layer.upper))
}
