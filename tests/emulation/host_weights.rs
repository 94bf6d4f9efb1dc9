//! Large weights take no pages of the host, and data keeps its values.

use std::process::Command;

use crate::support::scripts::{Scratch, cuda_python, log_of};
use crate::support::{Run, assert_has};

fn case(name: &str) -> String {
    std::path::absolute(format!("tests/cases/large/{name}.py")).unwrap().display().to_string()
}

#[test]
#[ignore = "needs PyTorch for CUDA, and safetensors"]
fn weights_take_no_pages_through_fills_copies_updates_saving_and_loading() {
    let (scratch, script) = (Scratch::new(), case("host_weights"));
    Run::of(Command::new(cuda_python()).args([&script, "write"]).current_dir(scratch.path(""))).exits(0);
    // Each of these handles several times as much as it may take.
    let cases = ["fills", "copies", "updates", "saving", "safetensors_files", "loading"];
    let words = format!("'{script}' {} true_values", cases.join(" "));
    let report = scratch.emulate("exec", "--batch-sizes 1 --steps 2 --host-memory 2GiB", &words).exits(0).json();
    let log = log_of(&report["trials"][0]);
    for name in cases {
        let taken = log.lines().find_map(|line| line.strip_prefix(&format!("{name} took "))?.strip_suffix(" MiB"));
        assert!(taken.unwrap().parse::<i64>().unwrap() < 128, "{log}");
    }
}

/// The model has 4.8 GB of weights in f32. A full state dict makes Accelerate ask for both NCCL and Gloo.
#[test]
#[ignore = "needs PyTorch for CUDA, transformers and Accelerate"]
fn a_fine_tune_under_fsdp2_loads_trains_and_saves_a_model_that_the_host_could_not_hold() {
    let words = format!(
        "-m accelerate.commands.launch --use_fsdp --num_processes 8 --mixed_precision bf16 --fsdp_version 2 \
         --fsdp_reshard_after_forward true --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP \
         --fsdp_state_dict_type FULL_STATE_DICT '{}' 1b --batch-size {{batch}}",
        case("llama")
    );
    let scratch = Scratch::new();
    let report = scratch.emulate("exec", "--batch-sizes 1 --host-memory 2GiB", &words).exits(0).json();
    assert_has(&log_of(&report["trials"][0]), &["\nsaved"]);
}
