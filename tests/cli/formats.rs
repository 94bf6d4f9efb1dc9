//! The formats, and where results and progress go.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{MIB, Run};
use crate::{assert_has, command, report, sweep, tiny};

const SCOPE: &str = "hold for sweep's engine and its own XNet2d, not for a PyTorch run";

#[test]
fn the_table_says_what_was_measured_and_the_log_is_plain_lines() {
    let run = tiny("--memory 64MiB --batch-sizes 2 1500 --validate --set model.global_ratio=1.5").exits(0);
    assert_has(
        &run.stdout,
        &["CPU", "64 MiB (--memory)", "32x32", "[8, 16]", "[1, 1]", "1.5", "a validation pass", "OOM"],
    );
    assert_has(
        &run.stdout,
        &[
            "Train with batch 2 on the CPU within 64 MiB (measured). The largest that fits is 2, of those tried.",
            "Why 2: it keeps 10% headroom",
        ],
    );
    let log: Vec<_> = run.stderr.lines().map(|line| line.split(',').next().unwrap()).collect();
    assert_eq!(log, ["batch 2 (measured): ok", "batch 1500 (measured): OOM"]);
    assert!(run.stdout.is_ascii() && !(run.stdout + &run.stderr).contains(['\x1b', '\r']));
}

#[test]
fn every_format_names_the_framework_the_precision_and_the_source() {
    for format in ["table", "json", "csv", "markdown", "html"] {
        let run = tiny(&format!("--estimate --precision bf16 --format {format}")).exits(0);
        assert_has(&run.stdout, &["candle", "bf16", "estimated", SCOPE]);
    }
}

#[test]
fn csv_holds_the_figures_of_json_and_leaves_the_absent_empty() {
    let arguments = "--gpu 16GiB --batch-sizes 4 --vary train.ema=true";
    let text = tiny(&format!("{arguments} --format csv")).exits(0).stdout;
    let [header, row] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
    let cell = |name| header.split(',').zip(row.split(',')).find(|(column, _)| *column == name).unwrap().1;
    assert_eq!(["train.ema", "batch", "status", "step_seconds", "max_batch"].map(cell), ["true", "4", "ok", "", "4"]);
    assert_eq!(cell("allocated_bytes"), report(arguments, 0)["trials"][0]["allocated_bytes"].to_string());
}

#[test]
fn output_replaces_a_file_through_its_link_in_the_format_of_its_name() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("kept.json");
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&file, folder.path().join("link.json")).unwrap();
    let run = |arguments: &str| Run::of(command(&format!("{arguments} --output link.json")).current_dir(&folder));

    run("--gpu t4 --precision bf16").exits(2);
    assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    assert_eq!(run("--gpu t4").exits(0).stdout, "");
    assert_eq!(run("--gpu t4 --batch-sizes 5 --quiet").exits(0).stdout, "5\n");
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(&file).unwrap()).unwrap()["max_batch"], 5);
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn an_output_named_as_a_page_is_one_unless_the_format_says_otherwise() {
    let folder = TempDir::new().unwrap();
    for (name, flags, is_page) in [("a.html", "", true), ("b.HTM", "", true), ("c.html", "--format csv", false)] {
        Run::of(command(&format!("gpus --output {name} {flags}")).current_dir(&folder)).exits(0);
        assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap().starts_with("<!doctype html>"), is_page);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn results_that_a_full_disk_does_not_take_go_to_stdout() {
    let run = sweep("--gpu t4 --format json --output /dev/full").exits(2);
    assert_has(&run.stderr, &["--output: cannot write /dev/full"]);
    assert_eq!(run.json()["max_batch"], 8);
}

#[test]
fn a_closed_stdout_ends_quietly() {
    let note = "note: These figures hold for sweep's engine and its own XNet2d, not for a PyTorch run.\n";
    for (arguments, stderr) in [("gpus", ""), ("--print-config", ""), ("--gpu t4 --quiet", note)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(Run::of(command(arguments).stdout(writer)).exits(0).stderr, stderr);
    }
}

#[test]
fn gpus_lists_the_cards() {
    assert_has(&sweep("gpus").exits(0).stdout, &["a100-40gb", "40377"]);
    let t4 = json!({"name": "t4", "capacity_bytes": 14_913 * MIB, "bf16": false, "basis": "public logs",
        "architecture": "sm_75", "multiprocessors": 40, "shared_memory_bytes": 64 << 10, "l2_bytes": 4 * MIB});
    assert_eq!(sweep("gpus --format json").exits(0).json()["cards"][0], t4);
}

#[test]
fn print_config_gives_each_value_with_its_source() {
    let arguments = "--print-config --set train.amp=false --device cuda";
    let printed = sweep(&format!("{arguments} --format json")).exits(0).json();
    assert_eq!(
        (&printed["config"]["train"]["amp"], &printed["sources"]["train.amp"]),
        (&json!(false), &json!("--set"))
    );
    assert_eq!(printed["parameters"], 3_112_863);
    assert_has(&sweep(&format!("{arguments} --format csv")).exits(0).stdout, &["\ntrain.amp,false,'--set\n"]);
}
