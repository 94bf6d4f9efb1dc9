//! The one list of changes that may make a batch fit, and how each is made in a built-in model, a module or a script.

use serde_json::{Value, json};
use sweep_engine::Precision;

use super::input::Resizing;
use super::parts::Parts;
use crate::host::gpus::AMPERE;
use crate::runner::{Subject, SubjectRunner};
use crate::script::{Changes, DividedBatch};
use crate::trial::{TrainingLoop, Trial};

/// A part of the peak is worth a trial if it is at least this share of it.
const NOTABLE_SHARE: f64 = 0.05;
/// Half of each activation, and some of the copies that a change of layout makes.
const MOST_SAVED_BY_AUTOCAST: f64 = 0.6;
const MOST_GPUS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Change {
    /// A smaller batch, of which an update takes so many.
    Accumulation {
        batch: usize,
        steps: usize,
    },
    ExpandableSegments,
    ValidationBatch {
        divisor: usize,
    },
    FusedOptimizer,
    Checkpointing,
    Sharding,
    Gpus(usize),
    Autocast(Precision),
    EightBitOptimizer,
    NoEma,
    Sgd,
    Input(Resizing),
}

impl Change {
    /// The hook has the same names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Accumulation { .. } => "accumulation",
            Self::ExpandableSegments => "expandable_segments",
            Self::ValidationBatch { .. } => "validation_batch",
            Self::FusedOptimizer => "fused_optimizer",
            Self::Checkpointing => "checkpointing",
            Self::Sharding => "sharding",
            Self::Gpus(_) => "gpus",
            Self::Autocast(_) => "autocast",
            Self::EightBitOptimizer => "8bit_optimizer",
            Self::NoEma => "no_ema",
            Self::Sgd => "sgd",
            Self::Input(_) => "input",
        }
    }

    /// Whether the training gives what it gave, but for rounding. More GPUs make the effective batch larger.
    pub fn keeps_results(self) -> bool {
        use Change::*;
        !matches!(self, Gpus(_) | Autocast(_) | EightBitOptimizer | NoEma | Sgd | Input(_))
    }
}

/// Changes that are tried as one.
pub(super) struct Candidate {
    pub changes: Vec<Change>,
    /// What would be left of the need if they did all that they can.
    pub least_bytes: f64,
}

impl SubjectRunner<'_> {
    /// Those that could shrink a part of `need` that is too large. The changes that are not here have their own searches.
    pub(super) fn candidates(&self, need: &Trial, parts: &Parts, budget_bytes: u64) -> Vec<Candidate> {
        let (subject, makeup, script) = (self.subject, need.makeup.unwrap_or_default(), need.script());
        let (is_script, has_config) = (subject.script().is_some(), !subject.settings().is_empty());
        let (total, budget) = (parts.total(), budget_bytes as f64);
        let is_notable = |bytes: u64| bytes as f64 >= NOTABLE_SHARE * total;
        let is = |key: &str, value: Value| subject.settings().iter().any(|it| it.key == key && it.value == value);

        let helps_passes = parts.with_only(parts.passes) > budget && parts.activations >= NOTABLE_SHARE * total;
        let validation_bytes = parts.with_only(parts.between_steps);
        let divisor = (parts.between_steps * parts.slack / (budget - parts.with_only(0.0))).ceil() as usize;
        let is_f32 = subject.precision().or(self.facts.precision) == Some(Precision::F32);
        let half = if is_script && self.placement.architecture() >= AMPERE { Precision::Bf16 } else { Precision::F16 };
        let is_checkpointing = match &self.facts.module {
            Some(summary) => summary.is_checkpointing,
            None => is("train.checkpointing", json!(true)),
        };
        let (state, update) = (makeup.state_bytes as f64, makeup.update_bytes as f64);
        let saving = |kept: f64, passes: f64, update: f64, between_steps: f64| Parts {
            kept: parts.kept - kept,
            passes: parts.passes - passes,
            update: parts.update - update,
            between_steps: parts.between_steps - between_steps,
            ..*parts
        };
        let alone = [
            (
                Change::ValidationBatch { divisor: divisor.clamp(2, 1 << 20).next_power_of_two() },
                validation_bytes > budget && !script.validation_data.is_empty(),
                saving(0.0, 0.0, 0.0, parts.between_steps),
            ),
            (
                Change::FusedOptimizer,
                update > 0.0 && parts.with_only(parts.update) > budget,
                saving(0.0, 0.0, update, 0.0),
            ),
            (Change::Checkpointing, helps_passes && !is_checkpointing, saving(0.0, parts.activations, 0.0, 0.0)),
            (
                Change::Autocast(half),
                is_f32 && (helps_passes || validation_bytes > budget),
                saving(0.0, MOST_SAVED_BY_AUTOCAST * parts.passes, 0.0, MOST_SAVED_BY_AUTOCAST * parts.between_steps),
            ),
            (
                Change::EightBitOptimizer,
                is_notable(makeup.adam_state_bytes) && !makeup.is_sharded,
                saving(0.75 * state, 0.0, update, 0.0),
            ),
            (
                Change::NoEma,
                is("train.ema", json!(true)) && is_notable(makeup.weight_bytes),
                saving(makeup.weight_bytes as f64 / 2.0, 0.0, 0.0, 0.0),
            ),
            (
                Change::Sgd,
                has_config && !is("optimizer.name", json!("sgd")) && is_notable(makeup.state_bytes),
                saving(state, 0.0, update, 0.0),
            ),
        ];
        let sharding = Some(sharding(need, parts, budget)).filter(|it| !it.is_empty() && !has_config);
        let least_bytes = parts.slack * parts.activations.max(parts.between_steps);
        let sharding =
            sharding.filter(|_| is_notable(makeup.resting_bytes)).map(|changes| Candidate { changes, least_bytes });
        // Nothing else shrinks the weights.
        let has_hope = sharding.is_some() || (makeup.weight_bytes as f64) < budget;
        let alone = alone.into_iter().filter(|&(_, could_help, _)| could_help && has_hope);
        alone
            .map(|(change, _, left)| Candidate { changes: vec![change], least_bytes: left.total() })
            .chain(sharding)
            .collect()
    }

    /// The subject with one more change, and the flags that make it. Without flags, the hook makes it.
    ///
    /// `None` if the config refuses it. Accumulation and the allocator's settings are no part of a subject.
    pub(super) fn changed(&self, subject: &Subject, change: Change, need: &Trial) -> Option<(Subject, Option<String>)> {
        let set = |key: &str, value: &str, flags: Option<String>| {
            let flags = flags.unwrap_or_else(|| flag("--set", &format!("{key}={value}")));
            Some((subject.with_key(key, value).ok()?, Some(flags)))
        };
        let in_hook = |ask: &dyn Fn(&mut Changes), flags: Option<String>| {
            let mut settings = subject.script()?.clone();
            ask(settings.changes.get_or_insert_default());
            Some((Subject::Script(Box::new(settings)), flags))
        };
        let has_config = !subject.settings().is_empty();
        let has_switch = has_config && self.facts.module.as_ref().is_none_or(|it| it.offers_checkpointing);
        match change {
            Change::Accumulation { batch, .. } => Some((subject.clone(), Some(format!("--batch-sizes {batch}")))),
            Change::ExpandableSegments => Some((subject.clone(), None)),
            Change::ValidationBatch { divisor } => {
                let divided = DividedBatch { data: need.script().validation_data.clone(), divisor };
                in_hook(&|it| it.validation_batch = Some(divided.clone()), None)
            }
            Change::FusedOptimizer => in_hook(&|it| it.fused_optimizer = true, None),
            Change::Checkpointing if has_switch => set("train.checkpointing", "true", None),
            Change::Checkpointing => in_hook(&|it| it.checkpointing = true, None),
            Change::Sharding => in_hook(&|it| it.sharding = true, None),
            Change::Gpus(count) => in_hook(&|it| it.gpus = Some(count), Some(format!("--gpus {count}"))),
            Change::Autocast(half) if has_config => {
                set("train.precision", &half.to_string(), Some(format!("--precision {half}")))
            }
            Change::Autocast(half) => in_hook(&|it| it.autocast = Some(half), None),
            Change::EightBitOptimizer => in_hook(&|it| it.eight_bit_optimizer = true, None),
            Change::NoEma => set("train.ema", "false", None),
            Change::Sgd => set("optimizer.name", "sgd", None),
            Change::Input(resizing) => self.resized(subject, resizing).map(|(it, flags)| (it, Some(flags))),
        }
    }
}

/// Sharding unless the script has it, on the fewest GPUs that should hold it. It is empty if the script cannot have it.
fn sharding(need: &Trial, parts: &Parts, budget: f64) -> Vec<Change> {
    let (makeup, ranks) = (need.makeup.unwrap_or_default(), need.script().ranks.unwrap_or(1).max(1));
    // These take up DDP by themselves when they are started on several GPUs.
    let would_have_ddp = ranks == 1 && matches!(makeup.framework, TrainingLoop::Trainer | TrainingLoop::Accelerate);
    if !(makeup.has_ddp || makeup.is_sharded || would_have_ddp) {
        return Vec::new();
    }
    let own = (makeup.weight_bytes + makeup.gradient_bytes + makeup.state_bytes + makeup.update_bytes) as f64;
    let whole = if makeup.is_sharded { own * ranks as f64 } else { own };
    // Where the activations are too large by themselves, another change must shrink them to the rest.
    let room = Some(budget / parts.slack - parts.activations).filter(|&room| room > budget / 10.0);
    let fewest = if makeup.is_sharded || ranks == 1 { 2 * ranks } else { ranks };
    let mut counts = std::iter::successors(Some(fewest), |count| Some(2 * count)).take_while(|&it| it <= MOST_GPUS);
    let Some(count) = counts.find(|&count| whole / count as f64 <= room.unwrap_or(budget / 2.0)) else {
        return Vec::new();
    };
    [(!makeup.is_sharded).then_some(Change::Sharding), (count > ranks).then_some(Change::Gpus(count))]
        .into_iter()
        .flatten()
        .collect()
}

/// A flag and its value, as they are typed into a shell.
pub(super) fn flag(name: &str, value: &str) -> String {
    let is_plain = value.chars().all(|letter| letter.is_alphanumeric() || "=.:_".contains(letter));
    let quoted = shlex::try_quote(value).ok().filter(|_| !is_plain);
    format!("{name} {}", quoted.unwrap_or(value.into()))
}
