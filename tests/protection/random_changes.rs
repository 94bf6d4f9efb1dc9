//! Whatever a trial does to a folder, in whatever order, the folder is as it was afterwards.

use crate::project::{PROTECTIONS, Project, ordinary_user};
use crate::support::Run;

const SEEDS: usize = 30;

const TREE: &str = "
for folder in ['a/a', 'a/b', 'b', 'c/a']: os.makedirs(folder)
for name in ['x', 'a/x', 'a/y', 'a/a/x', 'b/x', 'c/x', 'c/a/y']: pathlib.Path(name).write_text(name)
os.link('a/x', 'b/y'); os.link('c/x', 'c/y'); os.symlink('a/y', 'y'); os.symlink('../b', 'a/c'); os.chmod('c', 0o555)";

/// The batch is the seed. Many of the changes fail, which must leave no trace either.
const CHANGES: &str = "
import contextlib, ctypes, random
random.seed(int(sys.argv[1]))
path = lambda: '/'.join(random.choices('abc', k=random.randint(0, 2)) + [random.choice('abcxy')])
held = [open('x')]
changes = [
    lambda: pathlib.Path(path()).write_text('new'), lambda: held.append(open(path(), 'a')), lambda: held.append(open(path())),
    lambda: os.write(random.choice(held).fileno(), b'+'), lambda: os.fchmod(random.choice(held).fileno(), 0o600),
    lambda: open(f'/dev/fd/{random.choice(held).fileno()}', 'w').close(), lambda: os.truncate(path(), 1),
    lambda: os.remove(path()), lambda: os.mkdir(path()), lambda: os.rmdir(path()), lambda: shutil.rmtree(path()),
    lambda: os.rename(path(), path()), lambda: os.rename(path(), path()), lambda: os.link(path(), path()),
    lambda: os.symlink(path(), path()), lambda: os.utime(path(), (1, 1)), lambda: os.chmod(path(), random.choice([0o555, 0o755])),
    lambda: ctypes.CDLL(None).renameat2(-100, path().encode(), -100, path().encode(), 2),
]
for _ in range(300):
    with contextlib.suppress(OSError): random.choice(changes)()";

#[test]
#[ignore = "needs Python"]
fn no_sequence_of_changes_leaves_a_trace() {
    for protection in PROTECTIONS {
        let project = Project::new(ordinary_user(), protection);
        project.prepare(TREE);
        let before = project.snapshot();
        for seed in 1..=SEEDS {
            project.assert_passed(Run::of(&mut project.command("exec", &format!("--batch-sizes {seed}"), CHANGES)));
            project.assert_unchanged(&before, &format!("seed {seed}"));
        }
        project.prepare("os.chmod('c', 0o755)");
    }
}
