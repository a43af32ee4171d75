-- Makes the lists cheaper to keep up, since every task pays for that.

-- A caller's list of all states merges one range of moot_tasks_by_state for each.
DROP INDEX moot_tasks_by_time;

-- A row that a replica of format 1 writes gets its user when its request is indexed.
DROP TRIGGER moot_name_user ON moot_tasks;
DROP FUNCTION moot_name_user;
DROP FUNCTION moot_user_of;

DROP TABLE moot_words;
DROP TABLE moot_requests;
INSERT INTO moot_unindexed SELECT id, agent FROM moot_tasks ON CONFLICT DO NOTHING;

-- How each request begins, its first words as a JSON array, and whether an agent sent it without
-- waiting for the result. `began` is the task's `updated_at` when it was indexed, and `period` is
-- the tenth of a second that this falls in.
CREATE TABLE moot_requests (
    task_id TEXT COLLATE "C" PRIMARY KEY REFERENCES moot_tasks ON DELETE CASCADE,
    agent   TEXT NOT NULL,
    title   TEXT NOT NULL,
    is_sent BIGINT NOT NULL,
    words   TEXT NOT NULL,
    began   BIGINT NOT NULL,
    period  BIGINT NOT NULL
);
CREATE INDEX moot_requests_by_period ON moot_requests (agent, period);

-- The periods in which some request had a word. The busier an agent is, the more tasks share a row.
CREATE TABLE moot_words (
    agent  TEXT NOT NULL,
    word   TEXT COLLATE "C" NOT NULL,
    period BIGINT NOT NULL,
    PRIMARY KEY (agent, word, period)
);

-- A word goes with the last request of its period that has it.
CREATE FUNCTION moot_forget_words() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM moot_words
    WHERE agent = OLD.agent AND period = OLD.period
      AND word = ANY (ARRAY(SELECT json_array_elements_text(CAST(OLD.words AS JSON))))
      AND NOT EXISTS (
          SELECT 1 FROM moot_requests
          WHERE agent = OLD.agent AND period = OLD.period AND strpos(words, '"' || word || '"') > 0
      );
    RETURN NULL;
END $$;

CREATE TRIGGER moot_forget_words AFTER DELETE ON moot_requests FOR EACH ROW
EXECUTE FUNCTION moot_forget_words();
