//! A trial leaves the user's files as they were, under the overlay and under undo.
//!
//! Run as root, each test also runs as an ordinary user. The tests are ignored because they need Python and a kernel
//! that allows user namespaces; `make test` runs them.
#![cfg(target_os = "linux")]

mod choice;
mod connections;
mod crashes;
mod edits;
mod frameworks;
mod made_up;
mod network;
mod other_jobs;
mod privacy;
mod project;
mod random_changes;
mod sandbox;
mod seal;
mod shared_folder;
#[path = "../support/mod.rs"]
mod support;
mod writes;
