-- name: list_user_tasks
SELECT id FROM moot_tasks
WHERE agent = :agent AND user_name = :user AND id > :after ORDER BY id LIMIT :limit

-- name: list_unfinished_user_tasks
-- Those that wait come first, so that cancelling the others starts none of them.
SELECT {task} FROM moot_tasks
WHERE agent = :agent AND user_name = :user
  AND state IN ('SUBMITTED', 'WORKING', 'INPUT_REQUIRED', 'AUTH_REQUIRED')
ORDER BY state <> 'SUBMITTED'

-- name: count_user_tasks
-- All of them, the unfinished ones, and those that run undos or are about to deliver something.
SELECT count(*), count(*) FILTER (WHERE state NOT IN {ended}), count(*) FILTER (
    WHERE state IN {ended} AND (worker IS NOT NULL OR EXISTS (
        SELECT 1 FROM moot_outbox
        WHERE task_id = task.id AND kind <> 'webhook' AND due_at IS NOT NULL AND attempts = 0
    ))
)
FROM moot_tasks AS task WHERE agent = :agent AND user_name = :user

-- name: delete_user_tasks
-- Every table that refers to a task loses its rows with it.
DELETE FROM moot_tasks WHERE id IN (
    SELECT id FROM moot_tasks
    WHERE agent = :agent AND user_name = :user AND state IN {ended} AND undo <> 1 LIMIT 200
)

-- name: list_counted_owners
SELECT owner FROM moot_ended WHERE agent = :agent GROUP BY owner HAVING sum(tasks) = 0

-- name: delete_counted_owner
-- On PostgreSQL a count is spread over shards, and only their sum falls to 0.
DELETE FROM moot_ended WHERE agent = :agent AND owner = :owner
  AND NOT EXISTS (SELECT 1 FROM moot_tasks WHERE agent = :agent AND owner = :owner)

-- name: count_user_documents
SELECT space, count(*) FROM moot_documents WHERE user_name = :user GROUP BY space ORDER BY space

-- name: list_user_documents
SELECT key, name, body FROM moot_documents
WHERE user_name = :user AND space = :space AND key > :after ORDER BY key LIMIT :limit

-- name: delete_user_documents
DELETE FROM moot_documents WHERE (space, key) IN (
    SELECT space, key FROM moot_documents WHERE user_name = :user LIMIT 1000
)

-- name: list_forwarded_owners
SELECT owner FROM moot_forwarded_ended
UNION SELECT owner FROM moot_forwarded WHERE state NOT IN {ended}

-- name: delete_owners_forwarded
DELETE FROM moot_forwarded WHERE (id, agent) IN (
    SELECT id, agent FROM moot_forwarded WHERE owner = :owner LIMIT 1000
)

-- name: delete_forwarded_owner
DELETE FROM moot_forwarded_ended WHERE owner = :owner
  AND NOT EXISTS (SELECT 1 FROM moot_forwarded WHERE owner = :owner)

-- name: list_outside_answers
-- The records of questions that a task put to someone other than its caller.
SELECT record.task_id, record.key, record.body
FROM moot_records AS record JOIN moot_tasks AS task ON task.id = record.task_id
WHERE (record.task_id, record.key) > (:task_id, :key) AND record.key LIKE :pattern
  AND task.agent || '' = :agent AND task.user_name <> :user
ORDER BY record.task_id, record.key LIMIT 200

-- name: list_resolved_questions
SELECT id, resolution FROM moot_waits
WHERE id > :after AND agent = :agent AND terms IS NOT NULL AND resolution IS NOT NULL
ORDER BY id LIMIT 200

-- name: delete_question
DELETE FROM moot_waits WHERE id = :id

-- name: rewrite_record
UPDATE moot_records SET body = :body WHERE task_id = :task_id AND key = :key

-- name: list_owners_forwarded
SELECT {forwarded} FROM moot_forwarded
WHERE owner = :owner AND updated_at >= :updated_at
  AND (updated_at, id, agent) > (:updated_at, :id, :agent)
ORDER BY updated_at, id, agent LIMIT 500
