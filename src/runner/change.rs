//! The changes that may make a batch fit, for built-in models and modules alike.

use serde_json::{Value, json};
use sweep_engine::Precision;

use super::{Subject, SubjectRunner};
use crate::config::module::{Input, ModuleRequest, about_half};
use crate::host::gpus::AMPERE;

/// A subject with one change, and the flags that make it.
pub(super) struct Change {
    pub flags: String,
    pub subject: Subject,
}

impl SubjectRunner<'_> {
    /// Those that change the training least come first. sweep does not know the flags of a user's own command.
    pub(super) fn changes(&self) -> Vec<Change> {
        let (subject, summary) = (self.subject, self.facts.module.as_ref());
        if subject.script().is_some() && summary.is_none() {
            return Vec::new();
        }
        let is = |key: &str, value: Value| subject.settings().iter().any(|it| it.key == key && it.value == value);
        let has_bf16 = summary.is_some() && self.placement.architecture() >= AMPERE;
        let half = if has_bf16 { Precision::Bf16 } else { Precision::F16 };
        let offers_checkpointing = summary.is_none_or(|it| it.offers_checkpointing && !it.is_checkpointing);
        let changes = [
            (subject.precision() == Some(Precision::F32))
                .then(|| keyed(subject, "train.precision", &half.to_string(), Some(format!("--precision {half}")))),
            offers_checkpointing.then(|| keyed(subject, "train.checkpointing", "true", None)),
            Some(self.smaller_input()),
            is("train.ema", json!(true)).then(|| keyed(subject, "train.ema", "false", None)),
            (!is("optimizer.name", json!("sgd"))).then(|| keyed(subject, "optimizer.name", "sgd", None)),
        ];
        changes.into_iter().flatten().flatten().collect()
    }

    /// An image, a volume or a sequence of about half the length.
    fn smaller_input(&self) -> Option<Change> {
        let subject = self.subject;
        let (sides, length) = match subject {
            Subject::Engine { job, .. } => {
                let length = job.settings.iter().find(|it| it.key == "model.length").map(|it| (it.key, &it.value));
                (job.report_description().and_then(|it| it.image_size).map(Vec::from), length)
            }
            Subject::Script(settings) => {
                let module = settings.module.as_ref()?;
                let inputs: Vec<_> = module.request.inputs.iter().map(Input::smaller).collect();
                if !inputs.is_empty() {
                    let flags: Vec<_> = inputs.iter().map(|input| flag("--input", &input.to_string())).collect();
                    let (settings, _) =
                        settings.with_module(ModuleRequest { inputs, ..module.request.clone() }).ok()?;
                    return Some(Change { flags: flags.join(" "), subject: Subject::Script(Box::new(settings)) });
                }
                let length = module.job.data.get("sequence_length").map(|it| ("dataset.sequence_length", &it.value));
                (self.facts.module.as_ref()?.image_size.clone(), length)
            }
        };
        let Some(sides) = sides else {
            let (key, length) = length?;
            return keyed(subject, key, &about_half(length.as_u64()? as usize).to_string(), None);
        };
        let sides: Vec<_> = sides.into_iter().map(about_half).collect();
        let flags = if let [height, width] = sides[..] { Some(format!("--image-size {height} {width}")) } else { None };
        keyed(subject, "dataset.image_size", &json!(sides).to_string(), flags)
    }
}

/// `None` if the config refuses the value. Without `flags`, the change is made with `--set`.
fn keyed(subject: &Subject, key: &str, value: &str, flags: Option<String>) -> Option<Change> {
    let flags = flags.unwrap_or_else(|| flag("--set", &format!("{key}={value}")));
    Some(Change { flags, subject: subject.with_key(key, value).ok()? })
}

/// A flag and its value, as they are typed into a shell.
fn flag(name: &str, value: &str) -> String {
    let is_plain = value.chars().all(|letter| letter.is_alphanumeric() || "=.:_".contains(letter));
    let quoted = shlex::try_quote(value).ok().filter(|_| !is_plain);
    format!("{name} {}", quoted.unwrap_or(value.into()))
}
