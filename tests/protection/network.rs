//! A trial's Python may download, and may not send. Every request is aimed at loopback.

mod server;

use std::io;
use std::net::UdpSocket;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use serde_json::{Value, json};

use crate::project::{Project, ordinary_user};
use crate::support::scripts::log_of;
use crate::support::{Run, assert_has, trial};
use server::Server;

/// Each defines `fetch`, which returns the body of a response whose status reports success.
const CLIENTS: [(&str, &str); 6] = [
    (
        "urllib",
        "import urllib.request
def fetch(method, url, body=None, headers={}):
    return urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method)).read()",
    ),
    (
        "requests",
        "import requests
session = requests.Session()
def fetch(method, url, body=None, headers={}):
    response = session.request(method, url, data=body, headers=headers)
    response.raise_for_status()
    return response.content",
    ),
    (
        "httpx",
        "import httpx
client = httpx.Client(follow_redirects=True)
def fetch(method, url, body=None, headers={}):
    return client.request(method, url, content=body, headers=headers).raise_for_status().content",
    ),
    (
        "httpx2",
        "import httpx2
client = httpx2.Client(follow_redirects=True)
def fetch(method, url, body=None, headers={}):
    return client.request(method, url, content=body, headers=headers).raise_for_status().content",
    ),
    (
        "asynchronous httpx",
        "import asyncio, httpx
loop, client = asyncio.new_event_loop(), httpx.AsyncClient(follow_redirects=True)
def fetch(method, url, body=None, headers={}):
    response = loop.run_until_complete(client.request(method, url, content=body, headers=headers))
    return response.raise_for_status().content",
    ),
    (
        "aiohttp",
        "import asyncio, aiohttp
async def open_session():
    return aiohttp.ClientSession(raise_for_status=True, trust_env=True)
loop = asyncio.new_event_loop()
session = loop.run_until_complete(open_session())
def fetch(method, url, body=None, headers={}):
    response = loop.run_until_complete(session.request(method, url, data=body, headers=headers))
    return loop.run_until_complete(response.read())",
    ),
];

const TINY_MODEL: &str = "
import torch, transformers
config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config)
";

/// An ordinary user's project, whose scripts know the server as `URL` and as the Hub.
struct Lab {
    project: Project,
    server: Server,
}

impl Lab {
    fn new() -> Self {
        let project = Project::new(ordinary_user(), "overlay");
        let server = Server::start(project.path("../elsewhere"));
        Self { project, server }
    }

    fn run(&self, flags: &str, variables: &[(&str, &str)], code: &str) -> Run {
        let code = format!("URL = '{}'\n{code}", self.server.url());
        let mut command = self.project.command("exec", &format!("--batch-sizes 1 {flags}"), &code);
        Run::of(command.env("HF_ENDPOINT", self.server.url()).envs(variables.iter().copied()))
    }

    /// Returns the report of one trial, which must have passed.
    #[track_caller]
    fn pass(&self, flags: &str, variables: &[(&str, &str)], code: &str) -> Value {
        let report = self.run(flags, variables, code).json();
        assert_eq!(trial(&report, 1)["status"], "ok", "{code}\n{}", self.log(&report));
        report
    }

    fn log(&self, report: &Value) -> String {
        log_of(&json!({ "log": self.project.path(trial(report, 1)["log"].as_str().unwrap()) }))
    }
}

fn withheld(report: &Value) -> Vec<String> {
    let describe = |request: &Value| format!("{} {}", request["method"], request["host"]).replace('"', "");
    report["withheld"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
#[ignore = "needs HTTP clients"]
fn extras_each_client_downloads_and_goes_on_after_what_it_may_not_send() {
    let script = "
assert fetch('GET', URL + '/before') == b'real'
assert json.loads(fetch('POST', URL + '/webhook', b'x' * 5_000_000)) == {'ok': True}
for method in ('PUT', 'PATCH', 'DELETE'):
    fetch(method, URL + '/runs/7')
fetch('HEAD', URL + '/after')
assert fetch('OPTIONS', URL + '/after') == b'real'
# The server speaks no TLS, so these pass only if no connection is made.
fetch('POST', URL.replace('http://127.0.0.1', 'https://localhost'), b'secret')
fetch('GET', URL + '/overridden', headers={'X-HTTP-Method-Override': 'PURGE'})
fetch('GET', URL + '/overridden?_method=move')
fetch('GET', URL + '/socket', headers={'Connection': 'Upgrade', 'Upgrade': 'websocket'})";
    for (name, client) in CLIENTS {
        let lab = Lab::new();
        let report = lab.pass("", &[], &format!("{client}{script}"));
        assert_eq!(lab.server.received(), ["GET /before", "HEAD /after", "OPTIONS /after"], "{name}");
        let mut expected = ["CONNECT", "DELETE", "MOVE", "PATCH", "POST", "PURGE", "PUT"]
            .map(|method| format!("{method} 127.0.0.1"))
            .to_vec();
        expected.insert(5, "POST localhost".into());
        assert_eq!(withheld(&report), expected, "{name}");
    }
}

#[test]
#[ignore = "needs HTTP clients"]
fn extras_a_read_that_is_redirected_is_judged_again() {
    // urllib follows no redirect that keeps a POST.
    for (name, client) in &CLIENTS[1..] {
        let lab = Lab::new();
        let report = lab.pass("", &[], &format!("{client}\nfetch('POST', URL + '/moved/git-upload-pack', b'want')"));
        assert_eq!(lab.server.received(), ["POST /moved/git-upload-pack"], "{name}");
        assert_eq!(withheld(&report), ["POST 127.0.0.1"], "{name}");
    }
}

#[test]
#[ignore = "needs HTTP clients"]
fn extras_a_request_through_a_proxy_is_judged_by_its_own_host() {
    let script = "
assert fetch('GET', 'http://data.invalid/set') == b'real'
assert fetch('POST', 'http://allowed.invalid/log', b'loss') == b'real'
fetch('POST', 'http://plain.invalid/log', b'loss')
fetch('POST', 'https://tunnelled.invalid/log', b'loss')";
    for (name, client) in CLIENTS {
        let lab = Lab::new();
        let proxy = lab.server.url();
        let variables = [("http_proxy", proxy.as_str()), ("https_proxy", proxy.as_str())];
        let report =
            lab.pass("--network allowed.invalid --network 127.0.0.1", &variables, &format!("{client}{script}"));
        assert_eq!(lab.server.received(), ["GET http://data.invalid/set", "POST http://allowed.invalid/log"], "{name}");
        assert_eq!(withheld(&report), ["POST plain.invalid", "POST tunnelled.invalid"], "{name}");
    }
}

#[test]
#[ignore = "needs Python"]
fn network_allows_a_host_or_one_of_its_ports_or_all() {
    let lab = Lab::new();
    let script = format!("{}\nfetch('POST', URL + '/log', b'loss')", CLIENTS[0].1);
    let (own_port, other_port) = (format!("127.0.0.1:{}", lab.server.port), "127.0.0.1:1");
    let cases = [("all", true), ("127.0.0.1", true), (&own_port, true), (other_port, false), ("127.0.0.2", false)];
    for (host, is_sent) in cases {
        let before = lab.server.received().len();
        let report = lab.pass(&format!("--network {host}"), &[], &script);
        assert_eq!(lab.server.received().len() - before, usize::from(is_sent), "{host}");
        assert_eq!(withheld(&report).is_empty(), is_sent, "{host}");
    }
}

#[test]
#[ignore = "needs Python"]
fn the_table_names_what_was_withheld_and_the_flag_that_allows_it() {
    let script = format!("{}\nfetch('POST', URL, b'done')\nfetch('DELETE', URL)", CLIENTS[0].1);
    let run = Lab::new().run("--format table", &[], &script);
    assert_has(&run.stdout, &["Withheld", "DELETE 127.0.0.1, POST 127.0.0.1", "--network HOST"]);
}

#[test]
#[ignore = "needs Python"]
fn a_trial_may_send_to_its_own_server() {
    let script = "
import http.server, threading
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'own')
server = http.server.HTTPServer(('127.0.0.1', 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for host in ('127.0.0.1', 'localhost'):
    assert fetch('POST', f'http://{host}:{server.server_port}') == b'own'";
    let report = Lab::new().pass("", &[], &format!("{}{script}", CLIENTS[0].1));
    assert_eq!(withheld(&report), [""; 0]);
}

#[test]
#[ignore = "needs Python"]
fn a_download_leaves_no_permit_for_a_socket_of_the_scripts_own() {
    let script = "
import errno, socket
fetch('GET', URL)
assert socket.socket().connect_ex(('127.0.0.1', int(URL.split(':')[2]))) == errno.EACCES";
    Lab::new().pass("", &[], &format!("{}{script}", CLIENTS[0].1));
}

#[test]
#[ignore = "needs Python"]
fn a_client_of_a_daemon_is_judged_by_its_socket_and_not_by_its_method() {
    let script = "
import http.client, socket
class Daemon(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect('\\0' + os.environ['DAEMON'])
try:
    Daemon('localhost').request('POST', '/containers/create')
except PermissionError:
    print('refused')";
    let lab = Lab::new();
    let name = format!("sweep-test-daemon-{}", lab.server.port);
    let daemon = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    daemon.set_nonblocking(true).unwrap();
    let variables = [("DAEMON", name.as_str())];
    assert_has(&lab.log(&lab.pass("", &variables, script)), &["refused"]);
    assert!(daemon.accept().is_err());

    lab.pass(&format!("--network @{name}"), &variables, script);
    assert_has(&io::read_to_string(daemon.accept().unwrap().0).unwrap(), &["POST /containers/create"]);
}

#[test]
#[ignore = "needs Python"]
fn a_datagram_socket_learns_its_own_address_and_sends_nothing() {
    let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
    let script = format!(
        "import contextlib, socket
for connect in (socket.socket.connect, socket.socket.connect_ex):
    probe = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    assert not connect(probe, ('localhost', {}))
    assert probe.getsockname()[0] == '127.0.0.1'
    with contextlib.suppress(BrokenPipeError):
        probe.send(b'loss')",
        receiver.local_addr().unwrap().port()
    );
    Lab::new().pass("", &[], &script);
    receiver.set_nonblocking(true).unwrap();
    assert!(receiver.recv(&mut [0; 8]).is_err());
}

#[test]
#[ignore = "needs huggingface_hub"]
fn extras_a_made_up_response_is_not_cached_but_what_follows_a_push_is() {
    let script = "
import huggingface_hub
huggingface_hub.create_repo('ada/model')
pathlib.Path('../marks/download').write_bytes(fetch('GET', URL))
response = fetch('POST', URL + '/embed', b'text')
pathlib.Path('../marks/embedding').write_bytes(response)
print('cached')";
    let lab = Lab::new();
    let run = lab.run("", &[], &format!("{}{script}", CLIENTS[0].1));
    assert_has(&lab.log(&run.json()), &["cached"]);
    assert_eq!(lab.project.read("../marks/download"), "real");
    assert!(!lab.project.path("../marks/embedding").exists());
}

#[test]
#[ignore = "needs transformers"]
fn extras_a_model_is_downloaded_by_name_and_stays_in_the_cache() {
    let lab = Lab::new();
    lab.project.prepare(&format!("{TINY_MODEL}model.save_pretrained('../elsewhere')"));
    let script = "
import huggingface_hub, torch, transformers
assert huggingface_hub.constants.HF_HUB_DISABLE_XET
model = transformers.AutoModelForCausalLM.from_pretrained('lab/tiny')
assert 'config.json' in os.listdir(huggingface_hub.snapshot_download('lab/tiny'))
assert huggingface_hub.get_paths_info('lab/tiny', ['config.json'])
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    optimizer.step()";
    let report = lab.pass("", &[], script);
    assert_eq!(withheld(&report), [""; 0]);
    assert_eq!(lab.server.received_other_than_downloads(), ["POST /api/models/lab/tiny/paths-info/main"]);
    assert!(lab.project.path("../home/.cache/huggingface/hub/models--lab--tiny/blobs/model.safetensors").exists());
}

#[test]
#[ignore = "needs transformers"]
fn extras_a_script_that_publishes_trains_and_publishes_nothing() {
    let script = "
import requests
model.push_to_hub('ada/before-training')
requests.post(URL + '/webhook', json={'text': 'started'}).raise_for_status()
requests.delete(URL + '/runs/7').raise_for_status()
arguments = transformers.TrainingArguments(
    'out', max_steps=2, save_steps=1, push_to_hub=True, hub_strategy='all_checkpoints', report_to=[])
samples = [{'input_ids': [1, 2], 'labels': [1, 2]}] * 16
trainer = transformers.Trainer(model, arguments, train_dataset=samples)
trainer.train()
assert all(job.result().oid for job in trainer.push_in_progress.jobs)
print('pushed to', trainer.push_to_hub().repo_url.repo_id)";
    for (variables, owner) in [(&[("HF_TOKEN", "hf_made_up")][..], "ada"), (&[], "sweep-trial")] {
        let lab = Lab::new();
        let report = lab.pass("--steps 5", variables, &format!("{TINY_MODEL}{script}"));
        assert_has(&lab.log(&report), &[&format!("pushed to {owner}/out")]);
        assert_eq!(lab.server.received_other_than_downloads(), [""; 0]);
        assert_eq!(withheld(&report), ["DELETE 127.0.0.1", "POST 127.0.0.1"]);
    }
}

#[test]
#[ignore = "needs transformers"]
fn extras_each_write_to_the_hub_does_nothing_unless_the_hub_is_allowed() {
    let script = "
import huggingface_hub as hub
assert hub.create_repo('ada/set', repo_type='dataset').repo_type == 'dataset'
assert hub.upload_file(path_or_fileobj=b'0', path_in_repo='a', repo_id='ada/model', create_pr=True).pr_num == 1
assert hub.upload_folder(repo_id='ada/model', folder_path='.', delete_patterns='*', run_as_future=True).result().oid
assert hub.create_commit('ada/model', [], commit_message='Empty').commit_message == 'Empty'
hub.ModelCard('A card').push_to_hub('ada/model')
hub.create_tag('ada/model', tag='v1')
hub.delete_file('a', 'ada/model')
hub.HfApi().delete_files('ada/model', ['*'])
hub.delete_repo('ada/model')
import datasets
assert datasets.Dataset().push_to_hub('ada/set').repo_url.repo_type == 'dataset'";
    let lab = Lab::new();
    lab.project.write("../site/datasets/__init__.py", "from . import config\nclass Dataset:\n    push_to_hub = print");
    lab.project.write("../site/datasets/config.py", &format!("HF_ENDPOINT = '{}'", lab.server.url()));
    let report = lab.pass("", &[("PYTHONPATH", "../site")], script);
    assert_eq!(lab.server.received_other_than_downloads(), [""; 0]);
    assert_eq!(withheld(&report), ["DELETE 127.0.0.1", "POST 127.0.0.1"]);

    lab.pass(
        "--network 127.0.0.1",
        &[],
        "import huggingface_hub as hub\nhub.delete_repo('ada/model', missing_ok=True)",
    );
    assert_eq!(lab.server.received_other_than_downloads(), ["DELETE /api/repos/delete"]);
}

#[test]
#[ignore = "needs transformers"]
fn extras_a_trial_does_not_use_up_the_users_refresh_token() {
    let lab = Lab::new();
    lab.project.write("../home/.cache/huggingface/token", "hf_old");
    let stored = "[mine]\nhf_token = hf_old\nrefresh_token = once\nexpires_at = 1\n";
    lab.project.write("../home/.cache/huggingface/stored_tokens", stored);
    let script = "import huggingface_hub\nassert huggingface_hub.get_token() == 'hf_old'";
    assert_has(&lab.log(&lab.pass("", &[], script)), &["sweep does not let a trial renew a token"]);
    assert_eq!(lab.server.received_other_than_downloads(), [""; 0]);
}

/// The trackers are stand-ins with the real packages' entry points.
#[test]
#[ignore = "needs Python"]
fn trackers_are_off_wherever_the_script_points_them() {
    let mlflow_utils = "import os\ndef get_tracking_uri(): return os.environ['MLFLOW_TRACKING_URI']\n\
                        def _resolve_tracking_uri(uri=None): return uri or get_tracking_uri()";
    let trackio = "import os\ndef init(project, name=None, space_id=None, resume='never'):\n    \
                   return project, space_id or os.environ.get('TRACKIO_SPACE_ID'), resume\n\
                   def sync(project): raise SystemExit('deployed')";
    let with_mode = "def init(mode): return mode\ndef login(key): raise SystemExit('logged in')";
    let lab = Lab::new();
    for (name, code) in [
        ("mlflow/__init__", "from .tracking._tracking_service.utils import get_tracking_uri, _resolve_tracking_uri"),
        ("mlflow/tracking/_tracking_service/utils", mlflow_utils),
        ("trackio", trackio),
        ("wandb", with_mode),
        ("swanlab", with_mode),
        ("neptune", "class Run:\n    def __init__(self, mode): self.mode = mode\ninit_run = Run"),
    ] {
        lab.project.write(&format!("../site/{name}.py"), code);
    }
    let script = "
os.environ.update(MLFLOW_TRACKING_URI=URL, TRACKIO_SPACE_ID='ada/board')
import mlflow, neptune, swanlab, trackio, wandb
assert mlflow.get_tracking_uri().startswith('file:') and mlflow._resolve_tracking_uri(URL).startswith('file:')
assert trackio.init('project', 'run', 'ada/board', resume='must') == ('project', None, 'allow')
trackio.sync('project')
for tracker in (wandb, swanlab):
    assert tracker.login('key') and tracker.init(mode='online') == 'disabled'
assert neptune.init_run(mode='async').mode == 'debug'";
    lab.pass("--network all", &[("PYTHONPATH", "../site")], script);
}
