ALTER TABLE moot_documents
    -- The user whose erasure removes the document, if there is one.
    ADD COLUMN user_name TEXT,
    -- Where the key is a hash: what it is the hash of, in UTF-8.
    ADD COLUMN name      BYTEA;

CREATE INDEX moot_documents_of_user ON moot_documents (user_name, space, key)
WHERE user_name IS NOT NULL;
CREATE INDEX moot_documents_by_name ON moot_documents (space, name) WHERE name IS NOT NULL;

-- A post in a room of format 1 begins with the id of the task that made it, and with its speaker.
UPDATE moot_documents SET user_name = coalesce(
    (SELECT user_name FROM moot_tasks
     WHERE id = substring(convert_from(body, 'UTF8') FROM '^\{"id":"([^"/]+)')),
    substring(convert_from(body, 'UTF8') FROM '^\{"id":"[^"/]+","speaker":"([^"\\]+)"')
)
WHERE CASE WHEN space LIKE 'notes/%' THEN
    convert_from(body, 'UTF8') ~ '^\{"id":"[^"]+","speaker":".*","text":".*"number":\d+'
END;
