//! A server on loopback that records what it receives. It also stands in for a proxy and for the Hugging Face Hub.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

const COMMIT: &str = "1111111111111111111111111111111111111111";

pub struct Server {
    pub port: u16,
    received: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// The Hub has one repository, `lab/tiny`, whose files are those in `repository`.
    pub fn start(repository: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), received: Arc::default() };
        let received = server.received.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (received, repository) = (received.clone(), repository.clone());
                thread::spawn(move || serve(&stream, &received, &repository));
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The method and target of each request so far.
    pub fn received(&self) -> Vec<String> {
        self.received.lock().unwrap().clone()
    }

    pub fn received_other_than_downloads(&self) -> Vec<String> {
        let is_download = |request: &String| request.starts_with("GET ") || request.starts_with("HEAD ");
        self.received().into_iter().filter(|request| !is_download(request)).collect()
    }
}

/// Keeps the connection open, so that a client may use it for a request that must be withheld.
fn serve(mut stream: &TcpStream, received: &Mutex<Vec<String>>, repository: &Path) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some(request_line) = head.first() else { return Ok(()) };
        let request = request_line.trim_end_matches(" HTTP/1.1");
        received.lock().unwrap().push(request.into());
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        io::copy(&mut reader.by_ref().take(length.unwrap_or(0)), &mut io::sink())?;

        let (method, target) = request.split_once(' ').unwrap_or_default();
        let (status, body) = respond(target.split('?').next().unwrap(), repository);
        write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len())?;
        if method != "HEAD" {
            stream.write_all(&body)?;
        }
    }
}

/// Returns the status, followed by any headers, and the body.
fn respond(path: &str, repository: &Path) -> (String, Vec<u8>) {
    let found = |value: Value| ("200 OK".into(), value.to_string().into_bytes());
    let files = || repository.read_dir().unwrap().flatten();
    let name_of = |file: &fs::DirEntry| file.file_name().into_string().unwrap();
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["lab", "tiny", "resolve", _, name] => match fs::read(repository.join(name)) {
            Ok(content) => (format!("200 OK\r\nX-Repo-Commit: {COMMIT}\r\nETag: \"{name}\""), content),
            Err(_) => ("404 Not Found\r\nX-Error-Code: EntryNotFound".into(), Vec::new()),
        },
        ["api", "models", "lab", "tiny", "tree" | "paths-info", ..] => {
            let describe = |file: fs::DirEntry| json!({ "type": "file", "path": name_of(&file), "size": file.metadata().unwrap().len(), "oid": COMMIT });
            found(files().map(describe).collect())
        }
        ["api", "models", "lab", "tiny", ..] => {
            let siblings: Vec<_> = files().map(|file| json!({ "rfilename": name_of(&file) })).collect();
            found(json!({ "id": "lab/tiny", "sha": COMMIT, "siblings": siblings }))
        }
        ["api", "whoami-v2"] => found(json!({ "name": "ada" })),
        ["api", ..] | [_, _, "resolve", ..] => ("404 Not Found\r\nX-Error-Code: RepoNotFound".into(), Vec::new()),
        // This path counts as a read by POST, and the redirect keeps the method.
        ["moved", "git-upload-pack"] => ("307 Temporary Redirect\r\nLocation: /redirected".into(), Vec::new()),
        _ => ("200 OK".into(), b"real".into()),
    }
}
