//! The seccomp filter that stops the watched system calls, and its installation in a command.
//!
//! The program is written out here because libseccomp is a C library that the wheel cannot count on, and the
//! `seccompiler` crate has no action for a listener.

use std::io::{self, IoSlice};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
    SECCOMP_RET_USER_NOTIF, seccomp_data, sock_filter,
};
use rustix::fs::{Mode, OFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::calls::{UNAVAILABLE, WRITE_FLAGS, When, watched};

/// The kernel's name for the convention of this machine's system calls. Both are little-endian.
const ARCHITECTURE: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(0xC000_003E)
} else if cfg!(target_arch = "aarch64") {
    Some(0xC000_00B7)
} else {
    None
};
/// The calls of x86's x32 convention have numbers from here on.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// Nobody listens yet when the listener's descriptor is sent, so the filter lets a `sendmsg` with these flags pass.
const HANDOVER_FLAGS: SendFlags =
    SendFlags::NOSIGNAL.union(SendFlags::EOR).union(SendFlags::DONTROUTE).union(SendFlags::CONFIRM);
/// A handover carries the listener, and the command's user namespace, mount namespace and root folder.
pub(super) const HANDOVER_DESCRIPTORS: usize = 4;

/// Everything that a child needs in order to put itself under the listener. Nothing may allocate there.
pub(in crate::script::protection) struct Filter {
    program: Vec<sock_filter>,
    handover: Arc<OwnedFd>,
    /// It is sent after the child's process id.
    message: Vec<u8>,
    sends_namespaces: bool,
}

impl Filter {
    pub(super) fn new(handover: Arc<OwnedFd>, message: Vec<u8>, sends_namespaces: bool) -> Self {
        Self { program: program(), handover, message, sends_namespaces }
    }

    /// Installs the filter in this process, and sends its listener to the worker.
    pub fn install(&self) -> io::Result<()> {
        let open = |path| rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        let listener = self.load()?;
        if !self.sends_namespaces {
            return self.hand_over(&[listener.as_fd()]);
        }
        let (user, mount, root) = (open(c"/proc/self/ns/user")?, open(c"/proc/self/ns/mnt")?, open(c"/")?);
        self.hand_over(&[listener.as_fd(), user.as_fd(), mount.as_fd(), root.as_fd()])
    }

    fn load(&self) -> io::Result<OwnedFd> {
        ARCHITECTURE.ok_or(io::Error::from_raw_os_error(libc::ENOSYS))?;
        let program = libc::sock_fprog { len: self.program.len() as u16, filter: self.program.as_ptr().cast_mut() };
        // Without SPEC_ALLOW, kernels before 5.16 slow a filtered process down to guard against speculation.
        let mut flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // From Linux 5.19 on, this keeps a signal from interrupting a call that the worker is judging.
        flags |= libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let mut may_gain_privileges = true;
        loop {
            // SAFETY: the pointer is to a valid program, which the kernel copies.
            let result = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                // SAFETY: the result is a new descriptor that nothing else owns.
                _ if result >= 0 => return Ok(unsafe { OwnedFd::from_raw_fd(result as i32) }),
                Some(libc::EINVAL) if flags & libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV != 0 => {
                    flags &= !libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
                }
                // An ordinary user may install a filter only after giving up set-user-id programs.
                Some(libc::EACCES) if may_gain_privileges => {
                    rustix::thread::set_no_new_privs(true)?;
                    may_gain_privileges = false;
                }
                _ => return Err(error),
            }
        }
    }

    fn hand_over(&self, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(HANDOVER_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        let pid = std::process::id().to_ne_bytes();
        let message = [IoSlice::new(&pid), IoSlice::new(&self.message)];
        rustix::net::sendmsg(&self.handover, &message, &mut control, HANDOVER_FLAGS)?;
        Ok(())
    }
}

fn program() -> Vec<sock_filter> {
    let load = |offset: usize| sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 };
    // A jump skips `jt` instructions if its test holds, and `jf` if not.
    let jump = |test: u32, k: u32, jt: u8, jf: u8| sock_filter { code: (BPF_JMP | test | BPF_K) as u16, jt, jf, k };
    let answer = |action: u32| sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: action };
    let argument = |index: usize| offset_of!(seccomp_data, args) + index * size_of::<u64>();
    let (allow, notify) = (answer(SECCOMP_RET_ALLOW), answer(SECCOMP_RET_USER_NOTIF));
    let unavailable = answer(SECCOMP_RET_ERRNO | libc::ENOSYS as u32);

    // The calls of another convention, as of a 32-bit program, have other numbers and would slip through.
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        jump(BPF_JEQ, ARCHITECTURE.unwrap_or_default(), 1, 0),
        unavailable,
        load(offset_of!(seccomp_data, nr)),
        jump(BPF_JGE, FIRST_X32_CALL, 0, 1),
        unavailable,
    ];
    let rules = watched().map(|call| {
        let rule = match call.when {
            When::Always => vec![notify],
            When::FlagsWrite(index) => {
                vec![load(argument(index)), jump(BPF_JSET, WRITE_FLAGS as u32, 0, 1), notify, allow]
            }
            When::NotNull(index) => {
                let (low_half, high_half) = (load(argument(index)), load(argument(index) + size_of::<u32>()));
                vec![low_half, jump(BPF_JEQ, 0, 0, 2), high_half, jump(BPF_JEQ, 0, 1, 0), notify, allow]
            }
            When::NoHandover(index) => {
                vec![load(argument(index)), jump(BPF_JEQ, HANDOVER_FLAGS.bits(), 1, 0), notify, allow]
            }
        };
        (call.number, rule)
    });
    for (number, rule) in rules.chain(UNAVAILABLE.map(|number| (number, vec![unavailable]))) {
        program.push(jump(BPF_JEQ, number as u32, 0, rule.len() as u8));
        program.extend(rule);
    }
    program.push(allow);
    program
}
