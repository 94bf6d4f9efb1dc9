//! What the exported functions have in common: results that are written through pointers, handles, and stubs.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The result of a call. In each of NVIDIA's libraries 0 means success.
pub type Status = c_int;
pub const SUCCESS: Status = 0;

/// An address or an opaque handle. The emulator never reads what lies at one.
pub type Handle = usize;

/// A caller's pointer to where a result goes. Callers pass null for a result that they do not want.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Status {
        if !self.0.is_null() {
            // SAFETY: only C callers make an `Out`, and the function that they call documents that it writes a `T`.
            unsafe { self.0.write_unaligned(value) };
        }
        SUCCESS
    }

    /// For a result that the caller may ask for on the host or on the GPU.
    pub fn set_if_on_host(&self, value: impl FnOnce() -> T) -> Status {
        if crate::memory::is_on_gpu(self.0.addr()) { SUCCESS } else { self.set(value()) }
    }
}

impl Out<c_char> {
    /// Writes as much of `text` as fits into a buffer of `capacity` bytes, and a zero after it.
    pub fn set_text(&self, text: &str, capacity: usize) -> Status {
        let kept = text.bytes().take(capacity.saturating_sub(1));
        for (index, byte) in kept.chain([0]).take(capacity).enumerate() {
            Out(self.0.wrapping_add(index)).set(byte as c_char);
        }
        SUCCESS
    }
}

/// A caller's string.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn read(&self) -> String {
        // SAFETY: only C callers make a `Text`, for a parameter that is documented as a string.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned()
    }
}

/// A handle that differs from all earlier ones. It is no valid address, and fits in an `int`.
///
/// It is aligned as a pointer is, since PyTorch takes an odd handle of a stream for the number of one of its own.
pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(16);
    NEXT.fetch_add(align_of::<Handle>(), Ordering::Relaxed)
}

/// A panic ends the process, so no lock is ever poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Exports functions that do nothing and succeed. A C caller may pass them any arguments.
macro_rules! succeed {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $crate::ffi::Status {
            $crate::ffi::SUCCESS
        }
    )*};
}

/// Exports functions that only queue work on the GPU. A C caller may pass them any arguments.
macro_rules! launch {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $crate::ffi::Status {
            $crate::queue::launch();
            $crate::ffi::SUCCESS
        }
    )*};
}

/// Exports one body under each name in brackets, as a library has one function for each type of value.
macro_rules! export {
    ($([$($name:ident)*] $parameters:tt $body:block)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name $parameters -> $crate::ffi::Status $body
    )*)*};
}

/// Exports functions that write a new handle to their first argument.
macro_rules! create_handle {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(handle: $crate::ffi::Out<$crate::ffi::Handle>) -> $crate::ffi::Status {
            handle.set($crate::ffi::new_handle())
        }
    )*};
}

/// Exports functions that return `$status`, and tell sweep that the script cannot be estimated.
macro_rules! refuse {
    ($status:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $crate::ffi::Status {
            $crate::events::refuse_call(stringify!($name));
            $status
        }
    )*};
}

pub(crate) use {create_handle, export, launch, refuse, succeed};
