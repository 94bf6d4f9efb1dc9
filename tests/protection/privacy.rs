//! What other users of the machine can see of a trial, and what it leaves in the memory that they share.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::project::{PROTECTIONS, Project, ordinary_user};
use crate::support::{Run, trial};

fn is_private(path: &Path) -> bool {
    path.metadata().unwrap().mode() & 0o077 == 0
}

#[test]
#[ignore = "needs Python"]
fn logs_and_edited_configs_are_for_the_user_alone() {
    for protection in PROTECTIONS {
        let project = Project::new(ordinary_user(), protection);
        project.write("train.json", r#"{"batch_size": 1, "token": "secret"}"#);
        let (sweep, _) = project.start_and_pause("--edit train.json:batch_size", "open('train.json').read()");
        let temporary: Vec<_> = project.path("../tmp").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
        assert!(temporary.iter().any(|folder| folder.join("edited").exists()));
        assert!(temporary.iter().all(|folder| is_private(folder)), "{temporary:?}");
        fs::write(project.path("../marks/go"), "").unwrap();
        let report = Run::from(sweep.wait_with_output().unwrap()).exits(0).json();
        assert!(is_private(Path::new(trial(&report, 1)["log"].as_str().unwrap())));
    }

    let project = Project::new(ordinary_user(), "auto");
    let mut command = project.program(project.root().join("sweep"));
    let report = Run::of(command.args("exec --device cpu --format json --batch-sizes 1 -- true".split(' '))).json();
    assert!(is_private(Path::new(trial(&report, 1)["log"].as_str().unwrap()).parent().unwrap()));
}

#[test]
#[ignore = "needs Python"]
fn shared_memory_is_as_it_was_after_a_trial() {
    for protection in PROTECTIONS {
        let project = Project::new(ordinary_user(), protection);
        let name = format!("/dev/shm/sweep-test-{}-{protection}", std::process::id());
        project.prepare(&format!("open('{name}-data', 'w').write('staged')"));
        // The exit skips the clean-up that would remove the segment.
        let script = format!(
            "import _posixshmem\n\
             assert open('{name}-data').read() == 'staged'; os.remove('{name}-data')\n\
             os.write(_posixshmem.shm_open(os.path.basename('{name}-segment'), os.O_CREAT | os.O_EXCL | os.O_RDWR), b'x')\n\
             os.system('mkdir {name}-copy && cp results.csv {name}-copy'); os._exit(0)"
        );
        let run = project.exec("", &script);
        let entries = fs::read_dir("/dev/shm").unwrap().map(|entry| entry.unwrap().path().display().to_string());
        let left: Vec<_> = entries.filter(|path| path.starts_with(&name)).collect();
        let staged = fs::read_to_string(format!("{name}-data"));
        project.prepare(&format!("os.system('rm -rf {name}-*')"));
        project.assert_passed(run);
        assert_eq!((left, staged.unwrap()), (vec![format!("{name}-data")], "staged".into()));
    }
}
