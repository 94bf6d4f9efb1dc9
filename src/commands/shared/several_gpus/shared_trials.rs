//! `--gpu all` for a script or a module, where a search for each GPU would take fifty times as long as one.
//!
//! The GPUs of one generation share trials on an emulated GPU with no limit. A trial whose reserved memory is within a
//! GPU's limit never met that limit, so it holds for that GPU as it is. Any other size that a row depends on runs again
//! under the GPU's limit, unless it has already run out of memory on a larger one. The answer of a search is
//! interpolated, as [`Survey`] describes.

use std::collections::BTreeMap;
use std::slice;

use super::run_trials;
use crate::cli::SweepRequest;
use crate::host::gpus::GpuModel;
use crate::host::size::show;
use crate::report::{GpuRow, Report};
use crate::runner::placement::Placement;
use crate::runner::{Method, Subject};
use crate::search::{Answer, Batches, Policy, Survey};
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::trial::{Status, Trial, trusted_passes};

/// Adds a row for each of `gpus`, which come smallest first, and each subject.
pub(super) fn sweep(
    gpus: &[GpuModel],
    subjects: &[Subject],
    request: &SweepRequest,
    console: &Console,
    rows: &mut Vec<GpuRow>,
) -> Result<(), Stop> {
    let mut generations = BTreeMap::<_, Vec<_>>::new();
    for gpu in gpus {
        generations.entry(gpu.stand_in().chip.architecture).or_default().push(gpu);
    }
    let mut method = Method::emulated(&request.device, console)?;
    let mut have_tightest_caps_failed = vec![false; subjects.len()];
    for gpus in generations.values() {
        for (subject, has_tightest_cap_failed) in subjects.iter().zip(&mut have_tightest_caps_failed) {
            let mut able_gpus = Vec::new();
            for &gpu in gpus {
                match request.obstacle(gpu, subject) {
                    Some(obstacle) => rows.push(GpuRow::unable(gpu, subject.variant(), obstacle)),
                    None => able_gpus.push(gpu),
                }
            }
            let mut generation = Generation { subject, request, method: &mut method, console, out_of_memory: None };
            generation.sweep(&able_gpus, has_tightest_cap_failed, rows)?;
        }
    }
    Ok(())
}

/// Sweeps one subject for the GPUs of one generation.
struct Generation<'a> {
    subject: &'a Subject,
    request: &'a SweepRequest,
    method: &'a mut Method,
    console: &'a Console,
    /// The smallest size that has run out of memory. The GPUs come largest first, so it fits none that is left.
    out_of_memory: Option<usize>,
}

impl Generation<'_> {
    fn sweep(
        &mut self,
        gpus: &[&GpuModel],
        has_tightest_cap_failed: &mut bool,
        rows: &mut Vec<GpuRow>,
    ) -> Result<(), Stop> {
        let place = |gpu: &&GpuModel| Placement::on_stand_in(gpu, &self.request.device);
        let mut placements = gpus.iter().map(place).collect::<Result<Vec<_>, _>>()?;
        let Some(first) = gpus.first() else { return Ok(()) };

        self.console.set_gpu(&format!("like {}", first.stand_in().name));
        let mut request = self.shared_request(&placements);
        let mut unlimited = self.run(&request, placements[0].with_cap(None))?;
        if self.keep_to_own_limit(&unlimited.sweeps[0].trials, &mut placements)? && request.batches.is_search() {
            request = self.shared_request(&placements);
            unlimited = self.run(&request, placements[0].with_cap(None))?;
        }
        let mut tightened = Vec::new();
        if let Batches::Surveyed(survey) = &request.batches {
            tightened =
                survey.tightened(&unlimited.sweeps[0].trials, has_tightest_cap_failed, |trial, cap_bytes| {
                    self.run_again(trial, placements[0].with_cap(Some(cap_bytes))).map(|capped| capped.passed())
                })?;
        }

        for (gpu, placement) in gpus.iter().zip(placements).rev() {
            self.console.set_gpu(&gpu.name);
            rows.push(GpuRow::new(gpu, self.report_for(placement, &unlimited, &tightened)?));
        }
        Ok(())
    }

    /// The request for the trials that these placements share. The placements come smallest first.
    fn shared_request(&self, placements: &[Placement]) -> SweepRequest {
        let mut request = self.request.clone();
        if request.batches.is_search() {
            request.batches = Batches::Surveyed(Survey {
                sizes: request.sizes,
                first_size: request.first_size(),
                limits_bytes: placements.iter().map(|placement| self.policy(placement).limit_bytes).collect(),
                smallest_budget_bytes: self.policy(&placements[0]).budget_bytes(),
            });
        }
        request
    }

    /// Lowers each placement to the limit that the script would set on its GPU. Returns whether the script sets one.
    ///
    /// A script may give a fixed fraction, or work its fraction out from a number of bytes. A second trial, on a GPU of
    /// half the size, gives the line on which the limits of both kinds lie.
    fn keep_to_own_limit(&mut self, shared: &[Trial], placements: &mut [Placement]) -> Result<bool, Stop> {
        let own_bytes_of = |trial: &Trial| Some(trial.script().own_limit?.bytes);
        let Some((trial, own_bytes)) = shared.iter().find_map(|trial| Some((trial, own_bytes_of(trial)?))) else {
            return Ok(false);
        };
        let mut halved = placements[0].with_cap(None);
        let emulation = halved.emulation.as_mut().expect("shared trials are emulated");
        let total_bytes = emulation.total_bytes as f64;
        emulation.total_bytes /= 2;
        let halved_bytes = own_bytes_of(&self.run_again(trial, halved)?).unwrap_or(own_bytes / 2);
        let slope = (own_bytes as f64 - halved_bytes as f64) / (total_bytes / 2.0);
        for placement in placements {
            let gpu_bytes = placement.device.capacity_bytes.expect("a known GPU has a size") as f64;
            placement.keep_to_own_limit((own_bytes as f64 - slope * (total_bytes - gpu_bytes)).round() as u64);
        }
        Ok(true)
    }

    fn report_for(
        &mut self,
        mut placement: Placement,
        unlimited: &Report,
        tightened: &[Trial],
    ) -> Result<Report, Stop> {
        let shared = &unlimited.sweeps[0].trials;
        placement.count_context_of(shared);
        let policy = self.policy(&placement);
        let is_over_limit = |trial: &Trial| trial.footprint_bytes() > Some(policy.limit_bytes);
        let smallest_pass = trusted_passes(shared).first().copied();

        let (trials, mut answer) = if !policy.after_search {
            let mut trials = Vec::new();
            for trial in shared {
                trials.push(if is_over_limit(trial) { self.under_limit(trial, &placement)? } else { trial.clone() });
            }
            let answer = policy.answer(&trials);
            (trials, answer)
        } else if let Some(pass) = smallest_pass.filter(|pass| is_over_limit(pass)) {
            let trials = vec![self.under_limit(pass, &placement)?];
            let answer = Answer { is_interpolated: true, ..policy.answer(&trials) };
            (trials, answer)
        } else {
            let first_over_limit = shared.iter().filter(|trial| is_over_limit(trial)).map(|trial| trial.size()).min();
            let is_within_reach = |trial: &&Trial| first_over_limit.is_none_or(|size| trial.size() < size);
            (shared.iter().filter(is_within_reach).cloned().collect(), Survey::answer(&policy, tightened))
        };
        // The warnings would call a value of `--maximize` a batch.
        for warning in answer.warnings.drain(..).filter(|_| self.request.maximize.is_none()) {
            self.console.warn(warning.in_variant(&self.subject.variant()));
        }

        let mut report = Report { placement, ..unlimited.clone() };
        report.sweeps[0].trials = trials;
        report.sweeps[0].answer = Some(answer);
        Ok(report)
    }

    /// What becomes, under this placement's limit, of a trial that reserved more than that.
    fn under_limit(&mut self, unlimited: &Trial, placement: &Placement) -> Result<Trial, Stop> {
        let size = unlimited.size();
        if self.out_of_memory.is_none_or(|smallest| size < smallest) {
            let mut trial = self.run_again(unlimited, placement.clone())?;
            if trial.status != Status::Oom {
                // It takes several trials to tell whether a size was delivered.
                if let Some(script) = &mut trial.script {
                    script.undelivered = unlimited.script().undelivered;
                }
                return Ok(trial);
            }
            self.out_of_memory = Some(size);
        }
        let needed = show(unlimited.footprint_bytes().unwrap_or_default());
        Ok(unlimited.clone().failed(Status::Oom, format!("it needs {needed}")))
    }

    fn run_again(&mut self, trial: &Trial, placement: Placement) -> Result<Trial, Stop> {
        let request = self.request.for_one_size(trial.size());
        Ok(self.run(&request, placement)?.sweeps.remove(0).trials.remove(0))
    }

    fn run(&mut self, request: &SweepRequest, placement: Placement) -> Result<Report, Stop> {
        let report = run_trials(slice::from_ref(self.subject), request, placement, self.method, self.console)?;
        match report.interrupted {
            Some(interrupted) => Err(interrupted.into()),
            None => Ok(report),
        }
    }

    fn policy(&self, placement: &Placement) -> Policy {
        self.request.policy(placement, self.method).expect("a known GPU has a limit")
    }
}
