-- What each user has used. Money is in billionths, and a day is a date in UTC, as YYYY-MM-DD.

-- These totals outlive their tasks. As in moot_ended, each connection adds to a shard of its own.
CREATE TABLE moot_usage (
    agent     TEXT NOT NULL,
    user_name TEXT NOT NULL,
    day       TEXT COLLATE "C" NOT NULL,
    model     TEXT NOT NULL,
    shard     INTEGER NOT NULL,
    tasks     BIGINT NOT NULL,  -- that the user started
    delegated BIGINT NOT NULL,  -- that an agent started for the user
    tokens    BIGINT NOT NULL,
    cost      BIGINT NOT NULL,
    PRIMARY KEY (agent, user_name, day, model, shard)
);
CREATE INDEX moot_usage_by_day ON moot_usage (agent, day);

-- The charges of a task that are in the totals already.
CREATE TABLE moot_charges (
    task_id TEXT COLLATE "C" NOT NULL REFERENCES moot_tasks ON DELETE CASCADE,
    key     TEXT NOT NULL,
    PRIMARY KEY (task_id, key)
);

-- At the gateway: what each store of each agent has counted against a quota in one period.
CREATE TABLE moot_quota_reports (
    counter TEXT NOT NULL,              -- a hash of the users and the period
    source  TEXT NOT NULL,              -- AGENT/STORE
    day     TEXT COLLATE "C" NOT NULL,  -- of the first report
    tasks   BIGINT NOT NULL,
    tokens  BIGINT NOT NULL,
    cost    BIGINT NOT NULL,
    PRIMARY KEY (counter, source)
);
