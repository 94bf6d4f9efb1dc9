//! Each command and flag with a module.

use serde_json::json;

use crate::support::scripts::{cuda_python, python};
use crate::support::{assert_has, column, exact_answer, number};
use crate::{NET, emulated, on_cpu, project, sweep};

const MODULE: &str = "--config train.yaml --model lib.nets:Net";

#[test]
#[ignore = "needs PyTorch"]
fn the_report_says_what_was_built_and_the_folder_stays_as_it_was() {
    let project = project().with("lib/nets.py", &format!("open('written.txt', 'w').close()\n{NET}"));
    let flags = "--batch-sizes 2 --validate --gpus 2 --precision bf16 --launcher env --format json";
    let report = on_cpu(&project, &format!("{MODULE} {flags}")).exits(0).json();
    let expected = json!({
        "name": "lib.nets:Net",
        "passed": ["width", "activation", "in_chans=2", "classes=5"],
        "left_out": ["name", "weights_path"],
        "defaults": [],
        "swallowed": [],
        "inputs": ["2x16x24:float32"],
        "outputs": ["5x16x24"],
        "optimizer": "RMSprop(lr=0.0001, momentum=0.9)",
        "loss": "dice_ce",
        "checkpointing": false,
    });
    assert_eq!(report["module"], expected);
    assert_eq!(report["parameters"], (2 * 9 + 1) * 8 + 1 + (8 + 1) * 5);
    assert_eq!((&report["framework"], &report["precision"]), (&json!("pytorch"), &json!("bf16")));
    assert_eq!((&report["image_size"], &report["warnings"]), (&json!([16, 24]), &json!([])));
    assert_eq!(column(&report, "steps"), json!([3]));
    assert!(!project.path("written.txt").exists());
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn each_variant_is_estimated_at_the_default_sizes_and_the_configs_own() {
    let arguments = format!("{MODULE} --image-size 128 128 --vary model.width=8,64 --format json");
    let report = emulated(&project(), &arguments).exits(0).json();
    assert_eq!(column(&report, "batch"), json!([3, 4, 6, 8, 3, 4, 6, 8]));
    assert_eq!(report["answers"][1]["variant"], json!({"model.width": 64}));
    let peak = |row: usize| number(&report["trials"][row]["allocated_bytes"]);
    let wider_activation_bytes = 8 * (64 - 8) * 128 * 128 * 4;
    assert!(peak(7) >= peak(3) + 2 * wider_activation_bytes, "{report:#}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_search_ends_with_a_pass_beside_a_failure() {
    let arguments = format!("{MODULE} --input 1x512x512 --amp --find-max --memory 1GiB --format json");
    let report = emulated(&project(), &arguments).exits(0).json();
    assert!(exact_answer(&report) > 8);
    assert_eq!(report["module"]["passed"], json!(["width", "activation", "in_chans=1", "classes=5"]));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_profile_names_the_modules_own_lines() {
    let run = on_cpu(&project(), &format!("profile {MODULE} --image-size 64 64 --validate")).exits(0);
    assert_has(&run.stdout, &["lib.nets:Net", "lib/nets.py:10", "body.0", "validation", "The peak is"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_module_that_keeps_its_activations_leaks() {
    let leaky = format!(
        "{NET}\nclass Leaky(Net):\n    kept = []\n    def forward(self, image):\n        \
         self.kept.append(image * 2)\n        return super().forward(image)\n"
    );
    let project = project().with("leaky.py", &leaky);
    let run = emulated(&project, "leak --config train.yaml --model leaky:Leaky --image-size 256 256").exits(1);
    assert_has(&run.stdout, &["The module leaks.", "leaky.py:15"]);
}

/// Its checkpoint keeps none of its wide activations. The reentrant kind loses the gradients of the first block.
const CHECKPOINTED: &str = "\
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self, use_checkpoint=False, reentrant=False):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(2, 64, 3), nn.GELU(), nn.Conv2d(64, 2, 1)) for _ in 'abcd')
        self.run = lambda block, x: checkpoint(block, x, use_reentrant=reentrant) if use_checkpoint else block(x)
        self.head = nn.Conv2d(2, 5, 1)

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x)
";
const COMPARE: &str = "compare --config train.yaml --model net:Net --vary train.checkpointing=false,true --format json";

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_comparison_estimates_what_checkpointing_saves() {
    let project = project().with("net.py", CHECKPOINTED);
    let flags = format!("--image-size 256 256 --batch-sizes 8 --estimate --gpu t4 --python '{}'", cuda_python());
    let report = sweep(&project, &format!("{COMPARE} {flags}")).exits(0).json();
    let forward_peak = |cell: usize| number(&report["cells"][cell]["forward"]["peak_bytes"]);
    let activation_bytes = 8 * 64 * 248 * 248 * 4;
    assert!(forward_peak(0) >= 8 * activation_bytes && forward_peak(1) < 4 * activation_bytes, "{report:#}");
    assert_eq!((&report["cells"][1]["peak_ratio"], &report["cells"][1]["time_ratio"]), (&json!(1.0), &json!(null)));
    assert_eq!((&report["source"], &report["agrees"]), (&json!("estimated"), &json!(null)));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_comparison_times_the_passes_and_finds_a_checkpoint_that_loses_gradients() {
    let project = project().with("net.py", CHECKPOINTED);
    let flags = format!("--set model.reentrant=true --batch-sizes 2 --repeats 3 --device cpu --python '{}'", python());
    let report = sweep(&project, &format!("{COMPARE} {flags}")).exits(3).json();
    assert_eq!(report["checks"][0]["message"], "it has no gradient for blocks.0.0.weight");
    assert_eq!((&report["cells"][0]["repeats"], &report["cells"][0]["status"]), (&json!(3), &json!("ok")));
    assert_eq!(report["module"]["name"], "net:Net");
}

#[test]
fn a_module_and_a_script_exclude_each_other() {
    assert_has(&sweep(&project(), "profile --model lib.nets:Net -- python train.py").exits(2).stderr, &["--model"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn maximize_finds_the_same_side_through_the_config_and_through_the_input() {
    let largest = |flags: &str| {
        let arguments = format!("{MODULE} {flags}=128..1024 --multiple-of 128 --memory 256MiB --format json");
        number(&emulated(&project(), &arguments).exits(0).json()["max_value"])
    };
    let side = largest("--maximize dataset.image_size");
    assert!(side < 1024);
    assert_eq!(largest("--input 2x{side}x{side} --maximize side"), side);
}

#[test]
#[ignore = "needs PyTorch"]
fn the_report_shows_the_output_the_defaults_and_the_keys_that_only_kwargs_took() {
    let net = std::fs::read_to_string("tests/cases/scripts/swallowed_keys.py").unwrap();
    let report = |config: &str, class: &str| {
        let project = project().with("net.py", &format!("{net}\nXNet2d = Net\n")).with("own.yaml", config);
        let config = if config.is_empty() { "" } else { "--config own.yaml" };
        on_cpu(&project, &format!("{config} --model net:{class} --image-size 8 8 --batch-sizes 2")).exits(0)
    };
    let run = report("model: {ENCODER: {width: 64}}", "Net");
    assert_has(&run.stdout, &["1000x8x8", "width=8, num_classes=1000", "ENCODER, which only **unused took"]);
    assert_has(&run.stderr, &["num_classes keeps its default of 1000; pass --set dataset.num_classes=N"]);
    assert_has(&report("MODEL: {TYPE: small, SMALL: {WIDTH: 2, NUM_CLASSES: 3}}", "Net").stdout, &["3x8x8"]);
    assert_has(&report("", "XNet2d").stderr, &["it got the keys of sweep's starter config"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_batch_that_does_not_fit_gets_remedies_whose_figures_are_those_of_their_flags() {
    let project = project();
    let asked = format!("{MODULE} --image-size 512 512 --memory 512MiB --format json");
    let report = emulated(&project, &format!("{asked} --batch-sizes 16")).exits(1).json();
    let remedies = report["advice"][0]["remedies"].as_array().unwrap();
    let flags: Vec<_> = remedies.iter().map(|remedy| remedy["flags"].as_str().unwrap()).collect();
    assert_eq!(flags, ["--batch-sizes 8", "--image-size 352 352", "--precision bf16"]);
    assert_eq!((&remedies[0]["accumulation_steps"], &remedies[0]["fits"]), (&json!(2), &json!(true)));

    for (flags, remedy) in [(flags[0].into(), &remedies[0]), (format!("--batch-sizes 16 {}", flags[1]), &remedies[1])] {
        let changed = emulated(&project, &format!("{asked} {flags}")).exits(0).json();
        assert_eq!(changed["trials"][0]["needed_bytes"], remedy["needed_bytes"], "{flags}");
    }
}
