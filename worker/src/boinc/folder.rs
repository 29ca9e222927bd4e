//! The data folders of BOINC clients, which a scavenger lends to its placeholders.
//!
//! A loan is a folder `lent-TAG`, which only the scavenger makes and removes. A node claims it by
//! making a folder inside, which even on NFS only one can do, and only while the loan stands.

use std::path::{Path, PathBuf};
use std::{fs, io};

use gleaner_protocol::Token;
use gleaner_workunits::{Name, Span, durable};
use serde::{Deserialize, Serialize};

const LOAN: &str = "lent-";

/// They travel in the loan, since they hold keys.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClientConfig {
    pub client: PathBuf,
    pub projects: Vec<Project>,
    pub proxy: Option<Proxy>,
    pub checkpoint_every: Span,
    pub idle_time: Span,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Project {
    /// As the client spells it.
    pub url: String,
    pub key: Token,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub is_socks: bool,
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tasks {
    /// All that their projects have not yet had back.
    pub held: u32,
    /// Those of them that can run.
    pub ready: u32,
    /// Unix time.
    pub first_deadline: Option<i64>,
}

/// What a folder's latest user has said of it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClientStatus {
    pub tag: Option<Name>,
    /// That placeholder has had a task to run.
    pub worked: bool,
    pub tasks: Tasks,
    /// Of all its users.
    pub cpu: Span,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(root: &Path, number: u32) -> Self {
        Self(root.join(number.to_string()))
    }

    /// The client's own.
    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    /// The end of the client's output.
    pub fn log(&self) -> PathBuf {
        self.0.join("client.log")
    }

    fn loan(&self, tag: &str) -> PathBuf {
        self.0.join(format!("{LOAN}{tag}"))
    }

    /// The tags of the placeholders that it is lent to: one at most, unless a loan was cut short.
    pub fn borrowers(&self) -> io::Result<Vec<String>> {
        let tag = |it: fs::DirEntry| Some(it.file_name().to_str()?.strip_prefix(LOAN)?.to_owned());
        fs::read_dir(&self.0)?.filter_map(|entry| entry.map(tag).transpose()).collect()
    }

    /// Ends any earlier loan.
    pub fn lend(&self, tag: &str, client_config: &ClientConfig) -> io::Result<()> {
        durable::private_folder(&self.0)?;
        self.borrowers()?.iter().try_for_each(|earlier| fs::remove_dir_all(self.loan(earlier)))?;
        durable::private_folder(&self.loan(tag))?;
        durable::write(&self.loan(tag).join("orders.json"), serde_json::to_vec(client_config)?)
    }

    /// `None` if another node has it, or the loan has ended.
    pub fn claim(&self, tag: &Name) -> io::Result<Option<ClientConfig>> {
        use io::ErrorKind::{AlreadyExists, NotFound};
        let loan = self.loan(tag.as_str());
        match fs::create_dir(loan.join("claimed")) {
            Ok(()) => Ok(Some(serde_json::from_slice(&fs::read(loan.join("orders.json"))?)?)),
            Err(error) if matches!(error.kind(), AlreadyExists | NotFound) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn status(&self) -> ClientStatus {
        let bytes = fs::read(self.0.join("standing.json")).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    /// Fails once the loan has ended. Only what has changed is written.
    pub fn publish(&self, status: &ClientStatus, log: &[u8]) -> io::Result<()> {
        if !self.loan(status.tag.as_ref().map_or("", Name::as_str)).try_exists()? {
            return Err(io::Error::other("it is now lent to another placeholder"));
        }
        if self.status() != *status {
            durable::write(&self.0.join("standing.json"), serde_json::to_vec(status)?)?;
        }
        match self.log() {
            file if fs::read(&file).is_ok_and(|old| old == log) => Ok(()),
            file => fs::write(file, log),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_has_one_user_at_a_time() {
        let root = tempfile::tempdir().unwrap();
        let (folder, [first, second]) =
            (Folder::new(root.path(), 0), ["a", "b"].map(|it| it.parse::<Name>().unwrap()));
        let (client, projects, proxy, checkpoint_every, idle_time) = Default::default();
        let client_config = ClientConfig { client, projects, proxy, checkpoint_every, idle_time };
        let claims = |tag| folder.claim(tag).unwrap().is_some();
        folder.lend("a", &client_config).unwrap();
        assert_eq!([claims(&second), claims(&first), claims(&first)], [false, true, false]);

        let status = ClientStatus { tag: Some(first.clone()), ..ClientStatus::default() };
        folder.publish(&status, b"").unwrap();
        folder.lend("b", &client_config).unwrap();
        assert!(folder.publish(&status, b"").is_err());
        assert_eq!([claims(&first), claims(&second)], [false, true]);
    }
}
