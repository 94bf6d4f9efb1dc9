//! What a script caches before it first gets a made-up value outlives an estimate, and what it caches later does not.

use std::fs;

use serde_json::{Value, json};

use crate::project::{PROTECTIONS, Project, ordinary_user};
use crate::support::scripts::cuda_python;
use crate::support::{Run, assert_has, column};

/// A project of an ordinary user, whose Python has PyTorch for CUDA.
fn project(protection: &'static str) -> Project {
    let mut project = Project::new(ordinary_user(), protection);
    project.python = cuda_python();
    project
}

/// Estimates batches 1 to `trials`, all of which must pass.
#[track_caller]
fn estimate(project: &Project, trials: usize, flags: &str, code: &str) -> Value {
    let sizes: Vec<_> = (1..=trials).map(|size| size.to_string()).collect();
    let flags = format!("--estimate --gpu h100-80gb --batch-sizes {} {flags}", sizes.join(" "));
    let report = Run::of(project.command("exec", &flags, code).env("HF_HUB_OFFLINE", "1")).json();
    assert_eq!(column(&report, "status"), json!(vec!["ok"; trials]), "{report:#}");
    assert_eq!(report["protection"], project.protection);
    report
}

/// Runs Python on the CPU without sweep, and returns the last line that it prints.
#[track_caller]
fn run_for_real(project: &Project, code: &str) -> String {
    let mut command = project.program(&project.python);
    command.args(["-B", "-c", code, "1"]).env("HF_HUB_OFFLINE", "1").env("CUDA_VISIBLE_DEVICES", "");
    Run::of(&mut command).exits(0).stdout.lines().last().unwrap_or_default().to_owned()
}

fn warns_of_made_up_values(report: &Value) -> bool {
    report["warnings"].to_string().contains("made-up value")
}

/// The trial of batch N runs case N between two writes to a kept folder.
const AROUND_A_CASE: &str = "
import copy, ctypes, io, pickle, threading, safetensors.torch, torch
import torch.distributed as dist, torch._dynamo, torch.testing._internal.distributed.fake_pg
from torch import nn
def join(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=2)
def in_thread(work):
    thread = threading.Thread(target=work); thread.start(); thread.join()
def in_fork(work):
    os._exit(work() or 0) if os.fork() == 0 else os.wait()
batch = int(sys.argv[1])
weight = nn.Parameter(torch.ones(4)).cuda().detach().requires_grad_()
scores = weight.detach() * 2
labels = torch.tensor([3, 0, 3, 1]).cuda()
large = nn.Linear(200, 200)
open(f'cache/before-{batch}', 'w').close()
exec(json.load(open('cases.json'))[batch - 1])
open(f'cache/after-{batch}', 'w').close()
optimizer = torch.optim.SGD([weight], lr=0.1)
while True:
    weight.sum().backward()
    optimizer.step()";

/// Checks under each protection that every case keeps its first write, and keeps its second exactly if `is_harmless`.
#[track_caller]
fn assert_cases(cases: &[&str], is_harmless: bool) {
    for protection in PROTECTIONS {
        let project = project(protection);
        project.write("cases.json", &json!(cases).to_string());
        project.write("cache/older", "");
        let report = estimate(&project, cases.len(), "--keep cache", AROUND_A_CASE);
        let is_kept = |name: &str, index: usize| project.path(&format!("cache/{name}-{}", index + 1)).exists();
        let is_wrong = |index| !is_kept("before", index) || is_kept("after", index) != is_harmless;
        let wrong: Vec<_> = (0..cases.len()).filter(|&index| is_wrong(index)).map(|index| cases[index]).collect();
        assert!(wrong.is_empty(), "under {protection}: {wrong:#?}");
        assert_eq!(warns_of_made_up_values(&report), !is_harmless, "{report:#}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn each_way_of_reading_a_made_up_value_from_the_gpu_drops_later_writes() {
    let cases = [
        "scores[0].item()",
        "bool(scores.sum() > 0)",
        "scores.cpu()",
        "scores.tolist()",
        "str(scores)",
        "torch.save(scores, io.BytesIO())",
        "pickle.dumps(scores)",
        "safetensors.torch.save({'scores': scores})",
        "scores.to('cpu', non_blocking=True)",
        "torch.empty(4, pin_memory=True).copy_(scores, non_blocking=True)",
        "torch.empty(4).fill_(scores[0])",
        "torch.equal(scores, scores + 1)",
        "scores.nonzero()",
        "labels[scores > 0]",
        "scores.argsort().unique()",
        "labels[scores.argmax(0, keepdim=True)].cpu()",
        "scores.repeat(1 << 19).cpu()",
        "ctypes.CDLL(None).cudaMemcpy(ctypes.create_string_buffer(16), ctypes.c_void_p(scores.data_ptr()), 16, 2)",
        "in_thread(scores.cpu)",
        "with torch.inference_mode(): (scores > 0)[0].item()",
    ];
    assert_cases(&cases, false);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn what_other_ranks_would_have_sent_drops_later_writes() {
    let cases = [
        "join('gloo'); dist.all_reduce(torch.ones(1))",
        "join('gloo'); dist.broadcast(torch.ones(1), src=1)",
        "join('gloo'); dist.all_gather_object([None, None], 'my shard')",
        "join('nccl'); dist.all_gather_object([None, None], 'my shard')",
        "join('nccl'); dist.all_reduce(labels); (labels + 1).tolist()",
    ];
    assert_cases(&cases, false);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn using_the_hosts_random_weights_drops_later_writes() {
    let cases = [
        "large(torch.ones(200))",
        "copy.deepcopy(large).double()(torch.ones(200).double())",
        "in_fork(lambda: large(torch.ones(200)).numel() % 2)",
        "large.weight.detach().numpy()",
        "large.weight.tolist()",
        "in_thread(large.weight.sum)",
        "with torch.inference_mode(): large.weight.t().contiguous().to(torch.half).sum()",
        "torch.ones(400, 200)[:200].copy_(large.weight.detach())",
        "large.share_memory()",
        "nn.Linear(9000, 9000)(torch.ones(9000))",
        "torch.save(nn.init.ones_(nn.Linear(9000, 9000).weight), 'hollow.pt')",
        "large.weight.detach().cuda().cpu()",
        "torch.save(large.half().state_dict(), io.BytesIO())",
        "pickle.dumps(large)",
        "safetensors.torch.save(large.state_dict())",
        "torch.jit.save(torch.jit.script(large), io.BytesIO())",
    ];
    assert_cases(&cases, false);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn true_values_and_reads_that_never_reach_the_script_drop_nothing() {
    let cases = [
        "assert labels.max().item() == 3 and labels[labels > 0].unique().tolist() == [1, 3]\n\
         assert torch.equal(labels, labels.cpu().cuda()) and '[3, 0, 3, 1]' in str(labels)\n\
         torch.save(labels, io.BytesIO())",
        "assert scores.isfinite().all()",
        "scores.masked_fill(scores > 0, scores[0]); torch.multinomial(scores, 1); scores[:0].cpu()",
        "nn.init.trunc_normal_(large.weight); nn.utils.parametrizations.weight_norm(large)\n\
         copy.deepcopy(large).half().cuda()(torch.ones(200, device='cuda').half())",
        "large.load_state_dict({'weight': torch.eye(200), 'bias': torch.ones(200)}); large(torch.ones(200)).tolist()",
        "torch.save({'weight': torch.eye(3000)}, 'eye.pt'); layer = nn.Linear(3000, 3000, bias=False).double()\n\
         layer.load_state_dict(torch.load('eye.pt')); assert layer(torch.ones(3000).double()).sum() == 3000\n\
         nn.init.orthogonal_(large.weight); assert nn.init.ones_(large.weight).sum() == 40_000",
        "join('gloo'); dist.barrier(); dist.broadcast(torch.ones(1), src=0); dist.broadcast_object_list(['path'])",
        "join('nccl'); dist.barrier(); dist.broadcast_object_list(['path'])\n\
         model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(large, nn.BatchNorm1d(200))).cuda()\n\
         nn.parallel.DistributedDataParallel(model)(torch.ones(2, 200, device='cuda'))",
    ];
    assert_cases(&cases, true);
}

/// Its checkpoint holds both copies of a tied weight that is too large to be followed onto the GPU.
const SETS_UP_WITH_LIBRARIES: &str = "
import lightning, peft, transformers
sizes = dict(vocab_size=17_000, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
built = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))
built.config.save_pretrained('model')
zeros = {name: torch.zeros_like(tensor) for name, tensor in built.state_dict().items()}
safetensors.torch.save_file(zeros, 'model/model.safetensors')
transformers.AutoModelForCausalLM.from_pretrained('model', device_map='auto')
peft.get_peft_model(built, peft.LoraConfig(use_dora=True, r=300, target_modules=['q_proj']))
class Model(lightning.LightningModule):
    def validation_step(self, batch): pass
lightning.Trainer(devices=2, logger=False).validate(Model(), torch.utils.data.DataLoader(range(4)))";

#[test]
#[ignore = "needs PyTorch for CUDA, transformers, PEFT and Lightning"]
fn the_checks_that_libraries_make_as_they_set_up_drop_nothing() {
    assert_cases(&[SETS_UP_WITH_LIBRARIES], true);
}

/// Makes a tokenizer, a model and a data set of preferences.
const MAKES_MODEL_AND_DATA: &str = "
import json, tokenizers, torch, transformers
words = ['<pad>', '<eos>', '<unk>', *(f'w{index}' for index in range(8))]
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, '<unk>'))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokens = dict(pad_token='<pad>', eos_token='<eos>', unk_token='<unk>')
transformers.PreTrainedTokenizerFast(tokenizer_object=core, **tokens).save_pretrained('model')
torch.manual_seed(0)
sizes = dict(vocab_size=len(words), hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained('model')
with open('data.jsonl', 'w') as data:
    for row in range(8):
        print(json.dumps({'prompt': f'w{row} w1', 'chosen': f' w{row} w2', 'rejected': ' w3 w4 w5 w6 w7'}), file=data)";

/// How many results of `Dataset.map` the `datasets` cache holds that have this column.
fn cached_maps_with(project: &Project, column: &str) -> usize {
    let mut folders = vec![project.path("../home/.cache/huggingface/datasets")];
    let mut count = 0;
    while let Some(folder) = folders.pop() {
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else if path.file_name().unwrap().to_string_lossy().starts_with("cache-") {
                count += usize::from(String::from_utf8_lossy(&fs::read(path).unwrap()).contains(column));
            }
        }
    }
    count
}

const MAPS_TOKENS_AND_OUTPUTS: &str = "
import datasets, torch
model = torch.nn.Embedding(256, 128).cuda()
data = datasets.load_dataset('json', data_files='data.jsonl', split='train')
data = data.map(lambda row: {'token_ids': list(row['text'].encode())})
def embed(row):
    return {'embedding': model(torch.tensor(row['token_ids']).cuda()).mean(0).tolist()}
data = data.map(embed, new_fingerprint='embedded')
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    model.weight.sum().backward()
    optimizer.step()";

#[test]
#[ignore = "needs PyTorch for CUDA, and datasets"]
fn a_tokenising_map_stays_cached_and_a_map_of_the_networks_outputs_does_not() {
    for protection in PROTECTIONS {
        let project = project(protection);
        project.write("data.jsonl", "{\"text\": \"one\"}\n{\"text\": \"two\"}\n");
        let report = estimate(&project, 2, "", MAPS_TOKENS_AND_OUTPUTS);
        assert_eq!([cached_maps_with(&project, "token_ids"), cached_maps_with(&project, "embedding")], [1, 0]);
        assert!(warns_of_made_up_values(&report), "{report:#}");
    }
}

/// Prints the first loss. TRL names its cache by a hash of the reference's weights, which it takes while they are still
/// on the CPU. An estimate and a real run therefore use the same name.
const TRAINS_WITH_DPO: &str = "
import sys, datasets, torch, transformers, trl
model, reference = (transformers.AutoModelForCausalLM.from_pretrained('model') for _ in range(2))
data = datasets.load_dataset('json', data_files='data.jsonl', split='train')
settings = trl.DPOConfig(
    'out', precompute_ref_log_probs=True, max_length=None, per_device_train_batch_size=int(sys.argv[1]), max_steps=4,
    logging_steps=1, save_strategy='no', report_to=[], bf16=False, use_cpu=not torch.cuda.is_available())
tokenizer = transformers.AutoTokenizer.from_pretrained('model')
trainer = trl.DPOTrainer(model, reference, args=settings, train_dataset=data, processing_class=tokenizer)
trainer.train()
print(trainer.state.log_history[0]['loss'])";

#[test]
#[ignore = "needs PyTorch for CUDA, and TRL"]
fn after_an_estimate_dpo_has_the_first_loss_that_it_has_with_a_clean_cache() {
    let mut project = project(PROTECTIONS[0]);
    let clean_loss = run_for_real(&project, &format!("{MAKES_MODEL_AND_DATA}\n{TRAINS_WITH_DPO}"));
    // At the first step the model equals its reference, so the loss is ln 2.
    assert_has(&clean_loss, &["0.693"]);
    assert_eq!(cached_maps_with(&project, "ref_chosen_logps"), 1);
    for protection in PROTECTIONS {
        project.protection = protection;
        fs::remove_dir_all(project.path("../home/.cache")).unwrap();
        let report = estimate(&project, 1, "", TRAINS_WITH_DPO);
        assert!(cached_maps_with(&project, "chosen_ids") > 0, "the tokens were dropped under {protection}");
        assert_eq!(run_for_real(&project, TRAINS_WITH_DPO), clean_loss, "under {protection}");
        assert!(warns_of_made_up_values(&report), "{report:#}");
    }
}
