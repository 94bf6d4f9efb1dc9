//! Which GPUs an extension's kernels were compiled for.
//!
//! nvcc packs the kernels of each source file into a fat binary, with one image for each architecture. A library
//! registers those as it is loaded, and a real GPU fails the launch of a kernel for which it finds no image.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::slice;
use std::sync::Mutex;

use crate::ffi::{Handle, lock};

const MAGIC: u64 = 0xBA55_ED50;
const HEADER_BYTES: usize = 16;

// The kinds of image.
const PTX: u64 = 1;
const MACHINE_CODE: u64 = 2;

// An image's flags.
const FOR_ONE_ARCHITECTURE: u64 = 1 << 20;
const FOR_ONE_FAMILY: u64 = 1 << 21;

/// The address of each kernel's fat binary, by that of its function on the host. Nothing is read before a launch.
static KERNELS: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());

pub fn register(kernel: usize, fat_binary: Handle) {
    lock(&KERNELS).insert(kernel, fat_binary);
}

/// The images that hold a kernel. There are none if it was loaded in another way, or its format is not known here.
pub fn images_of(kernel: usize) -> Vec<Image> {
    let Some(address) = lock(&KERNELS).get(&kernel).copied() else { return Vec::new() };
    // SAFETY: the kernel's library is loaded, and a fat binary is as long as its header says.
    let read = |bytes| unsafe { slice::from_raw_parts(std::ptr::with_exposed_provenance(address), bytes) };
    let header = read(HEADER_BYTES);
    match (number(header, 0, 4), number(header, 6, 2), number(header, 8, 8)) {
        (Some(MAGIC), Some(start), Some(bytes)) => images_in(&read((start + bytes) as usize)[start as usize..]),
        _ => Vec::new(),
    }
}

/// Each image follows a header of its own.
fn images_in(mut rest: &[u8]) -> Vec<Image> {
    let mut next = || {
        let [kind, header_bytes, bytes, architecture, flags] =
            [(0, 2), (4, 4), (8, 8), (28, 4), (40, 8)].map(|(offset, bytes)| number(rest, offset, bytes));
        rest = rest.get((header_bytes?.max(1) + bytes?) as usize..)?;
        Some((kind?, Image { is_ptx: kind? == PTX, architecture: architecture? as c_int, flags: flags? }))
    };
    let images = std::iter::from_fn(&mut next);
    images.filter_map(|(kind, image)| matches!(kind, PTX | MACHINE_CODE).then_some(image)).collect()
}

fn number(bytes: &[u8], offset: usize, length: usize) -> Option<u64> {
    Some(bytes.get(offset..offset + length)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

pub struct Image {
    is_ptx: bool,
    /// 90 for sm_90.
    pub architecture: c_int,
    flags: u64,
}

impl Image {
    /// Machine code runs on later GPUs of its generation, and PTX on all later ones, unless nvcc's name for the
    /// architecture ends in `a`, for that one alone, or in `f`, for its generation.
    pub fn runs_on(&self, architecture: c_int) -> bool {
        let is_same_generation = self.architecture / 10 == architecture / 10;
        match self.suffix() {
            "a" => self.architecture == architecture,
            suffix => self.architecture <= architecture && (is_same_generation || (self.is_ptx && suffix.is_empty())),
        }
    }

    fn suffix(&self) -> &'static str {
        match self.flags {
            flags if flags & FOR_ONE_ARCHITECTURE != 0 => "a",
            flags if flags & FOR_ONE_FAMILY != 0 => "f",
            _ => "",
        }
    }
}

/// Lists the images under nvcc's names for them.
pub fn names(images: &[Image]) -> String {
    let sorted: BTreeSet<_> = images.iter().map(|image| (image.is_ptx, image.architecture, image.suffix())).collect();
    let name = |(is_ptx, number, suffix)| format!("{}_{number}{suffix}", if is_ptx { "compute" } else { "sm" });
    sorted.into_iter().map(name).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_runs_on_the_gpus_that_its_name_promises() {
        let cases: [(_, _, _, _, &[c_int]); 5] = [
            (false, 86, 0, "sm_86", &[86, 89]),
            (true, 89, 0, "compute_89", &[89, 90, 100, 103, 120]),
            (true, 90, FOR_ONE_ARCHITECTURE, "compute_90a", &[90]),
            (false, 100, FOR_ONE_ARCHITECTURE, "sm_100a", &[100]),
            (true, 100, FOR_ONE_FAMILY, "compute_100f", &[100, 103]),
        ];
        for (is_ptx, architecture, flags, name, expected) in cases {
            let image = Image { is_ptx, architecture, flags };
            let gpus: Vec<_> = [80, 86, 89, 90, 100, 103, 120].into_iter().filter(|&gpu| image.runs_on(gpu)).collect();
            assert_eq!((names(&[image]).as_str(), &gpus[..]), (name, expected));
        }
    }
}
