//! `--confirm`: runs the recommended batch for longer, and lowers it if it fails then.

use super::{Driver, Trials};
use crate::host::interrupt::Interrupted;
use crate::search::{Answer, Policy, script_warnings};
use crate::trial::warning::Warning;

impl Driver<'_> {
    /// Gives the answer that holds for long trials, which `long` receives. Without `--confirm` it is `short_answer`.
    pub(super) fn confirm(
        &mut self,
        short_answer: Answer,
        policy: Policy,
        short: &Trials,
        long: &mut Trials,
    ) -> Result<Answer, Interrupted> {
        let Some((steps, batch)) = self.confirm_steps.zip(short_answer.recommended_size()) else {
            return Ok(short_answer);
        };
        if !self.runner.set_steps(steps) {
            self.warn([Warning::NoStepsToConfirm]);
            return Ok(short_answer);
        }
        // What the short trials have ruled out holds for the long ones too, but what they needed does not.
        let sizes = policy.sizes.narrowed_by(&short.judged);
        let mut policy = Policy { sizes, at_most: batch, estimates: Vec::new(), ..policy };
        long.shorter = Some(short.judged.clone());
        self.try_size(batch, long)?;
        self.follow_limit(&mut policy);
        let passed = long.judged[0].passed();
        // A size from the user's own list is kept as long as it passes.
        let is_confirmed = passed && (!policy.after_search || long.judged[0].runs_under(policy.budget_bytes()));
        if !is_confirmed {
            (policy.after_search, policy.sizes) = (true, policy.sizes.up_to(batch));
            self.search(&mut policy, long)?;
        }

        let mut answer = policy.answer(&long.judged);
        if answer.recommended_size() != Some(batch) {
            answer.warnings.push(Warning::Lowered { batch, passed });
        }
        if passed && answer.host_bound.is_none() {
            answer.largest = short_answer.largest;
        }
        answer.saturation_batch = short_answer.saturation_batch.filter(|_| is_confirmed);
        self.warn(answer.warnings.drain(..));
        self.warn(script_warnings::ended_early(&long.judged, steps));
        Ok(answer)
    }
}
