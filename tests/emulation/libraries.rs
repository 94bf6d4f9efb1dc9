//! Solvers, sparse matrices, CTC, attention, managed memory and second streams on the emulated GPU.

use std::fs;

use serde_json::{Value, json};

use crate::support::scripts::log_of;
use crate::support::{GIB, assert_has, number, trial};
use crate::{estimate_of, on_gpu};

const MIB: u64 = 1 << 20;

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn operations_peak_within_3_percent_of_an_h100s_without_a_guess() {
    let folder = std::path::absolute("tests/cases/libraries").unwrap();
    let body = format!("import runpy\nrunpy.run_path({:?}, run_name='__main__')", folder.join("operations.py"));
    let scratch = on_gpu(&body);
    let report = estimate_of(&scratch, "--steps 1").exits(0).json();
    let log = log_of(trial(&report, 1));
    let estimates: Vec<Value> = log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let rows: Vec<Value> = serde_json::from_str(&fs::read_to_string(folder.join("measured.json")).unwrap()).unwrap();
    assert_eq!(estimates.len(), rows.len(), "{log}");
    for (estimate, row) in estimates.iter().zip(&rows) {
        let (estimated, measured) = (number(&estimate["peak_bytes"]), number(&row["peak_bytes"]));
        assert!(estimated.abs_diff(measured) * 100 <= 3 * measured, "{estimated} for {row}");
    }
    assert_eq!(report["guesses"], json!([]));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_solver_succeeds_on_unknown_values_and_fails_on_known_ones_that_it_cannot_solve() {
    let body = "assert not torch.linalg.cholesky_ex(torch.empty(8, 64, 64, device='cuda')).info.any()\n\
                assert torch.linalg.cholesky_ex(-torch.eye(4, device='cuda')).info.item() == 1";
    assert_eq!(estimate_of(&on_gpu(body), "--steps 1").exits(0).json()["guesses"], json!([]));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn what_a_sparse_kernel_writes_over_known_values_is_not_taken_for_those() {
    let body = "sparse = torch.eye(64).to_sparse().cuda()\n\
                kept = torch.zeros(64, 64, device='cuda').add_(sparse).nonzero()\n\
                assert len(kept) > 0";
    assert_ne!(estimate_of(&on_gpu(body), "--steps 1").exits(0).json()["guesses"], json!([]));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn managed_memory_is_reported_and_takes_neither_the_gpus_memory_nor_the_hosts() {
    // It allocates as bitsandbytes does for a paged optimizer, and frees the first block.
    let body = "import ctypes, resource\n\
                runtime, size, address = ctypes.CDLL(None), ctypes.c_size_t(100 << 30), ctypes.c_void_p()\n\
                assert runtime.cudaMallocManaged(ctypes.byref(address), size, 1) == 0\n\
                assert runtime.cudaFree(address) == 0\n\
                assert runtime.cudaMallocManaged(ctypes.byref(address), size, 1) == 0\n\
                assert runtime.cudaMemPrefetchAsync(address, size, 0, None) == 0\n\
                state = torch.frombuffer((ctypes.c_char * size.value).from_address(address.value), dtype=torch.uint8)\n\
                assert state[-1] == 0 and torch.cuda.mem_get_info()[0] > 70 << 30\n\
                assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 4 << 20";
    let scratch = on_gpu(body);
    assert_eq!(estimate_of(&scratch, "--steps 1").exits(0).json()["managed_bytes"], 100 * GIB);
    assert_has(&estimate_of(&scratch, "--steps 1 --format table").exits(0).stdout, &["102400 MiB of managed memory"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_block_that_a_second_stream_uses_is_reserved_until_the_host_waits_but_is_not_needed() {
    // The batch says after how many blocks the script reads a value. An event that it polls must come all the same.
    let body = "stream, polled = torch.cuda.Stream(), torch.Event('cuda')\n\
                for index in range(1, 41):\n    \
                    torch.zeros(100 << 20, dtype=torch.uint8, device='cuda').record_stream(stream)\n    \
                    polled.record()\n    \
                    assert stream.record_event().query() and polled.query()\n    \
                    if index % batch == 0: weight[0].item()";
    let report = on_gpu(body).emulate("exec", "--batch-sizes 4 40 --steps 2", "train.py {batch}").exits(0).json();
    for batch in [4, 40] {
        let [reserved, needed] = ["reserved_bytes", "needed_bytes"].map(|field| number(&trial(&report, batch)[field]));
        assert_eq!([reserved / (100 * MIB), needed / (100 * MIB)], [batch, 1], "{report:#}");
    }
}
