//! What the clients' folders say. For BOINC this takes the place of the server's answer.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gleaner_policy::PolicyState;
use gleaner_protocol::cluster::{PlaceholderPhase, PlaceholderWork};
use gleaner_worker::boinc::folder::{ClientConfig, ClientStatus, Folder};
use gleaner_workunits::Name;

#[derive(Debug, Clone, Default)]
pub struct BoincFolders {
    root: PathBuf,
    folders: Vec<Entry>,
}

#[derive(Debug, Clone, Default)]
struct Entry {
    number: u32,
    borrowers: Vec<String>,
    status: ClientStatus,
}

impl BoincFolders {
    pub fn read(root: &Path) -> io::Result<Self> {
        let mut all = Self { root: root.to_owned(), folders: Vec::new() };
        let entries = match fs::read_dir(root) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(all),
            entries => entries?,
        };
        for entry in entries {
            if let Some(number) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) {
                let folder = Folder::new(root, number);
                let (borrowers, status) = (folder.borrowers()?, folder.status());
                all.folders.push(Entry { number, borrowers, status });
            }
        }
        Ok(all)
    }

    pub fn unfinished_tasks(&self) -> u64 {
        self.folders.iter().map(|it| u64::from(it.status.tasks.held)).sum()
    }

    pub fn core_milliseconds(&self) -> u64 {
        self.folders.iter().map(|it| it.status.cpu.millis()).fold(0, u64::saturating_add)
    }

    /// How a placeholder's clients are doing.
    pub fn work_of(&self, tag: &Name) -> PlaceholderWork {
        let all = self.folders.iter().map(|it| &it.status);
        let own = Vec::from_iter(all.filter(|it| it.tag.as_ref() == Some(tag)));
        PlaceholderWork {
            arrived: !own.is_empty(),
            worked: own.iter().any(|it| it.worked),
            units: own.iter().map(|it| it.tasks.held).fold(0, u32::saturating_add),
            ..PlaceholderWork::default()
        }
    }

    /// Of those that no `living` placeholder has: first the ones with tasks that can run, then with
    /// tasks to send back, each by deadline. New ones make up the rest.
    fn choose(&self, count: usize, living: &HashSet<&str>) -> Vec<u32> {
        let is_free = |it: &&Entry| !it.borrowers.iter().any(|tag| living.contains(tag.as_str()));
        let mut free = Vec::from_iter(self.folders.iter().filter(is_free));
        free.sort_by_key(|Entry { number, status: ClientStatus { tasks, .. }, .. }| {
            (tasks.ready == 0, tasks.held == 0, tasks.first_deadline, *number)
        });
        let taken: HashSet<u32> = self.folders.iter().map(|it| it.number).collect();
        let new = (1..).filter(|number| !taken.contains(number));
        free.into_iter().map(|it| it.number).chain(new).take(count).collect()
    }

    /// Lends a placeholder a folder for each of its nodes, and gives their numbers. The batch system
    /// must have shown that their last borrowers are gone.
    pub fn lend(
        &mut self,
        (tag, nodes): (&str, usize),
        client_config: &ClientConfig,
        policy: &PolicyState,
    ) -> io::Result<Vec<u32>> {
        let living = policy.phases().filter(|(_, phase)| *phase == PlaceholderPhase::Live);
        let numbers = self.choose(nodes, &living.map(|(tag, _)| tag).collect());
        for &number in &numbers {
            self.folders.retain(|it| it.number != number);
            self.folders.push(Entry {
                number,
                borrowers: vec![tag.to_owned()],
                ..Entry::default()
            });
            Folder::new(&self.root, number).lend(tag, client_config)?;
        }
        Ok(numbers)
    }
}

#[cfg(test)]
mod tests {
    use gleaner_worker::boinc::folder::Tasks;

    use super::*;

    #[test]
    fn folders_with_unfinished_tasks_go_first_unless_they_are_in_use() {
        let entry = |(number, borrower, held, ready, deadline): (_, &str, _, _, _)| Entry {
            number,
            borrowers: vec![borrower.to_owned()],
            status: ClientStatus {
                tasks: Tasks { held, ready, first_deadline: Some(deadline).filter(|_| held > 0) },
                ..ClientStatus::default()
            },
        };
        let folders = [
            (1, "a", 0, 0, 0),
            (2, "b", 1, 1, 1),
            (3, "c", 1, 0, 2),
            (5, "d", 2, 1, 9),
            (6, "d", 1, 1, 8),
        ];
        let all = BoincFolders { folders: folders.map(entry).into(), ..BoincFolders::default() };
        assert_eq!(all.choose(6, &["b"].into()), [6, 5, 3, 1, 4, 7]);
        assert_eq!(all.choose(1, &["d"].into()), [2]);
    }
}
