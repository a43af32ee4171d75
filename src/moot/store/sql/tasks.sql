-- name: create_task
-- Gives no row if the caller has sent this messageId before.
INSERT {or_fail} INTO moot_tasks (id, agent, owner, context_id, message_key, state, updated_at, seq, worker, origin, version, user_name)
VALUES (:id, :agent, :owner, :context_id, :message_key, :state, :updated_at, :seq, :worker, :origin, :version, :user_name)
ON CONFLICT (message_key) WHERE message_key IS NOT NULL DO NOTHING

-- name: advance_task
-- The owner's write. It changes nothing once the fence has moved on, and is safe to repeat.
UPDATE {or_fail} moot_tasks SET seq = :seq, state = :state, updated_at = :updated_at, worker = :worker
WHERE id = :id AND fence = :fence

-- name: extend_task
-- The same, where the status stays as it is: no index needs to change.
UPDATE moot_tasks SET seq = :seq WHERE id = :id AND fence = :fence

-- name: answer_task
-- Any replica may take a waiting task, provided that it is not running, and that nothing happened
-- since the replica read the log.
UPDATE moot_tasks
SET seq = :seq, state = 'WORKING', updated_at = :updated_at, worker = :worker,
    fence = fence + 1, crashes = 0, strikes = 0, parked = NULL, wake_at = NULL
WHERE id = :id AND seq = :after AND coalesce(worker, '') = ''
RETURNING fence

-- name: cancel_task
-- Any replica may end a task; raising the fence silences its owner. One with undos is queued.
-- One with undos or a key first stays with its worker, until its code has stopped.
UPDATE moot_tasks
SET seq = seq + 1, state = 'CANCELED', updated_at = :updated_at, fence = fence + 1,
    worker = CASE
        WHEN undo = 1 THEN coalesce(worker, '') WHEN turn_key IS NOT NULL THEN nullif(worker, '')
    END,
    parked = NULL, wake_at = NULL
WHERE id = :id AND state NOT IN {ended}
RETURNING seq

-- name: set_version
UPDATE moot_tasks SET version = :version WHERE id = :id

-- name: set_undo
UPDATE moot_tasks SET undo = :undo WHERE id = :id

-- name: forget_crashes
UPDATE moot_tasks SET crashes = 0, strikes = 0 WHERE id = :id

-- name: clear_suspects
UPDATE moot_tasks SET crashes = 1 WHERE agent = :agent AND worker = '' AND crashes > 1

-- name: request_undo
-- For a task that was cancelled just before it could store that it had undos.
UPDATE moot_tasks SET undo = 1, worker = coalesce(worker, '')
WHERE id = :id AND state = 'CANCELED' AND undo = 0

-- name: add_events
INSERT INTO moot_events (task_id, seq, body) VALUES (:id, :seq, :body) ON CONFLICT DO NOTHING

-- name: add_last_event
INSERT INTO moot_events (task_id, seq, body) SELECT id, seq, :body FROM moot_tasks WHERE id = :id

-- name: put_record
INSERT INTO moot_records (task_id, key, body) VALUES (:id, :key, :body)
ON CONFLICT (task_id, key) DO UPDATE SET body = excluded.body

-- name: put_own_record
-- `extend_task` and `put_record` in one, for a commit that holds only a step's record.
INSERT {or_fail} INTO moot_records (task_id, key, body)
SELECT id, :key, :body FROM moot_tasks WHERE id = :id AND fence = :fence {for_update}
ON CONFLICT (task_id, key) DO UPDATE SET body = excluded.body

-- name: get_task
SELECT {task} FROM moot_tasks WHERE id = :id AND agent = :agent

-- name: set_origin
UPDATE moot_tasks SET origin = :origin WHERE id = :id

-- name: list_tasks_with_work
-- A task that has ended may still have undos to run, or messages and cancels to deliver.
SELECT id, origin FROM moot_tasks
WHERE agent = :agent AND id > :after AND (
    state NOT IN ('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED') OR undo = 1
    OR id IN (SELECT task_id FROM moot_outbox WHERE agent = :agent AND due_at IS NOT NULL)
)
ORDER BY id LIMIT :limit

-- name: get_task_by_message
SELECT {task} FROM moot_tasks WHERE message_key = :message_key

-- name: get_log
SELECT body FROM moot_events WHERE task_id = :id ORDER BY seq

-- name: get_short_logs
SELECT task_id, body FROM moot_events WHERE task_id IN (
    SELECT task_id FROM moot_events WHERE task_id IN ({ids})
    GROUP BY task_id HAVING sum(length(body)) <= :size
)
ORDER BY task_id, seq

-- name: get_events
-- The rows after a position, up to the first that reaches :size bytes.
SELECT seq, body FROM moot_events
WHERE task_id = :id AND seq > :after AND seq <= (
    SELECT max(seq) FROM (
        SELECT seq, sum(size) OVER (ORDER BY seq) - size AS earlier FROM (
            SELECT seq, length(body) AS size FROM moot_events
            WHERE task_id = :id AND seq > :after ORDER BY seq LIMIT 500
        ) AS sizes
    ) AS totals WHERE earlier < :size
)
ORDER BY seq

-- name: get_records
SELECT key, body FROM moot_records WHERE task_id = :id

-- name: get_heads
SELECT id, seq FROM moot_tasks WHERE id IN ({ids})

-- name: list_tasks
-- Each part has a limit of its own, or PostgreSQL would read and sort all of the caller's tasks.
SELECT * FROM ({owned} 'SUBMITTED' {latest}) AS part UNION ALL
SELECT * FROM ({owned} 'WORKING' {latest}) AS part UNION ALL
SELECT * FROM ({owned} 'INPUT_REQUIRED' {latest}) AS part UNION ALL
SELECT * FROM ({owned} 'AUTH_REQUIRED' {latest}) AS part UNION ALL
SELECT * FROM ({owned} 'COMPLETED' {latest}) AS part UNION ALL
SELECT * FROM ({owned} 'FAILED' {latest}) AS part UNION ALL
SELECT * FROM ({owned} 'CANCELED' {latest}) AS part UNION ALL
SELECT * FROM ({owned} 'REJECTED' {latest}) AS part
{latest}

-- name: list_tasks_in_state
{owned} :state {latest}

-- name: list_tasks_in_context
-- `+ 0` keeps the planner on the context's index, away from the one that holds all of a caller's tasks.
SELECT id, updated_at FROM moot_tasks
WHERE context_id = :context_id AND agent = :agent AND owner = :owner AND :state IN ('', state)
  AND (updated_at + 0, id) < (:before, :before_id) AND updated_at + 0 >= :since
ORDER BY updated_at + 0 DESC, id DESC LIMIT :limit

-- name: list_ended_in_context
SELECT id FROM moot_tasks
WHERE context_id = :context_id AND agent = :agent AND owner = :owner AND state || '' IN {ended}
ORDER BY updated_at + 0 DESC LIMIT :limit

-- name: count_tasks
SELECT state, CAST(sum(tasks) AS BIGINT) FROM moot_ended
WHERE agent = :agent AND owner = :owner GROUP BY state
UNION ALL
SELECT state, count(*) FROM moot_tasks
WHERE agent = :agent AND owner = :owner
  AND state IN ('SUBMITTED', 'WORKING', 'INPUT_REQUIRED', 'AUTH_REQUIRED')
GROUP BY state

-- name: count_tasks_since
SELECT state, count(*) FROM moot_tasks
WHERE agent = :agent AND owner = :owner AND updated_at >= :since AND state IN (
    'SUBMITTED', 'WORKING', 'INPUT_REQUIRED', 'AUTH_REQUIRED', 'COMPLETED', 'FAILED', 'CANCELED', 'REJECTED'
)
GROUP BY state

-- name: count_tasks_in_context
SELECT state, count(*) FROM moot_tasks
WHERE context_id = :context_id AND agent = :agent AND owner = :owner AND updated_at + 0 >= :since
GROUP BY state || '', state

-- name: expire_tasks
-- Events, records, configs and outbox rows go with their task. One that owes an undo or a delivery stays,
-- unless that is to a webhook that is failing: a caller must not be able to hold retention up.
DELETE FROM moot_tasks WHERE id IN (
    SELECT task.id
    FROM (SELECT DISTINCT owner, state FROM moot_ended WHERE agent = :agent) AS ended
    CROSS JOIN moot_tasks AS task
    WHERE task.agent = :agent AND task.owner = ended.owner AND task.state = ended.state
      AND task.updated_at < :before AND task.undo <> 1
      AND NOT EXISTS (
          SELECT 1 FROM moot_outbox
          WHERE task_id = task.id AND due_at IS NOT NULL AND (kind <> 'webhook' OR attempts = 0)
      )
    LIMIT :limit
)
RETURNING id

-- name: get_record_keys
SELECT key FROM moot_records WHERE task_id = :id

-- name: get_record
SELECT body FROM moot_records WHERE task_id = :id AND key = :key

-- name: get_log_size
SELECT (SELECT coalesce(sum(length(body)), 0) FROM moot_events WHERE task_id IN ({ids}))
     + (SELECT coalesce(sum(inline_size), 0) FROM moot_file_uses WHERE task_id IN ({ids}))

-- name: get_task_size
SELECT (SELECT coalesce(sum(length(body)), 0) FROM moot_events WHERE task_id = :id)
     + (SELECT coalesce(sum(length(body)), 0) FROM moot_records WHERE task_id = :id)
     + (SELECT coalesce(sum(inline_size), 0) FROM moot_file_uses WHERE task_id = :id)

-- name: list_begun
-- It names only columns of format 1, since it also reads stores that have not been migrated.
SELECT id, owner, context_id, state, seq, fence, crashes, origin FROM moot_tasks
WHERE agent || '' = :agent AND id > :after AND state <> 'SUBMITTED' AND (state IN {ended}) = :ended
ORDER BY id LIMIT 500
