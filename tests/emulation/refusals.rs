//! A script that cannot be emulated gets an error that says why, and no figure.

use serde_json::Value;

use crate::support::scripts::{Scratch, case, python};
use crate::support::{Run, assert_has};
use crate::{estimate_of, on_gpu};

#[track_caller]
pub fn assert_refused(run: Run, words: &[&str]) {
    let report = run.exits(3).json();
    let trial = &report["trials"][0];
    assert_has(trial["message"].as_str().unwrap(), &[words, &["cannot be estimated", "measure it on a GPU"]].concat());
    assert_eq!([&trial["allocated_bytes"], &report["max_batch"], &report["recommended_batch"]], [&Value::Null; 3]);
}

#[test]
#[ignore = "needs PyTorch for the CPU, and JAX"]
fn jax_and_a_pytorch_for_the_cpu_are_refused() {
    for (script, reason) in [("jax_train", "JAX"), ("plain", "not built for CUDA")] {
        let words = format!("'{}' {}", python(), case(script));
        assert_refused(Scratch::new().exec("--find-max --gpu t4", &words), &[reason]);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_call_that_is_not_emulated_is_named_even_if_the_script_ignores_its_error() {
    let body = "import ctypes\nctypes.CDLL(None).cudaMallocAsync(ctypes.byref(ctypes.c_void_p()), 1024, None)";
    assert_refused(estimate_of(&on_gpu(body), ""), &["cudaMallocAsync"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn an_extension_is_refused_on_a_gpu_for_which_its_kernel_has_no_code() {
    // It does what nvcc's code does for a kernel, with a function of libm as that kernel.
    let extension = r#"
import ctypes, struct
def image(kind, architecture):
    return struct.pack("HHIQ12xI32x", kind, 0x101, 64, 8, architecture) + bytes(8)
images = image(2, 80) + image(1, 100)
fat_binary = ctypes.create_string_buffer(struct.pack("IHHQ", 0xBA55ED50, 1, 16, len(images)) + images)
runtime, kernel = ctypes.CDLL(None), ctypes.CDLL("libm.so.6").j0
register = runtime["__cudaRegisterFatBinary"]
register.restype = ctypes.c_void_p
handle = register(struct.pack("IIPP", 0x466243B1, 1, ctypes.addressof(fat_binary), 0))
runtime["__cudaRegisterFunction"](ctypes.c_void_p(handle), kernel)
def launch():
    runtime.cudaLaunchKernel(kernel, 1, 1)
"#;
    let scratch = on_gpu("import extension\nif batch == 1: extension.launch()").with("extension.py", extension);
    assert_refused(estimate_of(&scratch, "--steps 1"), &["libm.so", "only for sm_80, compute_100", "on sm_90"]);
    estimate_of(&scratch, "--steps 1 --gpu l4").exits(0);
    scratch.emulate("exec", "--batch-sizes 2 --steps 1", "train.py {batch}").exits(0);
}
