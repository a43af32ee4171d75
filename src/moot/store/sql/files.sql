-- name: add_file
INSERT INTO moot_files (service, id, proof, size, source) VALUES (:service, :file, :proof, :size, :source)
ON CONFLICT (service, id) DO UPDATE SET
    version = moot_files.version + 1,
    source = CASE WHEN moot_files.pin IS NULL AND excluded.source <> ''
        THEN excluded.source ELSE moot_files.source END
RETURNING pin

-- name: touch_file
UPDATE moot_files SET version = version + 1 WHERE service = :service AND id = :file

-- name: add_file_use
INSERT INTO moot_file_uses (service, file, name, task_id, user_name, expires_at, inline_size)
SELECT service, id, :name, :task_id, :user, {now} + :ttl, :inline_size
FROM moot_files WHERE service = :service AND id = :file
ON CONFLICT (service, file, name) DO UPDATE SET
    expires_at = excluded.expires_at, user_name = excluded.user_name,
    inline_size = moot_file_uses.inline_size + excluded.inline_size

-- name: add_mentioned_file_use
-- Any text can name a file, so a task gets it only if its user has it already.
INSERT INTO moot_file_uses (service, file, name, task_id, user_name, inline_size)
SELECT used.service, used.file, task.id, task.id, '', 0
FROM moot_tasks AS task
JOIN moot_file_uses AS used ON used.service = :service AND used.file = :file
LEFT JOIN moot_tasks AS other ON other.id = used.task_id
WHERE task.id = :task_id AND (
    other.user_name = task.user_name OR used.name = :prefix || task.user_name
)
LIMIT 1
ON CONFLICT (service, file, name) DO NOTHING

-- name: delete_file_arrival
DELETE FROM moot_file_uses WHERE service = :service AND file = :file
  AND name = :prefix || (SELECT user_name FROM moot_tasks WHERE id = :task_id)

-- name: delete_file_use
DELETE FROM moot_file_uses WHERE service = :service AND file = :file AND name = :name

-- name: get_file
SELECT file.proof, file.size, file.source, pin.id, pin.blob, pin.location
FROM moot_files AS file LEFT JOIN moot_file_pins AS pin ON pin.id = file.pin
WHERE file.service = :service AND file.id = :file

-- name: list_lacking_files
SELECT id FROM moot_files WHERE service = :service AND pin IS NULL AND source <> ''

-- name: drop_file_source
UPDATE moot_files SET source = '' WHERE service = :service AND id = :file AND source = :source

-- name: add_pin
INSERT INTO moot_file_pins (id, service, blob, location, file, expires_at)
VALUES (:id, :service, :blob, :location, :file, {now} + :ttl) ON CONFLICT DO NOTHING

-- name: renew_pin
UPDATE moot_file_pins SET expires_at = {now} + :ttl, file = :file WHERE id = :id AND expires_at > 0

-- name: set_file_pin
UPDATE moot_files SET pin = :id, source = '', version = version + 1
WHERE service = :service AND id = :file AND pin IS NULL

-- name: settle_pin
UPDATE moot_file_pins SET expires_at = NULL WHERE id = :id

-- name: give_up_pin
UPDATE moot_file_pins SET expires_at = 0 WHERE id = :id AND expires_at IS NOT NULL

-- name: release_pin
UPDATE moot_file_pins SET expires_at = 0 WHERE id = :id

-- name: take_expired_pins
UPDATE moot_file_pins SET expires_at = 0 WHERE expires_at < {now} AND id IN (
    SELECT id FROM moot_file_pins
    WHERE service = :service AND expires_at < {now} AND (location = '' OR NOT :is_copy) LIMIT 200
)
RETURNING id, blob, location, file

-- name: has_expired_pins
SELECT 1 FROM moot_file_pins WHERE service = :service AND expires_at < {now} LIMIT 1

-- name: has_named_pins
SELECT 1 FROM moot_file_pins WHERE location <> '' LIMIT 1

-- name: delete_pin
DELETE FROM moot_file_pins WHERE id = :id

-- name: has_files
SELECT 1 WHERE EXISTS (SELECT 1 FROM moot_files WHERE service = :service)
    OR EXISTS (SELECT 1 FROM moot_file_pins WHERE service = :service AND expires_at IS NOT NULL)

-- name: expire_file_uses
DELETE FROM moot_file_uses WHERE service = :service AND expires_at < {now}

-- name: list_unused_files
SELECT id, version, pin FROM moot_files AS stored
WHERE service = :service AND NOT EXISTS (
    SELECT 1 FROM moot_file_uses WHERE service = stored.service AND file = stored.id
)
LIMIT 200

-- name: delete_file
DELETE FROM moot_files WHERE service = :service AND id = :file AND version = :version

-- name: keep_uploads
INSERT INTO moot_file_uses (service, file, name, user_name, expires_at, inline_size)
SELECT service, file, :prefix || user_name, user_name, {now} + :ttl, 0 FROM moot_file_uses
WHERE service = :service AND file = :file AND expires_at IS NOT NULL
GROUP BY service, file, user_name
ON CONFLICT (service, file, name) DO UPDATE SET expires_at = excluded.expires_at

-- name: list_uploads
SELECT DISTINCT stored.id, stored.size
FROM moot_file_uses AS used JOIN moot_files AS stored
  ON stored.service = used.service AND stored.id = used.file
WHERE used.service = :service AND used.user_name = :user AND used.expires_at > {now}
ORDER BY stored.id

-- name: delete_uploads
DELETE FROM moot_file_uses WHERE service = :service AND user_name = :user AND expires_at IS NOT NULL

-- name: put_file_object
INSERT INTO moot_file_objects (folder, name, content) VALUES (:folder, :name, :content)
ON CONFLICT (folder, name) DO UPDATE SET content = excluded.content

-- name: get_file_object
SELECT substr(content, :first, :length) FROM moot_file_objects WHERE folder = :folder AND name = :object

-- name: list_file_objects
SELECT name FROM moot_file_objects WHERE folder = :folder

-- name: delete_file_object
DELETE FROM moot_file_objects WHERE folder = :folder AND name = :name
