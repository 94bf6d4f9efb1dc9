//! Works out one precision from the several keys that can set it.

use sweep_engine::Precision;

use super::error::Result;
use super::names::normalize;
use super::occurrence::KeyOccurrence;
use super::origin::{Origin, Rank};
use super::reader::{ParsedValue, Reader};
use super::tree::Node;
use super::values;

/// Each of these keys can turn AMP on or off. `train.amp_dtype` only names its type.
pub(super) const SWITCH_KEYS: [&str; 4] = ["train.amp", "train.precision", "train.fp16", "train.bf16"];
/// Lightning's `16-true` and `bf16-true` are absent: they halve the weights too, which sweep does not.
const NAMES: &[&[&str]] = &[
    &["f32", "fp32", "float32", "32", "32-true", "float", "full", "single", "tf32"],
    &["f16", "fp16", "float16", "16", "16-mixed", "fp16-mixed", "half", "mixed_float16"],
    &["bf16", "bfloat16", "bf16-mixed", "mixed_bfloat16"],
];

/// What one key says about the precision.
#[derive(Clone, Copy, PartialEq)]
enum PrecisionSetting {
    /// AMP is on, in whichever type another key names.
    AmpOn,
    /// AMP is on in this type, or off if the type is f32.
    Exactly(Precision),
    /// The type that AMP has if it is on.
    AmpDtype(Precision),
    /// `fp16: false`, which leaves open whether bf16 is on.
    Unspecified,
}

impl PrecisionSetting {
    fn parse(key: &str, node: &Node) -> Result<Self, String> {
        match key {
            "train.fp16" => Self::parse_type_switch(Precision::F16, node),
            "train.bf16" => Self::parse_type_switch(Precision::Bf16, node),
            "train.amp_dtype" => parse_type_name(node).map(Self::AmpDtype),
            "train.amp" => match values::boolean(node) {
                Ok(true) => Ok(Self::AmpOn),
                Ok(false) => Ok(Self::Exactly(Precision::F32)),
                Err(not_a_boolean) => Self::parse_mode_name(node).map_err(|_| not_a_boolean),
            },
            _ => Self::parse_mode_name(node),
        }
    }

    /// The value of a key such as `bf16: true`.
    fn parse_type_switch(precision: Precision, node: &Node) -> Result<Self, String> {
        Ok(if values::boolean(node)? { Self::Exactly(precision) } else { Self::Unspecified })
    }

    /// The name of a type, or a trainer's word for AMP being on or off, such as MMEngine's `AmpOptimWrapper`.
    fn parse_mode_name(node: &Node) -> Result<Self, String> {
        match values::class_name(node).as_str() {
            "amp" | "mixed" | "ampoptimwrapper" => Ok(Self::AmpOn),
            "no" | "optimwrapper" => Ok(Self::Exactly(Precision::F32)),
            _ => parse_type_name(node).map(Self::Exactly),
        }
    }

    fn contradicts(self, other: Self) -> bool {
        use PrecisionSetting::{AmpDtype, AmpOn, Exactly};
        match (self, other) {
            (AmpOn, Exactly(precision)) | (Exactly(precision), AmpOn) => precision == Precision::F32,
            (Exactly(a), Exactly(b)) | (AmpDtype(a), AmpDtype(b)) => a != b,
            (Exactly(a), AmpDtype(b)) | (AmpDtype(b), Exactly(a)) => a != b && ![a, b].contains(&Precision::F32),
            _ => false,
        }
    }
}

fn parse_type_name(node: &Node) -> Result<Precision, String> {
    let word = values::word(node);
    let name = values::choice(&normalize(word.trim_start_matches("torch.")), node, NAMES)?;
    Ok(serde_json::from_value(name.into()).expect("each choice starts with the name that serde gives it"))
}

struct Decision {
    precision: Precision,
    /// The place that turned AMP on or off.
    amp_source: Option<KeyOccurrence>,
    /// The place that named AMP's type.
    dtype_source: Option<KeyOccurrence>,
}

impl Decision {
    const DEFAULT: Self = Self { precision: Precision::F32, amp_source: None, dtype_source: None };
}

pub(super) fn read(reader: &mut Reader, has_half_precision: bool) -> Result<Precision> {
    let mut decision = decide(reader)?;
    if decision.precision != Precision::F32 && !has_half_precision {
        if let Some(source) = decision.amp_source.or(decision.dtype_source)
            && source.node.origin != Origin::StarterConfig
        {
            reader.warn(source.warning("is ignored: this model computes in f32 alone"));
        }
        decision = Decision::DEFAULT;
    }
    let Decision { precision, amp_source, dtype_source } = decision;
    reader.record("train.amp", &(precision != Precision::F32), amp_source.as_ref());
    reader.record("train.precision", &precision, dtype_source.or(amp_source).as_ref());
    Ok(precision)
}

/// Goes from the highest rank to the lowest until it knows both whether AMP is on and in which type.
fn decide(reader: &mut Reader) -> Result<Decision> {
    // Each of these keeps the first place that gives it, which is the one of the highest rank.
    let mut amp_on: Option<KeyOccurrence> = None;
    let mut half_dtype: Option<(Precision, KeyOccurrence)> = None;
    let mut f32_dtype: Option<KeyOccurrence> = None;
    let mut cleared_keys = Vec::new();

    let keys = [&SWITCH_KEYS[..], &["train.amp_dtype"]].concat();
    for same_rank in reader.occurrences_of(&keys).chunk_by(|a, b| a.rank == b.rank) {
        let mut exact = None;
        for ParsedValue { value, occurrence } in read_one_rank(reader, same_rank, &mut cleared_keys)? {
            match value {
                PrecisionSetting::AmpOn => amp_on = amp_on.or(Some(occurrence)),
                PrecisionSetting::Exactly(precision) => exact = exact.or(Some((precision, occurrence))),
                // On the command line, a dtype of f32 turns AMP off.
                PrecisionSetting::AmpDtype(Precision::F32) if occurrence.rank > Rank::File => {
                    exact = Some((Precision::F32, occurrence));
                }
                // In a file that also names a half type, f32 is the type of the weights.
                PrecisionSetting::AmpDtype(Precision::F32) => f32_dtype = f32_dtype.or(Some(occurrence)),
                PrecisionSetting::AmpDtype(precision) => half_dtype = half_dtype.or(Some((precision, occurrence))),
                PrecisionSetting::Unspecified => {}
            }
        }
        match exact {
            Some((Precision::F32, amp_off)) if amp_on.is_none() => {
                return Ok(Decision { amp_source: Some(amp_off), ..Decision::DEFAULT });
            }
            // A higher rank has turned AMP on, which overrides f32 at this rank.
            Some((Precision::F32, _)) | None => {}
            Some((precision, occurrence)) => {
                amp_on = amp_on.or_else(|| Some(occurrence.clone()));
                half_dtype = half_dtype.or(Some((precision, occurrence)));
            }
        }
        if amp_on.is_some() && half_dtype.is_some() {
            break;
        }
    }

    match (amp_on, half_dtype) {
        (None, None) => Ok(Decision::DEFAULT),
        (Some(amp_on), None) => match f32_dtype {
            Some(f32_dtype) if f32_dtype.rank >= amp_on.rank => Err(amp_on.conflict(&f32_dtype, "--precision")),
            _ => Ok(Decision { precision: Precision::F16, amp_source: Some(amp_on), dtype_source: None }),
        },
        (Some(amp_on), Some((precision, dtype))) => {
            Ok(Decision { precision, amp_source: Some(amp_on), dtype_source: Some(dtype) })
        }
        (None, Some((precision, dtype))) => {
            reader.warn(dtype.warning(&format!("is taken to mean AMP in {precision}; if not, pass --no-amp")));
            Ok(Decision { precision, amp_source: Some(dtype), dtype_source: None })
        }
    }
}

/// Reads the places of one rank, which must agree.
///
/// A key that the command line sets to null, or as in `bf16=false`, is added to `cleared_keys`. It is then skipped at
/// the lower ranks.
fn read_one_rank(
    reader: &mut Reader,
    occurrences: &[KeyOccurrence],
    cleared_keys: &mut Vec<&'static str>,
) -> Result<Vec<ParsedValue<PrecisionSetting>>> {
    let mut settings: Vec<ParsedValue<PrecisionSetting>> = Vec::new();
    for occurrence in occurrences {
        if cleared_keys.contains(&occurrence.key) {
            continue;
        }
        let parsed = reader.parse_at(occurrence, |node| PrecisionSetting::parse(occurrence.key, node))?;
        let Some(setting) = parsed.filter(|parsed| parsed.value != PrecisionSetting::Unspecified) else {
            if occurrence.rank > Rank::File {
                cleared_keys.push(occurrence.key);
            }
            continue;
        };
        if let Some(earlier) = settings.iter().find(|earlier| earlier.value.contradicts(setting.value)) {
            return Err(earlier.occurrence.conflict(&setting.occurrence, "--precision"));
        }
        settings.push(setting);
    }
    Ok(settings)
}
