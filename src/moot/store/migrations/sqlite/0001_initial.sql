-- The same tables as on PostgreSQL, whose migration explains them.

CREATE TABLE moot_tasks (
    id          TEXT PRIMARY KEY,
    agent       TEXT NOT NULL,
    owner       TEXT NOT NULL,
    context_id  TEXT NOT NULL,
    message_key TEXT,
    state       TEXT NOT NULL,
    updated_at  INTEGER NOT NULL,
    seq         INTEGER NOT NULL,
    worker      TEXT,
    fence       INTEGER NOT NULL DEFAULT 1,
    crashes     INTEGER NOT NULL DEFAULT 0,
    origin      BLOB NOT NULL
);
CREATE UNIQUE INDEX moot_tasks_by_message ON moot_tasks (message_key) WHERE message_key IS NOT NULL;
CREATE INDEX moot_tasks_by_time ON moot_tasks (agent, owner, updated_at, id);
CREATE INDEX moot_tasks_by_state ON moot_tasks (agent, owner, state, updated_at, id);
CREATE INDEX moot_tasks_by_context ON moot_tasks (context_id, agent, owner);
CREATE INDEX moot_tasks_by_worker ON moot_tasks (agent, worker, id) WHERE worker IS NOT NULL;

CREATE TABLE moot_events (
    task_id TEXT NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    seq     INTEGER NOT NULL,
    body    BLOB NOT NULL,
    PRIMARY KEY (task_id, seq)
);

CREATE TABLE moot_records (
    task_id TEXT NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    key     TEXT NOT NULL,
    body    BLOB NOT NULL,
    PRIMARY KEY (task_id, key)
);

CREATE TABLE moot_ended (
    agent TEXT NOT NULL,
    owner TEXT NOT NULL,
    state TEXT NOT NULL,
    tasks INTEGER NOT NULL,
    PRIMARY KEY (agent, owner, state)
) WITHOUT ROWID;

CREATE TRIGGER moot_count_ended AFTER UPDATE OF state ON moot_tasks
WHEN new.state <> old.state AND new.state IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED')
BEGIN
    INSERT INTO moot_ended VALUES (new.agent, new.owner, new.state, 1)
    ON CONFLICT (agent, owner, state) DO UPDATE SET tasks = tasks + 1;
END;

CREATE TRIGGER moot_count_removed AFTER DELETE ON moot_tasks
BEGIN
    UPDATE moot_ended SET tasks = tasks - 1
    WHERE agent = old.agent AND owner = old.owner AND state = old.state;
END;

CREATE TABLE moot_workers (
    id         TEXT PRIMARY KEY,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE moot_push_configs (
    task_id TEXT NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    id      TEXT NOT NULL,
    body    BLOB NOT NULL,
    PRIMARY KEY (task_id, id)
);

CREATE TABLE moot_outbox (
    task_id  TEXT NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    kind     TEXT NOT NULL,
    id       TEXT NOT NULL,
    agent    TEXT NOT NULL,
    body     BLOB NOT NULL,
    position INTEGER NOT NULL,
    due_at   INTEGER,
    attempts INTEGER NOT NULL DEFAULT 0,
    error    TEXT NOT NULL DEFAULT '',
    worker   TEXT,
    fence    INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (task_id, kind, id)
);
CREATE INDEX moot_outbox_pending ON moot_outbox (agent, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE moot_documents (
    space      TEXT NOT NULL,
    key        TEXT NOT NULL,
    body       BLOB NOT NULL,
    version    INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    expires_at INTEGER,
    PRIMARY KEY (space, key)
);
CREATE INDEX moot_documents_by_time ON moot_documents (space, updated_at);
CREATE INDEX moot_documents_expiring ON moot_documents (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE moot_logs (
    seq   INTEGER PRIMARY KEY,
    space TEXT NOT NULL,
    body  BLOB NOT NULL
);
CREATE INDEX moot_logs_by_space ON moot_logs (space, seq);

CREATE TABLE moot_forwarded (
    id         TEXT NOT NULL,
    agent      TEXT NOT NULL,
    owner      TEXT NOT NULL,
    context_id TEXT NOT NULL,
    state      TEXT NOT NULL,
    updated_at INTEGER NOT NULL,
    route      BLOB NOT NULL,
    PRIMARY KEY (id, agent)
) WITHOUT ROWID;
CREATE INDEX moot_forwarded_by_owner ON moot_forwarded (owner, updated_at);
CREATE INDEX moot_forwarded_by_time ON moot_forwarded (updated_at);
CREATE INDEX moot_forwarded_by_context ON moot_forwarded (context_id, owner);
CREATE INDEX moot_forwarded_open ON moot_forwarded (owner, updated_at)
WHERE state NOT IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED');

CREATE TABLE moot_forwarded_ended (
    owner TEXT NOT NULL,
    agent TEXT NOT NULL,
    state TEXT NOT NULL,
    tasks INTEGER NOT NULL,
    PRIMARY KEY (owner, agent, state)
) WITHOUT ROWID;

CREATE TRIGGER moot_count_forwarded_added AFTER INSERT ON moot_forwarded
WHEN new.state IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED')
BEGIN
    INSERT INTO moot_forwarded_ended VALUES (new.owner, new.agent, new.state, 1)
    ON CONFLICT (owner, agent, state) DO UPDATE SET tasks = tasks + 1;
END;

CREATE TRIGGER moot_count_forwarded_ended AFTER UPDATE OF state ON moot_forwarded
WHEN new.state <> old.state AND new.state IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED')
BEGIN
    INSERT INTO moot_forwarded_ended VALUES (new.owner, new.agent, new.state, 1)
    ON CONFLICT (owner, agent, state) DO UPDATE SET tasks = tasks + 1;
END;

CREATE TRIGGER moot_count_forwarded_removed AFTER DELETE ON moot_forwarded
BEGIN
    UPDATE moot_forwarded_ended SET tasks = tasks - 1
    WHERE owner = old.owner AND agent = old.agent AND state = old.state;
END;
