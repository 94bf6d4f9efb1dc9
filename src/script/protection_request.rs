//! What the user asks of a trial's protection, and what came of it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::config::edit::Edit;

/// The value of `--protection`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ProtectionChoice {
    #[default]
    Auto,
    Overlay,
    Undo,
    None,
}

/// What the user asked for with `--protection`, `--keep`, `--edit`, `--network` and `--host-memory`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProtectionRequest {
    pub choice: ProtectionChoice,
    pub keep: Vec<String>,
    /// They still hold the placeholder for the batch.
    pub edits: Vec<Edit>,
    pub network: Vec<AllowedHost>,
    /// The most that an emulated trial may take of the worker's machine. `None` is half of what is free.
    pub host_memory_bytes: Option<u64>,
}

/// The protection that a trial ran under, from the weakest to the strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Protection {
    #[default]
    None,
    Undo,
    Overlay,
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Undo => "undo",
            Self::Overlay => "overlay",
        })
    }
}

/// How a trial was protected.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProtectionOutcome {
    pub in_force: Protection,
    /// The trial saw the files of `--edit` as they are, since it had neither the overlay nor the hook.
    pub missed_edits: bool,
    /// What the user must be told, such as where an original is that could not be put back.
    pub warnings: Vec<String>,
}

/// A value of `--network`. hook/sweep_hook/guard/ reads it as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum AllowedHost {
    All,
    /// `name` is in lower case, and may be an IP address. Without a port, each of the host's is allowed.
    Host {
        name: String,
        port: Option<u16>,
    },
    /// The path of a Unix socket, or `@` and the name of an abstract one.
    Socket {
        name: String,
    },
}

impl FromStr for AllowedHost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        if text.eq_ignore_ascii_case("none") {
            return Err("leave the flag out, and a trial may only download".into());
        }
        if text.starts_with(['/', '@']) {
            return Ok(Self::Socket { name: text.into() });
        }
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(Self::Host { name: address.to_string(), port: None });
        }
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self::Host { name: address.ip().to_string(), port: Some(address.port()) });
        }
        let problem = || "give all, a host such as example.org or example.org:5000, or a socket's absolute path".into();
        let (name, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
        let port = port.map(str::parse).transpose().map_err(|_| problem())?;
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        is_name.then(|| Self::Host { name: name.to_ascii_lowercase(), port }).ok_or_else(problem)
    }
}

/// A request that a trial made, and that was not sent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Withheld {
    /// HTTP's, or `CONNECT` for a connection whose requests sweep cannot see.
    pub method: String,
    /// It has a form that `--network` takes.
    pub host: String,
}

impl Withheld {
    pub(super) fn connection(host: String) -> Self {
        Self { method: "CONNECT".into(), host }
    }
}

impl fmt::Display for Withheld {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.method, self.host.escape_debug())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_name_or_an_address_with_or_without_a_port() {
        let host = |name: &str, port| Ok(AllowedHost::Host { name: name.into(), port });
        assert_eq!("Data.Example.org".parse(), host("data.example.org", None));
        assert_eq!("db:5432".parse(), host("db", Some(5432)));
        assert_eq!("::1".parse(), host("::1", None));
        assert_eq!("[::1]:80".parse(), host("::1", Some(80)));
        for wrong in ["", "none", "https://example.org", "example.org/path", "a,b", "db:99999"] {
            assert!(wrong.parse::<AllowedHost>().is_err(), "{wrong}");
        }
    }
}
