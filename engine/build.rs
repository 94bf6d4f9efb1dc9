//! Compiles each family of CUDA kernels (`src/**/kernels.cu`) into a fatbin, when the `gpu` feature is on.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

/// Code for one of these runs on every later GPU of its generation. Later generations compile the last one's PTX.
const ARCHITECTURES: &str = "75,80,90,100,120";

/// The headers and the wrapper that every family is compiled with.
const SHARED_FOLDER: &str = "src/cuda";

/// The constants that every family shares with its launches.
const SHARED_SIZES: &str = "src/launch/sizes.rs";

const COMMON_OPTIONS: [&str; 3] = ["-std=c++17", "-I.", "src/cuda/variants.cu"];

/// The kernels of one folder.
struct Family {
    name: String,
    source: PathBuf,
    /// C++ that declares the constants of `SHARED_SIZES`, and of the folder's own `sizes.rs`.
    sizes: String,
    /// Its name has a hash of all that goes into it, so a fatbin that exists is up to date.
    fatbin: PathBuf,
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_GPU").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    println!("cargo::rerun-if-env-changed=SWEEP_CUDA_ARCHITECTURES");
    let architectures = env::var("SWEEP_CUDA_ARCHITECTURES").unwrap_or_else(|_| architectures_that_nvcc_knows());
    let oldest = architectures.split(',').map(number).min().expect("a split has at least one part");
    println!("cargo::rustc-env=SWEEP_OLDEST_ARCHITECTURE={oldest}");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));

    let mut files = cuda_files(Path::new("src"));
    files.sort();
    files.iter().filter(|file| !file.starts_with(SHARED_FOLDER)).for_each(|file| check_kernels_wait(file));

    let compiler = (run(Command::new("nvcc").arg("--version")), options(&architectures), COMMON_OPTIONS);
    let sources = files.iter().filter(|file| file.ends_with("kernels.cu"));
    let mut families: Vec<Family> = sources.map(|source| Family::new(source, &files, &compiler, &out)).collect();
    // The longest sources take minutes. Started last, they would leave the other cores idle.
    families.sort_by_cached_key(|family| Reverse(read(&family.source).len()));
    compile_in_parallel(families.iter().filter(|family| !family.fatbin.exists()), &compiler.1);

    let table = format!("&[{}]", families.iter().map(Family::as_rust).collect::<String>());
    fs::write(out.join("families.rs"), table).expect("OUT_DIR can be written");
}

impl Family {
    fn new(source: &Path, files: &[PathBuf], compiler: &impl Hash, out: &Path) -> Self {
        let folder = source.parent().expect("a source is in a folder");
        let name = folder.file_name().expect("a folder has a name").to_string_lossy().into_owned();
        let size_files = [SHARED_SIZES.into(), folder.join("sizes.rs")];
        let sizes: String = size_files.iter().filter(|file| file.exists()).map(|file| as_cpp(&read(file))).collect();
        let mut hasher = DefaultHasher::new();
        (compiler, &sizes).hash(&mut hasher);
        let text = read(source);
        let is_included =
            |file: &Path| file.strip_prefix("src/ops").is_ok_and(|rest| text.contains(&*rest.to_string_lossy()));
        for input in
            files.iter().filter(|file| file.starts_with(SHARED_FOLDER) || file.starts_with(folder) || is_included(file))
        {
            read(input).hash(&mut hasher);
        }
        let fatbin = out.join(format!("{name}-{:016x}.fatbin", hasher.finish()));
        Self { name, source: source.into(), sizes, fatbin }
    }

    fn signatures(&self) -> PathBuf {
        self.fatbin.with_extension("signatures")
    }

    /// `Family` in `src/cuda/kernels.rs`.
    fn as_rust(&self) -> String {
        let (name, fatbin, signatures) = (&self.name, &self.fatbin, self.signatures());
        format!(
            "Family {{ name: {name:?}, fatbin: include_bytes!({fatbin:?}), signatures: include_str!({signatures:?}) }},"
        )
    }

    fn compile(&self, options: &[String]) {
        let sizes_header = self.fatbin.with_extension("h");
        fs::write(&sizes_header, &self.sizes).expect("OUT_DIR can be written");
        let nvcc = || {
            let mut nvcc = Command::new("nvcc");
            nvcc.args(COMMON_OPTIONS).arg("--pre-include").arg(&sizes_header);
            nvcc.arg(format!("-DFAMILY=\"{}\"", self.source.display()));
            for (mention, option) in [("ALIGNED", "-DWITH_UNALIGNED"), ("HALF_PRECISION only", "-DWITHOUT_F32")] {
                nvcc.args(read(&self.source).contains(mention).then_some(option));
            }
            nvcc
        };
        // Code for sm_80 has every variant of every kernel.
        let preprocessed = run(nvcc().args(["--preprocess", "-arch=sm_80"]));
        fs::write(self.signatures(), signatures(&String::from_utf8_lossy(&preprocessed)))
            .expect("OUT_DIR can be written");
        // A build that is interrupted must not leave half a file under the final name.
        let partial = self.fatbin.with_extension("partial");
        run(nvcc().args(options).arg("-o").arg(&partial));
        fs::rename(partial, &self.fatbin).expect("OUT_DIR can be written");
    }
}

/// A line for each kernel of preprocessed source: its symbol, and a letter for each parameter. That is `r` if the
/// declaration has a `const`, so that the kernel only reads through it, and `w` otherwise.
fn signatures(preprocessed: &str) -> String {
    let code: String = preprocessed.lines().filter(|line| !line.starts_with('#')).collect();
    let signature = |kernel: &str| {
        let declaration = kernel.split('{').next()?.replace("__attribute__((grid_constant))", "");
        let (before, parameters) = declaration.rsplit_once('(')?;
        let symbol = before.split_whitespace().last()?;
        let is_const = |parameter: &str| parameter.split([' ', '<']).any(|word| word == "const");
        let letters: String =
            parameters.split(',').map(|parameter| if is_const(parameter) { 'r' } else { 'w' }).collect();
        Some(format!("{symbol} {letters}\n"))
    };
    let kernels = code.split("__attribute__((launch_bounds").skip(1);
    kernels.map(|kernel| signature(kernel).expect("a kernel has a name and parameters")).collect()
}

/// Rewrites the constants of a `sizes.rs` as C++. Its comments are valid in both languages.
fn as_cpp(sizes: &str) -> String {
    sizes.replace("pub const ", "constexpr int ").replace(": usize", "")
}

fn compile_in_parallel<'a>(families: impl Iterator<Item = &'a Family> + Send, options: &[String]) {
    let jobs = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    let queue = Mutex::new(families);
    let next = || queue.lock().expect("no job panics while it holds the queue").next();
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some(family) = next() {
                    family.compile(options);
                }
            });
        }
    });
}

/// Toolkits before CUDA 12.8 cannot compile for Blackwell.
fn architectures_that_nvcc_knows() -> String {
    let listed = run(Command::new("nvcc").arg("--list-gpu-code"));
    let listed = String::from_utf8_lossy(&listed);
    let is_known = |name: &&str| listed.lines().any(|line| line.strip_prefix("sm_") == Some(name));
    ARCHITECTURES.split(',').filter(is_known).collect::<Vec<_>>().join(",")
}

/// What nvcc is given to compile a family.
fn options(architectures: &str) -> Vec<String> {
    let mut options = ["--fatbin", "-O3", "-ftz=true", "-Werror=all-warnings"].map(String::from).to_vec();
    options.extend(architectures.split(',').map(|name| format!("-gencode=arch=compute_{name},code=sm_{name}")));
    let last = architectures.rsplit(',').next().unwrap_or_default();
    options.push(format!("-gencode=arch=compute_{last},code=compute_{last}"));
    options.push(format!("-DPTX_ARCHITECTURE={}", number(last)));
    options
}

/// An architecture may have a letter after its number, as in 90a.
fn number(architecture: &str) -> u32 {
    let digits = architecture.trim_end_matches(char::is_alphabetic);
    digits.parse().expect("SWEEP_CUDA_ARCHITECTURES is a list of numbers such as 80,90")
}

/// A kernel may be launched before the one ahead of it has ended, so one that does not wait would race with it.
fn check_kernels_wait(file: &Path) {
    let text = read(file);
    let kernels = text.matches("KERNEL(").count();
    let waits = text.matches("await_inputs();").count();
    assert_eq!(kernels, waits, "each kernel in {} must start with await_inputs()", file.display());
}

fn cuda_files(path: &Path) -> Vec<PathBuf> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flat_map(|entry| cuda_files(&entry.expect("the sources can be listed").path())).collect();
    }
    let is_cuda = path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh");
    if is_cuda { vec![path.into()] } else { Vec::new() }
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).expect("a source can be read")
}

/// Returns what nvcc printed, or fails the build with its errors.
fn run(nvcc: &mut Command) -> Vec<u8> {
    let output =
        nvcc.output().unwrap_or_else(|error| panic!("cannot run nvcc ({error}); put it on PATH, or use `make cuda`"));
    assert!(output.status.success(), "{nvcc:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
