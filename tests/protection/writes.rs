//! What scripts write, and where.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use crate::project::{Project, each_project, ordinary_user, users};
use crate::support::scripts::log_of;
use crate::support::{Run, assert_has, trial};

/// The folder that tests/cases/files.json expects.
pub const FOLDER: &str = "
import sqlite3
os.mkdir('out')
for name in 'out/ck1.pt out/ck2.pt out/ck3.pt out/log.txt d.bz2 a.npy a.npz a.bin code.zip'.split():
    pathlib.Path(name).write_text('my ' + name)
json.dump({'epoch': 7}, open('state.json', 'w'))
database = sqlite3.connect('m.db'); database.execute('create table m(x)'); database.commit()
os.symlink('out/ck3.pt', 'latest')";

/// Each of these also checks that the script sees what it did.
const HARDER_CASES: [(&str, &str); 15] = [
    (
        "write_after_rename",
        "os.rename('out', 'old'); open('old/log.txt', 'a').write('!'); assert open('old/log.txt').read() == 'my out/log.txt!'",
    ),
    (
        "write_through_links",
        "os.link('a.bin', 'b'); open('b', 'w').write('x'); open('latest', 'w').write('x'); assert open('out/ck3.pt').read() == 'x'",
    ),
    (
        "swap",
        "os.rename('a.bin', 't'); os.rename('a.npy', 'a.bin'); os.rename('t', 'a.npy'); assert open('a.bin').read() == 'my a.npy'",
    ),
    (
        "folder_to_link",
        "shutil.rmtree('out'); os.symlink('../elsewhere', 'out'); assert os.listdir('out') == ['ck1.pt']",
    ),
    (
        "file_to_folder",
        "os.remove('a.bin'); os.mkdir('a.bin'); open('a.bin/x', 'x'); shutil.rmtree('out'); open('out', 'x')",
    ),
    ("read_only", "os.makedirs('new/a'); open('new/a/x', 'x'); os.chmod('new/a', 0); os.chmod('out', 0o500)"),
    (
        "descriptors",
        "d = os.open('out', os.O_RDONLY); os.open('log.txt', os.O_WRONLY | os.O_TRUNC, dir_fd=d); os.fchmod(os.open('a.bin', os.O_RDONLY), 0o600); assert not os.path.getsize('out/log.txt')",
    ),
    (
        "old_dates",
        "shutil.copy2('a.bin', 'copy'); os.utime('copy', (1, 1)); os.utime('a.npy', (1, 1)); os.truncate('a.npz', 1)",
    ),
    ("odd_names", "os.rename('a.bin', b'\\xff \\n,:'); open('\u{e9}' * 120, 'x'); os.replace('\u{e9}' * 120, 'a.npy')"),
    (
        "database",
        "import sqlite3; c = sqlite3.connect('m.db'); c.execute('pragma journal_mode=wal'); c.execute('insert into m values (1)'); c.commit(); assert len(c.execute('select * from m').fetchall()) == 1; os._exit(0)",
    ),
    (
        "other_folders",
        "[open(os.path.expandvars(f + '/new'), 'x') for f in ('$HOME', '$TMPDIR')]; os.replace('../elsewhere/ck1.pt', 'a.bin'); os.replace(tempfile.mkstemp()[1], 'a.npy')",
    ),
    (
        "shell_tools",
        "subprocess.run('tar cf a.tar out; rm -rf out; tar xf a.tar; cp -a out copy; sed -i s/my/our/ a.bin; ln -sf a.bin latest; mkfifo pipe; touch a.npy; truncate -s 0 a.npz', shell=True, check=True)",
    ),
    (
        "through_proc",
        "f = open('a.bin'); open(f'/proc/self/fd/{f.fileno()}', 'w').write('x'); open('/proc/self/cwd/a.npy', 'w'); os.symlink(os.path.abspath('out'), 'link'); os.remove('link/../out/ck1.pt'); assert open('a.bin').read() == 'x'",
    ),
    (
        "whole_folder",
        "subprocess.run('mkfifo pipe; cat pipe & echo x > pipe; wait; chmod -R g+rX .; cp -r . ../elsewhere/code; find . -mindepth 1 -delete', shell=True, check=True)",
    ),
    (
        "own_module",
        "sys.path.insert(0, '.'); open('made.py', 'w').write('batch = ' + sys.argv[1]); import made; assert made.batch == int(sys.argv[1])",
    ),
];

/// The names and the code of the cases that the project's user can run.
pub fn cases(project: &Project) -> BTreeMap<String, String> {
    let mut cases: BTreeMap<String, String> = serde_json::from_str(include_str!("../cases/files.json")).unwrap();
    cases.extend(HARDER_CASES.map(|(name, code)| (name.into(), code.into())));
    // The user who runs the tests has NumPy. The second user may have only the system's Python.
    let lacks_numpy = project.user != users()[0] && !project.can_import("numpy");
    cases.retain(|_, code| !(lacks_numpy && code.contains("numpy")));
    cases
}

fn runs_every_case(protection: &'static str) {
    for user in users() {
        let project = Project::new(user, protection);
        project.write("../elsewhere/ck1.pt", "another run");
        project.prepare(FOLDER);
        let before = project.snapshot();
        for (name, code) in &cases(&project) {
            println!("{name} as user {user}");
            project.assert_passed(project.exec("", code));
            project.assert_unchanged(&before, name);
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn under_the_overlay_every_case_runs_twice_and_leaves_nothing() {
    runs_every_case("overlay");
}

#[test]
#[ignore = "needs Python"]
fn under_undo_every_case_runs_twice_and_leaves_nothing() {
    runs_every_case("undo");
}

#[test]
#[ignore = "needs Python"]
fn caches_and_kept_paths_go_through_even_if_they_are_new() {
    let script = "
assert os.path.exists('data/cache') == (sys.argv[1] == '2')
for folder in ['hf/hub', 'hf/runs', '~/.cache/torch/hub', '~/.cache/runs', '~/.triton/cache', 'data/cache', 'data/raw', 'old']:
    folder = os.path.expanduser(folder)
    os.makedirs(folder, exist_ok=True)
    open(folder + '/file', 'a').write(sys.argv[1])
open('index.new', 'w').write(sys.argv[1]); os.replace('index.new', 'index')";
    for project in each_project() {
        project.write("old/file", "0");
        project.write("index", "0");
        let flags = "--batch-sizes 1 2 --keep data/cache --keep old --keep index --logs logs --output report.json";
        let mut command = project.command("exec", flags, script);
        Run::of(command.env("HF_HOME", project.path("hf"))).exits(0);
        for kept in ["hf/hub", "../home/.cache/torch/hub", "../home/.triton/cache", "data/cache"] {
            assert_eq!(project.read(&format!("{kept}/file")), "12", "{kept}");
        }
        assert_eq!([project.read("old/file"), project.read("index")], ["012", "2"]);
        for gone in ["hf/runs", "../home/.cache/runs", "data/raw", "index.new"] {
            assert!(!project.path(gone).exists(), "{gone}");
        }
        assert_eq!(project.path("logs").read_dir().unwrap().count(), 2);
        assert_has(&project.read("report.json"), &[&format!("\"protection\": \"{}\"", project.protection)]);
        assert!(!project.read("report.json").contains("not removed"));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_project_inside_a_cache_is_protected_also_behind_a_launcher() {
    for project in each_project() {
        let before = project.snapshot();
        let mut command =
            project.command("exec", "--batch-sizes 1 2 --launcher 'env -C /'", "os.remove('results.csv')");
        project.assert_passed(Run::of(command.env("HF_HUB_CACHE", project.path("."))));
        project.assert_unchanged(&before, "a project in a cache");
    }
}

#[test]
#[ignore = "needs Python"]
fn the_script_keeps_its_user_and_reaches_devices_shared_memory_and_an_allowed_socket() {
    for project in each_project() {
        let _listener = UnixListener::bind(project.path("../elsewhere/socket")).unwrap();
        std::fs::set_permissions(project.path("../elsewhere/socket"), PermissionsExt::from_mode(0o777)).unwrap();
        let script = format!(
            "import multiprocessing, socket\n\
             assert os.getuid() == os.stat('results.csv').st_uid == {}\n\
             open('/dev/null', 'w').write('x')\n\
             multiprocessing.Lock()\n\
             socket.socket(socket.AF_UNIX).connect('../elsewhere/socket')",
            project.user
        );
        let flags = format!("--network '{}'", project.path("../elsewhere/socket").display());
        project.assert_passed(project.exec(&flags, &script));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_module_is_compiled_once_for_all_trials_and_leaves_no_pycache() {
    // Python warns of the comparison when it compiles it, but not when it loads the bytecode.
    for project in each_project() {
        project.prepare("open('model.py', 'w').write('x = 1 is 1'); os.utime('model.py', (1e9, 1e9))");
        let before = project.snapshot();
        let report = project.assert_passed(project.exec("", "sys.path.insert(0, '.'); import model"));
        let was_compiled = [1, 2].map(|batch| log_of(trial(&report, batch)).contains("SyntaxWarning"));
        assert_eq!(was_compiled, [true, false]);
        project.assert_unchanged(&before, "an import");
    }
}

#[test]
#[ignore = "needs Python"]
fn undo_writes_in_place_in_a_read_only_folder_and_still_restores() {
    let project = Project::new(ordinary_user(), "undo");
    project.write("locked/log", "mine");
    project.prepare("os.chmod('locked', 0o555)");
    let script = "assert open('locked/log').read() == 'mine'; open('locked/log', 'w').write('new')";
    project.assert_passed(project.exec("", script));
    assert_eq!(project.read("locked/log"), "mine");
    project.prepare("os.chmod('locked', 0o755)");
}

#[test]
#[ignore = "needs Python"]
fn a_write_through_an_old_descriptor_does_not_reach_the_saved_original() {
    let project = Project::new(ordinary_user(), "undo");
    let script =
        "old = open('results.csv'); os.remove('results.csv'); open(f'/dev/fd/{old.fileno()}', 'w').write('new')";
    let before = project.snapshot();
    project.assert_passed(project.exec("", script));
    project.assert_unchanged(&before, "an old descriptor");
}

#[test]
#[ignore = "needs Python"]
fn a_file_with_several_names_comes_back_under_all_of_them() {
    let commands = [
        "echo new > out/best.pt; echo newer > out/last.pt",
        "echo new > out/best.pt; chmod 755 out; rm out/best.pt",
        "echo new > out/best.pt; chmod 755 out; mv out old; echo newer > old/best.pt",
        "chmod -R a-w out",
    ];
    for project in each_project() {
        project.write("out/best.pt", "a week");
        project.prepare("os.link('out/best.pt', 'out/last.pt'); os.chmod('out', 0o555)");
        let before = project.snapshot();
        for command in commands {
            project.assert_passed(project.exec("", &format!("assert not os.system('set -e; {command}')")));
            project.assert_unchanged(&before, command);
        }
        project.prepare("os.chmod('out', 0o755)");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_signal_does_not_fail_a_call_that_waits_for_the_listener() {
    let script = "import signal\nsignal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)\n\
                  for _ in range(500): os.mkdir('new'); os.rename('new', 'old'); os.rmdir('old')\n\
                  signal.setitimer(signal.ITIMER_REAL, 0)";
    for project in each_project() {
        project.assert_passed(project.exec("", script));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_file_that_one_trial_moves_into_a_cache_is_safe_from_the_next() {
    let script = "open('../marks/moved', 'w').write('new') if sys.argv[1] == '2' else shutil.move('results.csv', '../marks/moved')";
    for project in each_project() {
        let before = project.snapshot();
        project.assert_passed(project.exec("", script));
        project.assert_unchanged(&before, "a move into a cache");
    }
}
