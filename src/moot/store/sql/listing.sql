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

-- name: select_by_id
-- `|| ''` and `+ 0` keep the planner away from the indexes that hold all of an agent's tasks.
SELECT updated_at, id FROM moot_tasks AS task
WHERE (id = :id OR context_id = :context) AND agent || '' = :agent
  AND (updated_at + 0, id) < (:before, :before_id) AND updated_at + 0 >= :since AND {selected}
ORDER BY updated_at + 0 DESC, id DESC LIMIT :limit

-- name: select_by_word
SELECT found.began, found.task_id FROM moot_words AS found CROSS JOIN moot_tasks AS task
WHERE found.word = :word AND (found.began, found.task_id) < (:before, :before_id)
  AND task.id = found.task_id AND task.updated_at + 0 >= :since AND {selected}
ORDER BY found.began DESC, found.task_id DESC LIMIT :limit

-- name: count_word
-- Of two words that both reach the limit, the one whose sample goes further back is the rarer.
SELECT count(*), coalesce(min(began), 0)
FROM (SELECT began FROM moot_words WHERE word = :word ORDER BY began DESC LIMIT 200) AS latest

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

-- name: list_unindexed
SELECT task_id, (SELECT length(body) FROM moot_events WHERE task_id = due.task_id ORDER BY seq LIMIT 1)
FROM moot_unindexed AS due WHERE agent = :agent ORDER BY task_id DESC LIMIT :limit

-- name: get_requests
SELECT id, origin, (SELECT body FROM moot_events WHERE task_id = task.id ORDER BY seq LIMIT 1)
FROM moot_tasks AS task WHERE id IN ({ids})

-- name: mark_indexed
DELETE FROM moot_unindexed WHERE task_id IN ({ids})

-- name: add_requests
INSERT INTO moot_requests
WITH given (id, title, is_sent) AS ({rows})
SELECT task.id, title, CAST(is_sent AS BIGINT) FROM given CROSS JOIN moot_tasks AS task
WHERE task.id = given.id
ON CONFLICT DO NOTHING

-- name: add_words
INSERT INTO moot_words
WITH given (id, word, unused) AS ({rows})
SELECT task.id, CAST(word AS BIGINT), updated_at FROM given CROSS JOIN moot_tasks AS task
WHERE task.id = given.id
ON CONFLICT DO NOTHING

-- name: has_agent
SELECT 1 FROM moot_tasks WHERE agent = :agent LIMIT 1
