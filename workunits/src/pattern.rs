//! Finds the files that `files`, `outputs` and `checkpoint.files` name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::{fmt, io};

use globset::{GlobBuilder, GlobMatcher};
use quick_cache::sync::Cache;
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};
use walkdir::{DirEntry, WalkDir};

use crate::files::InnerPath;
use crate::{Invalid, expression, invalid, serde_as_text};

/// A path inside a folder, with the shell's wildcards. Matching a folder matches all it holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pattern {
    /// A file of exactly this name goes before any wildcard.
    path: InnerPath,
    /// Absent if it has no wildcard.
    glob: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    LinkToNothing,
}

pub type Found = BTreeMap<InnerPath, Kind>;

const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

expression!(WILD = r"[*?\[]|\{[^{}]*,[^{}]*\}");
expression!(
    /// A set of characters, a list such as `{csv,png}`, or a brace that is only text.
    BRACKETS = r"\[!?\]?[^\]]*\]|\{(?:\[[^\]]+\]|[^{}\[])*,(?:\[[^\]]+\]|[^{}\[])*\}|(?<brace>[{}])"
);
expression!(SPECIAL = r"[*?\[{},]");

/// Compiling one costs a fifth of a short unit, and a job's units mostly have the same.
fn matcher(glob: &str) -> Result<Arc<GlobMatcher>, Invalid> {
    static COMPILED: LazyLock<Cache<String, Arc<GlobMatcher>>> = LazyLock::new(|| Cache::new(64));
    COMPILED.get_or_insert_with(glob, || compile(glob).map(Arc::new))
}

fn compile(glob: &str) -> Result<GlobMatcher, Invalid> {
    let escaped = BRACKETS.replace_all(glob, |found: &regex::Captures| match found.name("brace") {
        Some(brace) => Pattern::escape(brace.as_str()),
        None => found[0].to_owned(),
    });
    let mut builder = GlobBuilder::new(&escaped);
    let built =
        builder.literal_separator(true).backslash_escape(false).empty_alternates(true).build();
    Ok(built.map_err(|error| invalid!("{glob:?}: {}", error.kind()))?.compile_matcher())
}

impl Pattern {
    pub fn literal(path: InnerPath) -> Self {
        Self { path, glob: None }
    }

    /// `glob` is the same path, with all but its wildcards [escaped](Self::escape).
    pub fn with_glob(path: InnerPath, glob: &str) -> Result<Self, Invalid> {
        let glob = glob.parse::<InnerPath>()?.to_string();
        matcher(&glob).map(|_| Self { path, glob: Some(glob) })
    }

    pub fn is_wild(text: &str) -> bool {
        WILD.is_match(text)
    }

    pub fn escape(text: &str) -> String {
        SPECIAL.replace_all(text, "[$0]").into_owned()
    }

    pub fn as_str(&self) -> &str {
        self.path.as_str()
    }

    /// For a message. With a parameter's value in it, this text may not read back as a pattern.
    pub fn into_path(self) -> InnerPath {
        self.path
    }

    pub fn has_wildcard(&self) -> bool {
        self.glob.is_some()
    }

    /// By its name, and not by a folder above it.
    pub fn matches(&self, path: &InnerPath) -> bool {
        let is_a_match = |glob: &String| matcher(glob).is_ok_and(|it| it.is_match(path));
        self.path == *path || self.glob.as_ref().is_some_and(is_a_match)
    }

    /// All that it matches starts with this.
    pub fn fixed_start(&self) -> &str {
        let text = if self.path.is_root() { "" } else { self.as_str() };
        if self.has_wildcard() { text.split(WILDCARDS).next().unwrap_or_default() } else { text }
    }

    /// Tells whether it matches a path, or a folder above that.
    pub fn selector(&self) -> impl Fn(&InnerPath) -> bool {
        let matcher = self.glob.as_ref().and_then(|glob| matcher(glob).ok());
        move |path| {
            let is_a_match = |path: &Path| matcher.as_ref().is_some_and(|it| it.is_match(path));
            self.path.is_root()
                || path.as_ref().starts_with(&self.path)
                || path.as_ref().ancestors().any(is_a_match)
        }
    }

    /// What matches under `root`, less anything under `skip`. A link counts as what it points to,
    /// which must be inside `root`.
    pub fn find(&self, root: &Path, skip: Option<&Path>) -> Result<Found, Invalid> {
        self.walk(root, skip, stays_inside)
    }

    /// The same for files that are not copied, whose links may lead anywhere.
    pub fn find_in_place(&self, root: &Path, skip: Option<&Path>) -> Result<Found, Invalid> {
        self.walk(root, skip, |_, _| Ok(()))
    }

    fn walk(
        &self,
        root: &Path,
        skip: Option<&Path>,
        check_link: fn(&Path, &Path) -> Result<(), Invalid>,
    ) -> Result<Found, Invalid> {
        let root = root.canonicalize().map_err(|error| unreadable(root, &error))?;
        let mut found = Found::new();
        for top in self.matching_paths(&root)? {
            if !top.exists() {
                found.insert(InnerPath::from_path(relative(&root, &top))?, Kind::LinkToNothing);
                continue;
            }
            check_link(&root, &top)?;
            let walk = WalkDir::new(top).follow_links(true).into_iter();
            for entry in walk.filter_entry(|entry| Some(entry.path()) != skip) {
                let broken = entry.as_ref().err().and_then(walkdir::Error::path);
                if let Some(link) = broken.filter(|it| it.is_symlink() && !it.exists()) {
                    found.insert(InnerPath::from_path(relative(&root, link))?, Kind::LinkToNothing);
                    continue;
                }
                let entry = entry.map_err(|error| invalid!("{error}"))?;
                if entry.path_is_symlink() {
                    check_link(&root, entry.path())?;
                }
                if let Some(kind) = kind_of(&entry).filter(|_| entry.path() != root) {
                    found.insert(InnerPath::from_path(relative(&root, entry.path()))?, kind);
                }
            }
        }
        Ok(found)
    }

    /// What its name matches, without what is inside those.
    pub fn matching_paths(&self, root: &Path) -> Result<Vec<PathBuf>, Invalid> {
        let literal = if self.path.is_root() { root.to_owned() } else { root.join(&self.path) };
        if literal.symlink_metadata().is_ok() {
            return Ok(vec![literal]);
        }
        let Some(glob) = &self.glob else { return Ok(Vec::new()) };
        let parts: Vec<&str> = glob.split('/').collect();
        let fixed = parts.iter().take_while(|part| !part.contains(WILDCARDS)).count();
        let start = root.join(parts[..fixed].join("/"));
        if !start.is_dir() {
            return Ok(Vec::new());
        }
        let depth = if glob.contains("**") { usize::MAX } else { parts.len() - fixed };
        let matcher = matcher(glob)?;
        let mut paths = Vec::new();
        for entry in WalkDir::new(start).min_depth(1).max_depth(depth) {
            let entry = entry.map_err(|error| invalid!("{error}"))?;
            if matcher.is_match(relative(root, entry.path())) {
                paths.push(entry.into_path());
            }
        }
        Ok(paths)
    }
}

/// Pipes, sockets and devices hold no data to copy, and opening a pipe would block.
fn kind_of(entry: &DirEntry) -> Option<Kind> {
    let kind = entry.file_type();
    kind.is_file().then_some(Kind::File).or(kind.is_dir().then_some(Kind::Folder))
}

fn relative<'a>(root: &Path, path: &'a Path) -> &'a Path {
    path.strip_prefix(root).unwrap_or(path)
}

fn stays_inside(root: &Path, path: &Path) -> Result<(), Invalid> {
    let shown = relative(root, path);
    let target = path.canonicalize().map_err(|error| unreadable(shown, &error))?;
    if target.starts_with(root) {
        return Ok(());
    }
    Err(invalid!(
        "{shown:?} is a link that points outside the folder, to {target:?}; put a copy there instead"
    ))
}

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Invalid {
    invalid!("cannot read {path:?}: {error}")
}

impl FromStr for Pattern {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let path = text.parse()?;
        if Self::is_wild(text) { Self::with_glob(path, text) } else { Ok(Self::literal(path)) }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path.fmt(f)
    }
}

impl PartialSchema for Pattern {
    fn schema() -> RefOr<Schema> {
        String::schema()
    }
}

impl ToSchema for Pattern {}

serde_as_text!(Pattern, "a relative path, which may hold wildcards");

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    fn folder() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("data/deep")).unwrap();
        for name in ["a.csv", "b[1].txt", "data/c.csv", "data/deep/d.csv"] {
            fs::write(root.path().join(name), name).unwrap();
        }
        root
    }

    fn files(root: &Path, pattern: &str) -> Result<Vec<String>, Invalid> {
        let found = pattern.parse::<Pattern>()?.find(root, None)?;
        Ok(found.iter().filter(|f| *f.1 == Kind::File).map(|f| f.0.to_string()).collect())
    }

    #[test]
    fn wildcards_work_as_in_a_shell() {
        let root = folder();
        let find = |pattern| files(root.path(), pattern).unwrap();
        assert_eq!(find("*.csv"), ["a.csv"]);
        assert_eq!(find("data/"), ["data/c.csv", "data/deep/d.csv"]);
        assert_eq!(find("*/d*"), ["data/deep/d.csv"]);
        assert_eq!(find("**/*.csv"), ["a.csv", "data/c.csv", "data/deep/d.csv"]);
        assert_eq!(find("b[1].txt"), ["b[1].txt"]);
        assert_eq!(find("*.{csv,txt}"), ["a.csv", "b[1].txt"]);
        assert_eq!(find("{a,data/c}.csv"), ["a.csv", "data/c.csv"]);
        assert_eq!(find(".").len(), 4);
        assert!(find("none").is_empty() && find("none/*").is_empty());
    }

    #[test]
    fn links_may_not_point_outside() {
        let (root, outside) = (folder(), folder());
        symlink("../a.csv", root.path().join("data/inner")).unwrap();
        assert!(files(root.path(), "data").unwrap().contains(&"data/inner".to_owned()));
        symlink(outside.path(), root.path().join("data/outer")).unwrap();
        for pattern in ["data", "data/outer/a.csv", "data/outer/*.csv"] {
            assert!(files(root.path(), pattern).unwrap_err().0.contains("outside"), "{pattern}");
        }
    }
}
