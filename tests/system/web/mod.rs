//! The pages, the accounts, and the API as a whole.

mod accounts;
mod browser;
mod grid;
mod rights;
mod text;
mod transport;

use regex::Regex;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::COOKIE;

use crate::support::{Grid, Run, note};

/// Somebody with a token, a browser's cookie, or neither.
#[derive(Clone)]
pub struct Visitor {
    url: String,
    token: Option<String>,
    cookie: Option<String>,
}

pub fn http() -> reqwest::blocking::ClientBuilder {
    let _ = gleaner_transport::client::cryptography().install_default();
    Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none())
}

pub fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

pub fn found_in(text: &str, pattern: &str) -> String {
    let found = Regex::new(pattern).unwrap().captures(text);
    found.unwrap_or_else(|| panic!("no {pattern} in {text}"))[1].to_owned()
}

/// The value of a page's hidden field.
fn hidden(page: &str, name: &str) -> String {
    let escaped = found_in(page, &format!(r#"name="{name}" value="([^"]*)""#));
    let plain = |it: &regex::Captures| char::from(it[1].parse::<u8>().unwrap()).to_string();
    Regex::new(r"&#(\d+);").unwrap().replace_all(&escaped, plain).into_owned()
}

impl Visitor {
    pub fn nobody(grid: &Grid) -> Self {
        Self { url: grid.url(), token: None, cookie: None }
    }

    pub fn admin(grid: &Grid) -> Self {
        Self { token: Some(grid.token()), ..Self::nobody(grid) }
    }

    /// `line` is a command that prints a token.
    pub fn made_by(grid: &Grid, line: &str) -> Self {
        Self { token: Some(grid.gleaner(line).text().trim().to_owned()), ..Self::nobody(grid) }
    }

    pub fn gleaner(&self, grid: &Grid, line: &str) -> std::process::Command {
        let mut command = grid.gleaner(line);
        command.env("GLEANER_TOKEN", self.token.as_ref().unwrap());
        command
    }

    pub fn with_cookie_of(&self, response: &Response) -> Self {
        let cookie = header(response, "set-cookie").split(';').next().map(str::to_owned);
        Self { url: self.url.clone(), token: None, cookie }
    }

    /// Logged in by a link.
    pub fn in_a_browser(&self) -> Self {
        let link: serde_json::Value =
            self.ask("POST /api/v1/login-links").send().unwrap().json().unwrap();
        self.with_cookie_of(
            &self.ask(&format!("GET {}", link["path"].as_str().unwrap())).send().unwrap(),
        )
    }

    /// `request` is a method and a path.
    pub fn ask(&self, request: &str) -> RequestBuilder {
        let (method, path) = request.split_once(' ').unwrap();
        let client = http().tls_certs_only([]).build().unwrap();
        let request = client.request(method.parse().unwrap(), format!("{}{path}", self.url));
        let request = self.token.iter().fold(request, RequestBuilder::bearer_auth);
        self.cookie.iter().fold(request, |request, cookie| request.header(COOKIE, cookie))
    }

    pub fn status(&self, request: &str) -> u16 {
        let status = self.ask(request).send().unwrap().status();
        note(|| format!("{request}: {status}"));
        status.as_u16()
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        let response = self.ask(&format!("GET {path}")).send().unwrap();
        assert_eq!(response.status(), 200, "{path}");
        let page = response.text().unwrap();
        note(|| format!("{path}: {page}"));
        page
    }

    pub fn csrf(&self) -> String {
        self.cookie.as_ref().map_or(String::new(), |_| {
            found_in(&self.read("/account"), r#"name="csrf" value="(\w*)""#)
        })
    }

    pub fn post(&self, path: &str, fields: &[(&str, &str)]) -> Response {
        self.ask(&format!("POST {path}"))
            .form(&[&[("csrf", self.csrf().as_str())], fields].concat())
            .send()
            .unwrap()
    }

    /// Starts the job, if the form gets a preview. Gives the page with that, or with the refusal.
    pub fn submit(&self, kind: &str, fields: &[(&str, &str)], files: &[[&str; 3]]) -> String {
        let (path, fields) =
            (format!("/submit/{kind}"), [fields, &[("project", "default")]].concat());
        let page = self.upload(&path, &self.csrf(), &fields, files).text().unwrap();
        if page.contains(r#"id="preview""#) {
            let [spec, previewed] = ["spec", "previewed"].map(|name| hidden(&page, name));
            let start = [("do", "start"), ("spec", &spec), ("previewed", &previewed)];
            let changed = [&start[..], &fields, &[("cores", "2")]].concat();
            assert_eq!(self.upload(&path, &self.csrf(), &changed, &[]).status(), 400);
            assert_eq!(
                self.upload(&path, &self.csrf(), &[&start[..], &fields].concat(), &[]).status(),
                303
            );
        }
        page
    }

    /// Each file is a field, a name and a content.
    pub fn upload(
        &self,
        path: &str,
        csrf: &str,
        fields: &[(&str, &str)],
        files: &[[&str; 3]],
    ) -> Response {
        use reqwest::blocking::multipart::{Form, Part};
        let form = Form::new().percent_encode_noop().text("csrf", csrf.to_owned());
        let form = fields
            .iter()
            .fold(form, |form, (name, value)| form.text(name.to_string(), value.to_string()));
        let form = files
            .iter()
            .map(|file| file.map(str::to_owned))
            .fold(form, |form, [field, name, content]| {
                form.part(field, Part::text(content).file_name(name))
            });
        self.ask(&format!("POST {path}")).multipart(form).send().unwrap()
    }
}
