//! `sweep profile` and `sweep leak` of PyTorch scripts. tests/exec_cuda.rs runs the same tests on a GPU.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{DEVICE, claim};
use crate::support::scripts::{Scratch, case, log_of, python};
use crate::support::{MIB, Run, number, trial};

/// `EXTRA` runs between each forward and backward pass. The hidden layer's size is one that a GPU's allocator rounds.
const SCRIPT: &str = r#"import os, sys, torch
from torch import nn
sys.path.append("env/lib/site-packages")
import library
device = "cuda" if torch.cuda.is_available() else "cpu"
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(50, 2000), nn.Tanh())
        self.head = nn.Linear(2000, 30)
    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden)
net, kept = Net().to(device), []
optimizer = torch.optim.Adam(net.parameters())
table = library.ones(300_001, device)
for step in range(1, 99):
    loss = net(torch.randn(1001, 50, device=device)).square().mean()
    EXTRA
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"#;
const EXTRA_LINE: &str = "train.py:19";

/// Prints the peak that PyTorch alone finds for three steps of the script. Its trial must ask for more steps.
pub const OWN_PEAK: &str = r#"import itertools, runpy, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: sys.exit() if next(steps) == 3 else None)
def highest(events):
    return max([0] + [max(getattr(it.extra_fields, "total_allocated", 0), highest(it.children)) for it in events])
own = torch.autograd.profiler.profile(not torch.cuda.is_available(), profile_memory=True, use_kineto=True)
try:
    with own:
        runpy.run_path("train.py")
finally:
    peak = highest(own.kineto_results.experimental_event_tree()) if own.enabled else torch.cuda.max_memory_allocated()
    print(f"own peak {peak};")
"#;

pub fn script(extra: &str) -> Scratch {
    let library = "import torch\ndef ones(count, device):\n    return torch.ones(count, device=device)\n";
    Scratch::new().with("train.py", &SCRIPT.replace("EXTRA", extra)).with("env/lib/site-packages/library.py", library)
}

/// `command` is `profile` or `leak`, and any flags.
#[track_caller]
pub fn inspect(scratch: &Scratch, command: &str, words: &str) -> Run {
    let (name, flags) = command.split_once(' ').unwrap_or((command, ""));
    let _gpu = claim(name == "leak");
    let run =
        Run::of(&mut scratch.sweep(name, &format!("--device {DEVICE} {flags}"), &format!("'{}' {words}", python())));
    assert_eq!(scratch.processes(), Vec::<PathBuf>::new());
    run
}

/// Those alive that have all of these fields.
pub fn tensors<'a>(report: &'a Value, like: &Value) -> Vec<&'a Value> {
    let is_like = |tensor: &&Value| like.as_object().unwrap().iter().all(|(key, value)| tensor[key] == *value);
    report["alive"]["tensors"].as_array().unwrap().iter().filter(is_like).collect()
}

/// The sum of what is alive, which must be what the allocator counted.
#[track_caller]
pub fn explained(report: &Value) -> u64 {
    let sum = tensors(report, &json!({})).iter().map(|tensor| number(&tensor["bytes"])).sum();
    assert_eq!(report["alive"]["bytes"], sum, "{report:#}");
    sum
}

#[track_caller]
fn assert_alive(report: &Value, count: usize, like: Value) {
    assert_eq!(tensors(report, &like).len(), count, "{like} in {:#}", report["alive"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn the_parts_of_a_profile_have_their_owners_and_sum_to_the_peak_of_a_run_without_it() {
    let scratch = script("torch.save(net.state_dict(), 'best.pt')").with("own.py", OWN_PEAK).with("best.pt", "mine");
    let report = inspect(&scratch, "profile", "train.py").exits(0).json();
    let _gpu = claim(false);
    let own = scratch.python(&format!("--device {DEVICE} --batch-sizes 1 --steps 4"), "own.py").exits(0).json();
    let (log, peak) = (log_of(trial(&own, 1)), explained(&report));
    assert!(log.contains(&format!("own peak {peak};")) && report["allocated_bytes"] == peak, "{peak}: {log}");
    assert_eq!(scratch.read("best.pt"), "mine");

    let phases: Vec<_> = report["phases"].as_array().unwrap().iter().map(|it| &it["phase"]).collect();
    assert_eq!(phases, ["setup", "forward", "backward", "optimizer"]);
    // Adam's temporaries are freed by no op, and within its phase.
    assert!(number(&report["phases"][3]["held_bytes"]) + 400_000 <= number(&report["phases"][3]["peak_bytes"]));
    assert_eq!(report["alive"]["phase"], "backward");
    let (hidden, weight) = (json!([1001, 2000]), json!([2000, 50]));
    let made = |kind, module, line, shape| json!({"kind": kind, "module": module, "line": line, "shape": shape});
    assert_alive(&report, 1, made("activation", "body.1", "train.py:12", &hidden));
    assert_alive(&report, 1, made("gradient", "head", "train.py:13", &hidden));
    assert_alive(&report, 1, made("gradient", "body.1", "train.py:12", &hidden));
    assert_alive(&report, 2, made("optimizer_state", "body.0", "train.py:21", &weight));
    assert_alive(&report, 1, json!({"kind": "parameter", "module": "body.0", "shape": weight, "dtype": "f32"}));
    assert_alive(&report, 1, json!({"kind": "other", "module": null, "line": "train.py:16", "shape": [300_001]}));
}

#[test]
#[ignore = "needs PyTorch"]
fn what_another_thread_holds_is_in_the_sum() {
    let extra = "import threading; \
                 other = threading.Thread(target=lambda: kept.append(library.ones(4_700_001, device))); \
                 other.start(); other.join(); del kept[:-1]";
    let report = inspect(&script(extra), "profile", "train.py").exits(0).json();
    explained(&report);
    let others = tensors(&report, &json!({"kind": "other", "shape": null}));
    assert!(others.iter().any(|it| number(&it["bytes"]) >= 4 * 4_700_001), "{report:#}");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_profile_shows_what_was_alive_at_an_out_of_memory_error_that_the_script_caught() {
    let extra = "with __import__('contextlib').suppress(RuntimeError): torch.empty((step - 1) << 44, device=device)";
    let report = inspect(&script(extra), "profile", "train.py").exits(1).json();
    let alive = &report["alive"];
    assert_eq!([&report["status"], &alive["at"], &alive["phase"]], ["oom", "out_of_memory", "forward"]);
    assert_eq!(alive["step"], 2);
    assert_eq!((&alive["asked"]["line"], number(&alive["asked"]["bytes"])), (&json!(EXTRA_LINE), 1 << 46));
    explained(&report);
    assert_alive(&report, 1, json!({"kind": "activation", "module": "body.1", "line": "train.py:12"}));
    // The squares were freed just before.
    assert_alive(&report, 0, json!({"line": "train.py:18", "shape": [1001, 30]}));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_profile_shows_what_filled_the_cap() {
    let extra = "for _ in range(40): kept.append(torch.ones(16 << 20, device=device))";
    let report = inspect(&script(extra), "profile --memory 1GiB", "train.py").exits(1).json();
    assert_eq!([&report["status"], &report["alive"]["at"]], ["oom", "out_of_memory"]);
    explained(&report);
    assert!((4..=16).contains(&tensors(&report, &json!({"line": EXTRA_LINE, "bytes": 64 * MIB})).len()), "{report:#}");
}

#[track_caller]
pub fn leak(scratch: &Scratch, flags: &str, words: &str, status: i32) -> Value {
    inspect(scratch, &format!("leak {flags}"), words).exits(status).json()["stages"][0].take()
}

#[test]
#[ignore = "needs PyTorch"]
fn leak_names_the_line_of_the_leaky_script_and_passes_the_plain_one() {
    let leaky = leak(&Scratch::new(), "--batch-size 2", &case("leaky"), 1);
    assert_eq!([&leaky["meter"], &leaky["line"]], ["allocated", "leaky.py:24"], "{leaky:#}");
    let plain = leak(&Scratch::new(), "--batch-size 2", &format!("{} --samples 64", case("plain")), 0);
    assert_eq!((&plain["leaks"], plain["steps"].as_array().unwrap().len()), (&json!(false), 20));
    for meter in ["reserved_bytes", "device_free_bytes"] {
        assert_eq!(plain["steps"][19][meter].is_u64(), DEVICE == "cuda", "{plain:#}");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn leak_finds_64_kib_a_step_in_tensors_or_on_the_host() {
    let tensors = leak(&script("kept.append(library.ones(16384, device))"), "", "train.py", 1);
    assert_eq!((&tensors["line"], number(&tensors["bytes_per_step"])), (&json!(EXTRA_LINE), 64 << 10));
    let host = leak(&script("kept.append(os.urandom(65536))"), "", "train.py", 1);
    assert_eq!((&host["meter"], &host["line"]), (&json!("host"), &Value::Null), "{host:#}");
    assert!((48 << 10..96 << 10).contains(&number(&host["bytes_per_step"])), "{host:#}");
}
