//! A user's project, home and temporary folders, all inside one scratch folder.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{self, Run, column, wait_until};

pub const PROTECTIONS: [&str; 2] = ["overlay", "undo"];
const NOBODY: u32 = 65534;
/// If root runs the tests, the ordinary user is in this group too.
pub const LAB: u32 = 54320;
const IMPORTS: &str = "import glob, json, logging, os, pathlib, shutil, subprocess, sys, tempfile, time\n";

pub fn is_root() -> bool {
    own_id() == 0
}

fn own_id() -> u32 {
    // SAFETY: `geteuid` takes no argument and cannot fail.
    unsafe { libc::geteuid() }
}

/// The ids to test as. The last is always an ordinary user.
pub fn users() -> Vec<u32> {
    if is_root() { vec![0, NOBODY] } else { vec![own_id()] }
}

pub fn ordinary_user() -> u32 {
    if is_root() { NOBODY } else { own_id() }
}

/// A new project for each user and protection.
pub fn each_project() -> impl Iterator<Item = Project> {
    users().into_iter().flat_map(|user| PROTECTIONS.map(|protection| Project::new(user, protection)))
}

/// For each path its mode, its owner, its link or else its inode, and for a file its content and date.
pub type Snapshot = BTreeMap<PathBuf, String>;

pub struct Project {
    root: TempDir,
    pub user: u32,
    pub protection: &'static str,
    pub python: String,
}

impl Project {
    pub fn new(user: u32, protection: &'static str) -> Self {
        let root = TempDir::new().unwrap();
        // An ordinary user may be unable to reach the build folder, or the Python that the other tests use.
        let program = root.path().join("sweep");
        fs::hard_link(support::program(), &program)
            .or_else(|_| fs::copy(support::program(), &program).map(drop))
            .unwrap();
        let mut project = Self { root, user, protection, python: support::scripts::python() };
        for folder in ["project", "home", "tmp", "elsewhere", "marks", "logs", "scripts"] {
            fs::create_dir(project.root().join(folder)).unwrap();
        }
        project.give_to_user();
        if !project.can_import("json") {
            project.python = "/usr/bin/python3".into();
        }
        project.write("results.csv", "mine");
        project
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// `name` is relative to the project's folder, so the others are `../home`, `../marks` and so on.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join("project").join(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
        self.give_to_user();
    }

    fn give_to_user(&self) {
        fs::set_permissions(self.root(), Permissions::from_mode(0o755)).unwrap();
        for path in walk(self.root()).iter().filter(|path| !path.ends_with("sweep")) {
            if path.symlink_metadata().is_ok_and(|file| file.uid() != self.user) {
                lchown(path, Some(self.user), Some(self.user)).unwrap();
            }
        }
    }

    /// A program that runs as the user, in the project, with nothing of the test's environment but PATH.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.path(".")).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("HOME", self.root().join("home")).env("TMPDIR", self.root().join("tmp"));
        if self.user != own_id() {
            let user = self.user;
            // SAFETY: the one pointer is to a constant, and these calls are safe between fork and exec.
            unsafe {
                command.pre_exec(move || {
                    let has_failed =
                        libc::setgroups(1, &LAB) != 0 || libc::setgid(user) != 0 || libc::setuid(user) != 0;
                    if has_failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
                })
            };
        }
        command
    }

    pub fn can_import(&self, module: &str) -> bool {
        let code = format!("import importlib.util; assert importlib.util.find_spec('{module}')");
        self.program(&self.python).args(["-B", "-c", &code]).output().is_ok_and(|output| output.status.success())
    }

    /// Runs Python without sweep.
    #[track_caller]
    pub fn prepare(&self, code: &str) {
        Run::of(self.program(&self.python).args(["-B", "-c", &format!("{IMPORTS}{code}")])).exits(0);
    }

    /// The words of sweep's command line, for a script whose first argument is the batch.
    pub fn words(&self, subcommand: &str, flags: &str, code: &str) -> Vec<String> {
        let scripts = self.root().join("scripts");
        let script = scripts.join(format!("{}.py", scripts.read_dir().unwrap().count()));
        fs::write(&script, format!("{IMPORTS}{code}")).unwrap();
        self.words_for(subcommand, flags, [&*self.python, script.to_str().unwrap(), "{batch}"])
    }

    fn words_for<'a>(&self, subcommand: &str, flags: &str, command: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let logs = if flags.contains("--logs") { "" } else { "--logs ../logs" };
        let usual = format!("--device cpu --format json {logs} --keep ../marks --protection {}", self.protection);
        let words = shlex::split(&format!("'{}/sweep' {subcommand} {usual} {flags} --", self.root().display()));
        words.unwrap().into_iter().chain(command.into_iter().map(String::from)).collect()
    }

    pub fn command(&self, subcommand: &str, flags: &str, code: &str) -> Command {
        self.command_of(&self.words(subcommand, flags, code))
    }

    /// `sweep exec` of a command that is given word by word.
    pub fn exec_command<'a>(&self, flags: &str, command: impl IntoIterator<Item = &'a str>) -> Command {
        self.command_of(&self.words_for("exec", flags, command))
    }

    fn command_of(&self, words: &[String]) -> Command {
        let mut command = self.program(&words[0]);
        command.args(&words[1..]).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Two trials in a row.
    pub fn exec(&self, flags: &str, code: &str) -> Run {
        // A script whose memory does not grow with the batch gets no recommendation, and sweep exits with 1.
        let code = format!("batch = b'x' * (int(os.environ['SWEEP_BATCH']) << 24)\n{code}");
        Run::of(&mut self.command("exec", &format!("--batch-sizes 1 2 {flags}"), &code))
    }

    /// Starts a sweep of one trial that runs `code` and then waits for the file `../marks/go`. Returns once it waits,
    /// with the worker's process id.
    pub fn start_and_pause(&self, flags: &str, code: &str) -> (Child, u32) {
        let pause = "open('../marks/new', 'w').write(str(os.getppid())); os.rename('../marks/new', '../marks/paused')\n\
                     while not os.path.exists('../marks/go'): time.sleep(0.01)";
        let flags = format!("--batch-sizes 1 --watch 600 {flags}");
        let sweep = self.command("exec", &flags, &format!("{code}\n{pause}")).spawn().unwrap();
        wait_until(|| self.path("../marks/paused").exists());
        let worker = self.read("../marks/paused").parse().unwrap();
        fs::remove_file(self.path("../marks/paused")).unwrap();
        (sweep, worker)
    }

    /// Checks that every trial passed under this project's protection, with no warning about files.
    #[track_caller]
    pub fn assert_passed(&self, run: Run) -> Value {
        let report = run.exits(0).json();
        assert!(column(&report, "status").as_array().unwrap().iter().all(|status| status == "ok"), "{report:#}");
        assert_eq!(report["protection"], self.protection, "{report:#}");
        let warnings = report["warnings"].as_array().unwrap();
        assert!(warnings.iter().all(|text| text.as_str().unwrap().contains("memory")), "{warnings:?}");
        report
    }

    /// Everything that a trial must leave as it was.
    pub fn snapshot(&self) -> Snapshot {
        let paths = ["project", "home", "tmp", "elsewhere"].iter().flat_map(|folder| walk(&self.root().join(folder)));
        paths.filter_map(|path| Some((path.strip_prefix(self.root()).ok()?.to_owned(), describe(&path)?))).collect()
    }

    #[track_caller]
    pub fn assert_unchanged(&self, before: &Snapshot, case: &str) {
        let after = self.snapshot();
        let changed = before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path));
        let changes: Vec<_> = changed.map(|path| (path, before.get(path), after.get(path))).collect();
        assert!(changes.is_empty(), "{case}, as user {} under {}: {changes:#?}", self.user, self.protection);
    }
}

/// `path` and everything in it.
pub fn walk(path: &Path) -> Vec<PathBuf> {
    let children = if path.is_symlink() { None } else { path.read_dir().ok() };
    let inside = children.into_iter().flatten().flatten().flat_map(|entry| walk(&entry.path()));
    [path.to_owned()].into_iter().chain(inside).collect()
}

fn describe(path: &Path) -> Option<String> {
    let file = path.symlink_metadata().ok()?;
    let details = if file.is_file() {
        let content = String::from_utf8_lossy(&fs::read(path).ok()?).into_owned();
        format!("inode {}, {} links, {:?}, {content:?}", file.ino(), file.nlink(), file.modified().ok()?)
    } else {
        format!("{:?}", fs::read_link(path).ok().ok_or(file.ino()))
    };
    Some(format!("mode {:o}, of {}:{}, {details}", file.mode(), file.uid(), file.gid()))
}
