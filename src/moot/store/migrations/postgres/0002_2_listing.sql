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
