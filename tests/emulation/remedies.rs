//! The changes that advice tries on an unchanged script. Each is held against the script with that change made by hand.

use std::fs;

use serde_json::{Value, json};

use crate::support::scripts::Scratch;
use crate::support::{Run, assert_has, number};

fn run(scratch: &Scratch, flags: &str, words: &str) -> Run {
    let cases = std::path::absolute("tests/cases").unwrap();
    scratch.emulate("exec", flags, &format!("'{}'/{words} --batch-size {{batch}}", cases.display()))
}

/// The advice of a sweep in which nothing fits, and how many trials it took beyond its lines.
fn advice(flags: &str, words: &str) -> (Value, usize) {
    let scratch = Scratch::new();
    let advice = run(&scratch, flags, words).exits(1).json()["advice"][0].take();
    let lines: usize = ["remedies", "dismissed"].iter().map(|it| advice[it].as_array().unwrap().len()).sum();
    (advice, fs::read_dir(scratch.path("logs")).unwrap().count().saturating_sub(lines))
}

fn changes(advice: &Value) -> Vec<&str> {
    advice["remedies"].as_array().unwrap().iter().map(|it| it["change"].as_str().unwrap()).collect()
}

fn assert_is_like(remedy: &Value, flags: &str, by_hand: &str) {
    let trial = run(&Scratch::new(), flags, by_hand).exits(0).json()["trials"][0].take();
    let ratio = |field: &str| remedy[field].as_f64().unwrap() / trial[field].as_f64().unwrap();
    assert!((ratio("needed_bytes") - 1.0).abs() < 0.02, "{remedy:#} {trial:#}");
    assert!((ratio("step_seconds") - 1.0).abs() < 0.1, "{remedy:#} {trial:#}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_first_remedy_of_a_plain_loop_is_what_its_line_gives() {
    for (words, cap_gib, change, setting, by_hand) in [
        ("unet3d", 13, "checkpointing", "in ['Sequential']", "--checkpoint Sequential"),
        ("wide", 14, "fused_optimizer", "torch.optim.AdamW(..., fused=True)", "--optimizer fused"),
        ("flat --side 1536", 12, "autocast", "torch.autocast('cuda', torch.bfloat16)", "--autocast"),
        ("unet3d --side 128 --validation-batch 16", 10, "validation_batch", "batch_size=4", "--validation-batch 4"),
    ] {
        let (flags, words) = (format!("--batch-sizes 1 --memory {cap_gib}GiB"), format!("remedies/plain.py {words}"));
        let (advice, further_trials) = advice(&flags, &words);
        let remedy = &advice["remedies"][0];
        assert!(remedy["change"] == change && remedy["fits"] == true && further_trials <= 5, "{advice:#}");
        assert_has(remedy["settings"][0].as_str().unwrap(), &[setting]);
        assert_is_like(remedy, &flags, &format!("{words} {by_hand}"));
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_trainer_that_no_single_change_helps_enough_gets_a_combination_in_its_own_words() {
    let words = "remedies/with_trainer.py small --lora";
    let (advice, _) = advice("--batch-sizes 4 --memory 1300MiB --steps 3", words);
    let remedy = &advice["remedies"][0];
    assert!(remedy["change"].as_str().unwrap().starts_with("checkpointing+accumulation"), "{advice:#}");
    assert_eq!(remedy["settings"][0], "TrainingArguments(gradient_checkpointing=True)");
    let by_hand = format!("{words} --checkpoint --accumulate {}", remedy["accumulation_steps"]);
    assert_is_like(remedy, &format!("{} --steps 3", remedy["flags"].as_str().unwrap()), &by_hand);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn lightning_gets_its_remedies_by_time_and_accumulation_counts_every_batch() {
    let words = "remedies/with_lightning.py vit_base_patch16_224";
    let (advice, _) = advice("--batch-sizes 256 --memory 16GiB --steps 3", words);
    assert_eq!(changes(&advice), ["accumulation", "checkpointing"]);
    assert_eq!(advice["remedies"][0]["settings"], json!(["Trainer(accumulate_grad_batches=2)"]));
    assert_is_like(&advice["remedies"][0], "--batch-sizes 128 --steps 3", &format!("{words} --accumulate 2"));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn state_that_is_too_large_is_sharded_or_kept_in_8_bits() {
    let flags = "--batch-sizes 1 --memory 10GiB --steps 3";
    let (alone, _) = advice(flags, "remedies/plain.py wide");
    assert_eq!((changes(&alone)[0], &alone["remedies"][0]["keeps_results"]), ("8bit_optimizer", &json!(false)));
    assert_eq!(number(&alone["cause"]["optimizer_state_bytes"]), 2 * number(&alone["cause"]["weight_bytes"]));
    assert_eq!(changes(&advice(&format!("{flags} --gpus 4"), "remedies/plain.py wide").0), ["sharding"]);
    let (on_two, _) = advice("--batch-sizes 1 --memory 6GiB --steps 3 --gpus 2", "remedies/plain.py wide");
    assert_eq!((changes(&on_two)[0], &on_two["remedies"][0]["flags"]), ("sharding+gpus", &json!("--gpus 4")));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn fragmentation_is_named_and_expandable_segments_are_what_the_variable_gives() {
    let (flags, words) = ("--batch-sizes 1 --memory 15GiB --steps 3", "remedies/plain.py unet3d");
    let (advice, _) = advice(flags, words);
    let remedy = &advice["remedies"][0];
    assert!(remedy["change"] == "expandable_segments" && number(&advice["cause"]["fragmentation_bytes"]) > 900 << 20);
    let script = std::path::absolute("tests/cases/remedies/plain.py").unwrap();
    let scratch = Scratch::new();
    let mut command =
        scratch.emulation("exec", flags, &format!("'{}' unet3d --batch-size {{batch}}", script.display()));
    let by_hand = Run::of(command.env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")).exits(0).json();
    assert_eq!(by_hand["trials"][0]["needed_bytes"], remedy["needed_bytes"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn checkpointing_that_never_runs_is_named_and_a_change_that_cannot_be_made_says_so() {
    let flags = "--batch-sizes 1 --memory 1300MiB --steps 2 --format table";
    let idle = run(&Scratch::new(), flags, "scripts/idle_checkpointing.py").exits(1);
    assert_has(&idle.stdout, &["checkpointing was asked for and never ran", "Write: model.train()"]);
    let flat = run(&Scratch::new(), flags, "remedies/plain.py flat --side 768").exits(1);
    assert_has(&flat.stdout, &["No help from checkpointing: the model has neither a switch for it nor repeated"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn shapes_that_strand_the_cache_in_later_steps_get_expandable_segments() {
    let (advice, _) = advice("--batch-sizes 12 --memory 10GiB --rehearse 200", "scripts/stranded_cache.py");
    assert_eq!(advice["activity"]["name"], "other shapes");
    assert!(number(&advice["cause"]["fragmentation_bytes"]) > 1 << 30, "{advice:#}");
    let expandable = advice["remedies"].as_array().unwrap().iter().find(|it| it["change"] == "expandable_segments");
    assert!(expandable.is_some_and(|it| it["fits"] == true), "{advice:#}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_workspace_of_cudnn_benchmark_is_named_whether_or_not_the_batch_fits() {
    let body = "torch.backends.cudnn.benchmark = True\n\
                torch.nn.Conv3d(32, 32, 3).cuda()(torch.empty(int(sys.argv[1]), 32, 64, 64, 64, device='cuda'))";
    let flags = "--batch-sizes 1 64 --memory 1GiB --steps 2 --format table";
    let stdout = crate::on_gpu(body).emulate("exec", flags, "train.py {batch}").exits(0).stdout;
    let clause = "cudnn.benchmark's first step takes a workspace of";
    assert_has(
        &stdout,
        &[&format!("The peak at batch 1 is above the need: {clause}"), &format!("activations; {clause}")],
    );
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_batch_that_is_a_classes_attribute_is_swept_and_advised_on() {
    let scratch =
        Scratch::new().with("train.py", &fs::read_to_string("tests/cases/scripts/batch_in_python.py").unwrap());
    let flags = "--batch-sizes 64 --memory 100MiB --steps 2 --edit train.py:Settings.batch_size";
    let advice = &scratch.emulate("exec", flags, "train.py").exits(1).json()["advice"][0];
    assert_eq!(advice["remedies"][0]["flags"], "--batch-sizes 8", "{advice:#}");
}
