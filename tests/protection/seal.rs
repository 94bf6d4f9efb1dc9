//! What stays of an emulated trial's caches. The scripts ask for the seal themselves, so they need no PyTorch.

use std::fs;

use crate::project::{PROTECTIONS, Project, ordinary_user};
use crate::support::{Run, assert_has, signal};

const SEAL: &str = "from sweep_hook.guard.listener import seal_kept_paths as seal";
const FLAGS: &str = "--estimate --gpu h100-80gb --keep cache";

/// A project for each protection, with and without a cache's folder.
fn projects() -> impl Iterator<Item = Project> {
    PROTECTIONS.into_iter().flat_map(|protection| {
        [true, false].map(|has_cache| {
            let project = Project::new(ordinary_user(), protection);
            if has_cache {
                project.prepare("os.mkdir('cache')");
            }
            project
        })
    })
}

/// Runs one emulated trial. It has no figures, since the script uses no PyTorch.
#[track_caller]
fn estimate(project: &Project, code: &str) -> Run {
    let code = format!("{SEAL}\nos.makedirs('cache', exist_ok=True)\n{code}");
    let run = Run::of(&mut project.command("exec", &format!("--batch-sizes 1 {FLAGS}"), &code));
    assert_has(&format!("{}{}", run.stdout, run.stderr), &["saw no PyTorch"]);
    run
}

/// The names and contents of the cache's entries.
fn cache(project: &Project) -> Vec<(String, String)> {
    let names = project.path("cache").read_dir().unwrap().map(|entry| entry.unwrap().file_name().display().to_string());
    let read = |name: &str| fs::read_to_string(project.path("cache").join(name)).unwrap_or("a folder".into());
    let mut entries: Vec<_> = names.map(|name| (name.clone(), read(&name))).collect();
    entries.sort();
    entries
}

fn entries<const COUNT: usize>(entries: [(&str, &str); COUNT]) -> [(String, String); COUNT] {
    entries.map(|(name, content)| (name.into(), content.into()))
}

#[test]
#[ignore = "needs Python"]
fn only_what_was_written_before_the_seal_stays() {
    let script = "
for name in ['tokens', 'index', 'moved', 'removed']: pathlib.Path('cache', name).write_text('true')
os.mkdir('cache/features'); os.chdir('cache'); seal()
open('index', 'a').write(', made up'); os.chdir('..')
os.system('echo 0.5 > cache/features/0; mv cache/moved cache/elsewhere; rm cache/removed')
assert sorted(os.listdir('cache')) == ['elsewhere', 'features', 'index', 'tokens'] and os.listdir('cache/features')
assert open('cache/index').read() == 'true, made up'";
    for project in projects() {
        assert_has(
            &estimate(&project, script).stderr,
            &["project/cache after it had read a made-up value was dropped"],
        );
        assert_eq!(cache(&project), entries(["index", "moved", "removed", "tokens"].map(|name| (name, "true"))));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_file_that_is_open_at_the_seal_stays_only_if_it_was_finished() {
    let script = "
import mmap
def mapped(name):
    with open('cache/' + name, 'w+b') as file: file.write(b'0000'); file.flush(); return mmap.mmap(file.fileno(), 4)
finished, features = mapped('finished'), mapped('features')
finished[:] = features[:] = b'true'
streamed, buffered = open('cache/streamed', 'w'), open('cache/buffered', 'w')
streamed.write('header'); streamed.flush(); buffered.write('flushed'); buffered.flush(); seal()
features[:] = b'fake'; streamed.write('fake'); streamed.close(); os.rename('cache/streamed', 'cache/whole')
buffered.write('fake'); os._exit(0)";
    for project in projects() {
        assert_has(&estimate(&project, script).stderr, &["made-up value was dropped"]);
        assert_eq!(cache(&project), entries([("finished", "true")]));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_kept_file_that_was_being_overwritten_comes_back() {
    for protection in PROTECTIONS {
        let project = Project::new(ordinary_user(), protection);
        project.write("cache/features", "true");
        let run = estimate(&project, "with open('cache/features', 'w') as file: seal(); file.write('fake')");
        assert_eq!(cache(&project), entries([("features", "true")]), "{run:?}");
        assert!(project.snapshot().keys().all(|path| !path.to_string_lossy().contains("sweep")));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_script_that_reads_no_made_up_value_keeps_everything_and_is_not_warned() {
    for project in projects() {
        for content in ["first", "second"] {
            let run = estimate(&project, &format!("log = open('cache/log', 'w'); log.write('{content}'); log.flush()"));
            assert!(!run.stderr.contains("dropped"), "{run:?}");
            assert_eq!(cache(&project), entries([("log", content)]));
        }
        assert!(project.snapshot().keys().all(|path| !path.to_string_lossy().contains("sweep")));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_killed_worker_leaves_no_made_up_value_once_the_next_sweep_has_started() {
    for protection in PROTECTIONS {
        let project = Project::new(ordinary_user(), protection);
        project.write("cache/old", "true");
        // The marks are a kept path, so the script tells of its pause through a cache that is never sealed.
        let script = format!(
            "{SEAL}\nopen('../marks/worker', 'w').write(str(os.getppid())); open('cache/tokens', 'w').write('true')\n\
             held = open('cache/held', 'w'); seal(); held.write('fake'); held.flush(); open('cache/new', 'w').write('fake')\n\
             open(os.environ['TORCH_EXTENSIONS_DIR'] + '/paused', 'w'); time.sleep(600)"
        );
        let mut command = project.command("exec", &format!("--batch-sizes 1 --watch 600 {FLAGS} --fresh"), &script);
        let sweep = command.env("TORCH_EXTENSIONS_DIR", project.path("../elsewhere")).spawn().unwrap();
        crate::support::wait_until(|| project.path("../elsewhere/paused").exists());
        // Under the overlay no other job can see a new file even now.
        assert_eq!(project.path("cache/new").exists(), protection == "undo");
        signal(project.read("../marks/worker").parse().unwrap(), libc::SIGKILL);
        sweep.wait_with_output().unwrap();
        project.exec("", "").exits(0);
        assert_eq!(cache(&project), entries([("old", "true"), ("tokens", "true")]));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_download_from_the_hub_stays_even_after_the_seal() {
    let script = "
def save(folder): os.makedirs('cache/' + folder); pathlib.Path('cache', folder, 'file').write_text('true')
save('models--lab--first'); seal(); save('models--lab--second'); save('features')";
    for project in projects() {
        let mut command = project.command("exec", &format!("--batch-sizes 1 {FLAGS}"), &format!("{SEAL}{script}"));
        Run::of(command.env("HF_HUB_CACHE", project.path("cache")));
        assert_eq!(cache(&project), entries([("models--lab--first", "a folder"), ("models--lab--second", "a folder")]));
        assert_eq!(project.read("cache/models--lab--second/file"), "true");
    }
}
