use super::causal_attention;
use crate::Precision;
use crate::testing::twin::{self, Exact};
use crate::testing::{Case, Checks, Numbers, Operand, PRECISIONS, on_each_device};

on_each_device!(
    matches_its_twin,
    wide_heads_match_the_twin,
    huge_scores_do_not_overflow,
    no_position_sees_a_later_one,
    refuses_uneven_heads
);

fn plain(qkv: &Exact, heads: usize) -> twin::Result {
    let (outer, inner, length, channels) = qkv.dims4()?;
    let size = channels / 3 / heads;
    let parts = qkv.reshape((outer * inner, length, 3 * heads, size))?.transpose(1, 2)?;
    let part = |index: usize| parts.narrow(1, index * heads, heads)?.contiguous();
    let mask = twin::matrix(length, length, |query, key| if key > query { f64::NEG_INFINITY } else { 0.0 })?;
    let scores = (part(0)?.matmul(&part(1)?.t()?)? / (size as f64).sqrt())?.broadcast_add(&mask)?;
    let weights = scores.broadcast_sub(&scores.max_keepdim(3)?.detach())?.exp()?;
    let y = weights.broadcast_div(&weights.sum_keepdim(3)?)?.matmul(&part(2)?)?;
    y.transpose(1, 2)?.reshape((outer, inner, length, heads * size))
}

fn check(checks: &Checks, [batch, length, heads, size]: [usize; 4]) {
    checks.op(
        &format!("attention with {heads} heads"),
        &[Operand::normal([batch, 1, length, 3 * heads * size])],
        |_| (),
        |(), inputs| causal_attention(&inputs[0], heads),
        |inputs, _| plain(&inputs[0], heads),
    );
}

/// Lengths on both sides of a tile's side, and heads that do and do not fill vectors. They are few and small, since
/// racecheck follows every byte of shared memory.
fn matches_its_twin(checks: &Checks) {
    for sides in [[3, 1, 2, 8], [2, 7, 3, 1], [1, 64, 1, 64], [2, 65, 2, 5], [1, 260, 1, 24]] {
        check(checks, sides);
    }
}

/// The kernels cut these into slices.
fn wide_heads_match_the_twin(checks: &Checks) {
    check(checks, [1, 70, 2, 72]);
    check(checks, [2, 9, 1, 150]);
}

fn attend(case: &Case<'_>, values: &[f64], shape: [usize; 4], heads: usize) -> crate::Result<Vec<f64>> {
    case.read(&causal_attention(&case.tensor(values, shape)?, heads)?.array)
}

/// Scores of about ±100, whose exponentials overflow in f32.
fn huge_scores_do_not_overflow(checks: &Checks) {
    let shape = [1, 1, 150, 3 * 16];
    let values = Numbers::new(1).normal(shape.iter().product(), 0.0, 8.0);
    let expected = twin::values(&plain(&twin::exact(&values, &shape).unwrap(), 2).unwrap()).unwrap();
    for precision in PRECISIONS {
        let body = |case: &Case<'_>, ()| {
            case.expect_close("the output", &attend(case, &values, shape, 2)?, &expected, precision);
            Ok(())
        };
        checks.case("huge scores", precision, |_| (), body);
    }
}

fn no_position_sees_a_later_one(checks: &Checks) {
    let (length, kept, width) = (200, 141, 16);
    let first = Numbers::new(1).normal(length * 3 * width, 0.0, 1.0);
    let second =
        [&first[..kept * 3 * width], &Numbers::new(2).normal((length - kept) * 3 * width, 0.0, 100.0)].concat();
    for precision in PRECISIONS {
        let body = |case: &Case<'_>, ()| {
            let [first, second] = [&first, &second].map(|values| attend(case, values, [1, 1, length, 3 * width], 2));
            case.expect_same("the earlier outputs", &second?[..kept * width], &first?[..kept * width]);
            Ok(())
        };
        checks.case("other later positions", precision, |_| (), body);
    }
}

fn refuses_uneven_heads(checks: &Checks) {
    for (channels, heads) in [(12, 0), (12, 3), (13, 2), (2, 1), (12, usize::MAX)] {
        let body = |case: &Case<'_>, ()| {
            let error = attend(case, &vec![0.0; channels], [1, 1, 1, channels], heads).unwrap_err().to_string();
            assert!(error.contains(&format!("{heads} heads")), "{error}");
            Ok(())
        };
        checks.case(&format!("{heads} heads in {channels} channels"), Precision::F32, |_| (), body);
    }
}
