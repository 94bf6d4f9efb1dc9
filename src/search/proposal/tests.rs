//! Whole sweeps on a fake GPU that has a fake emulator.

use crate::config::vary::Variant;
use crate::host::interrupt::Interrupted;
use crate::search::{Answer, Batches, Cluster, Driver, Margin, Policy, Sizes};
use crate::trial::console::Console;
use crate::trial::fake::FakeRunner;
use crate::trial::{Runner, ScriptTrial, Source, Status, Trial};

struct FakeGpu {
    real: FakeRunner,
    emulated: FakeRunner,
    /// Whether the emulator says of its failures that the script cannot be emulated.
    refuses: bool,
    real_batches: Vec<usize>,
    emulated_trials: usize,
}

impl Runner for FakeGpu {
    fn run(&mut self, batch: usize) -> Result<Trial, Interrupted> {
        self.real_batches.push(batch);
        let trial = self.real.run(batch)?;
        Ok(Trial { allocated_bytes: trial.reserved_bytes, script: Some(ScriptTrial::default()), ..trial })
    }

    fn emulator(&mut self) -> Option<Box<dyn Runner + '_>> {
        Some(Box::new(|batch| {
            self.emulated_trials += 1;
            let trial = self.emulated.run(batch)?;
            let script = Some(ScriptTrial { is_not_emulated: self.refuses && !trial.passed(), ..Default::default() });
            Ok(Trial { allocated_bytes: trial.reserved_bytes, source: Source::Estimated, script, ..trial })
        }))
    }
}

impl FakeGpu {
    fn new(largest: usize, proposed: usize) -> Self {
        let (real, emulated) = (FakeRunner::new(largest), FakeRunner::new(proposed));
        Self { real, emulated, refuses: false, real_batches: Vec::new(), emulated_trials: 0 }
    }

    /// Checks that the report's rows are the real trials, and that no size was run twice.
    fn sweep(&mut self, batches: Batches, sizes: Sizes) -> Answer {
        let policy = Policy {
            limit_bytes: FakeRunner::bytes(self.real.largest),
            gpu_room: None,
            is_about_host: false,
            margin: Margin { headroom_percent: 10.0, reserve_bytes: 0 },
            sizes,
            cluster: Cluster { gpus: 1, effective_batch: None },
            round: true,
            after_search: batches.is_search(),
            smallest_estimate: None,
            emulated_passes: Vec::new(),
            doubt_percent: 0,
            at_most: usize::MAX,
        };
        let driver = Driver {
            batches: &batches,
            policy: Some(policy),
            source: Source::Measured,
            estimator: None,
            steps: 3,
            confirm_steps: None,
            variant: &Variant::default(),
            console: &Console::new(true, None),
        };
        let outcome = driver.run(self);
        assert!(outcome.trials.iter().all(|trial| trial.source == Source::Measured));
        assert_eq!(outcome.trials.len(), self.real_batches.len());
        assert!(outcome.trials.is_sorted_by(|one, next| one.batch < next.batch), "{:?}", self.real_batches);
        outcome.answer.unwrap()
    }

    fn search(&mut self) -> Answer {
        self.sweep(Batches::Searched, Sizes::ANY)
    }
}

#[test]
fn a_right_proposal_takes_two_real_trials_and_one_for_the_recommendation() {
    let mut gpu = FakeGpu::new(373, 373);
    let answer = gpu.search();
    assert_eq!((answer.max_batch, answer.recommended_batch()), (Some(373), Some(328)));
    assert_eq!(gpu.real_batches, [373, 374, 328]);
}

#[test]
fn a_proposal_that_is_off_by_up_to_two_takes_four_real_trials() {
    for largest in [3, 7, 9, 16, 94, 373, 5000] {
        for proposed in largest - 2..=largest + 2 {
            let mut gpu = FakeGpu::new(largest, proposed);
            let answer = gpu.search();
            assert_eq!(answer.max_batch, Some(largest));
            assert!(gpu.real_batches.len() <= 4, "{proposed} for {largest} took {:?}", gpu.real_batches);
            let recommended_bytes = FakeRunner::bytes(answer.recommended_batch().unwrap());
            assert!(10 * recommended_bytes <= 9 * FakeRunner::bytes(largest), "{proposed} for {largest}: {answer:?}");
        }
    }
}

#[test]
fn real_trials_decide_however_wrong_the_proposal_is() {
    for largest in [2, 30, 373] {
        for proposed in (1..400).chain([1000, 100_000]) {
            let mut gpu = FakeGpu::new(largest, proposed);
            let answer = gpu.search();
            assert_eq!(answer.max_batch, Some(largest));
            assert!(answer.recommended_batch().is_some_and(|batch| batch <= largest));
            assert!(gpu.real_batches.contains(&largest) && gpu.real_batches.contains(&(largest + 1)));
            assert!(gpu.real_batches.len() <= 20, "{proposed} for {largest} took {:?}", gpu.real_batches);
        }
    }
    assert_eq!(FakeGpu::new(0, 50).search().max_batch, None);
}

#[test]
fn the_search_keeps_to_the_sizes_that_are_allowed() {
    let mut gpu = FakeGpu::new(100, 110);
    assert_eq!(gpu.sweep(Batches::Searched, Sizes::new(None, None, Some(8)).unwrap()).max_batch, Some(96));
    assert!(gpu.real_batches.starts_with(&[104, 96]), "{:?}", gpu.real_batches);
    let mut gpu = FakeGpu::new(100, 100);
    assert_eq!(gpu.sweep(Batches::Searched, Sizes::ANY.up_to(64)).max_batch, Some(64));
    assert_eq!(gpu.real_batches.iter().max(), Some(&64));
}

#[test]
fn after_any_failure_of_the_emulator_the_usual_search_goes_on() {
    let failures = [Status::Error, Status::Timeout, Status::HostOom].map(|status| (status, false));
    for (beyond, refuses) in failures.into_iter().chain([(Status::Error, true)]) {
        for emulated_up_to in [0, 20] {
            let emulated = FakeRunner { beyond, ..FakeRunner::new(emulated_up_to) };
            let mut gpu = FakeGpu { emulated, refuses, ..FakeGpu::new(100, 0) };
            assert_eq!((gpu.search().max_batch, gpu.real_batches[0]), (Some(100), 8));
            assert!(gpu.emulated_trials <= 2, "{beyond:?} took {} trials", gpu.emulated_trials);
        }
    }
}

#[test]
fn an_error_that_only_the_real_gpu_shows_is_searched_below() {
    let real = FakeRunner { beyond: Status::Error, ..FakeRunner::new(40) };
    assert_eq!(FakeGpu { real, ..FakeGpu::new(0, 100) }.search().max_batch, Some(40));
}

#[test]
fn a_list_of_sizes_does_not_ask_the_emulator() {
    let mut gpu = FakeGpu::new(100, 100);
    gpu.sweep(Batches::Listed(vec![4, 8]), Sizes::ANY);
    assert_eq!((gpu.emulated_trials, gpu.real_batches), (0, vec![4, 8]));
}
