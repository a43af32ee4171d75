-- name: put_push_config
INSERT INTO moot_push_configs (task_id, id, body) VALUES (:task_id, :id, :body)
ON CONFLICT (task_id, id) DO UPDATE SET body = excluded.body

-- name: get_push_configs
SELECT body FROM moot_push_configs WHERE task_id = :task_id ORDER BY id

-- name: delete_push_config
DELETE FROM moot_push_configs WHERE task_id = :task_id AND id = :id

-- name: lock_task
UPDATE moot_tasks SET seq = seq WHERE id = :task_id

-- name: enqueue_delivery
-- Enqueueing the same thing again changes its body and revives it, but keeps its place in the log.
INSERT INTO moot_outbox (task_id, kind, id, agent, body, position, due_at)
VALUES (:task_id, :kind, :id, :agent, :body, :position, {now})
ON CONFLICT (task_id, kind, id) DO UPDATE
SET body = excluded.body, due_at = excluded.due_at, attempts = 0, worker = NULL,
    fence = moot_outbox.fence + 1

-- name: delete_delivery
DELETE FROM moot_outbox WHERE task_id = :task_id AND kind = :kind AND id = :id

-- name: claim_deliveries
-- A claim lasts until its worker's lease or :hold runs out, whichever comes first.
UPDATE moot_outbox SET worker = :worker, fence = fence + 1, due_at = {now} + :hold
WHERE (task_id, kind, id) IN (
    SELECT task_id, kind, id FROM moot_outbox AS owed
    WHERE agent = :agent AND due_at < {suspended}
      AND kind IN ({ids})
      AND (due_at <= {now} OR worker <> :worker AND NOT EXISTS (
          SELECT 1 FROM moot_workers WHERE id = owed.worker AND expires_at > {now}
      ))
      AND EXISTS (
          SELECT 1 FROM moot_tasks WHERE id = owed.task_id AND (
              state IN {ended} OR CASE owed.kind
                  WHEN 'webhook' THEN seq > owed.position WHEN 'cancel' THEN FALSE ELSE TRUE
              END
          )
      )
    ORDER BY due_at LIMIT :limit {skip_locked}
)
RETURNING {delivery}

-- name: suspend_deliveries
-- Tasks may be parked in any number, so what they do not yet owe is put out of the
-- claim's way. The lock on the task keeps this from crossing a wake or a cancel.
UPDATE moot_outbox SET due_at = {suspended}
WHERE worker IS NULL AND (task_id, kind, id) IN (
    SELECT task_id, kind, owed.id FROM moot_outbox AS owed CROSS JOIN moot_tasks AS task
    WHERE owed.agent = :agent AND due_at <= {now} AND owed.worker IS NULL AND task.id = task_id
      AND task.worker IS NULL AND state NOT IN {ended}
      AND (kind = 'cancel' OR kind = 'webhook' AND position >= seq)
    LIMIT 2000 {skip_locked}
)

-- name: resume_deliveries
UPDATE moot_outbox SET due_at = {now} WHERE task_id = :id AND due_at = {suspended}

-- name: update_delivery
-- A NULL :wait gives the delivery up.
UPDATE moot_outbox
SET position = :position, attempts = :attempts, error = :error, worker = :worker, due_at = {now} + :wait
WHERE task_id = :task_id AND kind = :kind AND id = :id AND fence = :fence

-- name: finish_delivery
DELETE FROM moot_outbox WHERE task_id = :task_id AND kind = :kind AND id = :id AND fence = :fence

-- name: get_given_up
SELECT {delivery} FROM moot_outbox WHERE task_id = :task_id AND due_at IS NULL ORDER BY kind, id

-- name: count_deliveries
SELECT count(*) FROM moot_outbox AS owed
WHERE agent = :agent AND due_at < {suspended} AND (attempts > 0 OR worker IS NOT NULL)

-- name: get_pending_messages
SELECT body, error, due_at IS NULL FROM moot_outbox WHERE task_id = :task_id AND kind = 'message'

-- name: count_undelivered
SELECT count(*) FROM moot_outbox WHERE agent = :agent AND kind = 'message' AND due_at IS NULL

-- name: list_undelivered
SELECT task_id, body, error FROM moot_outbox
WHERE task_id IN ({ids}) AND kind = 'message' AND due_at IS NULL ORDER BY task_id, id

-- name: revive_messages
UPDATE moot_outbox SET due_at = {now}, attempts = 0
WHERE task_id = :task_id AND kind = 'message' AND due_at IS NULL
RETURNING id
