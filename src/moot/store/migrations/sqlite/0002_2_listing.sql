-- The same changes as on PostgreSQL, whose migration explains them.

ALTER TABLE moot_tasks ADD COLUMN user_name TEXT NOT NULL DEFAULT '';

UPDATE moot_tasks SET user_name = coalesce(
    nullif(json_extract(owner, '$[2]'), ''),
    iif(json_extract(owner, '$[0]') = 'agent', 'agent:', '') || json_extract(owner, '$[1]')
);

CREATE TRIGGER moot_name_user AFTER INSERT ON moot_tasks
WHEN new.user_name = '' AND new.owner LIKE '[%'
BEGIN
    UPDATE moot_tasks SET user_name = coalesce(
        nullif(json_extract(owner, '$[2]'), ''),
        iif(json_extract(owner, '$[0]') = 'agent', 'agent:', '') || json_extract(owner, '$[1]')
    )
    WHERE id = new.id;
END;

CREATE INDEX moot_tasks_of_agent ON moot_tasks (agent, state, updated_at, id);
CREATE INDEX moot_tasks_of_user ON moot_tasks (agent, user_name, state, updated_at, id);
CREATE INDEX moot_tasks_parked_by_time ON moot_tasks (agent, parked, updated_at, id)
WHERE parked IS NOT NULL;
