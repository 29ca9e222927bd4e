//! What was typed into a form, and what is wrong with each field.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::str::FromStr;

use axum::RequestExt;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::{Field, Invalid, invalid};

use super::show;
use super::visit::Visit;
use crate::error::{Error, Result};

/// The name under which an error stands above the whole form.
const WHOLE: &str = "";
/// The hidden field that holds what an editing form showed at first.
const WAS: &str = "was";

/// Messages name the options of commands, which a form does not have.
const FORM_WORDS: [(&str, &str); 4] = [
    ("as with --time", "here"),
    ("give --cluster", "choose the cluster below"),
    (" --after", " --after on the command line"),
    (" --here", " --here on the command line"),
];

#[derive(Debug, Default)]
pub struct Form {
    values: Vec<(String, String)>,
    errors: BTreeMap<&'static str, String>,
    status: Option<StatusCode>,
}

/// A form from a logged-in user's own page.
pub struct Posted(pub Form);

impl<S: Send + Sync> FromRequest<S> for Form {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let body = Bytes::from_request(request, state).await;
        let body = body.map_err(|refusal| Error::Http(refusal.status(), refusal.body_text()))?;
        Ok(Self::decode(body))
    }
}

impl<S: Send + Sync> FromRequest<S> for Posted {
    type Rejection = Error;

    async fn from_request(mut request: Request, state: &S) -> Result<Self> {
        let visit: Visit = request.extract_parts().await?;
        let form = Form::from_request(request, state).await?;
        visit.check_csrf(form.raw("csrf")).map(|()| Self(form))
    }
}

/// Quotes group words. Unlike in a shell, `#` and `\` mean nothing.
fn words(text: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    for letter in text.chars() {
        match (quote, letter) {
            (None, '"' | '\'') => (quote, _) = (Some(letter), word.get_or_insert_default()),
            (None, _) if letter.is_whitespace() => words.extend(word.take()),
            _ if quote == Some(letter) => quote = None,
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

pub fn encode(pairs: &[(String, String)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

/// As a checkbox sends it.
pub fn tick(is_on: bool) -> &'static str {
    if is_on { "on" } else { "" }
}

impl Form {
    pub fn with(values: impl IntoIterator<Item = (impl Display, impl Display)>) -> Self {
        let mut form = Self::default();
        values.into_iter().for_each(|(name, value)| form.put(name, value));
        form
    }

    pub fn decode(text: impl AsRef<[u8]>) -> Self {
        Self::with(form_urlencoded::parse(text.as_ref()))
    }

    pub fn pairs(&self) -> &[(String, String)] {
        &self.values
    }

    /// A form for changing these values.
    pub fn editing(mut self) -> Self {
        self.put(WAS, encode(&self.values));
        self
    }

    /// Takes in what others have changed since the form was shown. A field that its user has
    /// changed too is refused.
    pub fn catch_up(&mut self, current: &Self, names: &[&'static str]) {
        let was = Self::decode(self.raw(WAS));
        for &name in names {
            let [typed, shown, now] = [&*self, &was, current].map(|form| form.filled(name));
            if typed == shown {
                self.values.retain(|(key, _)| key != name);
                now.iter().for_each(|value| self.put(name, value));
            } else if now != shown && now != typed {
                let now = if now.is_empty() { "nothing".to_owned() } else { show::list(now) };
                self.refuse(
                    name,
                    format!(
                        "somebody has just changed it to {now}; send the form again to replace that"
                    ),
                );
                self.status = Some(StatusCode::CONFLICT);
            }
        }
        self.values.retain(|(key, _)| key != WAS);
        self.put(WAS, encode(&current.values));
    }

    /// Reads a field only if its user has changed it.
    pub fn edited<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&mut Self, &'static str) -> Option<T>,
    ) -> Option<T> {
        (self.filled(name) != Self::decode(self.raw(WAS)).filled(name)).then(|| read(self, name))?
    }

    fn filled(&self, name: &str) -> BTreeSet<String> {
        self.all(name).map(str::trim).filter(|it| !it.is_empty()).map(String::from).collect()
    }

    pub fn put(&mut self, name: impl Display, value: impl Display) {
        self.values.push((name.to_string(), value.to_string()));
    }

    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.values.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn raw(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_default()
    }

    pub fn has(&self, name: &str, value: &str) -> bool {
        self.all(name).any(|it| it == value)
    }

    pub fn error(&self, name: &str) -> Option<&str> {
        self.errors.get(name).map(String::as_str)
    }

    pub fn is_sound(&self) -> bool {
        self.errors.is_empty()
    }

    pub fn status(&self) -> StatusCode {
        self.status.unwrap_or(if self.is_sound() {
            StatusCode::OK
        } else {
            StatusCode::BAD_REQUEST
        })
    }

    #[must_use]
    pub fn refused(self, status: StatusCode) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Puts an error beside the field, unless it has one.
    pub fn check<T>(&mut self, name: &'static str, outcome: Result<T, impl Display>) -> Option<T> {
        if let Err(error) = &outcome {
            self.errors.entry(name).or_insert(error.to_string());
        }
        outcome.ok()
    }

    pub fn refuse(&mut self, name: &'static str, message: impl Display) {
        self.check::<()>(name, Err(message));
    }

    pub fn ticked(&mut self, name: &'static str) -> Option<bool> {
        Some(self.has(name, tick(true)))
    }

    /// Absent if the field is empty, or wrong.
    pub fn optional<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Option<T> {
        let text = Some(self.raw(name).trim()).filter(|text| !text.is_empty())?;
        self.check(name, text.parse())
    }

    pub fn required<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Option<T> {
        self.optional(name).or_else(|| self.check(name, Err("this must be filled in")))
    }

    pub fn count(&mut self, name: &'static str, least: u32) -> Option<u32> {
        let text: String = self.optional(name)?;
        let count = text.parse().ok().filter(|&count| count >= least);
        self.check(
            name,
            count.ok_or_else(|| format!("it must be a whole number, and at least {least}")),
        )
    }

    pub fn words(&mut self, name: &'static str) -> Vec<String> {
        self.check(name, words(self.raw(name)).ok_or("a quote is never closed")).unwrap_or_default()
    }

    /// A comma between two would become part of a name, and that file would never come back.
    pub fn patterns(&mut self, name: &'static str) -> Vec<Pattern> {
        let pattern =
            |word: &String| match word.rsplit('}').next().unwrap_or(word).contains([',', ';']) {
                true => Err(invalid!("separate them with spaces alone")),
                false => word.parse(),
            };
        let patterns = self.words(name).iter().map(pattern).collect();
        self.check(name, patterns).unwrap_or_default()
    }

    /// Shows a service's refusal beside the field that it is about, or else above the form. Any
    /// other error is passed on.
    pub fn blame<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        let Err(error) = outcome else { return outcome.map(Some) };
        let field = match &error {
            Error::Invalid(Invalid(_, field)) => *field,
            Error::Exists(..) => Some(Field::Name),
            Error::NoMember { .. } | Error::OverQuota(_) => Some(Field::Project),
            Error::Conflict(_)
            | Error::Forbidden(_)
            | Error::Http(StatusCode::TOO_MANY_REQUESTS, _) => None,
            _ => return Err(error),
        };
        // A job file stands for all the fields that its form lacks.
        let mut fields = field.into_iter().chain([Field::Job]).map(Field::as_str);
        let field = fields.find(|name| self.all(name).next().is_some()).unwrap_or(WHOLE);
        let message =
            FORM_WORDS.iter().fold(error.to_string(), |text, (old, new)| text.replace(old, new));
        self.status = Some(error.status());
        Ok(self.check(field, Err(message.strip_prefix(&format!("{field}: ")).unwrap_or(&message))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_quotes_and_spaces_mean_anything_in_a_command() {
        assert_eq!(
            words(r#" a #ff0 C:\x "it's" '' b"c d" "#).unwrap(),
            ["a", "#ff0", r"C:\x", "it's", "", "bc d"]
        );
        assert_eq!(words("a 'b"), None);
    }

    #[test]
    fn a_stale_form_changes_only_what_its_user_did_and_never_over_another_change() {
        let mut form = Form::decode("a=1&b=2&c=2&d=3");
        form.put(WAS, "a=1&b=1&c=1&d=1");
        let (current, names) = (Form::decode("a=3&b=1&c=3&d=3"), ["a", "b", "c", "d"]);
        form.catch_up(&current, &names);
        assert_eq!(names.map(|name| form.error(name).is_some()), [false, false, true, false]);
        assert_eq!(
            names.map(|name| form.edited(name, Form::optional)),
            [None, Some(2), Some(2), None]
        );
        let mut again = Form::decode(encode(form.pairs()));
        again.catch_up(&current, &names);
        assert!(again.is_sound() && again.raw("a") == "3");
    }
}
