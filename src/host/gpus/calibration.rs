//! The files that `sweep calibrate` writes: ours, which are built in, and the user's, which take their place.
//!
//! A file is gzip over lines of JSON. The first is its [`Header`], and each other one is the time of one op.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use flate2::bufread::GzDecoder;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Chip, GpuModel};

const FORMAT: u32 = 1;
const EXTENSION: &str = ".jsonl.gz";
/// The first is the one from which the times of all other GPUs are scaled.
const BUILT_IN: [(&str, &[u8]); 2] = [
    ("h100-80gb", include_bytes!("calibrations/h100-80gb.jsonl.gz")),
    ("h200", include_bytes!("calibrations/h200.jsonl.gz")),
];

static OURS: LazyLock<Vec<Calibration>> = LazyLock::new(|| {
    let read = |(name, bytes): (&str, &'static [u8])| Calibration::new(name.into(), None, bytes.into());
    BUILT_IN.into_iter().map(|it| read(it).expect("the built-in calibrations are well formed")).collect()
});
static USERS: LazyLock<Vec<Result<Calibration, String>>> = LazyLock::new(|| {
    let entries = folder().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths.iter().filter(|path| path.to_string_lossy().ends_with(EXTENSION)).map(|it| Calibration::read(it)).collect()
});

pub(crate) struct Calibration {
    /// What `--gpu` calls its GPU.
    pub name: String,
    pub header: Header,
    /// `None` if it is built in.
    path: Option<PathBuf>,
    compressed: Cow<'static, [u8]>,
}

#[derive(Deserialize)]
pub(crate) struct Header {
    /// The name that CUDA gives.
    pub gpu: String,
    pub chip: Chip,
    pub total_bytes: u64,
    /// What the process held outside the allocator once every family of ops had run.
    pub context_bytes: u64,
    /// What Python, autograd and the launch take for an op of a small model.
    pub host_nanoseconds_for_op: f64,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

/// Where the user's calibrations lie.
pub(crate) fn folder() -> Option<PathBuf> {
    let data = env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(data.or_else(|| Some(env::home_dir()?.join(".local/share")))?.join("sweep/calibrations"))
}

pub(crate) fn file_name(gpu: &str) -> String {
    format!("{gpu}{EXTENSION}")
}

/// Why each of the user's calibrations that cannot be read is left out.
pub(crate) fn problems() -> impl Iterator<Item = &'static String> {
    USERS.iter().filter_map(|it| it.as_ref().err())
}

pub(super) fn users() -> impl Iterator<Item = &'static Calibration> {
    USERS.iter().flatten()
}

impl Calibration {
    pub fn of(gpu: &str) -> Option<&'static Self> {
        users().chain(OURS.iter()).find(|calibration| calibration.name == gpu)
    }

    pub fn reference() -> &'static Self {
        Self::of(BUILT_IN[0].0).expect("it is built in")
    }

    /// The file's name is that of the GPU.
    pub fn read(path: &Path) -> Result<Self, String> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(EXTENSION).into();
        let compressed = fs::read(path).map_err(|error| problem(Some(path), error))?;
        Self::new(name, Some(path), compressed.into()).map_err(|error| problem(Some(path), error))
    }

    fn new(name: String, path: Option<&Path>, compressed: Cow<'static, [u8]>) -> io::Result<Self> {
        let mut line = String::new();
        BufReader::new(GzDecoder::new(&*compressed)).read_line(&mut line)?;
        match serde_json::from_str(&line)? {
            Version { format: FORMAT } => {
                Ok(Self { name, header: serde_json::from_str(&line)?, path: path.map(Into::into), compressed })
            }
            Version { format } => Err(io::Error::other(format!("its format {format} needs a later sweep"))),
        }
    }

    pub fn samples<T: DeserializeOwned>(&self) -> Result<Vec<T>, String> {
        let text = io::read_to_string(GzDecoder::new(&*self.compressed));
        let samples = text.and_then(|text| text.lines().skip(1).map(|line| Ok(serde_json::from_str(line)?)).collect());
        samples.map_err(|error| problem(self.path.as_deref(), error))
    }

    pub(super) fn gpu(&self) -> GpuModel {
        let Header { chip, total_bytes, context_bytes, .. } = self.header;
        let (name, basis) = (self.name.clone(), "your calibration".into());
        GpuModel { name, total_bytes, context_bytes, chip, is_chip_assumed: false, basis }
    }
}

fn problem(path: Option<&Path>, error: io::Error) -> String {
    let path = path.unwrap_or(Path::new("a built-in one")).display();
    format!("cannot read the calibration {path}: {error}; delete it, or run `sweep calibrate` again")
}
