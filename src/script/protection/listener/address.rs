//! The address to which a caller binds, connects or sends.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::caller::Caller;
use super::location::{LastLink, Location};

pub(in crate::script::protection) enum Address {
    Ip(SocketAddr),
    /// A Unix socket in the file system.
    File(Box<Location>),
    /// A Unix socket that has only a name, which is written with an `@` in front.
    Abstract(String),
    /// The kernel itself, or nobody.
    Kernel,
    /// Any other family, such as a virtual machine's or InfiniBand's.
    Other(u16),
}

pub(super) fn read(caller: &Caller, pointer: u64, length: u32) -> io::Result<Address> {
    let mut bytes = [0; size_of::<libc::sockaddr_storage>()];
    let length = bytes.len().min(length as usize);
    caller.read_into(&mut bytes[..length], pointer)?;
    let family = u16::from_ne_bytes([bytes[0], bytes[1]]);
    let with_port = |ip: IpAddr| SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([bytes[2], bytes[3]]));
    Ok(match i32::from(family) {
        libc::AF_INET => Address::Ip(with_port(std::array::from_fn::<_, 4, _>(|index| bytes[4 + index]).into())),
        libc::AF_INET6 => Address::Ip(with_port(std::array::from_fn::<_, 16, _>(|index| bytes[8 + index]).into())),
        libc::AF_UNIX => match &bytes[2..length.max(2)] {
            [] => Address::Kernel,
            // The kernel's table of sockets shows each zero byte as `@`.
            name @ [0, ..] => Address::Abstract(String::from_utf8_lossy(name).replace('\0', "@")),
            name => {
                let path = name.split(|&byte| byte == 0).next().unwrap_or_default();
                Address::File(Location::find(caller.thread, libc::AT_FDCWD, path, LastLink::Follow)?.into())
            }
        },
        libc::AF_UNSPEC | libc::AF_NETLINK | libc::AF_ALG => Address::Kernel,
        _ => Address::Other(family),
    })
}
