//! Takes the executor's place on other systems than Linux, which run only the built-in models.

use std::convert::Infallible;
use std::io;

use super::{Attempt, Log, Plan};
use crate::host::device::DeviceInfo;

pub(crate) struct ScriptExecutor {
    pub device: DeviceInfo,
    never_made: Infallible,
}

impl ScriptExecutor {
    pub fn open(_: Option<usize>) -> Result<Self, String> {
        Err("sweep needs Linux to follow a command's processes and to protect your files".into())
    }

    pub fn check_protection(&mut self, _: &Plan) -> io::Result<()> {
        match self.never_made {}
    }

    pub fn run(&mut self, _: &Plan, _: &Log) -> io::Result<Attempt> {
        match self.never_made {}
    }
}
