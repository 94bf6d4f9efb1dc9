//! Estimates on a login node, whose limits are not the GPU's.

use serde_json::{Value, json};

use crate::on_gpu;
use crate::several_gpus::row;
use crate::support::scripts::{Scratch, case_path};
use crate::support::{Run, assert_has, column, number, under_ulimit};

/// A sample takes 256 MiB of the GPU. From batch 100 on, the script asks the host for more than any host has.
const HOST_FAILS_FROM_100: &str = "kept = kept or [torch.empty(batch << 28, dtype=torch.uint8, device='cuda')]\n\
                                   torch.empty(1 << 60 if batch >= 100 else 1, dtype=torch.uint8)";

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_search_that_ulimit_bounds_prints_no_number() {
    let scratch = Scratch::new();
    let words = format!("{} {{batch}}", case_path("host_limit"));
    let sweep = scratch.emulation("exec", "--find-max --gpu a100-80gb --quiet --output report.json", &words);
    let run = Run::of(&mut under_ulimit("-v 6000000", &sweep)).exits(3);
    assert_eq!(run.stdout, "");
    assert_has(
        &run.stderr,
        &["There is no answer on", "(estimated): the host ran out of memory at batch", "ulimit -v"],
    );
    let report: Value = serde_json::from_str(&scratch.read("report.json")).unwrap();
    assert_eq!([&report["max_batch"], &report["recommended_batch"]], [&Value::Null; 2]);
    assert_eq!(number(&report["host_bound"]["passed"]) + 1, report["host_bound"]["failed"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_list_and_a_maximum_have_no_answer_if_the_host_runs_out_before_the_gpu() {
    let scratch = on_gpu(HOST_FAILS_FROM_100);
    let list = scratch.emulate("exec", "--batch-sizes 8 200 --check", "train.py {batch}").exits(3).json();
    assert_eq!((&list["max_batch"], &list["host_bound"]), (&Value::Null, &json!({"failed": 200, "passed": 8})));
    let maximum = scratch.emulate("exec", "--batch-sizes 1 --maximize size=98..101", "train.py {size}").exits(3).json();
    assert_eq!([&maximum["max_value"], &maximum["recommended_value"]], [&Value::Null; 2]);
    assert_eq!(maximum["host_bound"], json!({"failed": 100, "passed": 99}));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn of_all_gpus_only_those_that_run_out_before_the_host_get_an_answer() {
    let all = on_gpu(HOST_FAILS_FROM_100).emulate("exec", "--find-max --gpu all", "train.py {batch}").exits(0).json();
    let (small, large) = (row(&all, "t4"), row(&all, "a100-80gb"));
    assert!((50..=56).contains(&number(&small["max_batch"])) && small["host_bound"].is_null(), "{small}");
    assert_eq!([&large["max_batch"], &large["recommended_batch"]], [&Value::Null; 2]);
    assert_has(large["note"].as_str().unwrap(), &["the host ran out of memory"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_lack_of_pinned_memory_is_the_hosts() {
    let scratch = on_gpu("torch.empty(1 << 50, dtype=torch.uint8, pin_memory=True)");
    assert_eq!(column(&crate::estimate_of(&scratch, "").exits(3).json(), "status"), json!(["host_oom"]));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_copy_reaches_the_hosts_memory_under_an_unlimited_stack() {
    let body = "import ctypes, mmap\n\
                page = mmap.mmap(-1, 4096)\n\
                target = ctypes.byref(ctypes.c_char.from_buffer(page))\n\
                ctypes.CDLL(None).cudaMemcpy(target, b'text', ctypes.c_size_t(4), 0)\n\
                assert page[:4] == b'text'";
    let scratch = on_gpu(body);
    // The soft limit rises to the hard one, which is unlimited unless the machine's owner has lowered it.
    let sweep = scratch.emulation("exec", "--batch-sizes 1", "train.py {batch}");
    Run::of(&mut under_ulimit("-s $(ulimit -H -s)", &sweep)).exits(0);
}

/// It never lets go of the GIL, and would take 4 GiB.
const TAKES_THE_HOST: &str = "data = b'1' * ((4 << 30) if batch > 1 else 1)";

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn host_memory_stops_a_trial_with_the_line_that_asked_for_more() {
    let scratch = on_gpu(TAKES_THE_HOST);
    let message = "train.py:6 asked the host for more than 1536 MiB, the value of --host-memory";
    let report = scratch.emulate("exec", "--batch-sizes 1 2 --host-memory 1.5G", "train.py {batch}").exits(3).json();
    assert_eq!(column(&report, "status"), json!(["ok", "host_oom"]));
    assert_has(&report["trials"][1].to_string(), &[message]);
    let profile = scratch.emulate("profile", "--batch-size 2 --host-memory 1.5G", "train.py {batch}");
    assert_has(&profile.stdout, &["host_oom", message]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn host_memory_counts_a_trials_processes_together() {
    let script = "import os, time\n\
                  for _ in range(4):\n    \
                      if os.fork() == 0: data = b'1' * (100 << 20); time.sleep(60)\n\
                  time.sleep(60)";
    let scratch = Scratch::new().with("train.py", script);
    let report = crate::estimate_of(&scratch, "--host-memory 300MiB").exits(3).json();
    assert_has(&report["trials"][0].to_string(), &["host_oom", "train.py:3 asked the host for more than 300 MiB"]);
}
