-- The same changes as on PostgreSQL, whose migration explains them.

ALTER TABLE moot_tasks ADD COLUMN turn_skill TEXT;
ALTER TABLE moot_tasks ADD COLUMN turn_key TEXT;
ALTER TABLE moot_tasks ADD COLUMN turn INTEGER;

CREATE INDEX moot_tasks_by_turn ON moot_tasks (agent, turn_skill, turn) WHERE parked = 'turn';
CREATE INDEX moot_tasks_by_key ON moot_tasks (agent, turn_skill, turn_key, turn)
WHERE parked = 'turn';
CREATE INDEX moot_tasks_with_key ON moot_tasks (agent, turn_skill, turn_key)
WHERE turn_skill IS NOT NULL AND (worker IS NOT NULL OR parked <> 'turn');

ALTER TABLE moot_workers ADD COLUMN turn_skills TEXT;
