use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::Precision::{Bf16, F32};
use crate::array::{MAX_RANK, Shape};
use crate::device::Device;
use crate::ledger::Kind;
use crate::ops::{Conv3x3, Linear, Loss, resize};
use crate::params::Scope;
use crate::tape::Grad;
use crate::testing::twin::{self, Exact};
use crate::testing::{Case, Checks, Operand, on_each_device};
use crate::{Error, Hardware, Result, Target, Tensor};

on_each_device!(arithmetic_matches, sums_match, running_sums_match, chains_of_views_match, kinks_have_no_slope);

/// An op on the result so far. Those of two tensors take the second operand.
#[derive(Clone, Debug)]
enum Step {
    Add,
    Sub,
    Mul,
    Square,
    Abs,
    Relu,
    Scale,
    /// Times itself in f32, and back.
    WideSquare,
    Cumsum,
    Sum(usize),
    Mean,
    Unsqueeze(usize),
    Reshape(Vec<usize>),
    Expand(Vec<usize>),
    Narrow(usize, usize, usize),
    /// The second half of this side less twice the first.
    Halves(usize),
}

impl Step {
    fn run(&self, x: Tensor, others: &[Tensor]) -> Result<Tensor> {
        match *self {
            Self::Add => x.add(&others[0]),
            Self::Sub => x.sub(&others[0]),
            Self::Mul => x.mul(&others[0]),
            Self::Square => x.clone().mul(&x),
            Self::Abs => x.abs(),
            Self::Relu => x.relu(),
            Self::Scale => x.scale(-1.5),
            Self::WideSquare => x.clone().into_f32()?.mul(&x.into_f32()?)?.into_trial_precision(),
            Self::Cumsum => x.cumsum(),
            Self::Sum(side) => x.sum(side),
            Self::Mean => x.mean(),
            Self::Unsqueeze(side) => x.unsqueeze(side),
            Self::Reshape(ref sides) => x.reshape(sides),
            Self::Expand(ref sides) => x.expand(sides),
            Self::Narrow(side, start, len) => x.narrow(side, start, len),
            Self::Halves(side) => {
                let halves = x.split(side, &[x.shape()[side] / 2; 2])?;
                halves[1].clone().sub(&halves[0].clone().scale(2.0)?)
            }
        }
    }

    fn twin(&self, x: &Exact, others: &[Exact]) -> twin::Result {
        match *self {
            Self::Add => x.broadcast_add(&others[0]),
            Self::Sub => x.broadcast_sub(&others[0]),
            Self::Mul => x.broadcast_mul(&others[0]),
            Self::Square | Self::WideSquare => x.sqr(),
            Self::Abs => x.abs(),
            Self::Relu => x.relu(),
            Self::Scale => x * -1.5,
            // candle's own takes a square matrix as wide as the row.
            Self::Cumsum => {
                let (last, len) = (x.rank() - 1, x.dim(x.rank() - 1)?);
                let mut distances = (0..).map(|power| 1 << power).take_while(|&distance| distance < len);
                distances.try_fold(x.contiguous()?, |x, by| &x + x.pad_with_zeros(last, by, 0)?.narrow(last, 0, len)?)
            }
            Self::Sum(_) if x.rank() == 1 => x.sum_keepdim(0),
            Self::Sum(side) => x.sum(side),
            Self::Mean => x.mean_all()?.reshape(1),
            Self::Unsqueeze(side) => x.unsqueeze(side),
            Self::Reshape(ref sides) => x.reshape(&sides[..]),
            Self::Expand(ref sides) => x.broadcast_as(&sides[..]),
            Self::Narrow(side, start, len) => x.narrow(side, start, len),
            Self::Halves(side) => x.chunk(2, side).and_then(|halves| &halves[1] - (&halves[0] * 2.0)?),
        }
    }
}

fn check(checks: &Checks, shapes: &[[usize; 4]], steps: &[Step]) {
    // Values that mostly cancel would leave a sum with nothing but rounding errors to compare.
    let mean = if steps.iter().any(|step| matches!(step, Step::Abs | Step::Relu)) { 0.0 } else { 0.25 };
    checks.op(
        &format!("{steps:?}"),
        &shapes.iter().map(|&shape| Operand::Spread(shape, mean, 1.0)).collect::<Vec<_>>(),
        |_| (),
        |(), mut inputs| {
            let first = inputs.remove(0);
            steps.iter().try_fold(first, |x, step| step.run(x, &inputs))?.contiguous()
        },
        |inputs, _| steps.iter().try_fold(inputs[0].clone(), |x, step| step.twin(&x, &inputs[1..])),
    );
}

fn arithmetic_matches(checks: &Checks) {
    for shape in [[1, 1, 1, 1], [2, 3, 5, 7], [3, 1, 9, 16], [1, 2, 3, 3001], [1, 1, 9, 2056]] {
        for step in [Step::Square, Step::Abs, Step::Relu, Step::Scale, Step::WideSquare] {
            check(checks, &[shape], std::slice::from_ref(&step));
            check(checks, &[shape], &[Step::Narrow(3, shape[3] / 2, shape[3].div_ceil(2)), step]);
        }
    }
    for step in [Step::Add, Step::Sub, Step::Mul] {
        for shapes in [
            [[2, 3, 5, 7]; 2],
            [[1, 5, 40, 1], [1, 5, 1, 40]],
            [[1, 3, 1, 37], [1, 3, 37, 1]],
            [[3, 1, 4, 1], [1, 5, 1, 8]],
            [[2, 9, 70, 24], [1, 1, 1, 24]],
            [[1, 1, 1, 1], [2, 3, 50, 16]],
        ] {
            check(checks, &shapes, std::slice::from_ref(&step));
        }
        check(checks, &[[1, 1, 3, 8], [1, 1, 3, 8]], &[Step::Reshape(vec![3, 8]), step.clone()]);
        check(checks, &[[1, 1, 1, 8], [2, 1, 3, 1]], &[Step::Reshape(vec![8]), step.clone()]);
        check(checks, &[[2, 3, 1, 8], [3, 1, 2, 1]], &[Step::Reshape(vec![2, 1, 3, 1, 8]), step]);
    }
}

fn sums_match(checks: &Checks) {
    for shape in [[1, 1, 1, 1], [3, 5, 7, 9], [2, 70, 3, 32], [1, 2, 3, 4500], [1, 2101, 1, 3], [1, 1, 2, 9001]] {
        (0..4).for_each(|side| check(checks, &[shape], &[Step::Sum(side)]));
        check(checks, &[shape], &[Step::Mean]);
        check(checks, &[shape], &[Step::Narrow(3, 0, shape[3].div_ceil(2)), Step::Mean]);
    }
    check(checks, &[[1, 1, 1, 40]], &[Step::Reshape(vec![40]), Step::Sum(0)]);
    check(checks, &[[2, 1, 3, 1]], &[Step::Expand(vec![2, 5, 3, 16]), Step::Sum(3)]);
    check(checks, &[[2, 1, 3, 1]], &[Step::Expand(vec![2, 5, 3, 16]), Step::Sum(2)]);
}

fn running_sums_match(checks: &Checks) {
    for [rows, len] in [[1, 1], [300, 3], [70, 8], [67, 32], [5, 77], [9, 384], [3, 1032], [2, 17_001]] {
        check(checks, &[[1, 1, rows, len]], &[Step::Cumsum]);
    }
    check(checks, &[[2, 3, 4, 48]], &[Step::Narrow(3, 8, 32), Step::Narrow(1, 1, 2), Step::Cumsum]);
    check(checks, &[[2, 3, 4, 1]], &[Step::Expand(vec![2, 3, 4, 24]), Step::Cumsum]);
}

/// A step that suits a tensor of these sides.
fn random_step(rng: &mut impl Rng, sides: &[usize]) -> Step {
    let side = rng.random_range(0..sides.len());
    match rng.random_range(0..9) {
        0 | 1 if sides.len() < MAX_RANK => Step::Unsqueeze(rng.random_range(0..=sides.len())),
        2 | 3 => Step::Expand(sides.iter().map(|&len| if len == 1 { rng.random_range(1..4) } else { len }).collect()),
        4 => {
            let start = rng.random_range(0..sides[side].div_ceil(2));
            Step::Narrow(side, start, rng.random_range(1..=sides[side] - start))
        }
        5 if sides[side].is_multiple_of(2) => Step::Halves(side),
        6 if sides.len() > 2 => Step::Sum(side),
        _ => {
            let mut left: usize = sides.iter().product();
            let mut cut = |_| {
                let len =
                    *(1..=left.min(16)).filter(|&len| left.is_multiple_of(len)).collect::<Vec<_>>().choose(rng)?;
                left /= len;
                Some(len)
            };
            let mut sides: Vec<_> = (0..side).filter_map(&mut cut).collect();
            sides.push(left);
            sides.shuffle(rng);
            Step::Reshape(sides)
        }
    }
}

fn chains_of_views_match(checks: &Checks) {
    for seed in 0..120 {
        let mut rng = Pcg64Mcg::seed_from_u64(seed);
        let shape = [(); 4].map(|()| *[1, 2, 3, 4, 8].choose(&mut rng).unwrap());
        let mut x = twin::exact(&vec![0.0; shape.iter().product()], &shape).unwrap();
        let mut steps = Vec::new();
        for at in 0..6 {
            steps.push(random_step(&mut rng, x.dims()));
            x = steps[at].twin(&x, &[]).unwrap();
        }
        check(checks, &[shape], &steps);
    }
}

fn kinks_have_no_slope(checks: &Checks) {
    for (step, slopes) in [(Step::Abs, [-1.0, 0.0, 1.0]), (Step::Relu, [0.0, 0.0, 1.0])] {
        let body = |case: &Case<'_>, ()| {
            let x = case.tensor(&[-2.0, 0.0, 3.0, f64::NAN], [1, 1, 1, 4])?;
            let y = step.run(x.clone(), &[])?;
            assert!(case.read(&y.array)?[3].is_nan(), "a NaN stays one");
            y.grad.add(&case.device, case.array(&[1.0; 4], [1, 1, 1, 4], F32)?)?;
            case.device.rewind(0)?;
            case.expect_same("the slopes", &case.read(&x.grad.take().unwrap())?[..3], &slopes);
            Ok(())
        };
        checks.case(&format!("{step:?}"), F32, |_| (), body);
    }
}

/// A tensor without values, on a device of its own.
fn of_shape(sides: &[usize]) -> Tensor {
    let device = Device::new(&Hardware::shapes_only(Target::Cuda), Bf16);
    Tensor::new(&device, device.empty(Shape::new(sides), Bf16, Kind::Activation).unwrap(), Grad::wanted())
}

#[test]
fn views_take_no_memory_and_a_chain_writes_over_its_own_result() -> Result<()> {
    let x = of_shape(&[4, 6]);
    let parts = x.unsqueeze(1)?.expand(&[4, 1000, 6])?.reshape(&[2, 2, 1000, 3, 2])?.split(3, &[1, 2])?;
    assert_eq!((parts[1].shape(), x.device.ledger().peak()), (&[2, 2, 1000, 2, 2][..], 2 * 24));
    parts[1].clone().add(&parts[0])?.scale(2.0)?.cumsum()?.sub(&parts[0])?.relu()?;
    assert_eq!(x.device.ledger().peak(), 2 * (24 + 16_000));
    Ok(())
}

#[test]
fn misuse_is_an_error_that_names_the_line() {
    let (x, scope) = (of_shape(&[2, 3, 4, 8]), Scope::root(&std::rc::Rc::default()));
    let (view, flat) = (x.narrow(0, 0, 1).unwrap(), x.reshape(&[24, 8]).unwrap());
    for (result, words) in [
        (x.unsqueeze(5), "from 0 to 4, not at 5"),
        (x.unsqueeze(0).unwrap().unsqueeze(0), "from 1 to 5 sides"),
        (x.reshape(&[5, 40]), "it has 192 values, but [5, 40] has 200"),
        (x.reshape(&[0, 192]), "each at least 1"),
        (x.expand(&[2, 6, 4, 8]), "only sides of 1 can grow"),
        (x.expand(&[3, 4, 8]), "cannot become [3, 4, 8]"),
        (x.narrow(4, 0, 1), "there is no side 4"),
        (x.narrow(1, 2, 2), "side 1 has 3 places"),
        (x.narrow(1, usize::MAX, 2), "side 1 has 3 places"),
        (x.split(3, &[4, 3]).map(|_| x.clone()), "add up to 8, but they are [4, 3]"),
        (x.clone().sum(4), "there is no side 4"),
        (x.clone().add(&flat), "sides of 4 and 24 do not broadcast"),
        (x.clone().mul(&x.clone().into_f32().unwrap()), "it is bf16, but the other is f32"),
        (Linear::new(&scope, 8, 8).forward(&view, None), "call contiguous()"),
        (Linear::new(&scope, 8, 8).forward(&view.clone().contiguous().unwrap(), Some(view.clone())), "contiguous()"),
        (Conv3x3::new(&scope, 8, 8, 1).forward(&flat), "takes [batch, height, width, channels], not [24, 8]"),
        (resize(view.clone(), [6, 8]), "call contiguous()"),
        (Loss::Ce.of(&view, &view), "call contiguous()"),
    ] {
        let message = result.err().unwrap_or_else(|| panic!("no error says {words:?}")).to_string();
        assert!(message.contains(words) && message.contains(file!()), "{words:?} or the line is not in {message:?}");
    }
    assert!(matches!(x.expand(&[usize::MAX / 2, 2, 3, 4, 8]), Err(Error::SizeLimit(_))));
}
