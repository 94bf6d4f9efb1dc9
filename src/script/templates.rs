//! The templates from which trials are forked, so that a sweep imports PyTorch once and not for each trial.
//!
//! A template is the user's command, which the hook holds before the script's first line. The worker only starts and
//! ends it. Each trial still starts as a fresh process, and hook/sweep_hook/forking/ decides whether a fork takes its
//! place.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{self, Command, Stdio};

use tempfile::TempDir;

use super::failure::Cause;
use super::hook::Forking;
use super::protection::Protector;
use super::{PLACEHOLDER, Plan, Run, process_tree, program};
use crate::host::threads;

/// Whether the command is `python ...` or `env NAME=VALUE python ...`.
pub(super) fn starts_python(command: &[String]) -> bool {
    program::name_in(command).is_some_and(|name| name.starts_with("python") && !name.contains(PLACEHOLDER))
}

/// The templates of one command: one for all emulated GPUs, and one for the real GPU.
pub(super) struct Templates {
    command: Vec<String>,
    templates: Vec<Template>,
    /// The packages that each trial must import itself.
    unsafe_packages: Vec<String>,
    /// Holds the list of the script's imports, and a folder for each template.
    folder: TempDir,
}

/// Dropping it ends its processes.
struct Template {
    /// How many ranks its one process stands for, or `None` on the real GPU. Each fork can have any emulated GPU.
    emulated_ranks: Option<usize>,
    /// A trial sends its request for a fork through this.
    requests: UnixDatagram,
    /// The command waits here until a trial has shown that the hook loads. Without the hook it would run the script.
    unstarted: Option<Command>,
    /// All of its processes are in one session. This is the id of that session, and of the first process.
    session: Option<u32>,
    trust: Trust,
    _folder: TempDir,
}

/// Whether a template's forks are known to behave as fresh processes do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trust {
    Untested,
    /// A fork has ended in an error, and its trial is being run again as a fresh process.
    InDoubt,
    Earned,
    Lost,
}

impl Trust {
    fn after_trial(self, was_forked: bool, has_unexplained_error: bool) -> Self {
        match (self, has_unexplained_error) {
            (Self::Untested, true) if was_forked => Self::InDoubt,
            (Self::Untested, false) if was_forked => Self::Earned,
            (Self::InDoubt, true) => Self::Earned,
            (Self::InDoubt, false) => Self::Lost,
            _ => self,
        }
    }
}

impl Templates {
    pub fn new(plan: &Plan, sweep_folder: &Path) -> io::Result<Self> {
        let folder = TempDir::with_prefix_in("templates-", sweep_folder)?;
        File::create_new(folder.path().join("imports"))?;
        Ok(Self { command: plan.command.clone(), templates: Vec::new(), unsafe_packages: Vec::new(), folder })
    }

    pub fn are_for(&self, plan: &Plan) -> bool {
        self.command == plan.command
    }

    /// Makes a template for the plan's GPU ready to start, unless there is one.
    ///
    /// `command_for` gives the command of a trial, from the plan, the trial's folder and the settings for forking.
    pub fn prepare(
        &mut self,
        plan: &Plan,
        protector: &Protector,
        command_for: impl FnOnce(&Plan, &Path, Forking) -> Command,
    ) -> io::Result<()> {
        if self.find(plan).is_some() {
            return Ok(());
        }
        let folder = TempDir::with_prefix_in("template-", &self.folder)?;
        let (requests, templates_end) = UnixDatagram::pair()?;

        let plan = Plan { batch: None, rehearsal: None, skips_evaluations: false, ..plan.clone() };
        let mut command = command_for(&plan, folder.path(), self.forking(templates_end, true));
        protector.apply_to_template(&mut command, folder.path());
        self.templates.push(Template {
            emulated_ranks: plan.emulated_ranks(),
            requests,
            unstarted: Some(command),
            session: None,
            trust: Trust::Untested,
            _folder: folder,
        });
        Ok(())
    }

    /// What lets the trial's command ask for a fork, or `None` if it must be a fresh process.
    pub fn offer(&self, plan: &Plan) -> Option<Forking> {
        let template = self.find(plan).filter(|template| matches!(template.trust, Trust::Untested | Trust::Earned))?;
        Some(self.forking(template.requests.try_clone().ok()?, false))
    }

    /// Whether the trial may have failed only because it was forked. If so, the next attempt will not.
    pub fn must_repeat(&mut self, plan: &Plan, run: &Run) -> bool {
        if let Some(package) = &run.hook_report.imported_too_early {
            self.unsafe_packages.push(package.clone());
            self.templates.clear();
            return true;
        }
        let Some(template) =
            self.templates.iter_mut().find(|template| template.emulated_ranks == plan.emulated_ranks())
        else {
            return false;
        };
        let has_unexplained_error =
            run.hook_report.failure.is_none() && matches!(run.error(), Some((Cause::Other | Cause::PerhapsMemory, _)));
        template.trust = template.trust.after_trial(run.hook_report.was_forked, has_unexplained_error);
        template.trust == Trust::InDoubt
    }

    /// Starts those that are not running yet. If one cannot start, its socket closes, and trials stay fresh.
    pub fn start(&mut self) {
        for template in &mut self.templates {
            if let Some(command) = template.unstarted.take() {
                template.session = spawn(command).ok();
            }
        }
    }

    /// Ends them all. Trials stay fresh from then on.
    pub fn stop(&mut self) {
        self.templates.iter_mut().for_each(Template::stop);
    }

    pub fn sessions(&self) -> Vec<u32> {
        self.templates.iter().filter_map(|template| template.session).collect()
    }

    fn find(&self, plan: &Plan) -> Option<&Template> {
        self.templates.iter().find(|template| template.emulated_ranks == plan.emulated_ranks())
    }

    fn forking(&self, socket: UnixDatagram, is_template: bool) -> Forking {
        Forking {
            is_template,
            socket: socket.into(),
            worker: process::id(),
            imports: self.folder.path().join("imports").to_string_lossy().into(),
            unsafe_packages: self.unsafe_packages.clone(),
        }
    }
}

impl Template {
    fn stop(&mut self) {
        if let Some(session) = self.session.take() {
            process_tree::kill_session(session);
        }
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        self.stop();
    }
}

fn spawn(mut command: Command) -> io::Result<u32> {
    // Python remembers what kind of file its streams are, so they must be pipes as a trial's are. The hook moves them.
    let (mut reader, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    threads::spawn(move || _ = io::copy(&mut reader, &mut io::sink()))?;
    process_tree::spawn_in_session(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_starts_python_itself_gets_a_template() {
        let starts_python = |command: &str| starts_python(&command.split(' ').map(String::from).collect::<Vec<_>>());
        for command in ["python train.py", ".venv/bin/python3.12 -m train", "env B={batch} python train.py"] {
            assert!(starts_python(command), "{command}");
        }
        for command in ["sh python.sh", "torchrun train.py", "uv run python train.py", "env -C run python train.py"] {
            assert!(!starts_python(command), "{command}");
        }
    }
}
