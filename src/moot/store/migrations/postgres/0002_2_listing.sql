-- What an operator's list of tasks filters by.

-- The person or program at the top of the task's chain of calls, as `Caller.user` gives it.
ALTER TABLE moot_tasks ADD COLUMN user_name TEXT NOT NULL DEFAULT '';

CREATE FUNCTION moot_user_of(owner JSON) RETURNS TEXT LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(
        nullif(owner ->> 2, ''),
        CASE owner ->> 0 WHEN 'agent' THEN 'agent:' ELSE '' END || (owner ->> 1)
    )
$$;

UPDATE moot_tasks SET user_name = moot_user_of(CAST(replace(owner, '\u0000', '\u0001') AS JSON));

-- During a rolling upgrade, replicas of format 1 go on writing rows.
CREATE FUNCTION moot_name_user() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.user_name = moot_user_of(CAST(replace(NEW.owner, '\u0000', '\u0001') AS JSON));
    RETURN NEW;
END $$;

CREATE TRIGGER moot_name_user BEFORE INSERT ON moot_tasks FOR EACH ROW
WHEN (NEW.user_name = '' AND NEW.owner LIKE '[%') EXECUTE FUNCTION moot_name_user();

-- A list of all states merges one page of each, so no index is needed without the state.
CREATE INDEX moot_tasks_of_agent ON moot_tasks (agent, state, updated_at, id);
CREATE INDEX moot_tasks_of_user ON moot_tasks (agent, user_name, state, updated_at, id);
CREATE INDEX moot_tasks_parked_by_time ON moot_tasks (agent, parked, updated_at, id)
WHERE parked IS NOT NULL;

-- The tasks whose requests have not been indexed yet. That is done in batches, after the reply.
CREATE TABLE moot_unindexed (
    task_id TEXT COLLATE "C" PRIMARY KEY REFERENCES moot_tasks ON DELETE CASCADE,
    agent   TEXT NOT NULL
);
INSERT INTO moot_unindexed SELECT id, agent FROM moot_tasks;

CREATE FUNCTION moot_index_later() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO moot_unindexed VALUES (NEW.id, NEW.agent);
    RETURN NULL;
END $$;

CREATE TRIGGER moot_index_later AFTER INSERT ON moot_tasks FOR EACH ROW
EXECUTE FUNCTION moot_index_later();

-- How each request begins, and whether an agent sent it without waiting for the result.
CREATE TABLE moot_requests (
    task_id TEXT COLLATE "C" PRIMARY KEY REFERENCES moot_tasks ON DELETE CASCADE,
    title   TEXT NOT NULL,
    is_sent BIGINT NOT NULL
);

-- The first words of each request. `word` is a hash of the agent's name and the word, and `began`
-- is the task's `updated_at` when it was indexed.
CREATE TABLE moot_words (
    task_id TEXT COLLATE "C" NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    word    BIGINT NOT NULL,
    began   BIGINT NOT NULL,
    PRIMARY KEY (task_id, word)
);
CREATE INDEX moot_words_by_word ON moot_words (word, began, task_id);

DROP INDEX moot_forwarded_open;
CREATE INDEX moot_forwarded_open ON moot_forwarded (agent, id)
WHERE state NOT IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED');
CREATE INDEX moot_forwarded_by_agent ON moot_forwarded (agent, updated_at, id);
CREATE INDEX moot_forwarded_ended_by_agent ON moot_forwarded_ended (agent);
