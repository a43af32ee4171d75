-- The same table as on PostgreSQL, whose migration explains it.

CREATE TABLE moot_waits (
    id          TEXT PRIMARY KEY,
    task_id     TEXT NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    agent       TEXT NOT NULL,
    opener      TEXT NOT NULL,
    audience    TEXT,
    terms       BLOB,
    question    BLOB,
    opened_at   INTEGER NOT NULL,
    expires_at  INTEGER,
    closed_at   INTEGER,
    resolution  BLOB
);
CREATE INDEX moot_waits_by_task ON moot_waits (task_id);
CREATE INDEX moot_waits_asking ON moot_waits (agent, audience)
WHERE audience IS NOT NULL AND closed_at IS NULL;
