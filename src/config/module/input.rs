//! The value of `--input`.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::Serialize;

/// Each of PyTorch's types that an input may have, with its other spellings.
const DTYPES: [&[&str]; 10] = [
    &["float32", "float", "f32", "fp32"],
    &["float16", "half", "f16", "fp16"],
    &["bfloat16", "bf16"],
    &["float64", "double", "f64"],
    &["int64", "long", "i64"],
    &["int32", "int", "i32"],
    &["int16", "short"],
    &["int8"],
    &["uint8", "u8"],
    &["bool"],
];

/// One input of the module's `forward`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Input {
    /// An input without a name is passed by position.
    name: Option<String>,
    /// The shape of one sample, which is empty for a single number.
    shape: Vec<u32>,
    dtype: Option<&'static str>,
    /// The axes that were written as `{NAME}`, with that name. Each has the length 1 until it is filled.
    #[serde(skip)]
    placeholders: Vec<(usize, String)>,
}

impl Input {
    /// The channels and the size, if this is an image or a volume.
    pub(super) fn as_image(&self) -> Option<(u32, &[u32])> {
        let is_float = self.dtype.is_none_or(|dtype| dtype.contains("float"));
        let (&channels, size) = self.shape.split_first()?;
        (is_float && size.len() >= 2).then_some((channels, size))
    }

    /// The axes of an image's or a volume's sides, or of a sequence of whole numbers. Anything else has none.
    fn side_axes(&self) -> Range<usize> {
        // With no type, the name decides, and names such as `input_ids` and `attention_mask` have one axis.
        let is_named_sequence = self.name.is_some() && self.shape.len() == 1;
        let is_float = self.dtype.map_or(!is_named_sequence, |dtype| dtype.contains("float"));
        match self.as_image() {
            Some(_) => 1..self.shape.len(),
            None if !is_float => 0..self.shape.len(),
            None => 0..0,
        }
    }

    pub fn sides(&self) -> Vec<usize> {
        self.shape[self.side_axes()].iter().map(|&side| side as usize).collect()
    }

    pub fn resized(&self, resize: impl Fn(usize) -> usize) -> Self {
        let mut resized = self.clone();
        resized.shape[self.side_axes()].iter_mut().for_each(|side| *side = resize(*side as usize) as u32);
        resized
    }

    /// Puts `value` in place of `{key}`, and returns whether there was one.
    pub(super) fn fill(&mut self, key: &str, value: &str) -> Result<bool, String> {
        let filled: Vec<_> = self.placeholders.extract_if(.., |(_, name)| name == key).collect();
        for (axis, _) in &filled {
            let problem = || format!("--input: {{{key}}} is a length, and cannot be {value}");
            self.shape[*axis] = value.parse().ok().filter(|&length| length > 0).ok_or_else(problem)?;
        }
        Ok(!filled.is_empty())
    }

    pub(super) fn check_filled(&self) -> Result<(), String> {
        let Some((_, name)) = self.placeholders.first() else { return Ok(()) };
        Err(format!("--input: nothing fills {{{name}}}; add --maximize {name}=LOW..HIGH or --vary {name}=A,B"))
    }

    /// Refuses a list of inputs that gives one name twice.
    pub fn check_names(inputs: &[Self]) -> Result<(), String> {
        let names: Vec<_> = inputs.iter().filter_map(|input| input.name.as_ref()).collect();
        match names.iter().enumerate().find(|&(index, name)| names[..index].contains(name)) {
            Some((_, name)) => Err(format!("--input names {name} twice; give each input once")),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name.as_ref().map(|name| format!("{name}=")).unwrap_or_default();
        let lengths: Vec<_> = self.shape.iter().map(ToString::to_string).collect();
        let shape = if lengths.is_empty() { "scalar".into() } else { lengths.join("x") };
        let dtype = self.dtype.map(|dtype| format!(":{dtype}")).unwrap_or_default();
        write!(formatter, "{name}{shape}{dtype}")
    }
}

impl FromStr for Input {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || "write [NAME=]SHAPE[:DTYPE] for one sample, as in 1x96x96x96 or input_ids=1024:int64";
        let (name, rest) = text.split_once('=').map_or((None, text), |(name, rest)| (Some(name.trim()), rest));
        if name.is_some_and(str::is_empty) {
            return Err(malformed().into());
        }
        let (shape, dtype) = rest.split_once(':').map_or((rest, None), |(shape, dtype)| (shape, Some(dtype)));
        let length = |text: &str| text.trim().parse().ok().filter(|&length| length > 0).ok_or_else(malformed);
        let (mut lengths, mut placeholders) = (Vec::new(), Vec::new());
        for (axis, text) in axes(shape).into_iter().enumerate() {
            let placeholder = text.trim().strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
            placeholders.extend(placeholder.map(|name| (axis, name.to_owned())));
            lengths.push(if placeholder.is_some() { 1 } else { length(text)? });
        }
        Ok(Self {
            name: name.map(Into::into),
            shape: lengths,
            dtype: dtype.map(parse_dtype).transpose()?,
            placeholders,
        })
    }
}

/// The text of each length. An `x` inside braces belongs to a name, as in `{max_length}`.
fn axes(shape: &str) -> Vec<&str> {
    let mut is_in_braces = false;
    let is_separator = |letter| {
        is_in_braces = letter == '{' || (is_in_braces && letter != '}');
        !is_in_braces && ['x', 'X', '×', ','].contains(&letter)
    };
    if shape.trim() == "scalar" { Vec::new() } else { shape.split(is_separator).collect() }
}

fn parse_dtype(text: &str) -> Result<&'static str, String> {
    let name = text.trim().trim_start_matches("torch.").to_ascii_lowercase();
    let found = DTYPES.iter().find(|spellings| spellings.contains(&name.as_str()));
    let known = || DTYPES.map(|spellings| spellings[0]).join(", ");
    found.map(|spellings| spellings[0]).ok_or_else(|| format!("the type must be one of {}", known()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_input_has_a_shape_and_may_have_a_name_and_a_type() {
        let parsed = |text: &str| json!(text.parse::<Input>().unwrap());
        assert_eq!(parsed("1x96x96x96"), json!({"name": null, "shape": [1, 96, 96, 96], "dtype": null}));
        assert_eq!(parsed("input_ids=1024:long"), json!({"name": "input_ids", "shape": [1024], "dtype": "int64"}));
        assert_eq!(parsed("t=scalar:torch.float16"), json!({"name": "t", "shape": [], "dtype": "float16"}));
    }

    #[test]
    fn a_placeholder_takes_a_length() {
        let mut input: Input = "1x{box}x{box}x64".parse().unwrap();
        assert!(input.check_filled().unwrap_err().contains("--maximize box="));
        assert!(input.clone().fill("box", "0.5").is_err());
        assert_eq!([input.fill("crop", "8"), input.fill("box", "96")], [Ok(false), Ok(true)]);
        assert_eq!(Ok(input), "1x96x96x64".parse());
    }

    #[test]
    fn only_sides_and_sequences_get_smaller() {
        let inputs = ["4x96x224x30", "input_ids=1024:int64", "77x768", "step=scalar:int64"];
        let smaller = inputs.map(|text| text.parse::<Input>().unwrap().resized(|side| side / 2).to_string());
        assert_eq!(smaller, ["4x48x112x15", "input_ids=512:int64", "77x768", "step=scalar:int64"]);
    }

    #[test]
    fn a_malformed_input_is_refused() {
        for text in ["", "3x", "0x8", "-1x8", "=8", "8:", "8:text", "3x1.5", "99999999999", "a=b=8"] {
            assert!(text.parse::<Input>().is_err(), "{text}");
        }
    }
}
