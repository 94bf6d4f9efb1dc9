//! The process's global allocator, which counts real sizes and real frees.
//!
//! *Reserved* is every byte on the heap, and is what a cap limits. *Allocated* is the part made by [`zeroed_buffer`].
//! A byte in front of each block says which it is, or that it is the journal's and counts as neither.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::error::{Error, Result, mebibytes};
use crate::hardware::{Meters, Peaks};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

static ALLOCATED: Counter = Counter::new();
static RESERVED: Counter = Counter::new();
static CAP: AtomicU64 = AtomicU64::new(u64::MAX);
static CAPS_EVERY_BLOCK: AtomicBool = AtomicBool::new(false);

thread_local! {
    static MAKING: Cell<Class> = const { Cell::new(Class::Other) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Class {
    Buffer,
    Other,
    Uncounted,
}

impl Class {
    fn counters(self) -> &'static [&'static Counter] {
        static BOTH: [&Counter; 2] = [&RESERVED, &ALLOCATED];
        match self {
            Self::Buffer => &BOTH,
            Self::Other => &BOTH[..1],
            Self::Uncounted => &[],
        }
    }
}

struct Counter {
    now: AtomicU64,
    peak: AtomicU64,
}

impl Counter {
    const fn new() -> Self {
        Self { now: AtomicU64::new(0), peak: AtomicU64::new(0) }
    }

    fn add(&self, bytes: u64) {
        let now = self.now.fetch_add(bytes, Relaxed) + bytes;
        if now > self.peak.load(Relaxed) {
            self.peak.fetch_max(now, Relaxed);
        }
    }
}

struct Counting;

impl Counting {
    /// The layout with room for the marker in front, and how far in the caller's block starts.
    fn marked(layout: Layout) -> Option<(Layout, usize)> {
        let front = layout.align().max(16);
        Some((Layout::from_size_align(layout.size().checked_add(front)?, front).ok()?, front))
    }

    /// Only buffers are refused at the cap, since Rust aborts when any other allocation fails. The rest are caught
    /// by `check_cap` after the op that made them.
    fn allocate(layout: Layout, from_system: impl FnOnce(Layout) -> *mut u8) -> *mut u8 {
        let (bytes, class) = (layout.size() as u64, MAKING.get());
        let Some((marked, front)) = Self::marked(layout) else { return std::ptr::null_mut() };
        let is_capped = class == Class::Buffer || class == Class::Other && CAPS_EVERY_BLOCK.load(Relaxed);
        if is_capped && exceeds_cap(bytes) {
            return std::ptr::null_mut();
        }
        let block = from_system(marked);
        if block.is_null() {
            return block;
        }
        class.counters().iter().for_each(|counter| counter.add(bytes));
        // SAFETY: the block has `front` bytes before the caller's part.
        unsafe {
            block.add(front - 1).cast::<Class>().write(class);
            block.add(front)
        }
    }
}

// SAFETY: every block comes from `System` under `marked(layout)` and goes back under the same layout, and `front` is
// a multiple of the alignment that was asked for.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::allocate(layout, |marked| unsafe { System.alloc(marked) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        Self::allocate(layout, |marked| unsafe { System.alloc_zeroed(marked) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let Some((marked, front)) = Self::marked(layout) else { return };
        unsafe {
            for counter in pointer.sub(1).cast::<Class>().read().counters() {
                counter.now.fetch_sub(layout.size() as u64, Relaxed);
            }
            System.dealloc(pointer.sub(front), marked);
        }
    }
}

fn exceeds_cap(more: u64) -> bool {
    RESERVED.now.load(Relaxed).saturating_add(more) > CAP.load(Relaxed)
}

fn over_the_cap() -> Error {
    Error::OutOfMemory(format!("out of memory under the cap of {}", mebibytes(CAP.load(Relaxed))))
}

/// A block that counts as allocated, or an error where Rust would abort.
///
/// # Safety
/// Zero bytes must be a valid `T`.
pub(super) unsafe fn zeroed_buffer<T>(len: usize) -> Result<Vec<T>> {
    let refused = || Error::HostOutOfMemory("the host is out of memory".into());
    let layout = Layout::array::<T>(len).map_err(|_| refused())?;
    if layout.size() == 0 {
        return Ok(Vec::new());
    }
    let before = MAKING.replace(Class::Buffer);
    // SAFETY: the size is not zero. The allocator is named, since the compiler takes `alloc::alloc_zeroed` for a
    // function that reads no flag of ours.
    let block = unsafe { ALLOCATOR.alloc_zeroed(layout) };
    MAKING.set(before);
    if block.is_null() {
        return Err(if exceeds_cap(layout.size() as u64) { over_the_cap() } else { refused() });
    }
    prefer_huge_pages(block, layout.size());
    // SAFETY: the block is the global allocator's, with the layout of `len` valid values.
    Ok(unsafe { Vec::from_raw_parts(block.cast(), len, len) })
}

/// Buffers are fresh from the kernel in each step, and faulting them in by small pages costs more than most ops.
fn prefer_huge_pages(block: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skip = block.align_offset(HUGE_PAGE);
    let whole = bytes.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    #[cfg(target_os = "linux")]
    if whole > 0 {
        // SAFETY: the range lies inside the block, and this advice changes no contents. A refusal costs only speed.
        unsafe { libc::madvise(block.add(skip).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

/// What `run` puts on the heap is neither metered nor capped. It is for records of a run, which must not change it.
pub(crate) fn uncounted<T>(run: impl FnOnce() -> T) -> T {
    struct Restore(Class);
    impl Drop for Restore {
        fn drop(&mut self) {
            MAKING.set(self.0);
        }
    }
    let _restore = Restore(MAKING.replace(Class::Uncounted));
    run()
}

pub(crate) fn set_cap(cap: Option<u64>) {
    CAP.store(cap.unwrap_or(u64::MAX), Relaxed);
    cap_every_block(false);
}

/// For code whose tensors are no buffers of ours: any block over the cap ends the process. `set_cap` turns it off.
pub(crate) fn cap_every_block(on: bool) {
    CAPS_EVERY_BLOCK.store(on, Relaxed);
}

pub(crate) fn check_cap() -> Result<()> {
    if RESERVED.peak.load(Relaxed) > CAP.load(Relaxed) { Err(over_the_cap()) } else { Ok(()) }
}

pub(crate) fn reset_peaks() {
    for counter in [&ALLOCATED, &RESERVED] {
        counter.peak.store(counter.now.load(Relaxed), Relaxed);
    }
}

pub(crate) fn peaks() -> Peaks {
    let now = Meters { allocated: allocated_now(), reserved: RESERVED.now.load(Relaxed), free: None };
    Peaks { allocated: ALLOCATED.peak.load(Relaxed), reserved: RESERVED.peak.load(Relaxed), outside_pool: None, now }
}

pub(crate) fn allocated_now() -> u64 {
    ALLOCATED.now.load(Relaxed)
}
