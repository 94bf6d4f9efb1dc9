//! What a script reads back from an emulated GPU, and which of its lines are reported as guesses.

use serde_json::Value;

use crate::support::{assert_has, number};
use crate::{estimate_of, on_gpu};

/// The line and the text of each guess. The lines are counted from the start of the script's body.
fn guesses_in(body: &str) -> Vec<(u64, String)> {
    let report = estimate_of(&on_gpu(body), "").exits(0).json();
    let describe = |guess: &Value| {
        assert_has(guess["file"].as_str().unwrap(), &["train.py"]);
        (number(&guess["line"]) - crate::LINES_BEFORE_BODY, guess["what"].as_str().unwrap().to_owned())
    };
    report["guesses"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn what_comes_from_the_host_is_exact_and_a_healthy_run_is_no_guess() {
    let body = "\
labels = torch.tensor([3, 0, 7, 3, 255]).cuda()
valid = labels[labels != 255]
assert valid.tolist() == [3, 0, 7, 3]
assert torch.nn.functional.one_hot(valid).shape == (4, 8)
assert valid.unique().tolist() == [0, 3, 7]
assert torch.bincount(valid).tolist() == [1, 0, 0, 2, 0, 0, 0, 1]
assert torch.arange(3, device='cuda').repeat_interleave(valid[:3]).shape == (10,)
valid[1:].add_(1)
assert valid.max().item() == 8 and torch.equal(valid, torch.tensor([3, 1, 8, 4], device='cuda'))
activations = torch.randn(2048, 2048, device='cuda') * weight[0]
assert torch.isfinite(activations).all() and not activations.isnan().any()
assert torch.distributions.Categorical(logits=activations).sample().shape == (2048,)
print(f'loss {activations.mean().item():.3f}', activations)";
    assert_eq!(guesses_in(body), []);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_guesses_that_move_the_peak_are_listed_largest_first_with_their_lines() {
    let body = "\
scores = torch.randn(2048, 2048, device='cuda') * weight[0].detach()
selected = scores[scores > 0].repeat(20)
if scores.mean() > 0.5: print('this changes nothing')
extra = torch.zeros(1 << 28, device='cuda') if scores.sum() > 7 else None
del selected, extra";
    let guesses = guesses_in(body);
    assert_eq!(guesses.iter().map(|(line, _)| *line).collect::<Vec<_>>(), [4, 2], "{guesses:?}");
    for ((_, what), words) in guesses.iter().zip(["a condition", "a mask"]) {
        assert_has(what, &[words]);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn values_are_followed_in_inference_mode() {
    let body = "\
with torch.inference_mode():
    labels = torch.tensor([3, 0, 7, 3, 255]).cuda()
    assert torch.where(labels == 255, 1, labels).to(torch.int32).reshape(1, -1).tolist() == [[3, 0, 7, 3, 1]]
    assert (1 - labels[labels < 5] * 2).tolist() == [-5, 1, -5]";
    assert_eq!(guesses_in(body), []);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn streams_that_another_library_made_can_be_used() {
    let body = "\
import ctypes
for handle in [ctypes.c_void_p() for _ in range(4)]:
    ctypes.CDLL(None).cudaStreamCreate(ctypes.byref(handle))
    assert torch.cuda.ExternalStream(handle.value).cuda_stream == handle.value";
    assert_eq!(guesses_in(body), []);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_workspace_of_a_small_recurrent_layer_is_a_guess() {
    let body = "\
torch.nn.LSTM(8, 512).cuda()(torch.zeros(10, 4, 8, device='cuda'))
torch.nn.LSTM(8, 64).cuda()(torch.zeros(10, 4, 8, device='cuda'))";
    let guesses = guesses_in(body);
    assert_eq!(guesses.iter().map(|(line, _)| *line).collect::<Vec<_>>(), [2], "{guesses:?}");
    assert_has(&guesses[0].1, &["a small recurrent layer"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn only_a_failure_after_a_made_up_value_is_blamed_on_the_emulator() {
    let is_blamed = |body: &str| {
        estimate_of(&on_gpu(body), "--format table").exits(3).stdout.contains("An emulated GPU computes no values")
    };
    // The emulator works out a small tensor, and makes up what comes of a large one.
    assert!(is_blamed("assert (torch.rand(1 << 21, device='cuda') * weight[0]).sum().item() > 1e9"));
    assert!(!is_blamed("assert (torch.rand(9, device='cuda') * weight[0]).sum().item() > 1e9"));
    assert!(!is_blamed("open('no-such-data')"));
}
