//! Makes the image, the volume or the sequence of a built-in model or a module smaller.

use serde_json::json;

use super::change::flag;
use crate::config::module::ModuleRequest;
use crate::runner::{Subject, SubjectRunner};

/// Every side shrinks as the longest does, from `from` to `to`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Resizing {
    from: usize,
    pub to: usize,
    /// A side that is a multiple of this power of two, or of a lower one, stays so.
    multiple: usize,
}

impl Resizing {
    /// All that make these sides smaller, smallest first. Many networks halve an image five times, and a volume four.
    pub fn all_of(sides: &[usize]) -> Vec<Self> {
        let from = sides.iter().copied().max().unwrap_or(0);
        let whole = Self { from, to: from, multiple: if sides.len() > 2 { 16 } else { 32 } };
        let step = whole.multiple_for(from);
        (step..from).step_by(step).map(|to| Self { to, ..whole }).collect()
    }

    fn multiple_for(self, side: usize) -> usize {
        1 << side.trailing_zeros().min(self.multiple.trailing_zeros())
    }

    fn side(self, side: usize) -> usize {
        let multiple = self.multiple_for(side);
        (side * self.to / self.from / multiple).max(1) * multiple
    }

    /// How much of these sides' elements is left.
    pub fn share_of(self, sides: &[usize]) -> f64 {
        sides.iter().map(|&side| self.side(side) as f64 / side as f64).product()
    }
}

impl SubjectRunner<'_> {
    /// It is empty if nothing in the subject sets the size of its input.
    pub(super) fn input_sides(&self) -> Vec<usize> {
        let inputs = self.subject.script().and_then(|it| it.module.as_ref()).map_or(&[][..], |it| &it.request.inputs);
        let of_flags = inputs.iter().map(|input| input.sides()).max_by_key(|sides| sides.iter().product::<usize>());
        of_flags.or_else(|| Some(self.size_in_config()?.1)).unwrap_or_default()
    }

    /// Its key, and its sides.
    fn size_in_config(&self) -> Option<(&'static str, Vec<usize>)> {
        let (sides, length) = match self.subject {
            Subject::Engine { job, .. } => {
                let length = job.settings.iter().find(|it| it.key == "model.length").map(|it| (it.key, &it.value));
                (job.report_description().and_then(|it| it.image_size).map(Vec::from), length)
            }
            Subject::Script(settings) => {
                let length = settings.module.as_ref()?.job.data.get("sequence_length");
                (
                    self.facts.module.as_ref()?.image_size.clone(),
                    length.map(|it| ("dataset.sequence_length", &it.value)),
                )
            }
        };
        let length = length.and_then(|(key, length)| Some((key, vec![length.as_u64()? as usize])));
        sides.map(|sides| ("dataset.image_size", sides)).or(length)
    }

    /// With the flags that make it. `None` if the config refuses the size.
    pub(super) fn resized(&self, subject: &Subject, resizing: Resizing) -> Option<(Subject, String)> {
        if let Some((settings, module)) = subject.script().and_then(|it| Some((it, it.module.as_ref()?)))
            && !module.request.inputs.is_empty()
        {
            let inputs: Vec<_> =
                module.request.inputs.iter().map(|it| it.resized(|side| resizing.side(side))).collect();
            let flags: Vec<_> = inputs.iter().map(|input| flag("--input", &input.to_string())).collect();
            let (settings, _) = settings.with_module(ModuleRequest { inputs, ..module.request.clone() }).ok()?;
            return Some((Subject::Script(Box::new(settings)), flags.join(" ")));
        }
        let (key, sides) = self.size_in_config()?;
        let sides: Vec<_> = sides.into_iter().map(|side| resizing.side(side)).collect();
        let value = if key == "dataset.image_size" { json!(sides) } else { json!(sides[0]) }.to_string();
        let flags = match sides[..] {
            [height, width] => format!("--image-size {height} {width}"),
            _ => flag("--set", &format!("{key}={value}")),
        };
        Some((subject.with_key(key, &value).ok()?, flags))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sides_shrink_together_and_stay_the_multiples_that_they_were() {
        let largest =
            |sides: &[usize]| Vec::from_iter(sides.iter().map(|&it| Resizing::all_of(sides).pop().unwrap().side(it)));
        assert_eq!(largest(&[512, 256]), [480, 224]);
        assert_eq!(largest(&[96, 96, 8]), [80, 80, 8]);
        assert_eq!(largest(&[777]), [776]);
        assert!(Resizing::all_of(&[32, 32]).is_empty() && Resizing::all_of(&[]).is_empty());
    }
}
