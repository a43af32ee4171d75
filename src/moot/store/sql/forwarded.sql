-- name: put_forwarded
-- A task keeps its first owner, and an ended one its state. Gives no row if another caller owns it.
-- Its route changes only to take the reason for a failure.
INSERT INTO moot_forwarded AS known (id, agent, owner, context_id, state, updated_at, route)
VALUES (:id, :agent, :owner, :context_id, :state, :updated_at, :route)
ON CONFLICT (id, agent) DO UPDATE
SET state = CASE WHEN known.state IN {ended} THEN known.state ELSE excluded.state END,
    updated_at = CASE WHEN known.state IN {ended} THEN known.updated_at ELSE excluded.updated_at END,
    route = CASE WHEN known.state NOT IN {ended} AND excluded.state IN ('FAILED', 'REJECTED')
        THEN excluded.route ELSE known.route END
WHERE known.owner = excluded.owner

-- name: get_forwarded
SELECT {forwarded} FROM moot_forwarded WHERE id = :id

-- name: list_forwarded_agents
-- It skips from each name in the index to the next.
WITH RECURSIVE names (agent) AS (
    SELECT min(agent) FROM moot_forwarded
    UNION ALL
    SELECT (SELECT min(agent) FROM moot_forwarded WHERE agent > names.agent)
    FROM names WHERE names.agent IS NOT NULL
)
SELECT agent FROM names WHERE agent IS NOT NULL

-- name: select_forwarded
SELECT {forwarded} FROM moot_forwarded
WHERE agent = :agent AND (updated_at, id) < (:before, :before_id) AND updated_at >= :since
  AND :owner IN ('', owner) AND :states LIKE '%' || state || '%'
ORDER BY updated_at DESC, id DESC LIMIT :limit

-- name: select_forwarded_by_id
SELECT {forwarded} FROM moot_forwarded
WHERE (id = :id OR (context_id = :context AND :context <> '')) AND agent || '' = :agent
  AND (updated_at + 0, id) < (:before, :before_id) AND updated_at + 0 >= :since
  AND :owner IN ('', owner) AND :states LIKE '%' || state || '%'
ORDER BY updated_at + 0 DESC, id DESC LIMIT :limit

-- name: count_forwarded
-- The bound on `id` keeps the planner on the index of unfinished tasks.
SELECT state, CAST(sum(tasks) AS BIGINT) FROM moot_forwarded_ended
WHERE agent = :agent AND :owner IN ('', owner) GROUP BY state
UNION ALL
SELECT state, count(*) FROM moot_forwarded
WHERE agent = :agent AND id >= '' AND state NOT IN {ended} AND :owner IN ('', owner) GROUP BY state

-- name: list_forwarded_in_context
SELECT {forwarded} FROM moot_forwarded
WHERE context_id = :context_id AND owner = :owner AND :agent IN ('', agent) AND :state IN ('', state)
  AND (updated_at + 0, id) < (:before, :before_id) AND updated_at + 0 >= :since
ORDER BY updated_at + 0 DESC, id DESC LIMIT :limit

-- name: list_open_forwarded
SELECT {forwarded} FROM moot_forwarded
WHERE agent = :agent AND state NOT IN {ended} AND id > :after ORDER BY id LIMIT :limit

-- name: delete_forwarded
DELETE FROM moot_forwarded WHERE id = :id AND agent = :agent

-- name: expire_forwarded
DELETE FROM moot_forwarded WHERE (id, agent) IN (
    SELECT id, agent FROM moot_forwarded WHERE updated_at < :before AND state IN {ended} LIMIT 1000
)

-- name: tally_forwarded
SELECT owner, count(*), count(*) FILTER (WHERE state IN ('FAILED', 'REJECTED'))
FROM (
    SELECT owner, state FROM moot_forwarded
    WHERE agent = :agent AND updated_at >= :since AND :owner IN ('', owner)
    ORDER BY updated_at DESC LIMIT :limit
) AS recent GROUP BY owner

-- name: get_last_activity
-- When the gateway last saw one of an agent's tasks change, leaving out those of one owner.
SELECT max(updated_at) FROM moot_forwarded
WHERE updated_at > :since AND agent = :agent AND owner <> :owner
