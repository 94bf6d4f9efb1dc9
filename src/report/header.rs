//! The labelled lines that say what was trained, on which device, and how the figures were obtained.

use sweep_engine::Target;

use super::{Report, RunInfo};
use crate::host::gpus::architecture_name;
use crate::host::size::show;
use crate::runner::placement::Placement;
use crate::trial::Source;

type Header = Vec<(&'static str, String)>;

pub(crate) fn header(placement: &Placement, source: Source, run_info: &RunInfo) -> Header {
    header_of_variants(placement, source, &[run_info])
}

/// A value on which the variants differ reads "varies".
pub(crate) fn header_of_variants(placement: &Placement, source: Source, run_infos: &[&RunInfo]) -> Header {
    [device_lines(placement, source), subject_lines(placement, source, run_infos)].concat()
}

pub(super) fn header_without_device(report: &Report) -> Header {
    let Report { placement, source, cluster, sweeps, .. } = report;
    let mut lines = Vec::new();
    if cluster.is_distributed() {
        let buffers = match placement.communication_bytes {
            Some(bytes) => format!("{} are set aside for each communicator (an allowance, not measured)", show(bytes)),
            None => "communication buffers lie outside the cap and are not counted".into(),
        };
        let is_batch_divided = report.emulated_job().is_some_and(|job| job.divides_batch());
        let scope = if is_batch_divided { "batches are global, memory is per GPU" } else { "sizes are per GPU" };
        lines.push(("GPUs", format!("{}; {scope}, and {buffers}", cluster.gpus)));
    }
    let run_infos: Vec<_> = sweeps.iter().map(|sweep| &sweep.run_info).collect();
    [lines, subject_lines(placement, *source, &run_infos)].concat()
}

pub(super) fn device_lines(placement: &Placement, source: Source) -> Header {
    let device = &placement.device;
    let kind = if device.target == Target::Cpu { "CPU" } else { "CUDA" };
    let name = if device.name == kind { kind.into() } else { format!("{kind}: {}", device.name) };
    let capacity = device.capacity_bytes.map(show).filter(|size| !name.ends_with(size));
    let mut lines = vec![("Device", capacity.map_or(name.clone(), |capacity| format!("{name}, {capacity}")))];
    if let Some(gpu) = placement.planned_gpu.as_ref().filter(|_| source != Source::Estimated) {
        lines.push(("Planned for", format!("{} (memory only: the times are those of the device)", gpu.name)));
    }
    lines.extend(architecture_line(placement, source).map(|line| ("Architecture", line)));
    lines.extend(placement.cap.map(|cap| ("Memory cap", format!("{} ({})", show(cap.bytes), cap.origin))));
    lines
}

/// The architecture is named where it was emulated or assumed, or is not that of the GPU that is planned for.
fn architecture_line(placement: &Placement, source: Source) -> Option<String> {
    let name = architecture_name(placement.device.architecture?);
    if placement.device.is_architecture_assumed {
        return Some(format!("{name}, assumed: that of an A100"));
    }
    if let Some((_, planned)) = placement.differing_architectures() {
        return Some(format!("{name}, standing in for {}", architecture_name(planned)));
    }
    (source == Source::Estimated && placement.emulation.is_some()).then_some(name)
}

fn subject_lines(placement: &Placement, source: Source, run_infos: &[&RunInfo]) -> Header {
    let described = run_infos.iter().take(1).flat_map(|run_info| &run_info.description).map(|line| {
        let is_common = run_infos.iter().all(|run_info| run_info.description.contains(line));
        (line.0, if is_common { line.1.clone() } else { "varies".into() })
    });
    let figures = match source {
        Source::Measured => "measured",
        Source::Sampled if placement.device.target == Target::Cpu => "sampled: reserved is the peak of resident memory",
        Source::Sampled => "sampled through NVML: reserved includes the context, and a short peak can be missed",
        Source::Estimated if placement.emulation.is_some() => "estimated: the script ran on an emulated GPU",
        Source::Estimated => "estimated, nothing was run: memory is planned from shapes",
    };
    described.chain([("Figures", figures.into())]).collect()
}
