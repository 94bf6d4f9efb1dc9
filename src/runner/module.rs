//! A user's PyTorch module as a subject. Its trials are those of a script that the hook supplies.

use serde_json::json;
use sweep_engine::Precision;

use super::ScriptSettings;
use crate::config::module::{Input, ModuleJob, ModuleRequest, ResolvedModule, about_half};
use crate::config::{ConfigError, Setting};
use crate::script::ModuleSummary;

/// The arguments with which Python runs hook/sweep_hook/module/. They are the same for every config, so that all
/// variants are forked from one template.
const PYTHON_ARGUMENTS: [&str; 2] = ["-m", "sweep_hook.module"];

#[derive(Clone, Debug)]
pub(crate) struct ModuleSubject {
    request: ModuleRequest,
    /// The settings of the run that every model has, such as `train.precision`.
    pub settings: Vec<Setting>,
    /// Its `module` is always there.
    pub script: ScriptSettings,
}

impl ModuleSubject {
    /// The command of a trial, for this Python.
    pub fn command(python: &str) -> Vec<String> {
        [python].into_iter().chain(PYTHON_ARGUMENTS).map(Into::into).collect()
    }

    /// Reads the config, and also returns the warnings about it.
    pub fn new(request: ModuleRequest, script: ScriptSettings) -> Result<(Self, Vec<String>), ConfigError> {
        let ResolvedModule { job, settings, warnings } = request.resolve()?;
        let script = ScriptSettings { module: Some(Box::new(job)), ..script };
        Ok((Self { request, settings, script }, warnings))
    }

    /// The same module with the value that `--maximize` is trying.
    pub fn with_value(&self, key: &str, value: usize) -> Result<Self, String> {
        let mut request = self.request.clone();
        if !request.fill_inputs(key, &value.to_string())? {
            request.config.maximized = Some(format!("{key}={value}"));
        }
        let script =
            ScriptSettings { variant: self.script.variant.with(key, &value.to_string()), ..self.script.clone() };
        Self::new(request, script).map(|(module, _)| module).map_err(|error| error.to_string())
    }

    /// Copies of the job with one change each, and the flags that make the change. `summary` is from one of its trials.
    pub(super) fn leaner_jobs(&self, summary: &ModuleSummary, half_precision: Precision) -> Vec<(String, ModuleJob)> {
        let Some(job) = &self.script.module else { return Vec::new() };
        let mut requests = Vec::new();
        if job.precision == Precision::F32 {
            let mut request = self.request.clone();
            request.config.precision = Some(half_precision);
            requests.push((format!("--precision {half_precision}"), request));
        }
        if summary.offers_checkpointing && !summary.is_checkpointing {
            requests.push(self.with_set("train.checkpointing=true"));
        }
        requests.extend(self.with_smaller_input(job, summary));
        if job.ema {
            requests.push(self.with_set("train.ema=false"));
        }
        requests.into_iter().filter_map(|(flags, request)| Some((flags, request.resolve().ok()?.job))).collect()
    }

    fn with_smaller_input(&self, job: &ModuleJob, summary: &ModuleSummary) -> Option<(String, ModuleRequest)> {
        let mut request = self.request.clone();
        if !request.inputs.is_empty() {
            request.inputs = request.inputs.iter().map(Input::smaller).collect();
            let flags: Vec<_> = request.inputs.iter().map(|input| flag("--input", &input.to_string())).collect();
            return Some((flags.join(" "), request));
        }
        let Some(sides) = &summary.image_size else {
            let length = job.data.get("sequence_length")?.value.as_u64()? as usize;
            return Some(self.with_set(&format!("dataset.sequence_length={}", about_half(length))));
        };
        let sides: Vec<_> = sides.iter().copied().map(about_half).collect();
        let [height, width] = sides[..] else {
            return Some(self.with_set(&format!("dataset.image_size={}", json!(sides))));
        };
        request.config.image_size = Some([height, width]);
        Some((format!("--image-size {height} {width}"), request))
    }

    fn with_set(&self, assignment: &str) -> (String, ModuleRequest) {
        let mut request = self.request.clone();
        request.config.set.push(assignment.into());
        (flag("--set", assignment), request)
    }
}

/// A flag and its value, as they are typed into a shell.
fn flag(name: &str, value: &str) -> String {
    let is_plain = value.chars().all(|letter| letter.is_alphanumeric() || "=.:_".contains(letter));
    let quoted = shlex::try_quote(value).ok().filter(|_| !is_plain);
    format!("{name} {}", quoted.unwrap_or(value.into()))
}
