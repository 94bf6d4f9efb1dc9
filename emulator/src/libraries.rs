//! Asks the dynamic loader about the libraries in this process.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs;
use std::ops::Range;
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

/// Calls a function of the real library of this name, whose parameters have the types given.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        static ADDRESS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let find = || $crate::libraries::function($library, stringify!($name)).expect("the caller has loaded it");
        let address = *ADDRESS.get_or_init(find);
        // SAFETY: the types are those of the library's header, and the arguments are the caller's own or point to locals.
        let function = unsafe { std::mem::transmute::<usize, extern "C" fn($($type),*) -> $result>(address) };
        function($($argument),*)
    }};
}
pub(crate) use call;

/// The addresses at which the library whose path has this end is mapped.
pub fn addresses_of(file: &str) -> Range<usize> {
    addresses_in(&fs::read_to_string("/proc/self/maps").unwrap_or_default(), file)
}

/// Each line of `maps` begins with `START-END`, and they are in order.
fn addresses_in(maps: &str, file: &str) -> Range<usize> {
    let lines = maps.lines().filter(|line| line.ends_with(file));
    let bounds = lines.flat_map(|line| line.split([' ', '-']).take(2));
    let bounds: Vec<usize> = bounds.filter_map(|bound| usize::from_str_radix(bound, 16).ok()).collect();
    bounds.first().copied().unwrap_or(0)..bounds.last().copied().unwrap_or(0)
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
    let frames = return_addresses::<MOST_FRAMES>().into_iter().filter_map(frame_at);
    frames.skip_while(|frame| frame.library.starts_with("libcuda.so"))
}

/// Those of the innermost calls on this thread's stack. Zeros follow the last.
pub fn return_addresses<const COUNT: usize>() -> [usize; COUNT] {
    let mut addresses = [0; COUNT];
    // SAFETY: the array has room for that many.
    unsafe { backtrace(addresses.as_mut_ptr(), COUNT as c_int) };
    addresses
}

pub fn frame_at(address: usize) -> Option<Frame> {
    let mut info = AddressInfo { file: null(), file_start: 0, symbol: null(), symbol_start: 0 };
    // SAFETY: `dladdr` takes any address. It leaves the names null, or points them at the loader's own strings.
    let (file, function) = unsafe {
        dladdr(address, &mut info);
        let text = |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        (text(info.file)?, text(info.symbol))
    };
    Some(Frame { library: file.rsplit('/').next()?.into(), function })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_spans_all_its_mappings() {
        let maps = "10-20 r--p 0 0:0 1 /a/x.so\n20-3f r-xp 0 0:0 1 /a/x.so\n40-50 r-xp 0 0:0 2 /a/y.so\n";
        assert_eq!(addresses_in(maps, "/x.so"), 0x10..0x3f);
        assert!(addresses_in(maps, "/z.so").is_empty());
    }
}
