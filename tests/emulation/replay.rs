//! Holds the replay of a trace to what PyTorch's own allocator does, in the oldest and the newest version too.

use serde_json::Value;

use crate::support::scripts::{Scratch, cuda_python};
use crate::support::{GIB, Run, number, trial};

const PAGE_BYTES: u64 = 2 << 20;

/// `CUDA_PYTHON`, and those that scripts/pytorch-versions prints.
/// Each comes with the default settings of the allocator, and with expandable segments.
fn pythons() -> Vec<String> {
    let others = std::env::var("PYTORCH_VERSIONS").expect("PYTORCH_VERSIONS names Pythons, with colons between them");
    let pythons = others.split(':').map(String::from).chain([cuda_python()]);
    let with_settings =
        |python| ["False", "True"].map(|it| format!("env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:{it} '{python}'"));
    pythons.flat_map(with_settings).collect()
}

fn estimate(python: &str, flags: &str, own_limit: &str) -> Value {
    let script = std::path::absolute("tests/cases/random_allocations.py").unwrap();
    let words = format!("{python} '{}' {{batch}} {own_limit}", script.display());
    Run::of(&mut Scratch::new().sweep("exec", &format!("--estimate --steps 3 {flags}"), &words)).json()
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_replay_under_a_limit_reserves_what_pytorch_does() {
    // Some of the seeds need more than this, and some less.
    const FLAGS: &str = "--batch-sizes 1 2 3 4 5 6 7 8 9 10 --memory 15GiB";
    for python in pythons() {
        // `--gpu all` replays trials that had no limit, and a GPU that is named runs them under its own.
        let replayed = estimate(&python, &format!("{FLAGS} --gpu all"), "");
        let run = estimate(&python, &format!("{FLAGS} --gpu h100-80gb"), "");
        let replays = replayed["trials"].as_array().unwrap().iter().filter(|it| it["card"]["name"] == "h100-80gb");
        let (mut failures, mut passes_under_pressure) = (0, 0);
        for replay in replays {
            let real = trial(&run, number(&replay["batch"]));
            assert_eq!(replay["status"], real["status"], "{python}: {replay:#} {real:#}");
            if real["status"] == "ok" {
                assert_eq!(replay["reserved_bytes"], real["reserved_bytes"], "{python}: {replay:#} {real:#}");
                passes_under_pressure += usize::from(number(&real["reserved_bytes"]) > 14 * GIB);
            } else {
                failures += 1;
            }
        }
        assert!(failures >= 2 && passes_under_pressure >= 2, "{python}: {failures} {passes_under_pressure}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_trial_runs_in_what_it_needs_and_not_in_a_page_less() {
    for python in pythons() {
        let status_under = |bytes: u64| {
            // The extra bytes keep the rounding of the fraction from losing a page.
            let report = estimate(&python, "--gpu h200 --batch-sizes 7", &(bytes + 512).to_string());
            trial(&report, 7)["status"].clone()
        };
        let report = estimate(&python, "--gpu h200 --batch-sizes 7", "");
        let needed_bytes = number(&trial(&report, 7)["needed_bytes"]);
        assert!(needed_bytes < number(&trial(&report, 7)["reserved_bytes"]), "{python}: {report:#}");
        assert_eq!([needed_bytes, needed_bytes - PAGE_BYTES].map(status_under), ["ok", "oom"], "{python}");
    }
}
