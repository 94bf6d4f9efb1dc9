//! In the engine's tests, every launch has its arguments checked against the compiled kernel's parameters.

use cudarc::driver::sys;

use crate::Precision::F32;
use crate::error::{Error, Result};
use crate::launch::{Argument, Launch};
use crate::ledger::Kind;
use crate::testing::{Case, Checks};

/// This needs CUDA 12.4, which is later than sweep itself needs.
pub(super) fn check_argument_sizes(function: sys::CUfunction, arguments: &[&dyn Argument]) -> Result<()> {
    for (index, argument) in arguments.iter().enumerate() {
        let (mut offset, mut taken) = (0, 0);
        // SAFETY: the function is loaded, and both numbers are there to be written.
        unsafe { sys::cuFuncGetParamInfo(function, index, &mut offset, &mut taken) }.result()?;
        let words = argument.words();
        let fits_an_int = argument.arrays().is_empty() && matches!(words[..], [low, 0] if i32::try_from(low).is_ok());
        let given = size_of_val(&words[..]);
        if given != taken && !(fits_an_int && taken == size_of::<i32>()) {
            return Err(Error::Failed(format!("argument {index} has {given} bytes, and its parameter {taken}")));
        }
    }
    Ok(())
}

fn refuses_wrong_arguments(case: &Case<'_>, (): ()) -> Result<()> {
    let (device, array) = (&case.device, case.device.zeros([8], F32, Kind::Scratch)?);
    let add_bias = |arguments: &[&dyn Argument]| Launch::over("linear_bias", F32, 8).run(device, arguments);
    add_bias(&[&array, &8usize, &8usize, &array, &array])?;
    for (arguments, words) in [
        (&[&array as &dyn Argument, &8usize, &8usize, &array][..], "takes 5 arguments, not 4"),
        (&[&array, &array, &8usize, &array, &array], "argument 1 has 8 bytes, and its parameter 4"),
        (&[&array, &(1usize << 31), &8usize, &array, &array], "argument 1 has 8 bytes, and its parameter 4"),
        (&[&array, &8usize, &true, &array, &array], "argument 2 has 4 bytes, and its parameter 8"),
    ] {
        let outcome = format!("{:?}", add_bias(arguments));
        if !outcome.contains(words) {
            case.fault(format_args!("{words:?} is not in {outcome}"));
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_refuses_arguments_that_do_not_match_the_parameters() {
    Checks::run_on_cuda(|checks| checks.case("a launch", F32, |_| (), refuses_wrong_arguments));
}
