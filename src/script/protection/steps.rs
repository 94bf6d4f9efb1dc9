//! The system calls that put a command under its protection.
//!
//! They run in the child between fork and exec, where nothing may allocate, so each is prepared beforehand.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use libc::{MS_BIND, MS_MOVE, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_PRIVATE, MS_RDONLY, MS_REC, MS_REMOUNT};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use super::listener::Filter;
use crate::host::threads;

/// The child can report only one number, so the failed step's number is sent above the bits of the error code.
const ERROR_CODE_BITS: u32 = 12;

pub(super) enum Action {
    /// Enters a new mount namespace. For an ordinary user that takes a new user namespace too.
    Unshare {
        with_user_namespace: bool,
    },
    JoinNamespace(Arc<File>),
    /// Makes this folder the root.
    EnterRoot(Arc<File>),
    /// Enters a new network namespace, which has only the loopback device.
    LeaveNetwork,
    InstallFilter(Filter),
    MakeMountsPrivate,
    Write {
        path: CString,
        text: String,
    },
    /// Shows `source`, with the mounts inside it, at `target`.
    Bind {
        source: CString,
        target: CString,
    },
    /// A user namespace may not drop these three restrictions from a mount, so they must be named again.
    MakeReadOnly {
        target: CString,
        nosuid: bool,
        nodev: bool,
        noexec: bool,
    },
    Overlay {
        target: CString,
        options: CString,
    },
    ChangeFolder(CString),
    /// Makes the current folder, which is a mount point, the root.
    SwitchRoot,
    /// For the probe: makes this folder and removes it again.
    TryNewFolder(CString),
    /// For the probe: makes a call that the listener must let proceed.
    TryWatchedCall,
}

pub(super) struct Step {
    pub action: Action,
    /// What the step does, in words that follow "cannot". A step without them is optional, and may fail.
    pub purpose: Option<String>,
}

impl Step {
    pub fn required(action: Action, purpose: impl Into<String>) -> Self {
        Self { action, purpose: Some(purpose.into()) }
    }
}

pub(super) fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).expect("a path that the kernel has accepted holds no zero byte")
}

/// Makes the child take the steps before it starts its program.
pub(super) fn run_before(command: &mut Command, steps: Arc<[Step]>) {
    // SAFETY: the closure only makes system calls with arguments that were prepared before the fork.
    unsafe { command.pre_exec(move || take(&steps).map_err(io::Error::from_raw_os_error)) };
}

/// Takes the steps in a child process that does nothing else.
///
/// `Command` would not do: it must collect its own child, and the worker collects all of them while a trial runs.
pub(super) fn run_in_child(steps: &[Step]) -> io::Result<()> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the child only makes system calls with arguments that were prepared before the fork.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let _ = rustix::io::write(&writer, &take(steps).err().unwrap_or_default().to_ne_bytes());
        // SAFETY: `_exit` runs no code of this process.
        unsafe { libc::_exit(0) }
    }
    if pid < 0 {
        return Err(threads::name_the_limit(io::Error::last_os_error()));
    }
    drop(writer);
    let mut number = [0; size_of::<i32>()];
    let answered = reader.read_exact(&mut number);
    // SAFETY: `waitpid` accepts a null pointer.
    unsafe { libc::waitpid(pid, std::ptr::null_mut(), 0) };
    answered.map_err(|_| io::Error::other("the system kills a process that tries it"))?;
    match i32::from_ne_bytes(number) {
        0 => Ok(()),
        number => Err(explain(steps, io::Error::from_raw_os_error(number))),
    }
}

fn take(steps: &[Step]) -> Result<(), i32> {
    for (index, step) in steps.iter().enumerate() {
        if let (Err(error), Some(_)) = (carry_out(&step.action), &step.purpose) {
            return Err((index as i32 + 1) << ERROR_CODE_BITS | error.raw_os_error().unwrap_or(libc::EINVAL));
        }
    }
    Ok(())
}

/// Turns the error of a spawn into one that names the step that failed, if one did.
pub(super) fn explain(steps: &[Step], error: io::Error) -> io::Error {
    let number = error.raw_os_error().unwrap_or_default();
    let index = ((number >> ERROR_CODE_BITS) as usize).checked_sub(1);
    let Some(purpose) = index.and_then(|index| steps.get(index)?.purpose.as_ref()) else { return error };
    let cause = io::Error::from_raw_os_error(number & ((1 << ERROR_CODE_BITS) - 1));
    io::Error::other(format!("cannot {purpose}: {cause}"))
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn carry_out(action: &Action) -> io::Result<()> {
    let mount = |source: &CStr, target: &CStr, file_system: &CStr, flags, options: &CStr| {
        let options = options.as_ptr().cast();
        // SAFETY: every pointer is to a string that ends in a zero byte.
        check(unsafe { libc::mount(source.as_ptr(), target.as_ptr(), file_system.as_ptr(), flags, options) })
    };
    let open_for_writing = |path: &CStr| rustix::fs::open(path, OFlags::WRONLY, Mode::empty());

    match action {
        Action::Unshare { with_user_namespace } => {
            let user_flag = if *with_user_namespace { libc::CLONE_NEWUSER } else { 0 };
            // SAFETY: `unshare` takes no pointer.
            check(unsafe { libc::unshare(libc::CLONE_NEWNS | user_flag) })
        }
        // SAFETY: `setns` takes no pointer.
        Action::JoinNamespace(namespace) => check(unsafe { libc::setns(namespace.as_raw_fd(), 0) }),
        Action::EnterRoot(root) => Ok(rustix::process::fchdir(root).and_then(|()| rustix::process::chroot(c"."))?),
        Action::LeaveNetwork => leave_network(),
        Action::InstallFilter(filter) => filter.install(),
        Action::MakeMountsPrivate => mount(c"", c"/", c"", MS_REC | MS_PRIVATE, c""),
        Action::Write { path, text } => Ok(rustix::io::write(open_for_writing(path)?, text.as_bytes()).map(drop)?),
        Action::Bind { source, target } => mount(source, target, c"", MS_BIND | MS_REC, c""),
        Action::MakeReadOnly { target, nosuid, nodev, noexec } => {
            let restrictions = [(*nosuid, MS_NOSUID), (*nodev, MS_NODEV), (*noexec, MS_NOEXEC)];
            let restrictions = restrictions.iter().filter(|(is_set, _)| *is_set).fold(0, |all, (_, flag)| all | flag);
            let result = mount(c"", target, c"", MS_REMOUNT | MS_BIND | MS_RDONLY | restrictions, c"");
            match result.as_ref().map_err(io::Error::raw_os_error) {
                // The mount is hidden by another, closed to this user, or dead, so the script cannot reach it either.
                Err(Some(libc::ENOENT | libc::ENOTDIR | libc::EACCES | libc::ESTALE | libc::ENOTCONN)) => Ok(()),
                // This says that the path is no mount point, which for a hidden mount is true.
                Err(Some(libc::EINVAL)) => Ok(()),
                _ => result,
            }
        }
        Action::Overlay { target, options } => mount(c"overlay", target, c"overlay", 0, options),
        Action::ChangeFolder(path) => Ok(rustix::process::chdir(path.as_c_str())?),
        Action::SwitchRoot => {
            // After a bare `chroot` the kernel would deny the script a user namespace of its own.
            mount(c".", c"/", c"", MS_MOVE, c"")?;
            Ok(rustix::process::chroot(c".")?)
        }
        Action::TryNewFolder(path) => {
            rustix::fs::mkdir(path.as_c_str(), Mode::RWXU)?;
            Ok(rustix::fs::rmdir(path.as_c_str())?)
        }
        Action::TryWatchedCall => match rustix::fs::mkdir(c"/", Mode::empty()) {
            Err(Errno::EXIST) => Ok(()),
            other => Ok(other?),
        },
    }
}

fn leave_network() -> io::Result<()> {
    // SAFETY: `unshare` takes no pointer.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: zero is a valid `ifreq`.
    let mut loopback: libc::ifreq = unsafe { std::mem::zeroed() };
    loopback.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    loopback.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: the pointer is to the type that this request takes.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &loopback) })
}
