//! Finds where in a Python file the value of a constant, an attribute or an entry of a dictionary is written.

use std::ops::Range;

use tree_sitter::{Node, Parser};

use crate::config::limits;

/// A value, with the dotted path of the classes, functions and dictionaries around it.
struct Definition {
    path: String,
    range: Range<usize>,
    /// Whether it reads a variable, as `batch = batch * gpus` does.
    is_derived: bool,
    is_text: bool,
}

/// `text` with `value` wherever `key` is defined. A definition that derives it from others stays, unless all do.
pub(super) fn edited(text: &[u8], key: &str, value: &str) -> Result<Vec<u8>, String> {
    let (all, had_error) = definitions(text);
    let mut own: Vec<_> = all.iter().filter(|it| it.path == key).collect();
    if own.is_empty() {
        let last_name = |path: &str| path.rsplit('.').next().map(str::to_owned);
        let distance = |it: &&Definition| (last_name(&it.path) != last_name(key), strsim::osa_distance(&it.path, key));
        let nearest = all.iter().min_by_key(distance).map(|it| format!("; the nearest is {}", it.path));
        return Err(format!("assigns nothing to {key}{}", nearest.unwrap_or_default()));
    }
    if own.iter().any(|it| !it.is_derived) {
        own.retain(|it| !it.is_derived);
    }
    let is_quoted = value.starts_with(['"', '\'']);
    let mut edited = text.to_vec();
    for definition in own.iter().rev() {
        // A JSON string is a Python string too.
        let is_word = definition.is_text && !is_quoted && value.parse::<f64>().is_err() && value != "None";
        let written = if is_word { serde_json::Value::from(value).to_string() } else { value.into() };
        let start = definition.range.start;
        edited.splice(definition.range.clone(), written.bytes());
        let (after, has_error) = definitions(&edited);
        if (has_error && !had_error) || !after.iter().any(|it| it.range == (start..start + written.len())) {
            return Err(format!("{value} cannot stand as the value of {key}; put text in quotes"));
        }
    }
    Ok(edited)
}

/// In the order of the text. Also returns whether the text has a syntax error.
fn definitions(text: &[u8]) -> (Vec<Definition>, bool) {
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_python::LANGUAGE.into()).expect("the grammar suits this tree-sitter");
    let tree = parser.parse(text, None).expect("the parser has a language");
    let mut walk = Walk { text, found: Vec::new() };
    walk.visit(tree.root_node(), &[], 0);
    (walk.found, tree.root_node().has_error())
}

struct Walk<'a> {
    text: &'a [u8],
    found: Vec<Definition>,
}

impl Walk<'_> {
    fn visit(&mut self, node: Node, path: &[String], depth: usize) {
        let field = |name: &str| node.child_by_field_name(name);
        let name = ["left", "name", "key"].into_iter().find_map(field);
        let name =
            name.map(|it| String::from_utf8_lossy(&self.text[it.byte_range()]).trim_matches(['"', '\'']).to_owned());
        let mut value = field("right").or(field("value"));
        // In `a = b = 8`, both names stand for the 8.
        while let Some(inner) = value.filter(|it| it.kind() == "assignment") {
            value = inner.child_by_field_name("right");
        }
        let own_path = match (node.kind(), name, value) {
            ("class_definition" | "function_definition", Some(name), _) => Some([path, &[name]].concat()),
            (
                "assignment" | "keyword_argument" | "pair" | "default_parameter" | "typed_default_parameter",
                Some(name),
                Some(value),
            ) => {
                let own_path = match (name.strip_prefix("self."), path.split_last()) {
                    // The argument of a call that stands alone is no constant.
                    (_, None) if matches!(node.kind(), "keyword_argument" | "pair") => return,
                    // A method's `self.size` is its class's attribute.
                    (Some(attribute), Some((_, class))) => [class, &[attribute.into()]].concat(),
                    _ => [path, &[name]].concat(),
                };
                let (range, is_text) = (value.byte_range(), value.kind() == "string");
                self.found.push(Definition {
                    path: own_path.join("."),
                    range,
                    is_derived: has_name(value, depth),
                    is_text,
                });
                Some(own_path).filter(|_| field("right").is_none_or(|it| it.kind() != "assignment"))
            }
            _ => None,
        };
        for child in node.named_children(&mut node.walk()).filter(|_| depth < limits::NESTING) {
            self.visit(child, own_path.as_deref().unwrap_or(path), depth + 1);
        }
    }
}

fn has_name(node: Node, depth: usize) -> bool {
    node.kind() == "identifier"
        || (depth < limits::NESTING && node.named_children(&mut node.walk()).any(|child| has_name(child, depth + 1)))
}
