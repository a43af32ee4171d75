-- The files of each service. store/files/ explains how their content is laid out.

CREATE TABLE moot_files (
    service     TEXT NOT NULL,
    id          TEXT COLLATE "C" NOT NULL,
    proof       TEXT NOT NULL,
    size        BIGINT NOT NULL,
    -- It is null until the content is here. Until then, `source` is a link to copy it from.
    pin         TEXT COLLATE "C",
    source      TEXT NOT NULL,
    -- Each new use raises it, so that a sweep cannot remove a file that has just got one.
    version     BIGINT NOT NULL DEFAULT 1,
    PRIMARY KEY (service, id)
);
CREATE INDEX moot_files_lacking ON moot_files (service) WHERE pin IS NULL;

-- What keeps a file: a task, or something that expires, such as a user's upload.
CREATE TABLE moot_file_uses (
    service     TEXT NOT NULL,
    file        TEXT COLLATE "C" NOT NULL,
    name        TEXT NOT NULL,
    task_id     TEXT COLLATE "C" REFERENCES moot_tasks ON DELETE CASCADE,
    user_name   TEXT NOT NULL,
    -- Times are in milliseconds, by the database's clock.
    expires_at  BIGINT,
    -- The bytes that the task's events and records gain when the file is put back in them.
    inline_size BIGINT NOT NULL,
    PRIMARY KEY (service, file, name)
);
CREATE INDEX moot_file_uses_by_task ON moot_file_uses (task_id);
CREATE INDEX moot_file_uses_expiring ON moot_file_uses (service, user_name)
WHERE expires_at IS NOT NULL;

-- A service's need of one blob. It expires unless a file has it, and 0 means that it is given up.
CREATE TABLE moot_file_pins (
    id          TEXT COLLATE "C" PRIMARY KEY,
    service     TEXT NOT NULL,
    blob        TEXT NOT NULL,
    -- A folder or a bucket, or nothing for the store's default location.
    location    TEXT NOT NULL,
    file        TEXT NOT NULL,
    expires_at  BIGINT
);
CREATE INDEX moot_file_pins_expiring ON moot_file_pins (service) WHERE expires_at IS NOT NULL;

-- The default location on PostgreSQL, since its replicas may share nothing else.
CREATE TABLE moot_file_objects (
    folder      TEXT COLLATE "C" NOT NULL,
    name        TEXT COLLATE "C" NOT NULL,
    content     BYTEA NOT NULL,
    PRIMARY KEY (folder, name)
);
-- Without compression, a range is read without the rest.
ALTER TABLE moot_file_objects ALTER COLUMN content SET STORAGE EXTERNAL;
