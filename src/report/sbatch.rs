//! The `#SBATCH` lines for the recommended batch. A line whose value is not known is left out.

use super::job::{not_timed_in_words, rounded, run_time_in_words};
use super::{Report, Sweep, sentences};
use crate::host::size::GIB;
use crate::host::slurm::{self, Offer};
use crate::trial::Job;

/// The host's memory varies more than an estimate shows, and a job that exceeds `--mem` is killed.
const HOST_MARGIN_PERCENT: u64 = 25;
/// For imports, reading the data set and building the model, which no step's time includes.
const START_SECONDS: f64 = 600.0;

/// One way to run the job.
struct Choice<'a> {
    report: &'a Report,
    sweep: &'a Sweep,
    job: &'a Job,
    offer: Option<&'a Offer>,
}

/// `None` if no batch is recommended. Each report has one variant.
pub(super) fn header<'a>(reports: impl Iterator<Item = &'a Report>) -> Option<String> {
    let offers = slurm::inventory().map_or(&[][..], |inventory| &inventory.offers);
    let mut choices: Vec<_> = reports.filter_map(|report| Choice::of(report, offers)).collect();
    let rank = |it: &Choice| (it.offer.is_none(), it.exceeds_time_limit(), it.cost().unwrap_or(f64::INFINITY));
    choices.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).expect("a cost is a number"));
    let (best, others) = choices.split_first()?;

    let directives = best.directives().into_iter().map(|(flag, value)| format!("#SBATCH --{flag}={value}\n"));
    let mut comments = sentences::conclusion(best.report);
    comments.extend(best.caveats());
    comments.extend(best.sweep.run_info.command.is_none().then(|| best.sweep.run_info.scope.into()));
    comments.extend(others.iter().map(|other| format!("Or {}.", other.summary())));
    Some(directives.chain(comments.iter().map(|text| comment(text))).collect())
}

/// Text from Slurm, a script or the user must not start a line of its own.
fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}

/// `None` for a name that sbatch or a shell could read as more than a name.
fn plain(name: &str) -> Option<&str> {
    Some(name).filter(|it| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)))
}

impl<'a> Choice<'a> {
    /// Of the partitions with the GPU, it takes one that allows the job, and the default one before any other.
    fn of(report: &'a Report, offers: &'a [Offer]) -> Option<Self> {
        let sweep = &report.sweeps[0];
        let job = sweep.job.as_ref()?;
        let with = |offer| Self { report, sweep, job, offer };
        let with_gpu = offers.iter().filter(|it| Some(&it.gpu) == report.placement.planned_gpu.as_ref());
        let rank = |it: &Self| {
            let offer = it.offer.expect("it has one");
            // A job of unknown length is safest where the limit is longest.
            let limit = it.time_limit().is_none().then(|| std::cmp::Reverse(offer.most_seconds.unwrap_or(u64::MAX)));
            (it.exceeds_time_limit(), it.exceeds_node_memory(), it.nodes(), limit, !offer.is_default)
        };
        Some(with_gpu.map(Some).map(with).min_by_key(rank).unwrap_or(with(None)))
    }

    fn gpu_name(&self) -> &str {
        self.report.placement.planned_gpu.as_ref().map_or(&self.report.placement.device.name, |gpu| &gpu.name)
    }

    /// A GPU's seconds for one sample. The run's hours cannot be compared, since a fixed number of steps trains on more
    /// samples at a larger batch.
    fn cost(&self) -> Option<f64> {
        let trial = self.sweep.job_trial()?;
        let script = trial.script();
        Some(
            trial.step_seconds?
                / (script.delivered_batch.unwrap_or(trial.batch) * script.batches_in_step.max(1)).max(1) as f64,
        )
    }

    /// The fewest that share the GPUs equally. `None` if only Slurm could tell.
    fn nodes(&self) -> Option<usize> {
        let (gpus, in_node) =
            (self.job.gpus, self.offer.map(|offer| offer.gpus).or((self.job.gpus == 1).then_some(1))?);
        (1..=gpus).find(|&nodes| gpus.is_multiple_of(nodes) && gpus / nodes <= in_node)
    }

    fn gpus_in_node(&self) -> Option<usize> {
        Some(self.job.gpus / self.nodes()?)
    }

    /// One for each rank and for each worker of its loader. One task starts all the ranks of a node, as torchrun does.
    fn cores(&self) -> Option<usize> {
        let workers = self.sweep.job_trial()?.script.as_ref()?.loader_workers?;
        Some((workers + 1) * self.gpus_in_node()?)
    }

    fn memory_gib(&self) -> Option<u64> {
        let bytes = self.job.host_bytes_for_gpu? * self.gpus_in_node()? as u64;
        Some((bytes + bytes * HOST_MARGIN_PERCENT / 100).div_ceil(GIB))
    }

    /// The high end of the run's time, with the start.
    fn timed_seconds(&self) -> Option<u64> {
        self.job.seconds_range.map(|[_, high]| (high + START_SECONDS) as u64)
    }

    /// The value of `--time`. `None` if the run does anything that is not timed.
    fn time_limit(&self) -> Option<u64> {
        self.timed_seconds().filter(|_| self.job.not_timed.is_empty())
    }

    fn exceeds_time_limit(&self) -> bool {
        self.offer.and_then(|offer| offer.most_seconds).is_some_and(|most| self.timed_seconds() > Some(most))
    }

    fn exceeds_node_memory(&self) -> bool {
        self.offer.is_some_and(|offer| self.memory_gib().is_some_and(|gib| gib * GIB > offer.memory_bytes))
    }

    fn directives(&self) -> Vec<(&'static str, String)> {
        let gres_type = self.offer.and_then(|offer| plain(offer.gres_type.as_ref()?));
        let gres = |count| gres_type.map_or(format!("gpu:{count}"), |name| format!("gpu:{name}:{count}"));
        let most_cores = self.offer.map_or(usize::MAX, |offer| offer.cores.max(1));
        let lines = [
            ("partition", self.offer.and_then(|offer| plain(&offer.partition)).map(Into::into)),
            ("constraint", self.offer.and_then(|offer| plain(offer.constraint.as_ref()?)).map(Into::into)),
            ("nodes", self.nodes().map(|nodes| nodes.to_string())),
            ("gres", self.gpus_in_node().map(gres)),
            ("gpus", self.nodes().is_none().then(|| self.job.gpus.to_string())),
            ("cpus-per-task", self.cores().map(|cores| cores.min(most_cores).to_string())),
            ("mem", self.memory_gib().map(|gib| format!("{gib}G"))),
            ("time", self.time_limit().map(clock)),
        ];
        lines.into_iter().filter_map(|(flag, value)| Some((flag, value?))).collect()
    }

    fn caveats(&self) -> Vec<String> {
        let no_time = match (self.timed_seconds(), not_timed_in_words(self.job)) {
            (Some(seconds), Some(words)) => {
                Some(format!("Set --time yourself: {} for the rest, plus {words}.", clock(seconds)))
            }
            (None, _) if self.job.total_steps.is_none() => {
                Some("The run's length is not known; for --time, give sweep --total-steps or --epochs.".into())
            }
            _ => None,
        };
        let Some(Offer { partition, most_seconds, memory_bytes, .. }) = self.offer else {
            let unnamed = format!("Slurm lists no {} here; name its partition or its type yourself.", self.gpu_name());
            return no_time.into_iter().chain([unnamed]).collect();
        };
        let too_long = most_seconds.filter(|_| self.exceeds_time_limit()).map(|most| {
            format!(
                "Warning: partition {partition} allows only {}; resume from a checkpoint in several jobs.",
                clock(most)
            )
        });
        let too_large = self.exceeds_node_memory().then(|| {
            format!("Warning: a node of partition {partition} has only {} GiB of memory.", memory_bytes / GIB)
        });
        [no_time, too_long, too_large].into_iter().flatten().collect()
    }

    fn summary(&self) -> String {
        let time = run_time_in_words(self.job).zip(self.job.gpu_hours());
        let time = time.map(|(time, hours)| format!(", for {time} and {} GPU-hours", rounded(hours)));
        let size = self.sweep.recommended_size().map(|size| self.sweep.name_of_size(size)).unwrap_or_default();
        format!("{size} on {} x {}{}", self.job.gpus, self.gpu_name(), time.unwrap_or_default())
    }
}

/// As `days-hours:minutes:seconds`, rounded up to a minute.
fn clock(seconds: u64) -> String {
    let minutes = seconds.div_ceil(60);
    format!("{}-{:02}:{:02}:00", minutes / 1440, minutes / 60 % 24, minutes % 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        assert_eq!(comment("a\nrm -r b\r#SBATCH"), "# a rm -r b #SBATCH\n");
        assert_eq!(
            ["gpu-a100.x_1", "a b", "a --mem=1", "$(id)", ""].map(|it| plain(it).is_some()),
            [true, false, false, false, false]
        );
        assert_eq!(clock(90_001), "1-01:01:00");
    }
}
