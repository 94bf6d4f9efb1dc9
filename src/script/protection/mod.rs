//! Keeps a trial from doing harm: it starts from the user's own files, sees all of its writes, leaves none of them, and
//! sends nothing.
//!
//! Files are protected in one of two ways. The [`overlay`] hides every write in a mount namespace. Where the kernel
//! allows no overlay, [`undo`] lets the writes happen, keeps a journal of them, and rolls them back. Under both, the
//! [`listener`] stops each system call that could do harm, in any program, and [`policy`] decides what becomes of it.

mod edits;
mod folders;
mod kept;
mod listener;
mod mounts;
mod network;
mod open_files;
mod overlay;
mod policy;
mod seal;
mod steps;
mod undo;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, io, mem};

use self::edits::EditedCopy;
use self::kept::Kept;
use self::listener::{Listener, lock};
use self::network::Network;
use self::overlay::{Overlay, OverlaySupport, Reach};
use self::policy::{Policy, Trial};
use self::seal::Seal;
use self::steps::{Action, Step};
use self::undo::{Undo, encode_path};
use super::hook::Guard;
use super::protection_request::ProtectionOutcome;
use super::{AllowedHost, Plan, Protection, ProtectionChoice, Run, Withheld};

/// These hand their command to a service, which starts it outside the protection.
const SLURM_LAUNCHERS: [&str; 3] = ["srun", "sbatch", "salloc"];
const LAUNCHER_ADVICE: &str = "take the launcher out of the command and let it start sweep's worker instead, as in \
                               sweep exec --launcher \"srun --gpus=1\" -- python train.py";
const INSTALL_FILTER: &str = "install a seccomp filter with a listener";

/// Chooses the protection for the worker's machine, and sets it up for each trial.
pub(super) struct Protector {
    overlay: Option<OverlaySupport>,
    /// With this and no overlay, trials run under undo.
    listener: Option<Listener>,
    policy: Arc<Mutex<Policy>>,
    working_folder: PathBuf,
    network: Vec<AllowedHost>,
    /// Those of the present trial, as are `steps`.
    edited: Vec<EditedCopy>,
    steps: Arc<[Step]>,
    /// What has not been sent with a trial yet.
    warnings: Vec<String>,
    withheld: BTreeSet<Withheld>,
}

impl Protector {
    /// The error says why the protection that was asked for is not possible. The worker must be in the user's folder.
    pub fn choose(plan: &Plan, sweep_folder: &Path) -> io::Result<Self> {
        let (request, working_folder) = (&plan.protection, env::current_dir()?);
        let kept = Kept::find(&request.keep, sweep_folder, &working_folder);
        let mut protector = Self {
            overlay: None,
            listener: None,
            policy: Arc::new(Mutex::new(Policy::new(kept.clone(), Network::new(&request.network)))),
            working_folder,
            network: request.network.clone(),
            edited: Vec::new(),
            steps: Arc::new([]),
            warnings: Vec::new(),
            withheld: BTreeSet::new(),
        };
        if request.choice != ProtectionChoice::None {
            refuse_launcher(&plan.command).and_then(|()| protector.probe(plan, &kept)).map_err(io::Error::other)?;
        }
        Ok(protector)
    }

    fn probe(&mut self, plan: &Plan, kept: &Kept) -> Result<(), String> {
        let listener = self.start_listener();
        let has_network = self.network.contains(&AllowedHost::All);
        let reach = if listener.is_ok() { Reach::Watched } else { Reach::Unwatched { has_network } };
        let probe_overlay = || OverlaySupport::probe(&self.working_folder, &plan.command, kept, reach);
        let not_possible = |kind: &str, cause: &str| format!("--protection {kind} is not possible here: {cause}");
        let last_resort = "--protection none runs the script unprotected, so that whatever it writes or sends stays";
        self.overlay = match (plan.protection.choice, &listener) {
            (ProtectionChoice::Undo, Ok(_)) => None,
            (ProtectionChoice::Undo, Err(cause)) => return Err(not_possible("undo", cause)),
            (ProtectionChoice::Overlay, Ok(_)) => {
                Some(probe_overlay().map_err(|cause| not_possible("overlay", &cause) + "; use --protection undo")?)
            }
            (_, Ok(_)) => probe_overlay().ok(),
            (_, Err(no_undo)) => Some(probe_overlay().map_err(|no_overlay| {
                let causes = [not_possible("overlay", &no_overlay), not_possible("undo", no_undo)].join("\n");
                format!("sweep cannot protect your files, so it did not start the script\n{causes}\n{last_resort}")
            })?),
        };
        if let (Err(cause), false) = (&listener, has_network) {
            self.warnings.push(format!(
                "trials have no network, not even for downloads, because sweep {cause}; --network all gives them all of it"
            ));
        }
        if let Some(support) = &self.overlay {
            undo::recover_beside_overlay(&support.store, &mut self.warnings);
        }
        self.listener = listener.ok();
        Ok(())
    }

    /// The error begins with "cannot".
    fn start_listener(&self) -> Result<Listener, String> {
        let listener =
            Listener::start(self.policy.clone()).map_err(|error| format!("cannot start a thread: {error}"))?;
        let steps = [
            Step::required(Action::InstallFilter(listener.filter_for_trial(false)), INSTALL_FILTER),
            Step::required(
                Action::TryWatchedCall,
                "watch a command's system calls, which takes Linux 5.5 and ptrace's rights",
            ),
        ];
        steps::run_in_child(&steps).map(|()| listener).map_err(|error| error.to_string())
    }

    fn in_force(&self) -> Protection {
        match (&self.overlay, &self.listener) {
            (Some(_), _) => Protection::Overlay,
            (None, Some(_)) => Protection::Undo,
            (None, None) => Protection::None,
        }
    }

    /// Lets trials write to another folder of sweep's own.
    pub fn let_through(&mut self, folder: &Path) {
        let (kept, folder) = (&mut lock(&self.policy).kept, folders::resolve(folder));
        if !kept.is_never_sealed(&folder) {
            kept.always.push(folder);
        }
    }

    /// Makes the copies that the plan's trial sees in place of the files of `--edit`.
    pub fn prepare_edits(&mut self, plan: &Plan, sweep_folder: &Path) -> io::Result<()> {
        self.edited = edits::write_copies(plan, sweep_folder)?;
        Ok(())
    }

    /// Protects one trial until [`Self::end`]. Returns false if it must wait, because another sweep's trial has the
    /// folder under undo.
    pub fn begin(&mut self, plan: &Plan) -> io::Result<bool> {
        let (mut kept, is_emulated) = (lock(&self.policy).kept.clone(), plan.emulation.is_some());
        let (mut overlay, mut steps) = (None, Vec::new());
        let undo = if self.in_force() == Protection::Undo {
            let Some(undo) = Undo::begin(&self.working_folder, &kept, &mut self.warnings)? else { return Ok(false) };
            Some(undo)
        } else if !undo::recover(&self.working_folder, &mut self.warnings)? {
            return Ok(false);
        } else if let Some(support) = &self.overlay {
            if is_emulated && self.listener.is_none() {
                // Nothing could seal them.
                kept = Kept { always: kept.always, ..Kept::default() };
                self.warnings.push("an estimate keeps no cache here, since it could hold a made-up value".into());
            }
            (overlay, steps) = Overlay::prepare(support, &kept, &self.edited).map(|(it, steps)| (Some(it), steps))?;
            let begin_undo = |_| Undo::begin_beside_overlay(&support.store, &kept, &mut self.warnings);
            self.listener.as_ref().map(begin_undo).transpose()?
        } else {
            None
        };
        let filter = self.listener.as_ref().map(|listener| listener.filter_for_trial(overlay.is_some()));
        steps.extend(filter.map(|filter| Step::required(Action::InstallFilter(filter), INSTALL_FILTER)));
        self.steps = steps.into();
        let seal = Seal::new(is_emulated);
        lock(&self.policy).trial = Some(Trial { overlay, undo, seal, warnings: BTreeSet::new() });
        Ok(true)
    }

    /// Makes `command` start under the present trial's protection.
    pub fn apply_to(&self, command: &mut Command) {
        steps::run_before(command, self.steps.clone());
    }

    /// Names the cause if it was the protection that kept the command from starting.
    pub fn explain(&self, spawn_error: io::Error) -> io::Error {
        steps::explain(&self.steps, spawn_error)
    }

    /// A template needs the listener, which blocks its writes and watches its forks.
    pub fn allows_templates(&self) -> bool {
        self.listener.is_some() || self.overlay.is_none()
    }

    pub fn apply_to_template(&self, command: &mut Command, template_folder: &Path) {
        if let Some(listener) = &self.listener {
            let action = Action::InstallFilter(listener.filter_for_template(template_folder));
            steps::run_before(command, Arc::new([Step::required(action, INSTALL_FILTER)]));
        }
    }

    pub fn hook_settings(&self) -> Guard {
        let policy = lock(&self.policy);
        let marker = policy.trial.as_ref().and_then(|trial| trial.overlay.as_ref()).map(Overlay::marker);
        Guard {
            kept: policy.kept.paths().map(|path| encode_path(path)).collect(),
            edited: self.edited.iter().map(|file| (encode_path(&file.original), encode_path(&file.copy))).collect(),
            overlay: self.overlay.is_some(),
            overlay_marker: marker.as_deref().map(encode_path),
            listener: self.listener.is_some(),
            network: self.network.clone(),
            launcher_advice: LAUNCHER_ADVICE,
        }
    }

    /// Must be called often while the trial runs. An error is the reason for which the trial cannot go on.
    pub fn check(&self) -> Result<(), String> {
        // The listener may be copying a large file.
        let Ok(mut policy) = self.policy.try_lock() else { return Ok(()) };
        let Some(Trial { overlay, undo, .. }) = &mut policy.trial else { return Ok(()) };
        undo.iter_mut().for_each(Undo::mark_alive);
        overlay.as_ref().map_or(Ok(()), Overlay::check)
    }

    /// Removes what the trial wrote. Its processes must all have ended. Returns whether it must run again, because its
    /// overlay lacked a copy that the next will have.
    pub fn end(&mut self) -> bool {
        self.steps = Arc::new([]);
        let mut policy = lock(&self.policy);
        let missing_copy = policy.trial.as_ref().and_then(|trial| trial.overlay.as_ref()?.missing_copy.clone());
        self.withheld = policy.end_trial(&mut self.warnings);
        missing_copy.zip(self.overlay.as_mut()).is_some_and(|(path, support)| support.add_foreign(path))
    }

    /// Adds to the run how its trial, which has just ended, was protected.
    pub fn report_on(&mut self, run: &mut Run) {
        let hook_loaded = run.hook_report.has_loaded;
        match (&self.overlay, run.error()) {
            (Some(support), _) => self.warnings.extend(support.advice_after(run)),
            (None, None) if hook_loaded => {
                let opened = &run.hook_report.opened_copies;
                self.warnings.extend(self.edited.iter().filter_map(|file| file.warning_unless_among(opened)));
            }
            (None, _) => {}
        }
        if let Some(Withheld { host, .. }) = self.withheld.first().filter(|_| run.error().is_some()) {
            self.warnings.push(format!(
                "a trial failed after sweep had blocked its connection to {}; --network allows one. If it was srun or \
                 another launcher that tried to connect, {LAUNCHER_ADVICE}",
                host.escape_debug()
            ));
        }
        run.hook_report.withheld.append(&mut self.withheld);
        run.protection = ProtectionOutcome {
            in_force: self.in_force(),
            missed_edits: !self.edited.is_empty() && self.overlay.is_none() && !hook_loaded,
            warnings: mem::take(&mut self.warnings),
        };
    }
}

impl Drop for Protector {
    fn drop(&mut self) {
        lock(&self.policy).clean_up_after_templates();
    }
}

fn refuse_launcher(command: &[String]) -> Result<(), String> {
    match super::program::name_in(command) {
        Some(name) if SLURM_LAUNCHERS.contains(&name) => {
            Err(format!("{name} would start the script where sweep cannot protect your files; {LAUNCHER_ADVICE}"))
        }
        _ => Ok(()),
    }
}
