//! Compiles each family of CUDA kernels (`src/**/kernels.cu`) into a fatbin, when the `cuda` feature is on.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

/// Code for one of these runs on every later card of its generation. Later generations compile the last one's PTX.
const ARCHITECTURES: &str = "75,80,90";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=SWEEP_CUDA_ARCHITECTURES");
    let architectures = env::var("SWEEP_CUDA_ARCHITECTURES").unwrap_or_else(|_| ARCHITECTURES.into());
    let numbers =
        architectures.split(',').map(|number| number.trim_end_matches(char::is_alphabetic).parse::<u32>().ok());
    let oldest = numbers.min().flatten().expect("SWEEP_CUDA_ARCHITECTURES is a list of numbers such as 80,90");
    println!("cargo::rustc-env=SWEEP_OLDEST_ARCHITECTURE={oldest}");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));

    let files = cuda_files(Path::new("src"));
    let mut sources: Vec<&Path> =
        files.iter().map(PathBuf::as_path).filter(|file| file.ends_with("kernels.cu")).collect();
    sources.sort();
    for file in files.iter().filter(|file| !file.starts_with("src/cuda")) {
        let text = fs::read_to_string(file).expect("a source can be read");
        let (kernels, waits) = (text.matches("KERNEL(").count(), text.matches("await_inputs();").count());
        assert_eq!(kernels, waits, "each kernel in {} must start with await_inputs()", file.display());
    }
    let family = |source: &Path| source.iter().rev().nth(1).expect("a folder").to_string_lossy().into_owned();
    let fatbin = |source: &Path| out.join(format!("{}-{architectures}.fatbin", family(source)));

    let modified = |path: &Path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
    let is_stale = |source: &&Path| {
        let inputs = files.iter().filter(|file| file.starts_with("src/cuda") || file.parent() == source.parent());
        inputs
            .map(PathBuf::as_path)
            .chain([Path::new("build.rs")])
            .any(|input| modified(input) > modified(&fatbin(source)))
    };
    let queue = Mutex::new(sources.iter().copied().filter(is_stale));
    let next = || queue.lock().expect("no job panics while it holds the queue").next();
    thread::scope(|scope| {
        for _ in 0..env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1) {
            scope.spawn(|| {
                while let Some(source) = next() {
                    compile(source, &architectures, &fatbin(source));
                }
            });
        }
    });

    let entry = |source: &&Path| format!("({:?}, include_bytes!({:?})),", family(source), fatbin(source));
    let table = format!("&[{}]", sources.iter().map(entry).collect::<String>());
    fs::write(out.join("fatbins.rs"), table).expect("OUT_DIR can be written");
}

fn cuda_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => {
            entries.flat_map(|entry| cuda_files(&entry.expect("the sources can be listed").path())).collect()
        }
        Err(_) if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") => {
            vec![path.into()]
        }
        Err(_) => Vec::new(),
    }
}

fn compile(source: &Path, architectures: &str, fatbin: &Path) {
    let mut nvcc = Command::new("nvcc");
    nvcc.args(["--fatbin", "-std=c++17", "-O3", "-ftz=true", "-Werror=all-warnings", "-I.", "src/cuda/variants.cu"]);
    nvcc.arg(format!("-DFAMILY=\"{}\"", source.display())).arg("-o").arg(fatbin);
    if fs::read_to_string(source).expect("a source can be read").contains("ALIGNED") {
        nvcc.arg("-DWITH_UNALIGNED");
    }
    nvcc.args(architectures.split(',').map(|number| format!("-gencode=arch=compute_{number},code=sm_{number}")));
    let last = architectures.rsplit(',').next().unwrap_or_default();
    nvcc.arg(format!("-gencode=arch=compute_{last},code=compute_{last}"));
    let output =
        nvcc.output().unwrap_or_else(|error| panic!("cannot run nvcc ({error}); put it on PATH, or use `make cuda`"));
    assert!(
        output.status.success(),
        "nvcc failed on {}:\n{}",
        source.display(),
        String::from_utf8_lossy(&output.stderr)
    );
}
