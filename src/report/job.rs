//! The time and the host's memory of the whole job, for people.

use super::Sweep;
use crate::host::size::show;
use crate::timing::Bound;
use crate::trial::{BetweenSteps, Job, Source, Trial};

impl Sweep {
    pub(super) fn job_trial(&self) -> Option<&Trial> {
        self.answer.as_ref()?.recommended_trial(&self.trials)
    }
}

pub(super) fn sentences(sweep: &Sweep) -> Vec<String> {
    let Some((trial, job)) = sweep.job_trial().zip(sweep.job.as_ref()) else { return Vec::new() };
    let script = trial.script();
    let cause = trial.step_bound.map(|bound| match (bound, script.workers_needed) {
        (Bound::Gpu, _) => "The GPU decides a step's time.".to_owned(),
        (Bound::Host, _) => {
            "The host decides a step's time, since it launches kernels more slowly than the GPU runs them.".into()
        }
        (Bound::Network, _) => "The links between the GPUs decide a step's time.".into(),
        (Bound::Loader, workers) => {
            format!(
                "The data loader decides a step's time; on this machine it takes {} workers to keep up.",
                workers.unwrap_or(1)
            )
        }
    });
    let between = job.between_steps.iter().map(|BetweenSteps { name, count, seconds, .. }| {
        format!("{} for {count} {name}{}", duration(*seconds), if *count == 1 { "" } else { "s" })
    });
    let between = Some(between.collect::<Vec<_>>().join(" and ")).filter(|words| !words.is_empty());
    let between = between.map(|words| format!("The run's time includes an estimated {words}."));
    let host = job.host_bytes.filter(|_| trial.source == Source::Estimated).map(|bytes| {
        format!("The host needs an estimated {}{}.", show(bytes), if job.gpus > 1 { " on each node" } else { "" })
    });
    [time_in_words(trial, job), cause, between, host].into_iter().flatten().collect()
}

/// `None` for a measured step of a run whose length is not known, since the table has that.
fn time_in_words(trial: &Trial, job: &Job) -> Option<String> {
    let step = match trial.step_seconds_range {
        Some(range) => format!("an estimated {}", with_range(trial.step_seconds?, range)),
        None => duration(trial.step_seconds.filter(|_| job.seconds.is_some())?),
    };
    let run = job.total_steps.zip(run_time_in_words(job)).map(|(steps, time)| {
        let left_out = not_timed_in_words(job).map(|words| format!(", without {words}"));
        format!(", and {steps} steps take {time}{}", left_out.unwrap_or_default())
    });
    let scaled = trial.times_scaled_from.as_ref().map(|gpu| format!(" It is scaled from {gpu} by data sheets."));
    Some(format!("A step takes {step}{}.{}", run.unwrap_or_default(), scaled.unwrap_or_default()))
}

pub(super) fn run_time_in_words(job: &Job) -> Option<String> {
    Some(with_range(job.seconds?, job.seconds_range?))
}

pub(super) fn not_timed_in_words(job: &Job) -> Option<String> {
    let names: Vec<_> = job.not_timed.iter().map(ToString::to_string).collect();
    (!names.is_empty()).then(|| format!("the time of each {}", names.join(" and ")))
}

/// The unit that suits so many seconds, with its length.
fn unit_for(seconds: f64) -> (&'static str, f64) {
    match seconds {
        ..120.0 => ("s", 1.0),
        ..7200.0 => ("min", 60.0),
        _ => ("h", 3600.0),
    }
}

/// With two significant digits, or as a whole number.
pub(super) fn rounded(number: f64) -> String {
    format!("{number:.*}", (1.0 - number.max(1e-9).log10().floor()).max(0.0) as usize)
}

pub(super) fn duration(seconds: f64) -> String {
    let (unit, length) = unit_for(seconds);
    format!("{} {unit}", rounded(seconds / length))
}

/// Such as `0.41 s (0.37 to 0.47)`.
fn with_range(seconds: f64, range: [f64; 2]) -> String {
    let [low, high] = range.map(|end| rounded(end / unit_for(seconds).1));
    format!("{} ({low} to {high})", duration(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_the_unit_of_its_figure() {
        assert_eq!(with_range(0.4123, [0.0371, 0.47]), "0.41 s (0.037 to 0.47)");
        assert_eq!(with_range(13_000.0, [7000.0, 400_000.0]), "3.6 h (1.9 to 111)");
    }
}
