use std::cell::Cell;

use super::*;
use crate::ops::Linear;
use crate::{Input, Model, Optimizer, Precision, Prediction, Scope, Session, Target, Tensor, Values, run_trial};

/// What a model does to its input. It is given the number of its earlier passes, and a place to keep tensors in.
type Habit = fn(Tensor, usize, &mut Vec<Tensor>) -> Result<Tensor>;

struct WithHabit(Habit);

struct Net {
    layer: Linear,
    habit: Habit,
    passes: Cell<usize>,
    kept: RefCell<Vec<Tensor>>,
}

impl Workload for WithHabit {
    fn inputs(&self) -> Vec<Input> {
        vec![Input::new("x", &[8], Values::Real)]
    }

    fn build(&self, scope: &Scope) -> Result<Box<dyn Model>> {
        let layer = Linear::new(&scope.sub("layer"), 8, 8);
        Ok(Box::new(Net { layer, habit: self.0, passes: Cell::new(0), kept: RefCell::default() }))
    }
}

impl Model for Net {
    fn forward(&self, inputs: &[Tensor]) -> Result<Prediction> {
        let passes = self.passes.replace(self.passes.get() + 1);
        let x = (self.habit)(inputs[0].clone(), passes, &mut self.kept.borrow_mut())?;
        let y = self.layer.forward(&x, None)?;
        Ok(Prediction::new(y.clone().abs()?.mean()?).with_output("y", y))
    }
}

fn plan() -> TrialPlan {
    let sgd = Optimizer::Sgd { lr: 0.1, momentum: 0.9, nesterov: false, weight_decay: 0.0 };
    TrialPlan { steps: 5, validate: true, ..TrialPlan::new(4, Precision::F32, sgd) }
}

/// The losses with an allocation for each buffer.
fn unplanned_losses(workload: &WithHabit) -> Result<Vec<f64>> {
    let trainer = Trainer::new(&Hardware::cpu(), workload, &plan())?;
    (0..plan().steps).map(|_| Ok(trainer.device.download(&trainer.launch_step()?)?[0].into())).collect()
}

#[test]
fn a_step_that_departs_from_its_plan_is_an_error() {
    let another_size: Habit = |x, passes, _| x.narrow(0, 0, if passes < 2 { 4 } else { 3 })?.contiguous()?.scale(2.0);
    let outlives_its_place: Habit = |x, passes, kept| {
        let doubled = x.clone().scale(2.0)?;
        kept.extend((passes == 2).then_some(doubled));
        Ok(x)
    };
    for (habit, words) in [(another_size, "were planned"), (outlives_its_place, "holds a buffer that should have gone")]
    {
        let outcome = run_trial(&Hardware::cpu(), &WithHabit(habit), &TrialPlan { validate: false, ..plan() });
        let message = outcome.error.expect("the trial passed").to_string();
        assert!(message.contains("does not take the same step twice") && message.contains(words), "{message}");
        assert!(message.contains("planned/tests.rs"), "{message}");
        assert_eq!(outcome.losses.len(), 2);
    }
}

#[test]
fn a_step_with_more_or_fewer_buffers_is_an_error() -> Result<()> {
    let planned = PlannedTrainer::for_trial(&Hardware::cpu(), &WithHabit(|x, _, _| Ok(x)), &plan())?;
    let PlannedTrainer { trainer, memory } = &planned;
    let message_after = |steps: usize| {
        let run = || (0..steps).try_for_each(|_| trainer.launch_step().map(drop));
        memory.follow(trainer, &Routine::Step, run).unwrap_err().to_string()
    };
    assert!(message_after(0).contains("it made 0 buffers"));
    assert!(message_after(2).contains("one buffer more than was planned"));
    planned.launch_step().map(drop)
}

#[test]
fn a_plan_changes_no_loss_even_if_the_model_keeps_tensors() -> Result<()> {
    let keeps_nothing: Habit = |x, _, _| x.scale(2.0);
    let keeps_its_first: Habit = |x, _, kept| {
        if kept.is_empty() {
            kept.push(x.clone().scale(2.0)?);
        }
        x.add(&kept[0])
    };
    let keeps_the_last_two: Habit = |x, passes, kept| {
        kept.insert(0, x.clone().scale(passes as f32)?);
        kept.truncate(2);
        kept.iter().try_fold(x, Tensor::add)
    };
    for habit in [keeps_nothing, keeps_its_first, keeps_the_last_two] {
        let outcome = run_trial(&Hardware::cpu(), &WithHabit(habit), &plan());
        assert!(outcome.error.is_none(), "{:?}", outcome.error);
        assert_eq!(outcome.losses, unplanned_losses(&WithHabit(habit))?);

        let mut hardware = Hardware::cpu();
        let mut session = Session::open(&mut hardware, &WithHabit(habit), &plan())?;
        let samples = vec![[vec![1.0; 8]]; 4];
        for _ in 0..3 {
            session.predict(&samples, "y")?;
            session.accumulate(&samples)?;
        }
    }
    Ok(())
}

#[test]
fn only_a_step_that_keeps_nothing_can_be_recorded() -> Result<()> {
    let keeps_all: Habit = |x, _, kept| {
        kept.push(x.clone().scale(2.0)?);
        Ok(x)
    };
    let keeps_nothing: Habit = |x, _, _| x.scale(2.0);
    for (habit, expected) in [(keeps_nothing, true), (keeps_all, false)] {
        let planned = PlannedTrainer::for_trial(&Hardware::shapes_only(Target::Cuda), &WithHabit(habit), &plan())?;
        planned.launch_step()?;
        assert_eq!(planned.memory.has_fixed_addresses(&Routine::Step), expected);
    }
    Ok(())
}
