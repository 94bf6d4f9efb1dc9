//! Machines that forbid some system calls, as containers do.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

use crate::project::{Project, ordinary_user};
use crate::support::{Run, assert_has};

/// Of the calls that either protection might use, these are the ones that Docker's default profile forbids.
const FORBIDDEN_BY_DOCKER: [c_long; 6] = [
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_mount,
    libc::SYS_chroot,
    libc::SYS_pidfd_getfd,
    libc::SYS_io_uring_setup,
];

/// Runs one trial of `code`, in a sweep that may not make these calls.
fn exec_without(project: &Project, forbidden: &[c_long], flags: &str, code: &str) -> Run {
    let instruction = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = vec![instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &number in forbidden {
        program.push(instruction(BPF_JMP | BPF_JEQ | BPF_K, number as u32, 1));
        program.push(instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    program.push(instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    let install = move || {
        let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
        rustix::thread::set_no_new_privs(true)?;
        // SAFETY: the pointer is to a valid program.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) }, 0);
        Ok(())
    };
    let mut command = project.command("exec", &format!("--batch-sizes 1 {flags}"), code);
    // SAFETY: the closure only makes system calls.
    Run::of(unsafe { command.pre_exec(install) })
}

#[test]
#[ignore = "needs Python"]
fn in_a_default_container_undo_covers_a_shell() {
    let project = Project::new(ordinary_user(), "auto");
    let before = project.snapshot();
    let run = exec_without(&project, &FORBIDDEN_BY_DOCKER, "", "assert not os.system('rm results.csv')");
    assert_eq!(run.exits(0).json()["protection"], "undo");
    project.assert_unchanged(&before, "a container");
}

#[test]
#[ignore = "needs Python"]
fn with_neither_protection_the_script_starts_only_if_the_user_asks() {
    let (forbidden, script) = ([libc::SYS_unshare, libc::SYS_seccomp], "os.remove('results.csv')");
    let mut project = Project::new(ordinary_user(), "auto");
    let refusal = exec_without(&project, &forbidden, "", script).exits(2).stderr;
    assert_has(&refusal, &["cannot make a user namespace", "cannot install a seccomp filter", "--protection none"]);
    project.protection = "undo";
    assert_has(&exec_without(&project, &forbidden, "", script).exits(2).stderr, &["--protection undo is not possible"]);
    assert_eq!(project.read("results.csv"), "mine");

    project.protection = "none";
    project.assert_passed(exec_without(&project, &forbidden, "", script));
    assert!(!project.path("results.csv").exists());
}

#[test]
#[ignore = "needs Python"]
fn without_a_listener_the_overlay_cuts_the_network_off() {
    let project = Project::new(ordinary_user(), "auto");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let shared_memory = format!("/dev/shm/sweep-test-{}-unwatched", std::process::id());
    let script = format!(
        "import socket\nos.remove('results.csv'); open('{shared_memory}', 'x')\n\
         own = socket.create_server(('127.0.0.1', 0)); socket.create_connection(own.getsockname())\n\
         open('../marks/reached', 'w').write(str(socket.socket().connect_ex(('127.0.0.1', {})) == 0))",
        server.local_addr().unwrap().port()
    );
    let before = project.snapshot();
    for (flags, is_cut_off, reached) in [("", true, "False"), ("--network all", false, "True")] {
        let run = exec_without(&project, &[libc::SYS_seccomp], flags, &script).exits(0);
        assert_eq!(run.json()["protection"], "overlay");
        assert_eq!(run.stderr.contains("trials have no network"), is_cut_off);
        assert_eq!(project.read("../marks/reached"), reached);
        project.assert_unchanged(&before, "no listener");
        assert!(!std::path::Path::new(&shared_memory).exists());
    }
}

#[test]
#[ignore = "needs Python"]
fn a_container_in_the_command_is_covered_where_it_mounts_the_project_elsewhere() {
    let in_container = "assert not os.system(\"unshare --map-root-user --mount sh -c \
                        'mount --bind . ../elsewhere && rm ../elsewhere/results.csv && mkdir ../elsewhere/new'\")\n\
                        assert os.listdir('.').count('new') and not os.path.exists('results.csv')";
    for protection in crate::project::PROTECTIONS {
        let project = Project::new(ordinary_user(), protection);
        let before = project.snapshot();
        project.assert_passed(project.exec("", in_container));
        project.assert_unchanged(&before, "a container in the command");
    }
}
