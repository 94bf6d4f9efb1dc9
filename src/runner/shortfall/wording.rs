//! What a user writes to make a change, in the words of their framework.

use itertools::Itertools;
use sweep_engine::Precision;

use super::change::Change;
use crate::trial::TrainingLoop::{self, Accelerate, Lightning, Pytorch, Trainer};

impl Change {
    /// What follows "With" if no flag makes it. `detail` is what the hook has reported.
    pub(super) fn in_words(self, detail: &str) -> String {
        match self {
            Self::ValidationBatch { .. } => format!("a validation batch of {}", names_in(detail).join(" and ")),
            Self::FusedOptimizer => "a fused optimizer".into(),
            Self::EightBitOptimizer => "an 8-bit optimizer".into(),
            Self::Autocast(half) => format!("autocast to {half}"),
            _ => self.name().replace('_', " "),
        }
    }

    /// `None` if its flags or its words say all.
    pub(super) fn setting(self, framework: TrainingLoop, detail: &str) -> Option<String> {
        let names = names_in(detail);
        let (first, listed) = (names.first().copied().unwrap_or_default(), names.join(", "));
        let quoted = names.iter().map(|name| format!("'{name}'")).join(", ");
        let argument = |text: &str| format!("TrainingArguments({text})");
        Some(match (self, framework) {
            (Self::Accumulation { steps, .. }, Trainer) => argument(&format!("gradient_accumulation_steps={steps}")),
            (Self::Accumulation { steps, .. }, Lightning) => format!("Trainer(accumulate_grad_batches={steps})"),
            (Self::Accumulation { steps, .. }, Accelerate) => {
                format!("Accelerator(gradient_accumulation_steps={steps})")
            }
            (Self::ExpandableSegments, _) => "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True".into(),
            (Self::ValidationBatch { .. }, Trainer) => argument(&format!("per_device_eval_batch_size={first}")),
            (Self::ValidationBatch { .. }, _) => format!("DataLoader(validation_set, batch_size={first})"),
            (Self::FusedOptimizer, Trainer) => argument("optim='adamw_torch_fused'"),
            (Self::FusedOptimizer, _) => format!("torch.optim.{first}(..., fused=True)"),
            (Self::EightBitOptimizer, Trainer) => argument("optim='adamw_bnb_8bit'"),
            (Self::EightBitOptimizer, _) => format!("bitsandbytes.optim.{first}8bit(...)"),
            (Self::Checkpointing, Trainer) if first.contains("gradient_checkpointing_enable") && names.len() == 1 => {
                argument("gradient_checkpointing=True")
            }
            (Self::Checkpointing, _) => checkpointing(&names)?,
            (Self::Autocast(half), _) => autocast(half, framework),
            (Self::Sharding, Trainer) => argument(&format!(
                "fsdp='full_shard auto_wrap', fsdp_config={{'transformer_layer_cls_to_wrap': [{quoted}]}}"
            )),
            (Self::Sharding, Lightning) => format!("Trainer(strategy=FSDPStrategy(auto_wrap_policy={{{listed}}}))"),
            (Self::Sharding, Accelerate) => format!(
                "accelerate launch --use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP \
                 --fsdp_transformer_layer_cls_to_wrap {}",
                names.join(",")
            ),
            (Self::Sharding, Pytorch) => format!(
                "FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([{listed}]), use_orig_params=True) \
                 in place of DDP"
            ),
            _ => return None,
        })
    }
}

/// The names come from the user's code, and go into a line that they will paste, so only plain ones are kept.
fn names_in(detail: &str) -> Vec<&str> {
    let is_plain = |name: &&str| {
        let name = name.trim_end_matches("({'use_reentrant':False})").trim_end_matches("()");
        name.chars().all(|letter| letter.is_alphanumeric() || "_.[]".contains(letter))
    };
    detail.split_whitespace().filter(is_plain).unique().collect()
}

/// Each name is a call of the model's own switch, or the class of a block.
fn checkpointing(names: &[&str]) -> Option<String> {
    let (calls, classes): (Vec<&str>, Vec<_>) = names.iter().partition(|name| name.ends_with(')'));
    let wrapping = (!classes.is_empty()).then(|| {
        format!(
            "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing; \
             apply_activation_checkpointing(model, check_fn=lambda m: type(m).__name__ in [{}])",
            classes.iter().map(|name| format!("'{name}'")).join(", ")
        )
    });
    Some(calls.into_iter().map(String::from).chain(wrapping).join("; ")).filter(|line| !line.is_empty())
}

fn autocast(half: Precision, framework: TrainingLoop) -> String {
    let is_bf16 = half == Precision::Bf16;
    let name = if is_bf16 { "bf16" } else { "fp16" };
    match framework {
        Trainer => format!("TrainingArguments({name}=True)"),
        Lightning => format!("Trainer(precision='{}-mixed')", name.trim_start_matches("fp")),
        Accelerate => format!("Accelerator(mixed_precision='{name}')"),
        Pytorch if is_bf16 => "with torch.autocast('cuda', torch.bfloat16): around each forward pass and loss".into(),
        Pytorch => "with torch.autocast('cuda'): around each forward pass and loss, and a GradScaler".into(),
    }
}
