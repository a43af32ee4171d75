-- name: open_wait
-- A wait that was closed opens again, unless it was resolved. A retried task takes its callback over.
INSERT INTO moot_waits (id, task_id, agent, opener, audience, terms, question, opened_at, expires_at)
VALUES (:id, :task_id, :agent, :opener, :audience, :terms, :question, :now, :expires_at)
ON CONFLICT (id) DO UPDATE
SET task_id = excluded.task_id, opener = excluded.opener, expires_at = excluded.expires_at,
    closed_at = NULL
WHERE moot_waits.resolution IS NULL

-- name: close_wait
UPDATE moot_waits SET closed_at = :now WHERE id = :id AND opener = :opener AND closed_at IS NULL

-- name: resolve_wait
-- The first resolution wins. The task is locked before the wait, as it is in a run's own commits.
UPDATE moot_waits SET resolution = :resolution, closed_at = :now
WHERE id = :id AND closed_at IS NULL AND (expires_at IS NULL OR expires_at > :now) AND task_id = (
    SELECT id FROM moot_tasks WHERE id = :task_id AND state NOT IN {ended} {for_update}
)

-- name: get_wait
SELECT wait.id, task_id, opener, terms, question, opened_at, expires_at, closed_at, resolution,
       state IN {ended}
FROM moot_waits AS wait JOIN moot_tasks AS task ON task.id = task_id
WHERE wait.id = :id AND wait.agent = :agent

-- name: list_task_questions
SELECT id, terms FROM moot_waits
WHERE task_id = :task_id AND agent = :agent AND audience IS NOT NULL ORDER BY opened_at

-- name: list_audiences
SELECT DISTINCT audience FROM moot_waits
WHERE agent = :agent AND audience IS NOT NULL AND closed_at IS NULL

-- name: list_open_questions
SELECT opened_at, wait.id, terms
FROM moot_waits AS wait CROSS JOIN moot_tasks AS task
WHERE wait.agent = :agent AND audience IS NOT NULL AND closed_at IS NULL AND audience IN ({ids})
  AND (expires_at IS NULL OR expires_at > :now) AND opened_at >= :since
  AND task.id = task_id AND state NOT IN {ended}
