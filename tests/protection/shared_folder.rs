//! A lab's folder: it has another group than the user's own, and holds colleagues' files.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};

use crate::project::{LAB, PROTECTIONS, Project, is_root, ordinary_user, walk};
use crate::support::{Run, assert_has};
use crate::writes::{FOLDER, cases};

const COLLEAGUE: u32 = 54321;

/// Gives the folder and all in it to the lab, as a set-group-id folder under `umask 002` has them.
fn share(project: &Project, folder: &str, owner: u32) {
    for path in walk(&project.path(folder)) {
        lchown(&path, Some(owner), Some(LAB)).unwrap();
        if !path.is_symlink() {
            fs::set_permissions(&path, Permissions::from_mode(if path.is_dir() { 0o2775 } else { 0o664 })).unwrap();
        }
    }
}

/// Only root can give a file away, so for anyone else there is nothing to test.
fn lab_project(protection: &'static str) -> Option<Project> {
    is_root().then(|| Project::new(ordinary_user(), protection))
}

#[test]
#[ignore = "needs Python"]
fn auto_is_the_overlay_and_every_case_runs_among_colleagues_files() {
    let Some(mut project) = lab_project("auto") else { return };
    project.write("../elsewhere/ck1.pt", "another run");
    project.prepare(FOLDER);
    for folder in [".", "../elsewhere", "../tmp"] {
        share(&project, folder, COLLEAGUE);
    }
    // Only its owner may change a file's mode or dates, so these are the user's own, of the lab's group.
    for name in ["results.csv", "a.bin", "a.npy", "out/log.txt"] {
        lchown(project.path(name), Some(project.user), None).unwrap();
    }
    let before = project.snapshot();
    assert_eq!(project.exec("", "").exits(0).json()["protection"], "overlay");
    project.protection = "overlay";
    for (name, code) in cases(&project) {
        println!("{name}");
        project.assert_passed(project.exec("", &code));
        project.assert_unchanged(&before, &name);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_shell_script_that_clears_the_output_folder_costs_no_checkpoint() {
    let script = "subprocess.run('echo + >> theirs.csv; mv theirs.csv old.csv; rm -rf out; mkdir out; echo new > out/best.pt', \
                  shell=True, check=True); assert open('old.csv').read() == 'theirs+\\n'";
    for project in PROTECTIONS.into_iter().filter_map(lab_project) {
        project.write("out/best.pt", "a week");
        project.write("theirs.csv", "theirs");
        share(&project, ".", COLLEAGUE);
        // The user may remove this file, but neither write it nor link to it.
        fs::set_permissions(project.path("out/best.pt"), Permissions::from_mode(0o644)).unwrap();
        let before = project.snapshot();
        project.assert_passed(project.exec("", script));
        project.assert_unchanged(&before, "rm -rf out");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_trial_that_needs_far_folders_runs_again_under_the_overlay() {
    let Some(project) = lab_project("auto") else { return };
    project.prepare(
        "for run in range(600): os.makedirs(f'../elsewhere/runs/{run}'); open(f'../elsewhere/runs/{run}/log', 'w').write('ours')\n\
         os.mkdir('../elsewhere/locked'); open('../elsewhere/locked/log', 'w').write('ours')",
    );
    share(&project, "../elsewhere", COLLEAGUE);
    fs::set_permissions(project.path("../elsewhere/locked"), Permissions::from_mode(0o755)).unwrap();
    let before = project.snapshot();
    // The shell goes on after an error, so sweep cannot learn of one from the script's failure.
    let script = "open('../marks/starts', 'a').write('.'); os.system('rm -rf ../elsewhere/runs; echo + >> ../elsewhere/locked/log')\n\
                  assert os.listdir('../elsewhere') == ['locked'] and open('../elsewhere/locked/log').read() == 'ours+\\n'";
    assert_eq!(project.exec("", script).exits(0).json()["protection"], "overlay");
    project.assert_unchanged(&before, "600 folders");
    let starts = project.read("../marks/starts").len();
    assert!((3..=8).contains(&starts), "two trials took {starts} starts");
}

#[test]
#[ignore = "needs Python"]
fn what_the_user_may_not_write_cannot_be_written_in_a_trial_either() {
    for project in PROTECTIONS.into_iter().filter_map(lab_project) {
        project.write("theirs.csv", "theirs");
        share(&project, ".", COLLEAGUE);
        fs::set_permissions(project.path("theirs.csv"), Permissions::from_mode(0o644)).unwrap();
        let run = Run::of(&mut project.command("exec", "--batch-sizes 1", "open('theirs.csv', 'w')")).exits(3);
        assert_has(&run.stdout, &["PermissionError"]);
        assert_eq!(project.read("theirs.csv"), "theirs");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_new_cache_belongs_to_the_lab_as_a_real_runs_would() {
    for project in PROTECTIONS.into_iter().filter_map(lab_project) {
        share(&project, ".", COLLEAGUE);
        project.assert_passed(
            project.exec("--keep cache", "os.makedirs('cache/a', exist_ok=True); open('cache/a/x', 'w')"),
        );
        assert_eq!(project.path("cache/a/x").metadata().unwrap().gid(), LAB);
        assert_ne!(project.path("cache/a").metadata().unwrap().mode() & libc::S_ISGID, 0);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_script_can_share_its_files_with_the_lab() {
    let script = format!(
        "import struct\n\
         entries = [(1, 6, -1), (4, 4, -1), (8, 6, {LAB}), (16, 6, -1), (32, 4, -1)]\n\
         os.setxattr('results.csv', 'system.posix_acl_access', b'\\2\\0\\0\\0' + b''.join(struct.pack('<HHi', *it) for it in entries))\n\
         subprocess.run('cp -a results.csv copy && chgrp {LAB} copy results.csv', shell=True, check=True)"
    );
    for project in PROTECTIONS.into_iter().filter_map(lab_project) {
        let before = project.snapshot();
        project.assert_passed(project.exec("", &script));
        project.assert_unchanged(&before, "sharing");
    }
}

#[test]
#[ignore = "needs Python"]
fn undo_renames_back_a_folder_that_only_a_colleague_may_write() {
    let Some(project) = lab_project("undo") else { return };
    for name in ["out/best.pt", "other/best.pt", "runs/first/best.pt", "runs/notes"] {
        project.write(name, name);
    }
    share(&project, ".", COLLEAGUE);
    for folder in ["out", "other", "runs/first"] {
        fs::set_permissions(project.path(folder), Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(project.path(folder).join("best.pt"), Permissions::from_mode(0o644)).unwrap();
    }
    let before = project.snapshot();
    for command in [
        "mv out old; mkdir out; echo new > out/best.pt",
        "mv out t; mv other out; mv t other",
        "mv runs t; mkdir runs; mv t runs/old",
        "mkdir archive; mv runs archive; mv archive/runs/first archive/runs/second; rm archive/runs/notes",
    ] {
        project.assert_passed(project.exec("", &format!("assert not os.system('set -e; {command}')")));
        project.assert_unchanged(&before, command);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_script_that_clears_the_labs_temporary_folder_is_not_started_again_and_again() {
    let Some(project) = lab_project("overlay") else { return };
    share(&project, "../tmp", COLLEAGUE);
    project.exec("", "open('../marks/starts', 'a').write('.'); os.system('rm -rf $TMPDIR/sweep-undo-*')").exits(0);
    assert_eq!(project.read("../marks/starts"), "..");
}
