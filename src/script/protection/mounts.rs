//! The machine's mounts, as /proc/self/mountinfo lists them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

#[derive(Debug, PartialEq)]
pub(super) struct Mount {
    pub point: PathBuf,
    /// The file system's number, and the path within it that shows at the mount point.
    device: Vec<u8>,
    root: PathBuf,
    pub file_system: String,
    /// The options of the mount itself, such as `rw` and `nosuid`.
    pub options: Vec<String>,
}

impl Mount {
    pub fn has_option(&self, option: &str) -> bool {
        self.options.iter().any(|other| other == option)
    }

    /// Whether it holds devices, shared memory, sockets or the kernel's own files. A trial must reach the real ones.
    pub fn is_system(&self) -> bool {
        let is_runtime_state = self.point.starts_with("/run") && self.is_in_memory();
        is_runtime_state || ["/dev", "/proc", "/sys"].iter().any(|folder| self.point.starts_with(folder))
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(self.file_system.as_str(), "tmpfs" | "ramfs")
    }
}

/// One mount for each mount point, parents first. Of several at one point it has the last, which hides the others.
pub(super) struct Mounts(BTreeMap<PathBuf, Mount>);

impl Mounts {
    pub fn read() -> io::Result<Self> {
        Self::of_process(std::process::id())
    }

    pub fn of_process(pid: u32) -> io::Result<Self> {
        Ok(Self::parse(&fs::read(format!("/proc/{pid}/mountinfo"))?))
    }

    fn parse(table: &[u8]) -> Self {
        let mounts = table.split(|&byte| byte == b'\n').filter_map(parse_line);
        Self(mounts.map(|mount| (mount.point.clone(), mount)).collect())
    }

    /// The writable mounts that may hold the user's files.
    pub fn writable(&self) -> impl Iterator<Item = &Mount> {
        let writable = self.0.values().filter(|mount| mount.has_option("rw") && !mount.is_system());
        // An automounter's folder holds no files, and touching it could mount something.
        writable.filter(|mount| mount.file_system != "autofs")
    }

    pub fn is_mount_point(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    pub fn holding(&self, path: &Path) -> Option<&Mount> {
        path.ancestors().find_map(|ancestor| self.0.get(ancestor))
    }

    /// The paths at which these mounts may show what another process's `mount` shows at `path`.
    pub fn other_paths<'a>(&'a self, mount: &'a Mount, path: &Path) -> impl Iterator<Item = PathBuf> + use<'a> {
        let mut in_file_system = mount.root.clone();
        in_file_system.extend(path.strip_prefix(&mount.point).into_iter().flatten());
        self.0.values().filter(|other| other.device == mount.device).filter_map(move |other| {
            Some(other.point.iter().chain(in_file_system.strip_prefix(&other.root).ok()?).collect())
        })
    }

    /// The mount points inside `folder`, at any depth.
    pub fn under<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.0.keys().map(PathBuf::as_path).filter(move |point| *point != folder && point.starts_with(folder))
    }
}

/// A line reads `ID PARENT DEVICE ROOT POINT OPTIONS [TAGS...] - TYPE SOURCE OPTIONS`.
fn parse_line(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|&byte| byte == b' ').skip(2);
    let (device, root, point) = (fields.next()?.into(), unescape(fields.next()?), unescape(fields.next()?));
    let options = String::from_utf8_lossy(fields.next()?).split(',').map(String::from).collect();
    let file_system = fields.skip_while(|field| *field != b"-").nth(1)?;
    Some(Mount { point, device, root, options, file_system: String::from_utf8_lossy(file_system).into() })
}

/// The kernel writes a space, a tab, a line break or a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_gives_the_visible_mount_of_each_path() {
        let mounts = Mounts::parse(
            b"1 0 8:1 / / rw,relatime shared:1 master:2 - ext4 /dev/sda1 rw\n\
              2 1 0:5 / /home rw - autofs auto.home rw\n\
              3 2 0:6 / /home ro,nosuid - nfs4 server:/home rw\n\
              4 1 0:7 / /run rw - tmpfs tmpfs rw\n\
              5 4 8:2 / /run/media/my\\040disk rw - ext4 /dev/sdb1 rw\n",
        );
        let holding = |path: &str| mounts.holding(Path::new(path)).unwrap();
        assert_eq!(holding("/homework").file_system, "ext4");
        assert_eq!(holding("/home/ada").file_system, "nfs4");
        assert!(holding("/home/ada").has_option("ro"));
        assert!(holding("/run/lock").is_system());
        assert!(!holding("/run/media/my disk/runs").is_system());
        assert_eq!(mounts.under(Path::new("/run")).collect::<Vec<_>>(), [Path::new("/run/media/my disk")]);
    }
}
