//! Prepares what `sweep` embeds: the Python hook, the emulator, and the hash by which two builds know each other.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use sha2::{Digest, Sha256};

/// More flags for the rustc that compiles the emulator, one to a line. The wheel links it against an old glibc.
const EMULATOR_FLAGS: &str = "SWEEP_EMULATOR_RUSTC_FLAGS";

/// The folders that decide what sweep and its worker say to each other, and what that means.
const SOURCE_FOLDERS: [&str; 5] = ["src", "hook", "emulator/src", "engine/src", "models/src"];
/// Other files, such as Python's bytecode and an editor's backups, may lie in one checkout and not in another.
const SOURCE_EXTENSIONS: [&str; 4] = ["rs", "py", "cu", "cuh"];

fn main() {
    let mut hasher = Sha256::new();
    for folder in SOURCE_FOLDERS {
        // This also makes cargo notice a file that was added to the hook, which `include_dir!` cannot.
        println!("cargo::rerun-if-changed={folder}");
        hash_sources(Path::new(folder), &mut hasher).unwrap_or_else(|error| panic!("cannot read {folder}: {error}"));
    }
    println!("cargo::rustc-env=SWEEP_SOURCE_HASH={:.12x}", hasher.finalize());
    println!("cargo::rerun-if-env-changed={EMULATOR_FLAGS}");

    let library = PathBuf::from(from_cargo("OUT_DIR")).join("emulator.so");
    if from_cargo("TARGET").contains("linux-gnu") {
        compile_emulator(&library);
    } else {
        // PyTorch for CUDA exists only for Linux with glibc, and for Windows, where sweep runs no scripts.
        fs::write(library, []).expect("OUT_DIR can be written");
    }
}

/// Only relative paths and contents count, because `sweep` and `sweep-cuda` are built apart, with other features and
/// perhaps from other copies of the sources.
fn hash_sources(folder: &Path, hasher: &mut Sha256) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_sources(&path, hasher)?;
        } else if path.extension().is_some_and(|extension| SOURCE_EXTENSIONS.iter().any(|known| extension == *known)) {
            hasher.update(Sha256::digest(path.as_os_str().as_encoded_bytes()));
            hasher.update(Sha256::digest(fs::read(&path)?));
        }
    }
    Ok(())
}

/// Cargo cannot hand one package's shared library to another, and `cargo install` delivers only programs.
fn compile_emulator(library: &Path) {
    let mut rustc = Command::new(from_cargo("RUSTC"));
    rustc.args(["emulator/src/lib.rs", "--crate-name=sweep_emulator", "--crate-type=cdylib", "--edition=2024"]);
    rustc.args(["-Copt-level=1", "-Cpanic=abort", "-Cstrip=symbols"]);
    // With this name, the loader gives the emulator to every library that asks for NVIDIA's driver.
    rustc.arg("-Clink-arg=-Wl,-soname,libcuda.so.1");
    // The emulator's calls of its own functions must not be bound to NVIDIA's functions of the same names.
    rustc.arg("-Clink-arg=-Wl,-Bsymbolic");
    rustc.arg("--target").arg(from_cargo("TARGET"));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(env::var(EMULATOR_FLAGS).unwrap_or_default().lines());
    let status = rustc.arg("-o").arg(library).status().expect("rustc can be run");
    assert!(status.success(), "the emulator did not compile");
}

fn from_cargo(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}
