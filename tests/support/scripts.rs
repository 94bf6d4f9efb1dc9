//! Runs `sweep exec` in a scratch folder.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::{Run, command};

pub fn python() -> String {
    std::env::var("PYTHON").unwrap_or("python3".into())
}

/// A Python whose PyTorch is built for CUDA.
pub fn cuda_python() -> String {
    std::env::var("CUDA_PYTHON").unwrap_or("python3".into())
}

/// A script of tests/cases/scripts, as words that give it the batch.
pub fn case(name: &str) -> String {
    format!("{} --batch-size {{batch}}", case_path(name))
}

/// The quoted path of a script of tests/cases/scripts.
pub fn case_path(name: &str) -> String {
    format!("'{}'", std::path::absolute(format!("tests/cases/scripts/{name}.py")).unwrap().display())
}

pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn with(self, name: &str, text: &str) -> Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
        self
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// `flags` come last, so that they can choose another device or format.
    pub fn command(&self, flags: &str, words: &str) -> Command {
        self.sweep("exec", flags, words)
    }

    pub fn sweep(&self, name: &str, flags: &str, words: &str) -> Command {
        let mut command = command(&format!("{name} --device cpu --format json --logs logs {flags} -- {words}"));
        command.current_dir(&self.0);
        command
    }

    pub fn exec(&self, flags: &str, words: &str) -> Run {
        Run::of(&mut self.command(flags, words))
    }

    pub fn python(&self, flags: &str, words: &str) -> Run {
        self.exec(flags, &format!("'{}' {words}", python()))
    }

    /// Runs `cuda_python()` with `words` on an emulated H100. `name` is `exec`, `profile` or `leak`.
    pub fn emulate(&self, name: &str, flags: &str, words: &str) -> Run {
        Run::of(&mut self.emulation(name, flags, words))
    }

    /// The command that `emulate` runs.
    pub fn emulation(&self, name: &str, flags: &str, words: &str) -> Command {
        self.sweep(name, &format!("--estimate --gpu h100-80gb {flags}"), &format!("'{}' {words}", cuda_python()))
    }

    /// The processes that have this folder as their working directory.
    pub fn processes(&self) -> Vec<PathBuf> {
        let folder = self.0.path().canonicalize().unwrap();
        let entries = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        entries.filter(|process| fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd == folder)).collect()
    }
}

#[track_caller]
pub fn log_of(trial: &Value) -> String {
    fs::read_to_string(trial["log"].as_str().unwrap()).unwrap()
}

/// A folder whose train.py has a parameter `w`, an `optimizer` and a function `step`, and then runs `body`.
pub fn tiny_script(body: &str) -> Scratch {
    let head = "import sys, torch\nw = torch.ones(4, requires_grad=True)\noptimizer = torch.optim.SGD([w], lr=0.1)\n\
                def step():\n    w.sum().backward()\n    optimizer.step()\n";
    Scratch::new().with("train.py", &format!("{head}{body}\n"))
}
