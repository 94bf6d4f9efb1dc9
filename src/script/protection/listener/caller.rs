//! A thread that waits in a system call, and the arguments in its memory.

use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use libc::c_int;

/// The smallest page. A read that ends at its border cannot run into memory that is not there.
const PAGE_BYTES: u64 = 4096;

pub(super) struct Caller {
    pub thread: u32,
    pub args: [u64; 6],
    memory: OnceCell<io::Result<File>>,
}

impl Caller {
    pub fn new(thread: u32, args: [u64; 6]) -> Self {
        Self { thread, args, memory: OnceCell::new() }
    }

    pub fn int(&self, index: usize) -> c_int {
        self.args[index] as c_int
    }

    pub fn read<const LENGTH: usize>(&self, address: u64) -> io::Result<[u8; LENGTH]> {
        let mut bytes = [0; LENGTH];
        self.read_into(&mut bytes, address).map(|()| bytes)
    }

    pub fn read_into(&self, bytes: &mut [u8], address: u64) -> io::Result<()> {
        let memory = self.memory.get_or_init(|| File::open(format!("/proc/{}/mem", self.thread)));
        let memory = memory.as_ref().map_err(|_| io::Error::from_raw_os_error(libc::EPERM))?;
        memory.read_exact_at(bytes, address).map_err(|_| io::Error::from_raw_os_error(libc::EFAULT))
    }

    /// Reads up to a zero byte.
    pub fn read_path(&self, address: u64) -> io::Result<Vec<u8>> {
        let mut path = Vec::new();
        while path.len() < libc::PATH_MAX as usize {
            let (start, next) = (path.len(), address.wrapping_add(path.len() as u64));
            path.resize(start + (PAGE_BYTES - next % PAGE_BYTES) as usize, 0);
            self.read_into(&mut path[start..], next)?;
            if let Some(end) = path.iter().position(|&byte| byte == 0) {
                path.truncate(end);
                return Ok(path);
            }
        }
        Err(io::Error::from_raw_os_error(libc::ENAMETOOLONG))
    }
}
