//! Admin queries, for rdsctl and the `RDS_INFO` tables. Programs should use `rdsctl status --json`.

use std::path::Path;

pub use rds_proto::admin::*;
use rds_proto::client::Role;
use serde::de::DeserializeOwned;

use crate::error::{self, Error, Result};
use crate::opening::{RESTART_TIMEOUT, open};
use crate::sys;

/// The state of the daemon at `path`.
pub fn status(path: &Path) -> Result<Status> {
    query(path, &Request::Status)
}

/// Asks the daemon at `path`, waiting up to 10 s if it is restarting.
pub fn query<T: DeserializeOwned>(path: &Path, request: &Request) -> Result<T> {
    serde_json::from_slice(&query_json(path, request)?).map_err(unintelligible)
}

/// Like [`query`], but gives the reply as the daemon wrote it.
pub fn query_json(path: &Path, request: &Request) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(request).map_err(unintelligible)?;
    let (_connection, [reply]) =
        open(path, (Role::Admin, &body), None, sys::now() + RESTART_TIMEOUT)?;
    sys::read_whole(reply.borrow())
}

fn unintelligible(error: serde_json::Error) -> Error {
    let text = format!("rdsd and this program did not understand each other ({error})");
    error::worded(libc::EPROTO, text + "; install matching versions")
}
