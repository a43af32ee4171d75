-- name: renew_lease
INSERT INTO moot_workers (id, agent, version, expires_at)
VALUES (:worker, :agent, :version, {now} + :lease)
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at

-- name: end_lease
DELETE FROM moot_workers WHERE id = :worker

-- name: forget_workers
DELETE FROM moot_workers WHERE expires_at < {now} - 3600000

-- name: get_owned
SELECT id, fence, wake_at, state IN {ended} FROM moot_tasks
WHERE agent = :agent AND worker = :worker

-- name: count_queued
SELECT owner, crashes, count(*) FROM moot_tasks AS task
WHERE agent = :agent AND worker = '' AND {claimable} GROUP BY owner, crashes

-- name: claim_queued
UPDATE moot_tasks SET worker = :worker, fence = fence + 1, wake_at = NULL WHERE id IN (
    SELECT id FROM moot_tasks AS task
    WHERE agent = :agent AND owner = :owner AND worker = '' AND crashes < :suspect AND {claimable}
    ORDER BY id LIMIT :limit {skip_locked}
)
RETURNING {task}

-- name: claim_suspect
-- The order turns round with each crash, so the task that was started last is tried first.
UPDATE moot_tasks SET worker = :worker, fence = fence + 1, wake_at = NULL WHERE id IN (
    SELECT id FROM moot_tasks AS task
    WHERE agent = :agent AND worker = '' AND crashes = :crashes AND {claimable}
    ORDER BY CASE crashes % 2 WHEN 0 THEN id END, id DESC LIMIT 1 {skip_locked}
)
RETURNING {task}

-- name: claim_held
UPDATE moot_tasks SET worker = :worker, fence = fence + 1, parked = NULL, wake_at = NULL
WHERE id = :id AND parked = 'held' AND version = :version
RETURNING {task}

-- name: get_orphans
-- These are the tasks whose worker let its lease run out.
SELECT id, worker, crashes FROM moot_tasks AS task
WHERE agent = :agent AND worker > '' AND worker <> :worker AND NOT EXISTS (
    SELECT 1 FROM moot_workers WHERE id = task.worker AND expires_at > {now}
)

-- name: requeue_orphans
UPDATE moot_tasks
SET worker = {requeued}, fence = fence + 1, crashes = crashes + 1,
    strikes = strikes + CASE WHEN id = :culprit THEN 1 ELSE 0 END
WHERE agent = :agent AND worker = :dead AND NOT EXISTS (
    SELECT 1 FROM moot_workers WHERE id = :dead AND expires_at > {now}
)
RETURNING id

-- name: hand_over
-- Back to the queue by its worker's own choice, so no crash is counted.
UPDATE moot_tasks SET worker = {requeued}, fence = fence + 1
WHERE id = :id AND fence = :fence AND worker = :worker
