//! What the listener does about each call of a trial or a template.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io, process};

use libc::c_int;
use rustix::io::Errno;

use super::Withheld;
use super::kept::Kept;
use super::listener::{Address, Call, Change, Effect, Judge, Location, Namespaces, Template, Verdict};
use super::network::Network;
use super::overlay::Overlay;
use super::seal::Seal;
use super::undo::Undo;
use crate::script::process_tree;

/// A template finds this file in its folder after a write of its was blocked, and leaves that import to the trials.
/// It is no setting, because it arrives while the template runs.
const BLOCKED_WRITE_MARK: &str = "blocked-write";
const SHARED_MEMORY: &str = "/dev/shm";

pub(super) struct Policy {
    pub kept: Kept,
    network: Network,
    pub trial: Option<Trial>,
    /// What the templates have made in /dev/shm, as OpenMP does when it is loaded.
    templates_shared_memory: BTreeSet<PathBuf>,
}

/// The protection of the trial that is running.
pub(super) struct Trial {
    pub overlay: Option<Overlay>,
    /// Under the overlay it has only what gets past that: /dev/shm, and what the seal drops.
    pub undo: Option<Undo>,
    pub seal: Seal,
    pub warnings: BTreeSet<String>,
}

impl Policy {
    pub fn new(kept: Kept, network: Network) -> Self {
        Self { kept, network, trial: None, templates_shared_memory: BTreeSet::new() }
    }

    /// The templates must have ended.
    pub fn clean_up_after_templates(&mut self) {
        self.templates_shared_memory.iter().for_each(|path| _ = fs::remove_file(path));
    }

    /// Removes what the trial wrote, and returns its connections that were blocked. Its processes must have ended.
    pub fn end_trial(&mut self, warnings: &mut Vec<String>) -> BTreeSet<Withheld> {
        if let Some(Trial { overlay, undo, mut seal, warnings: of_trial }) = self.trial.take() {
            warnings.extend(of_trial);
            if let Some(mut undo) = undo {
                seal.keep_finished_files(&mut undo.recorder, &self.kept);
                undo.end(warnings);
            }
            let unfinished = overlay.map(|overlay| overlay.end(warnings)).unwrap_or_default();
            warnings.extend(seal.end(&unfinished, &self.kept));
        }
        self.network.end_trial()
    }

    fn answer_request(&mut self, thread: u32, request: &str) -> io::Result<Verdict> {
        let answer = match request.split('/').collect::<Vec<_>>()[..] {
            ["is-present"] => true,
            ["allow-next-connection"] => {
                self.network.allow_next_connection(thread);
                true
            }
            ["is-own-server", port, ip] => {
                let peer = ip.parse().ok().zip(port.parse().ok()).map(|(ip, port)| SocketAddr::new(ip, port));
                peer.is_some_and(|peer| self.network.is_own_server(thread, peer))
            }
            ["revoke-network-allowance"] => {
                self.network.revoke_allowance();
                true
            }
            ["seal-kept-paths"] => {
                if let Some(Trial { overlay, undo: Some(undo), seal, .. }) = &mut self.trial {
                    seal.close(&mut undo.recorder, overlay.as_mut(), &self.kept);
                }
                true
            }
            _ => false,
        };
        if answer { Ok(Verdict::Done) } else { Err(Errno::NOENT.into()) }
    }

    fn judge_change(&mut self, thread: u32, template: Option<&Template>, change: &Change) -> io::Result<Verdict> {
        if change.locations().all(|location| is_system_file(&location.path)) || change.location.is_read_only() {
            return Ok(Verdict::Proceed);
        }
        match (template, &mut self.trial) {
            (Some(template), _) => self.judge_templates_change(template, change).map(|()| Verdict::Proceed),
            (None, Some(trial)) if opens_shared_memory_of_cuda(change) && !trial.has_made(&change.location) => {
                Ok(Verdict::Proceed)
            }
            (None, Some(trial)) => trial.before_change(thread, change, &self.kept),
            (None, None) => Err(Errno::PERM.into()),
        }
    }

    /// The trials that are forked from a template would not see its writes, or would all see the same.
    fn judge_templates_change(&mut self, template: &Template, change: &Change) -> io::Result<()> {
        let is_new_shared_memory = |location: &&Location| {
            let is_folder = change.effect == Effect::Create;
            !location.exists && !is_folder && location.path.parent() == Some(Path::new(SHARED_MEMORY))
        };
        self.templates_shared_memory.extend(change.locations().filter(is_new_shared_memory).map(|it| it.path.clone()));
        let may_change = |path: &Path| self.kept.contains(path) || self.templates_shared_memory.contains(path);
        let makes_folder_for_cache = change.effect == Effect::Create && self.kept.has_path_in(&change.location.path);
        if makes_folder_for_cache || change.locations().all(|location| may_change(&location.path)) {
            return Ok(());
        }
        File::create(template.folder.join(BLOCKED_WRITE_MARK))?;
        Err(Errno::ACCESS.into())
    }

    /// A script's `pkill python` would end the user's other jobs.
    fn judge_signal(&mut self, thread: u32, target: c_int) -> io::Result<()> {
        // A process with ids of its own, as in a container, can name only its own kind.
        let namespace_of = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let is_allowed = match target {
            -1 => false,
            0 => true,
            _ => process_tree::all_descend_from_worker(target),
        };
        if is_allowed || namespace_of(thread) != namespace_of(process::id()) {
            return Ok(());
        }
        if let Some(trial) = &mut self.trial {
            trial.warnings.insert("a trial's signal to a process that it had not started was not sent".into());
        }
        Err(Errno::PERM.into())
    }
}

impl Judge for Policy {
    fn judge(&mut self, thread: u32, template: Option<&Template>, call: Call) -> io::Result<Verdict> {
        match call {
            Call::Harmless => {}
            Call::Request(request) => return self.answer_request(thread, &request),
            Call::Change(change) => return self.judge_change(thread, template, &change),
            Call::Signal { target } => self.judge_signal(thread, target)?,
            Call::Connect { socket, address } => self.network.judge_connection(thread, socket, &address)?,
            Call::SendTo { socket, addresses } => {
                addresses.iter().try_for_each(|address| self.network.judge_sending(thread, socket, address))?;
            }
            Call::Serve { socket, address } => {
                self.network.on_serve(thread, socket, address.as_ref());
                if let Some(Address::File(file)) = address
                    && !file.exists
                {
                    let change = Change { effect: Effect::Create, location: *file, destination: None };
                    self.judge_change(thread, template, &change)?;
                }
            }
        }
        Ok(Verdict::Proceed)
    }

    fn on_start(&mut self, namespaces: Namespaces) {
        if let Some(Trial { overlay: Some(overlay), .. }) = &mut self.trial {
            overlay.namespaces = Some(namespaces);
        }
    }

    fn file_events(&self) -> Option<Arc<OwnedFd>> {
        self.trial.as_ref()?.undo.as_ref()?.recorder.file_events()
    }

    fn on_file_events(&mut self) {
        if let Some(Trial { undo: Some(undo), .. }) = &mut self.trial {
            undo.recorder.catch_up();
        }
    }
}

impl Trial {
    fn before_change(&mut self, thread: u32, change: &Change, kept: &Kept) -> io::Result<Verdict> {
        // A user namespace knows no other user or group, so `chgrp` and `cp -a` would fail in a lab's folder.
        let has_user_namespace = self.overlay.as_ref().is_some_and(|overlay| overlay.has_user_namespace);
        if has_user_namespace && change.effect == (Effect::SetAttributes { shares: true }) {
            return Ok(Verdict::Done);
        }
        let (old, new) = (self.real_path(&change.location), change.destination.as_ref().map(|to| self.real_path(to)));
        let changed = change.destination.as_ref().unwrap_or(&change.location);
        self.seal.on_change(new.as_ref().unwrap_or(&old).as_ref().unwrap_or(&changed.path), kept);
        if let Some(overlay) = self.overlay.as_mut().filter(|_| old.is_none()) {
            overlay.before_change(change)?;
        }

        let is_undone = |path: &&Path| !is_system_file(path) && !self.seal.lets_stay(path, kept);
        let Some(Undo { recorder, .. }) = &mut self.undo else { return Ok(Verdict::Proceed) };
        recorder.on_call_of(thread);
        if change.location.is_descriptor && change.destination.is_none() {
            recorder.before_change_through_descriptor(old.as_deref().filter(is_undone), &change.location.status)?;
        }
        match (old.as_deref(), new) {
            (old, Some(new)) => {
                let new = new.as_deref().filter(is_undone);
                // A kept file that moves to a protected path must go back too, or it would be lost.
                recorder.before_new_name(
                    thread,
                    change.effect,
                    old.filter(|old| new.is_some() || is_undone(old)),
                    new,
                )?;
            }
            (Some(path), None) if is_undone(&path) => return recorder.before_change(thread, change.effect, path),
            (Some(path), None) if matches!(change.effect, Effect::Write { .. }) => recorder.before_kept_write(path)?,
            _ => {}
        }
        Ok(Verdict::Proceed)
    }

    fn has_made(&self, location: &Location) -> bool {
        self.undo.as_ref().is_some_and(|undo| undo.recorder.was_absent(&location.path))
    }

    /// The worker's path to the location. `None` if only the trial can see what is written there.
    fn real_path(&self, location: &Location) -> Option<PathBuf> {
        if location.is_at(&location.path) {
            return Some(location.path.clone());
        }
        let is_covered = self.overlay.is_some() && location.is_in_overlay();
        let path = if is_covered { None } else { location.path_outside_callers_mounts() };
        path.filter(|path| !self.overlay.as_ref().is_some_and(|overlay| overlay.stores(path)))
    }
}

/// The kernel's own files and the devices hold no data.
fn is_system_file(path: &Path) -> bool {
    let is_in_system_folder = ["/dev", "/proc", "/sys"].iter().any(|folder| path.starts_with(folder));
    !path.is_absolute() || (is_in_system_folder && !path.starts_with(SHARED_MEMORY))
}

/// NVIDIA's MPS talks to its clients through these files, so a trial must write to the real ones.
fn opens_shared_memory_of_cuda(change: &Change) -> bool {
    let is_named_so = change.location.path.as_os_str().as_encoded_bytes().starts_with(b"/dev/shm/cuda.shm.");
    is_named_so && change.effect == Effect::Write { opened: true, emptied: false }
}
