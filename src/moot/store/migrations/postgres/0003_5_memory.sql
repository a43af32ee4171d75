-- A set holds one user's memories at one agent, or those that the agent shares under one name.
-- Each change raises `version` first, and so holds the row's lock until it commits. Changes thus
-- appear in the order of their versions, and a replica follows a set by reading those after its own.
CREATE TABLE moot_memory_sets (
    id         TEXT COLLATE "C" PRIMARY KEY,  -- a hash of the agent, and the user or the name
    agent      TEXT NOT NULL,
    user_name  TEXT NOT NULL,                 -- '' if it is shared
    name       TEXT NOT NULL,                 -- '' if it is a user's
    generation TEXT NOT NULL,                 -- tells a set from one that was erased before it
    version    BIGINT NOT NULL,
    reflected  BIGINT NOT NULL                -- the version up to which reflection has come
);

-- A forgotten memory keeps its row, so that replicas learn of it and no rerun adds it again. It
-- loses its body once no unfinished task needs that for a rerun.
CREATE TABLE moot_memories (
    set_id       TEXT COLLATE "C" NOT NULL REFERENCES moot_memory_sets ON DELETE CASCADE,
    id           TEXT COLLATE "C" NOT NULL,
    version      BIGINT NOT NULL,             -- at which it was added, or forgotten
    forgotten_at BIGINT,
    body         BYTEA,
    embedder     TEXT,                        -- the identity of the model that made the vector
    vector       BYTEA,                       -- a signed byte for each dimension
    PRIMARY KEY (id, set_id)
);
CREATE INDEX moot_memories_by_version ON moot_memories (set_id, version, id);
CREATE INDEX moot_memories_to_wipe ON moot_memories (set_id, id)
WHERE forgotten_at IS NOT NULL AND body IS NOT NULL;

-- Which memories were derived from which.
CREATE TABLE moot_memory_citations (
    set_id    TEXT COLLATE "C" NOT NULL REFERENCES moot_memory_sets ON DELETE CASCADE,
    cited_id  TEXT COLLATE "C" NOT NULL,
    memory_id TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (set_id, cited_id, memory_id)
);

-- The tasks whose records may name a set's memories. Records hold ids, and never a memory's text.
CREATE TABLE moot_memory_readers (
    task_id TEXT COLLATE "C" NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    set_id  TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (task_id, set_id)
);
CREATE INDEX moot_memory_readers_by_set ON moot_memory_readers (set_id);
