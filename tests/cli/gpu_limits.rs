//! An answer for a built-in model says what its GPU would refuse, whatever memory that GPU has.

use crate::support::{Run, command};
use crate::{assert_has, sweep};

/// A T4 has the least shared memory of all the GPUs that the engine runs on.
#[test]
fn a_t4_launches_a_scan_of_any_width() {
    for precision in ["f16", "f32"] {
        for channels in [368, 384, 1024, 4096] {
            let model = format!("model.global_ratio=1 model.encoder_channels=[48,96,192,{channels}]");
            sweep(&format!("--gpu t4 --batch-sizes 2 --image-size 32 32 --precision {precision} --set {model}"))
                .exits(0);
        }
    }
}

#[test]
fn a_t4_launches_the_longest_wavelet_and_attention() {
    for precision in ["f16", "f32"] {
        for model in ["model.wavelet_type=db4 model.wavelet_level=3", "model.name=gpt"] {
            sweep(&format!("--gpu t4 --batch-sizes 2 --precision {precision} --set {model}")).exits(0);
        }
    }
}

#[test]
fn a_v100_runs_no_built_in_model() {
    for command in ["--find-max", "profile"] {
        let run = sweep(&format!("{command} --gpu v100-32gb")).exits(2);
        assert_has(&run.stderr, &["v100-32gb is sm_70", "needs sm_75", "--model"]);
    }
    let report = sweep("--gpu v100-32gb,t4 --batch-sizes 8 --format json").exits(0).json();
    assert_eq!(report["answers"][0]["note"], "is sm_70, and sweep's engine needs sm_75");
    assert_eq!(report["answers"][1]["max_batch"], 8);
}

#[test]
fn advice_names_only_gpus_that_would_run_the_model() {
    let advised = |precision| {
        let report =
            sweep(&format!("--gpu 4GiB --batch-sizes 240 --precision {precision} --format json")).exits(1).json();
        report["advice"][0]["card"].clone()
    };
    // By memory alone, the smallest GPU for both is the T4, which has no bf16.
    assert_eq!(advised("f16"), "t4");
    assert_eq!(advised("bf16"), "a10g");
}

#[test]
fn advice_names_only_gpus_that_the_user_can_have() {
    let with = |gpus| Run::of(command("--gpu 4GiB --batch-sizes 240 --format json").env("SWEEP_GPUS", gpus));
    assert_eq!(with("h200, 5080").exits(1).json()["advice"][0]["card"], "rtx5080");
    assert_has(&with("t4,a100").exits(2).stderr, &["SWEEP_GPUS: a100: several GPUs"]);
}

#[test]
fn a_calibration_that_fails_leaves_the_last_one() {
    let data = tempfile::tempdir().unwrap();
    let earlier = data.path().join("sweep/calibrations/t4.jsonl.gz");
    std::fs::create_dir_all(earlier.parent().unwrap()).unwrap();
    std::fs::write(&earlier, "earlier").unwrap();
    for (python, problem) in [("false", "it needs a GPU and PyTorch"), ("no-such-python", "--python")] {
        let run = Run::of(command(&format!("calibrate --python {python}")).env("XDG_DATA_HOME", data.path()));
        assert_has(&run.exits(2).stderr, &[problem]);
    }
    assert_eq!(std::fs::read_to_string(&earlier).unwrap(), "earlier");
    assert_eq!(earlier.parent().unwrap().read_dir().unwrap().count(), 1);
}

#[test]
fn only_a_sweep_gives_the_header_of_a_job() {
    let header = sweep("--gpu t4 --batch-sizes 8 --gpus 2 --format sbatch").exits(0).stdout;
    assert!(header.starts_with("#SBATCH --gpus=2\n") && header.lines().all(|line| line.starts_with('#')), "{header}");
    assert_eq!(sweep("--gpu t4 --batch-sizes 9999 --format sbatch").exits(1).stdout, "");
    assert_has(&sweep("profile --format sbatch").exits(2).stderr, &["needs a recommended batch"]);
}
