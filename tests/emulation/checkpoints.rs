//! What a rehearsal saves takes no disk, and neither replaces nor removes a real checkpoint.

use std::io::ErrorKind;
use std::net::TcpListener;

use serde_json::json;

use crate::support::scripts::{Scratch, log_of};
use crate::support::{assert_has, column};

/// It rotates its checkpoints as timm does, and then prints what it finds.
const TRAIN: &str = "
import os, shutil, sys, torch, safetensors.torch
net = torch.nn.Linear(4096, 4096).cuda()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(10):
    net(torch.zeros(int(sys.argv[1]), 4096, device='cuda')).sum().backward()
    optimizer.step()
torch.save(net.state_dict(), 'new.pt')
safetensors.torch.save_file(net.state_dict(), 'new.safetensors')
net.load_state_dict(torch.load('new.pt'))
net.load_state_dict(safetensors.torch.load_file('new.safetensors'))
print('small', all(os.stat(name).st_blocks < 64 for name in ('new.pt', 'new.safetensors')))

torch.save(net, 'best.pt')
safetensors.torch.save_file(net.state_dict(), 'best.pt')
os.unlink('last.pt')
os.rename('new.pt', 'last.pt')
shutil.rmtree('old')
os.makedirs('old')
print('real', [os.path.exists(name) and open(name, 'rb').read(6) for name in ('best.pt', 'last.pt', 'old/1.pt')])
";

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_rehearsed_checkpoint_is_hollow_and_leaves_the_real_ones_even_while_undo_runs() {
    for protection in ["overlay", "undo"] {
        let real = ["best.pt", "last.pt", "old/1.pt"];
        let scratch = real.iter().fold(Scratch::new().with("train.py", TRAIN), |it, name| it.with(name, "a week"));
        let flags = format!("--batch-sizes 2 --protection {protection}");
        let report = scratch.emulate("exec", &flags, "train.py {batch}").exits(0).json();
        let (row, is_seen_by_others) = (&report["trials"][0], protection == "undo");
        assert_eq!((&row["activities"][1]["name"], &report["not_reached"]), (&json!("checkpoint"), &json!([])));
        assert_has(&log_of(row), &["small True"]);
        assert_eq!(log_of(row).contains("real [b'a week', b'a week', b'a week']"), is_seen_by_others);
        assert!(real.iter().all(|name| scratch.read(name) == "a week") && !scratch.path("new.safetensors").exists());
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn without_protection_nothing_is_rehearsed_unasked() {
    let scratch = Scratch::new().with("train.py", TRAIN);
    let report = scratch.emulate("exec", "--batch-sizes 2 --protection none", "train.py {batch}").exits(0).json();
    assert!(column(&report, "activities") == json!([[]]) && !scratch.path("new.safetensors").exists());
    assert_has(&report["not_reached"].to_string(), &["--rehearse"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_model_that_was_never_trained_is_not_uploaded_even_to_an_allowed_host() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let (address, training) = (server.local_addr().unwrap(), TRAIN.split("torch.save").next().unwrap());
    let upload = format!(
        "import subprocess, urllib.request\nurllib.request.urlopen('http://{address}', b'weights', timeout=5)\n\
         subprocess.run(['bash', '-c', 'echo weights > /dev/tcp/127.0.0.1/{}'])",
        address.port()
    );
    let scratch = Scratch::new().with("train.py", &format!("{training}{upload}"));
    let report = scratch.emulate("exec", "--batch-sizes 2 --network all", "train.py {batch}").exits(0).json();
    assert_has(&report["withheld"].to_string(), &["POST", "CONNECT"]);
    assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
