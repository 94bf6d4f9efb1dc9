use std::collections::HashMap;
use std::process::Command;

use super::*;
use crate::{Input, Model, Optimizer, Precision, Prediction, Scope, Target, Tensor, Values, run_trial};

const BATCH: usize = 2;

/// Views of `[BATCH, 4]` and `[BATCH, 6, 4]`, ending in sums, and how many values the ops must write.
#[derive(Clone, Copy)]
struct Chain(fn(&Tensor, &Tensor) -> Result<Tensor>, usize);

const CHAINS: [Chain; 4] = [
    Chain(|a, b| a.unsqueeze(1)?.unsqueeze(0)?.add(&b.unsqueeze(0)?), BATCH * 24),
    Chain(|a, b| a.unsqueeze(1)?.expand(&[BATCH, 24, 4])?.add(&b.reshape(&[BATCH, 24])?.unsqueeze(2)?), BATCH * 96),
    Chain(
        |a, b| {
            let parts = b.split(1, &[1, 5])?;
            parts[1].clone().add(&parts[0])?.add(&a.reshape(&[BATCH, 1, 4])?)
        },
        BATCH * 20,
    ),
    Chain(
        |a, b| {
            let halves = a.split(1, &[2, 2])?;
            let wide = halves[0].unsqueeze(1)?.expand(&[BATCH, 12, 2])?;
            wide.add(&b.reshape(&[BATCH, 12, 2])?)?.add(&halves[1].unsqueeze(1)?)
        },
        BATCH * 24,
    ),
];

impl Workload for Chain {
    fn inputs(&self) -> Vec<Input> {
        [Input::new("a", &[4], Values::Real), Input::new("b", &[6, 4], Values::Real)].map(Input::with_gradient).into()
    }

    fn build(&self, _: &Scope) -> Result<Box<dyn Model>> {
        Ok(Box::new(*self))
    }
}

impl Model for Chain {
    fn forward(&self, inputs: &[Tensor]) -> Result<Prediction> {
        Ok(Prediction::new(self.0(&inputs[0], &inputs[1])?.mean()?))
    }
}

fn plan() -> TrialPlan {
    TrialPlan::new(BATCH, Precision::F32, Optimizer::Sgd { lr: 0.1, momentum: 0.0, nesterov: false, weight_decay: 0.0 })
}

fn history(hardware: &Hardware, chain: Chain) -> History {
    let Inspected { findings, error, reusable } = Profile.run(hardware, &chain, &plan());
    assert!(error.is_none() && reusable, "{error:?}");
    findings
}

/// The peak and what is still held in each phase, by the events alone.
fn sums(events: &[Event]) -> Vec<(u64, Option<u64>)> {
    let (mut alive, mut phases) = (HashMap::new(), Vec::new());
    for event in events {
        match event {
            Event::Began { .. } => phases.push((0, None)),
            Event::Made(block) => assert_eq!(alive.insert(block.id, block.bytes), None),
            Event::Freed { id, .. } => assert!(alive.remove(id).is_some()),
            Event::OutOfMemory { .. } => panic!("there is no cap"),
        }
        let (held, phase) = (alive.values().sum(), phases.last_mut().unwrap());
        *phase = (phase.0.max(held), Some(held));
    }
    phases
}

fn view_chains_are_estimated_exactly(hardware: &Hardware, target: Target) {
    for (index, chain) in CHAINS.into_iter().enumerate() {
        let (measured, estimated) = (history(hardware, chain), history(&Hardware::shapes_only(target), chain));
        let readings: Vec<_> = measured.readings.iter().map(|it| (it.peak_bytes, it.held_bytes)).collect();
        assert_eq!(readings.len(), 1 + 3 * plan().steps);
        assert_eq!(sums(&estimated.events), readings, "chain {index}");
        assert_eq!(measured.events, estimated.events, "chain {index}");
        let peak = readings.iter().map(|(peak, _)| *peak).max();
        assert_eq!(run_trial(hardware, &chain, &plan()).allocated_bytes, peak, "chain {index}");
    }
}

/// The CPU's meter is the whole process's, so the test runs itself again where no other test does.
#[test]
fn view_chains_are_estimated_exactly_on_the_cpu() {
    const ALONE: &str = "SWEEP_TEST_IS_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return view_chains_are_estimated_exactly(&Hardware::cpu(), Target::Cpu);
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    let output = again.arg("view_chains_are_estimated_exactly_on_the_cpu").env(ALONE, "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("1 passed; 0 failed"), "{said}");
}

#[cfg(feature = "gpu")]
#[test]
#[ignore = "needs a GPU"]
fn view_chains_are_estimated_exactly_on_cuda() {
    crate::testing::Checks::run_on_cuda(|_| {
        view_chains_are_estimated_exactly(&Hardware::cuda(0).unwrap(), Target::Cuda);
    });
}

#[test]
fn views_take_no_memory() {
    for chain in CHAINS {
        let events = history(&Hardware::shapes_only(Target::Cpu), chain).events;
        let first_forward = events.split(|event| matches!(event, Event::Began { .. })).nth(2).unwrap();
        let made = first_forward.iter().filter_map(|event| match event {
            Event::Made(block) if block.kind == Kind::Activation => Some(block.bytes),
            _ => None,
        });
        assert_eq!(made.collect::<Vec<_>>(), [4 * chain.1 as u64, 4], "one sum, and the loss");
    }
}
