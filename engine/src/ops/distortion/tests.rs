use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::{SPAN, distortion, flat_distortion};
use crate::Precision::{Bf16, F32};
use crate::Tensor;
use crate::array::Shape;
use crate::tape::Grad;
use crate::testing::{Case, Checks, on_each_device};

on_each_device!(rows_match_the_formula, ragged_rays_match_the_formula);

/// Weights, midpoints and intervals of rays with these lengths.
fn draw(lens: &[usize]) -> [Vec<f64>; 3] {
    let mut rng = Pcg64Mcg::seed_from_u64(1);
    let mut ray = |len: usize, most: f32| (0..len).map(|_| f64::from(rng.random::<f32>() * most)).collect::<Vec<_>>();
    let [mut weights, mut midpoints, mut intervals] = [const { Vec::new() }; 3];
    for &len in lens {
        weights.extend(ray(len, 2.0 / len as f32));
        intervals.extend(ray(len, 1.0));
        let mut places = ray(len, 1.0);
        places.sort_by(f64::total_cmp);
        midpoints.extend(places);
    }
    [weights, midpoints, intervals]
}

/// The loss and its gradient, pair by pair.
fn twin(lens: &[usize], [w, m, interval]: &[Vec<f64>; 3]) -> (f64, Vec<f64>) {
    let (mut loss, mut gradient, rays) = (0.0, Vec::new(), lens.len() as f64);
    for len in lens {
        let ray = gradient.len()..gradient.len() + len;
        for i in ray.clone() {
            let distance: f64 = ray.clone().map(|j| w[j] * (m[i] - m[j]).abs()).sum();
            loss += w[i] * (distance + interval[i] * w[i] / 3.0) / rays;
            gradient.push(2.0 * (distance + interval[i] * w[i] / 3.0) / rays);
        }
    }
    (loss, gradient)
}

/// With `ids`, one for each ray, the samples are flat.
fn check(checks: &Checks, lens: &[usize], ids: Option<&[f64]>) {
    let values = draw(lens);
    let ((loss, gradient), scale) = (twin(lens, &values), 3.0 * lens.len() as f64);
    let shape = if ids.is_some() { Shape::new(&[gradient.len()]) } else { Shape::new(&[lens.len(), lens[0]]) };
    // The trial's precision makes no difference. An earlier gradient is written over, unless others see it.
    for (precision, earlier, is_shared) in [(F32, 0.0, false), (F32, 0.5, false), (Bf16, 0.5, true)] {
        let body = |case: &Case<'_>, ()| {
            let device = &case.device;
            let input = |values: &[f64], grad| case.array(values, shape, F32).map(|x| Tensor::new(device, x, grad));
            let w = input(&values[0], Grad::wanted())?;
            let (m, interval) = (input(&values[1], Grad::unwanted())?, input(&values[2], Grad::unwanted())?);
            let before = vec![earlier; gradient.len()];
            let so_far = case.array(&before, shape, F32)?;
            let shared = is_shared.then(|| so_far.clone());
            if earlier > 0.0 {
                w.grad.add(device, so_far)?;
            }
            let found = if let Some(ids) = ids {
                let ids: Vec<_> = ids.iter().zip(lens).flat_map(|(&id, &len)| vec![id; len]).collect();
                flat_distortion(&w, &m, &interval, &input(&ids, Grad::unwanted())?, lens.len())?
            } else {
                distortion(&w, &m, &interval)?
            };
            case.expect_close("the loss", &case.read(&found.array)?, &[loss], F32);
            found.grad.add(device, case.array(&[scale], [1], F32)?)?;
            device.rewind(0)?;
            let expected: Vec<_> = gradient.iter().map(|gradient| earlier + scale * gradient).collect();
            case.expect_close("the gradient", &case.read(&w.grad.take().unwrap())?, &expected, F32);
            if let Some(shared) = shared {
                case.expect_same("the gradient that others see", &case.read(&shared)?, &before);
            }
            Ok(())
        };
        checks.case(&format!("{} rays of {:?}…", lens.len(), &lens[..lens.len().min(6)]), precision, |_| (), body);
    }
}

fn rows_match_the_formula(checks: &Checks) {
    for [rays, len] in [[1, 1], [300, 2], [5, 3], [67, 7], [600, 32], [9, 33], [3, 127], [50, 384], [2, 2501]] {
        check(checks, &vec![len; rays], None);
    }
}

fn ragged_rays_match_the_formula(checks: &Checks) {
    let mut rng = Pcg64Mcg::seed_from_u64(2);
    let mut random = |rays: usize, most: usize| (0..rays).map(|_| rng.random_range(0..=most)).collect::<Vec<_>>();
    for lens in [
        vec![1],
        vec![0, 0, 5, 0, 1, 1, 0],
        vec![1; 1500],
        vec![SPAN; 3],
        vec![SPAN - 1, 1, 1, SPAN - 2, 2, 128, 127, 129],
        // The long one covers a whole tile of the CPU's.
        vec![16_001, 17_002, 3],
        random(900, 6),
        random(300, 150),
        random(12, 1500),
    ] {
        let ids: Vec<_> = (0..lens.len()).map(|ray| ray as f64).collect();
        check(checks, &lens, Some(&ids));
    }
    // Ids come round again where f32 runs out of whole numbers.
    check(checks, &[40, 3, 700, 9, 9], Some(&[16_777_214.0, 16_777_215.0, 0.0, 1.0, 0.0]));
}

#[test]
fn misuse_is_an_error() {
    let body = |case: &Case<'_>, ()| {
        let input = |shape: [usize; 2], dtype, grad| {
            Tensor::new(&case.device, case.array(&[0.0; 6], shape, dtype).unwrap(), grad)
        };
        let [x, other, half] =
            [([2, 3], F32), ([3, 2], F32), ([2, 3], Bf16)].map(|(shape, dtype)| input(shape, dtype, Grad::unwanted()));
        for (result, words) in [
            (distortion(&x, &other, &x), "the midpoints are [3, 2] f32, not [2, 3] f32"),
            (distortion(&half, &x, &x), "the weights are [2, 3] bf16"),
            (distortion(&x, &x, &input([2, 3], F32, Grad::wanted())), "the intervals want a gradient"),
            (distortion(&x, &x.expand(&[2, 3])?, &x), "call contiguous()"),
            (flat_distortion(&x, &x, &x, &other, 2), "the ray ids are [3, 2]"),
            (flat_distortion(&x, &x, &x, &x, 0), "at least one ray"),
        ] {
            let message = result.err().map(|error| error.to_string()).unwrap_or_default();
            assert!(message.contains(words), "{words:?} is not in {message:?}");
        }
        Ok(())
    };
    Checks::run(crate::Hardware::cpu(), |checks| checks.case("misuse", F32, |_| (), body));
}
