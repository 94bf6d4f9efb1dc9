//! The paths that a trial may change for good. docs/files.md lists them.
//!
//! Caches are named by their exact folders. People keep their runs in `HF_HOME` and `~/.cache` too.

use std::env;
use std::ffi::CStr;
use std::path::{Path, PathBuf};

use super::folders::{self, resolve};

/// The paths are absolute and free of symbolic links. None lies inside another of its own list.
#[derive(Clone, Default)]
pub(super) struct Kept {
    /// sweep's own folders, and the caches that hold nothing but compiled code.
    pub always: Vec<PathBuf>,
    /// The other caches and the paths of `--keep`. An emulated trial's writes stay only until its seal.
    pub until_seal: Vec<PathBuf>,
    /// The caches of Hugging Face's Hub, each within `until_seal`. The downloads in them are never sealed.
    pub hubs: Vec<PathBuf>,
}

impl Kept {
    pub fn find(keep: &[String], sweep_folder: &Path, working_folder: &Path) -> Self {
        let home = folders::home();
        let temporary = resolve(&env::temp_dir());
        let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = caches(&variable, home.as_deref().unwrap_or(Path::new("/")), &temporary);

        // A folder that holds the project, the home folder or the temporary folder is more than a cache.
        let protected = [Some(working_folder), home.as_deref(), Some(&temporary)];
        let is_only_a_cache = |cache: &PathBuf| !protected.iter().flatten().any(|folder| folder.starts_with(cache));
        let resolved = |caches: Vec<PathBuf>| caches.into_iter().map(|cache| resolve(&cache)).filter(is_only_a_cache);

        let mut until_seal: Vec<_> = keep.iter().map(|path| resolve(Path::new(path))).collect();
        let hubs: Vec<_> = resolved(caches.hubs).collect();
        until_seal.extend(resolved(caches.until_seal));
        let holds_other_cache = |cache: &PathBuf| until_seal.iter().any(|other| other.starts_with(cache));
        let (shared, mut always): (Vec<_>, Vec<_>) = resolved(caches.always).partition(holds_other_cache);
        until_seal.extend(shared);
        always.push(resolve(sweep_folder));
        Self { always: outermost(always), until_seal: outermost(until_seal), hubs }
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.until_seal.iter().chain(&self.always)
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.paths().any(|kept| path.starts_with(kept))
    }

    pub fn is_never_sealed(&self, path: &Path) -> bool {
        self.always.iter().any(|kept| path.starts_with(kept)) || self.is_download(path)
    }

    /// The Hub keeps each repository in a folder such as `models--openai--whisper`. People put other files beside those.
    pub fn is_download(&self, path: &Path) -> bool {
        let mut names = self.hubs.iter().filter_map(|hub| path.strip_prefix(hub).ok()?.iter().next()?.to_str());
        names.any(|name| {
            ["models--", "datasets--", "spaces--", "kernels--", ".locks"].iter().any(|it| name.starts_with(it))
        })
    }

    pub fn sealed_path_holding(&self, path: &Path) -> Option<&PathBuf> {
        self.until_seal.iter().find(|kept| path.starts_with(kept)).filter(|_| !self.is_never_sealed(path))
    }

    /// Whether a kept path is this folder or lies in it.
    pub fn has_path_in(&self, folder: &Path) -> bool {
        self.paths().any(|kept| kept.starts_with(folder))
    }
}

fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    // Sorting puts a folder just before the paths inside it.
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    paths
}

/// Where the libraries keep their downloads and compiled code, given the environment's variables.
fn caches(variable: &dyn Fn(&str) -> Option<PathBuf>, home: &Path, temporary: &Path) -> Kept {
    // The libraries expand a leading `~` themselves.
    let expand = |path: PathBuf| path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home.join(rest));
    let named = |name: &str| variable(name).map(expand);
    let named_or = |name: &str, default: PathBuf| named(name).unwrap_or(default);

    let cache_home = named_or("XDG_CACHE_HOME", home.join(".cache"));
    let hugging_face = named_or("HF_HOME", cache_home.join("huggingface"));
    let torch = named_or("TORCH_HOME", cache_home.join("torch"));
    let triton = named_or("TRITON_HOME", home.into()).join(".triton");
    let user = ["LOGNAME", "USER", "LNAME", "USERNAME"].into_iter().find_map(variable);
    let user = user.map_or_else(user_name, |name| name.display().to_string());
    let user = user.replace(|character| r#"\/:*?"<>|"#.contains(character), "_");

    let always = vec![
        named_or("TORCH_EXTENSIONS_DIR", cache_home.join("torch_extensions")),
        named_or("CUDA_CACHE_PATH", home.join(".nv/ComputeCache")),
        named_or("CUPY_CACHE_DIR", home.join(".cupy/kernel_cache")),
    ];
    let mut until_seal = vec![
        named_or("HF_XET_CACHE", hugging_face.join("xet")),
        named_or("HF_DATASETS_CACHE", hugging_face.join("datasets")),
        named_or("HF_MODULES_CACHE", hugging_face.join("modules")),
        torch.join("hub"),
        named_or("PYTORCH_KERNEL_CACHE_PATH", cache_home.join("torch/kernels")),
        named_or("TORCHINDUCTOR_CACHE_DIR", temporary.join(format!("torchinductor_{user}"))),
        named_or("TRITON_CACHE_DIR", triton.join("cache")),
        named_or("PIP_CACHE_DIR", cache_home.join("pip")),
        named_or("UV_CACHE_DIR", cache_home.join("uv")),
    ];
    until_seal.extend(named("JAX_COMPILATION_CACHE_DIR"));
    let mut hubs = vec![named_or("HF_HUB_CACHE", hugging_face.join("hub"))];
    hubs.extend(["HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"].into_iter().filter_map(named));
    until_seal.extend(hubs.clone());
    Kept { always, until_seal, hubs }
}

/// The name that Inductor puts into its folder's name when no variable gives one.
fn user_name() -> String {
    let id = folders::user_id();
    // SAFETY: no other thread of the worker looks up users, and the name is copied before the next look-up.
    let name = unsafe { libc::getpwuid(id).as_ref().map(|user| CStr::from_ptr(user.pw_name).to_string_lossy()) };
    name.map_or_else(|| format!("uid_{id}"), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn caches_follow_their_variables_and_never_take_in_a_librarys_whole_home() {
        let variables = [("HF_HOME", "~/hf"), ("TRITON_CACHE_DIR", "/fast/triton"), ("USER", "ada")];
        let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
        let caches = caches(&variable, Path::new("/home/ada"), Path::new("/tmp"));
        let is_cached = |path: &str| caches.contains(Path::new(path));

        for path in ["/home/ada/hf/hub/m", "/home/ada/.cache/torch/hub/m", "/fast/triton/k", "/tmp/torchinductor_ada"] {
            assert!(is_cached(path), "{path}");
        }
        for path in ["/home/ada/hf/runs", "/home/ada/.cache/runs", "/home/ada/.triton/cache", "/tmp/runs"] {
            assert!(!is_cached(path), "{path}");
        }
    }
}
