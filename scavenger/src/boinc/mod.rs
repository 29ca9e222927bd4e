//! BOINC as work for idle nodes: the `[boinc]` section, and the clients' data folders.

mod addresses;
mod folders;

use std::fs;
use std::path::{Path, PathBuf};

use gleaner_protocol::Token;
use gleaner_worker::boinc::folder::{self, ClientConfig, Proxy};
use gleaner_workunits::{Invalid, Span, durable, invalid};
use serde::Deserialize;

pub use self::folders::BoincFolders;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub projects: Vec<Project>,
    /// Beside those of the server's projects.
    pub weight: f64,
    /// A path, or a name on the nodes' PATH.
    pub client: PathBuf,
    proxy: Option<String>,
    checkpoint_every: Span,
    /// How long a client with no task keeps its node.
    idle_time: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            projects: Vec::new(),
            weight: 1.0,
            client: "boinc".into(),
            proxy: None,
            checkpoint_every: Span::from_secs(60),
            idle_time: Span::from_secs(120),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "{ url = \"…\", key_file = \"…\" }")]
pub struct Project {
    pub url: String,
    pub key_file: PathBuf,
}

impl Project {
    /// The file holds the key alone, or is a client's `account_*.xml`.
    fn key(&self) -> Result<Token, Invalid> {
        let file = self.key_file.display();
        let text = fs::read(&self.key_file)
            .map_err(|error| invalid!("cannot read the key file {file}: {error}"))?;
        let text = String::from_utf8_lossy(&text);
        let key = text.split_once("<authenticator>").and_then(|(_, rest)| rest.split('<').next());
        Token::new(key.unwrap_or(&text))
            .inspect(|_| drop(durable::make_private(&self.key_file)))
            .map_err(|_| invalid!("{file} must hold the account key of {}, and no more", self.url))
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<(), Invalid> {
        let mut urls = Vec::new();
        for project in &self.projects {
            let url =
                addresses::master_url(&project.url).map_err(|it| it.within("boinc.projects"))?;
            if urls.contains(&url) {
                return Err(invalid!("boinc.projects: {url} is there twice"));
            }
            urls.push(url);
        }
        if urls.is_empty() {
            Err(invalid!("[boinc] needs `projects = [{{ url = \"…\", key_file = \"…\" }}]`"))
        } else if !(1e-6..=1e6).contains(&self.weight) {
            Err(invalid!("`boinc.weight` must be from 0.000001 to 1000000"))
        } else {
            self.proxy().map(drop)
        }
    }

    pub(crate) fn resolve_paths(&mut self, resolve: impl Fn(&Path) -> PathBuf) {
        self.projects.iter_mut().for_each(|it| it.key_file = resolve(&it.key_file));
        if self.client.components().count() > 1 {
            self.client = resolve(&self.client);
        }
    }

    fn proxy(&self) -> Result<Option<Proxy>, Invalid> {
        let read = |text: &str| addresses::proxy(text).map_err(|it| it.within("boinc.proxy"));
        self.proxy.as_deref().map(read).transpose()
    }

    /// Reads the keys.
    pub fn client_config(&self) -> Result<ClientConfig, Invalid> {
        let project = |it: &Project| {
            Ok(folder::Project { url: addresses::master_url(&it.url)?, key: it.key()? })
        };
        Ok(ClientConfig {
            client: self.client.clone(),
            projects: self.projects.iter().map(project).collect::<Result<_, Invalid>>()?,
            proxy: self.proxy()?,
            checkpoint_every: self.checkpoint_every,
            idle_time: self.idle_time,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_as_people_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let project = Project { url: "http://a/".into(), key_file: file.path().into() };
        let key = |text: &str| fs::write(&file, text).map(|()| project.key()).unwrap();
        for text in ["1_a", "\u{feff} 1_a\r\n", "<account>\n <authenticator>1_a</authenticator>\n"]
        {
            assert_eq!(key(text).unwrap().expose(), "1_a");
        }
        assert!(key("").is_err() && !key("key: hush").unwrap_err().0.contains("hush"));
    }
}
