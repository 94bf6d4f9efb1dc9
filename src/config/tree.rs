//! A config as written: untyped, with the origin of each value. Clones share their children.

use std::fmt;
use std::rc::Rc;

use indexmap::IndexMap;

use super::error::excerpt;
use super::origin::Origin;

/// Keeps the order of the file.
pub(super) type Map = IndexMap<Rc<str>, Node>;

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub value: Value,
    /// For an entry of a map, where its key is written.
    pub origin: Origin,
    /// Whether a scalar is text to YAML, whatever it looks like. Only the arguments of a user's module depend on it.
    pub is_quoted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Null,
    /// Any scalar. The key that it is read for decides its type, so `"3"` and `3` are the same.
    Text(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<Map>),
}

impl Node {
    pub fn null(origin: &Origin) -> Self {
        Self { value: Value::Null, origin: origin.clone(), is_quoted: false }
    }

    pub fn text(text: &str, origin: &Origin) -> Self {
        Self { value: Value::Text(text.into()), origin: origin.clone(), is_quoted: false }
    }

    pub fn list(items: Vec<Node>, origin: &Origin) -> Self {
        Self { value: Value::List(items.into()), origin: origin.clone(), is_quoted: false }
    }

    pub fn map(entries: Map, origin: &Origin) -> Self {
        Self { value: Value::Map(entries.into()), origin: origin.clone(), is_quoted: false }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    pub fn as_list(&self) -> Option<&[Node]> {
        if let Value::List(items) = &self.value { Some(items) } else { None }
    }

    pub fn as_map(&self) -> Option<&Map> {
        if let Value::Map(entries) = &self.value { Some(entries) } else { None }
    }

    pub fn as_map_mut(&mut self) -> Option<&mut Map> {
        if let Value::Map(entries) = &mut self.value { Some(Rc::make_mut(entries)) } else { None }
    }

    /// Whether this is `???`, OmegaConf's mark of a value that is left to be filled in.
    pub fn is_missing(&self) -> bool {
        self.as_text() == Some("???")
    }

    pub fn is_interpolation(&self) -> bool {
        self.as_text().is_some_and(|text| text.contains("${"))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// The items of a list, nothing for null, and any other value as a list of one.
    pub fn items(&self) -> &[Node] {
        if self.is_null() { &[] } else { self.as_list().unwrap_or(std::slice::from_ref(self)) }
    }

    /// The values of a map, or the items of a list.
    pub fn children(&self) -> impl Iterator<Item = &Node> {
        self.as_map().into_iter().flat_map(Map::values).chain(self.as_list().into_iter().flatten())
    }

    /// The entry of a map, or the item of a list if `name` is an index.
    pub fn child(&self, name: &str) -> Option<&Node> {
        match &self.value {
            Value::Map(entries) => entries.get(name),
            Value::List(items) => items.get(name.parse::<usize>().ok()?),
            Value::Null | Value::Text(_) => None,
        }
    }

    pub fn descendant(&self, path: &[String]) -> Option<&Node> {
        path.iter().try_fold(self, |node, name| node.child(name))
    }

    pub fn descendant_mut(&mut self, path: &[String]) -> Option<&mut Node> {
        path.iter().try_fold(self, |node, name| match &mut node.value {
            Value::Map(entries) => Rc::make_mut(entries).get_mut(name.as_str()),
            Value::List(items) => Rc::make_mut(items).get_mut(name.parse::<usize>().ok()?),
            Value::Null | Value::Text(_) => None,
        })
    }

    pub fn remove(&mut self, path: &[impl AsRef<str>]) -> Option<Node> {
        let entries = self.as_map_mut()?;
        match path {
            [] => None,
            [name] => entries.shift_remove(name.as_ref()),
            [name, rest @ ..] => entries.get_mut(name.as_ref())?.remove(rest),
        }
    }

    /// This node inside one map for each name of `path`.
    pub fn nested_under(self, path: &[impl AsRef<str>]) -> Self {
        let origin = self.origin.clone();
        path.iter().rfold(self, |node, name| Self::map(Map::from([(name.as_ref().into(), node)]), &origin))
    }
}

/// Two nodes are equal if they hold the same, wherever each is written and in whichever order a map has its keys.
impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

/// A short form for messages.
impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.value {
            Value::Null => f.write_str("null"),
            Value::Text(text) if text.trim().is_empty() => f.write_str("empty"),
            Value::Text(text) => f.write_str(&excerpt(text)),
            Value::List(items) => {
                let shown: Vec<_> = items.iter().take(64).map(|item| item.as_text().unwrap_or("...")).collect();
                write!(f, "[{}]", excerpt(&shown.join(", ")))
            }
            Value::Map(_) => f.write_str("a section"),
        }
    }
}

/// A path as the user would give it to `--set`.
pub(super) fn dotted(path: &[String]) -> String {
    excerpt(&path.join("."))
}

pub(super) fn child_path(path: &[String], name: &str) -> Vec<String> {
    path.iter().cloned().chain([name.to_owned()]).collect()
}
