-- name: park_task
-- A wake that came while the task was still running is kept.
UPDATE moot_tasks
SET worker = NULL, parked = :parked, crashes = 0, strikes = 0,
    wake_at = CASE WHEN wake_at = 0 THEN 0 ELSE CAST(:wake_at AS BIGINT) END
WHERE id = :id

-- name: release_task
UPDATE moot_tasks SET worker = NULL WHERE id = :id

-- name: wake_task
-- Nothing but its turn starts a task that waits for that.
UPDATE moot_tasks SET wake_at = CASE parked WHEN 'turn' THEN NULL ELSE 0 END
WHERE id = :id AND agent = :agent

-- name: clear_wake
UPDATE moot_tasks SET wake_at = NULL WHERE id = :id

-- name: get_next_wake
SELECT min(wake_at) FROM moot_tasks
WHERE agent = :agent AND parked IS NOT NULL AND wake_at IS NOT NULL

-- name: queue_due
UPDATE moot_tasks SET worker = '', parked = NULL, wake_at = NULL, fence = fence + 1 WHERE id IN (
    SELECT id FROM moot_tasks
    WHERE agent = :agent AND parked IS NOT NULL AND wake_at IS NOT NULL AND wake_at <= :now
    ORDER BY wake_at LIMIT :limit {skip_locked}
)
RETURNING id

-- name: list_held
SELECT id, updated_at FROM moot_tasks
WHERE agent = :agent AND parked = 'held' AND version = :version
  AND updated_at >= :since AND (updated_at > :since OR id > :after)
ORDER BY updated_at, id LIMIT :limit

-- name: resume_task
-- A task that is not held goes on waiting, under its new version.
UPDATE moot_tasks SET version = :version, wake_at = CASE parked WHEN 'held' THEN 0 ELSE wake_at END
WHERE id = :id AND agent = :agent AND parked IS NOT NULL AND fence = :fence

-- name: count_unfinished
SELECT version, parked, count(*) FROM moot_tasks
WHERE agent = :agent AND parked IS NOT NULL GROUP BY parked, version
UNION ALL
SELECT version, CASE worker WHEN '' THEN 'queued' ELSE 'running' END, count(*) FROM moot_tasks
WHERE agent = :agent AND worker IS NOT NULL
GROUP BY version, CASE worker WHEN '' THEN 'queued' ELSE 'running' END
