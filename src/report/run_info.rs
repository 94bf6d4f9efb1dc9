//! What was trained, as a report says it.

use std::collections::BTreeSet;

use sweep_engine::Precision;

use super::plain;
use crate::config::job::Job;
use crate::config::vary::Variant;
use crate::host::size::mib;
use crate::runner::{Subject, SubjectRunner};
use crate::script::{Protection, ScriptSettings, Withheld};
use crate::trial::Guess;

/// What is not known of a script is `None`.
#[derive(Clone, Default)]
pub(crate) struct RunInfo {
    pub variant: Variant,
    pub framework: Option<String>,
    pub framework_version: Option<String>,
    /// A sentence on what the figures hold for.
    pub scope: &'static str,
    /// The user's own, with its placeholder.
    pub command: Option<Vec<String>>,
    pub protection: Option<Protection>,
    pub withheld: BTreeSet<Withheld>,
    pub precision: Option<Precision>,
    pub image_size: Option<[usize; 2]>,
    pub parameters: Option<u64>,
    /// The values that the emulator made up, and that decided a shape.
    pub guesses: Vec<Guess>,
    /// Memory that the driver can move off the GPU. Only an estimate knows it.
    pub managed_bytes: Option<u64>,
    /// What JSON says of a user's module.
    pub module: Option<serde_json::Value>,
    /// The lines of the header, as labels and values.
    pub description: Vec<(&'static str, String)>,
}

impl RunInfo {
    pub fn job(job: &Job) -> Self {
        let (described, plan) = (job.report_description(), &job.plan);
        let extras = [
            (plan.warmup, ", after a warm-up"),
            (plan.checkpointing, ", checkpointing"),
            (plan.ema, ", EMA"),
            (plan.gradient_buckets, ", gradient buckets"),
            (plan.validate, ", a validation pass"),
        ];
        let extras: String = extras.iter().filter(|(on, _)| *on).map(|(_, words)| *words).collect();
        let framework = if job.is_stock { "stock candle" } else { "candle, on sweep's engine" };
        let scope = match &described {
            Some(described) => described.scope,
            None if job.is_stock => "These figures hold for this model in stock candle.",
            None => "These figures hold for this model on sweep's engine, not for a PyTorch run.",
        };

        let mut description = vec![("Framework", framework.into())];
        let precision = ("Precision", plan.precision.to_string());
        if let Some(described) = &described {
            description.push(("Model", described.title.into()));
            description.extend(described.image_size.map(|[height, width]| ("Image size", format!("{height}x{width}"))));
            description.push(precision);
            description.extend(described.header_lines.iter().cloned());
        } else {
            description.push(("Model", job.spec.name.clone()));
            description.extend(settings(job));
            description.push(precision);
        }
        description.push(("Parameters", with_commas(job.parameters)));
        description.push(("Trial", steps(plan.steps) + &extras));
        Self {
            variant: job.variant.clone(),
            framework: Some("candle".into()),
            scope,
            precision: Some(plan.precision),
            image_size: described.and_then(|described| described.image_size),
            parameters: Some(job.parameters),
            description,
            ..Self::default()
        }
    }

    /// A subject that `runner` has run. `confirm_steps` is the value of `--confirm`.
    pub fn of(subject: &Subject, runner: &SubjectRunner, confirm_steps: Option<usize>) -> Self {
        let settings = match subject {
            Subject::Engine { job, .. } => return Self::job(job),
            Subject::Script(settings) => settings,
        };
        let counts_steps = runner.is_emulated() || settings.module.is_some() || runner.facts.framework.is_some();
        let trial = match confirm_steps.filter(|_| runner.facts.framework.is_some()) {
            Some(confirm) => format!("{}, and {confirm} to confirm", steps(settings.steps)),
            None if counts_steps => steps(settings.steps),
            None => format!("until it exits, or for {} s", settings.watch.as_secs_f64()),
        };
        Self::command(settings, runner, trial)
    }

    /// `trial` is the header's line on how long a trial is.
    fn command(settings: &ScriptSettings, runner: &SubjectRunner, trial: String) -> Self {
        let (words, logs) = (&settings.command, &runner.log_folder);
        let (framework, precision) = (runner.facts.framework.clone(), runner.facts.precision);
        let quoted = words.iter().map(|word| {
            let is_plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "{}=-_./:,+@".contains(c));
            shlex::try_quote(word).ok().filter(|_| !is_plain).unwrap_or(word.into())
        });
        let mut description = vec![
            ("Command", quoted.collect::<Vec<_>>().join(" ").replace('\n', " ")),
            ("Framework", framework.as_ref().map_or("none seen".into(), |it| format!("{} {}", it.name, it.version))),
            ("Precision", precision.map_or("the command's own".into(), |precision| precision.to_string())),
            ("Trial", trial),
            ("Protection", runner.facts.protection.map_or("no trial ended".into(), |kind| kind.to_string())),
            ("Logs", logs.display().to_string()),
        ];
        let edits: Vec<_> = settings.protection.edits.iter().map(ToString::to_string).collect();
        if !edits.is_empty() {
            description.insert(1, ("Edited", edits.join(", ")));
        }
        let withheld: Vec<_> = runner.facts.withheld.iter().map(ToString::to_string).collect();
        if !withheld.is_empty() {
            description.push(("Withheld", format!("{} (--network HOST allows one)", withheld.join(", "))));
        }
        let managed_bytes = runner.is_emulated().then_some(runner.facts.managed_bytes);
        if let Some(bytes) = managed_bytes.filter(|&bytes| bytes > 0) {
            let meaning = "not in the figures: it leaves the GPU when that is full, which slows the steps";
            description.push(("Paged", format!("{} MiB of managed memory, {meaning}", mib(bytes))));
        }
        let scope = if runner.is_emulated() {
            "These figures are estimates for this command, over the part of its run that a trial covers."
        } else {
            "These figures hold for this command as it ran here, over the part of its run that a trial covers."
        };
        let (framework, framework_version) = framework.map(|framework| (framework.name, framework.version)).unzip();
        let run_info = Self {
            variant: settings.variant.clone(),
            framework,
            framework_version,
            scope,
            guesses: runner.facts.guesses.clone(),
            managed_bytes,
            command: Some(words.clone()),
            protection: runner.facts.protection,
            withheld: runner.facts.withheld.clone(),
            precision,
            description,
            ..Self::default()
        };
        match &settings.module {
            Some(module) => run_info.of_module(&module.job, runner.facts.module.as_ref(), runner.is_emulated()),
            None => run_info,
        }
    }
}

/// The header's line for a workload's fields, less those that are varied.
fn settings(job: &Job) -> Option<(&'static str, String)> {
    let is_varied = |name: &str| job.variant.keys().any(|key| key.rsplit('.').next() == Some(name));
    let fields = job.spec.settings.as_object()?.iter().filter(|(name, _)| !is_varied(name));
    let fields: Vec<_> = fields.map(|(name, value)| format!("{name} {}", plain(value))).collect();
    (!fields.is_empty()).then(|| ("Settings", fields.join(", ")))
}

fn steps(count: usize) -> String {
    format!("{count} step{}", if count == 1 { "" } else { "s" })
}

pub(super) fn with_commas(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", with_commas(number / 1000), number % 1000),
    }
}
