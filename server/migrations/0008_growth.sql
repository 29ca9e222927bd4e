-- Blobs that came inside a report. They are not in the blob store.
CREATE TABLE small_blobs (
    sha256 TEXT PRIMARY KEY,
    content BLOB NOT NULL
);

-- The sum over its jobs, in bytes.
ALTER TABLE projects ADD COLUMN stored BIGINT NOT NULL DEFAULT 0;
UPDATE projects SET stored = (SELECT COALESCE(SUM(stored), 0) FROM jobs WHERE project_id = projects.id);
DROP VIEW full_projects;
CREATE VIEW full_projects AS SELECT id, name FROM projects WHERE quota < stored;
DROP INDEX jobs_by_project;
CREATE INDEX jobs_by_project ON jobs (project_id);
