//! Reads a file and all that it includes into one tree.

use std::path::{Path, PathBuf};

use super::error::{ConfigError, Result, excerpt};
use super::hydra::{self, DefaultsEntry, FileLocation, GroupChoices};
use super::merge::merge;
use super::origin::Origin;
use super::tree::{Map, Node, Value};
use super::{limits, text, yaml};

/// Keys that name the files which a config extends.
const BASE_KEYS: &[&str] = &["_base_", "_BASE_", "__base__"];
/// These have other uses too, so they name a base only where their values look like config files.
const AMBIGUOUS_BASE_KEYS: &[&str] =
    &["base", "BASE", "base_config", "extends", "include", "includes", "inherit", "inherit_from"];

/// `required_keys` are named in the error for an empty file.
pub(super) fn load(path: &Path, choices: &mut GroupChoices, required_keys: &[&str]) -> Result<Node> {
    // The first file may be a pipe, so it is read only once.
    let mut bytes_left = limits::BYTES;
    let text = read_text(path, &mut bytes_left).map_err(|problem| ConfigError::at(path.display(), problem))?;
    let root = folder_of(path);
    let compose = |choices: &mut GroupChoices| {
        let being_read = vec![(real_path(path), path.to_owned())];
        let mut loader = Loader { root, choices, being_read, files_read: 1, bytes_left, values_left: limits::VALUES };
        let layers = loader.layers_of_text(&text, path, FileLocation::default())?;
        loader.merge_layers(&layers, &first_line_of(path))
    };
    let mut tree = compose(choices)?;
    if let Some(other_choices) = choices.for_second_reading(root) {
        *choices = other_choices;
        tree = compose(choices)?;
    }
    choices.check()?;
    match &tree.value {
        Value::Map(_) => Ok(tree),
        Value::Null if required_keys.is_empty() => Err(ConfigError::at(path.display(), "is empty")),
        Value::Null => {
            let problem = format!("is empty; a config needs at least {}", required_keys.join(", "));
            Err(ConfigError::at(path.display(), problem))
        }
        _ => Err(ConfigError::at(path.display(), "is not a config: it must be YAML or JSON with `key: value` entries")),
    }
}

struct Loader<'a> {
    /// The folder of the first file, where Hydra's groups are.
    root: &'a Path,
    choices: &'a mut GroupChoices,
    /// The files being read, outermost first, each by its real path and as it was named.
    being_read: Vec<(PathBuf, PathBuf)>,
    files_read: usize,
    bytes_left: usize,
    values_left: usize,
}

impl Loader<'_> {
    /// The trees to merge for the file that is included at `named_at`, oldest first.
    fn layers_of_file(&mut self, path: &Path, named_at: &Origin, location: FileLocation) -> Result<Vec<Node>> {
        let refusal = |problem| ConfigError::at(named_at, format!("{} {problem}", excerpt(&path.to_string_lossy())));
        let text = self.begin_file(path).map_err(refusal)?;
        let layers = self.layers_of_text(&text, path, location)?;
        self.being_read.pop();
        Ok(layers)
    }

    /// The file's bases, and then the entries of its defaults list, among which are its own keys under its package.
    ///
    /// They are not merged yet. Hydra merges one flat list, and the result depends on that: a section that one file
    /// sets to null stays gone, even if a file which includes that one fills it again.
    fn layers_of_text(&mut self, text: &str, path: &Path, mut location: FileLocation) -> Result<Vec<Node>> {
        let origin = first_line_of(path);
        let mut own = yaml::parse(text, &origin, &mut self.values_left)?;
        location.apply_package_header(&path.file_stem().unwrap_or_default().to_string_lossy(), text, &origin)?;

        let mut layers = Vec::new();
        for base in take_bases(&mut own) {
            let tree = self.load_relative(&base, path, location.clone())?;
            if !tree.is_null() && tree.as_map().is_none() {
                return Err(ConfigError::at(&base.origin, format!("{base} holds no `key: value` entries")));
            }
            layers.push(tree);
        }
        let root_if_first_file = (self.being_read.len() == 1).then_some(self.root);
        let entries = hydra::take_defaults_list(&mut own, &location, root_if_first_file, self.choices)?;
        let mut own = self.expand_include_tags(&own, path)?.unwrap_or(own);
        if own.is_null() && !location.package.is_empty() {
            own = Node::map(Map::new(), &origin);
        }
        layers.extend(self.layers_of_defaults_list(entries, &own.nested_under(&location.package), &location)?);
        Ok(layers)
    }

    /// The entries are read last to first, because an `override` in a later file picks the option of an earlier group.
    /// Those that depend on the options of other groups wait until the rest have been read.
    fn layers_of_defaults_list(
        &mut self,
        mut entries: Vec<DefaultsEntry>,
        own: &Node,
        location: &FileLocation,
    ) -> Result<Vec<Node>> {
        let mut layers = vec![Vec::new(); entries.len()];
        let mut waiting = Vec::new();
        for (entry, layers_of_entry) in entries.iter_mut().zip(&mut layers).rev() {
            entry.apply_overrides(location, self.choices);
            match entry {
                DefaultsEntry::OwnKeys => layers_of_entry.push(own.clone()),
                _ if entry.is_interpolated() => waiting.push((entry, layers_of_entry)),
                _ => *layers_of_entry = self.layers_of_entry(entry, location)?,
            }
        }
        for (entry, layers_of_entry) in waiting {
            *layers_of_entry = self.layers_of_entry(entry, location)?;
        }
        Ok(layers.concat())
    }

    fn layers_of_entry(&mut self, entry: &DefaultsEntry, parent: &FileLocation) -> Result<Vec<Node>> {
        let mut layers = Vec::new();
        for file in entry.files(self.root, parent, self.choices)?.into_iter().rev() {
            layers.push(self.layers_of_file(&file.path, &file.named_at, file.location)?);
        }
        layers.reverse();
        Ok(layers.concat())
    }

    fn merge_layers(&mut self, layers: &[Node], origin: &Origin) -> Result<Node> {
        let mut tree = Node::null(origin);
        for layer in layers.iter().filter(|layer| !layer.is_null()) {
            merge(&mut tree, layer, &mut self.values_left)?;
        }
        Ok(tree)
    }

    /// Checks the limits, marks an included file as being read, and returns its text.
    fn begin_file(&mut self, path: &Path) -> Result<String, String> {
        let real = real_path(path);
        if let Some(start) = self.being_read.iter().position(|(real_path, _)| *real_path == real) {
            let chain: Vec<_> = self.being_read[start..].iter().map(|(_, name)| name.to_string_lossy()).collect();
            return Err(format!("includes itself: {} -> {}", chain.join(" -> "), chain[0]));
        }
        if self.being_read.len() > limits::INCLUDE_DEPTH {
            return Err(format!("is more than {} includes deep", limits::INCLUDE_DEPTH));
        }
        self.files_read += 1;
        if self.files_read > limits::FILES {
            return Err(format!("is one too many: a config may be made of {} files", limits::FILES));
        }
        // Reading an included pipe could block for ever.
        if real.exists() && !real.is_file() {
            return Err("is not a file".into());
        }
        self.being_read.push((real, path.to_owned()));
        read_text(path, &mut self.bytes_left)
    }

    /// Loads the file `name`, whose path starts from the folder of `including_file`.
    fn load_relative(&mut self, name: &Node, including_file: &Path, location: FileLocation) -> Result<Node> {
        let Some(written) = name.as_text() else {
            return Err(ConfigError::at(&name.origin, format!("expected the name of a file to include, not {name}")));
        };
        let path = folder_of(including_file).join(written.replace('\\', "/"));
        let layers = self.layers_of_file(&path, &name.origin, location)?;
        self.merge_layers(&layers, &first_line_of(&path))
    }

    /// `node` with each `!include` replaced by its file, or `None` if it has none.
    fn expand_include_tags(&mut self, node: &Node, including_file: &Path) -> Result<Option<Node>> {
        let mut changed = false;
        let mut expand_child = |child: &Node| -> Result<Node> {
            let new = self.expand_include_tags(child, including_file)?;
            changed |= new.is_some();
            Ok(new.unwrap_or_else(|| child.clone()))
        };
        let new = match &node.value {
            Value::Map(entries) => {
                if let Some(name) = entries.get(yaml::INCLUDE) {
                    return self.load_relative(name, including_file, FileLocation::default()).map(Some);
                }
                let entries = entries.iter().map(|(name, child)| Ok((name.clone(), expand_child(child)?)));
                Node::map(entries.collect::<Result<Map>>()?, &node.origin)
            }
            Value::List(items) => Node::list(items.iter().map(expand_child).collect::<Result<_>>()?, &node.origin),
            Value::Null | Value::Text(_) => return Ok(None),
        };
        Ok(changed.then_some(new))
    }
}

/// Takes the keys that name base files out of `tree`, and returns the files' names.
fn take_bases(tree: &mut Node) -> Vec<Node> {
    let mut bases = Vec::new();
    for key in BASE_KEYS.iter().chain(AMBIGUOUS_BASE_KEYS) {
        let Some(names) = tree.child(key).map(Node::items) else { continue };
        let names_config_files = !names.is_empty() && names.iter().all(is_config_file_name);
        if BASE_KEYS.contains(key) || names_config_files {
            bases.extend(names.iter().filter(|name| name.as_text() != Some("")).cloned());
            tree.remove(&[key]);
        }
    }
    bases
}

fn is_config_file_name(name: &Node) -> bool {
    name.as_text().is_some_and(|name| [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)))
}

/// The error is worded to follow the file's name.
fn read_text(path: &Path, bytes_left: &mut usize) -> Result<String, String> {
    if let Some(kind @ ("py" | "toml" | "ini")) = path.extension().and_then(|extension| extension.to_str()) {
        return Err(format!("is a .{kind} file; sweep reads YAML and JSON"));
    }
    text::read(path, bytes_left)
}

fn first_line_of(path: &Path) -> Origin {
    Origin::File { name: path.to_string_lossy().into(), line: 1 }
}

fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}
