-- name: wait_for_turn
UPDATE moot_tasks SET worker = NULL, parked = 'turn', turn_skill = :skill, turn_key = :key, turn = (
    SELECT max(turn) FROM (
        SELECT CAST(:now AS BIGINT) AS turn
        UNION ALL
        SELECT max(turn) + 1 FROM moot_tasks
        WHERE agent = :agent AND turn_skill = :skill AND turn_key = :key AND parked = 'turn'
    ) AS turns
)
WHERE id = :id

-- name: count_awaiting_turn
SELECT turn_skill, owner, count(*) FROM moot_tasks
WHERE agent = :agent AND parked = 'turn' GROUP BY turn_skill, owner

-- name: get_next_of_skill
SELECT id, owner FROM moot_tasks
WHERE agent = :agent AND turn_skill = :skill AND parked = 'turn' ORDER BY turn, id LIMIT 1

-- name: list_next_of_keys
-- The first task of each key that has room for one more.
SELECT id, owner FROM moot_tasks WHERE id IN (
    SELECT (
        SELECT id FROM moot_tasks
        WHERE agent = :agent AND turn_skill = :skill AND turn_key = wanted.turn_key
          AND parked = 'turn'
        ORDER BY turn, id LIMIT 1
    )
    FROM (
        SELECT DISTINCT turn_key FROM moot_tasks
        WHERE agent = :agent AND turn_skill = :skill AND parked = 'turn'
    ) AS wanted
    WHERE :concurrency > (
        SELECT count(*) FROM moot_tasks
        WHERE agent = :agent AND turn_skill = :skill AND turn_key = wanted.turn_key
          AND (worker IS NOT NULL OR parked <> 'turn')
    )
)
ORDER BY turn, id

-- name: count_begun_of_skill
SELECT count(*) FROM moot_tasks
WHERE agent = :agent AND turn_skill = :skill AND (worker IS NOT NULL OR parked <> 'turn')

-- name: count_unfinished_of_key
SELECT (
    SELECT count(*) FROM moot_tasks
    WHERE agent = :agent AND turn_skill = :skill AND turn_key = :key AND parked = 'turn'
) + (
    SELECT count(*) FROM moot_tasks
    WHERE agent = :agent AND turn_skill = :skill AND turn_key = :key
      AND (worker IS NOT NULL OR parked <> 'turn')
)

-- name: claim_turns
-- It takes nothing if another replica has started a task of the skill since :version was read.
UPDATE moot_tasks SET worker = :worker, fence = fence + 1, parked = NULL
WHERE id IN ({ids}) AND parked || '' = 'turn' AND EXISTS (
    SELECT 1 FROM moot_documents
    WHERE space = :space AND key = :key AND version = :version {skip_locked}
)
RETURNING {task}

-- name: end_turns
UPDATE moot_tasks SET worker = '', fence = fence + 1, parked = NULL WHERE id IN (
    SELECT id FROM moot_tasks
    WHERE agent = :agent AND turn_skill = :skill AND parked = 'turn' {skip_locked}
)

-- name: declare_turn_skills
UPDATE moot_workers SET turn_skills = :skills WHERE id = :worker

-- name: list_turn_skills
SELECT turn_skills FROM moot_workers
WHERE agent = :agent AND expires_at > {now} AND turn_skills IS NOT NULL

-- name: get_key_holder
-- The task that has had the key of a waiting one for longest.
SELECT holder.id FROM moot_tasks AS waiting CROSS JOIN moot_tasks AS holder
WHERE waiting.id = :id AND holder.agent = :agent
  AND holder.turn_skill = waiting.turn_skill AND holder.turn_key = waiting.turn_key
  AND (holder.worker IS NOT NULL OR holder.parked <> 'turn')
ORDER BY holder.turn + 0 LIMIT 1
