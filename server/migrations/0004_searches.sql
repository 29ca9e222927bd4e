-- Above 0, a waiting unit lets fresh ones go first, and those with a lower number.
ALTER TABLE units ADD COLUMN deferral BIGINT NOT NULL DEFAULT 0;
CREATE INDEX units_in_turn ON units (job_id, deferral, resumable DESC, unit_index, min_time)
    WHERE state = 'waiting';
CREATE INDEX units_overlong ON units (job_id, min_time) WHERE state = 'waiting' AND min_time > 0;
UPDATE units SET deferral = 1 WHERE state = 'waiting' AND suspect = 1;

-- A copy of part of `progress`, for queries.
ALTER TABLE jobs ADD COLUMN quiet_since BIGINT;

ALTER TABLE workers ADD COLUMN node TEXT NOT NULL DEFAULT '';
ALTER TABLE workers ADD COLUMN seen_at BIGINT NOT NULL DEFAULT 0;

-- It can only run units.
ALTER TABLE tokens ADD COLUMN worker BIGINT NOT NULL DEFAULT 0;
ALTER TABLE tokens ADD COLUMN used_at BIGINT;

-- Differs in a copy from what the database itself would say, which shows a restore.
ALTER TABLE installation ADD COLUMN origin BIGINT;
-- After a restore, the tokens with lower ids wait to be confirmed.
ALTER TABLE installation ADD COLUMN confirmed_from BIGINT NOT NULL DEFAULT 0;

-- The troubles that have been told, and are not told again while they last.
CREATE TABLE alarms (
    kind TEXT NOT NULL,
    subject TEXT NOT NULL,
    -- It stays until then, even if its trouble has passed.
    kept_until BIGINT NOT NULL,
    PRIMARY KEY (kind, subject)
);

-- Webhook calls and alerts that are still to be sent. An alert has no job.
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job_id BIGINT REFERENCES jobs (id),
    address TEXT NOT NULL,
    body TEXT NOT NULL,
    tries BIGINT NOT NULL,
    due_at BIGINT NOT NULL
);
INSERT INTO messages (job_id, address, body, tries, due_at)
SELECT job_id, url, body, tries, due_at FROM deliveries ORDER BY id;
DROP TABLE deliveries;
