//! Real training scripts, whose libraries save from compiled code.

use std::process::Command;

use crate::project::{PROTECTIONS, Project, ordinary_user, users};
use crate::support::Run;
use crate::support::scripts::cuda_python;

const SAVES_EACH_STEP: &str = "
import torch, safetensors.torch
assert open('best.pt').read() == 'a week' and not os.path.exists('run')
os.mkdir('run')
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(999, 4), int(sys.argv[1]), num_workers=1)):
    torch.save(model.state_dict(), 'best.pt')
    model.load_state_dict(torch.load('best.pt'))
    safetensors.torch.save_file(model.state_dict(), f'run/{step}.safetensors')
    model(batch).sum().backward()
    optimizer.step()";

#[test]
#[ignore = "needs PyTorch"]
fn a_profile_and_a_leak_check_leave_no_checkpoint() {
    for protection in PROTECTIONS {
        let project = Project::new(users()[0], protection);
        project.write("best.pt", "a week");
        // Importing PyTorch makes this cache, which is let through.
        let cache = project.root().join("marks");
        let before = project.snapshot();
        for subcommand in ["profile", "leak"] {
            let mut command = project.command(subcommand, "--batch-size 2", SAVES_EACH_STEP);
            let run = Run::of(command.env("TORCHINDUCTOR_CACHE_DIR", &cache));
            // Whether so small a script is found to leak is not the point here.
            assert!(matches!(run.status, Some(0 | 1)), "{run:?}");
            assert_eq!(run.json()["protection"], protection);
            assert!(!run.stderr.contains("not removed") && !run.stdout.contains("Traceback"), "{run:?}");
            project.assert_unchanged(&before, subcommand);
        }
    }
}

#[test]
#[ignore = "needs transformers"]
fn extras_a_trainer_that_resumes_finds_no_checkpoint_of_a_trial() {
    let script =
        format!("sys.argv.insert(1, '--batch-size')\n{}", include_str!("../cases/scripts/resuming_trainer.py"));
    for protection in PROTECTIONS {
        let project = Project::new(users()[0], protection);
        let before = project.snapshot();
        let mut command = project.command("exec", "--batch-sizes 1 2", &script);
        project.assert_passed(Run::of(command.env("TORCHINDUCTOR_CACHE_DIR", project.root().join("marks"))));
        project.assert_unchanged(&before, "Trainer");
    }
}

#[test]
#[ignore = "needs the packages of scripts/cuda-python"]
fn libraries_that_write_from_compiled_code_leave_nothing() {
    let script = "
import cv2, lmdb, numpy, pyarrow, pyarrow.parquet, tokenizers
assert all(open(name).read() == 'mine' for name in ['table.parquet', 'image.png', 'tokenizer.json'])
pyarrow.parquet.write_table(pyarrow.table({'x': [1]}), 'table.parquet')
assert cv2.imwrite('image.png', numpy.zeros((4, 4), 'uint8')) and cv2.imread('image.png') is not None
tokenizers.Tokenizer(tokenizers.models.BPE()).save('tokenizer.json')
for name in ['samples', 'new-samples']:
    with lmdb.open(name, writemap=True).begin(write=True) as transaction: assert transaction.put(b'new', b'x', overwrite=False)";
    for protection in PROTECTIONS {
        let mut project = Project::new(ordinary_user(), protection);
        project.python = cuda_python();
        for name in ["table.parquet", "image.png", "tokenizer.json"] {
            project.write(name, "mine");
        }
        project.prepare("import lmdb\nwith lmdb.open('samples').begin(write=True) as it: it.put(b'old', b'x')");
        let before = project.snapshot();
        project.assert_passed(project.exec("", script));
        project.assert_unchanged(&before, "compiled code");
    }
}

#[test]
#[ignore = "needs a C compiler"]
fn a_static_program_leaves_nothing() {
    for protection in PROTECTIONS {
        let project = Project::new(ordinary_user(), protection);
        let program = project.path("writer");
        Run::of(Command::new("cc").args(["-static", "tests/cases/static_writer.c", "-o"]).arg(program)).exits(0);
        project.write("best.pt", "a week");
        let before = project.snapshot();
        project.assert_passed(Run::of(&mut project.exec_command("--batch-sizes 1", ["./writer", "{batch}"])));
        project.assert_unchanged(&before, "a static program");
    }
}
