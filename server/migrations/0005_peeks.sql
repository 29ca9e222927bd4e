-- Questions for the end of a running attempt's file. `answer` is null until its worker has spoken.
CREATE TABLE peeks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    attempt_id TEXT NOT NULL,
    worker_id TEXT NOT NULL,
    file TEXT NOT NULL,
    asked_at BIGINT NOT NULL,
    answer TEXT
);
CREATE INDEX peeks_open ON peeks (worker_id) WHERE answer IS NULL;
