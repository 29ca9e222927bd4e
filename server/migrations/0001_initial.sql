-- This is SQLite's dialect; `store/pools.rs` has PostgreSQL's words for three of its own.
-- Times are milliseconds. `*_at` columns are Unix time; `*_tick` columns are on the lease clock.

CREATE TABLE installation (
    id TEXT NOT NULL,
    -- The lease clock runs only while a server does, so downtime expires no lease.
    tick BIGINT NOT NULL,
    ticked_at BIGINT NOT NULL
);

CREATE TABLE accounts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    -- The core time of its workers that went into results and checkpoints.
    kept BIGINT NOT NULL DEFAULT 0,
    -- A user's, as an argon2 hash.
    password TEXT,
    disabled BIGINT NOT NULL DEFAULT 0,
    -- A cluster's.
    restraint TEXT,
    UNIQUE (kind, name)
);

CREATE TABLE tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sha256 TEXT NOT NULL UNIQUE,
    account_id BIGINT NOT NULL REFERENCES accounts (id),
    purpose TEXT NOT NULL,
    label TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT
);
CREATE INDEX tokens_by_account ON tokens (account_id);

CREATE TABLE projects (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    share TEXT NOT NULL,
    -- In bytes.
    quota BIGINT,
    public BIGINT NOT NULL DEFAULT 0,
    volunteers BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE volunteers (
    account_id BIGINT PRIMARY KEY REFERENCES accounts (id),
    agreed BIGINT NOT NULL DEFAULT 0,
    disagreed BIGINT NOT NULL DEFAULT 0,
    -- The core time of the results that agreed.
    credit BIGINT NOT NULL DEFAULT 0,
    doubt BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE memberships (
    account_id BIGINT NOT NULL REFERENCES accounts (id),
    project_id BIGINT NOT NULL REFERENCES projects (id),
    PRIMARY KEY (account_id, project_id)
);

-- Core time by the day on which it was reported. It outlives its jobs.
CREATE TABLE usages (
    day_at BIGINT NOT NULL,
    project TEXT NOT NULL,
    author TEXT NOT NULL,
    cluster TEXT NOT NULL,
    used BIGINT NOT NULL,
    kept BIGINT NOT NULL,
    mpi BIGINT NOT NULL,
    PRIMARY KEY (day_at, project, author, cluster)
);

CREATE TABLE cluster_reports (
    account_id BIGINT PRIMARY KEY REFERENCES accounts (id),
    projects TEXT NOT NULL,
    profile TEXT NOT NULL,
    seen_at BIGINT NOT NULL
);

CREATE TABLE outlooks (
    account_id BIGINT PRIMARY KEY REFERENCES accounts (id),
    outlook TEXT NOT NULL,
    polled_at BIGINT NOT NULL
);

-- `step` is the length in seconds to which the row has been thinned, or 0.
CREATE TABLE loads (
    account_id BIGINT NOT NULL REFERENCES accounts (id),
    began_at BIGINT NOT NULL,
    ended_at BIGINT NOT NULL,
    step BIGINT NOT NULL,
    load TEXT NOT NULL,
    PRIMARY KEY (account_id, began_at)
);

-- The units of a table, of `each_file`, of a file of cubes or of an open job.
CREATE TABLE sheets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- From then on it goes if no job has it.
    expires_at BIGINT NOT NULL
);

CREATE TABLE sheet_rows (
    sheet_id BIGINT NOT NULL REFERENCES sheets (id),
    position BIGINT NOT NULL,
    cells TEXT NOT NULL,
    file TEXT,
    sha256 TEXT,
    PRIMARY KEY (sheet_id, position)
);
CREATE INDEX sheet_rows_by_blob ON sheet_rows (sha256) WHERE sha256 IS NOT NULL;

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    project_id BIGINT NOT NULL REFERENCES projects (id),
    account_id BIGINT NOT NULL REFERENCES accounts (id),
    idempotency_key TEXT,
    created_at BIGINT NOT NULL,
    priority BIGINT NOT NULL,
    spec_sha256 TEXT NOT NULL,
    layout TEXT NOT NULL,
    -- Counters, so that nothing ever counts a job's units.
    progress TEXT NOT NULL,
    -- Copies of parts of those two, for queries. The state may also be 'deleted'.
    sheet_id BIGINT REFERENCES sheets (id),
    state TEXT NOT NULL,
    wants_workers BIGINT NOT NULL,
    wants_cluster BIGINT NOT NULL DEFAULT 0,
    stored BIGINT NOT NULL DEFAULT 0,
    UNIQUE (account_id, idempotency_key)
);
CREATE INDEX jobs_waiting ON jobs (priority DESC, id) WHERE wants_workers = 1;
CREATE INDEX jobs_unplaced ON jobs (id) WHERE wants_cluster = 1;
CREATE INDEX jobs_under_way ON jobs (id) WHERE state IN ('waiting', 'running', 'paused');
CREATE INDEX jobs_by_project ON jobs (project_id, stored);
CREATE INDEX jobs_deleted ON jobs (id) WHERE state = 'deleted';
CREATE INDEX jobs_by_sheet ON jobs (sheet_id) WHERE sheet_id IS NOT NULL;

-- A project that stores more than its quota starts nothing new.
CREATE VIEW full_projects AS
SELECT p.id, p.name FROM projects p
WHERE p.quota IS NOT NULL AND p.quota < (SELECT SUM(stored) FROM jobs WHERE project_id = p.id);

CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Null for a change to the grid itself.
    job_id BIGINT REFERENCES jobs (id),
    happened_at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    kind TEXT NOT NULL,
    detail TEXT NOT NULL
);
CREATE INDEX events_by_job ON events (job_id, id);

-- Webhook calls that are still to be made.
CREATE TABLE deliveries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job_id BIGINT NOT NULL REFERENCES jobs (id),
    url TEXT NOT NULL,
    body TEXT NOT NULL,
    tries BIGINT NOT NULL,
    due_at BIGINT NOT NULL
);

-- The earlier jobs of a job that has not yet been let through.
CREATE TABLE gates (
    job_id BIGINT NOT NULL REFERENCES jobs (id),
    earlier_id BIGINT NOT NULL REFERENCES jobs (id),
    PRIMARY KEY (job_id, earlier_id)
);
CREATE INDEX gates_by_earlier ON gates (earlier_id);

-- The requests with a key that added units to an open job.
CREATE TABLE additions (
    job_id BIGINT NOT NULL REFERENCES jobs (id),
    idempotency_key TEXT NOT NULL,
    request_sha256 TEXT NOT NULL,
    added TEXT NOT NULL,
    PRIMARY KEY (job_id, idempotency_key)
);

CREATE TABLE job_specs (
    job_id BIGINT PRIMARY KEY REFERENCES jobs (id),
    spec TEXT NOT NULL
);

-- A unit gets its row when it is first leased. Units and attempts have no foreign keys, since
-- checking those is a good part of what they cost to write.
CREATE TABLE units (
    job_id BIGINT NOT NULL,
    unit_index BIGINT NOT NULL,
    life TEXT NOT NULL,
    tally TEXT NOT NULL,
    -- Its place among the job's results, while it is done or failed.
    settled BIGINT,
    -- Copies of parts of `life`, for queries.
    state TEXT NOT NULL,
    decided_by BIGINT,
    resumable BIGINT NOT NULL,
    suspect BIGINT NOT NULL,
    min_time BIGINT NOT NULL,
    -- The volunteers who have a checkpoint of it, as in '<3><15>'.
    savers TEXT,
    PRIMARY KEY (job_id, unit_index)
) WITHOUT ROWID;
-- Unless one of these covers or orders a query, SQLite prefers the key and reads the whole job.
CREATE INDEX units_waiting ON units (job_id, resumable DESC, unit_index, min_time)
    WHERE state = 'waiting';
CREATE INDEX units_failed ON units (job_id, unit_index) WHERE state = 'failed';
CREATE UNIQUE INDEX units_settled ON units (job_id, settled) WHERE settled IS NOT NULL;

CREATE TABLE workers (
    id TEXT PRIMARY KEY,
    account_id BIGINT NOT NULL REFERENCES accounts (id),
    placeholder TEXT,
    state TEXT NOT NULL,
    machine TEXT NOT NULL,
    lease_sequence BIGINT NOT NULL,
    worked BIGINT NOT NULL,
    -- When all its leases expire: a heartbeat costs one write, however many it holds.
    expiry_tick BIGINT NOT NULL
);
CREATE INDEX workers_expiry ON workers (state, expiry_tick);
CREATE INDEX workers_placeholder ON workers (account_id, placeholder);

-- Every attempt keeps its own result; `units.decided_by` chooses one.
CREATE TABLE attempts (
    id TEXT PRIMARY KEY,
    job_id BIGINT NOT NULL,
    unit_index BIGINT NOT NULL,
    number BIGINT NOT NULL,
    worker_id TEXT NOT NULL,
    account_id BIGINT NOT NULL,
    cluster TEXT NOT NULL,
    node TEXT NOT NULL,
    lease_sequence BIGINT NOT NULL,
    resumed_from TEXT,
    started BIGINT NOT NULL,
    -- The part of its running time that went into the result or a checkpoint.
    kept BIGINT NOT NULL,
    -- When it was leased or last saved.
    safe_tick BIGINT NOT NULL,
    -- While it is open, its project's share counts it from this tick.
    charged_from BIGINT NOT NULL,
    -- Its place among the job's ended attempts. Both columns are null while it is open.
    ended BIGINT,
    outcome TEXT,
    UNIQUE (job_id, unit_index, number)
);
CREATE INDEX attempts_open_by_worker ON attempts (worker_id) WHERE ended IS NULL;
CREATE INDEX attempts_ended ON attempts (job_id, ended, unit_index, number);

-- The attempt that stands for a volunteer's word on a unit. The key allows each only one.
CREATE TABLE ballots (
    job_id BIGINT NOT NULL REFERENCES jobs (id),
    unit_index BIGINT NOT NULL,
    account_id BIGINT NOT NULL REFERENCES accounts (id),
    number BIGINT NOT NULL,
    core_time BIGINT NOT NULL,
    -- It has been compared with the unit's result.
    judged BIGINT NOT NULL,
    -- When the unit's ballots are next to be reviewed.
    review_at BIGINT,
    PRIMARY KEY (job_id, unit_index, account_id)
);
CREATE INDEX ballots_due ON ballots (review_at) WHERE review_at IS NOT NULL;
CREATE INDEX ballots_unjudged ON ballots (account_id) WHERE judged = 0;

-- An attempt that has written nothing has no row.
CREATE TABLE logs (
    attempt_id TEXT PRIMARY KEY REFERENCES attempts (id) ON DELETE CASCADE,
    stdout_head BLOB NOT NULL,
    stdout_skipped BIGINT NOT NULL,
    stdout_tail BLOB NOT NULL,
    stderr_head BLOB NOT NULL,
    stderr_skipped BIGINT NOT NULL,
    stderr_tail BLOB NOT NULL
);

-- Where a job's program cannot start. `place` is a node, or a stand-alone worker's id.
CREATE TABLE set_asides (
    job_id BIGINT NOT NULL REFERENCES jobs (id),
    cluster TEXT NOT NULL,
    place TEXT NOT NULL,
    node TEXT NOT NULL,
    reason TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (job_id, cluster, place)
);

-- An account may refer only to blobs that it has shown it has: knowing a digest is not enough.
CREATE TABLE blob_uploads (
    sha256 TEXT NOT NULL,
    account_id BIGINT NOT NULL REFERENCES accounts (id),
    size BIGINT NOT NULL,
    uploaded_at BIGINT NOT NULL,
    PRIMARY KEY (sha256, account_id)
);

-- What refers to each blob. A job's own files have the unit index -1.
CREATE TABLE blob_uses (
    job_id BIGINT NOT NULL REFERENCES jobs (id),
    unit_index BIGINT NOT NULL,
    purpose TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    PRIMARY KEY (job_id, unit_index, purpose, sha256)
);
CREATE INDEX blob_uses_by_blob ON blob_uses (sha256, purpose);

-- Blobs that may have no use. `job_id` is the job that last had one.
CREATE TABLE loose_blobs (
    sha256 TEXT PRIMARY KEY,
    job_id BIGINT,
    free_at BIGINT NOT NULL
);
CREATE INDEX loose_blobs_by_job ON loose_blobs (job_id) WHERE job_id IS NOT NULL;
CREATE INDEX loose_blobs_due ON loose_blobs (free_at);

-- Blobs whose files are being removed. Until that is certain, nothing may store them anew.
CREATE TABLE doomed_blobs (
    sha256 TEXT PRIMARY KEY,
    retry_at BIGINT NOT NULL
);
