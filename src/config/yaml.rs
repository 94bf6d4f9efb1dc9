//! Parses YAML, from a file or from `--set`, into a tree. Anchors and merge keys are expanded within the limits.

use std::collections::HashMap;

use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::error::{ConfigError, Result, excerpt};
use super::limits;
use super::origin::Origin;
use super::tree::{Map, Node};

/// `!include FILE` becomes a map with this one key, which [`super::includes`] follows.
pub(super) const INCLUDE: &str = "!include";

/// How the message for a syntax error starts.
pub(super) const NOT_VALID: &str = "not valid YAML: ";

/// A text counts as one more value for each so many bytes. Otherwise, aliases of a long text would escape the limit.
const BYTES_PER_VALUE: usize = 64;

const SLASH_COMMENT_ADVICE: &str = "comments start with #, not with // or /*";

/// Parses text that shares the limit on values with no other.
pub(super) fn parse_standalone(text: &str, origin: &Origin) -> Result<Node> {
    let mut values_left = limits::VALUES;
    parse(text, origin, &mut values_left)
}

/// The one document of `text`, or null if it has none. Subtracts the tree's expanded size from `values_left`.
pub(super) fn parse(text: &str, file: &Origin, values_left: &mut usize) -> Result<Node> {
    let parser = Parser::new_from_str(text);
    let mut builder = TreeBuilder { parser, text, file, anchors: HashMap::new(), values_left, max_depth: 0 };
    let mut document = Node::null(file);
    loop {
        match builder.next_event()? {
            (Event::StreamEnd { .. }, _) => return Ok(document),
            (Event::StreamStart { .. } | Event::DocumentStart { .. } | Event::DocumentEnd { .. }, _) => {}
            (event, origin) => {
                let node = builder.build_node(event, &origin, 0)?;
                if document.is_null() {
                    document = node;
                } else if !node.is_null() {
                    let problem = "a second YAML document starts here; a config is one document, so remove the `---`";
                    return Err(ConfigError::at(origin, problem));
                }
            }
        }
    }
}

/// A node marked with `&name`, and what each alias of it counts against the limits.
struct Anchor {
    node: Node,
    /// How many values the node holds.
    values: usize,
    /// How many levels of nesting the node holds.
    height: usize,
}

struct TreeBuilder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    file: &'a Origin,
    anchors: HashMap<usize, Anchor>,
    values_left: &'a mut usize,
    /// The greatest depth reached inside the node being built.
    max_depth: usize,
}

impl<'a> TreeBuilder<'a> {
    fn next_event(&mut self) -> Result<(Event<'a>, Origin)> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, self.file.at_line(span.start.line()))),
            Some(Err(error)) => Err(self.syntax_error(&error)),
            None => Err(ConfigError::at(self.file, format!("{NOT_VALID}it ends too soon"))),
        }
    }

    /// Adds advice for the usual causes.
    fn syntax_error(&self, error: &ScanError) -> ConfigError {
        let line_number = error.marker().line();
        let line = self.text.lines().nth(line_number.saturating_sub(1)).unwrap_or_default();
        let problem = if line.trim_start_matches(' ').starts_with('\t') {
            format!("{NOT_VALID}{}; this line is indented with a tab, so use spaces", error.info())
        } else if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
            format!("is nested more than {} levels deep", limits::NESTING)
        } else if line.starts_with("```") {
            format!("{NOT_VALID}remove the Markdown fence around the config")
        } else if self.text.lines().take(line_number).any(|line| is_slash_comment(line.trim_start())) {
            format!("{NOT_VALID}{}; {SLASH_COMMENT_ADVICE}", error.info())
        } else if line.contains("${") && line.contains(['[', ',']) {
            format!("{NOT_VALID}{}; inside brackets, put each ${{...}} in quotes", error.info())
        } else {
            format!("{NOT_VALID}{}", error.info())
        };
        ConfigError::at(self.file.at_line(line_number), problem)
    }

    fn count_against_limits(&mut self, values: usize, depth: usize, origin: &Origin) -> Result<()> {
        if depth > limits::NESTING {
            return Err(ConfigError::at(origin, format!("nested more than {} levels deep", limits::NESTING)));
        }
        self.max_depth = self.max_depth.max(depth);
        *self.values_left = self.values_left.checked_sub(values).ok_or_else(|| {
            ConfigError::at(origin, format!("more than {} values once aliases are expanded", limits::VALUES))
        })?;
        Ok(())
    }

    fn build_node(&mut self, event: Event<'a>, origin: &Origin, depth: usize) -> Result<Node> {
        let values_before = *self.values_left;
        let max_depth_outside = std::mem::take(&mut self.max_depth);
        self.count_against_limits(1, depth, origin)?;
        let (node, anchor) = match event {
            Event::Scalar { value: text, style, anchor_id: anchor, tag, .. } => {
                self.count_against_limits(text.len() / BYTES_PER_VALUE, depth, origin)?;
                (scalar(&text, style, tag.as_deref(), origin), anchor)
            }
            Event::SequenceStart { anchor_id: anchor, .. } => (Node::list(self.build_list(depth + 1)?, origin), anchor),
            Event::MappingStart { anchor_id: anchor, tag, .. } => {
                let mut entries = self.build_map(depth + 1)?;
                if let Some(class) = tag.as_deref().and_then(class_in_tag) {
                    entries.entry("_target_".into()).or_insert(Node::text(class, origin));
                }
                (Node::map(entries, origin), anchor)
            }
            Event::Alias { anchor_id: id, .. } => {
                let Some(Anchor { node, values, height }) = self.anchors.get(&id) else {
                    return Err(ConfigError::at(origin, "this alias stands inside the anchor that it names"));
                };
                let node = node.clone();
                self.count_against_limits(*values, depth + height, origin)?;
                (node, 0)
            }
            _ => return Err(ConfigError::at(origin, format!("{NOT_VALID}a value is missing"))),
        };
        // The parser numbers anchors from 1, and gives 0 to a node that has none.
        if anchor != 0 {
            let values = values_before - *self.values_left;
            let height = self.max_depth - depth;
            self.anchors.insert(anchor, Anchor { node: node.clone(), values, height });
        }
        self.max_depth = self.max_depth.max(max_depth_outside);
        Ok(node)
    }

    fn build_list(&mut self, depth: usize) -> Result<Vec<Node>> {
        let mut items = Vec::new();
        loop {
            match self.next_event()? {
                (Event::SequenceEnd { .. }, _) => return Ok(items),
                (event, origin) => items.push(self.build_node(event, &origin, depth)?),
            }
        }
    }

    fn build_map(&mut self, depth: usize) -> Result<Map> {
        let mut entries = Map::new();
        let mut merges = Vec::new();
        loop {
            let (key, origin) = match self.next_event()? {
                (Event::MappingEnd { .. }, _) => break,
                (event, origin) => (self.build_node(event, &origin, depth)?, origin),
            };
            let (event, value_origin) = self.next_event()?;
            let mut value = self.build_node(event, &value_origin, depth)?;
            // Messages point to the line of the key, where the value may start on a later one.
            value.origin = origin.clone();
            match key.as_text() {
                Some("<<") => merges.push(value),
                Some(name) if name.len() > limits::TEXT_BYTES => {
                    return Err(ConfigError::at(origin, format!("a key is longer than {} bytes", limits::TEXT_BYTES)));
                }
                // Inside braces, such a comment would become part of the key after it, and hide that key.
                Some(name) if is_slash_comment(name) && name.ends_with('"') => {
                    return Err(ConfigError::at(origin, SLASH_COMMENT_ADVICE));
                }
                Some(name) => match entries.get(name) {
                    // PyYAML takes the last value of a repeated key, which is doubtful only if the values differ.
                    Some(first) if *first != value => {
                        let problem = format!("{} was already given at {}; remove one", excerpt(name), first.origin);
                        return Err(ConfigError::at(origin, problem));
                    }
                    _ => drop(entries.insert(name.into(), value)),
                },
                // No setting has null or a collection for its key.
                None => {}
            }
        }
        apply_merge_keys(&mut entries, &merges)?;
        Ok(entries)
    }
}

/// Adds to `entries` what they lack from the values of their `<<` keys.
///
/// As in PyYAML, a later `<<` overrides an earlier one, and within one `<<` the first map wins.
fn apply_merge_keys(entries: &mut Map, merges: &[Node]) -> Result<()> {
    for merge in merges.iter().rev() {
        for source in merge.items() {
            let Some(source) = source.as_map() else {
                return Err(ConfigError::at(&merge.origin, format!("<< merges sections, not {source}")));
            };
            for (name, node) in source {
                entries.entry(name.clone()).or_insert_with(|| node.clone());
            }
        }
    }
    Ok(())
}

fn is_slash_comment(text: &str) -> bool {
    text.starts_with("//") || text.starts_with("/*")
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>, origin: &Origin) -> Node {
    if tag.is_some_and(|tag| ["include", "inc"].contains(&tag.suffix())) {
        Node::text(text, origin).nested_under(&[INCLUDE])
    } else if let Some(class) = tag.and_then(class_in_tag) {
        Node::text(class, origin)
    } else if matches!(style, ScalarStyle::Plain { .. }) && ["", "~", "null", "Null", "NULL"].contains(&text) {
        Node::null(origin)
    } else {
        let is_quoted = tag.map_or(!matches!(style, ScalarStyle::Plain { .. }), |tag| tag.suffix() == "str");
        Node { is_quoted, ..Node::text(text, origin) }
    }
}

/// The class of a tag such as `!!python/name:torch.optim.Adam`. Nothing is ever constructed from it.
fn class_in_tag(tag: &Tag) -> Option<&str> {
    ["python/name:", "name:", "new:"].iter().find_map(|prefix| tag.suffix().strip_prefix(prefix))
}
