-- The same tables as on PostgreSQL, whose migration explains them.

CREATE TABLE moot_files (
    service     TEXT NOT NULL,
    id          TEXT NOT NULL,
    proof       TEXT NOT NULL,
    size        INTEGER NOT NULL,
    pin         TEXT,
    source      TEXT NOT NULL,
    version     INTEGER NOT NULL DEFAULT 1,
    PRIMARY KEY (service, id)
);
CREATE INDEX moot_files_lacking ON moot_files (service) WHERE pin IS NULL;

CREATE TABLE moot_file_uses (
    service     TEXT NOT NULL,
    file        TEXT NOT NULL,
    name        TEXT NOT NULL,
    task_id     TEXT REFERENCES moot_tasks ON DELETE CASCADE,
    user_name   TEXT NOT NULL,
    expires_at  INTEGER,
    inline_size INTEGER NOT NULL,
    PRIMARY KEY (service, file, name)
);
CREATE INDEX moot_file_uses_by_task ON moot_file_uses (task_id);
CREATE INDEX moot_file_uses_expiring ON moot_file_uses (service, user_name)
WHERE expires_at IS NOT NULL;

CREATE TABLE moot_file_pins (
    id          TEXT PRIMARY KEY,
    service     TEXT NOT NULL,
    blob        TEXT NOT NULL,
    location    TEXT NOT NULL,
    file        TEXT NOT NULL,
    expires_at  INTEGER
);
CREATE INDEX moot_file_pins_expiring ON moot_file_pins (service) WHERE expires_at IS NOT NULL;

CREATE TABLE moot_file_objects (
    folder      TEXT NOT NULL,
    name        TEXT NOT NULL,
    content     BLOB NOT NULL,
    PRIMARY KEY (folder, name)
);
