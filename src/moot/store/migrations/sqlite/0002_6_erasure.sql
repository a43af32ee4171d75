-- The same changes as on PostgreSQL, whose migration explains them.

ALTER TABLE moot_documents ADD COLUMN user_name TEXT;
ALTER TABLE moot_documents ADD COLUMN name BLOB;

CREATE INDEX moot_documents_of_user ON moot_documents (user_name, space, key)
WHERE user_name IS NOT NULL;
CREATE INDEX moot_documents_by_name ON moot_documents (space, name) WHERE name IS NOT NULL;

UPDATE moot_documents SET user_name = coalesce(
    (SELECT user_name FROM moot_tasks
     WHERE id = substr(json_extract(CAST(body AS TEXT), '$.id'), 1, 36)),
    iif(instr(json_extract(CAST(body AS TEXT), '$.id'), '/'), NULL,
        json_extract(CAST(body AS TEXT), '$.speaker'))
)
WHERE space LIKE 'notes/%'
  AND CAST(body AS TEXT) GLOB '{"id":"*","speaker":"*","text":"*"number":[0-9]*';
