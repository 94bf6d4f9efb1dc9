//! Which batch sizes a search may try and recommend.

use std::ops::RangeInclusive;

use super::LARGEST_BATCH;
use crate::trial::{Status, Trial};

/// What `--min-batch`, `--max-batch` and `--multiple-of` allow, less what the trials have ruled out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sizes {
    pub floor: usize,
    pub ceiling: usize,
    pub multiple_of: usize,
    /// Set once batch norm is known to refuse an epoch's last batch if that holds one sample.
    pub epoch: Option<Epoch>,
}

/// How a script cuts its data set into batches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Epoch {
    pub samples: usize,
    /// A size that was tried, and the batch size that the loader got for it. They differ if the script divides it.
    tried: usize,
    requested: usize,
}

impl Sizes {
    pub const ANY: Self = Self { floor: 1, ceiling: LARGEST_BATCH, multiple_of: 1, epoch: None };

    /// `None` stands for a flag that was not given.
    pub fn new(floor: Option<usize>, ceiling: Option<usize>, multiple_of: Option<usize>) -> Result<Self, String> {
        let floor = floor.unwrap_or(1);
        let ceiling = ceiling.unwrap_or(LARGEST_BATCH);
        let multiple_of = multiple_of.unwrap_or(1);
        if floor > ceiling {
            return Err(format!("--min-batch {floor} is above --max-batch {ceiling}"));
        }
        if floor.next_multiple_of(multiple_of) > ceiling {
            return Err(format!("--multiple-of: no multiple of {multiple_of} lies between {floor} and {ceiling}"));
        }
        Ok(Self { floor, ceiling, multiple_of, epoch: None })
    }

    pub fn up_to(self, ceiling: usize) -> Self {
        Self { ceiling: self.ceiling.min(ceiling), ..self }
    }

    /// Leaves out the sizes that the script cannot deliver, and those whose last batch would fail. Neither holds
    /// for the values of `--maximize`.
    pub(super) fn narrowed_by(self, trials: &[Trial]) -> Self {
        if trials.iter().any(|trial| trial.value.is_some()) {
            return self;
        }
        let ceilings = trials.iter().filter_map(|trial| trial.script().undelivered?.ceiling());
        let epoch = self.epoch.or_else(|| trials.iter().find_map(Epoch::if_one_sample_fails));
        Self { ceiling: ceilings.fold(self.ceiling, usize::min), epoch, ..self }
    }

    pub fn allows(&self, batch: usize) -> bool {
        let is_in_range = (self.floor..=self.ceiling).contains(&batch);
        is_in_range && batch.is_multiple_of(self.multiple_of) && !self.fails_at_end_of_epoch(batch)
    }

    pub(super) fn fails_at_end_of_epoch(&self, batch: usize) -> bool {
        self.epoch.is_some_and(|epoch| epoch.leaves_one_sample(batch))
    }

    /// The allowed sizes in `range`, from the smallest.
    pub fn within(&self, range: RangeInclusive<usize>) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let sizes = *self;
        let first_multiple = sizes.floor.max(*range.start()).div_ceil(sizes.multiple_of);
        let last_multiple = sizes.ceiling.min(*range.end()) / sizes.multiple_of;
        let multiples = (first_multiple..=last_multiple).map(move |count| count * sizes.multiple_of);
        multiples.filter(move |&batch| sizes.allows(batch))
    }

    pub fn smallest_from(&self, batch: usize) -> Option<usize> {
        self.within(batch..=self.ceiling).next()
    }

    pub(super) fn largest_up_to(&self, batch: usize) -> Option<usize> {
        self.within(1..=batch).next_back()
    }

    /// The allowed size in `range` that is nearest to `batch`.
    pub(super) fn nearest(&self, batch: usize, range: RangeInclusive<usize>) -> Option<usize> {
        let below = self.within(*range.start()..=batch.min(*range.end())).next_back();
        let above = self.within(batch.max(*range.start())..=*range.end()).next();
        below.into_iter().chain(above).min_by_key(|size| size.abs_diff(batch))
    }
}

impl Epoch {
    /// The hook has seen such a batch norm in the model, or a trial has failed in one at the end of an epoch.
    fn if_one_sample_fails(trial: &Trial) -> Option<Self> {
        let loader = trial.script().loader?;
        let has_failed = trial.status == Status::TooSmall && loader.leaves_one_sample;
        let epoch = Self { samples: loader.samples?, tried: trial.batch, requested: loader.requested? };
        (loader.needs_two_samples || has_failed).then_some(epoch)
    }

    fn leaves_one_sample(&self, batch: usize) -> bool {
        let requested = batch * self.requested / self.tried;
        requested > 1 && self.samples % requested == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_give_a_floor_a_ceiling_and_a_stride() {
        let sizes = Sizes::new(Some(5), Some(21), Some(4)).unwrap();
        assert_eq!(Vec::from_iter(sizes.within(1..=100)), [8, 12, 16, 20]);
        assert_eq!([1, 13, 15, 99].map(|batch| sizes.nearest(batch, 1..=100)), [8, 12, 16, 20].map(Some));
        assert_eq!(sizes.nearest(13, 13..=15), None);
    }

    #[test]
    fn flags_that_allow_no_size_are_refused() {
        assert!(Sizes::new(Some(9), Some(8), None).unwrap_err().contains("--min-batch 9 is above"));
        assert!(Sizes::new(Some(9), Some(15), Some(8)).unwrap_err().contains("no multiple of 8"));
    }

    #[test]
    fn sizes_that_leave_one_sample_are_left_out_also_if_the_script_divides_them() {
        let refused = |requested| {
            let sizes = Sizes { epoch: Some(Epoch { samples: 25, tried: 8, requested }), ..Sizes::ANY };
            Vec::from_iter((1..=25).filter(|&batch| !sizes.allows(batch)))
        };
        assert_eq!(refused(8), [2, 3, 4, 6, 8, 12, 24]);
        assert_eq!(refused(4), [4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 25]);
    }
}
