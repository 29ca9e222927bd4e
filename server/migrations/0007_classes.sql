-- A job's project and some of its needs. Earlier jobs get the class that any worker meets.
ALTER TABLE jobs ADD COLUMN class TEXT NOT NULL DEFAULT '';
UPDATE jobs
SET class = '["' || (SELECT name FROM projects WHERE projects.id = jobs.project_id) || '",{}]';
DROP INDEX jobs_waiting;
CREATE INDEX jobs_waiting ON jobs (class, priority DESC, id) WHERE wants_workers = 1;
