//! The folder that a run writes.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use png::{BitDepth, ColorType};
use serde_json::Value;
use sweep::engine::Session;

use crate::dataset::Pair;
use crate::task::Task;
use crate::{Result, encode};

const PREDICTIONS: &str = "predictions";

pub struct Output(PathBuf);

impl Output {
    pub fn check_unused(folder: &Path) -> Result<()> {
        let problem = match fs::read_dir(folder).map(|mut entries| entries.next()) {
            Ok(Some(_)) => "is not empty; name another folder, or remove it".into(),
            Err(error) if error.kind() != ErrorKind::NotFound => format!("cannot be used: {error}"),
            _ => return Ok(()),
        };
        Err(format!("--output {} {problem}", folder.display()).into())
    }

    /// Of two runs that were started with one folder, only the first gets it.
    pub fn create(folder: &Path) -> Result<Self> {
        Self::check_unused(folder)?;
        let created = fs::create_dir_all(folder).and_then(|()| fs::create_dir(folder.join(PREDICTIONS)));
        created.map_err(|error| format!("--output {} cannot be used: {error}", folder.display()))?;
        Ok(Self(folder.into()))
    }

    pub fn checkpoint(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.safetensors"))
    }

    pub fn save(&self, session: &Session, name: &str, with_ema: bool) -> Result<()> {
        session.save(&self.checkpoint(name))?;
        if with_ema {
            session.save_ema(&self.checkpoint(&format!("{name}-ema")))?;
        }
        Ok(())
    }

    pub fn write_json(&self, name: &str, value: &Value) -> Result<()> {
        let path = self.0.join(name);
        let written = fs::write(&path, format!("{value:#}\n"));
        Ok(written.map_err(|error| format!("cannot write {}: {error}", path.display()))?)
    }

    /// A grey file under the image's name: black and white with two labels, else the labels themselves.
    pub fn write_prediction(&self, task: &Task, pair: &Pair, labels: &[usize]) -> Result<()> {
        let (depth, bytes): (_, Vec<u8>) = match task.labels() {
            2 => (BitDepth::Eight, labels.iter().map(|&label| label as u8 * u8::MAX).collect()),
            ..=256 => (BitDepth::Eight, labels.iter().map(|&label| label as u8).collect()),
            _ => (BitDepth::Sixteen, labels.iter().flat_map(|&label| (label as u16).to_be_bytes()).collect()),
        };
        let path = self.0.join(PREDICTIONS).join(pair.image.file_name().unwrap_or_default());
        Ok(encode::write(&path, task.size, ColorType::Grayscale, depth, &bytes)?)
    }
}
