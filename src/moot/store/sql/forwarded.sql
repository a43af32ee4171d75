-- name: put_forwarded
-- A task keeps its first owner, and an ended one its state. Gives no row if another caller owns it.
INSERT INTO moot_forwarded AS known (id, agent, owner, context_id, state, updated_at, route)
VALUES (:id, :agent, :owner, :context_id, :state, :updated_at, :route)
ON CONFLICT (id, agent) DO UPDATE
SET state = CASE WHEN known.state IN {ended} THEN known.state ELSE excluded.state END,
    updated_at = CASE WHEN known.state IN {ended} THEN known.updated_at ELSE excluded.updated_at END
WHERE known.owner = excluded.owner

-- name: get_forwarded
SELECT {forwarded} FROM moot_forwarded WHERE id = :id

-- name: list_forwarded
SELECT {forwarded} FROM moot_forwarded
WHERE owner = :owner AND :agent IN ('', agent) AND :state IN ('', state)
  AND (updated_at, id) < (:before, :before_id) AND updated_at >= :since
ORDER BY updated_at DESC, id DESC LIMIT :limit

-- name: count_forwarded
SELECT CAST(sum(tasks) AS BIGINT) FROM (
    SELECT tasks FROM moot_forwarded_ended
    WHERE owner = :owner AND :agent IN ('', agent) AND :state IN ('', state)
    UNION ALL
    SELECT count(*) FROM moot_forwarded
    WHERE owner = :owner AND state NOT IN {ended} AND :agent IN ('', agent) AND :state IN ('', state)
) AS counts

-- name: count_forwarded_since
SELECT count(*) FROM moot_forwarded
WHERE owner = :owner AND :agent IN ('', agent) AND :state IN ('', state) AND updated_at >= :since

-- name: list_forwarded_in_context
SELECT {forwarded} FROM moot_forwarded
WHERE context_id = :context_id AND owner = :owner AND :agent IN ('', agent) AND :state IN ('', state)
  AND (updated_at + 0, id) < (:before, :before_id) AND updated_at + 0 >= :since
ORDER BY updated_at + 0 DESC, id DESC LIMIT :limit

-- name: count_forwarded_in_context
SELECT count(*) FROM moot_forwarded
WHERE context_id = :context_id AND owner = :owner AND :agent IN ('', agent) AND :state IN ('', state)
  AND updated_at + 0 >= :since

-- name: list_open_forwarded
SELECT {forwarded} FROM moot_forwarded
WHERE owner = :owner AND state NOT IN {ended} AND :agent IN ('', agent)
ORDER BY updated_at DESC LIMIT :limit

-- name: delete_forwarded
DELETE FROM moot_forwarded WHERE id = :id AND agent = :agent

-- name: expire_forwarded
DELETE FROM moot_forwarded WHERE (id, agent) IN (
    SELECT id, agent FROM moot_forwarded WHERE updated_at < :before AND state IN {ended} LIMIT 1000
)

-- name: list_all_forwarded
SELECT {forwarded} FROM moot_forwarded
WHERE :agent IN ('', agent) AND :state IN ('', state) AND (updated_at, id) < (:before, :before_id)
ORDER BY updated_at DESC, id DESC LIMIT :limit

-- name: count_all_forwarded
SELECT count(*) FROM moot_forwarded WHERE :agent IN ('', agent) AND :state IN ('', state)

-- name: list_forwarded_by_id
-- The id is a task's or a context's. An empty owner stands for any.
SELECT {forwarded} FROM moot_forwarded
WHERE (id = :id OR context_id = :id) AND :owner IN ('', owner) AND :agent IN ('', agent)
  AND :state IN ('', state) AND (updated_at + 0, id) < (:before, :before_id)
ORDER BY updated_at + 0 DESC, id DESC LIMIT :limit

-- name: count_forwarded_by_id
SELECT count(*) FROM moot_forwarded
WHERE (id = :id OR context_id = :id) AND :owner IN ('', owner) AND :agent IN ('', agent)
  AND :state IN ('', state)

-- name: tally_all_forwarded
SELECT owner, agent, count(*), count(*) FILTER (WHERE state IN ('FAILED', 'REJECTED'))
FROM (
    SELECT owner, agent, state FROM moot_forwarded WHERE updated_at >= :since
    ORDER BY updated_at DESC LIMIT :limit
) AS recent GROUP BY owner, agent

-- name: tally_forwarded
SELECT owner, agent, count(*), count(*) FILTER (WHERE state IN ('FAILED', 'REJECTED'))
FROM (
    SELECT owner, agent, state FROM moot_forwarded WHERE owner = :owner AND updated_at >= :since
    ORDER BY updated_at DESC LIMIT :limit
) AS recent GROUP BY owner, agent

-- name: get_last_activity
-- When the gateway last saw one of an agent's tasks change, leaving out those of one owner.
SELECT max(updated_at) FROM moot_forwarded
WHERE updated_at > :since AND agent = :agent AND owner <> :owner
