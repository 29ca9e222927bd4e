//! With no server: the account's own queue, and a run's folder as a job.

mod folders;
mod jobs;
