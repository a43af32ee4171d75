-- The same changes as on PostgreSQL, whose migration explains them.

ALTER TABLE moot_tasks ADD COLUMN version TEXT NOT NULL DEFAULT '';
ALTER TABLE moot_tasks ADD COLUMN parked TEXT;
ALTER TABLE moot_tasks ADD COLUMN wake_at INTEGER;
ALTER TABLE moot_tasks ADD COLUMN strikes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE moot_tasks ADD COLUMN undo INTEGER NOT NULL DEFAULT 0;

UPDATE moot_tasks
SET version = json_extract(CAST(origin AS TEXT), '$.version'),
    parked = CASE WHEN state IN ('INPUT_REQUIRED', 'AUTH_REQUIRED') THEN 'asking' END
WHERE state IN ('SUBMITTED', 'WORKING', 'INPUT_REQUIRED', 'AUTH_REQUIRED');

CREATE INDEX moot_tasks_parked ON moot_tasks (agent, parked, version, updated_at)
WHERE parked IS NOT NULL;
CREATE INDEX moot_tasks_by_wake ON moot_tasks (agent, wake_at)
WHERE parked IS NOT NULL AND wake_at IS NOT NULL;
CREATE INDEX moot_tasks_queued ON moot_tasks (agent, owner, id) WHERE worker = '';

ALTER TABLE moot_workers ADD COLUMN agent TEXT;
ALTER TABLE moot_workers ADD COLUMN version TEXT;
