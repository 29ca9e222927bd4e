//! On a real Slurm, with the scavenger as the user `grid` and owners as `owner`.

mod crashes;
mod cron;
mod forecast;
mod mpi;
mod owners;
mod results;
mod sites;
mod surroundings;
mod university;
