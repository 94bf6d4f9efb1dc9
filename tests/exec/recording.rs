//! Profiles of scripts that train in a library or run very many ops. tests/exec_cuda.rs runs the same tests on a GPU.

use std::fs;

use serde_json::{Value, json};

use super::inspections::{OWN_PEAK, explained, inspect, script, tensors};
use super::{DEVICE, claim};
use crate::support::scripts::{Scratch, case, log_of};
use crate::support::{GIB, assert_has, number, trial};

/// The bytes of the live tensors that have all of these fields.
fn bytes_of(report: &Value, like: Value) -> u64 {
    tensors(report, &like).iter().map(|tensor| number(&tensor["bytes"])).sum()
}

#[test]
#[ignore = "needs PyTorch"]
fn the_history_of_lbfgs_is_optimizer_state() {
    let report = inspect(&Scratch::new(), "profile --batch-size 2", &case("lbfgs_history")).exits(0).json();
    explained(&report);
    // By the peak, the third update has at least six pairs of vectors.
    let vectors = tensors(&report, &json!({"kind": "optimizer_state", "shape": [2 * 65536]}));
    assert!(vectors.len() >= 12, "{:#}", report["alive"]["by_kind"]);
}

/// It owns the model, the loss and the loop, as Hugging Face's Trainer does.
const LIBRARY: &str = r#"import torch
class Block(torch.nn.Linear):
    def forward(self, x):
        return torch.tanh(super().forward(x))
def fit(width, batch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(Block(50, width)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    for _ in range(9):
        loss = model(torch.randn(batch, 50, device=device)).exp().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"#;

fn library_script(arguments: &str) -> Scratch {
    let train =
        format!("import sys\nsys.path.append('env/site-packages')\nimport fitter.loop\nfitter.loop.fit({arguments})");
    Scratch::new().with("train.py", &train).with("env/site-packages/fitter/loop.py", LIBRARY)
}

#[test]
#[ignore = "needs PyTorch"]
fn a_librarys_line_stands_beside_the_users_and_a_loss_goes_with_the_last_module() {
    let scratch = library_script("2000, 1001");
    let report = inspect(&scratch, "profile --threshold 1MiB", "train.py").exits(0).json();
    explained(&report);
    let made = |kind, line: u32| {
        let library_line = format!("fitter/loop.py:{line}");
        json!({"kind": kind, "module": "0", "line": "train.py:4", "library_line": library_line, "shape": [1001, 2000]})
    };
    for like in [made("activation", 4), made("activation", 10), made("gradient", 10)] {
        assert!(!tensors(&report, &like).is_empty(), "{like} in {:#}", report["alive"]);
    }
    let of_the_loss = json!({"line": "train.py:4", "library_line": "fitter/loop.py:10"});
    let sums = report["alive"]["by_library_line"].as_array().unwrap();
    let sum = sums.iter().find(|sum| sum["library_line"] == of_the_loss["library_line"]).unwrap();
    assert_eq!((&sum["line"], number(&sum["bytes"])), (&json!("train.py:4"), bytes_of(&report, of_the_loss)));
    assert!(report["lines"].as_array().unwrap().iter().any(|row| row["library_line"] == "fitter/loop.py:4"));
}

#[test]
#[ignore = "needs PyTorch"]
fn an_optimizers_temporaries_go_with_their_parameters_module() {
    let run = inspect(&library_script("100_000, 1"), "profile --format table --top 99", "train.py").exits(0);
    assert_has(&run.stdout, &["in the optimizer of step", "at train.py:4 > fitter/loop.py:12"]);
    let is_the_temporary = |row: &&str| row.starts_with("[100000, 50] f32") && row.contains("scratch");
    let row = run.stdout.lines().find(is_the_temporary).unwrap_or_else(|| panic!("{}", run.stdout));
    assert!(row.contains("  0  "), "{row}");
}

#[test]
#[ignore = "needs transformers"]
fn extras_trainer_has_the_librarys_lines_and_the_models_modules() {
    let train = "import torch, transformers\n\
        config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=8000)\n\
        samples = [{'input_ids': tokens, 'labels': tokens} for tokens in torch.randint(8000, (64, 256))]\n\
        settings = transformers.TrainingArguments('out', label_smoothing_factor=0.1, report_to=[])\n\
        transformers.Trainer(transformers.GPT2LMHeadModel(config), settings, train_dataset=samples).train()";
    let report = inspect(&Scratch::new().with("train.py", train), "profile --steps 2", "train.py").exits(0).json();
    explained(&report);
    let activations = bytes_of(&report, json!({"kind": "activation"}));
    for unknown in ["module", "library_line"] {
        let bytes = bytes_of(&report, json!({"kind": "activation", unknown: null}));
        assert!(100 * bytes < activations, "{unknown}: {:#}", report["alive"]);
    }
    let logits = tensors(&report, &json!({"kind": "activation", "module": "lm_head", "line": "train.py:5"}));
    assert_has(&json!(logits).to_string(), &["transformers/models/gpt2/modeling_gpt2.py:"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn a_step_that_is_recorded_in_many_chunks_has_the_peak_of_a_run_without_sweep() {
    let scratch = script("for _ in range(1100): loss = loss.sin()").with("own.py", OWN_PEAK);
    let report = inspect(&scratch, "profile", "train.py").exits(0).json();
    let _gpu = claim(false);
    let own = scratch.python(&format!("--device {DEVICE} --batch-sizes 1 --steps 4"), "own.py").exits(0).json();
    assert_has(&log_of(trial(&own, 1)), &[&format!("own peak {};", explained(&report))]);
    let gradient = json!({"kind": "gradient", "module": "body.1", "line": "train.py:12", "shape": [1001, 2000]});
    assert_eq!(tensors(&report, &gradient).len(), 1, "{:#}", report["alive"]);
    assert_eq!(report["omitted"], json!({"backward_ops": false, "blocks": 0}));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_long_loop_inside_an_op_is_recorded_whole() {
    let function = "import torch\nclass Slow(torch.autograd.Function):\n    \
        def forward(context, x):\n        for _ in range(1100): x = x + 1\n        return x\n    \
        def backward(context, gradient):\n        for _ in range(1100): gradient = gradient * 1\n        return gradient";
    let scratch = script("loss = __import__('slow').Slow.apply(loss)").with("slow.py", function);
    explained(&inspect(&scratch, "profile --steps 2", "train.py").exits(0).json());
}

const UNROLLED_GRU: &str = r#"import os, resource, sys, torch
sys.stdout.flush = lambda: os.write(1, b"resident %d\n" % (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10))
device = "cuda" if torch.cuda.is_available() else "cpu"
cell = torch.nn.GRUCell(8, 8).to(device)
optimizer = torch.optim.Adam(cell.parameters())
for _ in range(9):
    hidden = None
    for x in torch.randn(1000, 4, 8, device=device):
        hidden = cell(x, hidden)
    hidden.sum().backward()
    optimizer.step()
"#;

#[test]
#[ignore = "needs PyTorch"]
fn a_cell_that_is_unrolled_1000_times_is_profiled_within_the_cap() {
    let scratch = Scratch::new().with("train.py", UNROLLED_GRU);
    let report = inspect(&scratch, "profile --memory 1GiB --steps 2", "train.py").exits(0).json();
    assert_eq!(report["allocated_bytes"], explained(&report));
    let activations = tensors(&report, &json!({"kind": "activation", "module": "GRUCell", "line": "train.py:9"}));
    assert!(activations.len() >= 1000, "{:#}", report["alive"]["by_module"]);
    if DEVICE == "cpu" {
        // sweep stops reading the process once it begins to send its history, so the script reports its own peak.
        // It does that when its output is flushed, which the hook does after it has sent the history.
        let log = fs::read_dir(scratch.path("logs")).unwrap().next().unwrap().unwrap().path();
        let log = fs::read_to_string(log).unwrap();
        let resident = log.lines().rev().find_map(|line| line.strip_prefix("resident ")).unwrap();
        assert!(resident.parse::<u64>().unwrap() < GIB, "{log}");
        assert_eq!(report["omitted"]["backward_ops"], true);
    }
}
