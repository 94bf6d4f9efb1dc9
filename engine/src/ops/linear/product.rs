//! The four matrix products that ops need, handed to cuBLAS or to the `gemm` crate.

use super::cpu;
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::launch::{Launch, LaunchWork, VECTOR};

/// `[rows, depth] × [depth, columns]`, row-major. All products of a batch share the left operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left_transposed: bool,
    pub right_transposed: bool,
}

impl Form {
    fn new(rows: usize, depth: usize, columns: usize) -> Self {
        Self { batch: 1, rows, columns, depth, left_transposed: false, right_transposed: false }
    }
}

/// `out = left × right + bias + addend`, where `addend` may be `out`.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub name: &'static str,
    pub form: Form,
    pub left: &'a Array,
    pub right: &'a Array,
    pub bias: Option<&'a Array>,
    pub addend: Option<&'a Array>,
    pub out: &'a Array,
}

impl Product<'_> {
    fn run(self, device: &Device, on_cpu: fn(Product<'_>)) -> Result<()> {
        match device.target() {
            Target::Cpu => device.on_cpu(|| on_cpu(self)),
            Target::Cuda => {
                let workspace = device.workspace()?;
                device.launch(|| self.work(), |gpu| gpu.multiply(&self, &workspace))
            }
        }
    }

    fn work(&self) -> LaunchWork {
        let Form { batch, rows, columns, depth, left_transposed, .. } = self.form;
        let operands = [self.left, self.right, self.out].into_iter().chain(self.addend);
        LaunchWork {
            is_aligned: [columns, if left_transposed { rows } else { depth }]
                .iter()
                .all(|it| it.is_multiple_of(VECTOR)),
            operations: 2 * batch * rows * columns * depth,
            sizes: vec![rows, columns, depth],
            ..LaunchWork::on(self.name, self.left.dtype(), operands)
        }
    }
}

/// `y = x × weightᵀ + bias + addend`.
pub(crate) fn project(
    device: &Device,
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    addend: Option<&Array>,
    y: &Array,
) -> Result<()> {
    let form = Form { right_transposed: true, ..Form::new(x.rows(), x.channels(), y.channels()) };
    let mut product = Product { name: "cublas_forward", form, left: x, right: weight, bias, addend, out: y };
    // cuBLAS can add a bias for any aligned shape, but not for every other.
    let aligned = form.depth.is_multiple_of(8) && form.columns.is_multiple_of(8);
    if let (Some(bias), Target::Cuda, false) = (bias, device.target(), aligned) {
        Launch::over("linear_bias", y.dtype(), y.len()).run(device, &[bias, &form.columns, &y.len(), &addend, y])?;
        product = Product { bias: None, addend: Some(y), ..product };
    }
    product.run(device, cpu::by_rows)
}

/// `dx = dy × weight + addend`.
pub(crate) fn backproject(
    device: &Device,
    dy: &Array,
    weight: &Array,
    addend: Option<&Array>,
    dx: &Array,
) -> Result<()> {
    let form = Form::new(dy.rows(), dy.channels(), dx.channels());
    Product { name: "cublas_input_gradient", form, left: dy, right: weight, bias: None, addend, out: dx }
        .run(device, cpu::by_rows)
}

/// `gradient += dyᵀ × x`, in f32.
pub(crate) fn add_weight_gradient(device: &Device, dy: &Array, x: &Array, gradient: &Array) -> Result<()> {
    let form = Form { left_transposed: true, ..Form::new(dy.channels(), x.rows(), x.channels()) };
    Product {
        name: "cublas_weight_gradient",
        form,
        left: dy,
        right: x,
        bias: None,
        addend: Some(gradient),
        out: gradient,
    }
    .run(device, cpu::by_depth)
}

/// Multiplies a square matrix onto one side of `x`, which has `inner` values after that side.
pub(crate) fn mix(device: &Device, matrix: &Array, x: &Array, inner: usize, out: &Array) -> Result<()> {
    // Some of cuBLAS's kernels count a batch in the grid's z, which ends at 65,535.
    const MAX_BATCH: usize = 1 << 15;
    let side = matrix.channels();
    let (each, count) = (side * inner, x.len() / (side * inner));
    for first in (0..count).step_by(MAX_BATCH) {
        let form = Form { batch: MAX_BATCH.min(count - first), ..Form::new(side, side, inner) };
        let [right, out] = &[x, out].map(|array| array.part(first * each, [form.batch * each]));
        Product { name: "cublas_mix", form, left: matrix, right, bias: None, addend: None, out }
            .run(device, cpu::by_batch)?;
    }
    Ok(())
}
