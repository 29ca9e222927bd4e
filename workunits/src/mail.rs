//! An address that can be given to `sendmail`.

use std::fmt;
use std::str::FromStr;

use utoipa::ToSchema;

use crate::{Invalid, invalid, serde_as_text};

const LONGEST: usize = 254;

/// It is never an option, a program, a header or a second address.
#[derive(Debug, Clone, PartialEq, Eq, ToSchema)]
#[schema(value_type = String)]
pub struct MailAddress(String);

impl FromStr for MailAddress {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let address = text.trim().trim_start_matches("mailto:");
        let is_plain = |part: &str| {
            !part.is_empty()
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._+-='".contains(c))
        };
        match address.split_once('@').filter(|_| address.len() <= LONGEST) {
            Some((user, host)) if is_plain(user) && is_plain(host) && !user.starts_with('-') => {
                Ok(Self(address.to_owned()))
            }
            _ => Err(invalid!("{text:?} is not one mail address, such as \"me@example.org\"")),
        }
    }
}

impl fmt::Display for MailAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(MailAddress, "one mail address, such as \"me@example.org\"");
