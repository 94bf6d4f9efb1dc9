//! `--gpu A,B,...` and `--gpu all`: sweeps each variant for each GPU.

use std::collections::BTreeMap;
use std::slice;

use super::run_sweep::{driver, report_of, sweep_subjects};
use crate::cli::{GpuChoice, SweepRequest};
use crate::host::gpus::{GpuModel, HOPPER};
use crate::report::{GpuReport, GpuRow};
use crate::runner::placement::Placement;
use crate::runner::{Method, Rehearsals, Subject, SubjectRunner};
use crate::search::{Policy, SweepOutcome};
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;
use crate::trial::{Runner, Trial};
use crate::worker::Role;

pub(super) fn sweep_gpus(
    choice: &GpuChoice,
    subjects: &[Subject],
    request: &SweepRequest,
    console: &Console,
) -> Result<GpuReport, Stop> {
    let gpus = choice.gpus();
    let mut rows = Vec::new();
    let requests = request.for_each_count();
    let is_own_script = |subject: &Subject| subject.script().is_some_and(|settings| settings.module.is_none());
    if requests.len() > 1 && !subjects.iter().all(is_own_script) {
        return Err("--gpus: only `sweep exec` takes several numbers; name one".to_owned().into());
    }
    let outcome = requests.iter().try_for_each(|request| {
        if *choice == GpuChoice::All && request.device.role == Role::Script {
            sweep_by_generation(&gpus, subjects, request, console, &mut rows)
        } else {
            gpus.iter().try_for_each(|gpu| sweep_alone(gpu, subjects, request, console, &mut rows))
        }
    });
    let interrupted = match outcome {
        Ok(()) => None,
        Err(Stop::Interrupted(interrupted)) if rows.iter().any(|row| row.report.is_ok()) => Some(interrupted),
        Err(stop) => return Err(stop),
    };
    rows.sort_by_key(|row| gpus.iter().position(|gpu| *gpu == row.gpu));
    Ok(GpuReport::new(rows, console.warnings(), interrupted)?)
}

/// Adds the rows of one GPU, with the answers that it has when it is named alone.
fn sweep_alone(
    gpu: &GpuModel,
    subjects: &[Subject],
    request: &SweepRequest,
    console: &Console,
    rows: &mut Vec<GpuRow>,
) -> Result<(), Stop> {
    console.set_gpu(&gpu.name);
    let mut request = request.for_gpu(gpu);
    request.device.precisions.retain(|&precision| gpu.has(precision));
    let mut placed = None;
    for subject in subjects {
        if let Some(obstacle) = request.obstacle(gpu, subject) {
            rows.push(GpuRow::unable(gpu, subject.variant(), obstacle));
            continue;
        }
        let (placement, method) = match &mut placed {
            Some(placed) => placed,
            None => placed.insert(request.place(console)?),
        };
        let report = sweep_subjects(slice::from_ref(subject), &request, placement, method, console)?;
        let interrupted = report.interrupted;
        rows.push(GpuRow::new(gpu, report));
        interrupted.map_or(Ok(()), Err)?;
    }
    Ok(())
}

/// `--gpu all` for a script or a module, where a search for each GPU would take fifty times as long as one. The GPUs of
/// a generation share a few estimates with no limit, whose traces are then replayed under the limit of each.
fn sweep_by_generation(
    gpus: &[GpuModel],
    subjects: &[Subject],
    request: &SweepRequest,
    console: &Console,
    rows: &mut Vec<GpuRow>,
) -> Result<(), Stop> {
    // Hopper comes first. It has every precision, and every PyTorch has kernels for it.
    let mut generations = BTreeMap::<_, Vec<_>>::new();
    for gpu in gpus {
        let architecture = gpu.stand_in().chip.architecture;
        generations.entry((architecture != HOPPER, architecture)).or_default().push(gpu);
    }
    let mut method = Method::emulated(&request.device, console)?;
    for subject in subjects {
        let mut shared = Shared::default();
        for (&(_, architecture), gpus) in &generations {
            let mut able_gpus = Vec::new();
            for &gpu in gpus {
                match request.obstacle(gpu, subject) {
                    Some(obstacle) => rows.push(GpuRow::unable(gpu, subject.variant(), obstacle)),
                    None => able_gpus.push(gpu),
                }
            }
            let estimates = sweep_generation(&able_gpus, &mut shared, subject, request, &mut method, console, rows)?;
            let has_fault = estimates.iter().any(|estimate| estimate.status.is_fault());
            if architecture == HOPPER && has_fault && !estimates.iter().any(Trial::passed) {
                console.warn(Warning::FailsOnEveryGpu.in_variant(&subject.variant()));
                break;
            }
            let shows_growth =
                |it: &Trial| it.predicting_trace().is_some() && it.script().undelivered.is_none() && it.value.is_none();
            if architecture == HOPPER && request.batches.is_search() && estimates.iter().all(shows_growth) {
                shared.estimates = estimates;
            }
        }
    }
    Ok(())
}

/// What the generations that have been swept hand on to the next.
#[derive(Default)]
struct Shared {
    /// Hopper's, if they show how memory grows with the batch.
    estimates: Vec<Trial>,
    rehearsals: Rehearsals,
}

/// Adds a row for each of `gpus`, which come smallest first, and returns the estimates that they share.
fn sweep_generation(
    gpus: &[&GpuModel],
    earlier: &mut Shared,
    subject: &Subject,
    request: &SweepRequest,
    method: &mut Method,
    console: &Console,
    rows: &mut Vec<GpuRow>,
) -> Result<Vec<Trial>, Stop> {
    let Some(stand_in) = gpus.first().map(|gpu| gpu.stand_in()) else { return Ok(Vec::new()) };
    console.set_gpu(&format!("like {}", stand_in.name));
    let placements = gpus.iter().map(|gpu| Placement::emulated(gpu, &request.device)).collect::<Result<Vec<_>, _>>()?;
    let policy_of = |placement: &Placement| Policy {
        estimates: earlier.estimates.clone(),
        ..request.policy(placement, true).expect("a known GPU has a limit")
    };
    let shared = Placement::emulated(&stand_in, &request.device)?;
    let mut runner = SubjectRunner::open(subject, request.values_of(subject)?, &shared, method, console)?;
    runner.rehearsals = earlier.rehearsals.clone();
    let estimates =
        driver(&mut runner, request, console).estimate_for(&Vec::from_iter(placements.iter().map(policy_of)))?;
    let with_own_limit = estimates.iter().find(|estimate| estimate.script().own_fraction.is_some());

    for (gpu, placement) in gpus.iter().zip(placements) {
        console.set_gpu(&gpu.name);
        runner.placement = placement;
        // A script may work its fraction out from the GPU's size, so only a trial on that GPU shows its limit.
        if let Some(estimate) = with_own_limit {
            runner.estimate(estimate.size())?;
        }
        // The row names the architecture on which its figures were obtained.
        runner.placement.emulation.clone_from(&shared.emulation);
        if with_own_limit.is_none() {
            estimates.iter().for_each(|estimate| runner.learn_from(estimate));
        }
        let policy = policy_of(&runner.placement);
        let trials: Vec<_> = estimates.iter().map(|estimate| estimate.under(policy.limit_bytes)).collect();
        let mut answer = if policy.after_search { policy.prediction(&trials) } else { policy.answer(&trials) };
        answer.warnings.drain(..).for_each(|warning| console.warn(warning.in_variant(&subject.variant())));
        let outcome = SweepOutcome { trials, answer: Some(answer), interrupted: None };
        rows.push(GpuRow::new(gpu, report_of(&mut runner, outcome, request, console)?.with_emulated_gpus()));
    }
    earlier.rehearsals = runner.rehearsals;
    Ok(estimates)
}
