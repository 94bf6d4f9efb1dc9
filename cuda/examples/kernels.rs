//! Prints where one train step of XNet2d spends its time on the GPU: `make bench-kernels`.
//!
//! Each launch is timed between two events. Its bytes are the sizes of its operands, and the card's bandwidth is that
//! of a large copy in the same run.

use std::collections::BTreeMap;

use clap::Parser;
use sweep_engine::{Hardware, KernelTime, Optimizer, TrialPlan, copy_bandwidth, time_kernels};
use sweep_models::{Loss, Segmentation, XNet2dConfig};

#[derive(Parser)]
struct Flags {
    #[arg(long, default_value_t = 128)]
    batch: usize,
    #[arg(long, default_value_t = 256)]
    side: usize,
    #[arg(long, default_value = "bf16")]
    precision: String,
    #[arg(long, default_value = "haar")]
    wavelet: String,
    #[arg(long, default_value_t = 1)]
    levels: usize,
    /// A row for each launch, in order, instead of one for each kernel.
    #[arg(long)]
    launches: bool,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let flags = Flags::parse();
    let mut model = XNet2dConfig::new(1);
    (model.wavelet_type, model.wavelet_level) = (serde_json::from_value(flags.wavelet.into())?, flags.levels);
    let workload = Segmentation { model, image_size: [flags.side; 2], loss: Loss::DiceCe };
    let optimizer = Optimizer::AdamW { lr: 1e-4, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 };
    let plan = TrialPlan::new(flags.batch, serde_json::from_value(flags.precision.into())?, optimizer);
    let hardware = Hardware::cuda(0)?;
    let (launches, bandwidth) = (time_kernels(&hardware, &workload, &plan)?, copy_bandwidth(&hardware)?);

    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    launches.iter().for_each(|launch| by_name.entry(&launch.work.name).or_default().push(launch));
    let seconds = |group: &[&KernelTime]| group.iter().map(|launch| launch.nanoseconds as f64 / 1e9).sum::<f64>();
    let mut groups: Vec<_> = by_name.into_values().collect();
    groups.sort_by(|a, b| seconds(b).total_cmp(&seconds(a)));
    if flags.launches {
        groups = launches.iter().map(|launch| vec![launch]).collect();
    }

    let all: Vec<_> = launches.iter().collect();
    println!("A copy moves {:.0} GB/s.\n", bandwidth / 1e9);
    println!("| kernel | launches | ms | of the step | MiB | GB/s | of a copy |\n|---|--:|--:|--:|--:|--:|--:|");
    for (name, group) in groups.iter().map(|group| (group[0].work.name.as_str(), group)).chain([("all", &all)]) {
        let (time, bytes) = (seconds(group), group.iter().map(|launch| launch.work.bytes).sum::<usize>() as f64);
        println!(
            "| {name} | {} | {:.3} | {:.1}% | {:.0} | {:.0} | {:.0}% |",
            group.len(),
            1e3 * time,
            100.0 * time / seconds(&all),
            bytes / f64::from(1 << 20),
            bytes / time / 1e9,
            100.0 * bytes / time / bandwidth,
        );
    }
    Ok(())
}
