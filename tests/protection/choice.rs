//! Which protection is chosen, and what the user is told.

use crate::project::{PROTECTIONS, Project, users};
use crate::support::{Run, assert_has};

/// Runs sweep in a namespace of the test's own, after the shell commands of `set_up`. `check` runs there afterwards.
fn in_namespace(project: &Project, set_up: &str, code: &str, check: &str) -> Run {
    let script = format!("{set_up} || exit 98; \"$@\"; status=$?; {check} || exit 99; exit $status");
    let mut command = project.program("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"]);
    Run::of(command.args(project.words("exec", "--batch-sizes 1 2", code)))
}

#[test]
#[ignore = "needs Python"]
fn auto_is_the_overlay_and_the_header_says_so() {
    for user in users() {
        let project = Project::new(user, "auto");
        assert_eq!(project.exec("", "").exits(0).json()["protection"], "overlay");
        let table = project.exec("--format table", "").exits(0).stdout;
        assert!(table.lines().any(|line| line.starts_with("Protection") && line.ends_with("overlay")), "{table}");
    }
}

#[test]
#[ignore = "needs Python"]
fn an_output_folder_on_another_mount_and_the_folder_around_it_are_covered() {
    let set_up = "mount -t tmpfs disk ../home/disk && echo mine > ../home/disk/best.pt";
    let code = "os.chdir('../home'); os.remove('disk/best.pt'); open('disk/new', 'x'); open('new', 'x'); \
                open('notes', 'a').write('+'); assert open('notes').read() == 'mine+'; os.remove('runs/best.pt')";
    for protection in ["overlay", "undo"] {
        let project = Project::new(users()[0], protection);
        for name in ["../home/disk/hidden", "../home/notes", "../home/runs/best.pt"] {
            project.write(name, "mine");
        }
        let before = project.snapshot();
        project.assert_passed(in_namespace(&project, set_up, code, "[ \"$(ls -A ../home/disk)\" = best.pt ]"));
        project.assert_unchanged(&before, "a home folder with a mount in it");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_mount_inside_the_project_rules_the_overlay_out() {
    let mut project = Project::new(users()[0], "auto");
    project.write("data/hidden", "");
    let run = |project: &Project| in_namespace(project, "mount -t tmpfs disk data", "os.remove('results.csv')", "true");
    assert_eq!(run(&project).exits(0).json()["protection"], "undo");
    project.protection = "overlay";
    assert_has(&run(&project).exits(2).stderr, &["--protection overlay", "a mount inside it", "project/data"]);
    assert_eq!(project.read("results.csv"), "mine");
}

#[test]
#[ignore = "needs Python"]
fn without_namespaces_auto_is_undo() {
    let mut project = Project::new(users()[0], "auto");
    // These limits hold only inside the test's own user namespace.
    let set_up = "echo 0 > /proc/sys/user/max_user_namespaces && echo 0 > /proc/sys/user/max_mnt_namespaces";
    assert_eq!(
        in_namespace(&project, set_up, "os.remove('results.csv')", "true").exits(0).json()["protection"],
        "undo"
    );
    project.protection = "overlay";
    assert_has(&in_namespace(&project, set_up, "", "true").exits(2).stderr, &["cannot make a user namespace"]);
    assert_eq!(project.read("results.csv"), "mine");
}

#[test]
#[ignore = "needs Python"]
fn a_hook_that_did_not_load_is_warned_of_even_with_quiet() {
    for protection in PROTECTIONS {
        let project = Project::new(users()[0], protection);
        project.write("../with:colon/other", "");
        let flags = "--batch-sizes 1 --quiet --output report.json";
        let mut with_colon = project.command("exec", flags, "");
        with_colon.env("TMPDIR", project.root().join("with:colon"));

        let mut words = project.words("exec", flags, "");
        words.insert(words.len() - 2, "-I".into());
        let mut isolated = project.program(&words[0]);
        isolated.args(&words[1..]);

        for (mut command, cause) in [(with_colon, "TMPDIR has a colon"), (isolated, "without -I")] {
            let run = Run::of(&mut command).exits(0);
            assert_has(&project.read("report.json"), &[&format!(r#""protection": "{protection}""#)]);
            assert_has(&run.stderr, &["hook did not load", cause, "steps are not counted"]);
        }
    }
}

#[test]
fn the_flags_need_a_script() {
    for arguments in ["profile --keep cache", "leak --protection undo"] {
        assert_has(&Run::of(&mut crate::support::command(arguments)).exits(2).stderr, &["COMMAND"]);
    }
}
