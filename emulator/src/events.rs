//! The events that the emulator sends to sweep. That of a call which is not emulated, or which the host cannot serve,
//! ends the trial, even if the script catches the call's error.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::sync::Mutex;
use std::{env, process};

use crate::ffi::lock;
use crate::libraries::{self, Frame};

/// These ask for the driver as they start, and do without it for all that the emulator leaves to them.
const LIBRARIES_THAT_ONLY_PROBE: [&str; 6] =
    ["libcudnn", "libcublasLt", "libcupti", "libnvrtc", "libnvJitLink", "libnvperf"];

/// Each function that these export is a documented call.
const NVIDIA_LIBRARIES: [&str; 8] =
    ["libcudart", "libcublas", "libcufft", "libcurand", "libcusolver", "libcusparse", "libcufile", "libnccl"];

pub fn refuse_call(name: &str) {
    send(&not_emulated(name));
}

/// `compiled_for` lists the architectures for which the kernel has code.
pub fn refuse_kernel(kernel: usize, compiled_for: &str, architecture: i32) {
    let library = libraries::frame_at(kernel).map_or("an extension".into(), |frame| frame.library);
    send(&format!("{library} has a kernel only for {compiled_for}, and would not run on sm_{architecture}"));
}

/// NVIDIA's own runtime has started, so a call has gone past the emulator. The stack shows which.
pub fn refuse_real_runtime() {
    if let Some(reason) = why_runtime_started(libraries::callers()) {
        send(&reason);
    }
}

fn why_runtime_started(callers: impl Iterator<Item = Frame>) -> Option<String> {
    let mut callers = callers.peekable();
    let library = &callers.peek()?.library.clone();
    let is_among = |names: &[&str]| names.iter().any(|name| library.starts_with(name));
    if is_among(&LIBRARIES_THAT_ONLY_PROBE) {
        return None;
    }
    if !is_among(&NVIDIA_LIBRARIES) {
        return Some(format!("{library} has CUDA's runtime linked into it, where its calls cannot be emulated"));
    }
    let outermost = callers.filter(|frame| frame.library == *library).last()?;
    Some(not_emulated(outermost.function.as_ref().unwrap_or(library)))
}

fn not_emulated(name: &str) -> String {
    format!("it calls {name}, which is not emulated")
}

fn send(reason: &str) {
    send_event("not_emulated", "reason", reason);
}

/// Tells sweep that the host's memory has run out. CUDA has one error for that and for a full GPU, so the script's own
/// exception would blame the GPU. `failure.rs` in src/script/ knows the phrase "cannot allocate memory".
pub fn report_lack_of_host_memory(bytes: usize, kind: &str) {
    send_event("raised", "text", &format!("the host cannot allocate memory for {bytes} {kind} bytes"));
}

/// Tells sweep how much managed memory the process has, each time that is more than ever before.
pub fn report_managed_memory(bytes: usize) {
    _ = append_event("managed", "bytes", &bytes.to_string());
}

/// Tells sweep the size of a convolution's workspace, by which it knows that request in the allocator's history.
pub fn report_workspace(bytes: i64) {
    static REPORTED: Mutex<BTreeSet<i64>> = Mutex::new(BTreeSet::new());
    if lock(&REPORTED).insert(bytes) {
        _ = append_event("workspace", "bytes", &bytes.to_string());
    }
}

fn send_event(event: &str, field: &str, text: &str) {
    let text: String = text.chars().filter(|&letter| !letter.is_control() && !"\"\\".contains(letter)).collect();
    if append_event(event, field, &format!("\"{text}\"")).is_err() {
        eprintln!("sweep's emulator: {text}");
    }
}

/// Appends to the trial's events, in the form that `events.rs` in src/script/ reads. `value` is JSON.
fn append_event(event: &str, field: &str, value: &str) -> io::Result<()> {
    let line = format!("{{\"pid\":{},\"event\":\"{event}\",\"{field}\":{value}}}\n", process::id());
    OpenOptions::new().append(true).open(env::var_os("SWEEP_EVENTS").unwrap_or_default())?.write_all(line.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reason(stack: &[(&str, Option<&str>)]) -> Option<String> {
        let frame = |&(library, function): &(&str, Option<&str>)| Frame {
            library: library.into(),
            function: function.map(String::from),
        };
        why_runtime_started(stack.iter().map(frame))
    }

    #[test]
    fn the_call_that_is_named_is_the_one_that_entered_the_library() {
        let stack = [
            ("libcusolver.so.12", None),
            ("libc.so.6", Some("pthread_once")),
            ("libcusolver.so.12", Some("cusolverDnCreate")),
            ("libtorch_cuda.so", Some("svd")),
        ];
        assert_eq!(reason(&stack).unwrap(), "it calls cusolverDnCreate, which is not emulated");
    }

    #[test]
    fn an_extension_with_its_own_runtime_is_named_and_a_probe_is_not() {
        assert!(reason(&[("scan.so", None)]).unwrap().starts_with("scan.so has CUDA's runtime linked"));
        assert_eq!(reason(&[("libcudnn_graph.so.9", None)]), None);
    }
}
