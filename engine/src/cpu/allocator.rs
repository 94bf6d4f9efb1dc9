//! The process's global allocator, which counts real sizes and real frees.
//!
//! *Allocated* is the bytes of the blocks that [`zeroed_buffer`] made. *Reserved* is what a cap limits: every byte on
//! the heap, or after [`reserve_buffers_only`] the pages of those blocks. A byte in front of each block says whether
//! it is a buffer, another block, or the journal's, which is not counted at all.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::error::{Error, Result, mebibytes};
use crate::hardware::{Meters, Peaks};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

static ALLOCATED: Counter = Counter::new();
static BUFFER_PAGES: Counter = Counter::new();
static HEAP: Counter = Counter::new();
/// The part of the heap that is not buffers.
static OTHER: Counter = Counter::new();
static CAP: AtomicU64 = AtomicU64::new(u64::MAX);
static CAPS_EVERY_BLOCK: AtomicBool = AtomicBool::new(false);
static RESERVES_BUFFERS_ONLY: AtomicBool = AtomicBool::new(false);

/// The room in front of a block, for the byte that gives its class.
const FRONT_BYTES: usize = 16;
const PAGE_BYTES: u64 = 4096;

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
    /// Calls `count` with each counter that a block of this class and size adds to, and with how much it adds.
    fn for_each_counter(self, bytes: u64, count: impl Fn(&Counter, u64)) {
        match self {
            Self::Buffer => {
                count(&HEAP, bytes);
                count(&ALLOCATED, bytes);
                count(&BUFFER_PAGES, in_whole_pages(bytes));
            }
            Self::Other => {
                count(&HEAP, bytes);
                count(&OTHER, bytes);
            }
            Self::Uncounted => {}
        }
    }
}

/// The bytes of the pages that a buffer fills, together with the room in front of it.
pub(crate) fn in_whole_pages(bytes: u64) -> u64 {
    bytes.saturating_add(FRONT_BYTES as u64).div_ceil(PAGE_BYTES).saturating_mul(PAGE_BYTES)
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

    fn subtract(&self, bytes: u64) {
        self.now.fetch_sub(bytes, Relaxed);
    }
}

struct Counting;

impl Counting {
    /// The layout with room for the marker in front, and how far in the caller's block starts.
    fn marked(layout: Layout) -> Option<(Layout, usize)> {
        let front = layout.align().max(FRONT_BYTES);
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
        class.for_each_counter(bytes, Counter::add);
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
            pointer.sub(1).cast::<Class>().read().for_each_counter(layout.size() as u64, Counter::subtract);
            System.dealloc(pointer.sub(front), marked);
        }
    }
}

fn reserved() -> &'static Counter {
    if RESERVES_BUFFERS_ONLY.load(Relaxed) { &BUFFER_PAGES } else { &HEAP }
}

fn exceeds_cap(bytes: u64) -> bool {
    let more = if RESERVES_BUFFERS_ONLY.load(Relaxed) { in_whole_pages(bytes) } else { bytes };
    reserved().now.load(Relaxed).saturating_add(more) > CAP.load(Relaxed)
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

/// A buffer is fresh from the kernel, and faulting it in by small pages costs more than most ops.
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
    RESERVES_BUFFERS_ONLY.store(false, Relaxed);
}

/// Leaves the rest of the heap out of reserved memory and of the cap. Its peak depends on how the threads happen to
/// interleave, so a batch near the cap would pass in one run and fail in the next. `set_cap` turns this off.
pub(crate) fn reserve_buffers_only() {
    RESERVES_BUFFERS_ONLY.store(true, Relaxed);
}

/// For code whose tensors are no buffers of ours: any block over the cap ends the process. `set_cap` turns it off.
pub(crate) fn cap_every_block(on: bool) {
    CAPS_EVERY_BLOCK.store(on, Relaxed);
}

pub(crate) fn check_cap() -> Result<()> {
    if reserved().peak.load(Relaxed) > CAP.load(Relaxed) { Err(over_the_cap()) } else { Ok(()) }
}

pub(crate) fn reset_peaks() {
    for counter in [&ALLOCATED, &BUFFER_PAGES, &HEAP, &OTHER] {
        counter.peak.store(counter.now.load(Relaxed), Relaxed);
    }
}

pub(crate) fn peaks() -> Peaks {
    Peaks {
        allocated: ALLOCATED.peak.load(Relaxed),
        reserved: reserved().peak.load(Relaxed),
        outside_pool: RESERVES_BUFFERS_ONLY.load(Relaxed).then(|| OTHER.peak.load(Relaxed)),
        now: Meters { allocated: allocated_now(), reserved: reserved().now.load(Relaxed), free: None },
    }
}

pub(crate) fn allocated_now() -> u64 {
    ALLOCATED.now.load(Relaxed)
}
