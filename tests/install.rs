//! What a new user meets first: `init`, completions, help, and a CUDA worker whose libraries are elsewhere or missing.
//! `make test-install` tries the real wheel and archive.

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{Run, assert_has, command, greeting, program};
use tempfile::TempDir;

const COMMANDS: [&str; 8] = ["exec", "profile", "leak", "compare", "calibrate", "init", "completions", "gpus"];

fn sweep(arguments: &str) -> Run {
    Run::of(&mut command(arguments))
}

#[test]
fn init_writes_a_config_that_sweeps_without_a_warning() {
    let folder = TempDir::new().unwrap();
    let sweep = |arguments| Run::of(command(arguments).current_dir(&folder));
    assert_has(&sweep("init").exits(0).stderr, &["sweep --config train.yaml"]);
    assert_eq!(fs::read_to_string(folder.path().join("train.yaml")).unwrap(), sweep("init -").exits(0).stdout);
    let run = sweep("--config train.yaml --gpu l4 --estimate").exits(0);
    assert_eq!((run.stderr.as_str(), run.stdout), ("", sweep("--gpu l4 --estimate").stdout));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn init_replaces_a_file_only_when_forced() {
    let folder = TempDir::new().unwrap();
    let sweep = |arguments| Run::of(command(arguments).current_dir(&folder));
    let mine = folder.path().join("mine.yaml");
    fs::write(&mine, "mine").unwrap();
    assert_has(&sweep("init mine.yaml").exits(2).stderr, &["mine.yaml exists", "--force"]);
    assert_has(&sweep("init . --force").exits(2).stderr, &["it is a folder"]);
    assert_has(&sweep("init missing/train.yaml").exits(2).stderr, &["missing/train.yaml", "folder not found"]);
    assert_eq!(fs::read_to_string(&mine).unwrap(), "mine");
    sweep("init mine.yaml --force").exits(0);
    assert_eq!(fs::read_to_string(&mine).unwrap(), sweep("init -").stdout);
}

#[test]
fn every_command_has_examples_a_version_and_a_part_of_the_man_page() {
    let page = sweep("completions --man").exits(0).stdout;
    assert_eq!(sweep("--version").exits(0).stdout, format!("sweep {}\n", env!("CARGO_PKG_VERSION")));
    for name in COMMANDS {
        assert_has(&sweep(&format!("{name} --help")).exits(0).stdout, &["Examples:", &format!("sweep {name}")]);
        assert_has(&page, &[&format!("\"SWEEP {}\"", name.to_uppercase())]);
    }
    assert!(!page.contains("WORKER"));
}

#[test]
fn bash_completes_what_help_shows() {
    let complete = |line: &str| {
        let script = r#"eval "$("$0" completions bash)"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                        _sweep sweep "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
        Run::of(Command::new("bash").args(["-c", script]).arg(program()).args(line.split(' '))).exits(0).stdout
    };
    let first_words = complete("sweep ");
    let commands: Vec<_> = first_words.split_whitespace().filter(|word| !word.starts_with('-')).collect();
    assert_eq!(commands, [&COMMANDS[..], &["help"]].concat());
    assert_eq!(complete("sweep --find"), "--find-max\n");
    assert_eq!(complete("sweep exec --gpu a100-4"), "a100-40gb a100-4g.20gb a100-4g.40gb\n");
    assert_eq!(complete("sweep exec --es"), "--estimate\n");
    assert_eq!(complete("sweep leak --var"), "\n");
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert_has(&sweep(&format!("completions {shell}")).exits(0).stdout, &["find-max", "leak"]);
    }
}

/// A library's file, and the one function that it has. No machine has these versions.
const DRIVER: (&str, &str) = ("libcuda.so.0", "cuInit");
const CUBLAS: (&str, &str) = ("libcublas.so.99", "cublasCreate");
const CUDNN: (&str, &str) = ("libcudnn.so.99", "cudnnCreate");

const PACKAGES: &str = "lib/python3.12/site-packages";

/// A prefix whose `sweep-cuda` links to those libraries, and refuses to work with the folders that it got them from.
struct Prefix(TempDir);

impl Prefix {
    fn new() -> Self {
        let prefix = Self(TempDir::with_prefix("a prefix ").unwrap());
        prefix.add("linked", &[DRIVER, CUBLAS, CUDNN]);
        let source = format!(
            r#"#include <stdio.h>
            const char *cuInit(), *cublasCreate(), *cudnnCreate();
            int main() {{
                puts({:?});
                printf("@sweep {{\"refused\":\"from %s, %s, %s.\"}}\n", cuInit(), cublasCreate(), cudnnCreate());
            }}"#,
            greeting()
        );
        let libraries = [DRIVER, CUBLAS, CUDNN].map(|(file, _)| format!("linked/{file}"));
        prefix.compile(&source, &prefix.path("bin/sweep-cuda"), &libraries);
        // A file that this process had open for writing could not be run while another thread forks.
        Run::of(Command::new("cp").arg(program()).arg(prefix.path("bin/sweep"))).exits(0);
        prefix
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn compile(&self, source: &str, output: &Path, arguments: &[String]) {
        fs::create_dir_all(output.parent().unwrap()).unwrap();
        fs::write(self.path("source.c"), source).unwrap();
        Run::of(Command::new("cc").current_dir(&self.0).arg("source.c").args(arguments).arg("-o").arg(output)).exits(0);
    }

    fn add(&self, folder: &str, libraries: &[(&str, &str)]) {
        for (file, function) in libraries {
            let arguments = ["-shared".into(), "-fPIC".into(), format!("-Wl,-soname,{file}")];
            let source = format!(r#"const char *{function}() {{ return "{folder}"; }}"#);
            self.compile(&source, &self.path(folder).join(file), &arguments);
        }
    }

    /// A stand-in for a Python that imports from the working folder and from `packages`.
    fn add_python(&self, path: &str, packages: &str) {
        let source = format!("#include <stdio.h>\nint main() {{ puts(\"\\n\" {:?}); }}", self.path(packages));
        self.compile(&source, &self.path(path), &[]);
    }

    /// As after pip has installed the wheel here, on a machine whose `system` folder has a toolkit too.
    fn with_wheel() -> Self {
        let prefix = Self::new();
        fs::create_dir_all(prefix.path(PACKAGES).join("batch_sweep-0.1.0.dist-info")).unwrap();
        prefix.add("system", &[DRIVER, CUBLAS, CUDNN]);
        prefix
    }

    /// Each variable names a folder of the prefix. It runs among libraries that must not be taken.
    fn refusal(&self, variables: &[(&str, &str)]) -> String {
        let mut command = Command::new(self.path("bin/sweep"));
        command.args(["--device", "cuda"]).current_dir(self.path("linked")).env_clear().env("PATH", self.path("bin"));
        let run = Run::of(command.envs(variables.iter().map(|(name, folder)| (name, self.path(folder))))).exits(2);
        assert_eq!(run.stdout, "");
        run.stderr
    }
}

#[test]
#[cfg(target_env = "gnu")]
fn a_library_that_is_missing_or_old_is_named_with_what_to_install() {
    let prefix = Prefix::new();
    let driver = ["the NVIDIA driver is missing: libcuda.so.0", "Install an NVIDIA driver for CUDA 99"];
    assert_has(&prefix.refusal(&[]), &[driver[0], driver[1], "cuBLAS is missing", "cuDNN is missing", "--device cpu"]);

    prefix.add("lib", &[DRIVER, CUBLAS]);
    let refusal = prefix.refusal(&[]);
    assert_has(&refusal, &["cuDNN is missing: libcudnn.so.99", "cuDNN 9 for CUDA 99", "/lib/sweep' 'cuda-toolkit"]);
    assert!(!refusal.contains("driver") && !refusal.contains("cuBLAS is"), "{refusal}");

    prefix.add("old", &[(DRIVER.0, "cuOther"), (CUDNN.0, "cudnnOther")]);
    let refusal = prefix.refusal(&[("LD_LIBRARY_PATH", "old")]);
    assert_has(&refusal, &["driver is too old", "old/libcuda.so.0 has no cuInit", driver[1]]);
    assert_has(&refusal, &["cuDNN is too old", "old/libcudnn.so.99 has no cudnnCreate", "pip install"]);
}

#[test]
#[cfg(target_env = "gnu")]
fn libraries_are_found_where_people_have_them() {
    let prefix = Prefix::new();
    prefix.add("system", &[DRIVER]);
    prefix.add("toolkit/targets/x86_64-linux/lib", &[CUBLAS]);
    prefix.add("conda/lib", &[CUDNN]);
    let mut variables = vec![("LD_LIBRARY_PATH", "system"), ("CUDA_HOME", "toolkit"), ("CONDA_PREFIX", "conda")];
    assert_has(&prefix.refusal(&variables), &["from system, toolkit/targets/x86_64-linux/lib, conda/lib."]);

    // One place that has them all beats two that have a part each.
    prefix.add("site/nvidia/cu99/lib", &[CUBLAS]);
    prefix.add("site/nvidia/cudnn/lib", &[CUDNN]);
    prefix.add_python("venv/python3", "site");
    variables.push(("PATH", "venv"));
    assert_has(&prefix.refusal(&variables), &["from system, site/nvidia/cu99/lib, site/nvidia/cudnn/lib."]);

    prefix.add("system", &[CUBLAS, CUDNN]);
    assert_has(&prefix.refusal(&variables), &["from system, system, system."]);
    prefix.add("lib/sweep/nvidia/cudnn/lib", &[CUDNN]);
    assert_has(&prefix.refusal(&variables), &["from system, system, lib/sweep/nvidia/cudnn/lib."]);
    variables.push(("SWEEP_CUDA_DIR", "conda"));
    assert_has(&prefix.refusal(&variables), &["from system, system, conda/lib."]);
}

#[test]
#[cfg(target_env = "gnu")]
fn a_wheel_prefers_pytorchs_libraries_to_the_systems() {
    let system = [("LD_LIBRARY_PATH", "system")];
    let prefix = Prefix::with_wheel();
    assert_has(&prefix.refusal(&system), &["from system, system, system."]);

    // After `pip install --user`, PyTorch may be among the packages of the Python on PATH.
    prefix.add("shared/nvidia/cu99/lib", &[CUBLAS, CUDNN]);
    prefix.add_python("usr/python3.12", "shared");
    let refusal = prefix.refusal(&[system[0], ("PATH", "usr")]);
    assert_has(&refusal, &["from system, shared/nvidia/cu99/lib, shared/nvidia/cu99/lib."]);

    // A venv that inherits those packages has a Python of its own.
    prefix.add_python("bin/python3.12", "shared");
    let refusal = prefix.refusal(&[system[0], ("PATH", "nowhere")]);
    assert_has(&refusal, &["from system, shared/nvidia/cu99/lib, shared/nvidia/cu99/lib."]);

    // conda installs PyTorch's libraries into the prefix.
    prefix.add("lib", &[CUBLAS, CUDNN]);
    assert_has(&prefix.refusal(&system), &["from system, lib, lib."]);

    let (cublas, cudnn) = (format!("{PACKAGES}/nvidia/cu99/lib"), format!("{PACKAGES}/nvidia/cudnn/lib"));
    prefix.add(&cublas, &[CUBLAS]);
    prefix.add(&cudnn, &[CUDNN]);
    assert_has(&prefix.refusal(&system), &[&format!("from system, {cublas}, {cudnn}.")]);

    prefix.add("chosen", &[CUBLAS, CUDNN]);
    assert_has(&prefix.refusal(&[system[0], ("SWEEP_CUDA_DIR", "chosen")]), &["from system, chosen, chosen."]);
}

#[test]
#[cfg(target_env = "gnu")]
fn a_wheel_does_not_take_the_cudnn_of_a_pytorch_for_another_cuda() {
    let prefix = Prefix::with_wheel();
    prefix.add(&format!("{PACKAGES}/nvidia/cublas/lib"), &[("libcublas.so.98", CUBLAS.1)]);
    prefix.add(&format!("{PACKAGES}/nvidia/cudnn/lib"), &[CUDNN]);
    assert_has(&prefix.refusal(&[("LD_LIBRARY_PATH", "system")]), &["from system, system, system."]);

    prefix.add("driver", &[DRIVER]);
    let refusal = prefix.refusal(&[("LD_LIBRARY_PATH", "driver")]);
    assert_has(&refusal, &["cuBLAS is missing: libcublas.so.99", "/lib/sweep' 'cuda-toolkit"]);
}
