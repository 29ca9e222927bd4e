//! On a real Slurm, with the scavenger as the user `grid` and owners as `owner`.

mod arrays;
mod crashes;
mod cron;
mod forecast;
mod mpi;
mod own_queue;
mod owners;
mod results;
mod search;
mod sites;
mod surroundings;
mod university;
