//! Calls a webhook.

use std::time::Duration;

use gleaner_transport::client;
use gleaner_workunits::{Invalid, invalid};
use reqwest::Url;
use serde::Serialize;

const TIMEOUT: Duration = Duration::from_secs(15);

pub fn parse(address: &str) -> Option<Url> {
    Url::parse(address).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
}

/// Refuses an address whose host is not among `hosts`, each `HOST` or `HOST:PORT`.
pub fn check(address: &str, hosts: &[String]) -> Result<Url, Invalid> {
    let url = parse(address).ok_or_else(|| {
        invalid!("`webhook` must be an address such as \"https://example.org/hook\"")
    })?;
    let host = url.host_str().unwrap_or_default();
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    match hosts
        .iter()
        .any(|it| it.eq_ignore_ascii_case(host) || it.eq_ignore_ascii_case(&with_port))
    {
        true => Ok(url),
        false => Err(invalid!(
            "webhooks may not reach {with_port}; the server's administrator can allow it with --webhook-host"
        )),
    }
}

/// It follows no redirect, which could lead to any host. The error leaves out the address, which
/// often holds a secret.
pub async fn call(url: Url, body: &impl Serialize) -> Result<(), String> {
    let cause = |error: reqwest::Error| client::root_cause(&error.without_url());
    let http = client::http_for(url.as_str(), None).map_err(|error| error.to_string())?;
    match http.post(url).timeout(TIMEOUT).json(body).send().await.map_err(cause)?.status() {
        status if status.is_success() => Ok(()),
        status => Err(format!("it answered {status}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_hosts_pass() {
        let hosts = ["Hooks.test".to_owned(), "lab.test:8443".to_owned()];
        for allowed in ["https://hooks.test/a?b", "http://HOOKS.test:81", "https://lab.test:8443/"]
        {
            assert!(check(allowed, &hosts).is_ok(), "{allowed}");
        }
        for refused in [
            "https://lab.test/",
            "https://hooks.test@other.test/",
            "https://hooks.test.other.test",
            "ftp://hooks.test",
            "",
        ] {
            assert!(check(refused, &hosts).is_err(), "{refused}");
        }
    }
}
