//! Running a server for years: backups, upgrades, replicas, and everything going wrong at once.

mod backup;
mod chaos;
mod containment;
mod full_disks;
mod golden;
pub mod hard_places;
pub mod meddler;
mod migration;
mod replicas;
mod tokens;
mod troubles;
mod upgrade;
