//! Typed values in their usual spellings. Each error is worded to follow the key's name.

use std::ops::RangeInclusive;

use super::aliases::normal;
use super::error::excerpt;
use super::limits;
use super::tree::Node;

type Parsed<T> = Result<T, String>;

/// A scalar without the spaces and stray quotes around it.
fn bare(node: &Node) -> Option<&str> {
    node.as_text().map(|text| text.trim().trim_matches(['"', '\'', '“', '”', '‘', '’']).trim())
}

/// A scalar in lower case, or nothing for any other node.
pub(super) fn word(node: &Node) -> String {
    bare(node).unwrap_or_default().to_lowercase()
}

/// A word whose choices the model checks.
pub(super) fn name(node: &Node) -> Parsed<String> {
    text(node).map(|_| excerpt(&word(node)))
}

/// A scalar as it was written.
pub(super) fn text(node: &Node) -> Parsed<String> {
    bare(node).filter(|_| !is_unset(node)).map(Into::into).ok_or_else(|| format!("must be a name, not {node}"))
}

/// The last part of a class path, by its letters and digits: `torch.optim.AdamW` is `adamw`.
pub(super) fn class(node: &Node) -> String {
    normal(word(node).rsplit('.').next().unwrap_or_default())
}

/// Null, also as Python prints it or as an environment variable holds it.
pub(super) fn is_unset(node: &Node) -> bool {
    node.is_null() || node.as_text().is_some() && ["", "~", "null", "none"].contains(&word(node).as_str())
}

pub(super) fn is_off(node: &Node) -> bool {
    is_unset(node) || boolean(node) == Ok(false) || node.as_list().is_some_and(<[Node]>::is_empty)
}

pub(super) fn boolean(node: &Node) -> Parsed<bool> {
    match word(node).as_str() {
        "true" | "yes" | "y" | "on" | "1" | "enabled" => Ok(true),
        "false" | "no" | "n" | "off" | "0" | "disabled" => Ok(false),
        _ => Err(format!("must be true or false, not {node}")),
    }
}

/// A boolean, or the decay of a moving average, where 0 is off.
pub(super) fn switch_or_decay(node: &Node) -> Parsed<bool> {
    boolean(node).or_else(|problem| fraction(node).map(|decay| decay > 0.0).map_err(|_| problem))
}

pub(super) fn number(node: &Node) -> Parsed<f64> {
    let value = word(node).replace('_', "").parse::<f64>().ok().filter(|value| value.is_finite());
    value.ok_or_else(|| format!("must be a number such as 0.5 or 1e-4, not {node}"))
}

pub(super) fn non_negative(node: &Node) -> Parsed<f64> {
    Some(number(node)?).filter(|value| *value >= 0.0).ok_or_else(|| format!("must be 0 or more, not {node}"))
}

pub(super) fn fraction(node: &Node) -> Parsed<f64> {
    let value = Some(number(node)?).filter(|value| (0.0..1.0).contains(value));
    value.ok_or_else(|| format!("must be at least 0 and below 1, not {node}"))
}

pub(super) fn whole(node: &Node, range: &RangeInclusive<usize>) -> Parsed<usize> {
    let (least, most) = (*range.start(), *range.end());
    let refusal = || format!("must be a whole number from {least} to {most}, not {node}");
    let value = number(node).map_err(|_| refusal())?;
    let text = word(node);
    if let [b'0', b'0'..=b'9', ..] = text.as_bytes() {
        return Err(format!("is {node}, which some YAML readers take for octal; write it without the leading zero"));
    }
    // `1.000` is one to YAML and a thousand to much of the world.
    if value.fract() != 0.0 || value < least as f64 || value > most as f64 || text.ends_with(".000") {
        return Err(refusal());
    }
    Ok(value as usize)
}

/// The items of a YAML list, or of text such as `(1, 2)`, `1,2` or `1 2`.
pub(super) fn list(node: &Node) -> Parsed<Vec<Node>> {
    if let Some(items) = node.as_list() {
        return Ok(items.to_vec());
    }
    let text = bare(node).filter(|text| !text.is_empty());
    let text = text.ok_or_else(|| format!("must be a list in brackets, not {node}"))?;
    let inside =
        [('(', ')'), ('[', ']')].iter().find_map(|&(open, close)| text.strip_prefix(open)?.strip_suffix(close));
    let items = inside.unwrap_or(text).split([',', ' ']).filter(|item| !item.is_empty());
    Ok(items.map(|item| Node::text(item, &node.origin)).collect())
}

/// One whole number for each stage.
pub(super) fn stages(node: &Node, range: &RangeInclusive<usize>) -> Parsed<Vec<usize>> {
    let items = list(node)?;
    if items.len() > limits::STAGES {
        return Err(format!("has {} entries; a model has at most {} stages", items.len(), limits::STAGES));
    }
    items.iter().map(|item| whole(item, range).map_err(|problem| format!("has an entry that {problem}"))).collect()
}

/// `[H, W]`, `HxW`, `{height: H, width: W}`, or one side of a square.
pub(super) fn image_size(node: &Node) -> Parsed<[usize; 2]> {
    let refusal = || format!("must be [HEIGHT, WIDTH] or the side of a square, not {node}");
    let sides = match (node.as_map(), bare(node)) {
        (Some(entries), _) => {
            let side = |names: [&str; 2]| entries.iter().find(|(name, _)| names.contains(&normal(name).as_str()));
            let (height, width) = side(["height", "h"]).zip(side(["width", "w"])).ok_or_else(refusal)?;
            vec![height.1.clone(), width.1.clone()]
        }
        (_, Some(text)) if matches!(text.as_bytes(), [_, b',' | b' ', _, _, _]) => {
            return Err(format!("is {node}, which may be one number or two; write [HEIGHT, WIDTH]"));
        }
        (_, Some(text)) => list(&Node::text(&text.replace(['x', 'X', '×', '*'], ","), &node.origin))?,
        _ => list(node)?,
    };
    let side = |side| whole(side, &(1..=limits::IMAGE_SIDE)).map_err(|problem| format!("has a side that {problem}"));
    match sides.as_slice() {
        [square] if !word(node).ends_with(['x', '×', '*']) => Ok([side(square)?; 2]),
        [height, width] => Ok([side(height)?, side(width)?]),
        _ => Err(refusal()),
    }
}

/// The value whose name is `name`. Each choice lists its own name first, then other spellings.
pub(super) fn choice<T: Copy>(name: &str, node: &Node, choices: &[(T, &[&str])]) -> Parsed<T> {
    let chosen = choices.iter().find(|(_, names)| names.iter().any(|known| normal(known) == name));
    chosen.map(|(value, _)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(_, names)| names[0]).collect();
        format!("is {node}; sweep has {}", names.join(", "))
    })
}
