//! Protects the user's files: a trial starts from the user's own state, sees all of its writes, and leaves none.
//!
//! There are two ways. The [`overlay`] hides every write in a mount namespace, whichever program makes it. Where the
//! kernel allows no overlay, [`undo`] lets the writes of Python happen, keeps a journal of them, and rolls them back.

mod edits;
mod folders;
mod hosts;
mod kept;
mod overlay;
mod undo;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, io};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::edits::EditedCopy;
pub(crate) use self::hosts::{AllowedHost, Withheld};
use self::overlay::{Occupant, Overlay, OverlaySupport};
use self::undo::Undo;
use super::{Plan, Run};
use crate::config::edit::Edit;

/// The value of `--protection`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ProtectionChoice {
    #[default]
    Auto,
    Overlay,
    Undo,
}

/// What the user asked for with `--protection`, `--keep`, `--edit` and `--network`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProtectionRequest {
    pub choice: ProtectionChoice,
    pub keep: Vec<String>,
    /// They still hold the placeholder for the batch.
    pub edits: Vec<Edit>,
    pub network: Vec<AllowedHost>,
}

/// The protection that a trial ran under, from the weakest to the strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Protection {
    #[default]
    None,
    Undo,
    Overlay,
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Undo => "undo",
            Self::Overlay => "overlay",
        })
    }
}

/// How a trial was protected.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProtectionOutcome {
    pub in_force: Protection,
    /// What the user must be told, such as where an original is that could not be put back.
    pub warnings: Vec<String>,
}

/// Chooses the protection for the worker's machine, and sets it up for each trial.
pub(super) struct Protector {
    choice: ProtectionChoice,
    /// `None` means that trials run under undo.
    overlay: Option<OverlaySupport>,
    /// The paths whose changes stay: sweep's own folder, the caches, and those of `--keep`.
    kept: Vec<PathBuf>,
    working_folder: PathBuf,
    network: Vec<AllowedHost>,
    /// Those of the present trial.
    edited: Vec<EditedCopy>,
    /// Warnings that have not been sent with a trial yet.
    warnings: Vec<String>,
}

impl Protector {
    /// Tries the overlay, unless undo was asked for. The worker must already be in the user's folder.
    pub fn choose(plan: &Plan, sweep_folder: &Path) -> io::Result<Self> {
        let working_folder = env::current_dir()?;
        let kept = kept::paths(&plan.protection.keep, sweep_folder, &working_folder);
        let probe = || OverlaySupport::probe(&working_folder, &plan.command, &kept);
        let choice = plan.protection.choice;
        let overlay = match choice {
            ProtectionChoice::Auto => probe().ok(),
            ProtectionChoice::Undo => None,
            ProtectionChoice::Overlay => Some(probe().map_err(|cause| {
                io::Error::other(format!("--protection overlay is not possible here: {cause}; use --protection undo"))
            })?),
        };
        let network = plan.protection.network.clone();
        Ok(Self { choice, overlay, kept, working_folder, network, edited: Vec::new(), warnings: Vec::new() })
    }

    /// Makes the copies that the plan's trial sees in place of the files of `--edit`.
    pub fn prepare_edits(&mut self, plan: &Plan, sweep_folder: &Path) -> io::Result<()> {
        self.edited = edits::write_copies(plan, sweep_folder)?;
        Ok(())
    }

    /// Protects one trial. Returns `None` if it must wait, because another sweep's trial has the folder under undo.
    pub fn begin(&mut self) -> io::Result<Option<Guard>> {
        let Some(support) = &self.overlay else {
            return Ok(Undo::begin(&self.working_folder, &mut self.warnings)?.map(Guard::Undo));
        };
        let is_free = undo::recover(&self.working_folder, &mut self.warnings)?;
        let prepare = || Overlay::prepare(support, &self.kept, &self.edited, Occupant::Trial).map(Guard::Overlay);
        is_free.then(prepare).transpose()
    }

    /// Lets a template's forks enter the protection of the trials that begin from now on.
    pub fn allow_forks(&mut self) -> io::Result<()> {
        self.overlay.as_mut().map_or(Ok(()), |support| support.share_user_namespace(&self.kept))
    }

    /// Protects a template until the guard is dropped. Undo needs none, since the hook refuses a template's writes.
    pub fn begin_template(&self) -> io::Result<Option<Guard>> {
        let prepare = |support| Overlay::prepare(support, &self.kept, &[], Occupant::Template).map(Guard::Overlay);
        self.overlay.as_ref().map(prepare).transpose()
    }

    /// What hook/sweep_hook/guard/ needs to know.
    pub fn hook_settings(&self, guard: Option<&Guard>) -> Value {
        let kept: Vec<String> = self.kept.iter().map(|path| undo::encode_path(path)).collect();
        let journal = match guard {
            Some(Guard::Undo(undo)) => Some(undo::encode_path(undo.journal_path())),
            _ => None,
        };
        let edited = edits::hook_settings(&self.edited);
        json!({ "kept": kept, "journal": journal, "edited": edited, "overlay": self.overlay.is_some(), "network": self.network })
    }

    /// Removes what the trial wrote. Its processes must all have ended.
    pub fn end(&mut self, guard: Guard) {
        match guard {
            Guard::Overlay(overlay) => overlay.end(&mut self.warnings),
            Guard::Undo(undo) => undo.end(&mut self.warnings),
        }
    }

    /// Changes to undo if the overlay has just failed the script in a way that the probe could not foresee. Returns
    /// whether it did, in which case the trial must run again.
    pub fn fall_back_after(&mut self, run: &Run, hook_loaded: bool) -> bool {
        // Without the hook, undo would protect nothing.
        let can_fall_back = self.choice == ProtectionChoice::Auto && self.overlay.is_some() && hook_loaded;
        if !can_fall_back || !overlay::failed_on_foreign_owner(run) {
            return false;
        }
        self.overlay = None;
        self.warnings.push(
            "the script writes to a file or folder of another owner or group, which the overlay cannot copy; the \
             trial was run again with --protection undo"
                .into(),
        );
        true
    }

    /// Says how the trial that has just ended was protected.
    pub fn outcome(&mut self, run: &Run, hook_loaded: bool) -> ProtectionOutcome {
        let in_force = match &self.overlay {
            Some(support) => {
                self.warnings.extend(support.advice_after(run));
                Protection::Overlay
            }
            None if hook_loaded => {
                if run.error().is_none() {
                    self.warnings.extend(self.edited.iter().filter_map(EditedCopy::warning_if_unopened));
                }
                Protection::Undo
            }
            None => Protection::None,
        };
        ProtectionOutcome { in_force, warnings: std::mem::take(&mut self.warnings) }
    }
}

/// The protection of one running trial. It must be handed to [`Protector::end`].
pub(super) enum Guard {
    Overlay(Overlay),
    Undo(Undo),
}

impl Guard {
    /// Makes `command` start under this protection.
    pub fn apply_to(&self, command: &mut Command) {
        if let Self::Overlay(overlay) = self {
            overlay.apply_to(command);
        }
    }

    /// Names the cause if it was the protection that kept the command from starting.
    pub fn explain(&self, spawn_error: io::Error) -> io::Error {
        match self {
            Self::Overlay(overlay) => overlay.explain(spawn_error),
            Self::Undo(_) => spawn_error,
        }
    }

    /// Must be called often while the trial runs. An error is the reason for which the trial cannot go on.
    pub fn check(&mut self) -> Result<(), String> {
        match self {
            Self::Overlay(overlay) => overlay.check_room(),
            Self::Undo(undo) => {
                undo.mark_alive();
                Ok(())
            }
        }
    }
}
