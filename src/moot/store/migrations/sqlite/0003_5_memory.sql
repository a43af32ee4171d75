-- The same tables as on PostgreSQL, whose migration explains them.

CREATE TABLE moot_memory_sets (
    id         TEXT PRIMARY KEY,
    agent      TEXT NOT NULL,
    user_name  TEXT NOT NULL,
    name       TEXT NOT NULL,
    generation TEXT NOT NULL,
    version    INTEGER NOT NULL,
    reflected  INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE moot_memories (
    set_id       TEXT NOT NULL REFERENCES moot_memory_sets ON DELETE CASCADE,
    id           TEXT NOT NULL,
    version      INTEGER NOT NULL,
    forgotten_at INTEGER,
    body         BLOB,
    embedder     TEXT,
    vector       BLOB,
    PRIMARY KEY (id, set_id)
);
CREATE INDEX moot_memories_by_version ON moot_memories (set_id, version, id);
CREATE INDEX moot_memories_to_wipe ON moot_memories (set_id, id)
WHERE forgotten_at IS NOT NULL AND body IS NOT NULL;

CREATE TABLE moot_memory_citations (
    set_id    TEXT NOT NULL REFERENCES moot_memory_sets ON DELETE CASCADE,
    cited_id  TEXT NOT NULL,
    memory_id TEXT NOT NULL,
    PRIMARY KEY (set_id, cited_id, memory_id)
) WITHOUT ROWID;

CREATE TABLE moot_memory_readers (
    task_id TEXT NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    set_id  TEXT NOT NULL,
    PRIMARY KEY (task_id, set_id)
) WITHOUT ROWID;
CREATE INDEX moot_memory_readers_by_set ON moot_memory_readers (set_id);
