//! Who the user is to which server: `login` and `login-link`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use gleaner_local::account::AccountQueue;
use gleaner_protocol::Token;
use gleaner_protocol::accounts::Role;
use gleaner_scavenger::config::{Config, xdg_folder};
use gleaner_transport::client::{Client, Credential, ServerUrl, read_token};
use gleaner_workunits::{durable, is_default, toml_file};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::terminal::{self, Printer, say};

const URL_VARIABLE: &str = "GLEANER_URL";
const TOKEN_VARIABLE: &str = "GLEANER_TOKEN";

#[derive(Debug, clap::Args)]
pub struct LoginArguments {
    /// Such as https://grid.example.org
    url: ServerUrl,
    /// Read the token from this file [default: GLEANER_TOKEN, or else standard input]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Allow an http:// address beyond this machine, to which the token travels unencrypted
    #[arg(long)]
    plain_http: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Login {
    server: ServerUrl,
    token: Token,
    #[serde(default, skip_serializing_if = "is_default")]
    plain_http: bool,
}

pub fn login_file() -> Result<PathBuf> {
    Ok(xdg_folder("XDG_CONFIG_HOME", ".config")?.join("login.toml"))
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn url_from_environment() -> Result<Option<ServerUrl>> {
    variable(URL_VARIABLE).map(|text| text.parse().context(URL_VARIABLE)).transpose()
}

/// Absent if the environment pairs it with another server than `url`.
fn token_from_environment(url: Option<&ServerUrl>) -> Result<Option<Token>> {
    let is_for_another = url_from_environment()?.is_some_and(|own| Some(&own) != url);
    let text = variable(TOKEN_VARIABLE).filter(|_| !is_for_another);
    text.map(|text| Token::new(&text).context(TOKEN_VARIABLE)).transpose()
}

pub fn knows_a_server() -> Result<bool> {
    let names_one = [URL_VARIABLE, TOKEN_VARIABLE].into_iter().any(|it| variable(it).is_some());
    Ok(names_one || login_file()?.exists())
}

/// It serves where no server is known.
pub fn own_queue() -> Result<Option<AccountQueue>> {
    Ok(if knows_a_server()? { None } else { AccountQueue::find()? })
}

/// For commands about jobs.
pub fn client() -> Result<Client> {
    own_queue()?.map_or_else(server, |queue| queue.client())
}

/// A client for the server of the environment, or else of the saved login.
pub fn server() -> Result<Client> {
    client_with(None, None, false)
}

/// What is given here goes before both.
pub fn client_with(
    url: Option<ServerUrl>,
    token_file: Option<&Path>,
    plain_http: bool,
) -> Result<Client> {
    let url = if url.is_some() { url } else { url_from_environment()? };
    let token = match token_file {
        Some(file) => Some(Credential::from_file(file)?),
        None => token_from_environment(url.as_ref())?.map(Credential::from),
    };
    if let (Some(url), Some(token)) = (&url, &token) {
        let saved = || toml_file::read::<Login>(&login_file().ok()?).ok();
        let plain_http = plain_http || saved().is_some_and(|it| it.plain_http && it.server == *url);
        return Ok(Client::allowing(url.clone(), token.clone(), plain_http)?);
    }
    let file = login_file()?;
    if !file.exists() {
        let lacking = if url.is_none() { "server" } else { "token" };
        let is_new = url.is_none() && !Config::default_path()?.exists();
        let own = if is_new {
            ". On a cluster, `gleaner scavenger init` gives you a queue that needs none"
        } else {
            ""
        };
        bail!(
            "no {lacking} is known: run `gleaner login URL`, or set {URL_VARIABLE} and {TOKEN_VARIABLE}{own}"
        );
    }
    let saved: Login = toml_file::read(&file)?;
    if let Some(url) = url.filter(|url| *url != saved.server) {
        bail!("no token is known for {url}: run `gleaner login {url}`, or set {TOKEN_VARIABLE}");
    }
    let servers =
        token.as_ref().and_then(|it| it.token().fingerprint()).zip(saved.token.fingerprint());
    if servers.is_some_and(|(given, saved)| given != saved) {
        bail!("the token is not from {}; name its server with {URL_VARIABLE}", saved.server);
    }
    Ok(Client::allowing(
        saved.server,
        token.unwrap_or(saved.token.into()),
        plain_http || saved.plain_http,
    )?)
}

fn token_from_input() -> Result<Token> {
    let line = terminal::read_secret("Token").context("cannot read the token")?;
    if line.trim().is_empty() {
        bail!("no token was given: use --token-file, {TOKEN_VARIABLE} or standard input");
    }
    Ok(Token::new(&line)?)
}

pub async fn login(arguments: LoginArguments, printer: Printer) -> Result<()> {
    let LoginArguments { url, token_file, plain_http } = arguments;
    url.check_secrecy(plain_http)?;
    let token = match token_file {
        Some(file) => read_token(&file)?,
        None => token_from_environment(Some(&url))?.map_or_else(token_from_input, Ok)?,
    };
    let identity = Client::allowing(url.clone(), token.clone(), plain_http)?.identity().await?;
    if identity.role == Role::Cluster || identity.worker {
        let whose = if identity.worker { "worker" } else { "cluster" };
        say!("warning: this is a {whose}'s token, which can run workers but not submit jobs");
    }

    let (file, login) =
        (login_file()?, toml::to_string(&Login { server: url.clone(), token, plain_http })?);
    durable::private_folder(&file.with_file_name(""))
        .and_then(|()| durable::write(&file, login))
        .with_context(|| format!("cannot write {}", file.display()))?;
    let text = format!("logged in to {url} as {}", identity.name);
    Ok(printer.result(&json!({ "url": url, "name": identity.name }), text)?)
}

pub async fn reach(LoginArguments { url, token_file, plain_http }: LoginArguments) -> Result<()> {
    Ok(client_with(Some(url), token_file.as_deref(), plain_http)?.identity().await.map(drop)?)
}

pub async fn login_link(printer: Printer) -> Result<()> {
    let link = server()?.login_link().await?;
    Ok(printer.result(&json!({ "url": link }), &link)?)
}
