//! `--gpu slurm` and `--format sbatch`, against a real Slurm whose nodes have stand-in GPUs.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::support::scripts::Scratch;
use crate::support::{Run, assert_has};
use crate::times::with_epochs;

/// A controller of this user's own. It takes its nodes to be powered down, and so judges jobs without reaching any.
struct Slurm {
    folder: Scratch,
    controller: Child,
}

impl Slurm {
    fn start() -> Self {
        let folder = Scratch::new();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let output_of = |words: &[&str]| Run::of(Command::new(words[0]).args(&words[1..])).stdout.trim().to_owned();
        let (user, host, path) = (output_of(&["id", "-un"]), output_of(&["hostname", "-s"]), folder.path(""));
        let settings = format!(
            "ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={port}\nSlurmUser={user}\n\
             CommunicationParameters=NoCtldInAddrAny\nAuthType=auth/none\nCredType=cred/none\n\
             StateSaveLocation={0}\nSlurmctldPidFile={0}/pid\nMailProg=/bin/true\n\
             SelectType=select/cons_tres\nSelectTypeParameters=CR_Core_Memory\nGresTypes=gpu\nEnforcePartLimits=ALL\n\
             PrivateData=cloud\nSuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=600\n\
             NodeName=DEFAULT CPUs=32 RealMemory=128000 State=CLOUD\n\
             NodeName=small NodeAddr=127.0.0.1 Gres=gpu:tesla_t4:2\n\
             NodeName=large[1-2] NodeAddr=127.0.0.1,127.0.0.1 Gres=gpu:a100:2 Features=80gb\n\
             PartitionName=short Nodes=small,large[1-2] MaxTime=5 Default=YES\n\
             PartitionName=long Nodes=large[1-2] MaxTime=2-00:00:00\n",
            path.display()
        );
        fs::write(folder.path("slurm.conf"), settings).unwrap();
        let mut controller = Command::new("/usr/sbin/slurmctld");
        controller.args(["-D", "-c"]).env("SLURM_CONF", folder.path("slurm.conf")).stderr(Stdio::null());
        let slurm = Self { controller: controller.spawn().unwrap(), folder };
        let start = Instant::now();
        while slurm.run(&mut Command::new("sinfo")).stdout.is_empty() {
            assert!(start.elapsed() < Duration::from_secs(60), "slurmctld has not started");
            thread::sleep(Duration::from_millis(200));
        }
        slurm
    }

    fn run(&self, command: &mut Command) -> Run {
        Run::of(command.env("SLURM_CONF", self.folder.path("slurm.conf")))
    }

    fn judge(&self, header: &str) -> Run {
        fs::write(self.folder.path("job"), format!("#!/bin/sh\n{header}true\n")).unwrap();
        self.run(Command::new("sbatch").arg("--test-only").arg(self.folder.path("job")))
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        _ = self.controller.kill();
        _ = self.controller.wait();
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA, and Debian's slurmctld and slurm-client"]
fn a_real_slurm_accepts_the_header_for_the_gpu_with_the_fewest_hours() {
    let (slurm, scratch) = (Slurm::start(), with_epochs());
    let header = |flags: &str| {
        let flags = format!("--format sbatch --batch-sizes 100 {flags}");
        slurm.run(&mut scratch.emulation("exec", &flags, "train.py {batch}")).exits(0).stdout
    };
    let best = header("--gpu slurm");
    let lines = ["partition=long\n", "constraint=80gb\n", "nodes=1\n", "gres=gpu:a100:1\n", "cpus-per-task=3\n"];
    assert_has(&best, &[&lines[..], &["--mem=", "--time=0-00:1", "# Or batch 100 on 1 x t4"]].concat());
    slurm.judge(&best).exits(0);

    let on_two_nodes = header("--gpu a100-80gb --gpus 4");
    assert_has(&on_two_nodes, &["nodes=2\n", "gres=gpu:a100:2\n", "cpus-per-task=6\n"]);
    slurm.judge(&on_two_nodes).exits(0);

    let too_long = header("--gpu t4");
    assert_has(&too_long, &["# Warning: partition short allows only 0-00:05:00"]);
    slurm.judge(&too_long).exits(1);
}
