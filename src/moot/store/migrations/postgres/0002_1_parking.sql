-- Tasks that wait for time or for the outside world, that are held, or that owe their undos.

ALTER TABLE moot_tasks
    -- The version of the agent that began it. It is empty if format 1 code wrote the row.
    ADD COLUMN version TEXT NOT NULL DEFAULT '',
    -- Why no worker has it, though it has work left: 'asking', 'suspended' or 'held'.
    ADD COLUMN parked  TEXT,
    -- When it next needs a worker, in microseconds. 0 asks for that at once, even while it runs.
    ADD COLUMN wake_at BIGINT,
    -- How many of its crashes no other task can have caused.
    ADD COLUMN strikes BIGINT NOT NULL DEFAULT 0,
    -- 1 while it has undos that an unhappy ending must run, and 2 once they have run.
    ADD COLUMN undo    BIGINT NOT NULL DEFAULT 0;

-- PostgreSQL's JSON functions refuse a NUL anywhere in a document.
UPDATE moot_tasks
SET version = CAST(replace(convert_from(origin, 'UTF8'), '\u0000', '\u0001') AS JSON) ->> 'version',
    parked = CASE WHEN state IN ('INPUT_REQUIRED', 'AUTH_REQUIRED') THEN 'asking' END
WHERE state IN ('SUBMITTED', 'WORKING', 'INPUT_REQUIRED', 'AUTH_REQUIRED');

CREATE INDEX moot_tasks_parked ON moot_tasks (agent, parked, version, updated_at)
WHERE parked IS NOT NULL;
CREATE INDEX moot_tasks_by_wake ON moot_tasks (agent, wake_at)
WHERE parked IS NOT NULL AND wake_at IS NOT NULL;
CREATE INDEX moot_tasks_queued ON moot_tasks (agent, owner, id) WHERE worker = '';

ALTER TABLE moot_workers ADD COLUMN agent TEXT, ADD COLUMN version TEXT;
