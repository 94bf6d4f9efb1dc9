//! Other jobs of the user's, which go on while a trial runs.

use std::fs::{self, File};
use std::io::Write;

use crate::project::{Project, each_project, ordinary_user};
use crate::support::{Run, assert_has};

/// Runs one trial under undo. `other_job` acts once the trial has run `before`, and the trial then runs `after`.
fn beside_another_job<T>(before: &str, other_job: impl FnOnce(&Project) -> T, after: &str) -> (Project, Run, T) {
    let project = Project::new(ordinary_user(), "undo");
    project.write("out/best.pt", "old");
    let (sweep, _) = project.start_and_pause("", &format!("{before}\nimport atexit\natexit.register(exec, {after:?})"));
    let result = other_job(&project);
    fs::write(project.path("../marks/go"), "").unwrap();
    let run = Run::from(sweep.wait_with_output().unwrap()).exits(0);
    (project, run, result)
}

#[track_caller]
fn assert_keeps_both(project: &Project, run: &Run, newer: &str) {
    assert_eq!([project.read("out/best.pt"), project.read("out/best.pt.sweep-original")], [newer, "old"]);
    assert_has(&run.stderr, &["by another program", "out/best.pt.sweep-original"]);
}

#[test]
#[ignore = "needs Python"]
fn a_newer_checkpoint_of_another_job_stays_with_the_original_beside_it() {
    let trials = [
        "with open('out/best.pt', 'w') as file: file.write('trial')",
        "held = open('out/best.pt', 'w'); held.write('trial'); held.flush()",
        "open('out/new', 'w').write('trial'); os.replace('out/new', 'out/best.pt')",
        "shutil.copy2('results.csv', 'out/best.pt')",
        "os.system('rm -rf out; mkdir out')",
    ];
    let other_jobs = [
        "open('out/best.pt', 'w').write('newer')",
        "open('out/next', 'w').write('newer'); os.replace('out/next', 'out/best.pt')",
        "os.system('rm -f out/best.pt; printf newer > out/best.pt')",
    ];
    for trial in trials {
        for other_job in other_jobs {
            println!("{trial} beside {other_job}");
            let (project, run, ()) = beside_another_job(trial, |project| project.prepare(other_job), "");
            assert_keeps_both(&project, &run, "newer");
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn a_newer_checkpoint_comes_back_although_the_trial_changed_it_again() {
    let save = "open('out/best.pt', 'w').write('trial')";
    for again in [save, "import os; os.system('rm -rf out')"] {
        let newer = |project: &Project| project.prepare("open('out/best.pt', 'w').write('newer')");
        let (project, run, ()) = beside_another_job(save, newer, again);
        assert_keeps_both(&project, &run, "newer");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_write_that_this_machine_is_not_told_of_is_known_by_its_date() {
    // Like a write from another node, one through a link in another folder gives the trial's folder no event.
    let through_link = "os.link('out/best.pt', '../elsewhere/link'); open('../elsewhere/link', 'w').write('newer')";
    let save = "with open('out/best.pt', 'w') as file: file.write('trial')\ntime.sleep(0.05)";
    let (project, run, ()) = beside_another_job(save, |project| project.prepare(through_link), "");
    assert_keeps_both(&project, &run, "newer");
}

#[test]
#[ignore = "needs Python"]
fn a_job_that_still_has_the_file_open_loses_none_of_its_later_writes() {
    // If root runs the tests, the worker cannot look into this process.
    let open = |project: &Project| File::options().append(true).open(project.path("out/best.pt")).unwrap();
    let (project, run, mut file) = beside_another_job("open('out/best.pt', 'w').close()", open, "");
    file.write_all(b"later").unwrap();
    assert_keeps_both(&project, &run, "later");
}

#[test]
#[ignore = "needs Python"]
fn another_jobs_file_in_a_folder_that_the_trial_made_stays() {
    let save = |project: &Project| project.prepare("open('run/theirs.pt', 'w').write('theirs')");
    let (project, run, ()) = beside_another_job("os.mkdir('run'); open('run/own.pt', 'w').write('own')", save, "");
    assert_has(&run.stderr, &["not removed after a trial", "project/run"]);
    assert_eq!(project.read("run/theirs.pt"), "theirs");
    assert!(!project.path("run/own.pt").exists());
}

#[test]
#[ignore = "needs Python"]
fn a_trial_can_signal_only_its_own_processes() {
    for project in each_project() {
        let mut job = project.program("sleep").arg("600").spawn().unwrap();
        let script = format!(
            "os.kill({0}, 0); assert os.system('kill {0}')\n\
             child = subprocess.Popen(['sleep', '600'], start_new_session=True); os.killpg(child.pid, 9); child.wait()",
            job.id()
        );
        let run = project.exec("", &script);
        let has_survived = job.try_wait().unwrap().is_none();
        job.kill().and_then(|()| job.wait()).unwrap();
        assert!(has_survived);
        assert_has(&run.exits(0).stderr, &["signal to a process that it had not started"]);
    }
}
