//! BOINC's two halves: [`app`] stands in for its client beside one application, and [`client`] runs
//! the real one in a placeholder.

pub(crate) mod app;
pub mod client;
pub mod folder;
mod settings;

/// The text of an element. BOINC's files only look like XML, and its own reader does no more.
fn element<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = text.split_once(&format!("<{name}>"))?;
    Some(rest.split_once(&format!("</{name}>"))?.0.trim())
}

fn number(text: &str, name: &str) -> Option<f64> {
    element(text, name)?.parse().ok()
}

/// An element for each pair, on a line of its own.
fn elements(pairs: &[(&str, &dyn std::fmt::Display)]) -> String {
    let line = |(name, value): &(&str, &dyn std::fmt::Display)| {
        let text = value.to_string().replace('&', "&amp;").replace('<', "&lt;");
        format!("<{name}>{}</{name}>\n", text.replace('>', "&gt;"))
    };
    pairs.iter().map(line).collect()
}
