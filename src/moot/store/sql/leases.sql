-- name: renew_lease
INSERT INTO moot_workers (id, expires_at) VALUES (:worker, {now} + :lease)
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at

-- name: end_lease
DELETE FROM moot_workers WHERE id = :worker

-- name: forget_workers
DELETE FROM moot_workers WHERE expires_at < {now} - 3600000

-- name: get_owned
SELECT id, fence FROM moot_tasks WHERE agent = :agent AND worker = :worker

-- name: count_queued
SELECT count(*) FROM moot_tasks WHERE agent = :agent AND worker = ''

-- name: claim_queued
UPDATE moot_tasks SET worker = :worker, fence = fence + 1 WHERE id IN (
    SELECT id FROM moot_tasks WHERE agent = :agent AND worker = ''
    ORDER BY id LIMIT :limit {skip_locked}
)
RETURNING {task}

-- name: requeue_orphans
-- A task whose worker let its lease run out counts one crash, and goes back to the queue.
UPDATE moot_tasks SET worker = '', fence = fence + 1, crashes = crashes + 1 WHERE id IN (
    SELECT id FROM moot_tasks AS task
    WHERE agent = :agent AND worker > '' AND worker <> :worker AND NOT EXISTS (
        SELECT 1 FROM moot_workers WHERE id = task.worker AND expires_at > {now}
    )
    {skip_locked}
)
RETURNING id

-- name: hand_over
-- Back to the queue by its worker's own choice, so no crash is counted.
UPDATE moot_tasks SET worker = '', fence = fence + 1
WHERE id = :id AND fence = :fence AND worker = :worker
