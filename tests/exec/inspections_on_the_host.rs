//! What `sweep profile` and `sweep leak` do with a script on any device.

use serde_json::json;

use crate::inspections::{explained, inspect, leak, script, tensors};
use crate::support::scripts::Scratch;
use crate::support::{Run, assert_has, number};

const TORCHRUN: &str = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py";

#[test]
fn a_command_that_cannot_be_studied_is_told_why() {
    for name in ["profile", "leak"] {
        let run = |flags, words| Run::of(&mut Scratch::new().sweep(name, flags, words));
        assert_has(&run("", "echo {batch}").exits(2).stderr, &["{batch}", "--batch-size N"]);
        assert_has(&run("--batch-size 4", "echo").exits(2).stderr, &["--batch-size", "has no {batch}"]);
        assert_has(&run("--estimate", "echo").exits(2).stderr, &["--estimate"]);
        assert_has(&run("", "no-such-program").exits(2).stderr, &["cannot run no-such-program"]);
        assert_has(&run("--batch-size 4", "test {batch} = 4").exits(3).stdout, &["imported no PyTorch"]);
    }
}

#[test]
#[ignore = "needs Python"]
fn jax_cannot_be_inspected() {
    let jax = "import types\n__version__, errors, jit, grad = '1', None, None, lambda function: function\n\
               block_until_ready = local_devices = lambda *_: []\n\
               tree_util = types.SimpleNamespace(tree_leaves=local_devices)";
    let scratch = Scratch::new().with("jax.py", jax).with("train.py", "import jax\nwhile True: jax.grad(abs)(1)");
    for name in ["profile", "leak"] {
        assert_has(&inspect(&scratch, name, "train.py").exits(3).stdout, &["not JAX's"]);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_script_that_uses_the_profiler_is_told_to_turn_it_off() {
    let run = inspect(&script("torch.profiler.profile().start()"), "profile", "train.py").exits(3);
    assert_has(&run.stdout, &["starts PyTorch's profiler"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn the_rank_that_takes_most_is_shown_and_named() {
    let scratch = script("if os.environ['RANK'] == '1': kept.append(torch.ones(16384))");
    let profile = inspect(&scratch, "profile --format table", TORCHRUN).exits(0);
    assert_has(&profile.stdout, &["1, which has the highest peak of the 2 here", "train.py:19"]);
    let leak = inspect(&scratch, "leak --steps 8 --format table", TORCHRUN).exits(1);
    assert_has(&leak.stdout, &["1, whose memory grew most of the 2 here", "train.py:19"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn a_recomputed_activation_keeps_its_line_and_a_script_that_ends_early_its_names() {
    let scratch = script("if step == 3: break");
    let text = scratch.read("train.py").replace("self.body(x)", "checkpoint(self.body, x, use_reentrant=False)");
    let scratch =
        scratch.with("train.py", &text.replace("import nn", "import nn; from torch.utils.checkpoint import *"));
    let report = inspect(&scratch, "profile", "train.py").exits(0).json();
    explained(&report);
    let recomputed = json!({"kind": "activation", "module": "body.1", "line": "train.py:12", "shape": [1001, 2000]});
    assert_eq!((&report["alive"]["phase"], tensors(&report, &recomputed).len()), (&json!("backward"), 1), "{report:#}");
}

#[test]
#[ignore = "needs PyTorch"]
fn neither_our_records_nor_another_threads_releases_look_like_a_leak() {
    let extra = "kept.append(torch.ones(999 + step)); other = __import__('threading').Thread(target=kept.clear); \
                 other.start(); other.join()";
    assert_eq!(leak(&script(extra), "--steps 80", "train.py", 0)["leaks"], false);
}

#[test]
#[ignore = "needs PyTorch"]
fn leak_reads_a_stand_in_for_an_xpu() {
    let xpu = "import types, torch\ndef pretend(kept):\n    \
        frames = [{'filename': torch.__file__, 'line': 1}, {'filename': 'train.py', 'line': 7}]\n    \
        block = {'state': 'active_allocated', 'size': 4096, 'frames': frames}\n    \
        snapshot = lambda: {'segments': [{'device': 1, 'blocks': [block] * len(kept)}]}\n    \
        held = lambda gpu: 4096 * len(kept) * gpu\n    \
        torch.xpu = types.SimpleNamespace(is_initialized=lambda: True, is_available=lambda: False, \
        device_count=lambda: 2, synchronize=held, memory_allocated=held, max_memory_allocated=held, \
        memory_reserved=lambda gpu: 1 << 21, max_memory_reserved=held, mem_get_info=lambda gpu: (1 << 30, 1 << 31), \
        memory=types.SimpleNamespace(_snapshot=snapshot))";
    let scratch = script("kept.append(__import__('xpu').pretend(kept))").with("xpu.py", xpu);
    let stage = leak(&scratch, "--steps 8", "train.py", 1);
    assert_eq!((&stage["line"], number(&stage["bytes_per_step"])), (&json!("train.py:7"), 4096));
    assert_eq!([&stage["steps"][0]["reserved_bytes"], &stage["steps"][0]["device_free_bytes"]], [1 << 21, 1 << 30]);
}
