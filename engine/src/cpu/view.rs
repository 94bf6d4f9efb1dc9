//! An array's values as CPU code sees them: f32 going in and out, whatever they are stored as.

use std::marker::PhantomData;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use crate::Precision;
use crate::array::Array;

/// Every access is a bounds-checked copy, and no reference into the array outlives one. Threads share a view freely
/// under one rule, the same as for a CUDA kernel: what one tile writes, no other tile of that op reads or writes.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    address: usize,
    len: usize,
    dtype: Precision,
    values: PhantomData<&'a [u32]>,
}

impl Array {
    /// For code inside `Device::on_cpu` only.
    pub fn view(&self) -> View<'_> {
        View { address: self.address(), len: self.len(), dtype: self.dtype(), values: PhantomData }
    }

    /// The same for an array that may be strided: everything from its first value to its last.
    pub fn span_view(&self) -> View<'_> {
        let span = self.span();
        View { address: span.address(), len: span.len(), dtype: span.dtype(), values: PhantomData }
    }
}

impl<'a> View<'a> {
    pub fn over(words: &'a mut [u32], dtype: Precision) -> Self {
        let len = size_of_val(words) / dtype.size();
        Self { address: words.as_mut_ptr().expose_provenance(), len, dtype, values: PhantomData }
    }

    pub fn len(self) -> usize {
        self.len
    }

    fn pointer<T>(self, start: usize, len: usize) -> *mut T {
        assert!(start + len <= self.len, "values {start}..{} lie outside an array of {}", start + len, self.len);
        std::ptr::with_exposed_provenance_mut(self.address + start * self.dtype.size())
    }

    #[inline]
    pub fn get(self, index: usize) -> f32 {
        // SAFETY: the index is checked, holds a value of this type, and no other thread writes it meanwhile.
        unsafe {
            match self.dtype {
                Precision::F32 => *self.pointer(index, 1),
                Precision::F16 => (*self.pointer::<f16>(index, 1)).to_f32(),
                Precision::Bf16 => (*self.pointer::<bf16>(index, 1)).to_f32(),
            }
        }
    }

    pub fn read_into(self, start: usize, out: &mut [f32]) {
        use std::slice::from_raw_parts;
        let len = out.len();
        // SAFETY: the range is checked, holds values of this type, and no other thread writes it meanwhile.
        unsafe {
            match self.dtype {
                Precision::F32 => out.copy_from_slice(from_raw_parts(self.pointer(start, len), len)),
                Precision::F16 => from_raw_parts::<f16>(self.pointer(start, len), len).convert_to_f32_slice(out),
                Precision::Bf16 => widen(from_raw_parts(self.pointer(start, len), len), out),
            }
        }
    }

    pub fn write(self, start: usize, values: &[f32]) {
        use std::slice::from_raw_parts_mut;
        let len = values.len();
        // SAFETY: the range is checked, holds values of this type, and no other thread touches it meanwhile.
        unsafe {
            match self.dtype {
                Precision::F32 => from_raw_parts_mut(self.pointer(start, len), len).copy_from_slice(values),
                Precision::F16 => {
                    from_raw_parts_mut::<f16>(self.pointer(start, len), len).convert_from_f32_slice(values)
                }
                Precision::Bf16 => narrow(values, from_raw_parts_mut(self.pointer(start, len), len)),
            }
        }
    }

    pub fn read(self, range: Range<usize>) -> Vec<f32> {
        let mut out = vec![0.0; range.len()];
        self.read_into(range.start, &mut out);
        out
    }

    pub fn read_all(self) -> Vec<f32> {
        self.read(0..self.len)
    }

    /// Whole rows of `width` values.
    pub fn read_rows(self, rows: &Range<usize>, width: usize) -> Vec<f32> {
        self.read(rows.start * width..rows.end * width)
    }

    /// Writes `values` plus the same range of `addend`, which may be this array.
    pub fn write_sum(self, start: usize, mut values: Vec<f32>, addend: Option<View<'_>>) {
        if let Some(addend) = addend {
            let more = addend.read(start..start + values.len());
            super::math::add_scaled(&mut values, 1.0, &more);
        }
        self.write(start, &values);
    }

    /// Adds to every value, as a backward pass does to a parameter's gradient.
    pub fn add(self, values: &[f64]) {
        self.write_sum(0, values.iter().map(|&value| value as f32).collect(), Some(self));
    }

    pub fn fill_bytes(self, byte: u8) {
        // SAFETY: the range is the view's own, and any bytes are a valid float.
        unsafe { self.pointer::<u8>(0, self.len).write_bytes(byte, self.len * self.dtype.size()) }
    }

    pub fn copy_from(self, other: View<'_>) {
        assert_eq!(self.dtype, other.dtype);
        // SAFETY: both ranges are checked.
        unsafe { self.pointer::<u8>(0, self.len).copy_from(other.pointer(0, self.len), self.len * self.dtype.size()) }
    }
}

#[multiversion(targets = "simd")]
fn widen(values: &[bf16], out: &mut [f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        *out = value.to_f32();
    }
}

#[multiversion(targets = "simd")]
fn narrow(values: &[f32], out: &mut [bf16]) {
    for (out, &value) in out.iter_mut().zip(values) {
        *out = bf16::from_f32(value);
    }
}
