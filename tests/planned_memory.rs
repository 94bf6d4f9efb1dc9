//! The plans of the built-in models: no overlaps, little padding, and no batch that needs less than a smaller one.

use std::collections::HashMap;

use sweep_engine::history::{Event, PADDING};
use sweep_engine::inspection::Inspection;
use sweep_engine::inspection::profile::Profile;
use sweep_engine::{Hardware, Optimizer, Precision, Target, TrialPlan, Workload, run_trial};
use sweep_models::{Gpt, Segmentation, XNet2dConfig};

const ADAMW: Optimizer = Optimizer::AdamW { lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 };

/// Calls `check` with a name, a model and a plan for each way to train the default models.
fn for_each_case(batches: &[usize], mut check: impl FnMut(&str, &dyn Workload, &[TrialPlan])) {
    let models: [(&str, &dyn Workload); 4] = [
        ("XNet2d", &Segmentation::default()),
        ("XNet2d on odd sizes", &Segmentation { image_size: [250, 190], ..Segmentation::default() }),
        ("gpt", &Gpt::default()),
        ("gpt with 12 blocks", &Gpt { depth: 12, ..Gpt::default() }),
    ];
    for (name, workload) in models {
        for checkpointing in [false, true] {
            let plan_for = |&batch: &usize| {
                let mut plan = TrialPlan::new(batch, Precision::Bf16, ADAMW);
                plan.checkpointing = checkpointing;
                plan
            };
            let plans: Vec<_> = batches.iter().map(plan_for).collect();
            check(&format!("{name}, checkpointing {checkpointing}"), workload, &plans);
        }
    }
}

fn estimate(target: Target, workload: &dyn Workload, plan: &TrialPlan) -> u64 {
    run_trial(&Hardware::shapes_only(target), workload, plan).allocated_bytes.unwrap()
}

/// The most that the buffers of a journal hold at once.
fn peak_without_padding(events: &[Event]) -> u64 {
    let (mut alive, mut total, mut peak) = (HashMap::new(), 0, 0);
    for event in events {
        match event {
            Event::Made(block) if block.module.as_deref() != Some(PADDING) => {
                alive.insert(block.id, block.bytes);
                total += block.bytes;
            }
            Event::Freed { id, .. } => total -= alive.remove(id).unwrap(),
            _ => {}
        }
        peak = peak.max(total);
    }
    peak
}

/// A profile of shapes takes three steps and a validation pass in an arena. The arena knows when each buffer is really
/// dropped, and fails the run if the plan gives one of its bytes to another before that.
#[test]
fn no_two_live_buffers_share_a_byte_and_padding_is_under_one_percent() {
    for_each_case(&[1, 8, 32, 128], |name, workload, plans| {
        for target in [Target::Cpu, Target::Cuda] {
            for mut plan in plans.iter().cloned() {
                plan.validate = true;
                let case = format!("{name}, batch {} on {target:?}", plan.batch);
                let profile = Profile.run(&Hardware::shapes_only(target), workload, &plan);
                assert!(profile.error.is_none(), "{case}: {:?}", profile.error);
                let (needed, planned) =
                    (peak_without_padding(&profile.findings.events), estimate(target, workload, &plan));
                println!("{case}: {planned} bytes planned for {needed}");
                assert!((needed..=needed + needed / 100).contains(&planned), "{case}: {planned} for {needed}");
            }
        }
    });
}

#[test]
fn a_larger_batch_never_needs_less() {
    let batches: Vec<_> = (1..=72).chain(120..=136).chain(395..=410).chain(1300..=1310).collect();
    for_each_case(&batches, |name, workload, plans| {
        for target in [Target::Cpu, Target::Cuda] {
            let sizes: Vec<_> = plans.iter().map(|plan| (plan.batch, estimate(target, workload, plan))).collect();
            let fall = sizes.windows(2).find(|pair| pair[1].1 < pair[0].1);
            assert_eq!(fall, None, "{name} on {target:?}");
        }
    });
}

/// With small images, the scan's state for each segment weighs the most, and a smaller batch has more segments. The
/// other two models are hard to pack without padding.
#[test]
fn a_larger_batch_of_an_unusual_model_never_needs_less() {
    let cases =
        [([277, 36], [20, 50, 70, 90], 2.0), ([277, 204], [8, 32, 50, 200], 2.0), ([22, 118], [20, 20, 96, 200], 1.5)];
    for (image_size, channels, global_ratio) in cases {
        let mut model = XNet2dConfig::new(1);
        (model.encoder_channels, model.global_ratio) = (channels.to_vec(), global_ratio);
        let workload = Segmentation { model, image_size, ..Segmentation::default() };
        for checkpointing in [false, true] {
            let size_of_batch = |batch| {
                let mut plan = TrialPlan::new(batch, Precision::F16, ADAMW);
                plan.checkpointing = checkpointing;
                (batch, estimate(Target::Cuda, &workload, &plan))
            };
            let sizes: Vec<_> = (2..=100).map(size_of_batch).collect();
            let fall = sizes.windows(2).find(|pair| pair[1].1 < pair[0].1);
            assert_eq!(fall, None, "{image_size:?}, checkpointing {checkpointing}");
        }
    }
}
