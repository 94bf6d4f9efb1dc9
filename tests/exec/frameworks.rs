//! Real training scripts. Those named `extras` need Lightning and JAX.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::WAITS_IN_SECONDS;
use crate::support::scripts::{Scratch, case, log_of, tiny_script};
use crate::support::{MIB, assert_has, column, number, trial};

/// Sweeps a small and a large batch, and checks what must hold for any sound script.
#[track_caller]
fn sound(scratch: &Scratch, words: &str, large: u64, framework: &str) -> Value {
    let report = scratch.python(&format!("--batch-sizes 2 {large}"), words).exits(0).json();
    assert_eq!((&report["framework"], &report["warnings"]), (&json!(framework), &json!([])), "{report:#}");
    assert_eq!([column(&report, "status"), column(&report, "steps")], [json!(["ok", "ok"]), json!([3, 3])]);
    let reserved = |batch| number(&trial(&report, batch)["reserved_bytes"]);
    assert!(reserved(large) > reserved(2) + 20 * MIB, "{report:#}");
    assert!(trial(&report, large)["step_seconds"].as_f64() > Some(0.0));
    assert_eq!(scratch.processes(), Vec::<PathBuf>::new());
    report
}

#[test]
#[ignore = "needs PyTorch"]
fn a_plain_script_keeps_its_checkpoint_although_a_trial_ends_an_epoch() {
    let scratch = Scratch::new().with("checkpoint.pt", "a night of training");
    let report = sound(&scratch, &format!("{} --samples 32", case("plain")), 32, "pytorch");
    assert_has(&log_of(trial(&report, 32)), &["epoch 1 loss"]);
    assert_eq!(scratch.read("checkpoint.pt"), "a night of training");
    assert_eq!(report["precision"], "f32");
    let row = trial(&report, 32);
    assert!(row["images_per_second"].is_number() && row["delivered_batch"] == 32, "{row}");
    // The two loader workers are forks, and share nearly all their pages with the script.
    let (largest_process, host) = (number(&row["reserved_bytes"]), number(&row["host_bytes"]));
    assert!((largest_process..2 * largest_process).contains(&host), "{row}");
}

#[test]
#[ignore = "needs PyTorch"]
fn accumulation_gives_no_rate_of_images() {
    let report = sound(&Scratch::new(), &case("accumulate"), 64, "pytorch");
    assert!(trial(&report, 64)["images_per_second"].is_null());
}

#[test]
#[ignore = "needs PyTorch"]
fn torchrun_reports_a_rank_and_not_the_sum() {
    let torchrun =
        |ranks| format!("-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}");
    let two = sound(&Scratch::new(), &format!("{} {}", torchrun(2), case("ddp")), 64, "pytorch");
    assert_eq!(column(&two, "ranks"), json!([2, 2]));
    let one = Scratch::new().python("--batch-sizes 2", &format!("{} {}", torchrun(1), case("ddp"))).exits(0).json();
    assert!(number(&trial(&two, 2)["reserved_bytes"]) < number(&trial(&one, 2)["reserved_bytes"]) * 5 / 4);
}

#[test]
#[ignore = "needs Lightning"]
fn extras_lightning_leaves_no_checkpoint() {
    let scratch = Scratch::new();
    sound(&scratch, &format!("{} --samples 256", case("lightning_fit")), 256, "pytorch");
    assert!(!scratch.path("lightning_logs").exists());
}

#[test]
#[ignore = "needs JAX"]
fn extras_jax_steps_are_the_calls_that_compute_a_gradient() {
    sound(&Scratch::new(), &case("jax_train"), 8192, "jax");
    let script = "import jax, jax.numpy as jnp\nprepare = jax.jit(lambda x: x + 1)\n\
                  for step in range(9):\n    for _ in range(5): x = prepare(jnp.ones((2, 3)))\n    print(step)\n    \
                  jax.jit(jax.vmap(jax.grad(jnp.sum)))(x)";
    let scratch = Scratch::new().with("train.py", script);
    assert!(log_of(trial(&scratch.python("--batch-sizes 2", "train.py").exits(0).json(), 2)).ends_with("1\n2\n"));
}

#[test]
#[ignore = "needs JAX"]
fn extras_jax_growth_is_the_size_of_the_arrays_that_a_step_keeps() {
    let script = "import jax, jax.numpy as jnp\nkept = []\n\
                  for step in range(9): kept.append(jax.grad(jnp.sum)(jnp.ones(1 << 18)))";
    let report = Scratch::new().with("train.py", script).python("--batch-sizes 2", "train.py").exits(0).json();
    assert_eq!(trial(&report, 2)["growth_bytes_per_step"], MIB, "{report:#}");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_step_is_a_real_update_of_every_optimizer() {
    let scratch = tiny_script(
        "class Twice(torch.optim.SGD):\n    def step(self): super().step()\n\
         slow, scaler = Twice([w], lr=0.1), torch.amp.GradScaler('cpu')\n\
         for batch in range(1, 99):\n    print(batch)\n    optimizer.zero_grad()\n    \
         scaler.scale(w.sum() * (float('inf') if batch < 3 else 1)).backward()\n    \
         scaler.step(optimizer)\n    scaler.update()\n    if batch % 4 == 0: slow.step()",
    );
    assert!(log_of(trial(&scratch.python("--batch-sizes 2", "train.py").exits(0).json(), 2)).ends_with("\n12\n"));
}

#[test]
#[ignore = "needs PyTorch"]
fn an_update_in_parts_is_one_step() {
    let scratch = Scratch::new();
    let report = scratch.python("--batch-sizes 4", &case("update_in_parts")).exits(0).json();
    assert!(log_of(trial(&report, 4)).ends_with("forward 1\nforward 2\n"), "{}", log_of(trial(&report, 4)));
    assert_eq!(report["warnings"], json!([]));
}

#[test]
#[ignore = "needs PyTorch"]
fn an_update_counts_only_after_a_backward_pass_of_either_kind() {
    let scratch = tiny_script(
        "for _ in range(5): optimizer.step()\n\
         for count in range(1, 9):\n    print(count)\n    [w.grad] = torch.autograd.grad(w.sum(), [w])\n    optimizer.step()",
    );
    assert!(log_of(trial(&scratch.python("--batch-sizes 2", "train.py").exits(0).json(), 2)).ends_with("2\n3\n"));
}

#[test]
#[ignore = "needs PyTorch"]
fn an_out_of_memory_error_counts_behind_the_scripts_own_error() {
    for style in ["chained", "mps"] {
        let run = Scratch::new().python("--batch-sizes 13", &format!("{} --style {style}", case("wrapped_oom")));
        assert_eq!(column(&run.exits(1).json(), "status"), json!(["oom"]), "{style}");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn an_unused_optimizer_does_not_spoil_a_trial() {
    let scratch = tiny_script("unused = torch.optim.SGD([w], lr=0.1)\nfor _ in range(int(sys.argv[1])): step()");
    let report = scratch.python("--batch-sizes 5 99", "train.py {batch}").exits(0).json();
    assert_eq!(column(&report, "steps"), json!([1, 3]));
    assert_has(&report["warnings"].to_string(), &["1 of the script's optimizers never stepped", "--confirm"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn a_slow_import_is_not_taken_for_a_command_that_outlived_the_watch() {
    let scratch = tiny_script("while True: step()").with(
        "slowly.py",
        "import sys, time\nclass Slow:\n    def find_spec(self, name, *_):\n        \
         if name == 'torch.nn': time.sleep(int(sys.argv[1]))\nsys.meta_path.insert(0, Slow())\nimport train",
    );
    // The import always lasts longer than the watch, so the script steps only if the watch has stopped for it.
    let takes_its_steps = |watch: u64| {
        let run = scratch.python(&format!("--batch-sizes 2 --watch {watch}"), &format!("slowly.py {}", watch + 1));
        column(&run.exits(0).json(), "steps") == json!([3])
    };
    assert!(WAITS_IN_SECONDS.into_iter().any(takes_its_steps), "the watch ended every trial during the import");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_script_fits_only_if_it_steps_and_catches_no_out_of_memory_error() {
    let scratch = tiny_script(
        "batch = int(sys.argv[1])\ntry:\n    if batch == 2: raise torch.OutOfMemoryError('CUDA out of memory.')\n    \
         if batch == 3: torch.empty(1 << 60, dtype=torch.uint8)\nexcept RuntimeError:\n    pass\n\
         for _ in range({4: 0, 5: 2}.get(batch, 9)): step()",
    );
    let report = scratch.python("--batch-sizes 2 3 4", "train.py {batch}").exits(3).json();
    assert_eq!(column(&report, "status"), json!(["oom", "oom", "error"]));
    assert_has(&scratch.python("--batch-sizes 5", "train.py {batch}").exits(0).stderr, &["after 2 of 3 steps"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn a_rank_that_runs_out_of_memory_ends_one_that_hangs() {
    let scratch = tiny_script(
        "import os, time\nif os.fork() == 0: raise torch.OutOfMemoryError('CUDA out of memory.')\ntime.sleep(600)",
    );
    assert_eq!(column(&scratch.python("--batch-sizes 2", "train.py").exits(1).json(), "status"), json!(["oom"]));
    assert_eq!(scratch.processes(), Vec::<PathBuf>::new());
}

#[test]
#[ignore = "needs PyTorch"]
fn what_compiled_code_saves_is_undone() {
    let scratch = tiny_script(
        "torch.save(w, 'final.bin')\n__import__('safetensors.torch').torch.save_file({'w': w}, 'weights.bin')\n\
         torch.jit.trace(torch.nn.ReLU(), w).save('traced.bin')\nprint(torch.load('final.bin').shape)\n\
         while True: step()",
    );
    let report = scratch.python("--batch-sizes 2 --protection undo", "train.py").exits(0).json();
    assert_has(&log_of(trial(&report, 2)), &["Size([4])"]);
    for name in ["final.bin", "weights.bin", "traced.bin"] {
        assert!(!scratch.path(name).exists(), "{name}");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn gradients_that_are_never_finite_end_the_trial() {
    let scratch = tiny_script(
        "scaler = torch.amp.GradScaler('cpu')\nwhile True:\n    scaler.scale(w.sum() / 0).backward()\n    scaler.step(optimizer)\n    scaler.update()",
    );
    assert_eq!(column(&scratch.python("--batch-sizes 2", "train.py").exits(3).json(), "status"), json!(["non_finite"]));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_small_data_set_is_warned_of_and_bounds_the_search() {
    let scratch =
        tiny_script("while True:\n    for _ in torch.utils.data.DataLoader(range(20), int(sys.argv[1])): step()");
    let searched = scratch.python("--find-max", "train.py {batch}").exits(0);
    assert_has(&searched.stderr, &["the data set has 20 samples"]);
    assert_eq!(searched.json()["max_batch"], 20);
    let listed = scratch.python("--batch-sizes 16 32", "train.py {batch}").exits(0).json();
    assert_eq!((column(&listed, "status"), &listed["recommended_batch"]), (json!(["ok", "ok"]), &json!(16)));
}

/// The report of confirming `batch` under a cap that its short trial fits with 100 MiB to spare.
#[track_caller]
fn confirming(name: &str, batch: u64, steps: u64) -> serde_json::Value {
    let scratch = Scratch::new();
    let short = scratch.python(&format!("--batch-sizes {batch}"), &case(name)).exits(0).json();
    let cap = number(&trial(&short, batch)["reserved_bytes"]) + 100 * MIB;
    let flags = format!("--batch-sizes {batch} --memory {cap} --confirm {steps}");
    let report = scratch.python(&flags, &case(name)).json();
    assert_eq!([&report["trials"][0]["status"], &report["trials"][1]["status"]], ["ok", "oom"]);
    assert_has(&report["warnings"].to_string(), &[&format!("batch {batch} failed in the longer run")]);
    assert_ne!(report["recommended_batch"], batch);
    // A smaller batch passes only once it has gone further through the data than the one that failed.
    let samples = |trial: &serde_json::Value| number(&trial["steps"]) * number(&trial["batch"]);
    let trials = report["trials"].as_array().unwrap();
    let mut passes = trials[2..].iter().filter(|trial| trial["status"] == "ok");
    assert!(trials.len() > 2 && passes.all(|trial| samples(trial) > samples(&trials[1])), "{report:#}");
    report
}

#[test]
#[ignore = "needs PyTorch"]
fn confirm_catches_a_late_spike() {
    let report = confirming("late_spike", 64, 6);
    assert_eq!(trial(&report, number(&report["recommended_batch"]))["status"], "ok");
}

#[test]
#[ignore = "needs PyTorch"]
fn confirm_catches_a_leak() {
    // Whether any smaller batch gets as far depends on malloc.
    assert_has(&confirming("leaky", 16, 200)["warnings"].to_string(), &["still rising"]);
}
