//! Parses typed values in their usual spellings. Each error is worded to follow the key's name.

use std::ops::RangeInclusive;

use super::error::{Result, excerpt};
use super::limits;
use super::names::{self, normalize};
use super::tree::{Map, Node};

/// A scalar without the spaces and stray quotes around it.
fn trimmed_text(node: &Node) -> Option<&str> {
    node.as_text().map(|text| text.trim().trim_matches(['"', '\'', '“', '”', '‘', '’']).trim())
}

/// A scalar in lower case, or an empty string for any other node.
pub(super) fn word(node: &Node) -> String {
    let word = trimmed_text(node).unwrap_or_default().to_lowercase();
    prefixed_integer(&word).map_or(word, |integer| integer.to_string())
}

/// An integer that is written in hexadecimal, octal or binary, such as `0x10`, `0o20` or `-0b10000`.
fn prefixed_integer(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (prefix, digits) = unsigned.split_at_checked(2)?;
    let radix = match prefix {
        "0x" => 16,
        "0o" => 8,
        "0b" => 2,
        _ => return None,
    };
    if digits.starts_with('+') {
        return None;
    }
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok()?);
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// A [`word`] that is fit to be repeated in a message, since it is the model that checks it.
pub(super) fn name(node: &Node) -> Result<String, String> {
    text(node)?;
    Ok(excerpt(&word(node)))
}

/// A scalar in the case in which it was written.
pub(super) fn text(node: &Node) -> Result<String, String> {
    match trimmed_text(node) {
        Some(text) if !is_unset(node) => Ok(text.into()),
        _ => Err(format!("must be a name, not {node}")),
    }
}

/// The [`names::class_name`] of a scalar.
pub(super) fn class_name(node: &Node) -> String {
    names::class_name(&word(node))
}

/// Whether the value is null, also as Python prints it or as an environment variable holds it.
pub(super) fn is_unset(node: &Node) -> bool {
    node.is_null() || (node.as_text().is_some() && ["", "~", "null", "none"].contains(&word(node).as_str()))
}

/// Whether the value is null, false or an empty list.
pub(super) fn is_off(node: &Node) -> bool {
    is_unset(node) || boolean(node) == Ok(false) || node.as_list().is_some_and(<[Node]>::is_empty)
}

pub(super) fn boolean(node: &Node) -> Result<bool, String> {
    match word(node).as_str() {
        "true" | "yes" | "y" | "on" | "1" | "+1" | "enabled" => Ok(true),
        "false" | "no" | "n" | "off" | "0" | "+0" | "-0" | "disabled" => Ok(false),
        _ => Err(format!("must be true or false, not {node}")),
    }
}

/// A boolean, or the decay of a moving average, where 0 is off.
pub(super) fn boolean_or_decay(node: &Node) -> Result<bool, String> {
    match fraction(node) {
        Ok(decay) => Ok(decay > 0.0),
        Err(_) => boolean(node),
    }
}

pub(super) fn number(node: &Node) -> Result<f64, String> {
    match word(node).replace('_', "").parse::<f64>() {
        Ok(value) if value.is_finite() => Ok(value),
        _ => Err(format!("must be a number such as 0.5 or 1e-4, not {node}")),
    }
}

pub(super) fn non_negative(node: &Node) -> Result<f64, String> {
    let value = number(node)?;
    if value >= 0.0 { Ok(value) } else { Err(format!("must be 0 or more, not {node}")) }
}

pub(super) fn fraction(node: &Node) -> Result<f64, String> {
    let value = number(node)?;
    if (0.0..1.0).contains(&value) { Ok(value) } else { Err(format!("must be at least 0 and below 1, not {node}")) }
}

pub(super) fn whole_number(node: &Node, range: RangeInclusive<usize>) -> Result<usize, String> {
    let (min, max) = range.into_inner();
    let refusal = || format!("must be a whole number from {min} to {max}, not {node}");
    let value = number(node).map_err(|_| refusal())?;
    let text = word(node);

    // Files are also read by the user's trainer, so a spelling that is doubtful there is refused. On the command
    // line, a number that is written as a float, such as `8.000` or `08.0`, is taken at its value.
    let is_float_in_flag = node.origin.is_command_line() && text.contains(['.', 'e']);
    let has_leading_zero = matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]);
    if has_leading_zero && !is_float_in_flag {
        return Err(format!("is {node}, which some YAML readers take for octal; write it without the leading zero"));
    }
    // `1.000` is one to YAML, but a thousand in many countries.
    if text.ends_with(".000") && !is_float_in_flag {
        return Err(refusal());
    }
    if value.fract() != 0.0 || value < min as f64 || value > max as f64 {
        return Err(refusal());
    }
    Ok(value as usize)
}

/// The items of a YAML list, or of text such as `(1, 2)`, `1,2` or `1 2`.
pub(super) fn list(node: &Node) -> Result<Vec<Node>, String> {
    if let Some(items) = node.as_list() {
        return Ok(items.to_vec());
    }
    let Some(text) = trimmed_text(node).filter(|text| !text.is_empty()) else {
        return Err(format!("must be a list in brackets, not {node}"));
    };
    let between = |open: char, close: char| text.strip_prefix(open)?.strip_suffix(close);
    let without_brackets = between('(', ')').or(between('[', ']')).unwrap_or(text);
    let items = without_brackets.split([',', ' ']).filter(|item| !item.is_empty());
    Ok(items.map(|item| Node::text(item, &node.origin)).collect())
}

/// The items of a [`list`], or of a size that is written as `96x96x96`.
pub(super) fn sides(node: &Node) -> Result<Vec<Node>, String> {
    match trimmed_text(node) {
        Some(text) => list(&Node::text(&text.replace(['x', 'X', '×'], ","), &node.origin)),
        None => list(node),
    }
}

/// Parses every item of a list.
pub(super) fn each_entry<T>(items: &[Node], parse: impl Fn(&Node) -> Result<T, String>) -> Result<Vec<T>, String> {
    items.iter().map(|item| parse(item).map_err(|problem| format!("has an entry that {problem}"))).collect()
}

/// `[H, W]`, `HxW`, `{height: H, width: W}`, or one number for a square.
pub(super) fn image_size(node: &Node) -> Result<[usize; 2], String> {
    let refusal = || format!("must be [HEIGHT, WIDTH] or the side of a square, not {node}");
    let dimensions = match (node.as_map(), trimmed_text(node)) {
        (Some(entries), _) => height_and_width(entries).ok_or_else(refusal)?,
        // The `x` of `0x100` does not separate two dimensions, since no image has a height of 0.
        (_, Some(text)) if prefixed_integer(text).is_some() => vec![node.clone()],
        // `1,280` and `1 280` may hold a separator of thousands.
        (_, Some(text)) if matches!(text.as_bytes(), [_, b',' | b' ', _, _, _]) => {
            return Err(format!("is {node}, which may be one number or two; write [HEIGHT, WIDTH]"));
        }
        (_, Some(text)) => sides(&Node::text(&text.replace('*', ","), &node.origin))?,
        _ => list(node)?,
    };
    let parse = |dimension| {
        whole_number(dimension, 1..=limits::IMAGE_DIMENSION).map_err(|problem| format!("has a side that {problem}"))
    };
    let width_is_missing = word(node).ends_with(['x', '×', '*']);
    match dimensions.as_slice() {
        [both] if !width_is_missing => Ok([parse(both)?; 2]),
        [height, width] => Ok([parse(height)?, parse(width)?]),
        _ => Err(refusal()),
    }
}

fn height_and_width(entries: &Map) -> Option<Vec<Node>> {
    let find = |names: [&str; 2]| {
        let (_, node) = entries.iter().find(|(name, _)| names.contains(&normalize(name).as_str()))?;
        Some(node.clone())
    };
    Some(vec![find(["height", "h"])?, find(["width", "w"])?])
}

/// The choice that has the normalized `name`. Each choice lists its own name, which is returned, and then its other
/// spellings.
pub(super) fn choice(name: &str, node: &Node, choices: &[&[&'static str]]) -> Result<&'static str, String> {
    let found = choices.iter().find(|spellings| spellings.iter().any(|spelling| normalize(spelling) == name));
    let own_names = || choices.iter().map(|spellings| spellings[0]).collect::<Vec<_>>().join(", ");
    found.map(|spellings| spellings[0]).ok_or_else(|| format!("is {node}; sweep has {}", own_names()))
}
