//! The parser's events to a tree, with anchors and merge keys expanded within the limits.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::error::{ConfigError, Result, excerpt};
use super::limits;
use super::origin::Origin;
use super::tree::{Map, Node};

/// `!include FILE` becomes a map with this one key, which [`super::includes`] follows.
pub(super) const INCLUDE: &str = "!include";

const SLASH_COMMENT: &str = "comments start with #, not with // or /*";

/// The one document of `text`, or null if it has none. Takes the tree's expanded size off `values_left`.
pub(super) fn parse(text: &str, file: &Origin, values_left: &mut usize) -> Result<Node> {
    let parser = Parser::new_from_str(text);
    let mut builder = Builder { parser, text, file, anchors: HashMap::new(), values_left, deepest: 0 };
    let mut document = Node::null(file);
    loop {
        match builder.next()? {
            (Event::StreamEnd, _) => return Ok(document),
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, origin) => {
                let node = builder.node(event, &origin, 0)?;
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

struct Anchor {
    node: Node,
    values: usize,
    height: usize,
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    file: &'a Origin,
    anchors: HashMap<usize, Anchor>,
    values_left: &'a mut usize,
    /// The greatest depth reached inside the node being built.
    deepest: usize,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Origin)> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, self.file.at_line(span.start.line()))),
            Some(Err(error)) => Err(self.syntax_error(&error)),
            None => Ok((Event::StreamEnd, self.file.clone())),
        }
    }

    fn syntax_error(&self, error: &ScanError) -> ConfigError {
        let number = error.marker().line();
        let line = self.text.lines().nth(number.saturating_sub(1)).unwrap_or_default();
        let problem = if line.trim_start_matches(' ').starts_with('\t') {
            format!("not valid YAML: {}; this line is indented with a tab, so use spaces", error.info())
        } else if error.info().contains("recursion limit") {
            format!("is nested more than {} levels deep", limits::NESTING)
        } else if line.starts_with("```") {
            "not valid YAML: remove the Markdown fence around the config".into()
        } else if self.text.lines().take(number).any(|line| is_slash_comment(line.trim_start())) {
            format!("not valid YAML: {}; {SLASH_COMMENT}", error.info())
        } else if line.contains("${") && line.contains(['[', ',']) {
            format!("not valid YAML: {}; inside brackets, put each ${{...}} in quotes", error.info())
        } else {
            format!("not valid YAML: {}", error.info())
        };
        ConfigError::at(self.file.at_line(number), problem)
    }

    fn spend(&mut self, values: usize, depth: usize, origin: &Origin) -> Result<()> {
        if depth > limits::NESTING {
            return Err(ConfigError::at(origin, format!("nested more than {} levels deep", limits::NESTING)));
        }
        self.deepest = self.deepest.max(depth);
        *self.values_left = self.values_left.checked_sub(values).ok_or_else(|| {
            ConfigError::at(origin, format!("more than {} values once aliases are expanded", limits::VALUES))
        })?;
        Ok(())
    }

    fn node(&mut self, event: Event<'a>, origin: &Origin, depth: usize) -> Result<Node> {
        let values_before = *self.values_left;
        let deepest_outside = std::mem::take(&mut self.deepest);
        self.spend(1, depth, origin)?;
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                // A long text counts as many values, or aliases of it would be as good as free.
                self.spend(text.len() / 64, depth, origin)?;
                (scalar(&text, style, tag.as_deref(), origin), anchor)
            }
            Event::SequenceStart(anchor, _) => (Node::list(self.list(depth + 1)?, origin), anchor),
            Event::MappingStart(anchor, tag) => {
                let mut entries = self.map(depth + 1)?;
                if let Some(class) = tag.as_deref().and_then(class_name) {
                    entries.entry("_target_".into()).or_insert(Node::text(class, origin));
                }
                (Node::map(entries, origin), anchor)
            }
            Event::Alias(id) => {
                let Some(Anchor { node, values, height }) = self.anchors.get(&id) else {
                    return Err(ConfigError::at(origin, "this alias stands inside the anchor that it names"));
                };
                let node = node.clone();
                self.spend(*values, depth + height, origin)?;
                (node, 0)
            }
            _ => return Err(ConfigError::at(origin, "not valid YAML: a value is missing")),
        };
        if anchor != 0 {
            let (values, height) = (values_before - *self.values_left, self.deepest - depth);
            self.anchors.insert(anchor, Anchor { node: node.clone(), values, height });
        }
        self.deepest = self.deepest.max(deepest_outside);
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Node>> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(items),
                (event, origin) => items.push(self.node(event, &origin, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Map> {
        let mut entries = Map::new();
        let mut merges = Vec::new();
        loop {
            let (key, origin) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (event, origin) => (self.node(event, &origin, depth)?, origin),
            };
            let (event, value_origin) = self.next()?;
            let value = Node { origin: origin.clone(), ..self.node(event, &value_origin, depth)? };
            match key.as_text() {
                Some("<<") => merges.push(value),
                Some(name) if name.len() > limits::TEXT => {
                    return Err(ConfigError::at(origin, format!("a key is longer than {} bytes", limits::TEXT)));
                }
                // Inside braces, such a comment would become part of the key after it, and hide that key.
                Some(name) if is_slash_comment(name) && name.ends_with('"') => {
                    return Err(ConfigError::at(origin, SLASH_COMMENT));
                }
                Some(name) => {
                    if let Some(first) = entries.insert(name.into(), value) {
                        let problem = format!("{} was already given at {}; remove one", excerpt(name), first.origin);
                        return Err(ConfigError::at(origin, problem));
                    }
                }
                // No setting has null or a collection for its key.
                None => {}
            }
        }
        // As in PyYAML, a later `<<` beats an earlier one, and within one `<<` the first map wins.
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
        Ok(entries)
    }
}

fn is_slash_comment(text: &str) -> bool {
    text.starts_with("//") || text.starts_with("/*")
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>, origin: &Origin) -> Node {
    if tag.is_some_and(|tag| ["include", "inc"].contains(&tag.suffix.as_str())) {
        Node::text(text, origin).nested_under(&[INCLUDE])
    } else if let Some(class) = tag.and_then(class_name) {
        Node::text(class, origin)
    } else if style == ScalarStyle::Plain && ["", "~", "null", "Null", "NULL"].contains(&text) {
        Node::null(origin)
    } else {
        Node::text(text, origin)
    }
}

/// The class of a tag such as `!!python/name:torch.optim.Adam`. Nothing is ever constructed from it.
fn class_name(tag: &Tag) -> Option<&str> {
    ["python/name:", "name:", "new:"].iter().find_map(|prefix| tag.suffix.strip_prefix(prefix))
}
