//! What was typed into a form, and what is wrong with each field.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use axum::RequestExt;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::{Field, Invalid, invalid};

use super::visit::Visit;
use crate::error::{Error, Result};

/// The name under which an error stands above the whole form.
const WHOLE: &str = "";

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
        Ok(Self::with(form_urlencoded::parse(&body)))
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

impl Form {
    pub fn with(values: impl IntoIterator<Item = (impl Display, impl Display)>) -> Self {
        let mut form = Self::default();
        values.into_iter().for_each(|(name, value)| form.put(name, value));
        form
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

    /// Absent if the field is empty, or wrong.
    pub fn optional<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Option<T> {
        let text = Some(self.raw(name).trim()).filter(|text| !text.is_empty())?;
        self.check(name, text.parse())
    }

    pub fn required<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Option<T> {
        self.optional(name).or_else(|| self.check(name, Err("this must be filled in")))
    }

    pub fn count(&mut self, name: &'static str) -> Option<u32> {
        let text: String = self.optional(name)?;
        self.check(name, text.parse().map_err(|_| format!("{text:?} is not a whole number from 0")))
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
            Error::Conflict(_) | Error::Forbidden(_) => None,
            _ => return Err(error),
        };
        // A job file stands for all the fields that its form lacks.
        let mut fields = field.into_iter().chain([Field::Job]).map(Field::as_str);
        let field = fields.find(|name| self.all(name).next().is_some()).unwrap_or(WHOLE);
        let message = error.to_string();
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
}
