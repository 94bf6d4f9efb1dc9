//! Lays out a trial's view of the file system, as folders on disk and as the steps that mount them.
//!
//! 1. The whole tree of mounts is copied to a new root, and each copy is made read-only. So whatever the later steps
//!    miss cannot be changed. Only the system's mounts, such as /dev and /proc, stay as they are.
//! 2. Each writable mount gets an overlay. In a user namespace the kernel rejects a lower folder that has mounts inside
//!    it, so such a folder is split: each of its subfolders gets an overlay, or is split in turn.
//! 3. The files that lie directly in a split folder are under no overlay. If the script is likely to write there, the
//!    folder is replaced by a stand-in that has the same entries.
//! 4. The kept paths and the sockets that are in use are mounted on top, as they really are. The covered view of each
//!    kept path is set aside first, so that the seal can mount it again.

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::foreign::{copy_as_own, imitate_permissions, is_foreign};
use super::store::free_bytes;
use super::{OverlaySupport, Reach};
use crate::script::protection::edits::EditedCopy;
use crate::script::protection::folders::{self, Content, is_folder, is_writable};
use crate::script::protection::kept::Kept;
use crate::script::protection::mounts::Mounts;
use crate::script::protection::steps::{Action, Step, c_path};

/// The trial sees this folder in place of the scratch folder. It holds the marker and the views that were set aside.
const SHOWN: &str = "shown";
pub(super) const MARKER: &str = "under-overlay";

/// How much of a split folder's files is copied into its stand-in. The other files are read-only there.
const STAND_IN_BYTES: u64 = 32 << 20;

/// A folder of the user's, and the folder of sweep's that takes a trial's writes to it.
pub(super) struct Layer {
    pub lower: PathBuf,
    pub upper: PathBuf,
}

pub(super) struct Layout<'a> {
    support: &'a OverlaySupport,
    mounts: Mounts,
    /// The folder that holds the layers and the new root. The steps run in it.
    scratch: &'a Path,
    pub steps: Vec<Step>,
    /// A folder comes before the folders inside it.
    pub layers: Vec<Layer>,
    pub mounted_kept: Vec<PathBuf>,
    /// The kept paths whose covered views were set aside, each under its index here.
    pub sealable: Vec<PathBuf>,
}

impl<'a> Layout<'a> {
    pub fn build(
        support: &'a OverlaySupport,
        scratch: &'a Path,
        kept: &Kept,
        edited: &[EditedCopy],
    ) -> io::Result<Self> {
        let mut layout = Self {
            support,
            mounts: Mounts::read()?,
            scratch,
            steps: Vec::new(),
            layers: Vec::new(),
            mounted_kept: Vec::new(),
            sealable: Vec::new(),
        };
        layout.enter_namespaces();
        layout.copy_mounts_read_only()?;
        for folder in layout.folders_to_cover() {
            layout.cover(&folder)?;
        }
        layout.let_through(kept, edited)?;

        let working_folder = &support.working_folder;
        layout.require(Action::ChangeFolder(c"root".into()), "enter the new root".into());
        layout.require(Action::SwitchRoot, "switch to the new root".into());
        layout.require(Action::ChangeFolder(c_path(working_folder)), format!("enter {}", working_folder.display()));
        Ok(layout)
    }

    pub fn require(&mut self, action: Action, purpose: String) {
        self.steps.push(Step { action, purpose: Some(purpose) });
    }

    fn attempt(&mut self, action: Action) {
        self.steps.push(Step { action, purpose: None });
    }

    fn enter_namespaces(&mut self) {
        let with_user_namespace = self.support.needs_user_namespace;
        let kind = if with_user_namespace { "user" } else { "mount" };
        self.require(Action::Unshare { with_user_namespace }, format!("make a {kind} namespace"));
        if with_user_namespace {
            // Each id is mapped to itself, so that the script does not seem to be root.
            let map_to_itself = |id: u32| format!("{id} {id} 1");
            for (path, text) in [
                (c"/proc/self/setgroups", "deny".into()),
                (c"/proc/self/uid_map", map_to_itself(folders::user_id())),
                (c"/proc/self/gid_map", map_to_itself(folders::group_id())),
            ] {
                self.require(Action::Write { path: path.into(), text }, "map the user's id in a user namespace".into());
            }
        }
        if self.support.reach == (Reach::Unwatched { has_network: false }) {
            self.require(Action::LeaveNetwork, "make a network namespace".into());
        }
        self.require(Action::MakeMountsPrivate, "change mounts in a namespace".into());
        self.require(Action::ChangeFolder(c_path(self.scratch)), format!("enter {}", self.scratch.display()));
    }

    fn copy_mounts_read_only(&mut self) -> io::Result<()> {
        fs::create_dir(self.scratch.join("root"))?;
        self.require(Action::Bind { source: c"/".into(), target: c"root".into() }, "copy the tree of mounts".into());

        // In a chroot the root is no mount point, so the table lacks it, but its copy is one.
        let mut targets = vec![(Path::new("/"), self.mounts.holding(Path::new("/")))];
        targets.extend(self.mounts.writable().map(|mount| (mount.point.as_path(), Some(mount))));
        for (point, mount) in targets {
            let [nosuid, nodev, noexec] =
                ["nosuid", "nodev", "noexec"].map(|option| mount.is_some_and(|mount| mount.has_option(option)));
            let action = Action::MakeReadOnly { target: in_new_root(point), nosuid, nodev, noexec };
            self.steps.push(Step { action, purpose: Some(format!("make {} read-only", point.display())) });
        }
        Ok(())
    }

    fn folders_to_cover(&self) -> BTreeSet<PathBuf> {
        let mut folders: BTreeSet<_> = self.mounts.writable().map(|mount| mount.point.clone()).collect();

        // A project may lie in a system mount such as /dev/shm.
        let working_folder = &self.support.working_folder;
        let is_in_system_mount = self.mounts.holding(working_folder).is_some_and(|mount| mount.is_system());
        if is_in_system_mount && !self.mounts.is_mount_point(working_folder) {
            folders.insert(working_folder.clone());
        }
        if self.support.reach != Reach::Watched {
            folders.insert("/dev/shm".into());
        }
        folders
    }

    fn cover(&mut self, folder: &Path) -> io::Result<()> {
        if !is_folder(folder) || !folders::can(Access::EXEC_OK, folder) {
            return Ok(());
        }
        if self.mounts.under(folder).next().is_none() {
            return self.add_overlay(folder);
        }

        let mut entries: BTreeSet<_> = folders::children(folder).collect();
        let likely = &self.support.places.likely;
        if likely.contains(folder) && folders::can(Access::READ_OK, folder) {
            self.add_stand_in(folder, &entries)?;
        }
        // A folder that cannot be listed may still lead to the user's own.
        let child_towards = |place: &PathBuf| Some(folder.join(place.strip_prefix(folder).ok()?.iter().next()?));
        entries.extend(likely.iter().filter_map(child_towards));
        for entry in entries {
            if !self.mounts.is_mount_point(&entry) {
                self.cover(&entry)?;
            }
        }
        Ok(())
    }

    /// Makes the folder for a new layer, and returns its path from the scratch folder.
    fn add_layer(&mut self, lower: &Path) -> io::Result<PathBuf> {
        let name = PathBuf::from(self.layers.len().to_string());
        let upper = self.scratch.join(&name).join("upper");
        fs::create_dir_all(&upper)?;
        self.layers.push(Layer { lower: lower.into(), upper });
        Ok(name)
    }

    fn add_overlay(&mut self, folder: &Path) -> io::Result<()> {
        let name = self.add_layer(folder)?;
        let layer_folder = self.scratch.join(&name);
        fs::create_dir(layer_folder.join("work"))?;
        // The options name the user's folder through a link, since its path may hold commas and colons.
        symlink(folder, layer_folder.join("lower"))?;
        self.make_upper_folders(folder, &layer_folder.join("upper"))?;

        // Without `volatile`, the end of each overlay would flush the whole file system that holds its upper folder.
        let name = name.display();
        let options = format!("lowerdir={name}/lower,upperdir={name}/upper,workdir={name}/work,userxattr,volatile");
        let action = Action::Overlay { target: in_new_root(folder), options: c_path(options.as_ref()) };
        if self.support.places.essential.iter().any(|place| place.starts_with(folder)) {
            self.require(
                action,
                format!("mount an overlay on {} from {}", folder.display(), self.support.store.display()),
            );
        } else {
            self.attempt(action);
        }
        Ok(())
    }

    /// Before a write, the kernel copies every folder on the way to it, and it rejects those of a foreign owner, such
    /// as /scratch/users on the way to /scratch/users/ada. It need not copy a folder that is already there.
    fn make_upper_folders(&self, lower: &Path, upper: &Path) -> io::Result<()> {
        let is_foreign = |folder: &Path| folder.metadata().is_ok_and(|metadata| is_foreign(&metadata));
        let mut needed = BTreeSet::from([lower]);
        for place in self.support.places.likely.iter().chain(&self.support.foreign_paths) {
            let on_the_way = place.ancestors().take_while(|folder| folder.starts_with(lower));
            needed.extend(on_the_way.skip_while(|folder| !(self.support.needs_user_namespace && is_foreign(folder))));
        }
        let in_upper = |folder: &Path| upper.join(folder.strip_prefix(lower).unwrap_or(folder));
        for path in &needed {
            if is_folder(path) {
                fs::create_dir_all(in_upper(path))?;
            } else {
                copy_as_own(path, &in_upper(path), Content::Copied)?;
            }
        }
        needed.iter().rev().try_for_each(|folder| imitate_permissions(folder, &in_upper(folder)))
    }

    fn add_stand_in(&mut self, folder: &Path, entries: &BTreeSet<PathBuf>) -> io::Result<()> {
        let stand_in = self.add_layer(folder)?.join("upper");
        // Most of a small store must stay free for the script.
        let mut bytes_left = STAND_IN_BYTES.min(free_bytes(self.scratch)? / 16);
        for entry in entries {
            let (Ok(metadata), Some(name)) = (entry.symlink_metadata(), entry.file_name()) else { continue };
            let target = self.scratch.join(&stand_in).join(name);
            let is_worth_copying = metadata.is_file() && metadata.len() <= bytes_left && is_writable(entry);
            if (metadata.is_symlink() || is_worth_copying) && copy_as_own(entry, &target, Content::Copied).is_ok() {
                bytes_left = bytes_left.saturating_sub(metadata.len());
                continue;
            }
            // Anything else is mounted on an empty entry of its name. The source is the read-only copy.
            make_mount_point(&target, metadata.is_dir())?;
            self.attempt(Action::Bind { source: in_new_root(entry), target: c_path(&stand_in.join(name)) });
        }
        imitate_permissions(folder, &self.scratch.join(&stand_in))?;
        let action = Action::Bind { source: c_path(&stand_in), target: in_new_root(folder) };
        self.require(action, format!("mount a stand-in for {}", folder.display()));
        Ok(())
    }

    fn let_through(&mut self, kept: &Kept, edited: &[EditedCopy]) -> io::Result<()> {
        fs::create_dir(self.scratch.join(SHOWN))?;
        File::create(self.scratch.join(SHOWN).join(MARKER))?;
        self.mounted_kept = kept.paths().filter(|path| path.exists()).cloned().collect();

        // These stay on top of a kept folder that holds them, before the seal and after it.
        let bind_real = |path: &Path| Action::Bind { source: c_path(path), target: in_new_root(path) };
        let let_writes_through =
            |path: &Path| Step::required(bind_real(path), format!("let writes to {} through", path.display()));
        let always: Vec<_> = self.mounted_kept.iter().filter(|path| kept.always.contains(path)).cloned().collect();
        // Through an overlay, a socket rejects every connection.
        let sockets = if self.support.reach == (Reach::Unwatched { has_network: false }) {
            BTreeSet::new()
        } else {
            bound_sockets()
        };
        let exceptions_in = |folder: &Path| {
            let always = always.iter().filter(|path| path.starts_with(folder)).map(|path| let_writes_through(path));
            let edited = edited.iter().filter(|file| file.original.starts_with(folder)).map(|file| {
                let action = Action::Bind { source: c_path(&file.copy), target: in_new_root(&file.original) };
                Step::required(action, format!("mount the edited copy of {}", file.original.display()))
            });
            always.chain(edited).collect::<Vec<_>>()
        };
        self.steps.extend(sockets.iter().map(|socket| Step { action: bind_real(socket), purpose: None }));
        self.steps.extend(exceptions_in(Path::new("/")));
        for path in self.mounted_kept.iter().filter(|path| kept.until_seal.contains(path)) {
            // Downloads must still get through after the seal, so around them the journal alone drops the rest.
            if !kept.hubs.iter().any(|hub| hub.starts_with(path)) {
                let view = Path::new(SHOWN).join(self.sealable.len().to_string());
                make_mount_point(&self.scratch.join(&view), path.is_dir())?;
                let set_aside = Action::Bind { source: in_new_root(path), target: c_path(&view) };
                self.steps.push(Step::required(set_aside, format!("set aside the view of {}", path.display())));
                self.sealable.push(path.clone());
            }
            self.steps.push(let_writes_through(path));
            self.steps.extend(exceptions_in(path));
        }
        // An overlay gives an error for its own upper folder, which would trip a script that walks /tmp.
        let hide = Action::Bind { source: c_path(SHOWN.as_ref()), target: in_new_root(self.scratch) };
        self.require(hide, format!("hide {}", self.scratch.display()));
        Ok(())
    }
}

fn make_mount_point(path: &Path, is_for_folder: bool) -> io::Result<()> {
    if is_for_folder { fs::create_dir(path) } else { File::create(path).map(drop) }
}

/// Where an absolute path lies before the switch to the new root, seen from the scratch folder.
fn in_new_root(path: &Path) -> CString {
    c_path(&Path::new("root").join(path.strip_prefix("/").unwrap_or(path)))
}

/// The paths of the Unix sockets that are in use, such as those of NVIDIA's MPS and of the name service.
fn bound_sockets() -> BTreeSet<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    // The path is a line's last column, and no other holds a slash.
    let path_in = |line: &[u8]| {
        let start = line.windows(2).position(|pair| pair == b" /")? + 1;
        Path::new(OsStr::from_bytes(&line[start..])).canonicalize().ok()
    };
    let is_socket = |path: &PathBuf| path.metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
    table.split(|&byte| byte == b'\n').filter_map(path_in).filter(is_socket).collect()
}
