//! What an op asks of the GPU, in the terms by which it is compared with the samples of a calibration.

use super::op::{HostMemory, Op, Tensor};

/// These write a tensor without reading the one that they are given.
const OVERWRITING: [&str; 5] = ["copy_", "fill_", "zero_", "normal_", "uniform_"];
/// These touch only the part of their first tensor that some indices choose.
const GATHERING: [&str; 5] = ["embedding", "index", "index_select", "gather", "nll_loss_forward"];
const SCATTERING: [&str; 5] = ["index_put_", "_index_put_impl_", "index_add_", "scatter_", "scatter_add_"];
const PRODUCTS: [&str; 9] =
    ["mm", "addmm", "bmm", "baddbmm", "_addmm_activation", "_scaled_mm", "_grouped_mm", "_int_mm", "addmm_"];

/// The units of the GPU that multiply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Arithmetic {
    Half,
    Tf32,
    #[default]
    Single,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Work {
    /// It is compared only with samples of this family.
    pub family: String,
    /// What makes PyTorch choose another kernel, the most telling first.
    pub traits: Vec<u8>,
    /// Logarithms of its sizes, each weighted by how much it changes a kernel's efficiency.
    pub position: Vec<f64>,
    pub operations: f64,
    pub arithmetic: Arithmetic,
    pub bytes: f64,
    /// How many kernels run one after the other, beyond the first.
    pub further_kernels: f64,
    /// How many tensors the host goes through, beyond the first.
    pub further_tensors: f64,
}

pub(super) const TRANSFER: &str = "transfer";

/// It is empty for an op that gives the GPU nothing to do.
pub(super) fn of(op: &Op) -> Vec<Work> {
    let whole = match op.name.as_str() {
        _ if op.tensors().all(|tensor| tensor.host.is_some() || tensor.elements() == 0.0) => Some(Vec::new()),
        "_to_copy" | "copy_" if op.tensors().any(|tensor| tensor.host.is_some()) => Some(vec![transfer(op)]),
        "convolution" | "_convolution" | "convolution_backward" => convolution(op),
        "_cudnn_rnn" | "_cudnn_rnn_backward" => recurrence(op).map(|work| vec![work]),
        name if PRODUCTS.contains(&name) => product(op).map(|work| vec![work]),
        name if name.starts_with("_scaled_dot_product") => attention(op).map(|work| vec![work]),
        _ => None,
    };
    whole.unwrap_or_else(|| vec![pass(op)])
}

fn ln(size: f64) -> f64 {
    size.max(1.0).ln()
}

fn arithmetic_of(op: &Op, tensor: &Tensor) -> Arithmetic {
    match tensor.element_bytes() {
        ..=2 => Arithmetic::Half,
        _ if op.flag("tf32") => Arithmetic::Tf32,
        _ => Arithmetic::Single,
    }
}

fn total_bytes<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> f64 {
    tensors.into_iter().map(Tensor::bytes).sum()
}

fn transfer(op: &Op) -> Work {
    let is_pinned = op.tensors().any(|tensor| tensor.host == Some(HostMemory::Pinned));
    let is_to_host = op.outputs.iter().any(|tensor| tensor.host.is_some());
    let bytes = op.tensors().map(Tensor::bytes).fold(f64::INFINITY, f64::min);
    Work { family: TRANSFER.into(), traits: vec![is_pinned.into(), is_to_host.into()], bytes, ..Work::default() }
}

fn product(op: &Op) -> Option<Work> {
    let has_addend = op.name.contains("add");
    let [left, right] = op.inputs.get(usize::from(has_addend)..)?.first_chunk()?;
    let result = op.outputs.first().filter(|_| left.shape.len() >= 2 && right.shape.len() >= 2)?;
    let (rows, inner, columns) = (left.length(-2), left.length(-1), right.length(-1));
    let arithmetic = arithmetic_of(op, left);
    // Tensor cores load 16 bytes at a time, unless a row does not start at such a boundary.
    let alignment = |matrix: &Tensor| {
        let row_stride = matrix.stride(matrix.shape.len() - 1).max(matrix.stride(matrix.shape.len() - 2));
        (row_stride * matrix.element_bytes()).trailing_zeros()
    };
    let is_aligned = arithmetic == Arithmetic::Single || [left, right, result].into_iter().all(|it| alignment(it) >= 4);
    let is_transposed = |matrix: &Tensor| f64::from(matrix.stride(matrix.shape.len() - 1) != 1);
    Some(Work {
        family: "product".into(),
        traits: vec![arithmetic as u8, is_aligned.into(), (op.name.contains("bmm") && left.length(0) > 1.0).into()],
        position: vec![
            0.5 * ln(rows.min(columns)),
            0.3 * ln(rows.max(columns)),
            0.5 * ln(inner),
            0.3 * is_transposed(left),
            0.3 * is_transposed(right),
        ],
        operations: 2.0 * left.elements() * columns,
        arithmetic,
        bytes: total_bytes([left, right, result]),
        ..Work::default()
    })
}

/// The result, or each gradient that is asked for. The bias takes a pass of its own.
fn convolution(op: &Op) -> Option<Vec<Work>> {
    let (input, weight) = (op.input("input")?, op.input("weight")?);
    let output = op.input("grad_output").or(op.outputs.first())?;
    let (groups, is_transposed) = (op.number("groups").max(1) as f64, op.flag("transposed"));
    let (narrow, wide) = if is_transposed { (output, input) } else { (input, output) };
    let window = weight.elements() / weight.length(0) / weight.length(1);
    let kind = match () {
        _ if groups > 1.0 && weight.length(1) == 1.0 => 0,
        _ if groups > 1.0 => 1,
        _ if narrow.length(1) < 8.0 => 2,
        _ if window == 1.0 => 3,
        _ => 4,
    };
    let arithmetic = arithmetic_of(op, input);
    let is_channels_last = input.is_channels_last() || weight.is_channels_last();
    let is_strided = op.number("stride") > 1;
    let work = |family: &str| Work {
        family: family.into(),
        traits: vec![
            kind,
            is_channels_last.into(),
            arithmetic as u8,
            is_strided.into(),
            (input.shape.len() > 4).into(),
        ],
        position: vec![
            0.7 * ln(narrow.length(1)),
            0.7 * ln(wide.length(1)),
            0.4 * ln(groups),
            0.8 * ln(window),
            0.3 * ln(wide.length(-1)),
            0.4 * ln(op.number("dilation") as f64),
            f64::from(wide.length(1) % 8.0 != 0.0),
        ],
        operations: 2.0 * wide.elements() * weight.length(1) * window,
        arithmetic,
        bytes: total_bytes([input, weight, output]),
        ..Work::default()
    };
    // A transposed convolution runs the kernel of an ordinary one's gradient, and the other way round.
    let [forward, backward] =
        if is_transposed { ["data gradient", "convolution"] } else { ["convolution", "data gradient"] };
    let channels = Tensor { shape: vec![output.length(1) as usize], strides: None, ..output.clone() };
    let parts = match op.list("output_mask") {
        &[of_input, of_weight, of_bias] => {
            let dimensions = (0..output.shape.len() as i64).filter(|&it| it != 1).collect();
            let options = [("dim".into(), dimensions)].into();
            let sum = Op { name: "sum".into(), inputs: vec![output.clone()], outputs: vec![channels], options };
            vec![(of_input != 0, work(backward)), (of_weight != 0, work("weight gradient")), (of_bias != 0, pass(&sum))]
        }
        _ => {
            let (inputs, outputs) = (vec![output.clone(), channels], vec![output.clone()]);
            let add = Op { name: "add".into(), inputs, outputs, ..Op::default() };
            vec![(true, work(forward)), (op.input("bias").is_some(), pass(&add))]
        }
    };
    Some(parts.into_iter().filter_map(|(is_wanted, work)| is_wanted.then_some(work)).collect())
}

fn attention(op: &Op) -> Option<Work> {
    let (query, key) = (op.input("query")?, op.input("key")?);
    let is_backward = op.name.ends_with("backward");
    let kernel = ["flash", "efficient", "cudnn"].iter().position(|name| op.name.contains(name))?;
    let has_mask = op.input("attn_bias").is_some_and(|mask| mask.elements() > 1.0);
    let products = if is_backward { 5.0 } else { 2.0 };
    let share = if op.flag("is_causal") { 0.5 } else { 1.0 };
    let arithmetic = arithmetic_of(op, query);
    Some(Work {
        family: if is_backward { "attention's gradient" } else { "attention" }.into(),
        traits: vec![arithmetic as u8, kernel as u8],
        position: vec![
            0.8 * ln(key.length(-2)),
            1.2 * ln(query.length(-1)),
            1.5 * f64::from(has_mask),
            1.5 * f64::from(op.flag("dropout_p")),
            0.7 * f64::from(op.flag("is_causal")),
        ],
        operations: 2.0 * products * share * query.elements() * key.length(-2),
        arithmetic,
        bytes: total_bytes([query, key]) * if is_backward { 4.0 } else { 2.0 },
        ..Work::default()
    })
}

fn recurrence(op: &Op) -> Option<Work> {
    let input = op.input("input")?;
    let weights: f64 = op.inputs.iter().filter(|it| it.name == "weight").map(Tensor::elements).sum();
    let tokens = input.elements() / input.length(-1);
    let length = match op.list("batch_sizes").len() {
        0 => input.length(op.number("batch_first")),
        packed => packed as f64,
    };
    let kernels = length * op.number("num_layers") as f64 * if op.flag("bidirectional") { 2.0 } else { 1.0 };
    let arithmetic = arithmetic_of(op, input);
    Some(Work {
        family: op.name.clone(),
        traits: vec![arithmetic as u8],
        position: vec![ln(op.number("hidden_size") as f64), 0.7 * ln(tokens / length), 0.5 * op.number("mode") as f64],
        operations: 2.0 * tokens * weights * if op.name.ends_with("backward") { 2.0 } else { 1.0 },
        arithmetic,
        bytes: input.bytes(),
        further_kernels: kernels,
        further_tensors: kernels,
    })
}

/// Any other op is taken to read each input and write each output once.
fn pass(op: &Op) -> Work {
    let name = op.name.as_str();
    let unread = usize::from(OVERWRITING.contains(&name) || name.ends_with("_like") || name.starts_with("new_"));
    let inputs = op.inputs.get(unread..).unwrap_or_default();
    let on_gpu = || inputs.iter().chain(&op.outputs).filter(|tensor| tensor.host.is_none());
    let largest = |tensors: &[Tensor]| tensors.iter().map(Tensor::bytes).fold(0.0, f64::max);
    let most_touched_bytes = match name {
        _ if GATHERING.contains(&name) => largest(&op.outputs).max(largest(inputs.get(1..).unwrap_or_default())),
        _ if SCATTERING.contains(&name) => largest(inputs.get(1..).unwrap_or_default()),
        _ => f64::INFINITY,
    };
    let scalar = Tensor::default();
    let main = on_gpu()
        .reduce(|first, other| if other.elements() > first.elements() { other } else { first })
        .unwrap_or(&scalar);

    let dimensions = if op.list("dim").is_empty() { &[-1] } else { op.list("dim") };
    let innermost = main.memory_order().first().copied();
    let is_along_memory = op.list("dim").is_empty() || dimensions.iter().any(|&it| main.index_of(it) == innermost);
    let is_image = main.shape.len() >= 4;
    let elements = |tensors: &[Tensor]| ln(tensors.iter().map(Tensor::elements).fold(0.0, f64::max));
    let widths = || on_gpu().filter(|it| it.elements() > 1.0).map(Tensor::element_bytes);
    let has_mixed_types = widths().any(|width| width != main.element_bytes());
    let family = match name.trim_end_matches('_') {
        "_to_copy" | "clone" => "copy",
        "zero" | "zeros" | "ones" | "full" | "zeros_like" | "ones_like" | "full_like" | "new_zeros" => "fill",
        family => family,
    };
    Work {
        family: family.into(),
        traits: vec![
            access(main, on_gpu()) as u8,
            is_along_memory.into(),
            main.is_channels_last().into(),
            has_mixed_types.into(),
            main.element_bytes() as u8,
        ],
        position: vec![
            0.4 * dimensions.iter().map(|&it| ln(main.length(it))).sum::<f64>(),
            if is_image { 0.4 * ln(main.length(1)) } else { 0.0 },
            if is_image { 0.2 * ln(main.length(0)) } else { 0.0 },
            0.4 * (elements(&op.outputs) - elements(inputs)),
            0.5 * ln(op.number("kernel_size") as f64),
            f64::from(op.flag("training") || op.flag("train")),
        ],
        bytes: on_gpu().map(|tensor| tensor.bytes().min(most_touched_bytes)).sum(),
        further_tensors: main.count.map_or(0.0, |count| count as f64 - 1.0),
        ..Work::default()
    }
}

/// How a kernel's tensors lie beside each other. PyTorch loads whole vectors only from those that are alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    Alike,
    Strided,
    Transposing,
}

fn access<'a>(main: &Tensor, tensors: impl Iterator<Item = &'a Tensor>) -> Access {
    let order = main.memory_order();
    let beside_main = |tensor: &Tensor| match tensor.memory_order() {
        _ if tensor.elements() <= 1.0 => Access::Alike,
        own if tensor.shape == main.shape && own.len() == order.len() && own.first() != order.first() => {
            Access::Transposing
        }
        own if tensor.shape == main.shape && own == order && tensor.is_dense() => Access::Alike,
        _ => Access::Strided,
    };
    tensors.map(beside_main).max().unwrap_or(Access::Alike)
}
