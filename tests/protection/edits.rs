//! `--edit`: the script sees other values in its config, and the file stays as it is.

use serde_json::json;

use crate::project::{Project, each_project, users};
use crate::support::{Run, assert_has, column};

const CONFIG: &str = "{\"data\": {\"batch_size\": 99},\r\n \"crop\": [9, 9]}";

#[test]
#[ignore = "needs Python and user namespaces"]
fn every_way_to_open_the_file_gives_the_edited_values() {
    let code = "
os.chdir('conf')
shutil.copy('train.json', 'copy.json')
texts = [open(name).read() for name in ('train.json', '../link.json', os.path.abspath('train.json'), 'copy.json')]
texts += [pathlib.Path('train.json').read_text(), os.read(os.open('train.json', os.O_RDONLY), 999)]
texts += [subprocess.check_output([sys.executable, '-c', 'print(open(\"train.json\").read())'])]
expected = {'data': {'batch_size': int(sys.argv[1])}, 'crop': [64, 64]}
assert [json.loads(text) for text in texts] == [expected] * 7, texts
assert open('train.json').name == 'train.json'
open('train.json', 'w').write('saved')
assert open('train.json').read() == 'saved'";
    for project in each_project() {
        project.write("conf/train.json", CONFIG);
        project.prepare("os.symlink('conf/train.json', 'link.json')");
        // `--keep` lets writes through to the folder, but never those to the edited file.
        let flags = "--edit conf/train.json:data.batch_size --edit link.json:crop=[{crop},{crop}] --vary crop=64";
        for keep in ["", "--keep conf"] {
            let run = project.exec(&format!("{flags} {keep}"), code).exits(0);
            assert_eq!(column(&run.json(), "status"), json!(["ok", "ok"]));
            assert!(!run.stderr.contains("--edit"), "{}", run.stderr);
            assert_eq!(project.read("conf/train.json"), CONFIG);
        }
    }
}

#[test]
#[ignore = "needs Python and user namespaces"]
fn an_edited_script_and_an_edited_module_with_bytecode_run_as_they_would() {
    let script = "import os, sys, settings\nSIZE = 9\n\
                  assert SIZE == settings.Run.size == int(os.environ['SWEEP_BATCH'])\n\
                  assert (__name__, __spec__, sys.path[0]) == ('__main__', None, os.path.dirname(__file__))\n";
    for project in each_project() {
        project.write("main.py", script);
        project.write("settings.py", "class Run:\n    size = 9\n");
        project
            .prepare("import py_compile as it; it.compile('settings.py', invalidation_mode=it.PycInvalidationMode(3))");
        let code = "subprocess.check_call([sys.executable, 'main.py'])";
        let run = project.exec("--edit main.py:SIZE --edit settings.py:Run.size", code).exits(0);
        assert_eq!(column(&run.json(), "status"), json!(["ok", "ok"]));
        assert_eq!(project.read("main.py"), script);
    }
}

#[test]
#[ignore = "needs Python and user namespaces"]
fn a_program_without_the_hook_needs_the_overlay() {
    for project in each_project() {
        project.write("train.json", CONFIG);
        let flags = format!("exec --device cpu --batch-sizes 3 4 --protection {}", project.protection);
        let mut command = project.program(project.root().join("sweep"));
        command.args(flags.split(' ')).args(["--edit", "train.json:data.batch_size", "--", "sh", "-c"]);
        let run = Run::of(command.arg("grep -F ': {batch}}' train.json"));
        if project.protection == "overlay" {
            run.exits(0);
        } else {
            assert_has(&run.exits(2).stderr, &["--edit needs the overlay or sweep's hook"]);
        }
        assert_eq!(project.read("train.json"), CONFIG);
    }
}

#[test]
#[ignore = "needs Python"]
fn under_undo_a_file_that_python_never_opened_is_warned_of() {
    let project = Project::new(users()[0], "undo");
    project.write("train.json", CONFIG);
    let run = project.exec("--edit train.json:data.batch_size", "os.system('cat train.json')");
    assert_has(&run.stderr, &["--edit had no effect on", "train.json"]);
}
