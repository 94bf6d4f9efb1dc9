//! PyTorch chooses its kernels as it would on the GPU that is named.

use crate::on_gpu;
use crate::support::assert_has;
use crate::support::scripts::{cuda_python, log_of};

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn flash_attention_is_chosen_on_an_a100_and_not_on_a_t4() {
    let scratch = on_gpu(
        "query = torch.randn(2, 4, 128, 64, device='cuda', dtype=torch.half, requires_grad=True)\n\
         output = torch.nn.functional.scaled_dot_product_attention(query, query, query)\n\
         gpu = torch.cuda.get_device_properties(0)\n\
         print(f'sm_{gpu.major}{gpu.minor}', gpu.multi_processor_count, output.grad_fn.name())",
    );
    let expected = [
        ("t4", "sm_75 40 ScaledDotProductEfficientAttention"),
        ("a100-40gb", "sm_80 108 ScaledDotProductFlashAttention"),
    ];
    for (gpu, printed) in expected {
        let words = format!("'{}' train.py {{batch}}", cuda_python());
        let report = scratch.exec(&format!("--gpu {gpu} --batch-sizes 1"), &words).exits(0).json();
        assert_has(&log_of(&report["trials"][0]), &[printed]);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn sorting_works_on_a_gpu_that_runs_the_kernels_of_an_older_one() {
    let scratch = on_gpu("torch.rand(1 << 20, device='cuda').sort()");
    let words = format!("'{}' train.py {{batch}}", cuda_python());
    for gpu in ["l4", "b300", "rtx-pro-6000"] {
        let report = scratch.exec(&format!("--gpu {gpu} --batch-sizes 1"), &words).exits(0).json();
        assert_eq!(report["trials"][0]["status"], "ok", "{gpu}");
    }
}
