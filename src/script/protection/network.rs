//! Decides which sockets a trial may reach: its own, the name service's, NVIDIA's, and those that `--network` allows.
//!
//! The hook judges Python's requests by their method, and asks for each connection that carries them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, mem};

use libc::c_int;
use rustix::io::Errno;

use super::folders::resolve;
use super::listener::Address;
use super::{AllowedHost, Withheld};

/// The C library asks the services in these folders for the names of users and hosts.
const NAME_SERVICE_FOLDERS: [&str; 9] = [
    "/run/nscd",
    "/run/nslcd",
    "/run/avahi-daemon",
    "/run/samba/winbindd",
    "/run/systemd/machine",
    "/run/systemd/resolve",
    "/run/systemd/userdb",
    "/var/lib/samba/winbindd_privileged",
    "/var/lib/sss",
];
/// The sockets of NVIDIA's driver, its MPS and its fabric manager have a name or a folder that begins so.
const GPU_SERVICE_PREFIXES: [&str; 2] = ["nvidia-", "cuda-"];
const DNS_PORT: u16 = 53;
/// How /proc/net/tcp writes the state of a socket that listens.
const LISTENING: &str = "0A";

pub(super) struct Network {
    allowed: Vec<AllowedHost>,
    /// Every address that each allowed name has had.
    addresses: BTreeMap<String, BTreeSet<IpAddr>>,
    name_servers: Vec<IpAddr>,
    service_folders: Vec<PathBuf>,
    trial: TrialSockets,
}

#[derive(Default)]
struct TrialSockets {
    /// Of the sockets that have an IP address.
    inodes: BTreeSet<u64>,
    /// Of the Unix sockets.
    names: BTreeSet<String>,
    /// The threads whose next connection the hook has asked for.
    permits: BTreeSet<u32>,
    withheld: BTreeSet<Withheld>,
    /// What `--network` allows, while the trial has lost that.
    revoked: Vec<AllowedHost>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Tcp,
    Udp,
}

impl Network {
    pub fn new(allowed: &[AllowedHost]) -> Self {
        let resolver_config = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        let server_in = |line: &str| line.strip_prefix("nameserver")?.split('%').next()?.trim().parse().ok();
        let folders = NAME_SERVICE_FOLDERS.map(PathBuf::from).into_iter();
        let folders = folders.chain(env::var_os("CUDA_MPS_PIPE_DIRECTORY").map(PathBuf::from));
        Self {
            allowed: allowed.into(),
            addresses: BTreeMap::new(),
            name_servers: resolver_config.lines().filter_map(server_in).collect(),
            service_folders: folders.map(|folder| resolve(&folder)).collect(),
            trial: TrialSockets::default(),
        }
    }

    /// Forgets the trial's sockets, and returns its connections that were blocked.
    pub fn end_trial(&mut self) -> BTreeSet<Withheld> {
        self.allowed.append(&mut self.trial.revoked);
        mem::take(&mut self.trial).withheld
    }

    /// A rehearsal reaches the end of the run, where a script would upload a model that was never trained.
    pub fn revoke_allowance(&mut self) {
        self.trial.revoked.append(&mut self.allowed);
    }

    pub fn allow_next_connection(&mut self, thread: u32) {
        self.trial.permits.insert(thread);
    }

    pub fn on_serve(&mut self, thread: u32, socket: c_int, address: Option<&Address>) {
        // A name that is taken stays another program's, since binding to it fails.
        match address {
            Some(Address::File(file)) if !file.exists => _ = self.trial.names.insert(file.path.display().to_string()),
            Some(Address::Abstract(name)) if !is_bound(thread, name) => _ = self.trial.names.insert(name.clone()),
            _ => self.note_socket(thread, socket),
        }
    }

    pub fn judge_connection(&mut self, thread: u32, socket: c_int, address: &Address) -> io::Result<()> {
        if self.trial.permits.remove(&thread) {
            return Ok(());
        }
        if let Address::Ip(peer) = address
            && protocol_of(thread, socket) == Protocol::Udp
        {
            // Connecting a UDP socket sends nothing. The C library does it to rank a name's addresses, so this attempt
            // is no news to the user.
            let is_allowed = self.may_reach(thread, socket, Protocol::Udp, *peer)?;
            return if is_allowed { Ok(()) } else { Err(Errno::NETUNREACH.into()) };
        }
        self.judge_sending(thread, socket, address)
    }

    pub fn judge_sending(&mut self, thread: u32, socket: c_int, address: &Address) -> io::Result<()> {
        let (is_allowed, host) = match address {
            Address::Ip(peer) => {
                (self.may_reach(thread, socket, protocol_of(thread, socket), *peer)?, peer.to_string())
            }
            Address::File(file) => {
                let name = file.path.display().to_string();
                let is_service = self.service_folders.iter().any(|folder| file.path.starts_with(folder));
                (!file.exists || is_service || self.may_reach_unix_socket(&name), name)
            }
            Address::Abstract(name) => (self.may_reach_unix_socket(name) || !is_bound(thread, name), name.clone()),
            Address::Kernel => return Ok(()),
            Address::Other(family) => (self.allowed.contains(&AllowedHost::All), format!("(address family {family})")),
        };
        if is_allowed {
            return Ok(());
        }
        self.trial.withheld.insert(Withheld::connection(host));
        Err(Errno::ACCESS.into())
    }

    /// Whether a process of the trial takes TCP connections at this address.
    pub fn is_own_server(&self, thread: u32, peer: SocketAddr) -> bool {
        is_local(peer.ip()) && self.are_own(&receivers(thread, Protocol::Tcp, peer))
    }

    fn are_own(&self, inodes: &[u64]) -> bool {
        !inodes.is_empty() && inodes.iter().all(|inode| self.trial.inodes.contains(inode))
    }

    fn note_socket(&mut self, thread: u32, socket: c_int) {
        self.trial.inodes.extend(fs::metadata(format!("/proc/{thread}/fd/{socket}")).map(|socket| socket.ino()));
    }

    fn may_reach(&mut self, thread: u32, socket: c_int, protocol: Protocol, peer: SocketAddr) -> io::Result<bool> {
        // The socket gets a port of its own now, to which a server of the trial may reply.
        self.note_socket(thread, socket);
        let is_name_server = self.name_servers.contains(&peer.ip()) || peer.ip().is_loopback();
        if (peer.port() == DNS_PORT && is_name_server) || self.allowed.contains(&AllowedHost::All) {
            return Ok(true);
        }
        let receivers = is_local(peer.ip()).then(|| receivers(thread, protocol, peer));
        match receivers {
            Some(inodes) if self.are_own(&inodes) => Ok(true),
            // A rank tries again and again until the first one listens.
            Some(inodes) if inodes.is_empty() && protocol == Protocol::Tcp => Err(Errno::CONNREFUSED.into()),
            _ => Ok(self.is_allowed_host(peer)),
        }
    }

    fn is_allowed_host(&mut self, peer: SocketAddr) -> bool {
        self.allowed.iter().any(|allowed| {
            let AllowedHost::Host { name, port } = allowed else { return false };
            let known = self.addresses.entry(name.clone()).or_default();
            if !known.contains(&peer.ip()) {
                let found = (name.as_str(), 0).to_socket_addrs().into_iter().flatten();
                known.extend(found.map(|address| address.ip().to_canonical()));
            }
            known.contains(&peer.ip()) && port.is_none_or(|port| port == peer.port())
        })
    }

    fn may_reach_unix_socket(&self, name: &str) -> bool {
        let is_gpu_service = |part: &str| GPU_SERVICE_PREFIXES.iter().any(|prefix| part.starts_with(prefix));
        let allows = |allowed: &AllowedHost| match allowed {
            AllowedHost::All => true,
            AllowedHost::Socket { name: given } => given == name || resolve(Path::new(given)) == Path::new(name),
            AllowedHost::Host { .. } => false,
        };
        self.trial.names.contains(name)
            || name.trim_start_matches('@').rsplit('/').take(2).any(is_gpu_service)
            || self.allowed.iter().any(allows)
    }
}

/// Every protocol but TCP counts as UDP, whose packets may go anywhere.
fn protocol_of(thread: u32, socket: c_int) -> Protocol {
    let mut name = [0; 32];
    let _ = rustix::fs::getxattr(format!("/proc/{thread}/fd/{socket}"), "system.sockprotoname", &mut name);
    if name.starts_with(b"TCP") || name.starts_with(b"MPTCP") { Protocol::Tcp } else { Protocol::Udp }
}

/// Only an address of this machine can be bound to.
fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || (!ip.is_multicast() && UdpSocket::bind((ip, 0)).is_ok())
}

/// The inodes of the sockets that would get what is sent to an address of this machine.
fn receivers(thread: u32, protocol: Protocol, peer: SocketAddr) -> Vec<u64> {
    let tables = if protocol == Protocol::Tcp { ["tcp", "tcp6"] } else { ["udp", "udp6"] };
    let rows = tables.into_iter().flat_map(|table| {
        let rows = lines_of_table(thread, table).filter_map(|line| Row::parse(&line));
        // TCP's table begins with the sockets that listen, and on a login node goes on for long.
        rows.take_while(|row| row.is_listening || protocol == Protocol::Udp)
    });
    let receives = |bound: SocketAddr| {
        bound.port() == peer.port()
            && (bound.ip() == peer.ip() || bound.ip().is_unspecified() || peer.ip().is_unspecified())
    };
    rows.filter(|row| receives(row.bound)).map(|row| row.inode).collect()
}

/// Whether some Unix socket has this abstract name.
fn is_bound(thread: u32, name: &str) -> bool {
    let last_column = format!(" {name}");
    lines_of_table(thread, "unix").any(|line| line.ends_with(&last_column))
}

fn lines_of_table(thread: u32, table: &str) -> impl Iterator<Item = String> + use<> {
    let lines = File::open(format!("/proc/{thread}/net/{table}")).map(|file| BufReader::new(file).split(b'\n'));
    lines.into_iter().flatten().map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).into())
}

/// A line of /proc/net/tcp or of its siblings.
#[derive(Debug, PartialEq)]
struct Row {
    bound: SocketAddr,
    is_listening: bool,
    inode: u64,
}

impl Row {
    fn parse(line: &str) -> Option<Self> {
        let columns: Vec<_> = line.split_whitespace().collect();
        let (ip, port) = columns.get(1)?.split_once(':')?;
        // An address is written as 32-bit words in the machine's order of bytes.
        let words = (0..ip.len()).step_by(8).map(|start| u32::from_str_radix(ip.get(start..start + 8)?, 16).ok());
        let bytes: Vec<u8> = words.collect::<Option<Vec<_>>>()?.into_iter().flat_map(u32::to_ne_bytes).collect();
        let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
        Some(Self {
            bound: SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?),
            is_listening: *columns.get(3)? == LISTENING,
            inode: columns.get(9)?.parse().ok()?,
        })
    }
}
