//! What a trial on the CPU holds outside its reserved memory, where no cap limits it.
//!
//! The meter is the whole process's, so this program has only one test.

use sweep_engine::{Hardware, Optimizer, Precision, TrialPlan, Workload, run_trial};
use sweep_models::{Gpt, Segmentation};

const MIB: u64 = 1 << 20;

fn heap_outside_the_arena(workload: &dyn Workload, batch: usize) -> u64 {
    let sgd = Optimizer::Sgd { lr: 1e-3, momentum: 0.0, nesterov: false, weight_decay: 0.0 };
    let mut plan = TrialPlan::new(batch, Precision::F16, sgd);
    plan.steps = 1;
    let outcome = run_trial(&Hardware::cpu(), workload, &plan);
    assert!(outcome.error.is_none() && outcome.reusable, "{outcome:?}");
    outcome.outside_pool_bytes.unwrap()
}

#[test]
fn the_tiles_grow_with_neither_the_batch_nor_the_weights() {
    // With more threads, the peak would depend on how they interleave.
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global().unwrap();
    let mut tiny = Segmentation { image_size: [32, 32], ..Segmentation::default() };
    tiny.model.encoder_channels = vec![8, 16];
    tiny.model.encoder_depths = vec![1, 1];
    tiny.model.decoder_channels = vec![8];
    tiny.model.stem_channels = 4;
    tiny.model.ssm_d_state = 4;
    // Partial sums grow with the number of tiles up to a fixed count, which both of these batches reach.
    let (small, large) = (heap_outside_the_arena(&tiny, 256), heap_outside_the_arena(&tiny, 1024));
    assert!(small < 8 * MIB, "{small}");
    assert!(large < small + MIB / 4, "{small} grew to {large}");

    let wide = heap_outside_the_arena(&Gpt { length: 300, ..Gpt::default() }, 1);
    assert!(wide < 14 * MIB, "{wide}");
}
