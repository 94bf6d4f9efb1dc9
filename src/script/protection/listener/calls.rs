//! The system calls by which a process can harm something outside itself, and what each is about to do.

use std::{fs, io};

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, c_int, c_long};

use super::address::{self, Address};
use super::caller::Caller;
use super::location::{LastLink, Location};
use crate::script::protection::folders;

/// An `open` with none of these flags only reads.
pub(super) const WRITE_FLAGS: c_int = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;
/// These reach files without a path that the listener could see. Programs do without them, as on an older kernel.
pub(super) const UNAVAILABLE: [c_long; 2] = [libc::SYS_io_uring_setup, libc::SYS_open_by_handle_at];
/// hook/sweep_hook/guard/listener.py makes a request by trying to make a folder in here.
const REQUEST_FOLDER: &[u8] = b"/proc/sweep/";

/// An access control list that names nobody has a header of 4 bytes, and at most four entries of 8.
const PLAIN_ACL_BYTES: u64 = 4 + 4 * 8;

// The libc crate lacks these. Calls this new have one number on every machine.
const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;

pub(in crate::script::protection) enum Call {
    /// It changes nothing, or is bound to fail.
    Harmless,
    Change(Box<Change>),
    /// The socket gets an address, or with `None` begins to listen on the one that it has.
    Serve {
        socket: c_int,
        address: Option<Address>,
    },
    Connect {
        socket: c_int,
        address: Address,
    },
    SendTo {
        socket: c_int,
        addresses: Vec<Address>,
    },
    /// `target` is a process, or a process group as `kill` takes it.
    Signal {
        target: c_int,
    },
    /// The hook asks the listener for something.
    Request(String),
}

pub(in crate::script::protection) struct Change {
    pub effect: Effect,
    pub location: Location,
    /// The new name that a rename or a link gives to what is at `location`.
    pub destination: Option<Location>,
}

impl Change {
    pub fn locations(&self) -> impl Iterator<Item = &Location> {
        [&self.location].into_iter().chain(&self.destination)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::script::protection) enum Effect {
    /// A folder, a symbolic link or an empty file appears where nothing is.
    Create,
    /// A regular file's content changes. If the file is `opened`, it need not exist yet.
    Write {
        opened: bool,
        emptied: bool,
    },
    /// The mode, the owner, the dates or an extended attribute. It `shares` the file if it gives it to another group
    /// than the user's own, or names anyone in its access control list.
    SetAttributes {
        shares: bool,
    },
    Remove,
    /// Unless it `replaces` what is at the destination, the two change places or the call fails.
    Rename {
        replaces: bool,
    },
    Link,
}

/// Which uses of a call the filter stops. Each number is the index of an argument.
#[derive(Clone, Copy)]
pub(super) enum When {
    Always,
    FlagsWrite(usize),
    NotNull(usize),
    NoHandover(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Watched {
    pub number: c_long,
    pub when: When,
    /// The error is one that the kernel would give for the same arguments.
    pub decode: fn(&Caller) -> io::Result<Call>,
}

const fn always(number: c_long, decode: fn(&Caller) -> io::Result<Call>) -> Watched {
    Watched { number, when: When::Always, decode }
}

const fn only(when: When, number: c_long, decode: fn(&Caller) -> io::Result<Call>) -> Watched {
    Watched { number, when, decode }
}

pub(super) fn watched() -> impl Iterator<Item = Watched> {
    CALLS.iter().chain(OLDER_CALLS).copied()
}

const CALLS: &[Watched] = &[
    only(When::FlagsWrite(2), libc::SYS_openat, |caller| open(at(caller, 0), caller.int(2))),
    always(libc::SYS_openat2, |caller| open(at(caller, 0), c_int::from_ne_bytes(caller.read(caller.args[2])?))),
    always(libc::SYS_truncate, |caller| write(plain(caller, 0).locate(LastLink::Follow)?, false, caller.args[1] == 0)),
    always(libc::SYS_mkdirat, |caller| create(at(caller, 0))),
    always(libc::SYS_mknodat, |caller| create(at(caller, 0))),
    always(libc::SYS_symlinkat, |caller| create(at(caller, 1))),
    always(libc::SYS_unlinkat, |caller| remove(at(caller, 0), caller.int(2))),
    always(libc::SYS_renameat, |caller| rename(at(caller, 0), at(caller, 2), 0)),
    always(libc::SYS_renameat2, |caller| rename(at(caller, 0), at(caller, 2), caller.int(4))),
    always(libc::SYS_linkat, |caller| link(at(caller, 0), at(caller, 2), caller.int(4))),
    always(libc::SYS_fchmodat, |caller| set_attributes(at(caller, 0), 0)),
    always(SYS_FCHMODAT2, |caller| set_attributes(at(caller, 0), caller.int(3))),
    always(libc::SYS_fchownat, |caller| set_owner(at(caller, 0), caller.int(4), 2)),
    always(libc::SYS_utimensat, |caller| set_attributes(at(caller, 0), caller.int(3))),
    always(SYS_SETXATTRAT, |caller| set_attributes(at(caller, 0), caller.int(2))),
    always(SYS_REMOVEXATTRAT, |caller| set_attributes(at(caller, 0), caller.int(2))),
    always(libc::SYS_setxattr, |caller| set_extended(plain(caller, 0), 0)),
    always(libc::SYS_removexattr, |caller| set_attributes(plain(caller, 0), 0)),
    always(libc::SYS_lsetxattr, |caller| set_extended(plain(caller, 0), AT_SYMLINK_NOFOLLOW)),
    always(libc::SYS_lremovexattr, |caller| set_attributes(plain(caller, 0), AT_SYMLINK_NOFOLLOW)),
    always(libc::SYS_fchmod, |caller| set_attributes(descriptor(caller), 0)),
    always(libc::SYS_fchown, |caller| set_owner(descriptor(caller), 0, 1)),
    always(libc::SYS_fsetxattr, |caller| set_extended(descriptor(caller), 0)),
    always(libc::SYS_fremovexattr, |caller| set_attributes(descriptor(caller), 0)),
    always(libc::SYS_bind, |caller| Ok(Call::Serve { socket: caller.int(0), address: Some(address_at(caller, 1)?) })),
    always(libc::SYS_listen, |caller| Ok(Call::Serve { socket: caller.int(0), address: None })),
    always(libc::SYS_connect, |caller| Ok(Call::Connect { socket: caller.int(0), address: address_at(caller, 1)? })),
    only(When::NotNull(4), libc::SYS_sendto, |caller| {
        Ok(Call::SendTo { socket: caller.int(0), addresses: vec![address_at(caller, 4)?] })
    }),
    only(When::NoHandover(2), libc::SYS_sendmsg, |caller| send_messages(caller, 1)),
    always(libc::SYS_sendmmsg, |caller| send_messages(caller, caller.int(2).min(libc::UIO_MAXIOV))),
    always(libc::SYS_kill, |caller| Ok(signal(caller.int(0), caller.int(1)))),
    always(libc::SYS_rt_sigqueueinfo, |caller| Ok(signal(caller.int(0), caller.int(1)))),
    always(libc::SYS_pidfd_send_signal, signal_by_descriptor),
];

/// Newer machines have only the calls that take a folder's descriptor.
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[Watched] = &[];
#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[Watched] = &[
    only(When::FlagsWrite(1), libc::SYS_open, |caller| open(plain(caller, 0), caller.int(1))),
    always(libc::SYS_creat, |caller| open(plain(caller, 0), libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC)),
    always(libc::SYS_mkdir, |caller| create(plain(caller, 0))),
    always(libc::SYS_mknod, |caller| create(plain(caller, 0))),
    always(libc::SYS_symlink, |caller| create(plain(caller, 1))),
    always(libc::SYS_unlink, |caller| remove(plain(caller, 0), 0)),
    always(libc::SYS_rmdir, |caller| remove(plain(caller, 0), AT_REMOVEDIR)),
    always(libc::SYS_rename, |caller| rename(plain(caller, 0), plain(caller, 1), 0)),
    always(libc::SYS_link, |caller| link(plain(caller, 0), plain(caller, 1), 0)),
    always(libc::SYS_chmod, |caller| set_attributes(plain(caller, 0), 0)),
    always(libc::SYS_chown, |caller| set_owner(plain(caller, 0), 0, 1)),
    always(libc::SYS_lchown, |caller| set_owner(plain(caller, 0), AT_SYMLINK_NOFOLLOW, 1)),
    always(libc::SYS_utime, |caller| set_attributes(plain(caller, 0), 0)),
    always(libc::SYS_utimes, |caller| set_attributes(plain(caller, 0), 0)),
    always(libc::SYS_futimesat, |caller| set_attributes(at(caller, 0), 0)),
];

/// A path in the caller's memory, and the descriptor of the folder at which it starts if it is relative.
struct PathArgument<'a> {
    caller: &'a Caller,
    folder: c_int,
    address: u64,
}

/// The path of a call such as `openat`, whose folder is the argument with this index.
fn at(caller: &Caller, index: usize) -> PathArgument<'_> {
    PathArgument { caller, folder: caller.int(index), address: caller.args[index + 1] }
}

fn plain(caller: &Caller, index: usize) -> PathArgument<'_> {
    PathArgument { caller, folder: AT_FDCWD, address: caller.args[index] }
}

/// The open file of a call such as `fchmod`.
fn descriptor(caller: &Caller) -> PathArgument<'_> {
    PathArgument { caller, folder: caller.int(0), address: 0 }
}

impl PathArgument<'_> {
    fn locate(&self, last_link: LastLink) -> io::Result<Location> {
        self.locate_with(last_link, 0)
    }

    /// A null path, or with `AT_EMPTY_PATH` an empty one, stands for the descriptor itself.
    fn locate_with(&self, last_link: LastLink, flags: c_int) -> io::Result<Location> {
        let path = if self.address == 0 { Vec::new() } else { self.caller.read_path(self.address)? };
        if path.is_empty() && (self.address == 0 || flags & AT_EMPTY_PATH != 0) {
            return Location::of_descriptor(self.caller.thread, self.folder);
        }
        Location::find(self.caller.thread, self.folder, &path, last_link)
    }
}

fn change_if(is_possible: bool, effect: Effect, location: Location, destination: Option<Location>) -> io::Result<Call> {
    Ok(if is_possible { Call::Change(Change { effect, location, destination }.into()) } else { Call::Harmless })
}

fn open(path: PathArgument, flags: c_int) -> io::Result<Call> {
    let has = |flag: c_int| flags & flag != 0;
    if !has(WRITE_FLAGS) || has(libc::O_PATH) {
        return Ok(Call::Harmless);
    }
    let must_be_new = has(libc::O_CREAT) && has(libc::O_EXCL);
    let location = path.locate(if must_be_new || has(libc::O_NOFOLLOW) { LastLink::Keep } else { LastLink::Follow })?;
    let opened = has(libc::O_WRONLY | libc::O_RDWR);
    match location.exists {
        true if must_be_new || !(opened || has(libc::O_TRUNC)) => Ok(Call::Harmless),
        true => write(location, opened, has(libc::O_TRUNC)),
        false => {
            let effect = if opened { Effect::Write { opened, emptied: true } } else { Effect::Create };
            change_if(has(libc::O_CREAT), effect, location, None)
        }
    }
}

/// Devices, pipes and sockets hold no data.
fn write(location: Location, opened: bool, emptied: bool) -> io::Result<Call> {
    change_if(location.exists && location.status.is_file(), Effect::Write { opened, emptied }, location, None)
}

fn create(path: PathArgument) -> io::Result<Call> {
    let text = path.caller.read_path(path.address)?;
    if let Some(request) = text.strip_prefix(REQUEST_FOLDER) {
        return Ok(Call::Request(String::from_utf8_lossy(request).into()));
    }
    let location = Location::find(path.caller.thread, path.folder, &text, LastLink::Keep)?;
    change_if(!location.exists, Effect::Create, location, None)
}

fn remove(path: PathArgument, flags: c_int) -> io::Result<Call> {
    let location = path.locate(LastLink::Keep)?;
    let is_of_the_right_kind = location.status.is_dir() == (flags & AT_REMOVEDIR != 0);
    change_if(location.exists && is_of_the_right_kind, Effect::Remove, location, None)
}

fn rename(old: PathArgument, new: PathArgument, flags: c_int) -> io::Result<Call> {
    let (old, new) = (old.locate(LastLink::Keep)?, new.locate(LastLink::Keep)?);
    change_if(old.exists, Effect::Rename { replaces: flags == 0 }, old, Some(new))
}

fn link(old: PathArgument, new: PathArgument, flags: c_int) -> io::Result<Call> {
    let last_link = if flags & AT_SYMLINK_FOLLOW == 0 { LastLink::Keep } else { LastLink::Follow };
    let (old, new) = (old.locate_with(last_link, flags)?, new.locate(LastLink::Keep)?);
    change_if(old.exists && !old.status.is_dir() && !new.exists, Effect::Link, old, Some(new))
}

fn set_attributes(path: PathArgument, flags: c_int) -> io::Result<Call> {
    set_or_share(path, flags, false)
}

/// The user is the argument with this index, and the group the next. -1 leaves either as it is.
fn set_owner(path: PathArgument, flags: c_int, index: usize) -> io::Result<Call> {
    let is_other = |index: usize, own: u32| ![own, u32::MAX].contains(&(path.caller.args[index] as u32));
    let shares = !is_other(index, folders::user_id()) && is_other(index + 1, folders::group_id());
    set_or_share(path, flags, shares)
}

fn set_extended(path: PathArgument, flags: c_int) -> io::Result<Call> {
    let [_, name, _, bytes, ..] = path.caller.args;
    let shares = bytes > PLAIN_ACL_BYTES && path.caller.read_path(name)?.starts_with(b"system.posix_acl_");
    set_or_share(path, flags, shares)
}

fn set_or_share(path: PathArgument, flags: c_int, shares: bool) -> io::Result<Call> {
    let last_link = if flags & AT_SYMLINK_NOFOLLOW == 0 { LastLink::Follow } else { LastLink::Keep };
    let location = path.locate_with(last_link, flags)?;
    change_if(location.exists, Effect::SetAttributes { shares }, location, None)
}

/// The socket address at the argument with this index, whose length is the next.
fn address_at(caller: &Caller, index: usize) -> io::Result<Address> {
    address::read(caller, caller.args[index], caller.args[index + 1] as u32)
}

/// Each message's header begins with the pointer to its address and the length of that.
fn send_messages(caller: &Caller, count: c_int) -> io::Result<Call> {
    let mut addresses = Vec::new();
    for index in 0..count.max(0) as u64 {
        let header = caller.args[1].wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
        let pointer = u64::from_ne_bytes(caller.read(header)?);
        if pointer != 0 {
            let length = u32::from_ne_bytes(caller.read(header.wrapping_add(size_of::<u64>() as u64))?);
            addresses.push(address::read(caller, pointer, length)?);
        }
    }
    Ok(if addresses.is_empty() { Call::Harmless } else { Call::SendTo { socket: caller.int(0), addresses } })
}

/// Signal 0 only asks whether the process exists.
fn signal(target: c_int, number: c_int) -> Call {
    if number == 0 { Call::Harmless } else { Call::Signal { target } }
}

fn signal_by_descriptor(caller: &Caller) -> io::Result<Call> {
    let description = fs::read_to_string(format!("/proc/{}/fdinfo/{}", caller.thread, caller.int(0)))?;
    let pid = description.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok());
    // A process that has ended shows as -1.
    Ok(pid.filter(|&pid| pid > 0).map_or(Call::Harmless, |pid| signal(pid, caller.int(1))))
}
