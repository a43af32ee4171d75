-- What tasks wait for that the outside can resolve: questions to other users, and callbacks.

CREATE TABLE moot_waits (
    -- A question's id, or the hash of a callback's token.
    id          TEXT COLLATE "C" PRIMARY KEY,
    task_id     TEXT COLLATE "C" NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    agent       TEXT NOT NULL,
    -- The hash of the key of the operation that opened it last. Only that one closes it.
    opener      TEXT NOT NULL,
    -- For a question: the patterns of those who are asked, what else decides who may answer,
    -- and the question itself. All three are JSON.
    audience    TEXT,
    terms       BYTEA,
    question    BYTEA,
    -- Times are in microseconds.
    opened_at   BIGINT NOT NULL,
    expires_at  BIGINT,
    closed_at   BIGINT,
    -- The message that resolved it, which also closed it.
    resolution  BYTEA
);
CREATE INDEX moot_waits_by_task ON moot_waits (task_id);
CREATE INDEX moot_waits_asking ON moot_waits (agent, audience)
WHERE audience IS NOT NULL AND closed_at IS NULL;
