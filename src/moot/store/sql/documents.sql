-- name: get_document
SELECT key, body, version, updated_at FROM moot_documents
WHERE space = :space AND key = :key AND (expires_at IS NULL OR expires_at > {now})

-- name: list_documents
SELECT key, body, version, updated_at FROM moot_documents
WHERE space = :space AND key > :after AND (expires_at IS NULL OR expires_at > {now})
ORDER BY key LIMIT :limit

-- name: list_changed_documents
SELECT key, body, version, updated_at FROM moot_documents
WHERE space = :space AND updated_at >= :since AND (expires_at IS NULL OR expires_at > {now})
ORDER BY updated_at

-- name: stamp_documents
SELECT count(*), sum(version), sum(updated_at) FROM moot_documents WHERE space = :space

-- name: put_document
-- With :replace false, only an absent or expired document is written.
INSERT INTO moot_documents (space, key, body, version, updated_at, expires_at)
VALUES (:space, :key, :body, 1, {now}, {now} + :ttl)
ON CONFLICT (space, key) DO UPDATE
SET body = excluded.body, version = moot_documents.version + 1,
    updated_at = excluded.updated_at, expires_at = excluded.expires_at
WHERE :replace OR moot_documents.expires_at <= {now}
RETURNING version

-- name: swap_document
UPDATE moot_documents
SET body = :body, version = version + 1, updated_at = {now}, expires_at = {now} + :ttl
WHERE space = :space AND key = :key AND version = :version
  AND (expires_at IS NULL OR expires_at > {now})
RETURNING version

-- name: delete_document
DELETE FROM moot_documents
WHERE space = :space AND key = :key AND version = coalesce(:version, version)

-- name: expire_documents
DELETE FROM moot_documents WHERE (space, key) IN (
    SELECT space, key FROM moot_documents WHERE expires_at <= {now} LIMIT 5000 {skip_locked}
)

-- name: get_time
SELECT {now}

-- name: append_log
INSERT INTO moot_logs (space, body) VALUES (:space, :body)

-- name: read_log
SELECT seq, body FROM moot_logs WHERE space = :space AND seq > :after ORDER BY seq LIMIT :limit

-- name: read_log_backwards
SELECT seq, body FROM moot_logs WHERE space = :space AND seq < :before ORDER BY seq DESC LIMIT :limit

-- name: hold_log_entry
-- Changes nothing. Of two replicas that prune at once, the second finds the row gone.
UPDATE moot_logs SET space = space WHERE space = :space AND seq = :seq

-- name: prune_log
DELETE FROM moot_logs WHERE space = :space AND seq <= :through

-- name: label_document
UPDATE moot_documents SET user_name = :user, name = :name WHERE space = :space AND key = :key

-- name: list_document_names
SELECT name FROM moot_documents
WHERE space = :space AND name >= :first AND name < :end
  AND (expires_at IS NULL OR expires_at > {now})
ORDER BY name LIMIT :limit

-- name: rewrite_log_entry
UPDATE moot_logs SET body = :body WHERE space = :space AND seq = :seq
