-- The same changes as on PostgreSQL, whose migration explains them.

DROP INDEX moot_tasks_by_time;
DROP TRIGGER moot_name_user;
DROP TABLE moot_words;
DROP TABLE moot_requests;
DROP TABLE moot_unindexed;

-- An immediate constraint would make SQLite copy each page that storing a task changes, in case
-- that one statement had to be undone.
CREATE TABLE moot_unindexed (
    task_id TEXT PRIMARY KEY REFERENCES moot_tasks ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED,
    agent   TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO moot_unindexed SELECT id, agent FROM moot_tasks;

CREATE TABLE moot_requests (
    task_id TEXT PRIMARY KEY REFERENCES moot_tasks ON DELETE CASCADE,
    agent   TEXT NOT NULL,
    title   TEXT NOT NULL,
    is_sent INTEGER NOT NULL,
    words   TEXT NOT NULL,
    began   INTEGER NOT NULL,
    period  INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX moot_requests_by_period ON moot_requests (agent, period);

CREATE TABLE moot_words (
    agent  TEXT NOT NULL,
    word   TEXT NOT NULL,
    period INTEGER NOT NULL,
    PRIMARY KEY (agent, word, period)
) WITHOUT ROWID;

CREATE TRIGGER moot_forget_words AFTER DELETE ON moot_requests
BEGIN
    DELETE FROM moot_words
    WHERE agent = old.agent AND period = old.period
      AND word IN (SELECT value FROM json_each(old.words))
      AND NOT EXISTS (
          SELECT 1 FROM moot_requests
          WHERE agent = old.agent AND period = old.period AND instr(words, '"' || word || '"')
      );
END;
