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

CREATE TABLE moot_unindexed (
    task_id TEXT PRIMARY KEY REFERENCES moot_tasks ON DELETE CASCADE,
    agent   TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO moot_unindexed SELECT id, agent FROM moot_tasks;

CREATE TRIGGER moot_index_later AFTER INSERT ON moot_tasks
BEGIN
    INSERT INTO moot_unindexed VALUES (new.id, new.agent);
END;

CREATE TABLE moot_requests (
    task_id TEXT PRIMARY KEY REFERENCES moot_tasks ON DELETE CASCADE,
    title   TEXT NOT NULL,
    is_sent INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE moot_words (
    task_id TEXT NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    word    INTEGER NOT NULL,
    began   INTEGER NOT NULL,
    PRIMARY KEY (task_id, word)
) WITHOUT ROWID;
CREATE INDEX moot_words_by_word ON moot_words (word, began, task_id);

DROP INDEX moot_forwarded_open;
CREATE INDEX moot_forwarded_open ON moot_forwarded (agent, id)
WHERE state NOT IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED');
CREATE INDEX moot_forwarded_by_agent ON moot_forwarded (agent, updated_at, id);
CREATE INDEX moot_forwarded_ended_by_agent ON moot_forwarded_ended (agent);
