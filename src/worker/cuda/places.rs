//! Where people keep CUDA's libraries. A place is the folders of one installation, whose versions go together.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use super::on_path;

pub(super) type Place = Vec<PathBuf>;

/// Those that were chosen for sweep, and so come before the system's.
pub(super) fn chosen(own_folder: &Path) -> Vec<Place> {
    named_by("SWEEP_CUDA_DIR").into_iter().chain([own_folder.into()]).map(|root| place(&root)).collect()
}

/// Toolkits, conda's environments, the wheels that come with PyTorch, and where containers are given the driver.
pub(super) fn usual(own_folder: &Path) -> Vec<Place> {
    let prefix = own_folder.ancestors().nth(2).map(PathBuf::from);
    let named = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDNN_HOME", "CUDNN_PATH", "CONDA_PREFIX"].map(named_by);
    let around_nvcc = on_path("nvcc").and_then(|nvcc| Some(nvcc.ancestors().nth(2)?.into()));
    let fixed = ["/usr/local/cuda", "/opt/cuda", "/usr/local/nvidia", "/usr/lib/wsl"].map(PathBuf::from);
    let versioned = children(Path::new("/usr/local")).into_iter().rev();
    let versioned = versioned.filter(|path| path.to_string_lossy().starts_with("/usr/local/cuda-"));

    let pythons = prefix.iter().map(|prefix| prefix.join("bin/python3")).chain(["python3".into()]);
    let packages: Vec<_> = pythons.flat_map(|python| package_folders(&python)).collect();
    let roots = prefix.into_iter().chain(named.into_iter().flatten()).chain(around_nvcc).chain(packages);
    roots.chain(fixed).chain(versioned).map(|root| place(&root)).collect()
}

fn named_by(variable: &str) -> Option<PathBuf> {
    std::path::absolute(env::var_os(variable)?).ok()
}

/// In NVIDIA's layout, conda's or pip's.
fn place(root: &Path) -> Place {
    let parts = ["targets", "nvidia"].into_iter().flat_map(|folder| children(&root.join(folder)));
    let folders = [root.into(), root.join("lib64"), root.join("lib"), root.join("torch/lib")];
    folders.into_iter().chain(parts.map(|part| part.join("lib"))).collect()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut children: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    children.sort();
    children
}

/// Where this Python imports from, without the working folder.
fn package_folders(python: &Path) -> Vec<PathBuf> {
    let mut command = Command::new(python);
    let output = command.args(["-c", r"import sys; print(*sys.path, sep='\n')"]).stdin(Stdio::null()).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}
