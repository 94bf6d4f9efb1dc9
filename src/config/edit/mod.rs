//! `--edit`: makes a copy of a script's YAML, JSON or Python file in which some keys have other values.
//!
//! Only the text of those values changes, so the script's own parser reads the rest exactly as it always does.

mod outline;
mod python;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::outline::Outline;
use super::limits;

const UTF8_BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

/// One `FILE:KEY[=VALUE]`. The file and the value may hold placeholders.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Edit {
    pub file: String,
    key: String,
    value: String,
}

pub(crate) struct EditedFile {
    /// The original's absolute path, without symbolic links.
    pub path: PathBuf,
    pub content: Vec<u8>,
}

impl FromStr for Edit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A path or a value may hold a colon too, so the file ends at the first one that a key follows.
        let split_at = |(colon, _)| {
            let (file, rest): (&str, &str) = (&text[..colon], &text[colon + 1..]);
            let (key, value) = rest.split_once('=').unwrap_or((rest, "{batch}"));
            let (key, value) = (key.trim(), value.trim());
            let is_complete = !file.is_empty() && !key.is_empty() && !value.is_empty();
            (is_complete && !key.contains(['/', ':'])).then(|| Self {
                file: file.into(),
                key: key.into(),
                value: value.into(),
            })
        };
        let edit = text.match_indices(':').find_map(split_at);
        edit.ok_or_else(|| "write FILE:KEY or FILE:KEY=VALUE, as in train.yaml:data.batch_size".into())
    }
}

impl std::fmt::Display for Edit {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}:{}={}", self.file, self.key, self.value)
    }
}

impl Edit {
    pub fn has(&self, placeholder: &str) -> bool {
        self.file.contains(placeholder) || self.value.contains(placeholder)
    }

    /// The same edit, with `fill` applied to the parts that may hold placeholders.
    pub fn filled(&self, fill: impl Fn(&str) -> String) -> Self {
        Self { file: fill(&self.file), key: self.key.clone(), value: fill(&self.value) }
    }

    /// `content` with this edit made, in the encoding that it had.
    fn apply(&self, content: &[u8]) -> Result<Vec<u8>, String> {
        match content {
            [0xFF, 0xFE, ..] => self.apply_to_utf16(content, u16::from_le_bytes, u16::to_le_bytes),
            [0xFE, 0xFF, ..] => self.apply_to_utf16(content, u16::from_be_bytes, u16::to_be_bytes),
            _ => {
                let body = content.strip_prefix(UTF8_BYTE_ORDER_MARK).unwrap_or(content);
                let mark = &content[..content.len() - body.len()];
                Ok([mark, &self.apply_to_text(body)?].concat())
            }
        }
    }

    fn apply_to_utf16(
        &self,
        content: &[u8],
        decode: fn([u8; 2]) -> u16,
        encode: fn(u16) -> [u8; 2],
    ) -> Result<Vec<u8>, String> {
        let units: Vec<_> = content.as_chunks().0.iter().copied().map(decode).collect();
        let edited = self.apply(String::from_utf16_lossy(&units).as_bytes())?;
        Ok(String::from_utf8_lossy(&edited).encode_utf16().flat_map(encode).collect())
    }

    fn apply_to_text(&self, text: &[u8]) -> Result<Vec<u8>, String> {
        if self.has_ending("py") {
            return python::edited(text, &self.key, &self.value);
        }
        let value = self.value_as_written();
        let slot = Outline::of(text)?.slot_of(&self.key)?;
        let (head, tail) = (&text[..slot.range.start], &text[slot.range.end..]);
        let edited = [head, slot.before.as_bytes(), value.as_bytes(), slot.after.as_bytes(), tail].concat();

        // A value such as `a, b` or `a: b` would change the structure around it.
        let new_slot = Outline::of(&edited).and_then(|outline| outline.slot_of(&self.key));
        if !new_slot.is_ok_and(|slot| edited[slot.range].starts_with(value.as_bytes())) {
            return Err(format!("{value} cannot stand as the value of {}; put text in quotes", self.key));
        }
        Ok(edited)
    }

    fn has_ending(&self, ending: &str) -> bool {
        Path::new(&self.file).extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
    }

    /// JSON has no bare words, so there a value such as `bf16` gets its quotes.
    fn value_as_written(&self) -> String {
        if self.has_ending("json") && serde_json::from_str::<Value>(&self.value).is_err() {
            return Value::from(self.value.as_str()).to_string();
        }
        self.value.clone()
    }
}

/// Each file that `edits` name, once, with all of its edits made. Their placeholders must have been filled.
pub(crate) fn edited_files(edits: &[Edit]) -> Result<Vec<EditedFile>, String> {
    let mut files: Vec<EditedFile> = Vec::new();
    for edit in edits {
        let explain = |problem: String| format!("--edit: {}: {problem}", edit.file);
        let path = Path::new(&edit.file).canonicalize().map_err(|error| explain(format!("cannot be read: {error}")))?;
        let content = match files.iter().position(|file| file.path == path) {
            Some(index) => files.remove(index).content,
            None => read(&path).map_err(explain)?,
        };
        files.push(EditedFile { path, content: edit.apply(&content).map_err(explain)? });
    }
    Ok(files)
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    if !path.is_file() {
        return Err("is not a plain file; name a YAML, JSON or Python file".into());
    }
    let mut content = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limits::BYTES as u64 + 1).read_to_end(&mut content))
        .map_err(|error| format!("cannot be read: {error}"))?;
    if content.len() > limits::BYTES {
        return Err(format!("is larger than {} MiB; name a config", limits::BYTES >> 20));
    }
    Ok(content)
}
