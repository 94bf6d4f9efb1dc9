//! Trials that do not end well, and sweeps that run side by side.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;

use serde_json::json;

use crate::project::{PROTECTIONS, Project, Snapshot, each_project, ordinary_user, users};
use crate::support::{Run, assert_has, column, signal, wait_until};

const HAVOC: &str = "open('results.csv', 'a').write('+'); os.rename('out', 'old'); os.remove('old/best.pt'); \
                     os.makedirs('out/new'); open('out/new/last.pt', 'x'); os.remove('../elsewhere/data')";

/// Adds the files that [`HAVOC`] changes.
fn furnish(project: &Project) -> Snapshot {
    project.write("out/best.pt", "a week");
    project.write("../elsewhere/data", "a year");
    project.snapshot()
}

fn finish(sweep: Child) -> Run {
    sweep.wait_with_output().unwrap().into()
}

/// Kills the worker in mid-trial. Its temporary folder stays, and goes as it would at the end of a cluster job.
fn kill_worker(project: &Project, code: &str) {
    let (sweep, worker) = project.start_and_pause("", code);
    signal(worker, libc::SIGKILL);
    assert_ne!(finish(sweep).status, Some(0));
    project.prepare("subprocess.run('chmod -R u+rwx ../tmp/*; rm -r ../tmp/*', shell=True, check=True)");
}

#[test]
#[ignore = "needs Python"]
fn nothing_is_left_after_ctrl_c_or_a_kill_of_sweep() {
    for project in each_project() {
        let before = furnish(&project);
        for number in [libc::SIGINT, libc::SIGKILL] {
            let (sweep, _) = project.start_and_pause("", HAVOC);
            signal(sweep.id(), number);
            finish(sweep);
            if number == libc::SIGKILL {
                wait_until(|| project.snapshot() == before);
            }
            project.assert_unchanged(&before, &format!("signal {number}"));
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn nothing_is_left_after_a_time_out() {
    for protection in PROTECTIONS {
        let project = Project::new(ordinary_user(), protection);
        let before = furnish(&project);
        let script = format!("{HAVOC}; open('../marks/reached', 'w'); time.sleep(600)");
        // On a busy machine the time may be up before the script has written anything.
        for seconds in [1, 4, 16, 64].into_iter().take_while(|_| !project.path("../marks/reached").exists()) {
            let flags = format!("--batch-sizes 1 --watch 600 --timeout {seconds}");
            let report = Run::of(&mut project.command("exec", &flags, &script)).exits(3).json();
            assert_eq!(column(&report, "status"), json!(["timeout"]));
            project.assert_unchanged(&before, "a time-out");
        }
        assert!(project.path("../marks/reached").exists());
    }
}

#[test]
#[ignore = "needs Python"]
fn the_next_start_restores_what_a_killed_worker_left() {
    for mut project in each_project() {
        let before = furnish(&project);
        kill_worker(&project, HAVOC);
        assert_eq!(project.snapshot() == before, project.protection == "overlay");
        // The rollback does not depend on the protection of the sweep that finds it.
        project.protection = if project.user == users()[0] { "undo" } else { "overlay" };
        project.exec("", "assert open('out/best.pt').read() == 'a week'").exits(0);
        project.assert_unchanged(&before, "a killed worker");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_file_that_has_changed_since_the_kill_is_kept_beside_its_original() {
    for user in users() {
        let project = Project::new(user, "undo");
        furnish(&project);
        kill_worker(&project, HAVOC);
        project
            .prepare("open('results.csv', 'a').write(' and more'); open('out/new/last.pt', 'w').write('a real run')");
        let run = project.exec("--quiet", "").exits(0);
        assert_has(&run.stderr, &["it has changed since", "project/results.csv.sweep-original"]);
        let names = ["results.csv", "results.csv.sweep-original", "out/new/last.pt", "out/best.pt"];
        assert_eq!(names.map(|name| project.read(name)), ["mine+ and more", "mine", "a real run", "a week"]);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_project_that_was_moved_after_the_kill_is_restored_where_it_is() {
    let project = Project::new(users()[0], "undo");
    kill_worker(&project, "open('results.csv', 'w').write('new')");
    let moved = project.root().join("moved");
    fs::rename(project.root().join("project"), &moved).unwrap();
    Run::of(project.command("exec", "--batch-sizes 1", "").current_dir(&moved)).exits(0);
    assert_eq!(fs::read_to_string(moved.join("results.csv")).unwrap(), "mine");
    assert_eq!(moved.read_dir().unwrap().count(), 1);
}

/// What sweep 0.1 left when its worker was killed. The trial had appended to `results.csv`, renamed `out`, and had a
/// child program write into a temporary folder.
const JOURNAL_OF_VERSION_1: &str = r#"
folder = f'.sweep-undo-{os.getuid()}'
os.makedirs(f'{folder}/originals-a'); open(f'{folder}/started', 'w'); open(f'{folder}/.gitignore', 'w')
def saved(path, name):
    file, saved = os.stat(path), f'{folder}/originals-a/{name}.saved'
    os.link(path, saved)
    return dict(kind='file', path=path, saved=saved, mode=file.st_mode & 0o7777, inode=file.st_ino, size=file.st_size, modified_ns=file.st_mtime_ns)
absent = lambda path: dict(path=path, kind='absent', leads_to_kept=False)
lines = [saved('results.csv', '0-results.csv'), dict(path='out', kind='folder', mode=os.stat('out').st_mode & 0o7777, group=os.getgid())]
lines += [absent('old'), saved('out/best.pt', '339-best.pt'), absent('old/best.pt'), absent('new.pt')]
lines += [dict(kind='temporary_folder', path='tmp1'), absent('tmp1')]
os.remove('results.csv'); open('results.csv', 'w').write('mine+'); os.rename('out', 'old'); open('new.pt', 'w')
os.mkdir('tmp1'); open('tmp1/compiled', 'w')
lines += [dict(kind='own_file', inode=os.stat('results.csv').st_ino)]
open(f'{folder}/journal-a', 'w').write(''.join('\n' + json.dumps(line) for line in lines) + '\n{"kind": "fi')
open(f'{folder}/lock', 'w'); os.utime(f'{folder}/lock', (time.time() + 1,) * 2)"#;

#[test]
#[ignore = "needs Python"]
fn a_journal_of_version_1_is_rolled_back() {
    for project in each_project() {
        let before = furnish(&project);
        project.prepare(JOURNAL_OF_VERSION_1);
        assert_has(&project.exec("", "").exits(0).stderr, &["had not been rolled back"]);
        // That version made a folder anew, so only the files are the same ones.
        let files =
            |snapshot: Snapshot| snapshot.into_iter().filter(|(path, _)| !path.ends_with("out")).collect::<Snapshot>();
        assert_eq!(files(project.snapshot()), files(before));
    }
}

#[test]
#[ignore = "needs Python"]
fn two_sweeps_in_one_folder_do_not_see_or_undo_each_others_writes() {
    for project in each_project() {
        let before = furnish(&project);
        let (first, _) = project.start_and_pause("", &format!("{HAVOC}\nimport atexit\n{CHECK_AT_EXIT}"));
        let script = format!("assert open('results.csv').read() == 'mine'; {HAVOC}");
        let mut second = project.command("exec", "--batch-sizes 1 2", &script).spawn().unwrap();
        // Under undo the second waits for the first. Under the overlay it runs to its end.
        let mut progress = BufReader::new(second.stderr.take().unwrap()).lines();
        let has_waited = progress.any(|line| line.unwrap().contains("waiting for another sweep"));
        assert_eq!(has_waited, project.protection == "undo");
        fs::write(project.path("../marks/go"), "").unwrap();
        project.assert_passed(finish(first));
        project.assert_passed(finish(second));
        project.assert_unchanged(&before, "two sweeps");
    }
}

const CHECK_AT_EXIT: &str = "atexit.register(lambda: open('results.csv').read() == 'mine+' or os._exit(1))";

#[test]
#[ignore = "needs Python"]
fn a_sweep_in_another_folder_cannot_make_undo_replace_an_original() {
    let project = Project::new(users()[0], "undo");
    let before = project.snapshot();
    let (first, _) = project.start_and_pause("", "open('results.csv', 'w').write('first')");
    let script = "open('../project/results.csv', 'w').write('second'); open('../marks/second', 'w')\n\
                  while not os.path.exists('../marks/first-ended'): time.sleep(0.01)";
    let mut second = project.command("exec", "--batch-sizes 1 --watch 600", script);
    let second = second.current_dir(project.path("../elsewhere")).spawn().unwrap();
    wait_until(|| project.path("../marks/second").exists());
    fs::write(project.path("../marks/go"), "").unwrap();
    finish(first).exits(0);
    fs::write(project.path("../marks/first-ended"), "").unwrap();
    finish(second).exits(0);
    project.assert_unchanged(&before, "two sweeps");
}

#[test]
#[ignore = "needs Python"]
fn a_full_disk_fails_the_trial_and_costs_no_file() {
    // The disk is a small tmpfs in a namespace of the test's own. It holds the project and the temporary folder.
    let on_a_small_disk = "mount -t tmpfs -o size=8m small ../elsewhere && cd ../elsewhere && mkdir tmp && \
                           head -c 5M /dev/urandom > big && echo mine > small && sha256sum big small > ../marks/sums && \
                           TMPDIR=$PWD/tmp \"$@\"; status=$?; sha256sum -c ../marks/sums >&2 && \
                           [ \"$(find . | wc -l)\" = 4 ] && exit $status; find . >&2; exit 99";
    let fills_it = "os.remove('small'); open('big', 'wb').write(bytes(16 << 20))";
    let needs_a_copy = "open('big', 'ab').write(b'more')";
    for protection in PROTECTIONS {
        let project = Project::new(users()[0], protection);
        for script in [fills_it, needs_a_copy] {
            let mut command = project.program("unshare");
            command.args(["--map-root-user", "--mount", "sh", "-c", on_a_small_disk, "sh"]);
            let run = Run::of(command.args(project.words("exec", "--batch-sizes 1 2", script))).exits(3);
            assert_eq!(column(&run.json(), "status"), json!(["error", "error"]));
            let cause = if protection == "overlay" { "set TMPDIR to a local disk" } else { "No space left on device" };
            assert_has(&run.stdout, &[cause]);
        }
    }
}
