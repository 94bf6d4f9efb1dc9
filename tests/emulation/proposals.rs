//! On a GPU, the emulator proposes the sizes and real trials decide.

use serde_json::{Value, json};

use crate::stand_in::exec_on_gpu;
use crate::support::scripts::{Scratch, cuda_python, log_of};
use crate::support::{Run, assert_has, column, exact_answer};

/// Each sample takes 10 MiB, and a real trial holds one more than an emulated one.
const SCRIPT: &str = "\
import os, sys, torch
is_emulated = 'sweep-emulator' in os.environ['LD_PRELOAD']
print('preloaded:', 'torch._dynamo' in sys.modules)
weight = torch.ones(4, device='cuda', requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
samples = [torch.empty(10 << 20, dtype=torch.uint8, device='cuda') for _ in range(int(sys.argv[1]) + (not is_emulated))]
while True:
    weight.sum().backward()
    optimizer.step()
";

fn search(script: &str) -> (Run, Value, Scratch) {
    let scratch = Scratch::new().with("train.py", script);
    let words = format!("'{}' train.py {{batch}}", cuda_python());
    let run = Run::of(&mut exec_on_gpu(&scratch, "--find-max --memory 1GiB", &words)).exits(0);
    let report = run.json();
    (run, report, scratch)
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_proposal_that_is_one_too_high_takes_three_real_trials_which_import_nothing() {
    let (_, report, _logs) = search(SCRIPT);
    assert_eq!(exact_answer(&report), 101);
    assert_eq!(column(&report, "source"), json!(["measured", "measured", "measured"]));
    assert_eq!(report["recommended_batch"], 88);
    for trial in report["trials"].as_array().unwrap() {
        assert_has(&log_of(trial), &["preloaded: True"]);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_gpu_searches_alone_if_the_emulator_fails() {
    let refusal = "import os\nassert 'sweep-emulator' not in os.environ['LD_PRELOAD']\n";
    let (run, report, _logs) = search(&format!("{refusal}{SCRIPT}"));
    assert_eq!(exact_answer(&report), 101);
    assert_has(&run.stderr, &["the GPU searches alone"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_measured_row_names_the_figures_that_were_not_measured() {
    let scratch = Scratch::new().with("train.py", SCRIPT);
    let words = format!("'{}' train.py {{batch}}", cuda_python());
    let report = Run::of(&mut exec_on_gpu(&scratch, "--batch-sizes 8 200 --memory 1GiB", &words)).exits(0).json();
    assert_eq!(column(&report, "sources"), json!([{"host_bytes": "sampled"}, {"needed_bytes": "estimated"}]));
    assert_eq!(report["trials"][1]["needed_bytes"], report["advice"][0]["needed_bytes"]);
}
