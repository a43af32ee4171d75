-- Every `body`, `origin` and `route` is JSON, kept as bytes so that integers and NUL stay exact.
-- A task's `updated_at` is its status timestamp in microseconds; all other times are
-- milliseconds by the database's clock.

-- One row for each task: who owns it, who runs it, and how far its log goes.
CREATE TABLE moot_tasks (
    id          TEXT COLLATE "C" PRIMARY KEY,
    agent       TEXT NOT NULL,
    owner       TEXT NOT NULL,
    context_id  TEXT NOT NULL,
    message_key TEXT,                       -- hash of agent, owner and messageId
    state       TEXT NOT NULL,
    updated_at  BIGINT NOT NULL,
    seq         BIGINT NOT NULL,            -- position of the last event
    worker      TEXT,                       -- '' while queued; NULL when waiting or ended
    fence       BIGINT NOT NULL DEFAULT 1,  -- raised whenever the right to write changes hands
    crashes     BIGINT NOT NULL DEFAULT 0,
    origin      BYTEA NOT NULL              -- caller, skill, version, budget and trace
);
CREATE UNIQUE INDEX moot_tasks_by_message ON moot_tasks (message_key) WHERE message_key IS NOT NULL;
CREATE INDEX moot_tasks_by_time ON moot_tasks (agent, owner, updated_at, id);
CREATE INDEX moot_tasks_by_state ON moot_tasks (agent, owner, state, updated_at, id);
CREATE INDEX moot_tasks_by_context ON moot_tasks (context_id, agent, owner);
CREATE INDEX moot_tasks_by_worker ON moot_tasks (agent, worker, id) WHERE worker IS NOT NULL;

-- The log. A row is an array of the events that one commit appended; `seq` is the last one's.
CREATE TABLE moot_events (
    task_id TEXT COLLATE "C" NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    seq     BIGINT NOT NULL,
    body    BYTEA NOT NULL,
    PRIMARY KEY (task_id, seq)
);

-- What `step`, `call`, `tool` and `ask` gave, for a rerun.
CREATE TABLE moot_records (
    task_id TEXT COLLATE "C" NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    key     TEXT NOT NULL,
    body    BYTEA NOT NULL,
    PRIMARY KEY (task_id, key)
);

-- Counts of ended tasks, so that ListTasks gives an exact total without a scan. Each connection
-- adds to a shard of its own, so replicas do not wait on each other's commits.
CREATE TABLE moot_ended (
    agent TEXT NOT NULL,
    owner TEXT NOT NULL,
    state TEXT NOT NULL,
    shard INTEGER NOT NULL,
    tasks BIGINT NOT NULL,
    PRIMARY KEY (agent, owner, state, shard)
);

CREATE FUNCTION moot_count() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO moot_ended AS ended
    VALUES (OLD.agent, OLD.owner, coalesce(NEW.state, OLD.state), pg_backend_pid() % 61,
            CASE TG_OP WHEN 'DELETE' THEN -1 ELSE 1 END)
    ON CONFLICT (agent, owner, state, shard) DO UPDATE SET tasks = ended.tasks + excluded.tasks;
    RETURN NULL;
END $$;

CREATE TRIGGER moot_count_ended AFTER UPDATE OF state ON moot_tasks FOR EACH ROW
WHEN (NEW.state <> OLD.state AND NEW.state IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED'))
EXECUTE FUNCTION moot_count();

CREATE TRIGGER moot_count_removed AFTER DELETE ON moot_tasks FOR EACH ROW
WHEN (OLD.state IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED'))
EXECUTE FUNCTION moot_count();

-- One lease for each process, covering all that it runs.
CREATE TABLE moot_workers (
    id         TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
);

CREATE TABLE moot_push_configs (
    task_id TEXT COLLATE "C" NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    id      TEXT COLLATE "C" NOT NULL,
    body    BYTEA NOT NULL,
    PRIMARY KEY (task_id, id)
);

-- What a task owes the outside world. A 'webhook' is due while the log goes beyond `position`,
-- a 'cancel' once the task has ended, and any other kind at once.
CREATE TABLE moot_outbox (
    task_id  TEXT COLLATE "C" NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    kind     TEXT NOT NULL,
    id       TEXT NOT NULL,
    agent    TEXT NOT NULL,
    body     BYTEA NOT NULL,
    position BIGINT NOT NULL,
    due_at   BIGINT,                        -- NULL once given up; `error` says why
    attempts BIGINT NOT NULL DEFAULT 0,
    error    TEXT NOT NULL DEFAULT '',
    worker   TEXT,
    fence    BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (task_id, kind, id)
);
CREATE INDEX moot_outbox_pending ON moot_outbox (agent, due_at) WHERE due_at IS NOT NULL;

-- Small versioned values: the registry, enrolled keys, agents' notes.
CREATE TABLE moot_documents (
    space      TEXT NOT NULL,
    key        TEXT COLLATE "C" NOT NULL,
    body       BYTEA NOT NULL,
    version    BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    expires_at BIGINT,
    PRIMARY KEY (space, key)
);
CREATE INDEX moot_documents_by_time ON moot_documents (space, updated_at);
CREATE INDEX moot_documents_expiring ON moot_documents (expires_at) WHERE expires_at IS NOT NULL;

-- Append-only trails.
CREATE TABLE moot_logs (
    seq   BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    space TEXT NOT NULL,
    body  BYTEA NOT NULL
);
CREATE INDEX moot_logs_by_space ON moot_logs (space, seq);

-- At a gateway: which caller owns which agent's task, and where that task is served.
CREATE TABLE moot_forwarded (
    id         TEXT COLLATE "C" NOT NULL,
    agent      TEXT NOT NULL,
    owner      TEXT NOT NULL,
    context_id TEXT NOT NULL,
    state      TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    route      BYTEA NOT NULL,
    PRIMARY KEY (id, agent)
);
CREATE INDEX moot_forwarded_by_owner ON moot_forwarded (owner, updated_at, id);
CREATE INDEX moot_forwarded_by_time ON moot_forwarded (updated_at, id);
CREATE INDEX moot_forwarded_by_context ON moot_forwarded (context_id, owner);
CREATE INDEX moot_forwarded_open ON moot_forwarded (owner, updated_at)
WHERE state NOT IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED');

-- As moot_ended, for the gateway's ListTasks.
CREATE TABLE moot_forwarded_ended (
    owner TEXT NOT NULL,
    agent TEXT NOT NULL,
    state TEXT NOT NULL,
    shard INTEGER NOT NULL,
    tasks BIGINT NOT NULL,
    PRIMARY KEY (owner, agent, state, shard)
);

CREATE FUNCTION moot_count_forwarded() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO moot_forwarded_ended AS ended
    VALUES (coalesce(NEW.owner, OLD.owner), coalesce(NEW.agent, OLD.agent),
            coalesce(NEW.state, OLD.state), pg_backend_pid() % 61,
            CASE TG_OP WHEN 'DELETE' THEN -1 ELSE 1 END)
    ON CONFLICT (owner, agent, state, shard) DO UPDATE SET tasks = ended.tasks + excluded.tasks;
    RETURN NULL;
END $$;

CREATE TRIGGER moot_count_forwarded_added AFTER INSERT ON moot_forwarded FOR EACH ROW
WHEN (NEW.state IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED'))
EXECUTE FUNCTION moot_count_forwarded();

CREATE TRIGGER moot_count_forwarded_ended AFTER UPDATE OF state ON moot_forwarded FOR EACH ROW
WHEN (NEW.state <> OLD.state AND NEW.state IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED'))
EXECUTE FUNCTION moot_count_forwarded();

CREATE TRIGGER moot_count_forwarded_removed AFTER DELETE ON moot_forwarded FOR EACH ROW
WHEN (OLD.state IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED'))
EXECUTE FUNCTION moot_count_forwarded();
