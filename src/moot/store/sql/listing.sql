-- Each `select_` statement walks one index, newest first, and `{selected}` checks the other filters.

-- name: select_by_state
SELECT updated_at, id FROM moot_tasks AS task
WHERE agent = :agent AND state = :state
  AND (updated_at, id) < (:before, :before_id) AND updated_at >= :since AND {selected}
ORDER BY updated_at DESC, id DESC LIMIT :limit

-- name: select_by_user
SELECT updated_at, id FROM moot_tasks AS task
WHERE agent = :agent AND user_name = :user AND state = :state
  AND (updated_at, id) < (:before, :before_id) AND updated_at >= :since AND {selected}
ORDER BY updated_at DESC, id DESC LIMIT :limit

-- name: select_by_owner
SELECT updated_at, id FROM moot_tasks AS task
WHERE agent = :agent AND owner = :owner AND state = :state
  AND (updated_at, id) < (:before, :before_id) AND updated_at >= :since AND {selected}
ORDER BY updated_at DESC, id DESC LIMIT :limit

-- name: select_by_parked
SELECT updated_at, id FROM moot_tasks AS task
WHERE agent = :agent AND parked = :parked AND parked IS NOT NULL
  AND (updated_at, id) < (:before, :before_id) AND updated_at >= :since AND {selected}
ORDER BY updated_at DESC, id DESC LIMIT :limit

-- name: select_undelivered
SELECT updated_at, id FROM moot_tasks AS task
WHERE id IN (
    SELECT task_id FROM moot_outbox WHERE agent = :agent AND kind = 'message' AND due_at IS NULL
) AND (updated_at + 0, id) < (:before, :before_id) AND updated_at + 0 >= :since AND {selected}
ORDER BY updated_at + 0 DESC, id DESC LIMIT :limit

-- name: select_by_id
-- `|| ''` and `+ 0` keep the planner away from the indexes that hold all of an agent's tasks.
SELECT updated_at, id FROM moot_tasks AS task
WHERE (id = :id OR context_id = :context) AND agent || '' = :agent
  AND (updated_at + 0, id) < (:before, :before_id) AND updated_at + 0 >= :since AND {selected}
ORDER BY updated_at + 0 DESC, id DESC LIMIT :limit

-- name: select_by_word
-- `+ 0` has each period's requests looked up by themselves, and not as one range.
SELECT request.began, request.task_id
FROM moot_words AS found CROSS JOIN moot_requests AS request CROSS JOIN moot_tasks AS task
WHERE found.agent = :agent AND found.word = :word AND found.period <= :period
  AND request.agent = :agent AND request.period = found.period + 0
  AND request.words LIKE '%"' || found.word || '"%'
  AND (request.began, request.task_id) < (:before, :before_id)
  AND task.id = request.task_id AND task.updated_at + 0 >= :since AND {selected}
ORDER BY found.period DESC, request.began DESC, request.task_id DESC LIMIT :limit

-- name: count_word
-- Of two words that both reach the limit, the one whose sample goes further back is the rarer.
SELECT count(*), coalesce(min(period), 0) FROM (
    SELECT period FROM moot_words WHERE agent = :agent AND word = :word ORDER BY period DESC LIMIT 200
) AS latest

-- name: get_listed
SELECT task.id, owner, user_name, context_id, state, updated_at, version, parked, coalesce(title, '')
FROM moot_tasks AS task LEFT JOIN moot_requests ON task_id = task.id WHERE task.id IN ({ids})

-- name: count_states
SELECT state, CAST(sum(tasks) AS BIGINT) FROM moot_ended WHERE agent = :agent GROUP BY state
UNION ALL
SELECT state, count(*) FROM moot_tasks
WHERE agent = :agent AND state IN ('SUBMITTED', 'WORKING', 'INPUT_REQUIRED', 'AUTH_REQUIRED')
GROUP BY state

-- name: tally_state
SELECT owner, count(*) FROM (
    SELECT owner FROM moot_tasks WHERE agent = :agent AND state = :state AND updated_at >= :since
    ORDER BY updated_at DESC LIMIT :limit
) AS recent GROUP BY owner

-- name: tally_state_of_owner
SELECT owner, count(*) FROM (
    SELECT owner FROM moot_tasks
    WHERE agent = :agent AND owner = :owner AND state = :state AND updated_at >= :since
    ORDER BY updated_at DESC LIMIT :limit
) AS recent GROUP BY owner

-- name: get_unindexed
-- The newest, with their first events. One over :size bytes gives NULL, and is read by itself.
SELECT task.id, task.origin, task.updated_at, task.user_name, (
    SELECT CASE WHEN length(body) <= :size THEN body END
    FROM moot_events WHERE task_id = task.id ORDER BY seq LIMIT 1
)
FROM moot_unindexed AS due CROSS JOIN moot_tasks AS task
WHERE due.agent = :agent AND task.id = due.task_id ORDER BY due.task_id DESC LIMIT :limit

-- name: get_first_events
SELECT body FROM moot_events WHERE task_id = :id ORDER BY seq LIMIT 1

-- name: mark_indexed
-- It changes nothing if one of the tasks was removed meanwhile, whose words would then be left.
DELETE FROM moot_unindexed WHERE task_id IN ({ids})
  AND :count = (SELECT count(*) FROM moot_unindexed WHERE task_id IN ({ids}))

-- name: name_user
UPDATE moot_tasks SET user_name = :user WHERE id = :id

-- name: add_requests
INSERT {or_fail} INTO moot_requests
WITH given (id, title, is_sent, words, began) AS ({wide_rows})
SELECT id, :agent, title, CAST(is_sent AS BIGINT), words, CAST(began AS BIGINT),
       CAST(began AS BIGINT) / :period
FROM given WHERE TRUE
ON CONFLICT DO NOTHING

-- name: add_words
INSERT {or_fail} INTO moot_words
WITH given (word, period, unused) AS ({rows})
SELECT :agent, word, CAST(period AS BIGINT) FROM given WHERE TRUE
ON CONFLICT DO NOTHING

-- name: has_agent
SELECT 1 FROM moot_tasks WHERE agent = :agent LIMIT 1
