//! What compiled code and child programs may reach. Every server here is the test's own, on the loopback device.

use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::Child;
use std::{fs, process};

use serde_json::json;

use crate::project::{PROTECTIONS, Project, ordinary_user};
use crate::support::{Run, assert_has, wait_until};

fn projects() -> impl Iterator<Item = Project> {
    PROTECTIONS.into_iter().map(|protection| Project::new(ordinary_user(), protection))
}

#[test]
#[ignore = "needs Python"]
fn another_programs_server_is_reached_only_if_it_is_allowed() {
    for project in projects() {
        let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let unix = UnixListener::bind(project.path("../elsewhere/socket")).unwrap();
        let unix_path = project.path("../elsewhere/socket").canonicalize().unwrap();
        fs::set_permissions(&unix_path, PermissionsExt::from_mode(0o777)).unwrap();
        tcp.set_nonblocking(true).and(udp.set_nonblocking(true)).and(unix.set_nonblocking(true)).unwrap();
        let (tcp_address, udp_address) = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
        let (tcp_port, udp_port) = (tcp_address.port(), udp_address.port());
        let script = format!(
            "import contextlib, socket\n\
             subprocess.run(['bash', '-c', 'echo x > /dev/tcp/127.0.0.1/{tcp_port}; echo x > /dev/udp/127.0.0.1/{udp_port}'])\n\
             udp, server = socket.socket(type=socket.SOCK_DGRAM), ('127.0.0.1', {udp_port})\n\
             with contextlib.suppress(PermissionError): udp.sendto(b'x', server)\n\
             with contextlib.suppress(PermissionError): udp.sendmsg([b'x'], [], 0, server)\n\
             with contextlib.suppress(PermissionError): socket.socket(socket.AF_UNIX).connect('../elsewhere/socket')"
        );
        let reached = || {
            let count = |receive: &dyn Fn() -> std::io::Result<()>| (0..).take_while(|_| receive().is_ok()).count();
            [
                count(&|| tcp.accept().map(drop)),
                count(&|| udp.recv(&mut [0]).map(drop)),
                count(&|| unix.accept().map(drop)),
            ]
        };

        let withheld = project.assert_passed(project.exec("", &script))["withheld"].clone();
        assert_eq!(reached(), [0, 0, 0]);
        for host in [tcp_address.to_string(), udp_address.to_string(), unix_path.display().to_string()] {
            assert!(withheld.as_array().unwrap().contains(&json!({"method": "CONNECT", "host": host})), "{withheld}");
        }
        assert_has(
            &project.exec("--format table", &script).exits(0).stdout,
            &["Withheld", &format!("CONNECT {tcp_address}")],
        );

        for (allowed, expected) in
            [(&*tcp_address.to_string(), [2, 0, 0]), ("localhost", [2, 6, 0]), ("all", [2, 6, 2])]
        {
            project.assert_passed(project.exec(&format!("--network {allowed}"), &script));
            assert_eq!(reached(), expected, "--network {allowed}");
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn a_trials_processes_reach_each_other() {
    let script = "
import multiprocessing, socket
with socket.create_server(('', 0)) as server:
    port = server.getsockname()[1]
    subprocess.run(['bash', '-c', f'echo x > /dev/tcp/127.0.0.1/{port}'], check=True)
    assert server.accept()[0].recv(1) == b'x'
try: socket.create_connection(('127.0.0.1', port))
except ConnectionRefusedError: pass
for family, address in [(socket.AF_INET, ('127.0.0.1', 0)), (socket.AF_UNIX, 'own.socket'), (socket.AF_UNIX, f'\\0{os.getpid()}')]:
    server, client = socket.socket(family, socket.SOCK_DGRAM), socket.socket(family, socket.SOCK_DGRAM)
    server.bind(address); client.sendto(b'x', server.getsockname()); assert server.recv(1) == b'x'
with multiprocessing.get_context('fork').Manager() as manager: assert manager.list([1])[0] == 1";
    for project in projects() {
        let before = project.snapshot();
        assert_eq!(project.assert_passed(project.exec("", script))["withheld"], json!([]));
        project.assert_unchanged(&before, "sockets");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn torchrun_trains_two_ranks_on_one_node() {
    for project in projects() {
        project.write("ddp.py", include_str!("../cases/scripts/ddp.py"));
        let line = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint localhost:0 ddp.py";
        let words = [&*project.python].into_iter().chain(line.split(' ')).chain(["--batch-size", "{batch}"]);
        let report = project.assert_passed(Run::of(&mut project.exec_command("--batch-sizes 2", words)));
        assert_eq!((&report["trials"][0]["ranks"], &report["withheld"]), (&json!(2), &json!([])));
    }
}

/// Starts the daemon of mock_srun.py, and returns it with the name of its socket.
fn start_daemon(project: &Project) -> (Child, String) {
    let name = format!("sweep-test-{}-{}", process::id(), project.protection);
    project.write("mock_srun.py", include_str!("../cases/scripts/mock_srun.py"));
    let daemon = project.program(&project.python).args(["-B", "mock_srun.py", "serve", &name]).spawn().unwrap();
    wait_until(|| String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).contains(&name));
    (daemon, name)
}

#[test]
#[ignore = "needs Python"]
fn a_task_that_a_daemon_would_start_changes_no_file() {
    for project in projects() {
        let (mut daemon, name) = start_daemon(&project);
        let before = project.snapshot();
        let python = &*project.python;
        let words =
            [python, "mock_srun.py", "run", &name, python, "-c", "import os; os.remove('results.csv')", "{batch}"];
        let refused = Run::of(&mut project.exec_command("--batch-sizes 1", words));
        let allowed = Run::of(&mut project.exec_command(&format!("--batch-sizes 1 --network @{name}"), words));
        daemon.kill().and_then(|()| daemon.wait()).unwrap();

        assert_has(&refused.exits(3).stderr, &[&format!("blocked its connection to @{name}"), "--launcher"]);
        assert_has(&allowed.exits(2).stderr, &["started where sweep cannot protect", "--launcher"]);
        project.assert_unchanged(&before, "a stand-in for srun");
    }
}

#[test]
#[ignore = "needs Python"]
fn srun_in_the_command_is_refused_before_it_starts() {
    let project = Project::new(ordinary_user(), "auto");
    project.write("srun", "#!/bin/sh\ntouch ../marks/started");
    project.prepare("os.chmod('srun', 0o755)");
    let run = Run::of(&mut project.exec_command("--batch-sizes 1", ["./srun", "python", "train.py", "{batch}"]));
    assert_has(&run.exits(2).stderr, &["srun would start the script", "--launcher \"srun"]);
    assert_eq!(fs::metadata(project.path("../marks/started")).unwrap_err().kind(), ErrorKind::NotFound);
}
