-- Tasks of a skill with a key, a concurrency or a rate. Each is parked as 'turn' until it may start.

ALTER TABLE moot_tasks
    ADD COLUMN turn_skill TEXT,
    -- A hash of its key. It is empty if the skill has no key.
    ADD COLUMN turn_key   TEXT,
    -- When it was accepted, in microseconds, but always after those that wait for the same key.
    ADD COLUMN turn       BIGINT;

CREATE INDEX moot_tasks_by_turn ON moot_tasks (agent, turn_skill, turn) WHERE parked = 'turn';
CREATE INDEX moot_tasks_by_key ON moot_tasks (agent, turn_skill, turn_key, turn)
WHERE parked = 'turn';
-- A task keeps its key from its start for as long as it has work left, undos included.
CREATE INDEX moot_tasks_with_key ON moot_tasks (agent, turn_skill, turn_key)
WHERE turn_skill IS NOT NULL AND (worker IS NOT NULL OR parked <> 'turn');

-- This worker's skills, each with whether its tasks take turns, as a JSON object.
ALTER TABLE moot_workers ADD COLUMN turn_skills TEXT;
