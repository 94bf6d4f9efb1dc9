//! Asks the dynamic loader about the libraries in this process.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null;

const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;
const MOST_FRAMES: usize = 64;

#[repr(C)]
struct AddressInfo {
    file: *const c_char,
    file_start: usize,
    symbol: *const c_char,
    symbol_start: usize,
}

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> usize;
    fn dladdr(address: usize, info: &mut AddressInfo) -> c_int;
    fn backtrace(addresses: *mut usize, capacity: c_int) -> c_int;
}

/// The address of a function of a library that is loaded already. Asked by name, a library gives its own function, and
/// not the emulator's.
pub fn function(library: &CStr, name: &str) -> Option<usize> {
    let name = CString::new(name).ok()?;
    // SAFETY: both names end in a zero, and with RTLD_NOLOAD no library's code is run.
    let address = unsafe {
        let library = dlopen(library.as_ptr(), RTLD_LAZY | RTLD_NOLOAD);
        if library.is_null() { 0 } else { dlsym(library, name.as_ptr()) }
    };
    (address != 0).then_some(address)
}

/// A call that is under way.
pub struct Frame {
    /// The name of the library's file.
    pub library: String,
    /// Only a function that the library exports has a name.
    pub function: Option<String>,
}

/// The calls on this thread's stack that led into the emulator, innermost first. Naming one takes a millisecond in
/// PyTorch's large libraries, so each is named only when it is asked for.
pub fn callers() -> impl Iterator<Item = Frame> {
    let mut addresses = [0; MOST_FRAMES];
    // SAFETY: the array has room for that many.
    let count = unsafe { backtrace(addresses.as_mut_ptr(), MOST_FRAMES as c_int) };
    let frames = addresses.into_iter().take(count as usize).filter_map(frame_at);
    frames.skip_while(|frame| frame.library.starts_with("libcuda.so"))
}

fn frame_at(address: usize) -> Option<Frame> {
    let mut info = AddressInfo { file: null(), file_start: 0, symbol: null(), symbol_start: 0 };
    // SAFETY: `dladdr` takes any address. It leaves the names null, or points them at the loader's own strings.
    let (file, function) = unsafe {
        dladdr(address, &mut info);
        let text = |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        (text(info.file)?, text(info.symbol))
    };
    Some(Frame { library: file.rsplit('/').next()?.into(), function })
}
