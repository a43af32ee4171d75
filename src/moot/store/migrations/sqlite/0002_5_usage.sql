-- The same tables as on PostgreSQL, whose migration explains them. One writer needs no shards.

CREATE TABLE moot_usage (
    agent     TEXT NOT NULL,
    user_name TEXT NOT NULL,
    day       TEXT NOT NULL,
    model     TEXT NOT NULL,
    tasks     INTEGER NOT NULL,
    delegated INTEGER NOT NULL,
    tokens    INTEGER NOT NULL,
    cost      INTEGER NOT NULL,
    PRIMARY KEY (agent, user_name, day, model)
) WITHOUT ROWID;
CREATE INDEX moot_usage_by_day ON moot_usage (agent, day);

CREATE TABLE moot_charges (
    task_id TEXT NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    key     TEXT NOT NULL,
    PRIMARY KEY (task_id, key)
) WITHOUT ROWID;

CREATE TABLE moot_quota_reports (
    counter TEXT NOT NULL,
    source  TEXT NOT NULL,
    day     TEXT NOT NULL,
    tasks   INTEGER NOT NULL,
    tokens  INTEGER NOT NULL,
    cost    INTEGER NOT NULL,
    PRIMARY KEY (counter, source)
) WITHOUT ROWID;
