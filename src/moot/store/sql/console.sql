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
