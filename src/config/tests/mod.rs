//! The loader from files and flags to settings. `tests/config_cases/` goes through the binary.

mod batch_size;
mod descriptions;
mod fields;
mod files;
mod limits;
mod other_network;
mod precedence;
mod properties;
mod set_values;
mod spellings;

use serde_json::Value;

use super::{Catalog, ConfigError, Request, Resolved};

const BASE: &str = "dataset: {num_classes: 1, image_size: 64}\n";

fn resolve(request: &Request) -> Result<Resolved, ConfigError> {
    super::resolve(request, &Catalog::built_in())
}

fn sets(entries: &[&str]) -> Request {
    Request { set: entries.iter().map(|entry| entry.to_string()).collect(), ..Request::default() }
}

/// Resolves the first of `files`. Sources and messages name the files from their folder.
fn load_files(files: &[(&str, impl AsRef<[u8]>)], request: Request) -> Result<Resolved, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    let shorten = |text: &str| text.replace(&format!("{}/", folder.path().display()), "");
    let request = Request { file: Some(folder.path().join(files[0].0)), ..request };
    let mut resolved = resolve(&request).map_err(|error| shorten(&error.to_string()))?;
    resolved.settings.iter_mut().for_each(|setting| setting.source = shorten(&setting.source));
    resolved.warnings.iter_mut().for_each(|warning| *warning = shorten(warning));
    Ok(resolved)
}

fn load(text: &str, request: Request) -> Result<Resolved, String> {
    load_files(&[("train.yaml", text)], request)
}

/// `text` from line 2 on, below the keys that every config needs.
fn load_after_base(text: &str) -> Result<Resolved, String> {
    load(&format!("{BASE}{text}"), Request::default())
}

impl Resolved {
    fn config_json(&self) -> Value {
        super::nested_by_section(self.settings.iter().map(|setting| (setting.key, &setting.value)))
    }

    fn setting(&self, key: &str) -> &super::Setting {
        self.settings.iter().find(|setting| setting.key == key).unwrap()
    }

    fn value(&self, key: &str) -> Value {
        self.setting(key).value.clone()
    }
}

#[track_caller]
fn assert_refused(result: Result<Resolved, String>, words: &str) {
    match result {
        Err(message) => assert!(message.contains(words), "{message:?} lacks {words:?}"),
        Ok(_) => panic!("accepted, where {words:?} was expected"),
    }
}

impl super::Config {
    fn segmentation(&self) -> sweep_models::Segmentation {
        serde_json::from_value(self.spec.settings.clone()).unwrap()
    }
}
