//! The listener: a thread of the worker that judges a command's system calls before the kernel carries them out.
//!
//! A seccomp filter stops each call that could change a file, reach another program or signal it, in the command and
//! in everything that it starts. That takes Linux 5.5, but no privilege and no namespace: Docker's default profile
//! allows it. If the worker dies, the stopped calls fail, so nothing goes on unwatched.
//!
//! It guards against accidents. A program that changes a call's arguments while it is being judged could get past it.

mod address;
mod caller;
mod calls;
mod filter;
mod location;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags, SocketType};

pub(super) use self::address::Address;
use self::caller::Caller;
pub(super) use self::calls::{Call, Change, Effect};
pub(super) use self::filter::Filter;
use self::filter::HANDOVER_DESCRIPTORS;
pub(super) use self::location::Location;
use crate::host::threads;

/// With this flag, from Linux 6.6 on, a caller and the listener hand one core back and forth, which is much faster.
const SYNC_WAKE_UP: u64 = 1;

/// What decides on the calls.
pub(super) trait Judge: Send + 'static {
    /// `template` is `None` for a process of a trial. An error fails the call with its code.
    fn judge(&mut self, thread: u32, template: Option<&Template>, call: Call) -> io::Result<Verdict>;
    /// A command has started in these namespaces.
    fn on_start(&mut self, namespaces: Namespaces);
    /// The listener calls [`Judge::on_file_events`] whenever this can be read.
    fn file_events(&self) -> Option<Arc<OwnedFd>>;
    fn on_file_events(&mut self);
}

pub(super) enum Verdict {
    /// The kernel carries the call out.
    Proceed,
    /// The call succeeds without the kernel.
    Done,
}

pub(super) struct Namespaces {
    pub user: Arc<File>,
    pub mount: Arc<File>,
    pub root: Arc<File>,
}

pub(super) struct Template {
    /// A fork keeps its template's filter, but leaves this session.
    session: u32,
    pub folder: PathBuf,
}

/// Its thread ends once this and all of its filters have been dropped.
pub(super) struct Listener {
    /// Each command sends its filter's descriptor through this.
    handover: Arc<OwnedFd>,
}

struct Client {
    notifications: OwnedFd,
    template: Option<Template>,
}

impl Listener {
    pub fn start(judge: Arc<Mutex<impl Judge>>) -> io::Result<Self> {
        let (handover, arrivals) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        threads::spawn(move || listen(&arrivals, &judge))?;
        Ok(Self { handover: handover.into() })
    }

    pub fn filter_for_trial(&self, has_namespaces: bool) -> Filter {
        Filter::new(self.handover.clone(), Vec::new(), has_namespaces)
    }

    /// The template must start a session of its own.
    pub fn filter_for_template(&self, folder: &Path) -> Filter {
        Filter::new(self.handover.clone(), folder.as_os_str().as_bytes().into(), false)
    }
}

pub(super) fn lock<T>(judge: &Mutex<T>) -> MutexGuard<'_, T> {
    judge.lock().unwrap_or_else(PoisonError::into_inner)
}

fn listen(arrivals: &OwnedFd, judge: &Mutex<impl Judge>) {
    let mut clients: Vec<Client> = Vec::new();
    loop {
        let file_events = lock(judge).file_events();
        let descriptors = [arrivals].into_iter().chain(clients.iter().map(|client| &client.notifications));
        let descriptors = descriptors.chain(file_events.as_deref());
        let mut polled: Vec<_> = descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::IN)).collect();
        if rustix::event::poll(&mut polled, None).is_err() {
            continue;
        }
        let states: Vec<_> = polled.iter().map(PollFd::revents).collect();
        let mut states = states.into_iter();
        let mut next_state = || states.next().unwrap_or(PollFlags::empty());

        let has_arrival = !next_state().is_empty();
        clients.retain(|client| {
            let state = next_state();
            if state.contains(PollFlags::IN) {
                answer_one_call(client, judge);
            }
            // The kernel hangs up once the filter's last process has ended.
            !state.contains(PollFlags::HUP)
        });
        if !next_state().is_empty() {
            lock(judge).on_file_events();
        }
        if has_arrival {
            let Some(client) = receive_client(arrivals, judge) else { return };
            clients.extend(client);
        }
    }
}

/// Returns `None` once no more can come. A client whose descriptors did not arrive has its calls failed by the kernel.
fn receive_client(arrivals: &OwnedFd, judge: &Mutex<impl Judge>) -> Option<Option<Client>> {
    let (mut pid, mut folder) = ([0; size_of::<u32>()], [0; libc::PATH_MAX as usize]);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(HANDOVER_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut message = [IoSliceMut::new(&mut pid), IoSliceMut::new(&mut folder)];
    let received = rustix::net::recvmsg(arrivals, &mut message, &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
    let folder = OsStr::from_bytes(&folder[..received.bytes.checked_sub(pid.len())?]);

    let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else { return Some(None) };
    let Some(notifications) = descriptors.next() else { return Some(None) };
    let mut next_file = || descriptors.next().map(|descriptor| Arc::new(File::from(descriptor)));
    if let (Some(user), Some(mount), Some(root)) = (next_file(), next_file(), next_file()) {
        lock(judge).on_start(Namespaces { user, mount, root });
    }
    // SAFETY: this request takes its argument by value.
    unsafe { libc::ioctl(notifications.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
    let template = (!folder.is_empty()).then(|| Template { session: u32::from_ne_bytes(pid), folder: folder.into() });
    Some(Some(Client { notifications, template }))
}

fn answer_one_call(client: &Client, judge: &Mutex<impl Judge>) {
    let descriptor = client.notifications.as_raw_fd();
    // SAFETY: the kernel asks for a notification of zeros, which is a valid one.
    let mut notification: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to the type that this request takes.
    if unsafe { libc::ioctl(descriptor, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification) } != 0 {
        return; // The caller has been killed or interrupted.
    }
    let thread = notification.pid;
    // SAFETY: `getsid` takes no pointer.
    let template = client.template.as_ref().filter(|it| unsafe { libc::getsid(thread as i32) } == it.session as i32);
    let watched = calls::watched().find(|call| call.number == libc::c_long::from(notification.data.nr));
    let call = watched.map_or(Ok(Call::Harmless), |call| (call.decode)(&Caller::new(thread, notification.data.args)));
    let verdict = call.and_then(|call| match call {
        Call::Harmless => Ok(Verdict::Proceed),
        call => lock(judge).judge(thread, template, call),
    });

    let send = |error: libc::c_int, flags: libc::c_ulong| {
        let response = libc::seccomp_notif_resp { id: notification.id, val: 0, error: -error, flags: flags as u32 };
        // SAFETY: the pointer is to the type that this request takes.
        unsafe { libc::ioctl(descriptor, libc::SECCOMP_IOCTL_NOTIF_SEND, &response) == 0 }
    };
    let is_sent = match verdict {
        Ok(Verdict::Proceed) => send(0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE),
        Ok(Verdict::Done) => send(0, 0),
        Err(error) => send(error.raw_os_error().unwrap_or(libc::EIO), 0),
    };
    if !is_sent {
        // Before Linux 5.5 a call cannot proceed, and its caller would wait for ever.
        send(libc::ENOSYS, 0);
    }
}
