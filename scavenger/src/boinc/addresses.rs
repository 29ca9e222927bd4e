//! The addresses in the `[boinc]` section.

use gleaner_worker::boinc::folder::Proxy;
use gleaner_workunits::{Invalid, invalid};
use percent_encoding::percent_decode_str;
use url::Url;

/// A project's address as the client spells it.
pub fn master_url(text: &str) -> Result<String, Invalid> {
    let is_plain = |url: &Url| {
        let extras = [url.query(), url.fragment(), url.password()];
        ["http", "https"].contains(&url.scheme())
            && extras == [None; 3]
            && url.username().is_empty()
    };
    let url = Url::parse(text.trim()).ok().filter(is_plain);
    let url =
        url.ok_or_else(|| invalid!("{text:?} is not an address such as \"https://example.org/\""))?;
    Ok(format!("{}/", url.as_str().trim_end_matches('/')))
}

pub fn proxy(text: &str) -> Result<Proxy, Invalid> {
    let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let read = |url: Url| {
        let is_socks = ["socks5", "socks5h"].contains(&url.scheme());
        Some(Proxy {
            is_socks,
            host: url.host_str().filter(|_| is_socks || url.scheme() == "http")?.to_owned(),
            port: url.port_or_known_default().unwrap_or(1080),
            user: decoded(url.username()),
            password: decoded(url.password().unwrap_or_default()),
        })
    };
    // The text may hold a password, so it stays out of the error.
    (Url::parse(text.trim()).ok().and_then(read))
        .ok_or_else(|| invalid!("write it as \"http://HOST:PORT\" or \"socks5://HOST:PORT\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        assert_eq!(master_url(" https://Example.org/a ").unwrap(), "https://example.org/a/");
        assert!(master_url("example.org").is_err() && master_url("http://a/?key=1").is_err());
        let Proxy { host, port, password, .. } = proxy("http://me:a%40b@gate").unwrap();
        assert_eq!((&host[..], port, &password[..]), ("gate", 80, "a@b"));
        assert!(proxy("gate:3128").is_err());
    }
}
