//! Lists what a checkpoint's patterns stand for. Links are entries of their own, and bring along
//! what they lead to inside the folder, since a link alone is nothing to continue from.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, Metadata};
use std::path::{Component, Path, PathBuf};

use gleaner_workunits::files::InnerPath;
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::{Invalid, invalid};
use walkdir::WalkDir;

/// No path here passes through a link.
pub type Entries = BTreeMap<InnerPath, Metadata>;

pub fn scan(folder: &Path, pattern: &Pattern) -> Result<Entries, Invalid> {
    let inner = |path: &Path| InnerPath::from_path(path.strip_prefix(folder).unwrap_or(path));
    let (mut entries, mut seen) = (Entries::new(), HashSet::new());
    let mut tops = pattern.matching_paths(folder)?;
    while let Some(top) = tops.pop() {
        if !seen.insert(top.clone()) {
            continue;
        }
        let above = top.ancestors().skip(1).take_while(|it| it.starts_with(folder));
        let start = above.filter(|it| it.is_symlink()).last().unwrap_or(&top);
        if start.symlink_metadata().is_err() {
            continue;
        }
        let rest = top.strip_prefix(start).unwrap_or(Path::new(""));
        let walk = WalkDir::new(start).follow_root_links(false).into_iter();
        for entry in walk.filter_entry(|it| it.depth() == 0 || seen.insert(it.path().to_owned())) {
            let entry = entry.map_err(|error| invalid!("{error}"))?;
            let about = entry.path().symlink_metadata();
            let about =
                about.map_err(|error| invalid!("cannot read {:?}: {error}", entry.path()))?;
            if about.is_symlink() {
                let target = target_of(entry.path()).map(|it| tidied(&it.join(rest)));
                let is_new = |it: &PathBuf| it.starts_with(folder) && !entry.path().starts_with(it);
                // A link that leads through itself gives ever longer paths.
                tops.extend(target.filter(|it| is_new(it) && inner(it).is_ok()));
            }
            // Pipes, sockets and devices hold nothing to copy.
            if entry.path() != folder && (about.is_file() || about.is_dir() || about.is_symlink()) {
                entries.insert(inner(entry.path())?, about);
            }
        }
    }
    Ok(entries)
}

fn target_of(link: &Path) -> Option<PathBuf> {
    Some(link.parent()?.join(fs::read_link(link).ok()?))
}

/// Without `.` and `..`.
fn tidied(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for step in path.components() {
        match step {
            Component::ParentDir => drop(tidy.pop()),
            step => tidy.push(step),
        }
    }
    tidy
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_brings_what_it_leads_to_and_nothing_from_outside() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        fs::create_dir_all(path("run/1")).unwrap();
        ["run/1/a", "run/1/b"].iter().for_each(|name| fs::write(path(name), "").unwrap());
        let links = [("now", "run/1"), ("last", "now/a"), ("away", "/etc"), ("loop", "loop/x")];
        links.iter().for_each(|(link, target)| symlink(target, path(link)).unwrap());
        let found = |pattern: &str| {
            let entries = scan(folder.path(), &pattern.parse().unwrap()).unwrap();
            Vec::from_iter(entries.keys().map(InnerPath::as_str)).join(" ")
        };
        assert_eq!(found("last"), "last now run/1/a");
        assert_eq!(found("now/*"), "now run/1/a run/1/b");
        assert_eq!([found("away"), found("away/hosts"), found("loop")], ["away", "away", "loop"]);
    }
}
