use super::mean_squared_error;
use crate::tape::Grad;
use crate::testing::{Case, Checks, Operand, SHAPES, on_each_device};
use crate::{Precision, Tensor};

on_each_device!(matches_its_twin, refuses_a_bad_target);

fn matches_its_twin(checks: &Checks) {
    for shape in SHAPES.into_iter().chain([[1; 4]]) {
        checks.op(
            "mean squared error",
            &[Operand::Spread(shape, 0.5, 2.0), Operand::Image(shape)],
            |_| (),
            |(), inputs| mean_squared_error(&inputs[0], &inputs[1]),
            |inputs, _| (&inputs[0] - &inputs[1])?.sqr()?.mean_all()?.reshape(1),
        );
    }
}

fn refuses_a_bad_target(checks: &Checks) {
    let body = |case: &Case<'_>, ()| {
        let prediction = case.tensor(&[0.0; 6], [1, 1, 2, 3])?;
        let error = |target| mean_squared_error(&prediction, &target).err().expect("an error").to_string();
        let transposed = case.array(&[0.0; 6], [1, 1, 3, 2], Precision::F32)?;
        assert!(error(Tensor::new(&case.device, transposed, Grad::unwanted())).contains("not [1, 1, 3, 2]"));
        assert!(error(prediction.clone()).contains("no gradient for its target"));
        Ok(())
    };
    checks.case("bad targets", Precision::F32, |_| (), body);
}
